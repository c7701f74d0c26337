/*
 * An allocator of small records that come and go with every item. It takes no lock.
 *
 * malloc() does not suit them: they are freed in batches, often by another thread than made them,
 * and it neither gives their pages back nor says how many it keeps. So records of one size share a
 * slab, whose pages can go once it is empty. In front of the slabs is a bounded cache.
 */
#pragma once

#include <stdlib.h>

#include "core/util.h"

#define RECYCLER_STEP	   16
#define RECYCLER_BINS	   64
#define RECYCLER_MAX_BYTES (1 << 20)

/* All zeros is empty. */
struct recycler {
	void *first[RECYCLER_BINS]; /* the cache, by size */
	size_t bytes;		    /* in the cache */
	size_t resident, idle;	    /* bytes of all slabs that have pages, and of the empty ones */
	struct slab *open[RECYCLER_BINS]; /* slabs that have room, by size */
	struct slab *empty, *cold;	  /* with and without their pages */
	struct slab_arena *arenas;
};

void *slab_alloc(struct recycler *cache, size_t bin);
void slab_free(struct recycler *cache, void *block);
/* Returns the cached blocks to their slabs, which they keep from being empty. */
void recycler_flush(struct recycler *cache);
/* Gives about @bytes of empty slabs back to the system. Returns how many it gave. */
size_t recycler_trim(struct recycler *cache, size_t bytes);
/* Once all blocks are freed. */
void recycler_empty(struct recycler *cache);

/* AddressSanitizer gets every block, since reuse would hide a use after free. */
static inline bool recycler_uses_malloc(size_t bin)
{
	return HAVE_ADDRESS_SANITIZER || unlikely(bin >= RECYCLER_BINS);
}

static inline void *recycler_alloc(struct recycler *cache, size_t size)
{
	size_t rounded = align_up(size, RECYCLER_STEP), bin = rounded / RECYCLER_STEP;
	void **block;

	if (recycler_uses_malloc(bin))
		return malloc(rounded);
	block = cache->first[bin];
	if (unlikely(!block))
		return slab_alloc(cache, bin);
	cache->first[bin] = *block;
	/* The next block is often in the cache of the processor that freed it. */
	fetch_to_write(*block);
	cache->bytes -= rounded;
	return block;
}

/* @size is the one that was passed to recycler_alloc(). */
static inline void recycler_free(struct recycler *cache, void *block, size_t size)
{
	size_t rounded = align_up(size, RECYCLER_STEP), bin = rounded / RECYCLER_STEP;

	if (recycler_uses_malloc(bin)) {
		free(block);
	} else if (unlikely(cache->bytes + rounded > RECYCLER_MAX_BYTES)) {
		slab_free(cache, block);
	} else {
		*(void **)block = cache->first[bin];
		cache->first[bin] = block;
		cache->bytes += rounded;
	}
}
