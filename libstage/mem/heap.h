/*
 * An allocator of address ranges. It never touches the memory, and keeps its records apart from
 * it, so the memory may be a GPU's or be writable by other processes.
 *
 * Free ranges are warm, with their pages still there, or cold. Warm ones are used first, because
 * faulting in fresh pages is about ten times slower. Neighbours in the same state are merged, and
 * both kinds are kept in size bins with a bitmap, so every operation takes constant time.
 */
#pragma once

#include "core/containers/list.h"
#include "core/containers/recycler.h"

enum extent_state {
	EXTENT_WARM,
	EXTENT_COLD,
	EXTENT_TAKEN,
};

struct extent {
	uint64_t offset, size;
	enum extent_state state;
	struct list by_address;
	struct list by_size;
};

/* Eight bins for each power of two, for ranges of up to 2^42 grains. */
#define HEAP_BINS 320

struct free_extents {
	uint64_t bytes;
	uint64_t filled[HEAP_BINS / 64];
	struct list bins[HEAP_BINS];
};

struct heap {
	unsigned int grain_bits;
	struct list extents;
	struct free_extents free[EXTENT_TAKEN];
	struct recycler *records;
};

/* Offsets and sizes are multiples of @grain, a power of two. */
void heap_init(struct heap *heap, uint64_t grain, struct recycler *records);
void heap_destroy(struct heap *heap);
/* Adds a cold range above all earlier ones. It merges with the last if the two touch. */
int heap_grow(struct heap *heap, uint64_t offset, uint64_t size);
/* Forgets the free range that starts at @offset. */
void heap_shrink(struct heap *heap, uint64_t offset);

/* Takes @size bytes from the ranges in @state. 0, -ENOSPC without a message, or -ENOMEM. */
int heap_take(struct heap *heap, enum extent_state state, uint64_t size, struct extent **extentp);
void heap_give(struct heap *heap, struct extent *extent, enum extent_state state);

/*
 * Takes about @size bytes of one warm range, for the caller to discard and give back cold. The
 * range is cut at a multiple of @page, and widened over cold neighbours to multiples of @huge. A
 * part of a page cannot be discarded, nor a part of a huge page of which anything is pinned. NULL
 * if nothing is warm.
 */
struct extent *heap_take_to_cool(struct heap *heap, uint64_t size, uint64_t page, uint64_t huge);

/* Makes the cold ranges below @end warm. */
void heap_warm_up(struct heap *heap, uint64_t end);

static inline uint64_t heap_warm_bytes(const struct heap *heap)
{
	return heap->free[EXTENT_WARM].bytes;
}
