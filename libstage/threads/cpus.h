/* The CPUs that this process may use. */
#ifndef THREADS_CPUS_H
#define THREADS_CPUS_H

/* By its affinity and its cgroup's quota; at least 1. */
int cpus_usable(void);

/* Gives the calling thread the affinity of the process's main thread, if that is permitted. */
void cpus_unpin_thread(void);

#endif
