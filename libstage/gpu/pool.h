/*
 * One card's memory: buffers carved from segments, which are the unit of sharing.
 *
 * Only gpu_pool_grow() and gpu_pool_trim() call CUDA, and one thread at a time makes those calls.
 * Any thread may make the others. A steady stream reuses its segments, and so needs neither.
 */
#pragma once

#include <pthread.h>

#include "gpu/driver.h"
#include "mem/pool.h"

/* As cuMemAlloc() aligns, and as DLPack's consumers expect. */
#define GPU_ALIGN 256

struct gpu_segment {
	struct list link;
	struct gpu_pool *pool;
	uint32_t id;
	int fd;
	struct gpu_mapping mapping;
	uint64_t heap_offset;
	uint64_t users; /* buffers and holds */
};

/* The buffer's offset is its device address in this process. */
struct gpu_buffer {
	struct foreign_buffer base;
	struct gpu_segment *segment;
	bool pending;
	/* How many of its references the server's scan with that number has found pending. */
	uint64_t scan, pending_refs;
};

struct gpu_usage {
	uint64_t in_use, peak, reserved, buffers;
	uint64_t pending; /* bytes in use that are free once a stream has passed */
};

struct gpu_pool {
	pthread_mutex_t lock;
	struct heap heap;
	struct recycler records;
	struct list segments;
	uint64_t heap_end;
	struct gpu_usage usage;
};

void gpu_pool_init(struct gpu_pool *pool);
/* Call only when no buffer or hold is left. */
void gpu_pool_destroy(struct gpu_pool *pool, struct gpu_card *card);

/* Gives one reference. -ENOSPC, without a message, if no segment has room; or 0 or -ENOMEM. */
int gpu_pool_alloc(struct gpu_pool *pool, uint64_t size, struct buffer **bufferp);
/* Once one @scan has noted all of a buffer's references, it is pending until it is freed. */
void gpu_buffer_note_pending(struct buffer *base, uint64_t scan);
/* Adds a segment, to be known as @id, with room for @size bytes at least. */
int gpu_pool_grow(struct gpu_pool *pool, struct gpu_card *card, uint64_t size, uint32_t id);
/* Gives the unused segments back to the driver. */
void gpu_pool_trim(struct gpu_pool *pool, struct gpu_card *card);
struct gpu_usage gpu_pool_usage(struct gpu_pool *pool);

/* Keeps a segment from being trimmed while another process maps it. NULL if @id is unknown. */
struct gpu_segment *gpu_segment_hold(struct gpu_pool *pool, uint32_t id);
void gpu_segment_unhold(struct gpu_segment *segment);

/* NULL for a buffer of the host's pool. */
static inline struct gpu_segment *buffer_segment(struct buffer *buffer)
{
	return buffer->zone ? NULL : container_of(buffer, struct gpu_buffer, base.buffer)->segment;
}
