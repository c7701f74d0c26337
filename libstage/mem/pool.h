/*
 * The host pool: reference-counted buffers in one sparse memfd, under a limit.
 *
 * The limit counts bytes in use, not addresses. The file is several times as large, so that holes
 * do not waste any of it. The caller serializes all calls but pool_discard().
 *
 * The pages that those bytes take can be many more: free ones are kept for reuse, and one small
 * buffer or record keeps a page that others have left. So the pool counts its footprint too, and
 * has a ceiling for that. At the ceiling it gives free pages back, and with none left it is full.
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
	uint64_t epoch;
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

/* A page of the small buffers' zone. */
struct shared_page {
	uint16_t buffers : 15;
	uint16_t resident : 1;
};

struct pool {
	struct shm shm;
	int fd;
	uint64_t page;
	uint64_t limit, used, peak;
	uint64_t freed;	     /* rises whenever a request that was refused might now fit */
	uint64_t grace;	     /* bytes allowed past the limit; set only around a call */
	uint64_t file_bytes; /* in the file's pages, but for those that are cold */
	uint64_t nr_buffers;
	uint64_t epoch;
	uint64_t old_bytes, new_bytes; /* of the buffers of earlier epochs, and of this one */
	/* A GPU has pinned pages of large buffers, which therefore must not be discarded. */
	bool pinned;
	unsigned int nr_discarding; /* pieces that are taken and not yet returned */
	struct recycler *records;
	struct pool_zone zones[2];
	struct pool_spares spares;
	struct shared_page *shared_pages; /* up to the highest that was ever used */
	uint64_t nr_shared_pages;
	/* The part of the file that holds buffers of a page or more, and nothing else. */
	uint64_t large_start, large_end;
	uint64_t vacant_bytes; /* in those that are resident, and hold no buffer */
	uint64_t idle_records; /* records->idle at the last pool_age() */
	uint64_t surplus_records;
};

/* Half of the memory that the process can count on, or less where address space is short. */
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

/* The pages of buffers and of records. An eighth is added for the tables that find the records. */
static inline uint64_t pool_footprint(const struct pool *pool)
{
	return pool->file_bytes + pool->records->resident + pool->records->resident / 8;
}

/* The limit and @sixteenths more. A small pool gets more, since pages come whole. */
static inline uint64_t pool_limit_plus(const struct pool *pool, unsigned int sixteenths)
{
	return pool->limit + sixteenths * max_u64(pool->limit / 16, 1 << 20);
}

static inline uint64_t pool_ceiling(const struct pool *pool)
{
	return pool_limit_plus(pool, 3);
}

/* Whether free pages are to be given back now, however lately they were used. */
static inline bool pool_overgrown(const struct pool *pool)
{
	return pool_footprint(pool) > pool_limit_plus(pool, 2);
}

/* Gives back free pages, so that @bytes of new ones fit under the ceiling. False if they cannot. */
bool pool_make_room(struct pool *pool, uint64_t bytes);

/* Whether @bytes of records can be counted with pool_charge_anyway(). */
static inline bool pool_has_room(const struct pool *pool, uint64_t bytes)
{
	return pool->used + bytes <= pool->limit && pool_footprint(pool) <= pool_ceiling(pool);
}

static inline void pool_charge_anyway(struct pool *pool, uint64_t bytes)
{
	pool->used += bytes;
	raise_peak(&pool->peak, pool->used);
}

/* Counts memory that lies outside the file. False if it does not fit. */
static inline bool pool_charge(struct pool *pool, uint64_t bytes)
{
	if (pool->used + bytes > pool->limit + pool->grace)
		return false;
	if (unlikely(pool_footprint(pool) > pool_ceiling(pool) + pool->grace) &&
	    !pool_make_room(pool, 0))
		return false;
	pool_charge_anyway(pool, bytes);
	return true;
}

static inline void pool_uncharge(struct pool *pool, uint64_t bytes)
{
	pool->used -= bytes;
	pool->freed += bytes;
}

/* Counts all of today's buffers in old_bytes. */
static inline void pool_mark_old(struct pool *pool)
{
	pool->epoch++;
	pool->old_bytes += pool->new_bytes;
	pool->new_bytes = 0;
}

static inline uint64_t pool_warm_bytes(const struct pool *pool)
{
	return heap_warm_bytes(&pool->zones[0].heap) + heap_warm_bytes(&pool->zones[1].heap);
}

uint64_t pool_resident(const struct pool *pool);

/* Clears @pinned. Pinning may have faulted in any page below @end, so those count as warm. */
void pool_unpinned(struct pool *pool, uint64_t end);

/*
 * Giving pages back. pool_age() marks as surplus what has gone unused since its last call. Then
 * pool_take_surplus(), pool_discard() and pool_return_cold() each handle one piece; the second is
 * slow, and needs no lock.
 */
struct pool_piece {
	struct pool_zone *zone;
	struct extent *extent; /* NULL if it was records, which are given back at once */
	uint64_t offset, size;
	uint64_t warm; /* how many of its bytes were */
};

void pool_age(struct pool *pool);
bool pool_take_surplus(struct pool *pool, struct pool_piece *piece);
void pool_discard(const struct pool *pool, const struct pool_piece *piece);
void pool_return_cold(const struct pool_piece *piece);
/* Gives back all free pages at once. */
void pool_trim(struct pool *pool);
