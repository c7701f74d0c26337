#include "mem/pool.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/cgroup.h"
#include "core/error.h"
#include "io/fd.h"

#define ZONE_SMALL 0
#define ZONE_LARGE 1

#define MIN_ZONE_SIZE (64 << 20)
/* The most that is discarded at once. That takes a few milliseconds, and delays requests. */
#define MAX_PIECE (16 << 20)
/* Bounds the spare buffers, because they do not count as free. */
#define MAX_SPARE_BYTES (8 << 20)

uint64_t pool_default_limit(void)
{
	uint64_t machine = (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);

	return min_u64(machine, cgroup_memory(CGROUP_MEMBERSHIP, CGROUP_MOUNT)) / 2;
}

int pool_init(struct pool *pool, uint64_t limit, struct recycler *records)
{
	uint64_t page = sysconf(_SC_PAGESIZE);
	uint64_t span = align_up(max_u64(limit, MIN_ZONE_SIZE), page);
	int ret;

	*pool = (struct pool){ .page = page, .limit = limit, .records = records };
	pool->zones[ZONE_SMALL].pool = pool;
	pool->zones[ZONE_LARGE].pool = pool;
	heap_init(&pool->zones[ZONE_SMALL].heap, POOL_ALIGN, records);
	heap_init(&pool->zones[ZONE_LARGE].heap, page, records);
	pool->fd = shm_create(&pool->shm, "libstage-pool", 6 * span);
	if (pool->fd < 0)
		return pool->fd;
	shm_keep_in_children(&pool->shm);
	ret = heap_grow(&pool->zones[ZONE_SMALL].heap, 0, 2 * span);
	if (!ret)
		ret = heap_grow(&pool->zones[ZONE_LARGE].heap, 2 * span, 4 * span);
	if (ret)
		pool_destroy(pool);
	return ret;
}

static void give_to_heap(struct pool *pool, struct buffer *buffer)
{
	heap_give(&buffer->zone->heap, buffer->extent, EXTENT_WARM);
	recycler_free(pool->records, buffer, sizeof(*buffer));
}

static void drop_spares(struct pool *pool)
{
	while (pool->spares.nr)
		give_to_heap(pool, pool->spares.buffers[--pool->spares.nr]);
}

void pool_destroy(struct pool *pool)
{
	if (!pool->shm.base)
		return;
	drop_spares(pool);
	heap_destroy(&pool->zones[ZONE_SMALL].heap);
	heap_destroy(&pool->zones[ZONE_LARGE].heap);
	shm_unmap(&pool->shm);
	fd_close(pool->fd);
}

uint64_t pool_rounded_size(const struct pool *pool, uint64_t size)
{
	return align_up(size ?: 1, size < pool->page ? POOL_ALIGN : pool->page);
}

static bool is_pinned(const struct pool_zone *zone)
{
	return zone->pool->pinned && zone == &zone->pool->zones[ZONE_LARGE];
}

/* Makes all free ranges cold, so that they merge. Warm and cold neighbours do not. */
static void cool_all(struct pool_zone *zone)
{
	struct pool_piece piece;
	struct extent *extent;

	/* Pinned pages are not discarded, only marked cold. */
	while (is_pinned(zone) &&
	       (extent = heap_take_to_cool(&zone->heap, UINT64_MAX, zone->pool->page)))
		heap_give(&zone->heap, extent, EXTENT_COLD);
	zone->surplus = heap_warm_bytes(&zone->heap);
	while (zone->surplus && pool_take_surplus(zone->pool, &piece)) {
		pool_discard(zone->pool, &piece);
		pool_return_cold(&piece);
	}
}

static int take_extent(struct pool_zone *zone, uint64_t size, struct extent **extentp)
{
	int ret = heap_take(&zone->heap, EXTENT_WARM, size, extentp);

	zone->least_warm = min_u64(zone->least_warm, heap_warm_bytes(&zone->heap));
	if (likely(ret != -ENOSPC))
		return ret;
	ret = heap_take(&zone->heap, EXTENT_COLD, size, extentp);
	if (likely(ret != -ENOSPC))
		return ret;
	cool_all(zone);
	return heap_take(&zone->heap, EXTENT_COLD, size, extentp);
}

