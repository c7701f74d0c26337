/* The host pool, with real pages: its limit, reuse, and giving memory back. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "mem/pool.h"
#include "support/dice.h"

#define TH_CASE struct __test_metadata *_metadata
#define LIMIT	(1 << 20)
#define HELD	64

FIXTURE(pool)
{
	struct pool pool;
	struct recycler records;
	struct buffer *held[HELD];
	uint64_t used;
};

#define POOL FIXTURE_DATA(pool) *self

FIXTURE_SETUP(pool)
{
	ASSERT_EQ(0, pool_init(&self->pool, LIMIT, &self->records));
}

FIXTURE_TEARDOWN(pool)
{
	pool_destroy(&self->pool);
	recycler_empty(&self->records);
}

static uint8_t *data_of(POOL, const struct buffer *buffer)
{
	return (uint8_t *)self->pool.shm.base + buffer->offset;
}

/* Each slot fills its buffer with a byte of its own, so any overlap or lost page shows. */
static bool alloc(TH_CASE, POOL, unsigned int slot, uint64_t size)
{
	uint64_t align = size < self->pool.page ? POOL_ALIGN : self->pool.page;
	uint64_t rounded = align_up(size ?: 1, align);
	int ret = pool_alloc(&self->pool, size, &self->held[slot]);

	ASSERT_EQ(self->used + rounded > self->pool.limit ? -ENOSPC : 0, ret);
	if (ret)
		return false;
	ASSERT_EQ(rounded, self->held[slot]->size);
	ASSERT_EQ(0, (uintptr_t)data_of(self, self->held[slot]) & (align - 1));
	memset(data_of(self, self->held[slot]), slot + 1, rounded);
	self->used += rounded;
	return true;
}

static void release(TH_CASE, POOL, unsigned int slot)
{
	struct buffer *buffer = self->held[slot];
	const uint8_t *data;

	if (!buffer)
		return;
	data = data_of(self, buffer);
	ASSERT_EQ(slot + 1, data[0]);
	ASSERT_EQ(0, memcmp(data, data + 1, buffer->size - 1));
	self->used -= buffer->size;
	self->held[slot] = NULL;
	buffer_unref(buffer);
}

static void cool(POOL, const struct pool_piece *piece)
{
	pool_discard(&self->pool, piece);
	pool_return_cold(piece);
}

static void age_and_cool(POOL)
{
	struct pool_piece piece;

	pool_age(&self->pool);
	while (pool_take_surplus(&self->pool, &piece))
		cool(self, &piece);
}

static void expect_all_returns(TH_CASE, POOL)
{
	for (unsigned int slot = 0; slot < HELD; slot++)
		release(_metadata, self, slot);
	age_and_cool(self);
	age_and_cool(self);
	EXPECT_EQ(0, self->pool.used);
	EXPECT_EQ(0, self->pool.nr_buffers);
	EXPECT_EQ(0, pool_warm_bytes(&self->pool));
	EXPECT_EQ(0, pool_resident(&self->pool));
	EXPECT_EQ(0, self->pool.file_bytes);
	EXPECT_EQ(0, self->pool.vacant_bytes);
	for (size_t i = 0; i < ARRAY_SIZE(self->pool.zones); i++) {
		const struct list *extents = &self->pool.zones[i].heap.extents;

		EXPECT_EQ(extents->next, extents->prev);
	}
}

TEST_F(pool, survives_random_use_while_it_cools)
{
	uint64_t refusals = 0, pieces = 0;
	struct dice dice = dice_new();
	struct pool_piece piece;
	bool cooling = false;

	for (uint64_t left = dice_rounds(50) * 1000; left; left--) {
		unsigned int slot = roll(&dice, HELD);

		if (self->held[slot])
			release(_metadata, self, slot);
		else
			refusals += !alloc(_metadata, self, slot,
					   roll(&dice, PICK(&dice, 200, 5000, 5000, LIMIT / 4)));
		ASSERT_EQ(self->used, self->pool.used);
		if (one_in(&dice, 30))
			pool_age(&self->pool);
		if (!one_in(&dice, 3))
			continue;
		/* Buffers come and go between taking a piece and discarding it. */
		if (cooling)
			cool(self, &piece);
		cooling = pool_take_surplus(&self->pool, &piece);
		pieces += cooling;
	}
	if (cooling)
		cool(self, &piece);
	expect_all_returns(_metadata, self);
	EXPECT_LT(0, refusals);
	EXPECT_LT(0, pieces);
}

