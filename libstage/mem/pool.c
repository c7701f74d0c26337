#include "mem/pool.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "io/fd.h"
#include "mem/pool_mapping.h"
#include "mem/room.h"

#define ZONE_SMALL 0
#define ZONE_LARGE 1

#define MIN_SPAN	  (32 << 20)
#define MIN_DEFAULT_LIMIT (1 << 20)
/* The most that is discarded at once. That takes a few milliseconds, and delays requests. */
#define MAX_PIECE (16 << 20)
/* The most that one allocation discards. The rest is left to pool_take_surplus(). */
#define MAX_DISCARD (64 << 20)
/* Bounds the spare buffers, because they do not count as free. */
#define MAX_SPARE_BYTES (8 << 20)
/* How much of a great pool's small zone comes before the large zone. */
#define SMALL_FRONT (1ULL << 30)

/* The file is three spans, and takes at most half of the address space that is left. */
uint64_t pool_default_limit(void)
{
	return max_u64(min_u64(room_in_memory() / 2, room_to_map() / 6), MIN_DEFAULT_LIMIT);
}

/* The size of the small buffers' zone, and half that of the large ones'. */
static uint64_t choose_span(uint64_t limit, uint64_t page)
{
	uint64_t span = align_up(max_u64(limit, MIN_SPAN), page);
	uint64_t roomy = 2 * max_u64(span, 2ULL * MIN_SPAN);

	return 3 * roomy <= room_to_map() / 2 ? roomy : span;
}

/*
 * The large zone lies within the small one, so that the first buffers of both are near the start of
 * the file: see pool_mapping.c. A heap takes from its shortest range first, which is the front.
 */
static int lay_out_zones(struct pool *pool, uint64_t span)
{
	uint64_t front = span >= 4 * SMALL_FRONT ? SMALL_FRONT : span;
	struct heap *small = &pool->zones[ZONE_SMALL].heap;
	int ret = heap_grow(small, 0, front);

	pool->large_start = front;
	pool->large_end = front + 2 * span;
	if (!ret && front < span)
		ret = heap_grow(small, pool->large_end, span - front);
	return ret ?: heap_grow(&pool->zones[ZONE_LARGE].heap, front, 2 * span);
}

int pool_init(struct pool *pool, uint64_t limit, struct recycler *records)
{
	uint64_t page = sysconf(_SC_PAGESIZE), span = choose_span(limit, page);
	int ret;

	*pool = (struct pool){ .page = page, .limit = limit, .records = records };
	pool->zones[ZONE_SMALL].pool = pool;
	pool->zones[ZONE_LARGE].pool = pool;
	heap_init(&pool->zones[ZONE_SMALL].heap, POOL_ALIGN, records);
	heap_init(&pool->zones[ZONE_LARGE].heap, page, records);
	pool->fd = shm_create_file("libstage-pool", 3 * span, F_SEAL_SEAL);
	if (pool->fd < 0)
		return pool->fd;
	ret = pool_map(&pool->shm, pool->fd, 3 * span);
	if (ret) {
		fd_close(pool->fd);
		return ret;
	}
	ret = lay_out_zones(pool, span);
	if (ret)
		pool_destroy(pool);
	return ret;
}

static bool is_small(const struct pool_zone *zone)
{
	return zone == &zone->pool->zones[ZONE_SMALL];
}

static int reach_shared_page(struct pool *pool, uint64_t index)
{
	uint64_t had = pool->nr_shared_pages, nr;
	struct shared_page *pages;

	if (likely(index < had))
		return 0;
	nr = max_u64(2 * index, 256);
	pages = reallocarray(pool->shared_pages, nr, sizeof(*pages));
	if (!pages)
		return fail_nomem();
	memset(pages + had, 0, (nr - had) * sizeof(*pages));
	pool->shared_pages = pages;
	pool->nr_shared_pages = nr;
	return 0;
}

/* Counts the small zone's pages alone. */
static uint64_t page_at(const struct pool *pool, uint64_t offset)
{
	if (offset >= pool->large_end)
		offset -= pool->large_end - pool->large_start;
	return offset >> __builtin_ctzll(pool->page);
}