static int carve_buffer(struct pool *pool, uint64_t size, struct buffer **bufferp)
{
	struct pool_zone *zone = &pool->zones[size < pool->page ? ZONE_SMALL : ZONE_LARGE];
	struct buffer *buffer = recycler_alloc(pool->records, sizeof(*buffer));
	struct extent *extent;
	int ret = buffer ? take_extent(zone, size, &extent) : fail_nomem();

	if (!ret) {
		*buffer = (struct buffer){ extent->offset, size, 0, extent, zone };
		*bufferp = buffer;
	} else if (buffer) {
		recycler_free(pool->records, buffer, sizeof(*buffer));
	}
	return ret;
}

int pool_alloc(struct pool *pool, uint64_t size, struct buffer **bufferp)
{
	struct pool_spares *spares = &pool->spares;
	int ret = 0;

	size = pool_rounded_size(pool, size);
	if (!pool_charge(pool, size))
		return -ENOSPC;
	if (size != spares->size)
		drop_spares(pool);
	spares->size = size;
	if (spares->nr)
		*bufferp = spares->buffers[--spares->nr];
	else
		ret = carve_buffer(pool, size, bufferp);
	if (unlikely(ret)) {
		pool_uncharge(pool, size);
		return ret;
	}
	(*bufferp)->refs = 1;
	pool->nr_buffers++;
	return 0;
}

void buffer_free(struct buffer *buffer)
{
	struct pool_spares *spares;
	struct pool *pool;

	if (unlikely(!buffer->zone)) {
		struct foreign_buffer *foreign =
			container_of(buffer, struct foreign_buffer, buffer);

		foreign->free(foreign);
		return;
	}
	pool = buffer->zone->pool;
	spares = &pool->spares;
	pool_uncharge(pool, buffer->size);
	pool->nr_buffers--;
	if (buffer->size == spares->size && spares->nr < ARRAY_SIZE(spares->buffers) &&
	    (spares->nr + 1) * spares->size <= MAX_SPARE_BYTES)
		spares->buffers[spares->nr++] = buffer;
	else
		give_to_heap(pool, buffer);
}

uint64_t pool_resident(const struct pool *pool)
{
	struct stat st;

	return fstat(pool->fd, &st) ? 0 : st.st_blocks * 512ULL;
}

void pool_age(struct pool *pool)
{
	drop_spares(pool);
	for (size_t i = 0; i < ARRAY_SIZE(pool->zones); i++) {
		struct pool_zone *zone = &pool->zones[i];

		zone->surplus = zone->least_warm;
		zone->least_warm = heap_warm_bytes(&zone->heap);
	}
}

bool pool_take_surplus(struct pool *pool, struct pool_piece *piece)
{
	for (size_t i = 0; i < ARRAY_SIZE(pool->zones); i++) {
		struct pool_zone *zone = &pool->zones[i];
		uint64_t wanted =
			pool_overgrown(pool) ? MAX_PIECE : min_u64(zone->surplus, MAX_PIECE);
		uint64_t warm = heap_warm_bytes(&zone->heap), taken;
		struct extent *extent;

		if (is_pinned(zone))
			continue;
		extent = wanted ? heap_take_to_cool(&zone->heap, wanted, pool->page) : NULL;
		if (!extent) {
			zone->surplus = 0;
			continue;
		}
		taken = warm - heap_warm_bytes(&zone->heap);
		zone->surplus -= min_u64(zone->surplus, taken);
		zone->least_warm -= min_u64(zone->least_warm, taken);
		*piece = (struct pool_piece){ zone, extent, extent->offset, extent->size };
		return true;
	}
	return false;
}

void pool_discard(const struct pool *pool, const struct pool_piece *piece)
{
	uint64_t start = align_up(piece->offset, pool->page);
	uint64_t end = align_down(piece->offset + piece->size, pool->page);

	/* UCX's cache of registered pages hears of madvise(), but never of fallocate(). */
	if (start >= end || !madvise(pool->shm.base + start, end - start, MADV_REMOVE))
		return;
	/* That is refused under mlockall(). If this fails too, the pages are reused like any. */
	fallocate(pool->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)start,
		  (off_t)(end - start));
}

void pool_return_cold(const struct pool_piece *piece)
{
	heap_give(&piece->zone->heap, piece->extent, EXTENT_COLD);
}
