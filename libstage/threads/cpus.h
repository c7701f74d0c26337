/* The CPUs that this process may use. */
#pragma once

/* Counts the CPUs that the process's affinity and cgroup quota allow; at least 1. */
int cpus_usable(void);

/* Counts the machine's CPUs that have nothing to run now, which may be below 0. Or INT_MAX. */
int cpus_idle(void);

/* Gives the calling thread the affinity of the process's main thread, if that is permitted. */
void cpus_unpin_thread(void);
