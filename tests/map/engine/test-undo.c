/* Pops that come back. */
#include "map/engine/bed.h"

BED_FIXTURE(undo);

TEST_F(undo, a_batch_returns_to_its_old_positions)
{
	struct call *batch;

	OPEN(.capacity = 3);
	PUT(3);
	PUT(1);
	PUT(2);
	DO(map_nack(lease_of(LEASE(1))));
	batch = POP_MANY(2);
	PUT(4);
	ASSERT_EQ(0, undo_pop(batch, 1));
	ASSERT_EQ(0, undo_pop(batch, 0));
	EXPECT_EQ(0, map_keys_taken(&bed.map));
	batch = POP_MANY(4);
	GOT(batch, 3, 1, 2, 4);
	EXPECT_EQ(1, batch->got[1].receipt.deliveries);
}

TEST_F(undo, fields_rejoin_only_their_own_tuple)
{
	struct call *first, *second;
	uint64_t old, anew;

	OPEN(.nr_fields = 2, .flags = STAGE_MAP_ORDERED);
	old = PUT(1)->id;
	first = POP(1, .fields = 1);
	second = POP(1, .fields = 2);
	anew = PUT(1)->id;
	POP(1, .fields = 1);
	undo_pop(first, 0);
	undo_pop(second, 0);
	EXPECT_EQ(2, COUNTS.displaced);
	ENDS(-ENODATA, GET(1, .fields = 1));
	EXPECT_EQ(anew, POP(1, .fields = 2)->got[0].put_id);
	EXPECT_EQ(old, POP(1)->got[0].put_id);
	EXPECT_EQ(0, bed.map.extras);
}

TEST_F(undo, fields_wait_for_a_lease_on_the_rest)
{
	struct call *pop, *lease;

	OPEN(.nr_fields = 2);
	PUT(1);
	pop = POP(1, .fields = 1);
	lease = LEASE(1);
	undo_pop(pop, 0);
	pop = POP(1);
	DO(map_nack(lease_of(lease)));
	GOT(pop, 1);
}

TEST_F(undo, a_finished_stream_waits_for_a_displaced_tuple)
{
	struct call *pop, *lease;

	OPEN();
	PUT(1);
	pop = POP(1);
	PUT(1);
	lease = LEASE(1);
	undo_pop(pop, 0);
	pop = POP(NEXT);
	DO(map_finish(&bed.map));
	DO(map_ack(lease_of(lease)));
	GOT(pop, 1);
}

TEST_F(undo, a_tuple_displaces_fields_that_the_end_of_the_stream_strands)
{
	struct call *pop;

	OPEN(.nr_fields = 2);
	PUT(1);
	pop = POP(1);
	PUT(1, .fields = 1);
	undo_pop(pop, 0);
	pop = POP(NEXT);
	WAITS(pop);
	DO(map_finish(&bed.map));
	GOT(pop, 1);
}

TEST_F(undo, a_finished_stream_waits_for_a_pop_that_may_return)
{
	struct call *pop, *any, *batch, *named;

	OPEN();
	PUT(1);
	pop = POP(1);
	bed.pop_may_return = true;
	any = POP(NEXT);
	DO(map_finish(&bed.map));
	batch = POP_MANY(2);
	named = GET(2);
	pass(STAGE_SEC);
	WAITS(any);
	undo_pop(pop, 0);
	GOT(any, 1);
	WAITS(named);
	ENDS(-EAGAIN, GET(3, .nowait = true));
	bed.pop_may_return = false;
	ENDS(-EPIPE, GET(3, .nowait = true));
	pass(20 * MS);
	ENDS(-EPIPE, batch);
	ENDS(-EPIPE, named);
}

TEST_F(undo, a_stale_or_expired_key_is_dropped)
{
	struct call *batch;

	OPEN(.ttl = 10 * MS);
	for (int key = 1; key <= 3; key++)
		PUT(key);
	batch = POP_MANY(3);
	drop_below(MAP_PLAIN, 2);
	undo_pop(batch, 0);
	EXPECT_EQ(1, LEFT(MAP_BELOW_FLOOR));
	pass(9 * MS);
	undo_pop(batch, 1);
	EXPECT_EQ(1, COUNTS.slots);
	pass(2 * MS);
	undo_pop(batch, 2);
	EXPECT_EQ(2, LEFT(MAP_EXPIRED));
	EXPECT_EQ(0, COUNTS.slots);
}

TEST_F(undo, missing_fields_stay_missing)
{
	OPEN(.nr_fields = 2, .join_timeout = MS);
	PUT(1, .fields = 1);
	pass(MS);
	undo_pop(POP(1, .fields = 2), 0);
	undo_pop(POP(1), 0);
	EXPECT_EQ(2, POP(1)->got[0].receipt.missing);
}

TEST_F(undo, a_key_returns_to_its_own_group_only)
{
	struct call *first, *second;

	OPEN(.nr_fields = 2, GROUPS(1, 2));
	PUT(1);
	first = POP(1, 1);
	second = POP(1, 2);
	undo_pop(second, 0);
	ENDS(-ENODATA, POP(1, 1));
	EXPECT_EQ(1, GET(1)->got[0].receipt.missing);
	undo_pop(first, 0);
	EXPECT_EQ(0, GET(1)->got[0].receipt.missing);
	EXPECT_EQ(2 * FIELD_BYTES, COUNTS.bytes);
	GOT(POP(NEXT, 1), 1);
	GOT(POP(NEXT, 2), 1);
	EXPECT_EQ(1, map_keys_taken(&bed.map));
}

TEST_F(undo, a_dead_key_returns_to_the_dead)
{
	OPEN(.max_deliveries = 1);
	PUT(1);
	DO(map_nack(lease_of(LEASE(1))));
	undo_pop(POP(NEXT, MAP_DEAD), 0);
	EXPECT_EQ(0, map_nr_keys(&bed.map, MAP_PLAIN));
	GOT(POP(NEXT, MAP_DEAD), 1);
}

TEST_HARNESS_MAIN
