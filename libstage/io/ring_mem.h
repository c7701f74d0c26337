/* A ring's shared memory as both sides see it, and the allocator of its argument areas. */
#pragma once

#include <stage/uapi.h>

#include "io/barrier.h"

struct ring_mem {
	struct stage_ring_header *header;
	struct stage_ring_claims *claims;
	struct stage_sqe *sqes;
	struct stage_cqe *cqes;
	char *sq_args, *cq_args;
	uint32_t mask; /* slots - 1 */
	uint32_t arg_size;
};

void ring_layout_init(struct stage_ring_layout *layout, uint32_t entries);
void ring_mem_init(struct ring_mem *mem, char *base, const struct stage_ring_layout *layout);

/*
 * Every line of a ring was last used by the other side's CPU. Asking for lines this many entries,
 * or bytes of arguments, ahead lets the misses overlap instead of each stalling in turn.
 */
#define AHEAD_ENTRIES 8
#define AHEAD_BYTES   1024

/*
 * With a request or two at a time, there is nothing ahead to ask for, and each line would be missed
 * in turn. So a side that sees fewer new entries than this asks for all that it will touch at once.
 */
#define FEW_ENTRIES 4
/*
 * The smallest batch that the scheduling rules apply to. For fewer requests, latency matters more.
 */
#define MIN_BATCH 32

/* Prefetches the arguments that follow @args. The address need not be valid. */
static inline void fetch_args_to_write(const char *args)
{
	fetch_to_write(args + AHEAD_BYTES);
	fetch_to_write(args + AHEAD_BYTES + 64);
}

/* These two are for the arguments of one small tensor, wherever they begin in their line. */
static inline void fetch_record_to_write(const char *args)
{
	fetch_to_write(args);
	fetch_to_write(args + 64);
	fetch_to_write(args + 128);
}

static __hot_inline void fetch_record_to_read(const char *args)
{
	__builtin_prefetch(args);
	__builtin_prefetch(args + 64);
	__builtin_prefetch(args + 128);
}

static inline void fetch_args_to_read(const char *area, const uint32_t *off)
{
	const char *args = area + load_relaxed(off);

	__builtin_prefetch(args);
	__builtin_prefetch(args + 64);
}

/*
 * An argument area is freed in the order that it is filled, so the writer alone keeps track of
 * it: the reader's queue index tells how much is done with.
 */
struct arg_fifo {
	uint32_t head, tail; /* offsets; equal when nothing is in use */
	uint32_t size, mask;
	uint32_t *starts; /* for each slot, the tail before its entry was added */
};

#define ARG_FIFO_FULL UINT32_MAX

int arg_fifo_init(struct arg_fifo *fifo, const struct ring_mem *mem);
void arg_fifo_destroy(struct arg_fifo *fifo);

/* Where @len bytes would go, or ARG_FIFO_FULL. Nothing is taken until arg_fifo_commit(). */
static inline uint32_t arg_fifo_find(const struct arg_fifo *fifo, uint32_t len)
{
	/* The padded entry must stop short of the head, or the area would look empty. */
	len = align_up(len, STAGE_ARG_ALIGN);
	if (fifo->tail < fifo->head)
		return len < fifo->head - fifo->tail ? fifo->tail : ARG_FIFO_FULL;
	if (len <= fifo->size - fifo->tail)
		return fifo->tail;
	return len < fifo->head ? 0 : ARG_FIFO_FULL;
}

/* Whether to reclaim now, so that a large area is reused from its start and stays in cache. */
static inline bool arg_fifo_should_rewind(const struct arg_fifo *fifo)
{
	return fifo->tail > (256 << 10);
}

/* Call for every entry, with arguments or without. */
static inline void arg_fifo_commit(struct arg_fifo *fifo, uint32_t index, uint32_t off,
				   uint32_t len)
{
	fifo->starts[index & fifo->mask] = fifo->tail;
	if (len)
		fifo->tail = align_up(off + len, STAGE_ARG_ALIGN);
}

/* Frees the arguments of the entries before @consumed, of the @produced that were committed. */
static inline void arg_fifo_reclaim(struct arg_fifo *fifo, uint32_t consumed, uint32_t produced)
{
	if (consumed != produced) {
		fifo->head = fifo->starts[consumed & fifo->mask];
		return;
	}
	/* Restart at 0, which keeps a lightly used ring within a few cache lines. */
	fifo->head = 0;
	fifo->tail = 0;
}
