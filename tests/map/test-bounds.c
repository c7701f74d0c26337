/* Capacity, the memory limit, and what bends them: passing, demand, automatic keys, deadlines. */
#include "map/map.h"
#include "map/staging.h"

RIG_FIXTURE(bounds);

TEST_F(bounds, incomplete_keys_take_bytes_and_no_slot)
{
	struct stage_map *map = MAP(.nr_fields = 2, .capacity = 1, .memory_limit = 32);

	PUT(1, NUMBER(1), NUMBER(1));
	PUT_FIELD(2, 0, NUMBER(2));
	PUT_FIELD(3, 0, NUMBER(3));
	EXPECT_EQ(-EAGAIN, stage_put(map, 4, &NUMBER(4), 1, FIELD_NOW(0)));
	EXPECT_EQ(1, stage_size(map));
	EXPECT_EQ(2, stage_incomplete_size(map));
	EXPECT_EQ(32, STATS().bytes);
}

TEST_F(bounds, key_keeps_its_slot_until_the_last_field_goes)
{
	struct stage_map *map = MAP(.nr_fields = 2, .capacity = 1);

	PUT(1, NUMBER(10), NUMBER(11));
	EXPECT_EQ(11, number_pop(_metadata, map, 1, FIELD(1)));
	EXPECT_EQ(-EEXIST, stage_put(map, 1, &NUMBER(0), 1, FIELD(1)));
	EXPECT_EQ(-EAGAIN, stage_put(map, 2, TENSORS(NUMBER(0), NUMBER(0)), NOWAIT));
	EXPECT_EQ(10, number_pop(_metadata, map, 1, FIELD(0)));
	PUT(1, NUMBER(20), NUMBER(21));
}

TEST_F(bounds, bad_puts_fail_at_once_on_a_full_map)
{
	struct stage_map *map = MAP(.nr_fields = 2, .memory_limit = 32);

	PUT_FIELD(1, 0, ZEROS(4));
	EXPECT_ERROR(-EEXIST, "put of key 1 in map \"m\": field 0 was already put",
		     stage_put(map, 1, &NUMBER(0), 1, FIELD(0)));
	EXPECT_ERROR(-E2BIG, "40 bytes are past the memory limit of 32",
		     stage_put(map, 1, &NUMBER(0), 1, FIELD(1)));
	EXPECT_ERROR(-E2BIG, "8000 bytes are past the memory limit of 32",
		     stage_put(map, 2, &ZEROS(1000), 1, FIELD(1)));
}

TEST_F(bounds, parked_put_is_checked_again_at_its_turn)
{
	struct stage_map *map = MAP(.capacity = 1);
	struct stage_ring *ring = RING();

	PUT(1, NUMBER(1));
	ASSERT_OK(stage_prep_put(SQE(1), map, 2, &NUMBER(20), 1, NULL));
	ASSERT_OK(stage_prep_put(SQE(2), map, 2, &NUMBER(21), 1, NULL));
	PARKED();
	ASSERT_OK(stage_finish(map));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_CQE(ring, 2, -EEXIST);
	EXPECT_EQ(20, POP(2));
}

TEST_F(bounds, empty_put_fits_a_map_that_is_past_its_limit)
{
	struct stage_map *map = MAP(.memory_limit = 8);
	struct stage_ring *ring = RING();

	PUT(1, NUMBER(1));
	ASSERT_OK(stage_prep_get(SQE(1), map, 2, NULL));
	PARKED();
	PUT(2, NUMBER(2));
	PUT(3, ZEROS(0));
	EXPECT_EQ(16, STATS().bytes);
	EXPECT_EQ(1, STATS().overshoots);
}

TEST_F(bounds, put_is_passed_64_times_and_no_more)
{
	struct stage_map *map = MAP(.nr_fields = 2, .memory_limit = 80);
	struct stage_ring *ring = RING();

	PUT_FIELD(-1, 0, NUMBER(0));
	ASSERT_OK(stage_prep_put(SQE(1), map, -2, TENSORS(ZEROS(5), ZEROS(5)), NULL));
	PARKED();
	for (int key = 0; key < 64; key++) {
		PUT(key, NUMBER(key), NUMBER(key));
		EXPECT_EQ(key, POP(key));
	}
	ASSERT_OK(stage_prep_put(SQE(2), map, 64, TENSORS(NUMBER(0), NUMBER(0)), NULL));
	PARKED();
	/* The key that stands in its way can still be completed, and so leave. */
	PUT_FIELD(-1, 1, NUMBER(0));
	POP(-1);
	EXPECT_CQE(ring, 1, 0);
	PARKED();
	POP(-2);
	EXPECT_CQE(ring, 2, 0);
}

#define MANY_PASSES (5 * MAP_STARVED)

