/* The CPUs that this process may use. */
#ifndef CORE_DEVICE_CPUS_H
#define CORE_DEVICE_CPUS_H

/* By its affinity and its cgroup's quota; at least 1. */
int cpus_usable(void);

/*
 * The tightest quota on a cgroup or its ancestors, in CPUs rounded up, or INT_MAX. @membership is
 * a file like /proc/self/cgroup, and @mount a folder like /sys/fs/cgroup.
 */
int cpus_quota(const char *membership, const char *mount);

/* Gives the calling thread the affinity of the process's main thread, if that is permitted. */
void cpus_unpin_thread(void);

#endif
