/*
 * The host pool: reference-counted buffers in one sparse memfd, under a limit.
 *
 * The limit counts bytes in use, not addresses. The file is several times as large, so that holes
 * do not waste any of it. The caller serializes all calls but pool_discard().
 */
#pragma once

#include "io/shm.h"
#include "mem/heap.h"

#define POOL_ALIGN 64

struct buffer {
	uint64_t offset, size;
	uint64_t refs;
	struct extent *extent;
	struct pool_zone *zone; /* NULL in a struct foreign_buffer */
};

/* Another allocator's memory, counted and passed around like the pool's. */
struct foreign_buffer {
	struct buffer buffer;
	void (*free)(struct foreign_buffer *foreign);
};

/* Buffers smaller than a page have a zone of their own, so that the others stay page-aligned. */
struct pool_zone {
	struct pool *pool;
	struct heap heap;
	uint64_t least_warm; /* the minimum of warm bytes since the last pool_age() */
	uint64_t surplus;    /* warm bytes to give back */
};

/* Buffers of the size that was last asked for, freed and not yet merged with their neighbours. */
struct pool_spares {
	uint64_t size;
	unsigned int nr;
	struct buffer *buffers[128];
};

struct pool {
	struct shm shm;
	int fd;
	uint64_t page;
	uint64_t limit, used, peak;
	uint64_t freed; /* bytes, in total */
	uint64_t grace; /* bytes allowed past the limit; set only around a call */
	uint64_t nr_buffers;
	/* A GPU has pinned pages of large buffers, which therefore must not be discarded. */
	bool pinned;
	struct recycler *records;
	struct pool_zone zones[2];
	struct pool_spares spares;
};

/* Half of the machine's memory, or of the cgroup's limit if that is less. */
uint64_t pool_default_limit(void);

int pool_init(struct pool *pool, uint64_t limit, struct recycler *records);
/* Does not discard the pages, which other processes may still read. Harmless if repeated. */
void pool_destroy(struct pool *pool);

/* What a buffer for @size bytes counts against the limit. @size is at most STAGE_MAX_POOL. */
uint64_t pool_rounded_size(const struct pool *pool, uint64_t size);
/* Gives one reference. -ENOSPC, without a message, if the pool is full; otherwise 0 or -ENOMEM. */
int pool_alloc(struct pool *pool, uint64_t size, struct buffer **bufferp);
void buffer_free(struct buffer *buffer);

static inline void buffer_ref(struct buffer *buffer)
{
	buffer->refs++;
}

static inline void buffer_unref(struct buffer *buffer)
{
	if (!--buffer->refs)
		buffer_free(buffer);
}

/* Counts memory that lies outside the file. False if it does not fit. */
static inline bool pool_charge(struct pool *pool, uint64_t bytes)
{
	if (pool->used + bytes > pool->limit + pool->grace)
		return false;
	pool->used += bytes;
	raise_peak(&pool->peak, pool->used);
	return true;
}

static inline void pool_uncharge(struct pool *pool, uint64_t bytes)
{
	pool->used -= bytes;
	pool->freed += bytes;
}

static inline uint64_t pool_warm_bytes(const struct pool *pool)
{
	return heap_warm_bytes(&pool->zones[0].heap) + heap_warm_bytes(&pool->zones[1].heap);
}

/* Whether free pages, added to those in use, take the pool past its limit. */
static inline bool pool_overgrown(const struct pool *pool)
{
	return pool->used + pool_warm_bytes(pool) > pool->limit + pool->limit / 8;
}

uint64_t pool_resident(const struct pool *pool);

/*
 * Giving pages back. pool_age() marks as surplus what has gone unused since its last call. Then
 * pool_take_surplus(), pool_discard() and pool_return_cold() each handle one piece; the second is
 * slow, and needs no lock.
 */
struct pool_piece {
	struct pool_zone *zone;
	struct extent *extent;
	uint64_t offset, size;
};

void pool_age(struct pool *pool);
bool pool_take_surplus(struct pool *pool, struct pool_piece *piece);
void pool_discard(const struct pool *pool, const struct pool_piece *piece);
void pool_return_cold(const struct pool_piece *piece);
