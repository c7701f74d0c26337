#include "core/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/util.h"

struct controller {
	const char *name;
	/* Reads the limit of the group at @dir, in the unified or the v1 hierarchy. */
	uint64_t (*limit)(const char *dir, bool unified);
};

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

static uint64_t cpu_limit(const char *dir, bool unified)
{
	uint64_t quota = read_positive(dir, unified ? "cpu.max" : "cpu.cfs_quota_us", 0);
	uint64_t period = unified ? read_positive(dir, "cpu.max", 1) :
				    read_positive(dir, "cpu.cfs_period_us", 0);

	return quota && period ? (quota - 1) / period + 1 : UINT64_MAX;
}

/* Past memory.high a process is not killed, but it stalls. */
static uint64_t memory_limit(const char *dir, bool unified)
{
	uint64_t max = read_positive(dir, unified ? "memory.max" : "memory.limit_in_bytes", 0);
	uint64_t high = unified ? read_positive(dir, "memory.high", 0) : 0;

	return min_u64(max ?: UINT64_MAX, high ?: UINT64_MAX);
}

/* The tightest limit from @group up to the root, which is all that a container may see. */
static uint64_t lineage_limit(const struct controller *controller, const char *mount, char *group,
			      bool unified)
{
	uint64_t limit = UINT64_MAX;

	for (;;) {
		char dir[PATH_MAX], *slash = strrchr(group, '/');

		snprintf(dir, sizeof(dir), "%s/%s%s", mount, unified ? "" : controller->name,
			 group);
		limit = min_u64(limit, controller->limit(dir, unified));
		if (!slash)
			return limit;
		*slash = '\0';
	}
}

static bool is_listed(const struct controller *controller, char *list)
{
	while (list)
		if (strcmp(strsep(&list, ","), controller->name) == 0)
			return true;
	return false;
}

/* A line is ID:CONTROLLERS:GROUP, with no controllers for the unified hierarchy. */
static uint64_t line_limit(const struct controller *controller, char *line, const char *mount)
{
	char *controllers;
	bool unified;

	line[strcspn(line, "\n")] = '\0';
	strsep(&line, ":");
	controllers = strsep(&line, ":");
	if (!line)
		return UINT64_MAX;
	unified = !*controllers;
	if (!unified && !is_listed(controller, controllers))
		return UINT64_MAX;
	return lineage_limit(controller, mount, line, unified);
}

static uint64_t tightest_limit(const struct controller *controller, const char *membership,
			       const char *mount)
{
	FILE *file = fopen(membership, "re");
	uint64_t limit = UINT64_MAX;
	char line[PATH_MAX];

	if (!file)
		return limit;
	while (fgets(line, sizeof(line), file))
		limit = min_u64(limit, line_limit(controller, line, mount));
	fclose(file);
	return limit;
}

uint64_t cgroup_cpus(const char *membership, const char *mount)
{
	return tightest_limit(&(struct controller){ "cpu", cpu_limit }, membership, mount);
}

uint64_t cgroup_memory(const char *membership, const char *mount)
{
	return tightest_limit(&(struct controller){ "memory", memory_limit }, membership, mount);
}