static void put_on_demand(TH_CASE, struct stage_map *map, struct stage_ring *ring, int64_t key)
{
	ASSERT_OK(stage_prep_get(SQE(0), map, key, NULL));
	ASSERT_OK(stage_prep_put(SQE(0), map, key, &NUMBER(0), 1, NULL));
	EXPECT_CQE(ring, 0, 0);
	EXPECT_CQE(ring, 0, 0);
}

TEST_F(bounds, demand_that_never_leaves_room_lets_one_starving_put_in_at_a_time)
{
	struct stage_map *map = MAP(.capacity = 1);
	struct stage_ring *ring = RING(), *starving = RING();
	int64_t key = 0;

	PUT(key, NUMBER(0));
	for (int i = 1; i <= 2; i++)
		ASSERT_OK(stage_prep_put(ring_sqe(_metadata, starving, i), map, -i, &NUMBER(0), 1,
					 NULL));
	ring_expect_parked(_metadata, starving);
	for (; key < MANY_PASSES; key++) {
		put_on_demand(_metadata, map, ring, key + 1);
		POP(key);
	}
	ASSERT_EQ(1, STATS().parked_puts);
	EXPECT_CQE(starving, 1, 0);
	POP(-1);
	EXPECT_EQ(0, STATS().parked_puts);
}

TEST_F(bounds, demand_that_only_flows_through_a_full_map_lets_no_other_put_in)
{
	struct stage_map *map = MAP(.capacity = 1);
	struct stage_ring *ring = RING();

	PUT(-1, NUMBER(0));
	ASSERT_OK(stage_prep_put(SQE(1), map, -2, &NUMBER(0), 1, NULL));
	for (int key = 0; key < MANY_PASSES; key++) {
		put_on_demand(_metadata, map, ring, key);
		POP(key);
	}
	PARKED();
}

TEST_F(bounds, puts_of_one_key_past_the_first_64_wait_their_turn)
{
	struct stage_map *map = MAP(.memory_limit = 16);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2 * MAP_QUEUED_PER_KEY);

	PUT(-1, NUMBER(0));
	PUT(-2, NUMBER(0));
	for (int i = 0; i <= MAP_QUEUED_PER_KEY; i++)
		ASSERT_OK(stage_prep_put(SQE(i), map, 7, &ZEROS(i < MAP_QUEUED_PER_KEY ? 2 : 1), 1,
					 NULL));
	PARKED();
	POP(-1);
	PARKED();
	ASSERT_OK(stage_ring_cancel(ring, 3, 100));
	EXPECT_CQE(ring, 3, -ECANCELED);
	EXPECT_CQE(ring, MAP_QUEUED_PER_KEY, 0);
}

TEST_F(bounds, reader_pulls_its_key_past_older_puts)
{
	struct stage_map *map = MAP(.capacity = 1);
	struct stage_ring *ring = RING();

	PUT(1, NUMBER(10));
	ASSERT_OK(stage_prep_put(SQE(2), map, 2, &NUMBER(20), 1, NULL));
	ASSERT_OK(stage_prep_put(SQE(3), map, 3, &NUMBER(30), 1, NULL));
	PARKED();
	EXPECT_EQ(30, number_pop(_metadata, map, 3, NULL));
	EXPECT_CQE(ring, 3, 0);
	PARKED();
	EXPECT_EQ(1, STATS().overshoots);
	EXPECT_EQ(2, STATS().peak_keys);
}

TEST_F(bounds, popitem_demands_no_put_that_only_begins_a_key)
{
	struct stage_map *map = MAP(.nr_fields = 2, .memory_limit = 16);
	struct stage_ring *ring = RING();

	PUT_FIELD(1, 0, NUMBER(1));
	PUT_FIELD(2, 0, NUMBER(2));
	ASSERT_OK(stage_prep_popitem(SQE(1), map, NULL));
	PARKED();
	EXPECT_EQ(-EAGAIN, stage_put(map, 3, &NUMBER(3), 1, FIELD_NOW(0)));
	PUT(4, NUMBER(4), NUMBER(4));
	EXPECT_EQ(4, ring_reap(_metadata, ring).key);
}

TEST_F(bounds, polling_reader_is_served_only_by_puts_that_complete_its_key)
{
	struct stage_map *map = MAP(.nr_fields = 2, .memory_limit = 16);
	struct stage_ring *ring = RING();
	struct stage_tuple *tuple;

	PUT(1, NUMBER(1), NUMBER(1));
	ASSERT_OK(stage_prep_put(SQE(1), map, 2, &NUMBER(20), 1, FIELD(0)));
	PARKED();
	EXPECT_EQ(-EAGAIN, stage_pop(map, 2, NOWAIT, &tuple));
	ASSERT_OK(stage_prep_put(SQE(2), map, 2, &NUMBER(21), 1, FIELD(1)));
	PARKED();
	EXPECT_EQ(20, POP(2));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_CQE(ring, 2, 0);
}

