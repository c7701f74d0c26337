/* Order, leases, the end of a stream, and the counters that record them. */
#include "map/staging.h"

RIG_FIXTURE(stream);

/* The tuple's numbers, without its tensors. */
static struct stage_tuple lease_next(TH_CASE, struct stage_map *map)
{
	struct stage_tuple *tuple, copy;

	ASSERT_OK(stage_leaseitem(map, NOWAIT, &tuple));
	copy = *tuple;
	stage_tuple_release(tuple);
	return copy;
}

#define LEASE_NEXT() lease_next(_metadata, map)

TEST_F(stream, ordered_map_sorts_extreme_keys_as_signed)
{
	static const int64_t keys[] = { INT64_MIN, INT64_MIN + 1, -1,	    0,
					1LL << 32, INT64_MAX - 1, INT64_MAX };
	struct stage_map *map = MAP(.flags = STAGE_MAP_ORDERED);

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		PUT(keys[(i * 3 + 2) % ARRAY_SIZE(keys)], NUMBER(0));
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		EXPECT_EQ(keys[i], POP_NEXT());
}

TEST_F(stream, unordered_map_goes_by_completion_and_skips_partly_popped_keys)
{
	struct stage_map *map = MAP(.nr_fields = 2);

	PUT_FIELD(1, 0, NUMBER(0));
	PUT(3, NUMBER(0), NUMBER(0));
	PUT(2, NUMBER(0), NUMBER(0));
	PUT_FIELD(1, 1, NUMBER(0));
	number_pop(_metadata, map, 3, FIELD(0));
	EXPECT_EQ(2, POP_NEXT());
	EXPECT_EQ(3, LEASE_NEXT().key);
	EXPECT_EQ(1, POP_NEXT());
}

TEST_F(stream, leased_key_keeps_its_place_and_hides_from_readers)
{
	struct stage_map *map = MAP(.capacity = 1);
	struct stage_tuple *tuple, lease;

	PUT(1, NUMBER(10));
	lease = LEASE_NEXT();
	EXPECT_EQ(1, stage_size(map));
	EXPECT_EQ(8, STATS().bytes);
	EXPECT_EQ(-EEXIST, stage_put(map, 1, &NUMBER(0), 1, NULL));
	EXPECT_EQ(-EAGAIN, stage_put(map, 2, &NUMBER(0), 1, NOWAIT));
	EXPECT_ERROR(-ETIMEDOUT, "the key is leased", stage_get(map, 1, SOON, &tuple));
	ASSERT_OK(stage_ack(map, lease.token));
	EXPECT_EQ(0, STATS().bytes);
	PUT(1, NUMBER(11));
	EXPECT_EQ(1, LEASE_NEXT().deliveries);
}

TEST_F(stream, nack_restores_the_position_and_counts_the_delivery)
{
	struct stage_map *map = MAP();
	struct stage_tuple first, second, again;

	for (int key = 3; key > 0; key--)
		PUT(key, NUMBER(0));
	first = LEASE_NEXT();
	second = LEASE_NEXT();
	ASSERT_OK(stage_nack(map, second.token));
	ASSERT_OK(stage_nack(map, first.token));
	again = LEASE_NEXT();
	EXPECT_EQ(3, again.key);
	EXPECT_EQ(2, again.deliveries);
	EXPECT_NE(first.token, again.token);
	EXPECT_EQ(2, POP_NEXT());
	EXPECT_EQ(1, POP_NEXT());
}

TEST_F(stream, lease_returns_what_remains_read_only)
{
	struct stage_map *map = MAP(.nr_fields = 2);
	struct stage_tuple *tuple;

	PUT(1, NUMBER(10), ZEROS(1000));
	number_pop(_metadata, map, 1, FIELD(0));
	ASSERT_OK(stage_lease(map, 1, NULL, &tuple));
	ASSERT_EQ(1, tuple->nr_tensors);
	EXPECT_EQ(1, tuple->tensors[0].field);
	EXPECT_EQ(STAGE_TENSOR_SHARED, tuple->tensors[0].flags);
	stage_tuple_release(tuple);
	EXPECT_EQ(1, STATS().leased_keys);
}

