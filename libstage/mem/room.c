#include "mem/room.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "core/cgroup.h"
#include "core/util.h"

#define OVERCOMMIT_NEVER 2

/* The number after @label, on the first line that begins with it. 0 if there is none. */
static uint64_t read_labelled(const char *proc, const char *name, const char *label)
{
	char path[PATH_MAX], line[256];
	uint64_t value = 0;
	FILE *file;

	snprintf(path, sizeof(path), "%s/%s", proc, name);
	file = fopen(path, "re");
	if (!file)
		return 0;
	while (!value && fgets(line, sizeof(line), file))
		if (strncmp(line, label, strlen(label)) == 0)
			value = strtoull(line + strlen(label), NULL, 10);
	fclose(file);
	return value;
}

uint64_t room_to_commit(const char *proc)
{
	uint64_t limit;

	if (read_labelled(proc, "sys/vm/overcommit_memory", "") != OVERCOMMIT_NEVER)
		return UINT64_MAX;
	limit = read_labelled(proc, "meminfo", "CommitLimit:");
	if (!limit)
		return UINT64_MAX;
	return (limit - min_u64(limit, read_labelled(proc, "meminfo", "Committed_AS:"))) << 10;
}

uint64_t room_to_map(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur == RLIM_INFINITY)
		return UINT64_MAX;
	return limit.rlim_cur -
	       min_u64(limit.rlim_cur, read_labelled("/proc", "self/status", "VmSize:") << 10);
}

uint64_t room_in_memory(void)
{
	uint64_t machine = (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);

	return min_u64(min_u64(machine, room_to_commit("/proc")),
		       cgroup_memory(CGROUP_MEMBERSHIP, CGROUP_MOUNT));
}
