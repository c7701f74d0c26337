/*
 * No option makes an operation visit all keys or all waiters, and large ones go in slices.
 *
 * The cases count the steps that the engine spends. A scan that spent none would take billions of
 * instructions at these sizes, and run into the case's timeout.
 */
#include "map/engine/bed.h"

#define MANY  50000
#define SLICE 64

FIXTURE(work)
{
	char unused;
};

FIXTURE_SETUP(work)
{
}

/* Each case makes a few times MANY calls, and a slice may overrun by one walk of some buckets. */
FIXTURE_TEARDOWN(work)
{
	EXPECT_TRUE(bed_close());
	EXPECT_GE(16 * MANY, bed.steps);
	EXPECT_GE(3 * SLICE, bed.most_steps);
}

#define OPEN_SLICED(...) bed_open(SLICE, (struct stage_map_desc){ .size = 0, __VA_ARGS__ })
/* NOLINTNEXTLINE(bugprone-macro-parentheses): @key is being declared. */
#define for_many(key) for (int64_t key = 0; key < MANY; key++)

TEST_F(work, a_group_does_not_visit_the_readers_of_another)
{
	OPEN_SLICED(GROUPS(1, 1));
	PUT(7);
	LEASE(7, 1);
	for_many(i)
		POP(7, 1);
	for_many(i)
		DO(map_nack(lease_of(LEASE(7, 2))));
	EXPECT_EQ(MANY, COUNTS.parked_reads);
}

TEST_F(work, keys_expire_in_slices_and_past_leases)
{
	OPEN_SLICED(.ttl = STAGE_SEC);
	for_many(key) {
		PUT(key);
		if (key % 2)
			LEASE(key);
	}
	pass(2 * STAGE_SEC);
	for_many(i) {
		PUT(MANY);
		pass(2 * STAGE_SEC);
	}
	EXPECT_EQ(MANY + MANY / 2, LEFT(MAP_EXPIRED));
}

TEST_F(work, a_rising_floor_visits_only_what_is_below_it)
{
	OPEN_SLICED();
	for_many(key) {
		PUT(key * 7919 % MANY);
		GET(MANY + key);
	}
	for (int key = 1; key <= MANY / 2; key++)
		ASSERT_EQ(1, drop_below(MAP_PLAIN, key));
	EXPECT_EQ(MANY / 2, drop_below(MAP_PLAIN, INT64_MAX));
	EXPECT_EQ(0, COUNTS.parked_reads);
}

TEST_F(work, an_overflow_steps_over_no_leased_key)
{
	OPEN_SLICED(.overflow = STAGE_OVERFLOW_DROP_OLDEST,
		    .memory_limit = 2ULL * MANY * FIELD_BYTES);
	for_many(key) {
		PUT(key);
		LEASE(key);
	}
	for (int key = MANY; key < 3 * MANY; key++)
		ENDS(0, PUT(key));
	ENDS(0, PUT(-1, .size = (uint64_t)MANY * FIELD_BYTES));
	EXPECT_EQ(2 * MANY, LEFT(MAP_OVERFLOWED));
}

TEST_F(work, the_latest_steps_over_no_key_and_no_reader)
{
	OPEN_SLICED(.nr_fields = 2);
	for_many(key) {
		PUT(MANY + key, .fields = 1);
		LATEST(MANY + key);
	}
	for_many(key) {
		PUT(key);
		GOT(LATEST(0), key);
	}
	DO(map_finish(&bed.map));
	EXPECT_EQ(0, COUNTS.parked_reads);
}

TEST_F(work, batches_with_the_same_terms_count_as_one)
{
	OPEN_SLICED();
	for_many(i)
		POP_MANY(2, .min_count = 2, .linger = MS);
	for_many(key)
		PUT(key);
	EXPECT_EQ(MANY / 2, COUNTS.parked_reads);
	bed.hold = true;
	for (struct call *call = bed.newest; call; call = call->older)
		if (call->res == WAITING)
			map_hurry(&bed.map, &call->req, -ETIMEDOUT);
	while (bed_step())
		;
	EXPECT_EQ(0, COUNTS.parked_reads);
}

TEST_F(work, a_huge_batch_and_its_timeouts_go_in_slices)
{
	OPEN_SLICED(.capacity = 1, .lease_timeout = MS, .max_deliveries = 1);
	for_many(key)
		PUT(key);
	EXPECT_EQ(MANY, LEASE_MANY(MANY, .min_count = MANY)->nr);
	pass(MS);
	EXPECT_EQ(MANY, POP_MANY(MANY, MAP_DEAD)->nr);
}

TEST_F(work, one_key_is_set_aside_again_and_again)
{
	OPEN_SLICED(.max_deliveries = 1);
	for_many(i) {
		PUT(7);
		DO(map_nack(lease_of(LEASE(7))));
	}
	for_many(i)
		GOT(POP(NEXT, MAP_DEAD), 7);
}

TEST_F(work, a_drop_does_not_visit_other_copies)
{
	OPEN_SLICED();
	for_many(key)
		PUT(key, .copy = true);
	for_many(key)
		DO(map_drop(&bed.map, MAP_PLAIN, MANY - 1 - key));
	EXPECT_EQ(0, COUNTS.arriving);
}

TEST_F(work, joins_complete_in_slices)
{
	OPEN_SLICED(.nr_fields = 2, .join_timeout = STAGE_SEC);
	for_many(key)
		PUT(key, .fields = 1);
	DO(map_finish(&bed.map));
	EXPECT_EQ(MANY, COUNTS.joined_short);
}

TEST_HARNESS_MAIN
