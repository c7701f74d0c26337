/* The range allocator against an array that holds the state of each grain. */
#include <errno.h>
#include <string.h>

#include "mem/heap.h"
#include "support/dice.h"

#define TH_CASE struct __test_metadata *_metadata
#define GRAIN	64
#define PAGE	(8 * GRAIN)
#define GRAINS	1024
/* Between two ranges that were added apart, and that must never merge. */
#define GAP_START 512
#define GAP_END	  520
#define IN_GAP	  0xff
#define HELD	  48

FIXTURE(heap)
{
	struct heap heap;
	struct recycler records;
	struct extent *held[HELD];
	uint8_t states[GRAINS];
	uint64_t refusals, widened;
};

#define HEAP FIXTURE_DATA(heap) *self

FIXTURE_SETUP(heap)
{
	heap_init(&self->heap, GRAIN, &self->records);
	ASSERT_EQ(0, heap_grow(&self->heap, 0, PAGE));
	ASSERT_EQ(0, heap_grow(&self->heap, PAGE, GAP_START * GRAIN - PAGE));
	ASSERT_EQ(0, heap_grow(&self->heap, GAP_END * GRAIN, (GRAINS - GAP_END) * GRAIN));
	memset(self->states, EXTENT_COLD, GRAINS);
	memset(self->states + GAP_START, IN_GAP, GAP_END - GAP_START);
}

FIXTURE_TEARDOWN(heap)
{
	heap_destroy(&self->heap);
	recycler_empty(&self->records);
}

static uint64_t bytes_in(HEAP, const struct extent *extent, enum extent_state state)
{
	uint64_t bytes = 0;

	for (uint64_t at = extent->offset; at < extent->offset + extent->size; at += GRAIN)
		bytes += at < GRAINS * GRAIN && self->states[at / GRAIN] == state ? GRAIN : 0;
	return bytes;
}

static void mark(HEAP, const struct extent *extent, enum extent_state state)
{
	memset(self->states + extent->offset / GRAIN, state, extent->size / GRAIN);
}

static uint64_t longest_run(HEAP, enum extent_state state)
{
	uint64_t longest = 0, run = 0;

	for (int i = 0; i < GRAINS; i++) {
		run = self->states[i] == state ? run + GRAIN : 0;
		longest = max_u64(longest, run);
	}
	return longest;
}

static void take(TH_CASE, HEAP, struct extent **slot, enum extent_state state, uint64_t size)
{
	int ret = heap_take(&self->heap, state, size, slot);

	if (ret) {
		/* It may overlook a range in the request's own bin, which spans an eighth. */
		ASSERT_EQ(-ENOSPC, ret);
		ASSERT_GT(size + size / 8, longest_run(self, state));
		self->refusals++;
		return;
	}
	ASSERT_EQ(0, (*slot)->offset % GRAIN);
	ASSERT_EQ(size, (*slot)->size);
	ASSERT_EQ(size, bytes_in(self, *slot, state));
	mark(self, *slot, EXTENT_TAKEN);
}

static void give(HEAP, struct extent **slot, enum extent_state state)
{
	mark(self, *slot, state);
	heap_give(&self->heap, *slot, state);
	*slot = NULL;
}

static bool cool(TH_CASE, HEAP, uint64_t size)
{
	struct extent *extent = heap_take_to_cool(&self->heap, size, PAGE, 4 * PAGE);
	uint64_t warm;

	ASSERT_EQ(!longest_run(self, EXTENT_WARM), !extent);
	if (!extent)
		return false;
	warm = bytes_in(self, extent, EXTENT_WARM);
	ASSERT_TRUE(warm && warm < size + PAGE);
	ASSERT_EQ(extent->size - warm, bytes_in(self, extent, EXTENT_COLD));
	self->widened += extent->size > warm;
	give(self, &extent, EXTENT_COLD);
	return true;
}

/* The extents tile the heap as the array says, and no two free ones could merge. */
static unsigned int check_extents(TH_CASE, HEAP)
{
	uint64_t bytes[EXTENT_TAKEN + 1] = { 0 }, end = 0;
	enum extent_state last = EXTENT_TAKEN;
	struct extent *extent;
	unsigned int nr = 0;

	list_for_each(extent, &self->heap.extents, by_address) {
		ASSERT_EQ(end == GAP_START * GRAIN ? GAP_END * GRAIN : end, extent->offset);
		ASSERT_EQ(extent->size, bytes_in(self, extent, extent->state));
		ASSERT_TRUE(last == EXTENT_TAKEN || last != extent->state || end != extent->offset);
		bytes[extent->state] += extent->size;
		end = extent->offset + extent->size;
		last = extent->state;
		nr++;
	}
	ASSERT_EQ(GRAINS * GRAIN, end);
	ASSERT_EQ(bytes[EXTENT_WARM], heap_warm_bytes(&self->heap));
	ASSERT_EQ(bytes[EXTENT_COLD], self->heap.free[EXTENT_COLD].bytes);
	return nr;
}

TEST_F(heap, agrees_with_random_operations)
{
	struct dice dice = dice_new();

	for (uint64_t left = dice_rounds(50) * 1000; left; left--) {
		struct extent **slot = &self->held[roll(&dice, HELD)];
		uint64_t size = GRAIN * (1 + roll(&dice, PICK(&dice, 4, 20, 150)));

		if (one_in(&dice, 8))
			cool(_metadata, self, size);
		else if (*slot)
			give(self, slot, EXTENT_WARM);
		else
			take(_metadata, self, slot, PICK(&dice, EXTENT_WARM, EXTENT_COLD), size);
		check_extents(_metadata, self);
	}
	for (int i = 0; i < HELD; i++)
		if (self->held[i])
			give(self, &self->held[i], EXTENT_WARM);
	while (cool(_metadata, self, PAGE))
		;
	EXPECT_EQ(2, check_extents(_metadata, self));
	EXPECT_LT(0, self->refusals);
	EXPECT_LT(0, self->widened);
}

TEST_HARNESS_MAIN
