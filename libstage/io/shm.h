/* Sparse shared memory that has no name, and whose size nobody can change. */
#ifndef IO_SHM_H
#define IO_SHM_H

#include "core/util.h"

/* All zeros is unmapped. */
struct shm {
	char *base;
	size_t size;
};

/* Creates and maps it. Returns its descriptor or a negative errno. */
int shm_create(struct shm *shm, const char *label, uint64_t size);
/* A forked child does not inherit the mapping. */
int shm_map(struct shm *shm, int fd, uint64_t size);
/* Undoes that, for memory whose addresses the application holds. */
void shm_keep_in_children(struct shm *shm);
void shm_unmap(struct shm *shm);

#endif