TEST_F(stream, token_is_void_after_ack_nack_clear_reset_and_remove)
{
	struct stage_map *map = MAP(), *other = NUMBERS(self->rig.ctx, "other");

	for (int way = 0; way < 5; way++) {
		uint64_t token;

		PUT(way, NUMBER(0));
		token = LEASE_NEXT().token;
		EXPECT_EQ(-ESTALE, stage_ack(other, token));
		ASSERT_OK(way == 0 ? stage_ack(map, token) :
			  way == 1 ? stage_nack(map, token) :
			  way == 2 ? stage_clear(map) :
			  way == 3 ? stage_reset(map) :
				     stage_map_remove(self->rig.ctx, "m"));
		EXPECT_ERROR(-ESTALE, "has ended or was voided", stage_ack(map, token));
		EXPECT_EQ(-ESTALE, stage_nack(map, token));
	}
}

TEST_F(stream, last_writer_ends_the_stream_and_admits_parked_puts)
{
	struct stage_map *map = MAP(.capacity = 1, .writers = 2);
	struct stage_ring *ring = RING();
	struct stage_tuple *tuple;

	PUT(1, NUMBER(10));
	ASSERT_OK(stage_prep_put(SQE(1), map, 2, &NUMBER(20), 1, NULL));
	ASSERT_OK(stage_prep_pop(SQE(2), map, 9, NULL));
	ASSERT_OK(stage_finish(map));
	PARKED();
	ASSERT_OK(stage_finish(map));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_CQE(ring, 2, -EPIPE);
	ASSERT_OK(stage_finish(map));
	EXPECT_EQ(2, STATS().finished_writers);
	EXPECT_EQ(STAGE_STATE_FINISHED, STATS().state);
	EXPECT_ERROR(-EPIPE, "the map is finished", stage_put(map, 1, &NUMBER(0), 1, NULL));
	EXPECT_EQ(1, POP_NEXT());
	EXPECT_EQ(2, POP_NEXT());
	EXPECT_EQ(-EPIPE, stage_popitem(map, NULL, &tuple));
}

TEST_F(stream, finished_map_has_readers_wait_for_a_lease)
{
	struct stage_map *map = MAP();
	struct stage_ring *ring = RING();
	uint64_t token;

	PUT(1, NUMBER(0));
	PUT(2, NUMBER(0));
	token = LEASE_NEXT().token;
	ASSERT_OK(stage_finish(map));
	ASSERT_OK(stage_prep_lease(SQE(1), map, 1, NULL));
	PARKED();
	ASSERT_OK(stage_ack(map, token));
	EXPECT_CQE(ring, 1, -EPIPE);

	token = LEASE_NEXT().token;
	ASSERT_OK(stage_prep_popitem(SQE(2), map, NULL));
	ASSERT_OK(stage_prep_popitem(SQE(3), map, NULL));
	PARKED();
	ASSERT_OK(stage_nack(map, token));
	EXPECT_CQE(ring, 2, 0);
	EXPECT_CQE(ring, 3, -EPIPE);
}

