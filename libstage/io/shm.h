/* Sparse shared memory that has no name, and whose size nobody can change. */
#pragma once

#include "core/util.h"

/* The size of a huge page where a page has 4 KiB. Only a mapping aligned to it can have them. */
#define HUGE_PAGE (UINT64_C(2) << 20)

/* All zeros is unmapped. */
struct shm {
	char *base;
	size_t size;
	/* Set if a pool is already unmapped but for its tensors' pages. They end here. */
	char *kept_end;
};

/* Returns the descriptor or a negative errno. @seals are those besides the ones of its size. */
int shm_create_file(const char *label, uint64_t size, int seals);
/* Creates and maps the memory. Returns its descriptor or a negative errno. */
int shm_create(struct shm *shm, const char *label, uint64_t size);
/* The same, but maps only the first @mapped bytes. */
int shm_create_partly_mapped(struct shm *shm, const char *label, uint64_t size, uint64_t mapped);
/* A forked child does not inherit the mapping. */
int shm_map(struct shm *shm, int fd, uint64_t size);
/* The same at @start, unless that is NULL. -EEXIST, without a message, if there is no room. */
int shm_map_at(struct shm *shm, int fd, uint64_t size, void *start);
/* Lets children inherit the mapping after all, since the application has pointers into it. */
void shm_keep_in_children(struct shm *shm);
/* Maps more or less of the same memory, perhaps elsewhere. */
int shm_remap(struct shm *shm, uint64_t size);
void shm_unmap(struct shm *shm);
