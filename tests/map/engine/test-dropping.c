/* Keys that leave unread, or go on incomplete: drop, the floor, ttl, overflow and join_timeout. */
#include "map/engine/bed.h"

BED_FIXTURE(unread);

#define DROP_OLDEST .overflow = STAGE_OVERFLOW_DROP_OLDEST

static bool drop(int64_t key)
{
	bool was_there = map_drop(&bed.map, MAP_PLAIN, key);

	bed_settle();
	return was_there;
}

TEST_F(unread, a_drop_takes_a_key_in_any_state)
{
	struct call *lease, *copy, *reader;

	OPEN(.nr_fields = 2);
	PUT(1);
	PUT(2, .fields = 1);
	PUT(3);
	copy = PUT(4, .copy = true);
	lease = LEASE(3);
	reader = POP(3);
	for (int key = 1; key <= 4; key++)
		EXPECT_TRUE(drop(key));
	EXPECT_FALSE(drop(3));
	EXPECT_NULL(lease_of(lease));
	EXPECT_EQ(4, LEFT(MAP_DROPPED));
	DO(map_copy_done(&bed.map, &copy->copy, true));
	EXPECT_EQ(0, COUNTS.slots + COUNTS.incomplete + COUNTS.bytes + bed.nr_values);
	PUT(3);
	GOT(reader, 3);
}

TEST_F(unread, a_put_waits_without_its_payload)
{
	struct call *put, *pop;

	OPEN(.capacity = 1);
	PUT(1);
	put = PUT(2, .copy = true);
	WAITS(put);
	pop = POP(2);
	ENDS(0, put);
	WAITS(pop);
	DO(map_copy_done(&bed.map, &put->copy, true));
	GOT(pop, 2);
}

TEST_F(unread, the_floor_ends_lower_keys_and_their_requests)
{
	struct call *low_put, *high_put, *low_read, *high_read;

	OPEN(.nr_fields = 2, .capacity = 2);
	PUT(-5);
	PUT(1, .fields = 1);
	PUT(10);
	low_put = PUT(2);
	high_put = PUT(11);
	low_read = GET(9);
	high_read = GET(12);
	EXPECT_EQ(2, drop_below(MAP_PLAIN, 10));
	ENDS(MAP_STALE, low_put);
	ENDS(MAP_STALE, low_read);
	ENDS(0, high_put);
	WAITS(high_read);
	EXPECT_EQ(2, LEFT(MAP_BELOW_FLOOR));
	EXPECT_EQ(0, drop_below(MAP_PLAIN, 3));
	ENDS(MAP_STALE, PUT(9));
	EXPECT_EQ(12, PUT(NEXT)->req.key);
}

TEST_F(unread, only_a_reset_removes_the_floor)
{
	OPEN();
	drop_below(MAP_PLAIN, 10);
	DO(map_clear(&bed.map));
	DO(map_finish(&bed.map));
	ENDS(MAP_STALE, PUT(9));
	ENDS(MAP_STALE, POP(9));
	DO(map_reset(&bed.map));
	ENDS(0, PUT(9));
}

TEST_F(unread, ttl_counts_from_the_first_field)
{
	struct call *put;

	OPEN(.nr_fields = 2, .ttl = 10 * MS, .capacity = 1);
	PUT(1, .fields = 1);
	pass(5 * MS);
	PUT(1, .fields = 2);
	PUT(2, .fields = 1);
	put = PUT(3);
	pass(5 * MS - 1);
	WAITS(put);
	pass(1);
	ENDS(0, put);
	pass(6 * MS);
	EXPECT_EQ(2, LEFT(MAP_EXPIRED));
	GOT(POP(NEXT), 3);
}

TEST_F(unread, the_longest_ttl_never_passes)
{
	OPEN(.ttl = UINT64_MAX);
	PUT(1);
	pass(1000 * STAGE_SEC);
	GOT(POP(NEXT), 1);
}

TEST_F(unread, a_lease_holds_off_ttl_and_a_delay_does_not)
{
	struct call *acked, *nacked, *reader;

	OPEN(.ttl = 10 * MS);
	for (int key = 1; key <= 3; key++)
		PUT(key);
	acked = LEASE(1);
	nacked = LEASE(2);
	DO(map_nack_delayed(lease_of(LEASE(3)), 50 * MS));
	reader = POP(NEXT);
	pass(11 * MS);
	EXPECT_EQ(1, LEFT(MAP_EXPIRED));
	DO(map_ack(lease_of(acked)));
	DO(map_nack(lease_of(nacked)));
	EXPECT_EQ(2, LEFT(MAP_EXPIRED));
	EXPECT_EQ(0, COUNTS.slots + COUNTS.delayed);
	WAITS(reader);
}

