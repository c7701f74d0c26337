/* What this process's cgroups allow it. */
#pragma once

#include <stdint.h>

#define CGROUP_MEMBERSHIP "/proc/self/cgroup"
#define CGROUP_MOUNT	  "/sys/fs/cgroup"

/*
 * The tightest limit on a cgroup or its ancestors, or UINT64_MAX: in CPUs rounded up, and in
 * bytes. @membership is a file like CGROUP_MEMBERSHIP, and @mount a folder like CGROUP_MOUNT.
 */
uint64_t cgroup_cpus(const char *membership, const char *mount);
uint64_t cgroup_memory(const char *membership, const char *mount);
