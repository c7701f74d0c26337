#include "mem/heap.h"

#include "core/error.h"

/* How many ranges to try in the one bin that holds both fitting ranges and smaller ones. */
#define OWN_BIN_TRIES 4

static unsigned int bin_of(const struct heap *heap, uint64_t size)
{
	uint64_t grains = size >> heap->grain_bits;
	unsigned int shift = grains < 16 ? 0 : log2_u64(grains) - 3;

	return min_u64(shift * 8ULL + (grains >> shift), HEAP_BINS - 1);
}

static void bin_extent(struct heap *heap, struct extent *extent)
{
	struct free_extents *set = &heap->free[extent->state];
	unsigned int bin = bin_of(heap, extent->size);

	/* Add at the head, since the range that was freed last is likeliest to be cached. */
	list_add_head(&set->bins[bin], &extent->by_size);
	set->filled[bin / 64] |= BIT(bin % 64);
	set->bytes += extent->size;
}

static void unbin_extent(struct heap *heap, struct extent *extent)
{
	struct free_extents *set = &heap->free[extent->state];
	unsigned int bin = bin_of(heap, extent->size);

	list_del(&extent->by_size);
	if (list_empty(&set->bins[bin]))
		set->filled[bin / 64] &= ~BIT(bin % 64);
	set->bytes -= extent->size;
}

static struct extent *find_fit(struct heap *heap, struct free_extents *set, uint64_t size)
{
	unsigned int bin = bin_of(heap, size), tries = 0;
	struct extent *extent;

	list_for_each(extent, &set->bins[bin], by_size) {
		if (extent->size >= size)
			return extent;
		if (++tries == OWN_BIN_TRIES)
			break;
	}
	for (bin++; bin < HEAP_BINS; bin = align_up(bin + 1, 64)) {
		uint64_t filled = set->filled[bin / 64] >> (bin % 64);

		if (filled)
			return list_first(&set->bins[bin + __builtin_ctzll(filled)], struct extent,
					  by_size);
	}
	return NULL;
}

static struct extent *find_large(struct free_extents *set)
{
	for (unsigned int word = ARRAY_SIZE(set->filled); word--;)
		if (set->filled[word])
			return list_last(&set->bins[word * 64 + log2_u64(set->filled[word])],
					 struct extent, by_size);
	return NULL;
}

/* The extent that touches @extent from above or below, if it is in @state. */
static struct extent *neighbour(struct heap *heap, struct extent *extent, bool above,
				enum extent_state state)
{
	struct list *link = above ? extent->by_address.next : extent->by_address.prev;
	struct extent *other, *lower, *upper;

	if (link == &heap->extents)
		return NULL;
	other = container_of(link, struct extent, by_address);
	lower = above ? extent : other;
	upper = above ? other : extent;
	return other->state == state && lower->offset + lower->size == upper->offset ? other : NULL;
}

/* Grows @extent, which is in no bin, by up to @size bytes of its neighbour in @state. */
static void absorb(struct heap *heap, struct extent *extent, bool above, enum extent_state state,
		   uint64_t size)
{
	struct extent *other = neighbour(heap, extent, above, state);

	if (!other)
		return;
	size = min_u64(size, other->size);
	unbin_extent(heap, other);
	extent->size += size;
	other->size -= size;
	if (above)
		other->offset += size;
	else
		extent->offset -= size;
	if (other->size) {
		bin_extent(heap, other);
		return;
	}
	list_del(&other->by_address);
	recycler_free(heap->records, other, sizeof(*other));
}

/* Takes the low or the high @size bytes of a free extent. NULL without memory for a record. */
static struct extent *carve(struct heap *heap, struct extent *from, uint64_t size, bool high)
{
	struct extent *part;

	if (size >= from->size) {
		unbin_extent(heap, from);
		from->state = EXTENT_TAKEN;
		return from;
	}
	part = recycler_alloc(heap->records, sizeof(*part));
	if (!part)
		return NULL;
	*part = (struct extent){ from->offset + (high ? from->size : 0), .state = EXTENT_TAKEN };
	list_add_tail(high ? from->by_address.next : &from->by_address, &part->by_address);
	absorb(heap, part, !high, from->state, size);
	return part;
}

int heap_take(struct heap *heap, enum extent_state state, uint64_t size, struct extent **extentp)
{
	struct extent *fit = find_fit(heap, &heap->free[state], size);

	if (!fit)
		return -ENOSPC;
	*extentp = carve(heap, fit, size, false);
	return *extentp ? 0 : fail_nomem();
}

void heap_give(struct heap *heap, struct extent *extent, enum extent_state state)
{
	absorb(heap, extent, false, state, UINT64_MAX);
	absorb(heap, extent, true, state, UINT64_MAX);
	extent->state = state;
	bin_extent(heap, extent);
}

struct extent *heap_take_to_cool(struct heap *heap, uint64_t size, uint64_t page, uint64_t huge)
{
	struct extent *warm = find_large(&heap->free[EXTENT_WARM]), *extent;
	uint64_t end, start;

	if (!warm)
		return NULL;
	/* Take from the high end, since allocations come from the low one. */
	end = warm->offset + warm->size;
	start = align_down(end - min_u64(size, warm->size), page);
	extent = carve(heap, warm, end - start, true) ?: carve(heap, warm, warm->size, true);
	absorb(heap, extent, false, EXTENT_COLD, extent->offset % huge);
	absorb(heap, extent, true, EXTENT_COLD, align_up(end, huge) - end);
	return extent;
}

void heap_warm_up(struct heap *heap, uint64_t end)
{
	for (struct list *link = heap->extents.next; link != &heap->extents; link = link->next) {
		struct extent *extent = container_of(link, struct extent, by_address);

		if (extent->offset >= end)
			return;
		if (extent->state != EXTENT_COLD)
			continue;
		extent = carve(heap, extent, end - extent->offset, false);
		if (!extent)
			return;
		heap_give(heap, extent, EXTENT_WARM);
		link = &extent->by_address;
	}
}

int heap_grow(struct heap *heap, uint64_t offset, uint64_t size)
{
	struct extent *extent = recycler_alloc(heap->records, sizeof(*extent));

	if (!extent)
		return fail_nomem();
	*extent = (struct extent){ offset, size };
	list_add_tail(&heap->extents, &extent->by_address);
	heap_give(heap, extent, EXTENT_COLD);
	return 0;
}

void heap_shrink(struct heap *heap, uint64_t offset)
{
	struct extent *extent;

	list_for_each(extent, &heap->extents, by_address) {
		if (extent->offset != offset)
			continue;
		unbin_extent(heap, extent);
		list_del(&extent->by_address);
		recycler_free(heap->records, extent, sizeof(*extent));
		return;
	}
}

void heap_init(struct heap *heap, uint64_t grain, struct recycler *records)
{
	*heap = (struct heap){ .grain_bits = log2_u64(grain), .records = records };
	list_init(&heap->extents);
	for (unsigned int bin = 0; bin < HEAP_BINS; bin++) {
		list_init(&heap->free[EXTENT_WARM].bins[bin]);
		list_init(&heap->free[EXTENT_COLD].bins[bin]);
	}
}

void heap_destroy(struct heap *heap)
{
	struct extent *extent, *next;

	list_for_each_safe(extent, next, &heap->extents, by_address)
		recycler_free(heap->records, extent, sizeof(*extent));
	list_init(&heap->extents);
}
