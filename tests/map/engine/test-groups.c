/* Groups of readers, and the ack that adds fields. Fields are given as masks. */
#include "map/engine/bed.h"

BED_FIXTURE(groups);

enum {
	SCORE = 1,
	TRAIN
};

#define PIPELINE .nr_fields = 2, GROUPS(1, 3)

TEST_F(groups, each_is_offered_a_key_once_its_fields_are_there)
{
	struct call *score, *train;

	OPEN(PIPELINE);
	score = POP(NEXT, SCORE);
	train = POP(NEXT, TRAIN);
	PUT(7, .fields = 1);
	GOT(score, 7);
	EXPECT_EQ(1, score->got[0].fields);
	WAITS(train);
	ENDS(-EAGAIN, POP(NEXT, SCORE, .nowait = true));
	ENDS(-ENODATA, POP(7, SCORE));
	PUT(7, .fields = 2);
	GOT(train, 7);
	EXPECT_EQ(0, COUNTS.slots + COUNTS.bytes);
	EXPECT_EQ(1, map_keys_taken(&bed.map));
}

TEST_F(groups, all_thirty_two_get_the_key)
{
	const uint64_t all[STAGE_MAX_GROUPS] = { 0 };
	struct call *last;

	OPEN(.groups = groups_needing(all, STAGE_MAX_GROUPS), .nr_groups = STAGE_MAX_GROUPS);
	last = POP(1, STAGE_MAX_GROUPS);
	PUT(1);
	GOT(last, 1);
	for (unsigned int group = 1; group < STAGE_MAX_GROUPS; group++) {
		ASSERT_EQ(1, COUNTS.slots);
		GOT(POP(NEXT, group), 1);
	}
	EXPECT_EQ(0, COUNTS.slots);
}

TEST_F(groups, a_key_leaves_without_a_field_that_nobody_needs)
{
	OPEN(.nr_fields = 2, GROUPS(1));
	PUT(1, .fields = 1);
	GOT(POP(NEXT, 1), 1);
	EXPECT_EQ(0, COUNTS.slots + COUNTS.incomplete);
}

TEST_F(groups, each_has_its_own_order_and_size)
{
	OPEN(PIPELINE);
	PUT(1, .fields = 1);
	PUT(2);
	EXPECT_EQ(2, map_nr_keys(&bed.map, SCORE));
	EXPECT_EQ(1, map_nr_keys(&bed.map, TRAIN));
	EXPECT_EQ(1, map_nr_keys(&bed.map, MAP_PLAIN));
	PUT(1, .fields = 2);
	GOT(POP_MANY(2, SCORE), 1, 2);
	EXPECT_FALSE(map_contains(&bed.map, SCORE, 1));
	EXPECT_TRUE(map_contains(&bed.map, TRAIN, 1));
	GOT(POP_MANY(2, TRAIN), 2, 1);
}

TEST_F(groups, several_hold_one_key_and_a_plain_get_sees_it)
{
	struct call *score, *train;

	OPEN(PIPELINE);
	PUT(1);
	score = LEASE(NEXT, SCORE);
	train = LEASE(NEXT, TRAIN);
	GOT(GET(1), 1);
	DO(map_nack(lease_of(score)));
	DO(map_ack(lease_of(train)));
	EXPECT_EQ(1, LEASE(NEXT, SCORE)->got[0].receipt.deliveries);
	DO(map_ack(lease_of(bed.newest)));
	EXPECT_EQ(0, COUNTS.slots);
}

TEST_F(groups, an_ack_adds_fields_past_the_bounds)
{
	struct call *lease, *train;

	OPEN(PIPELINE, .memory_limit = 25);
	PUT(1, .fields = 1);
	PUT(2, .fields = 1);
	lease = LEASE(NEXT, SCORE);
	ENDS(-EEXIST, ack_with(lease, (struct terms){ .fields = 3 }));
	ENDS(-E2BIG, ack_with(lease, (struct terms){ .fields = 2, .size = 16 }));
	ENDS(0, ack_with(lease, (struct terms){ .fields = 2 }));
	EXPECT_NULL(lease_of(lease));
	EXPECT_EQ(30, COUNTS.bytes);
	train = POP(NEXT, TRAIN);
	GOT(train, 1);
	EXPECT_EQ(3, train->got[0].fields);
}

