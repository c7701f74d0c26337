/* The verdict of top: on a live map that parked requests hold in a state, and on made-up data. */
#include "../../tools/stagectl/monitor/verdict.h"
#include "harness/harness.h"
#include "support/rig.h"

#define CALM ((struct surroundings){ 0 })

RIG_FIXTURE(live);

TEST_F(live, a_slow_consumer)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 2);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 16);
	struct stage_map_stats before, after;
	struct verdict verdict;

	for (int key = 0; key < 2; key++)
		ASSERT_OK(stage_put(map, key, &NUMBER(0), 1, NULL));
	for (int key = 2; key < 8; key++)
		ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 0), map, key, &NUMBER(0), 1,
					 NULL));
	ring_expect_parked(_metadata, ring);
	before = map_stats(_metadata, map);
	for (int key = 0; key < 4; key++)
		number_pop(_metadata, map, key, NOWAIT);
	after = map_stats(_metadata, map);
	verdict = verdict_between(&before, &after, CALM);
	EXPECT_STREQ("consumers", bottleneck_name(verdict.bottleneck));
	EXPECT_TRUE(verdict.blocked == 1 && verdict.starved == 0);
	EXPECT_TRUE(verdict.puts > 0 && verdict.puts == verdict.takes);
}

TEST_F(live, a_slow_producer)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 2);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 16);
	struct stage_map_stats before, after;
	struct verdict verdict;

	for (int i = 0; i < 6; i++)
		ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 0), map, NULL));
	ring_expect_parked(_metadata, ring);
	before = map_stats(_metadata, map);
	for (int key = 0; key < 4; key++)
		ASSERT_OK(stage_put(map, key, &NUMBER(0), 1, NOWAIT));
	after = map_stats(_metadata, map);
	verdict = verdict_between(&before, &after, CALM);
	EXPECT_STREQ("producers", bottleneck_name(verdict.bottleneck));
	EXPECT_TRUE(verdict.blocked == 0 && verdict.starved == 1);
}

/* A reading after 1000 ns, of a map that had 100 keys and no bound at time 0. */
#define JUDGE_AMID(around, ...)                                                                \
	bottleneck_name(verdict_between(&(struct stage_map_stats){ .keys = 100 },              \
					&(struct stage_map_stats){ .age = 1000, __VA_ARGS__ }, \
					around)                                                \
				.bottleneck)
#define JUDGE(...) JUDGE_AMID(CALM, __VA_ARGS__)
#define STEADY	   .keys = 100, .puts = 50, .pops = 50

TEST(the_side_that_waits_much_longer_is_the_faster)
{
	EXPECT_STREQ("consumers", JUDGE(STEADY, .put_waits = { 600 }, .read_waits = { 200 }));
	EXPECT_STREQ("producers", JUDGE(STEADY, .put_waits = { 200 }, .read_waits = { 600 }));
	EXPECT_STREQ("both", JUDGE(STEADY, .put_waits = { 400 }, .read_waits = { 300 }));
	EXPECT_STREQ("balanced", JUDGE(STEADY, .put_waits = { 50 }, .parked_puts = 1));
}

TEST(without_waits_the_level_decides)
{
	EXPECT_STREQ("consumers", JUDGE(.keys = 130, .puts = 50, .pops = 20));
	EXPECT_STREQ("consumers", JUDGE(.keys = 101, .puts = 1));
	EXPECT_STREQ("producers", JUDGE(.keys = 70, .puts = 20, .leases = 50, .acks = 50));
	EXPECT_STREQ("balanced", JUDGE(.keys = 101, .puts = 3, .pops = 2));
	EXPECT_STREQ("balanced", JUDGE(.keys = 110, .puts = 1010, .pops = 1000));
	EXPECT_STREQ("idle", JUDGE(.keys = 100));
}

TEST(a_map_that_stays_full_has_writers_that_poll)
{
	const struct stage_map_stats before = { .capacity = 100, .keys = 100 };
	const struct stage_map_stats after = { .capacity = 100, .age = 1000, STEADY };

	EXPECT_STREQ("consumers",
		     bottleneck_name(verdict_between(&before, &after, CALM).bottleneck));
}

