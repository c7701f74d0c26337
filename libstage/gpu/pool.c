#include "gpu/pool.h"

#include "core/error.h"
#include "io/fd.h"

/* Segments grow with the pool, between these sizes, because each costs a descriptor. */
#define MIN_SEGMENT (16 << 20)
#define MAX_SEGMENT (1 << 30)

void gpu_pool_init(struct gpu_pool *pool)
{
	*pool = (struct gpu_pool){ .heap_end = 0 };
	pthread_mutex_init(&pool->lock, NULL);
	heap_init(&pool->heap, GPU_ALIGN, &pool->records);
	list_init(&pool->segments);
}

void gpu_pool_destroy(struct gpu_pool *pool, struct gpu_card *card)
{
	gpu_pool_trim(pool, card);
	heap_destroy(&pool->heap);
	recycler_empty(&pool->records);
	pthread_mutex_destroy(&pool->lock);
}

static void free_buffer(struct foreign_buffer *base)
{
	struct gpu_buffer *buffer = container_of(base, struct gpu_buffer, base);
	struct gpu_pool *pool = buffer->segment->pool;

	pthread_mutex_lock(&pool->lock);
	heap_give(&pool->heap, base->buffer.extent, EXTENT_COLD);
	buffer->segment->users--;
	pool->usage.in_use -= base->buffer.size;
	pool->usage.pending -= buffer->pending ? base->buffer.size : 0;
	pool->usage.buffers--;
	pthread_mutex_unlock(&pool->lock);
	free(buffer);
}

static void fill_buffer(struct gpu_pool *pool, struct gpu_buffer *buffer, struct extent *extent)
{
	struct gpu_segment *segment = container_of(pool->segments.next, struct gpu_segment, link);
	uint64_t address;

	while (extent->offset - segment->heap_offset >= segment->mapping.size)
		segment = container_of(segment->link.next, struct gpu_segment, link);
	address = segment->mapping.address + (extent->offset - segment->heap_offset);
	buffer->base = (struct foreign_buffer){ { address, extent->size, 1, extent }, free_buffer };
	buffer->segment = segment;
	buffer->pending = false;
	buffer->scan = 0;
	segment->users++;
	pool->usage.in_use += extent->size;
	pool->usage.peak = max_u64(pool->usage.peak, pool->usage.in_use);
	pool->usage.buffers++;
}

int gpu_pool_alloc(struct gpu_pool *pool, uint64_t size, struct buffer **bufferp)
{
	struct gpu_buffer *buffer = malloc(sizeof(*buffer));
	struct extent *extent;
	int ret;

	if (!buffer)
		return fail_nomem();
	pthread_mutex_lock(&pool->lock);
	/* All free device memory counts as cold, since reuse is no faster there. */
	ret = heap_take(&pool->heap, EXTENT_COLD, align_up(size ?: 1, GPU_ALIGN), &extent);
	if (!ret)
		fill_buffer(pool, buffer, extent);
	pthread_mutex_unlock(&pool->lock);
	if (ret)
		free(buffer);
	else
		*bufferp = &buffer->base.buffer;
	return ret;
}

void gpu_buffer_note_pending(struct buffer *base, uint64_t scan)
{
	struct gpu_buffer *buffer = container_of(base, struct gpu_buffer, base.buffer);
	struct gpu_pool *pool = buffer->segment->pool;

	buffer->pending_refs = buffer->scan == scan ? buffer->pending_refs + 1 : 1;
	buffer->scan = scan;
	if (buffer->pending_refs < base->refs)
		return;
	pthread_mutex_lock(&pool->lock);
	pool->usage.pending += buffer->pending ? 0 : base->size;
	buffer->pending = true;
	pthread_mutex_unlock(&pool->lock);
}

static void free_segment(struct gpu_segment *segment, struct gpu_card *card)
{
	gpu_unmap(card, &segment->mapping);
	fd_close(segment->fd);
	free(segment);
}

static int add_segment(struct gpu_pool *pool, struct gpu_segment *segment)
{
	int ret;

	pthread_mutex_lock(&pool->lock);
	segment->heap_offset = pool->heap_end;
	ret = heap_grow(&pool->heap, segment->heap_offset, segment->mapping.size);
	if (!ret) {
		/* The gap keeps a buffer from straddling two segments. */
		pool->heap_end += segment->mapping.size + GPU_ALIGN;
		pool->usage.reserved += segment->mapping.size;
		list_add_head(&pool->segments, &segment->link);
	}
	pthread_mutex_unlock(&pool->lock);
	return ret;
}

int gpu_pool_grow(struct gpu_pool *pool, struct gpu_card *card, uint64_t size, uint32_t id)
{
	uint64_t step =
		min_u64(max_u64(gpu_pool_usage(pool).reserved / 4, MIN_SEGMENT), MAX_SEGMENT);
	struct gpu_segment *segment = calloc(1, sizeof(*segment));
	int ret;

	if (!segment)
		return fail_nomem();
	segment->pool = pool;
	segment->id = id;
	size = size ?: 1;
	/* Make the segment a multiple of @size, since tensors mostly repeat one size. */
	ret = gpu_map_new(card, max_u64(step / size, 1) * size, &segment->mapping, &segment->fd);
	if (ret == -ENOMEM) {
		gpu_pool_trim(pool, card);
		ret = gpu_map_new(card, size, &segment->mapping, &segment->fd);
	}
	if (ret) {
		free(segment);
		return ret;
	}
	ret = add_segment(pool, segment);
	if (ret)
		free_segment(segment, card);
	return ret;
}

void gpu_pool_trim(struct gpu_pool *pool, struct gpu_card *card)
{
	struct gpu_segment *segment, *next;
	struct list unused;

	list_init(&unused);
	pthread_mutex_lock(&pool->lock);
	list_for_each_safe(segment, next, &pool->segments, link) {
		if (segment->users)
			continue;
		heap_shrink(&pool->heap, segment->heap_offset);
		pool->usage.reserved -= segment->mapping.size;
		list_del(&segment->link);
		list_add_tail(&unused, &segment->link);
	}
	pthread_mutex_unlock(&pool->lock);
	list_for_each_safe(segment, next, &unused, link)
		free_segment(segment, card);
}

struct gpu_usage gpu_pool_usage(struct gpu_pool *pool)
{
	struct gpu_usage usage;

	pthread_mutex_lock(&pool->lock);
	usage = pool->usage;
	pthread_mutex_unlock(&pool->lock);
	return usage;
}

struct gpu_segment *gpu_segment_hold(struct gpu_pool *pool, uint32_t id)
{
	struct gpu_segment *segment;

	pthread_mutex_lock(&pool->lock);
	list_for_each(segment, &pool->segments, link) {
		if (segment->id == id) {
			segment->users++;
			break;
		}
	}
	pthread_mutex_unlock(&pool->lock);
	return segment;
}

void gpu_segment_unhold(struct gpu_segment *segment)
{
	struct gpu_pool *pool = segment->pool;

	pthread_mutex_lock(&pool->lock);
	segment->users--;
	pthread_mutex_unlock(&pool->lock);
}
