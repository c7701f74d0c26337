/*
 * A bounded cache of small malloc() blocks, for records that come and go with every item.
 *
 * They are freed in batches, and often by another thread than made them, which is the worst case
 * for malloc()'s own per-thread caches. It takes no lock.
 */
#pragma once

#include <stdlib.h>

#include "core/util.h"

#define RECYCLER_STEP 16
#define RECYCLER_BINS 64

/* Cache nothing under AddressSanitizer, since reuse would hide a use after free. */
#if HAVE_ADDRESS_SANITIZER
#define RECYCLER_MAX_BYTES 0
#else
#define RECYCLER_MAX_BYTES (1 << 20)
#endif

/* All zeros is an empty cache. */
struct recycler {
	void *first[RECYCLER_BINS];
	size_t bytes;
};

static inline void *recycler_alloc(struct recycler *cache, size_t size)
{
	size_t rounded = align_up(size, RECYCLER_STEP), bin = rounded / RECYCLER_STEP;
	void **block = bin < RECYCLER_BINS ? cache->first[bin] : NULL;

	if (unlikely(!block))
		return malloc(rounded);
	cache->first[bin] = *block;
	cache->bytes -= rounded;
	return block;
}

/* @size is the one that was passed to recycler_alloc(). */
static inline void recycler_free(struct recycler *cache, void *block, size_t size)
{
	size_t rounded = align_up(size, RECYCLER_STEP), bin = rounded / RECYCLER_STEP;

	if (unlikely(bin >= RECYCLER_BINS || cache->bytes + rounded > RECYCLER_MAX_BYTES)) {
		free(block);
		return;
	}
	*(void **)block = cache->first[bin];
	cache->first[bin] = block;
	cache->bytes += rounded;
}

static inline void recycler_empty(struct recycler *cache)
{
	for (size_t bin = 1; bin < RECYCLER_BINS; bin++)
		while (cache->first[bin])
			free(recycler_alloc(cache, bin * RECYCLER_STEP));
}
