/* The CPUs that this process may use. */
#pragma once

/* Counts the CPUs that the process's affinity and cgroup quota allow; at least 1. */
int cpus_usable(void);

/* Gives the calling thread the affinity of the process's main thread, if that is permitted. */
void cpus_unpin_thread(void);
