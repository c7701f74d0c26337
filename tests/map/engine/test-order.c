/* What needs the keys in order: the latest key, listings, and the index itself. */
#include <string.h>

#include "map/engine/bed.h"
#include "support/dice.h"

BED_FIXTURE(order);

TEST_F(order, the_latest_is_the_largest_ready_key)
{
	OPEN(.nr_fields = 2);
	PUT(5);
	PUT(7);
	PUT(3);
	PUT(9, .fields = 1);
	GOT(LATEST(INT64_MIN), 7);
	LEASE(7);
	GOT(LATEST(5), 5);
	ENDS(-EAGAIN, LATEST(6, .nowait = true));
	POP(5, .fields = 1);
	ENDS(-ENODATA, LATEST(0));
}

TEST_F(order, a_pop_cannot_hide_a_key_from_the_latest)
{
	struct call *pop, *low, *high;

	OPEN();
	pop = POP(NEXT);
	high = LATEST(6);
	low = LATEST(5);
	PUT(5);
	GOT(low, 5);
	GOT(pop, 5);
	WAITS(high);
}

TEST_F(order, the_latest_ends_when_no_higher_key_can_become_ready)
{
	struct call *lease, *low, *high;

	OPEN();
	PUT(1);
	PUT(5);
	lease = LEASE(5);
	low = LATEST(2);
	high = LATEST(6);
	DO(map_finish(&bed.map));
	ENDS(-EPIPE, high);
	WAITS(low);
	DO(map_ack(lease_of(lease)));
	ENDS(-EPIPE, low);
}

TEST_F(order, a_groups_latest_is_any_key_with_its_fields)
{
	struct call *whole;

	OPEN(.nr_fields = 2, GROUPS(1, 3));
	whole = LATEST(0, 2);
	PUT(4, .fields = 1);
	POP(4, 1);
	GOT(LATEST(0, 1), 4);
	WAITS(whole);
	PUT(4, .fields = 2);
	GOT(whole, 4);
}

TEST_F(order, a_listing_shows_each_live_key)
{
	struct map_key_info info;
	struct call *lease;

	OPEN(.nr_fields = 2, GROUPS(1, 3));
	PUT(8, .fields = 1);
	PUT(INT64_MIN);
	GET(0);
	lease = LEASE(8, 1);
	POP(INT64_MIN, 2);
	prepare_listing(MAP_PLAIN);

	ASSERT_TRUE(map_list(&bed.map, MAP_PLAIN, INT64_MIN, &info));
	EXPECT_EQ(INT64_MIN, info.key);
	EXPECT_EQ(ENTRY_READY, info.state);
	EXPECT_EQ(1, info.untaken);
	EXPECT_EQ(2 * FIELD_BYTES, info.bytes);
	ASSERT_TRUE(map_list(&bed.map, MAP_PLAIN, info.key + 1, &info));
	EXPECT_EQ(ENTRY_LEASED, info.state);
	EXPECT_EQ(lease_of(lease), info.lease);
	EXPECT_EQ(1, info.deliveries);
	ASSERT_TRUE(map_list(&bed.map, 2, 8, &info));
	EXPECT_EQ(ENTRY_INCOMPLETE, info.state);
	EXPECT_NULL(info.lease);
	EXPECT_FALSE(map_list(&bed.map, MAP_PLAIN, 9, &info));
}

TEST_F(order, is_given_up_some_time_after_a_listing)
{
	struct map_key_info info;

	OPEN();
	PUT(1);
	prepare_listing(MAP_PLAIN);
	pass(11 * STAGE_SEC);
	EXPECT_EQ(0, bed.map.extras);
	EXPECT_TRUE(!bed.map.index.root && !bed.map.index.trash);
	POP(1);
	PUT(2);
	prepare_listing(MAP_PLAIN);
	ASSERT_TRUE(map_list(&bed.map, MAP_PLAIN, 0, &info));
	EXPECT_EQ(2, info.key);
	LATEST(0);
	pass(11 * STAGE_SEC);
	EXPECT_TRUE(bed.map.extras & EXTRA_INDEX);
}

#define KEYS 100

static void check_index(TH_CASE, const struct key_index *index, const uint64_t *marks,
			uint64_t mark, int64_t from)
{
	int64_t next = -1, last = -1, key = from;
	uint64_t below = 0;

	for (int64_t i = 0; i < KEYS; i++) {
		below += i < from && marks[i] & KEY_COUNTED;
		last = marks[i] & mark ? i : last;
		next = next < 0 && last >= from ? last : next;
	}
	ASSERT_EQ(below, key_index_count_below(index, from));
	ASSERT_EQ(next, key_index_next(index, mark, &key) ? key : -1);
	ASSERT_EQ(last, key_index_last(index, mark, &key) ? key : -1);
}

TEST(the_index_agrees_with_a_linear_search)
{
	struct slice slice = { UINT32_MAX };
	struct recycler records = { 0 };
	struct key_index index = { 0 };
	struct dice dice = dice_new();
	uint64_t marks[KEYS] = { 0 };

	for (uint64_t left = dice_rounds(50) * 1000; left; left--) {
		uint32_t key = roll(&dice, KEYS);

		marks[key] = PICK(&dice, 0, 0, 1, 1, 1, 2) * KEY_COUNTED;
		if (marks[key]) {
			marks[key] |= KEY_PRESENT | BIT(roll(&dice, 40));
			ASSERT_TRUE(key_index_set(&index, &records, key, marks[key]));
		} else {
			key_index_del(&index, &records, key);
		}
		if (one_in(&dice, 1000) || left == 1) {
			key_index_clear(&index);
			memset(marks, 0, sizeof(marks));
		}
		check_index(_metadata, &index, marks, BIT(PICK(&dice, 0, 39, 62, 63)),
			    roll(&dice, KEYS + 1));
	}
	EXPECT_TRUE(key_index_sweep(&index, &records, &slice));
	recycler_empty(&records);
}

TEST_HARNESS_MAIN