TEST_F(bounds, polling_reader_leaves_alone_puts_that_are_too_large_together)
{
	struct stage_map *map = MAP(.nr_fields = 2, .memory_limit = 24);
	struct stage_ring *ring = RING();
	struct stage_tuple *tuple;

	PUT(1, NUMBER(1), NUMBER(1));
	ASSERT_OK(stage_prep_put(SQE(1), map, 2, &ZEROS(2), 1, FIELD(0)));
	ASSERT_OK(stage_prep_put(SQE(2), map, 2, &ZEROS(2), 1, FIELD(1)));
	PARKED();
	EXPECT_EQ(-EAGAIN, stage_pop(map, 2, NOWAIT, &tuple));
	EXPECT_EQ(16, STATS().bytes);
	PARKED();
}

TEST_F(bounds, readers_are_served_in_order_of_arrival)
{
	struct stage_map *map = MAP();
	struct stage_ring *ring = RING();

	ASSERT_OK(stage_prep_get(SQE(1), map, 7, NULL));
	ASSERT_OK(stage_prep_popitem(SQE(2), map, NULL));
	ASSERT_OK(stage_prep_pop(SQE(3), map, 7, NULL));
	ASSERT_OK(stage_prep_popitem(SQE(4), map, NULL));
	PARKED();
	PUT(7, NUMBER(0));
	EXPECT_CQE(ring, 1, 0);
	for (int tag = 2; tag <= 3; tag++) {
		EXPECT_CQE(ring, tag, 0);
		PARKED();
		PUT(7, NUMBER(0));
	}
	EXPECT_CQE(ring, 4, 0);
}

static int64_t append(TH_CASE, struct stage_map *map)
{
	int64_t key;

	ASSERT_OK(stage_append(map, &NUMBER(0), 1, NOWAIT, &key));
	return key;
}

TEST_F(bounds, automatic_keys_skip_live_ones_and_never_restart)
{
	struct stage_map *map = MAP();

	PUT(1, NUMBER(0));
	PUT(2, NUMBER(0));
	EXPECT_EQ(0, append(_metadata, map));
	EXPECT_EQ(3, append(_metadata, map));
	ASSERT_OK(stage_clear(map));
	EXPECT_EQ(4, append(_metadata, map));
	ASSERT_OK(stage_reset(map));
	EXPECT_EQ(5, append(_metadata, map));
}

TEST_F(bounds, appends_never_pass_each_other)
{
	struct stage_map *map = MAP(.memory_limit = 32);
	struct stage_ring *ring = RING();
	struct stage_tuple *tuple;

	PUT(-1, NUMBER(0));
	ASSERT_OK(stage_prep_append(SQE(1), map, &ZEROS(4), 1, NULL));
	ASSERT_OK(stage_prep_append(SQE(2), map, &NUMBER(5), 1, NULL));
	PARKED();
	EXPECT_EQ(-EAGAIN, stage_pop(map, 1, NOWAIT, &tuple));
	EXPECT_EQ(0, POP(0));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_CQE(ring, 2, 0);
	EXPECT_EQ(5, POP(1));
}

TEST_F(bounds, timeouts_say_what_was_missing)
{
	struct stage_map *map = MAP(.nr_fields = 2, .capacity = 1);
	struct stage_tuple *tuple;

	EXPECT_ERROR(-ETIMEDOUT, "no key was ready", stage_popitem(map, SOON, &tuple));
	EXPECT_ERROR(-ETIMEDOUT, "get of key 1 in map \"m\": timed out: the key is absent",
		     stage_get(map, 1, SOON, &tuple));
	PUT_FIELD(1, 0, NUMBER(0));
	EXPECT_ERROR(-ETIMEDOUT, "field 1 was not put in time", stage_pop(map, 1, SOON, &tuple));
	PUT_FIELD(1, 1, NUMBER(0));
	EXPECT_ERROR(-ETIMEDOUT, "1 keys (capacity 1) and 16 bytes",
		     stage_put(map, 2, TENSORS(NUMBER(0), NUMBER(0)), SOON));
}

TEST_F(bounds, past_deadline_stops_only_a_request_that_would_wait)
{
	struct stage_map *map = MAP();
	struct stage_tuple *tuple;

	ASSERT_OK(stage_put(map, 1, &NUMBER(10), 1, OPTS(.deadline = 1)));
	EXPECT_EQ(10, number_pop(_metadata, map, 1, OPTS(.deadline = 1)));
	EXPECT_EQ(-ETIMEDOUT, stage_pop(map, 1, OPTS(.deadline = 1), &tuple));
}

TEST_F(bounds, deadline_ends_only_its_own_request)
{
	struct stage_map *map = MAP();
	struct stage_ring *ring = RING();

	ASSERT_OK(
		stage_prep_pop(SQE(1), map, 1, OPTS(.deadline = stage_deadline(3600 * STAGE_SEC))));
	ASSERT_OK(stage_prep_pop(SQE(2), map, 1, SOON));
	EXPECT_CQE(ring, 2, -ETIMEDOUT);
	PUT(1, NUMBER(0));
	EXPECT_CQE(ring, 1, 0);
}

TEST_HARNESS_MAIN
