/* Sparse shared memory that has no name, and whose size nobody can change. */
#pragma once

#include "core/util.h"

/* All zeros is unmapped. */
struct shm {
	char *base;
	size_t size;
};

/* Creates and maps the memory. Returns its descriptor or a negative errno. */
int shm_create(struct shm *shm, const char *label, uint64_t size);
/* A forked child does not inherit the mapping. */
int shm_map(struct shm *shm, int fd, uint64_t size);
/* Lets children inherit the mapping after all, since the application has pointers into it. */
void shm_keep_in_children(struct shm *shm);
void shm_unmap(struct shm *shm);