static int occupy_pages(struct pool *pool, const struct extent *extent)
{
	uint64_t last = page_at(pool, extent->offset + extent->size - 1);
	int ret = reach_shared_page(pool, last);

	for (uint64_t i = page_at(pool, extent->offset); !ret && i <= last; i++) {
		struct shared_page *page = &pool->shared_pages[i];

		if (!page->resident)
			pool->file_bytes += pool->page;
		else if (!page->buffers)
			pool->vacant_bytes -= pool->page;
		*page = (struct shared_page){ page->buffers + 1, true };
	}
	return ret;
}

static void vacate_pages(struct pool *pool, const struct extent *extent)
{
	uint64_t last = page_at(pool, extent->offset + extent->size - 1);

	for (uint64_t i = page_at(pool, extent->offset); i <= last; i++)
		if (!--pool->shared_pages[i].buffers)
			pool->vacant_bytes += pool->page;
}

/* Of the pages that lie wholly in @piece. */
static void forget_pages(struct pool *pool, const struct pool_piece *piece)
{
	uint64_t end = min_u64(page_at(pool, piece->offset + piece->size), pool->nr_shared_pages);

	for (uint64_t i = page_at(pool, piece->offset + pool->page - 1); i < end; i++) {
		if (!pool->shared_pages[i].resident)
			continue;
		pool->shared_pages[i].resident = false;
		pool->file_bytes -= pool->page;
		pool->vacant_bytes -= pool->page;
	}
}

static void give_to_heap(struct pool *pool, struct buffer *buffer)
{
	if (is_small(buffer->zone))
		vacate_pages(pool, buffer->extent);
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
	free(pool->shared_pages);
	pool_unmap(&pool->shm);
	fd_close(pool->fd);
}

uint64_t pool_rounded_size(const struct pool *pool, uint64_t size)
{
	return align_up(size ?: 1, size < pool->page ? POOL_ALIGN : pool->page);
}

static bool is_pinned(const struct pool_zone *zone)
{
	return zone->pool->pinned && !is_small(zone);
}

static bool take_piece(struct pool_zone *zone, uint64_t size, struct pool_piece *piece)
{
	uint64_t warm = heap_warm_bytes(&zone->heap);
	struct extent *extent =
		size ? heap_take_to_cool(&zone->heap, size, zone->pool->page, HUGE_PAGE) : NULL;

	if (!extent) {
		zone->surplus = 0;
		return false;
	}
	warm -= heap_warm_bytes(&zone->heap);
	zone->surplus -= min_u64(zone->surplus, warm);
	zone->least_warm -= min_u64(zone->least_warm, warm);
	zone->pool->nr_discarding++;
	*piece = (struct pool_piece){ zone, extent, extent->offset, extent->size, warm };
	return true;
}

/* Makes all free ranges cold, so that they merge. Warm and cold neighbours do not. */
static void cool_all(struct pool_zone *zone)
{
	struct pool_piece piece;

	while (take_piece(zone, UINT64_MAX, &piece)) {
		/* Pinned pages are not discarded, only marked cold. */
		if (!is_pinned(zone))
			pool_discard(zone->pool, &piece);
		pool_return_cold(&piece);
	}
}

static uint64_t free_page_bytes(const struct pool_zone *zone)
{
	return is_small(zone) ? zone->pool->vacant_bytes : heap_warm_bytes(&zone->heap);
}

/* Takes up to @size bytes of free pages of any kind. */
static bool take_any_piece(struct pool *pool, uint64_t size, struct pool_piece *piece)
{
	*piece = (struct pool_piece){ .warm = recycler_trim(pool->records, size) };
	if (piece->warm)
		return true;
	for (size_t i = ARRAY_SIZE(pool->zones); i--;) {
		struct pool_zone *zone = &pool->zones[i];

		if (!is_pinned(zone) && free_page_bytes(zone) && take_piece(zone, size, piece))
			return true;
	}
	return false;
}

bool pool_make_room(struct pool *pool, uint64_t bytes)
{
	/* Go a little further than needed, so that the next requests need not come here. */
	uint64_t goal = pool_ceiling(pool) - (1 << 20), left = MAX_DISCARD, idle;
	struct pool_piece piece;

	drop_spares(pool);
	recycler_flush(pool->records);
	idle = free_page_bytes(&pool->zones[ZONE_SMALL]) +
	       free_page_bytes(&pool->zones[ZONE_LARGE]) + pool->records->idle +
	       pool->records->idle / 8;
	if (pool_footprint(pool) - idle + bytes > pool_ceiling(pool) && !pool->grace)
		return false;
	while (left && pool_footprint(pool) + bytes > goal &&
	       take_any_piece(pool, min_u64(pool_footprint(pool) + bytes - goal, left), &piece)) {
		pool_discard(pool, &piece);
		pool_return_cold(&piece);
		/* Each piece takes a system call, which costs as much as some pages. */
		left -= min_u64(left, piece.warm + pool->page);
	}
	return true;
}

