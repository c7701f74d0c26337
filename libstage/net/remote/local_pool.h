/*
 * The memory of a remote context. It plays the part of the server's pool: the client gets buffers
 * by reference and releases them in the usual way. The caller serializes all calls.
 */
#pragma once

#include "core/containers/id_table.h"
#include "mem/pool.h"
#include "net/module.h"

struct local_pool {
	struct pool pool;
	struct recycler records;
	struct shm shm; /* a struct ctx_mem */
	struct id_table refs;
};

/* A @limit of 0 is the default. */
int local_pool_init(struct local_pool *local, uint64_t limit);
/* Harmless on all zeros, and after a failure. */
void local_pool_destroy(struct local_pool *local);

/* Gives the client a reference. -ENOSPC if the pool is full, with a message, or another error. */
int local_pool_alloc(struct local_pool *local, uint64_t size, struct stage_buffer_record *record);
/* Like local_pool_alloc(), but ignores the limit: for a result that has already left its map. */
int local_pool_alloc_anyway(struct local_pool *local, uint64_t size,
			    struct stage_buffer_record *record);
/* Drops a reference that the client was never given. */
void local_pool_drop(struct local_pool *local, uint32_t ref);
/* Drops the references that the client has released. */
void local_pool_collect(struct local_pool *local);

/* Returns the buffer that @record lies in, for buffer_unref(), or NULL if there is none. */
struct buffer *local_pool_get(struct local_pool *local, const struct stage_tensor_record *record);

static inline struct ctx_mem *local_pool_mem(const struct local_pool *local)
{
	return (void *)local->shm.base;
}