TEST_F(pool, limit_counts_bytes_and_not_holes)
{
	for (unsigned int slot = 0; slot < 16; slot++)
		ASSERT_TRUE(alloc(_metadata, self, slot, LIMIT / 16));
	EXPECT_FALSE(alloc(_metadata, self, 16, 1));
	for (unsigned int slot = 0; slot < 16; slot += 2)
		release(_metadata, self, slot);
	EXPECT_TRUE(alloc(_metadata, self, 16, LIMIT / 2));
	EXPECT_FALSE(pool_charge(&self->pool, 1));
	expect_all_returns(_metadata, self);
}

TEST_F(pool, memory_in_steady_use_stays_warm)
{
	uint64_t offset = 0;

	for (int i = 0; i < 5; i++) {
		ASSERT_TRUE(alloc(_metadata, self, 0, LIMIT / 2));
		offset = offset ?: self->held[0]->offset;
		EXPECT_EQ(offset, self->held[0]->offset);
		release(_metadata, self, 0);
		age_and_cool(self);
		EXPECT_EQ(LIMIT / 2, pool_warm_bytes(&self->pool));
		EXPECT_LE(LIMIT / 2, pool_resident(&self->pool));
	}
	expect_all_returns(_metadata, self);
}

TEST_F(pool, buffer_lasts_until_its_last_reference)
{
	ASSERT_TRUE(alloc(_metadata, self, 0, 100));
	buffer_ref(self->held[0]);
	buffer_unref(self->held[0]);
	EXPECT_EQ(128, self->pool.used);
	expect_all_returns(_metadata, self);
}

/* The large buffers' zone is cut into eighths that are warm and cold in turn. */
TEST_F(pool, warm_and_cold_ranges_together_make_room)
{
	const uint64_t eighth = 32 << 20;
	struct pool *pool = &self->pool;
	struct buffer *parts[8], *whole;
	struct pool_piece piece;

	pool->limit = 8 * eighth;
	for (int i = 0; i < 8; i++)
		ASSERT_EQ(0, pool_alloc(pool, eighth, &parts[i]));
	for (int i = 0; i < 8; i += 2)
		buffer_unref(parts[i]);
	pool_age(pool);
	pool_age(pool);
	while (pool_take_surplus(pool, &piece))
		pool_return_cold(&piece);
	for (int i = 1; i < 8; i += 2)
		buffer_unref(parts[i]);
	ASSERT_EQ(4 * eighth, pool_warm_bytes(pool));
	ASSERT_EQ(0, pool_alloc(pool, 8 * eighth, &whole));
	buffer_unref(whole);
}

/* No page is touched. */
TEST_F(pool, small_buffers_of_a_great_pool_go_on_past_the_large_ones)
{
	const uint64_t size = self->pool.page - POOL_ALIGN, nr = (1 << 30) / size + 10;
	struct buffer **small = calloc(nr, sizeof(struct buffer *)), *large;
	struct pool *pool = &self->pool;

	ASSERT_TRUE(small);
	pool_destroy(pool);
	ASSERT_EQ(0, pool_init(pool, 2ULL << 30, &self->records));
	ASSERT_EQ(0, pool_alloc(pool, pool->page, &large));
	EXPECT_EQ(1 << 30, large->offset);
	buffer_unref(large);
	for (uint64_t i = 0; i < nr; i++) {
		ASSERT_EQ(0, pool_alloc(pool, size, &small[i]));
		ASSERT_EQ(i < nr - 10, small[i]->offset + size <= pool->large_start);
	}
	EXPECT_EQ(pool->large_end, small[nr - 10]->offset);
	EXPECT_GE(2 * nr, pool->nr_shared_pages);
	for (uint64_t i = 0; i < nr; i++)
		buffer_unref(small[i]);
	free(small);
	pool_trim(pool);
	EXPECT_EQ(0, pool->file_bytes);
	EXPECT_EQ(0, pool->vacant_bytes);
}

TEST_F(pool, idle_records_return_to_the_system)
{
	static void *records[20000];
	const size_t size = 200;

	for (size_t i = 0; i < ARRAY_SIZE(records); i++) {
		records[i] = recycler_alloc(&self->records, size);
		ASSERT_TRUE(records[i]);
		memset(records[i], 1, size);
	}
	EXPECT_LE(HAVE_ADDRESS_SANITIZER ? 0 : ARRAY_SIZE(records) * size,
		  pool_footprint(&self->pool));
	for (size_t i = 0; i < ARRAY_SIZE(records); i++)
		recycler_free(&self->records, records[i * 7 % ARRAY_SIZE(records)], size);
	age_and_cool(self);
	age_and_cool(self);
	EXPECT_GE(64 << 10, pool_footprint(&self->pool));
}

TEST_HARNESS_MAIN