TEST(a_stall_is_both_sides_parked_and_nothing_moving)
{
#define BOTH_PARKED \
	.parked_puts = 1, .parked_reads = 1, .put_waits = { 1000 }, .read_waits = { 1000 }
	EXPECT_STREQ("stalled", JUDGE(BOTH_PARKED, .keys = 100));
	EXPECT_STREQ("both", JUDGE(BOTH_PARKED, STEADY));
}

#define STARVED .parked_reads = 1, .read_waits = { 1000 }

TEST(a_holder_is_blamed_once_it_has_held_throughout_and_nothing_is_taken)
{
	EXPECT_STREQ("holder", JUDGE(STARVED, .keys = 100, .oldest_lease.age = 1001));
	EXPECT_STREQ("holder", JUDGE(.state = STAGE_STATE_FINISHED, .oldest_lease.age = 1001));
	EXPECT_STREQ("producers", JUDGE(STARVED, .keys = 100, .oldest_lease.age = 1000));
	EXPECT_STREQ("producers", JUDGE(STARVED, STEADY, .oldest_lease.age = 5000));
}

TEST(a_join_is_blamed_only_while_somebody_waits_for_it)
{
	EXPECT_STREQ("join", JUDGE(BOTH_PARKED, .keys = 100, .oldest_incomplete.age = 1001));
	EXPECT_STREQ("idle", JUDGE(.keys = 100, .oldest_incomplete.age = 1001));
	EXPECT_STREQ("producers", JUDGE(STARVED, STEADY, .oldest_incomplete.age = 1001));
}

TEST(a_group_that_lags_is_blamed_unless_the_map_keeps_up)
{
	const struct surroundings lag = { .group_lags = true };

	EXPECT_STREQ("group", JUDGE_AMID(lag, BOTH_PARKED, STEADY));
	EXPECT_STREQ("group", JUDGE_AMID(lag, STARVED, .slots = 150, .puts = 50, .pops = 50));
	EXPECT_STREQ("producers", JUDGE_AMID(lag, STARVED, STEADY));
}

TEST(memory_is_blamed_for_writers_that_get_none)
{
	const struct surroundings near = { .shortage = SHORTAGE_NEAR };
	const struct surroundings acute = { .shortage = SHORTAGE_ACUTE };

	EXPECT_STREQ("memory", JUDGE_AMID(near, .keys = 100));
	EXPECT_STREQ("producers", JUDGE_AMID(near, STARVED, STEADY));
	EXPECT_STREQ("memory", JUDGE_AMID(acute, STARVED, STEADY));
	EXPECT_STREQ("consumers", JUDGE_AMID(acute, .keys = 130, .puts = 30));
}

TEST(keys_that_leave_unread_mean_slow_consumers)
{
	EXPECT_STREQ("consumers", JUDGE(.keys = 100, .puts = 50, .overflowed = 50));
	EXPECT_STREQ("consumers", JUDGE(.keys = 50, .expired = 50));
	EXPECT_STREQ("balanced", JUDGE(.keys = 100, .puts = 50, .gets = 9, .overflowed = 50));
}

TEST(an_ended_map_has_no_bottleneck)
{
	EXPECT_STREQ("finished", JUDGE(.state = STAGE_STATE_FINISHED, .pops = 100));
	EXPECT_STREQ("aborted", JUDGE(.state = STAGE_STATE_FINISHED | STAGE_STATE_ABORTED));
}

TEST(a_map_that_was_made_anew_is_judged_from_its_birth)
{
	const struct stage_map_stats old = { .age = STAGE_SEC, .puts = 900 };
	const struct stage_map_stats anew = { .age = 2 * STAGE_SEC, .puts = 10, .keys = 10 };

	EXPECT_TRUE(verdict_between(&old, &anew, CALM).puts == 5);
	EXPECT_TRUE(verdict_between(NULL, &anew, CALM).puts == 5);
}

TEST_HARNESS_MAIN
