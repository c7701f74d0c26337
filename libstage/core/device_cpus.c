#include "core/device_cpus.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/util.h"

/* The kernel refuses a mask smaller than its own, which has up to 8192 CPUs. */
typedef cpu_set_t cpu_mask[8192 / CPU_SETSIZE];

/* Reads the number in @column of a one-line file. Returns 0 for anything but a positive one. */
static uint64_t read_positive(const char *dir, const char *name, int column)
{
	char path[PATH_MAX], line[64], *at;
	long long value = 0;
	FILE *file;

	snprintf(path, sizeof(path), "%s/%s", dir, name);
	file = fopen(path, "re");
	if (!file)
		return 0;
	at = fgets(line, sizeof(line), file);
	fclose(file);
	for (int i = 0; at && i <= column; i++)
		value = strtoll(at, &at, 10);
	return value > 0 ? value : 0;
}

static uint64_t group_quota(const char *dir, bool unified)
{
	uint64_t quota = read_positive(dir, unified ? "cpu.max" : "cpu.cfs_quota_us", 0);
	uint64_t period = unified ? read_positive(dir, "cpu.max", 1) :
				    read_positive(dir, "cpu.cfs_period_us", 0);

	return quota && period ? (quota - 1) / period + 1 : INT_MAX;
}

/* A container may see its own group at the top, under none of the names in @group. */
static uint64_t lineage_quota(const char *mount, char *group, bool unified)
{
	uint64_t cpus = INT_MAX;

	for (;;) {
		char dir[PATH_MAX], *slash = strrchr(group, '/');

		snprintf(dir, sizeof(dir), "%s%s%s", mount, unified ? "" : "/cpu", group);
		cpus = min_u64(cpus, group_quota(dir, unified));
		if (!slash)
			return cpus;
		*slash = '\0';
	}
}

static bool has_cpu_controller(char *controllers)
{
	while (controllers)
		if (strcmp(strsep(&controllers, ","), "cpu") == 0)
			return true;
	return false;
}

/* A line is ID:CONTROLLERS:GROUP, with no controllers for the unified hierarchy. */
static uint64_t membership_quota(char *line, const char *mount)
{
	char *controllers;
	bool unified;

	line[strcspn(line, "\n")] = '\0';
	strsep(&line, ":");
	controllers = strsep(&line, ":");
	if (!line)
		return INT_MAX;
	unified = !*controllers;
	if (!unified && !has_cpu_controller(controllers))
		return INT_MAX;
	return lineage_quota(mount, line, unified);
}

int cpus_quota(const char *membership, const char *mount)
{
	FILE *file = fopen(membership, "re");
	uint64_t cpus = INT_MAX;
	char line[PATH_MAX];

	if (!file)
		return INT_MAX;
	while (fgets(line, sizeof(line), file))
		cpus = min_u64(cpus, membership_quota(line, mount));
	fclose(file);
	return (int)cpus;
}

/* The main thread stands for the process: the caller may be pinned to a single CPU. */
static bool get_process_affinity(cpu_mask mask)
{
	return sched_getaffinity(getpid(), sizeof(cpu_mask), mask) == 0;
}

int cpus_usable(void)
{
	cpu_mask mask;
	long cpus = get_process_affinity(mask) ? CPU_COUNT_S(sizeof(mask), mask) :
						 sysconf(_SC_NPROCESSORS_ONLN);

	return cpus < 1 ? 1 : (int)min_u64(cpus, cpus_quota("/proc/self/cgroup", "/sys/fs/cgroup"));
}

void cpus_unpin_thread(void)
{
	cpu_mask mask;

	if (get_process_affinity(mask))
		sched_setaffinity(0, sizeof(mask), mask);
}