TEST_F(groups, a_failed_copy_of_an_ack_offers_the_key_again)
{
	struct call *ack, *again;

	OPEN(PIPELINE);
	PUT(1, .fields = 1);
	DO(map_finish(&bed.map));
	ack = ack_with(LEASE(NEXT, SCORE), (struct terms){ .fields = 2, .copy = true });
	again = LEASE(NEXT, SCORE);
	WAITS(again);
	ENDS(-EAGAIN, POP(NEXT, TRAIN, .nowait = true));
	DO(map_copy_done(&bed.map, &ack->copy, false));
	GOT(again, 1);
	ack = ack_with(again, (struct terms){ .fields = 2, .copy = true });
	again = LEASE(NEXT, SCORE);
	DO(map_copy_done(&bed.map, &ack->copy, true));
	ENDS(-EPIPE, again);
	GOT(POP(NEXT, TRAIN), 1);
}

TEST_F(groups, a_key_takes_its_slot_with_its_first_field)
{
	struct call *second;

	OPEN(PIPELINE, .capacity = 1);
	PUT(1, .fields = 1);
	second = PUT(2, .fields = 1);
	WAITS(second);
	ENDS(0, PUT(1, .fields = 2));
	POP(1, SCORE);
	WAITS(second);
	POP(1, TRAIN);
	ENDS(0, second);
}

TEST_F(groups, a_fast_one_pulls_in_no_keys_while_a_slow_one_lags)
{
	struct call *put, *fast;

	OPEN(PIPELINE, .capacity = 1);
	PUT(1);
	put = PUT(2);
	POP(NEXT, SCORE);
	ENDS(-EAGAIN, POP(NEXT, SCORE, .nowait = true));
	fast = POP(NEXT, SCORE);
	WAITS(put);
	/* The slowest does, or its batch could never fill. */
	GOT(POP_MANY(2, TRAIN, .min_count = 2), 1, 2);
	GOT(fast, 2);
}

TEST_F(groups, a_reader_does_not_demand_new_keys_while_one_lacks_its_fields)
{
	struct call *put, *train;

	OPEN(PIPELINE, .capacity = 1);
	PUT(1, .fields = 1);
	put = PUT(2, .fields = 1);
	train = POP(NEXT, TRAIN);
	WAITS(put);
	GOT(POP(2, SCORE, .nowait = true), 2);
	WAITS(train);
}

TEST_F(groups, a_read_that_does_not_wait_demands_a_put)
{
	OPEN(PIPELINE, .capacity = 1);
	PUT(1);
	PUT(2, .fields = 1);
	LEASE(1, SCORE);
	GOT(POP(NEXT, SCORE, .nowait = true), 2);
}

TEST_F(groups, finishing_refuses_only_new_keys)
{
	struct call *train, *absent, *named;

	OPEN(PIPELINE);
	PUT(1, .fields = 1);
	train = POP(NEXT, TRAIN);
	named = POP(1, TRAIN);
	absent = GET(5, SCORE);
	DO(map_finish(&bed.map));
	ENDS(-EPIPE, absent);
	ENDS(-EPIPE, PUT(2));
	GOT(POP(NEXT, SCORE), 1);
	ENDS(-EPIPE, POP(NEXT, SCORE));
	WAITS(train);
	ENDS(0, PUT(1, .fields = 2));
	GOT(train, 1);
	ENDS(-EPIPE, named);
}

TEST_F(groups, readers_outlast_a_clear)
{
	struct call *lease, *named;

	OPEN(PIPELINE);
	PUT(1);
	lease = LEASE(1, TRAIN);
	named = POP(1, TRAIN);
	DO(map_clear(&bed.map));
	EXPECT_NULL(lease_of(lease));
	EXPECT_EQ(1, LEFT(MAP_CLEARED));
	EXPECT_EQ(0, map_nr_keys(&bed.map, SCORE));
	PUT(1);
	GOT(named, 1);
}

TEST_HARNESS_MAIN