TEST_F(unread, ttl_waits_for_the_last_lease_of_all_groups)
{
	struct call *first, *second;

	OPEN(.ttl = MS, GROUPS(1, 1, 1));
	PUT(1);
	first = LEASE(1, 1);
	second = LEASE(1, 2);
	pass(2 * MS);
	DO(map_ack(lease_of(first)));
	EXPECT_EQ(1, COUNTS.slots);
	DO(map_ack(lease_of(second)));
	EXPECT_EQ(1, LEFT(MAP_EXPIRED));
}

TEST_F(unread, an_overflow_drops_as_many_keys_as_it_must)
{
	OPEN(DROP_OLDEST, .memory_limit = 40, .flags = STAGE_MAP_ORDERED);
	for (int key = 4; key; key--)
		PUT(key);
	LEASE(1);
	ENDS(0, PUT(5, .size = 15, .nowait = true));
	EXPECT_EQ(2, LEFT(MAP_OVERFLOWED));
	GOT(POP_MANY(5), 4, 5);
}

TEST_F(unread, an_overflow_drops_nothing_in_vain)
{
	struct call *lease, *put;

	OPEN(DROP_OLDEST, .memory_limit = 20);
	PUT(1);
	PUT(2);
	lease = LEASE(1);
	ENDS(-EAGAIN, PUT(3, .size = 15, .nowait = true));
	put = PUT(3, .size = 15);
	WAITS(put);
	EXPECT_EQ(0, LEFT(MAP_OVERFLOWED));
	DO(map_nack(lease_of(lease)));
	ENDS(0, put);
	EXPECT_EQ(2, LEFT(MAP_OVERFLOWED));
}

TEST_F(unread, an_overflow_drops_nothing_for_a_demanded_put)
{
	struct call *pop;

	OPEN(DROP_OLDEST, .capacity = 1);
	PUT(1);
	pop = POP(2);
	PUT(2);
	GOT(pop, 2);
	GOT(POP(NEXT), 1);
}

TEST_F(unread, an_overflow_spares_the_puts_own_key)
{
	OPEN(DROP_OLDEST, .nr_fields = 2, .memory_limit = 20, GROUPS(1, 3));
	PUT(1, .fields = 1);
	PUT(2, .fields = 1);
	ENDS(0, PUT(1, .fields = 2));
	GOT(POP_MANY(2, 1), 1);
}

TEST_F(unread, a_join_times_out_with_fields_missing)
{
	struct call *pop;

	OPEN(.nr_fields = 3, .join_timeout = 10 * MS, .capacity = 1);
	PUT(1);
	PUT(2, .fields = 2);
	pop = POP(2, .fields = 3);
	pass(11 * MS);
	EXPECT_EQ(1, pop->got[0].receipt.missing);
	EXPECT_EQ(2, COUNTS.slots);
	EXPECT_EQ(1, COUNTS.joined_short);
	ENDS(-EEXIST, PUT(2, .fields = 4));
	EXPECT_EQ(4, POP(2, .fields = 4)->got[0].receipt.missing);
	EXPECT_EQ(1, COUNTS.slots);
}

TEST_F(unread, the_end_of_the_stream_completes_joins_in_order)
{
	struct call *batch, *named;

	OPEN(.nr_fields = 2, .join_timeout = STAGE_SEC);
	PUT(3, .fields = 1);
	PUT(1, .fields = 1);
	PUT(2, .fields = 2);
	named = GET(2);
	batch = POP_MANY(8, .min_count = 8);
	DO(map_finish(&bed.map));
	GOT(named, 2);
	GOT(batch, 3, 1, 2);
	ENDS(-EPIPE, POP(NEXT));
}

TEST_F(unread, an_ack_that_is_late_for_the_join_succeeds_without_its_field)
{
	struct call *lease;

	OPEN(.nr_fields = 2, .join_timeout = MS, GROUPS(1, 3));
	PUT(1, .fields = 1);
	lease = LEASE(NEXT, 1);
	pass(2 * MS);
	ENDS(0, ack_with(lease, (struct terms){ .fields = 2 }));
	EXPECT_EQ(2, POP(NEXT, 2)->got[0].receipt.missing);
	EXPECT_EQ(0, COUNTS.slots);
}

TEST_F(unread, a_copy_that_fails_after_the_join_is_missing_too)
{
	struct call *copy;

	OPEN(.nr_fields = 3, .join_timeout = MS);
	PUT(1, .fields = 1);
	copy = PUT(1, .fields = 2, .copy = true);
	pass(2 * MS);
	DO(map_copy_done(&bed.map, &copy->copy, false));
	EXPECT_EQ(6, POP(1)->got[0].receipt.missing);
}

TEST_HARNESS_MAIN