static int take_cold(struct pool_zone *zone, uint64_t size, struct extent **extentp)
{
	struct pool *pool = zone->pool;
	int ret;

	if (pool_footprint(pool) + size > pool_ceiling(pool) && !pool_make_room(pool, size))
		return -ENOSPC;
	ret = heap_take(&zone->heap, EXTENT_COLD, size, extentp);
	if (unlikely(ret == -ENOSPC)) {
		drop_spares(pool);
		cool_all(zone);
		ret = heap_take(&zone->heap, EXTENT_COLD, size, extentp);
	}
	if (!ret && !is_small(zone))
		pool->file_bytes += size;
	return ret;
}

static int take_extent(struct pool_zone *zone, uint64_t size, struct extent **extentp)
{
	int ret = heap_take(&zone->heap, EXTENT_WARM, size, extentp);

	zone->least_warm = min_u64(zone->least_warm, heap_warm_bytes(&zone->heap));
	if (unlikely(ret == -ENOSPC))
		ret = take_cold(zone, size, extentp);
	if (ret || !is_small(zone))
		return ret;
	ret = occupy_pages(zone->pool, *extentp);
	if (unlikely(ret))
		heap_give(&zone->heap, *extentp, EXTENT_WARM);
	return ret;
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
	uint64_t peak = pool->peak;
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
		/* Nothing was freed, so this is no reason to try those who wait again. */
		pool->used -= size;
		pool->peak = peak;
		return ret;
	}
	(*bufferp)->refs = 1;
	(*bufferp)->epoch = pool->epoch;
	pool->new_bytes += size;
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
	*(buffer->epoch == pool->epoch ? &pool->new_bytes : &pool->old_bytes) -= buffer->size;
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

void pool_unpinned(struct pool *pool, uint64_t end)
{
	struct heap *heap = &pool->zones[ZONE_LARGE].heap;
	uint64_t warm = heap_warm_bytes(heap);

	pool->pinned = false;
	heap_warm_up(heap, end);
	pool->file_bytes += heap_warm_bytes(heap) - warm;
}

void pool_age(struct pool *pool)
{
	drop_spares(pool);
	recycler_flush(pool->records);
	pool->surplus_records = min_u64(pool->idle_records, pool->records->idle);
	pool->idle_records = pool->records->idle;
	for (size_t i = 0; i < ARRAY_SIZE(pool->zones); i++) {
		struct pool_zone *zone = &pool->zones[i];

		zone->surplus = zone->least_warm;
		zone->least_warm = heap_warm_bytes(&zone->heap);
	}
}

bool pool_take_surplus(struct pool *pool, struct pool_piece *piece)
{
	uint64_t records = min_u64(pool->surplus_records, MAX_PIECE / 4);

	if (pool_overgrown(pool) && take_any_piece(pool, MAX_PIECE / 4, piece))
		return true;
	*piece = (struct pool_piece){ .warm = recycler_trim(pool->records, records) };
	pool->surplus_records = piece->warm ? pool->surplus_records - records : 0;
	if (piece->warm)
		return true;
	for (size_t i = 0; i < ARRAY_SIZE(pool->zones); i++) {
		struct pool_zone *zone = &pool->zones[i];

		if (!is_pinned(zone) && take_piece(zone, min_u64(zone->surplus, MAX_PIECE), piece))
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
	struct pool_zone *zone = piece->zone;

	if (!piece->extent)
		return;
	if (is_small(zone))
		forget_pages(zone->pool, piece);
	else
		zone->pool->file_bytes -= piece->warm;
	heap_give(&zone->heap, piece->extent, EXTENT_COLD);
	zone->pool->nr_discarding--;
	zone->pool->freed += piece->warm;
}

void pool_trim(struct pool *pool)
{
	drop_spares(pool);
	cool_all(&pool->zones[ZONE_SMALL]);
	cool_all(&pool->zones[ZONE_LARGE]);
	recycler_flush(pool->records);
	recycler_trim(pool->records, SIZE_MAX);
}
