#include "threads/cpus.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/cgroup.h"
#include "core/util.h"

/* Sized for 8192 CPUs, since the kernel refuses a mask smaller than its own. */
typedef cpu_set_t cpu_mask[8192 / CPU_SETSIZE];

/* Reads the main thread's affinity, since the caller may be pinned to a single CPU. */
static bool get_process_affinity(cpu_mask mask)
{
	return sched_getaffinity(getpid(), sizeof(cpu_mask), mask) == 0;
}

int cpus_usable(void)
{
	cpu_mask mask;
	long cpus = get_process_affinity(mask) ? CPU_COUNT_S(sizeof(mask), mask) :
						 sysconf(_SC_NPROCESSORS_ONLN);

	return cpus < 1 ? 1 : (int)min_u64(cpus, cgroup_cpus(CGROUP_MEMBERSHIP, CGROUP_MOUNT));
}

int cpus_idle(void)
{
	FILE *file = fopen("/proc/loadavg", "re");
	char line[128], *runnable;

	if (!file)
		return INT_MAX;
	/* The fourth word is "runnable/all". */
	runnable = fgets(line, sizeof(line), file) ? strchr(line, '/') : NULL;
	fclose(file);
	runnable = runnable ? memrchr(line, ' ', runnable - line) : NULL;
	if (!runnable)
		return INT_MAX;
	return (int)(sysconf(_SC_NPROCESSORS_ONLN) - strtol(runnable, NULL, 10));
}

void cpus_unpin_thread(void)
{
	cpu_mask mask;

	if (get_process_affinity(mask))
		sched_setaffinity(0, sizeof(mask), mask);
}
