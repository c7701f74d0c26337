#include "threads/cpus.h"

#include <sched.h>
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

void cpus_unpin_thread(void)
{
	cpu_mask mask;

	if (get_process_affinity(mask))
		sched_setaffinity(0, sizeof(mask), mask);
}