TEST_F(stream, abort_reaches_everyone_with_the_first_message)
{
	struct stage_map *map = MAP(.capacity = 1);
	struct stage_ring *ring = RING();
	struct stage_tuple *tuple;

	PUT(1, NUMBER(10));
	ASSERT_OK(stage_prep_put(SQE(1), map, 2, &NUMBER(20), 1, NULL));
	ASSERT_OK(stage_prep_pop(SQE(2), map, 3, NULL));
	PARKED();
	ASSERT_OK(stage_abort(map, "shard 7 is 100% cut off"));
	ASSERT_OK(stage_abort(map, "me too"));
	EXPECT_CQE(ring, 1, -ECONNABORTED);
	EXPECT_CQE(ring, 2, -ECONNABORTED);
	ASSERT_OK(stage_clear(map));
	EXPECT_ERROR(-ECONNABORTED, "shard 7 is 100% cut off", stage_pop(map, 1, NULL, &tuple));
	EXPECT_EQ(-ECONNABORTED, stage_put(map, 1, &NUMBER(0), 1, NULL));
	EXPECT_EQ(-EINVAL, stage_put(map, 1, &NUMBER(0), 1, FIELD(1)));
	EXPECT_EQ(STAGE_STATE_ABORTED, STATS().state);
}

TEST_F(stream, reset_starts_the_next_epoch)
{
	struct stage_map *map = MAP(.writers = 2);
	struct stage_tuple *tuple;

	for (int epoch = 0; epoch < 2; epoch++) {
		const char *message = epoch ? "second" : "first";

		PUT(1, NUMBER(epoch));
		ASSERT_OK(stage_finish(map));
		PUT(2, NUMBER(epoch));
		ASSERT_OK(stage_finish(map));
		ASSERT_OK(stage_abort(map, message));
		EXPECT_ERROR(-ECONNABORTED, message, stage_pop(map, 1, NULL, &tuple));
		ASSERT_OK(stage_reset(map));
		EXPECT_EQ(0, STATS().state);
		EXPECT_EQ(0, stage_size(map));
	}
}

TEST_F(stream, clear_admits_puts_and_keeps_readers_waiting)
{
	struct stage_map *map = MAP(.capacity = 1);
	struct stage_ring *ring = RING();

	PUT(1, NUMBER(10));
	ASSERT_OK(stage_prep_pop(SQE(1), map, 9, NULL));
	ASSERT_OK(stage_prep_put(SQE(2), map, 2, &NUMBER(20), 1, NULL));
	ASSERT_OK(stage_prep_clear(SQE(3), map));
	EXPECT_CQE(ring, 2, 0);
	EXPECT_CQE(ring, 3, 0);
	PARKED();
	EXPECT_EQ(2, POP_NEXT());
}

TEST_F(stream, counters_count_only_what_succeeded)
{
	struct stage_map *map = MAP(.capacity = 9, .memory_limit = 800);
	struct stage_map_stats stats;
	struct stage_tuple *tuple;

	for (int key = 0; key < 6; key++)
		PUT(key, ZEROS(2));
	EXPECT_EQ(-EEXIST, stage_put(map, 0, &NUMBER(0), 1, NULL));
	EXPECT_EQ(-EAGAIN, stage_get(map, 9, NOWAIT, &tuple));
	EXPECT_EQ(-ESTALE, stage_ack(map, 12345));
	ASSERT_OK(stage_get(map, 0, NULL, &tuple));
	stage_tuple_release(tuple);
	POP(0);
	POP_NEXT();
	for (int i = 0; i < 3; i++)
		ASSERT_OK(stage_nack(map, LEASE_NEXT().token));
	ASSERT_OK(stage_ack(map, LEASE_NEXT().token));

	stats = STATS();
	EXPECT_EQ(6, stats.puts);
	EXPECT_EQ(1, stats.gets);
	EXPECT_EQ(2, stats.pops);
	EXPECT_EQ(4, stats.leases);
	EXPECT_EQ(3, stats.nacks);
	EXPECT_EQ(1, stats.acks);
	EXPECT_EQ(3, stats.keys);
	EXPECT_EQ(48, stats.bytes);
	EXPECT_EQ(6, stats.peak_keys);
	EXPECT_EQ(96, stats.peak_bytes);
	EXPECT_EQ(9, stats.capacity);
	EXPECT_EQ(800, stats.memory_limit);
	EXPECT_EQ(1, stats.handles);
	EXPECT_STREQ("m", stats.name);
}

TEST_HARNESS_MAIN
