/* Where in its address space a process maps a pool. Any thread may call these. */
#pragma once

#include "io/shm.h"

/* Like shm_map(), but forked children inherit the mapping: the application has pointers into it. */
int pool_map(struct shm *shm, int fd, uint64_t size);
/* Harmless if repeated. */
void pool_unmap(struct shm *shm);
