/* lease_timeout, renewing, delayed nacks, max_deliveries and the keys that are set aside. */
#include "map/engine/bed.h"

BED_FIXTURE(terms);

static void fail_once(int64_t key)
{
	DO(map_nack(lease_of(LEASE(key))));
}

TEST_F(terms, a_lease_times_out_unless_it_is_renewed)
{
	struct call *lease, *next;

	OPEN(.lease_timeout = 10 * MS);
	PUT(1);
	lease = LEASE(1);
	next = LEASE(NEXT);
	pass(9 * MS);
	map_renew(lease_of(lease));
	pass(9 * MS);
	WAITS(next);
	pass(MS);
	GOT(next, 1);
	EXPECT_NULL(lease_of(lease));
	EXPECT_EQ(1, COUNTS.lease_timeouts);
	EXPECT_EQ(0, COUNTS.nacks);
}

TEST_F(terms, do_not_apply_to_a_pop_that_can_be_undone)
{
	struct call *pop;

	OPEN(.lease_timeout = MS, .max_deliveries = 1);
	PUT(1);
	pop = LEASE(1, .fields = 1);
	pass(STAGE_SEC);
	DO(map_nack(lease_of(pop)));
	GOT(POP(NEXT), 1);
}

TEST_F(terms, a_delay_lets_other_keys_go_first)
{
	struct call *lease, *pop;

	OPEN();
	PUT(1);
	PUT(2);
	lease = LEASE(NEXT);
	DO(map_nack_delayed(lease_of(lease), 10 * MS));
	EXPECT_NULL(lease_of(lease));
	EXPECT_TRUE(list_empty(&bed.holder));
	DO(map_finish(&bed.map));
	GOT(POP(NEXT), 2);
	pop = POP(NEXT);
	WAITS(pop);
	pass(10 * MS);
	GOT(pop, 1);
}

TEST_F(terms, the_last_delivery_sets_a_key_aside)
{
	struct call *put, *dead;

	OPEN(.max_deliveries = 3, .lease_timeout = MS, .capacity = 1);
	PUT(1);
	put = PUT(2);
	dead = POP(NEXT, MAP_DEAD);
	fail_once(1);
	DO(map_undo_lease(lease_of(LEASE(1))));
	LEASE(1);
	pass(MS);
	WAITS(dead);
	DO(map_nack_delayed(lease_of(LEASE(1)), STAGE_SEC));
	GOT(dead, 1);
	ENDS(0, put);
	EXPECT_EQ(1, LEFT(MAP_SET_ASIDE));
	EXPECT_EQ(FIELD_BYTES, COUNTS.bytes);
}

TEST_F(terms, a_key_that_is_set_aside_twice_comes_twice)
{
	uint64_t ids[2];

	OPEN(.max_deliveries = 1);
	for (int i = 0; i < 2; i++) {
		ids[i] = PUT(1)->id;
		fail_once(1);
	}
	PUT(0);
	fail_once(0);
	EXPECT_EQ(2, map_nr_keys(&bed.map, MAP_DEAD));
	EXPECT_EQ(ids[0], POP(NEXT, MAP_DEAD)->got[0].put_id);
	EXPECT_EQ(ids[1], POP(NEXT, MAP_DEAD)->got[0].put_id);
	GOT(POP(NEXT, MAP_DEAD), 0);
}

TEST_F(terms, one_group_sets_a_key_aside_for_all)
{
	struct call *other;

	OPEN(.max_deliveries = 1, .nr_fields = 2, GROUPS(1, 1));
	PUT(1, .fields = 1);
	other = LEASE(1, 2);
	DO(map_nack(lease_of(LEASE(1, 1))));
	EXPECT_NULL(lease_of(other));
	EXPECT_EQ(0, COUNTS.slots);
	EXPECT_EQ(2, POP(1, MAP_DEAD)->got[0].receipt.missing);
}

TEST_F(terms, the_dead_end_when_no_key_could_join_them)
{
	struct call *lease, *first, *second, *named;

	OPEN(.max_deliveries = 1);
	PUT(1);
	lease = LEASE(1);
	first = POP(NEXT, MAP_DEAD);
	second = POP(NEXT, MAP_DEAD);
	named = GET(5, MAP_DEAD);
	DO(map_finish(&bed.map));
	WAITS(named);
	DO(map_nack(lease_of(lease)));
	GOT(first, 1);
	ENDS(-EPIPE, second);
	ENDS(-EPIPE, named);
}

TEST_F(terms, the_dead_keep_only_the_lease_timeout)
{
	OPEN(.max_deliveries = 1, .lease_timeout = MS, .ttl = 5 * MS);
	PUT(1);
	fail_once(1);
	EXPECT_NE(NULL, lease_of(LEASE(NEXT, MAP_DEAD)));
	pass(STAGE_SEC);
	EXPECT_EQ(0, drop_below(MAP_PLAIN, 9));
	GOT(GET(1, MAP_DEAD), 1);
	EXPECT_EQ(1, drop_below(MAP_DEAD, 9));
}

TEST_F(terms, a_clear_and_an_abort_cover_the_dead)
{
	struct call *pop;

	OPEN(.max_deliveries = 1);
	PUT(1);
	fail_once(1);
	DO(map_clear(&bed.map));
	pop = POP(NEXT, MAP_DEAD);
	WAITS(pop);
	DO(map_abort(&bed.map));
	ENDS(-ECONNABORTED, pop);
}

TEST_HARNESS_MAIN
