/* Reads of several keys. The first argument of each is its count. */
#include "map/engine/bed.h"

BED_FIXTURE(batch);

static void put_keys(int64_t from, int64_t to)
{
	for (; from <= to; from++)
		PUT(from);
}

TEST_F(batch, takes_nothing_until_it_ends)
{
	struct call *batch;

	OPEN();
	batch = POP_MANY(4, .min_count = 3);
	put_keys(1, 2);
	GOT(POP(NEXT), 1);
	PUT(3);
	WAITS(batch);
	PUT(4);
	GOT(batch, 2, 3, 4);
	EXPECT_EQ(4, COUNTS.done[MAP_POP]);
	EXPECT_EQ(1, COUNTS.done[MAP_POP_MANY]);
	EXPECT_EQ(0, bed.map.extras);
}

TEST_F(batch, lingers_anew_whenever_too_few_are_ready)
{
	struct call *batch;

	OPEN();
	put_keys(1, 2);
	pass(50 * MS);
	batch = POP_MANY(4, .min_count = 2, .linger = 10 * MS);
	pass(9 * MS);
	POP(1);
	PUT(3);
	pass(9 * MS);
	WAITS(batch);
	pass(MS);
	GOT(batch, 2, 3);
}

TEST_F(batch, stops_lingering_when_it_is_full)
{
	struct call *batch;

	OPEN();
	batch = POP_MANY(2, .linger = STAGE_SEC);
	put_keys(1, 3);
	GOT(batch, 1, 2);
}

TEST_F(batch, takes_what_is_enough_at_its_deadline)
{
	struct call *small, *large;

	OPEN();
	large = POP_MANY(9, .min_count = 3);
	small = POP_MANY(9, .linger = STAGE_SEC);
	put_keys(1, 2);
	DO(map_hurry(&bed.map, &large->req, -ETIMEDOUT));
	ENDS(-ETIMEDOUT, large);
	DO(map_hurry(&bed.map, &small->req, -ETIMEDOUT));
	GOT(small, 1, 2);
}

TEST_F(batch, demands_puts_until_it_has_its_least)
{
	OPEN(.capacity = 1);
	put_keys(1, 5);
	ENDS(-EAGAIN, POP_MANY(6, .min_count = 6, .nowait = true));
	EXPECT_EQ(4, COUNTS.parked_puts);
	GOT(POP_MANY(6, .min_count = 3, .nowait = true), 1, 2, 3);
	GOT(POP_MANY(6, .min_count = 2), 4, 5);
}

TEST_F(batch, gets_what_is_left_of_a_finished_stream)
{
	struct call *first, *second, *lease, *copy;

	OPEN();
	put_keys(1, 2);
	copy = PUT(3, .copy = true);
	lease = LEASE(1);
	first = POP_MANY(5, .min_count = 5);
	second = POP_MANY(5, .min_count = 5);
	DO(map_finish(&bed.map));
	WAITS(first);
	DO(map_copy_done(&bed.map, &copy->copy, true));
	GOT(first, 2, 3);
	WAITS(second);
	DO(map_ack(lease_of(lease)));
	ENDS(-EPIPE, second);
}

TEST_F(batch, keeps_the_order_of_arrival_with_other_readers)
{
	struct call *older, *batch, *newer, *other;

	OPEN();
	older = POP(NEXT);
	batch = POP_MANY(4);
	newer = POP(NEXT);
	other = POP_MANY(3);
	put_keys(1, 4);
	GOT(older, 1);
	GOT(batch, 2);
	GOT(newer, 3);
	GOT(other, 4);
}

TEST_F(batch, takes_nothing_if_a_key_does_not_suit)
{
	OPEN();
	put_keys(1, 4);
	bed.unsuited = 3;
	bed.refusal = -EINVAL;
	ENDS(-EINVAL, POP_MANY(4));
	bed.refusal = MAP_BATCH_FULL;
	GOT(POP_MANY(4), 1, 2);
	GOT(POP(NEXT), 3);
}

TEST_F(batch, counts_only_keys_that_hold_its_fields)
{
	struct call *batch;

	OPEN(.nr_fields = 2);
	put_keys(1, 3);
	POP(1, .fields = 1);
	LEASE(2, .fields = 2);
	batch = POP_MANY(2, .fields = 1, .min_count = 2);
	WAITS(batch);
	PUT(4);
	GOT(batch, 3, 4);
	GOT(POP_MANY(4, .fields = 2), 1, 3, 4);
}

TEST_F(batch, leases_a_key_alone_once_it_has_been_delivered)
{
	struct call *first;

	OPEN();
	put_keys(1, 4);
	DO(map_nack(lease_of(LEASE(3))));
	first = LEASE_MANY(4);
	GOT(first, 1, 2);
	EXPECT_NE(first->got[0].token, first->got[1].token);
	GOT(LEASE_MANY(4, .min_count = 4), 3);
	GOT(LEASE_MANY(4), 4);
}

/* Starts a batch of 8 in the smallest slices, and stops after @slices of them. */
static struct call *half_served(int slices)
{
	struct call *batch;

	bed_open(2, (struct stage_map_desc){ 0 });
	put_keys(1, 8);
	bed.hold = true;
	batch = POP_MANY(8);
	while (--slices)
		bed_step();
	bed.hold = false;
	return batch;
}

TEST(a_cancel_while_it_gathers_takes_nothing)
{
	struct call *batch = half_served(2);

	DO(map_cancel(&bed.map, &batch->req, -ECANCELED));
	ENDS(-ECANCELED, batch);
	GOT(POP_MANY(8), 1, 2, 3, 4, 5, 6, 7, 8);
	EXPECT_TRUE(bed_close());
}

TEST(a_cancel_while_it_takes_keeps_what_it_has)
{
	struct call *batch = half_served(5);

	DO(map_cancel(&bed.map, &batch->req, -ECANCELED));
	GOT(batch, 1, 2);
	GOT(POP_MANY(8), 3, 4, 5, 6, 7, 8);
	EXPECT_TRUE(bed_close());
}

TEST_HARNESS_MAIN
