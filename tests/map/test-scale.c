/*
 * No operation scans all keys or all waiters. There is no clock here: each case takes well under a
 * second, and with a scan would take billions of steps and run into its timeout.
 */
#include "map/staging.h"

#define WAITERS 50000
#define KEYS	200000

FIXTURE(scale)
{
	struct rig rig;
	struct stage_ring *waiters;
};

FIXTURE_SETUP(scale)
{
	rig_open(_metadata, &self->rig, false, NULL);
	self->waiters = ring_new(_metadata, self->rig.ctx, WAITERS + 1);
}

FIXTURE_TEARDOWN(scale)
{
	rig_close(_metadata, &self->rig);
}

#define WAITER(tag)  ring_sqe(_metadata, self->waiters, tag)
#define ALL_PARKED() ring_expect_parked(_metadata, self->waiters)

/* Visits each number below @nr once, in no useful order. */
static int64_t scattered(int64_t i, int64_t nr)
{
	return i * 7919 % nr;
}

static void expect_all(TH_CASE, struct stage_ring *ring, int res)
{
	while (stage_ring_in_flight(ring))
		ASSERT_EQ(res, ring_reap(_metadata, ring).res);
}

TEST_F(scale, puts_do_not_visit_readers_of_other_keys)
{
	struct stage_map *map = MAP();

	/* A stride that defeats a hash of the low bits. */
	for (int64_t i = 1; i <= WAITERS; i++)
		ASSERT_OK(stage_prep_pop(WAITER(i), map, i << 32, NULL));
	ALL_PARKED();
	for (int key = 0; key < KEYS; key++)
		PUT(key, NUMBER(key));
	for (int64_t i = WAITERS; i; i--) {
		PUT(i << 32, NUMBER(0));
		EXPECT_CQE(self->waiters, i, 0);
	}
}

TEST_F(scale, ordered_popitem_does_not_search)
{
	struct stage_map *map = MAP(.flags = STAGE_MAP_ORDERED);

	for (int i = 0; i < KEYS; i++)
		PUT(scattered(i, KEYS), NUMBER(0));
	for (int key = 0; key < KEYS; key++)
		ASSERT_EQ(key, POP_NEXT());
}

TEST_F(scale, popitem_steps_over_no_incomplete_leased_or_partly_popped_key)
{
	struct stage_map *map = MAP(.nr_fields = 2, .flags = STAGE_MAP_ORDERED);
	struct stage_tuple *tuple;

	for (int key = -3 * WAITERS; key < 0; key += 3) {
		PUT_FIELD(key, 0, NUMBER(0));
		PUT(key + 1, NUMBER(0), NUMBER(0));
		number_pop(_metadata, map, key + 1, FIELD(0));
		PUT(key + 2, NUMBER(0), NUMBER(0));
		ASSERT_OK(stage_lease(map, key + 2, NULL, &tuple));
		stage_tuple_release(tuple);
	}
	for (int key = 0; key < KEYS; key++) {
		PUT(key, NUMBER(0), NUMBER(0));
		ASSERT_EQ(key, POP_NEXT());
	}
}

TEST_F(scale, freed_room_does_not_visit_puts_that_cannot_use_it)
{
	struct stage_map *map = MAP(.nr_fields = 2, .memory_limit = 16);

	PUT_FIELD(-1, 0, NUMBER(0));
	for (int key = 0; key < KEYS; key++)
		PUT_FIELD(key, 0, ZEROS(0));
	for (int i = 1; i <= WAITERS; i++)
		ASSERT_OK(stage_prep_put(WAITER(i), map, KEYS + i, &ZEROS(2), 1, FIELD(0)));
	ALL_PARKED();
	for (int key = 0; key < KEYS; key++) {
		PUT_FIELD(key, 1, NUMBER(0));
		ASSERT_EQ(key, POP_NEXT());
	}
	EXPECT_EQ(WAITERS, STATS().parked_puts);
}

TEST_F(scale, partial_puts_of_one_key_do_not_visit_each_other)
{
	struct stage_map *map = MAP(.nr_fields = 2, .memory_limit = 16);

	PUT(-1, NUMBER(0), NUMBER(0));
	for (int i = 0; i < WAITERS; i++)
		ASSERT_OK(stage_prep_put(WAITER(i), map, 7, &NUMBER(i / 2), 1, FIELD(i % 2)));
	ALL_PARKED();
	for (int i = 0; i < WAITERS / 2; i++)
		ASSERT_EQ(i, POP(7));
	expect_all(_metadata, self->waiters, 0);
}

TEST_F(scale, demand_goes_straight_to_its_put)
{
	struct stage_map *map = MAP(.capacity = 1);
	struct stage_tuple *tuple;

	PUT(-1, NUMBER(0));
	for (int key = 0; key < WAITERS; key++)
		ASSERT_OK(stage_prep_put(WAITER(key), map, key, &NUMBER(key), 1, NULL));
	ALL_PARKED();
	for (int key = WAITERS; key < WAITERS + KEYS; key++)
		ASSERT_EQ(-EAGAIN, stage_pop(map, key, NOWAIT, &tuple));
	for (int key = WAITERS; key--;)
		ASSERT_EQ(key, POP(key));
	expect_all(_metadata, self->waiters, 0);
}

TEST_F(scale, each_key_wakes_one_of_many_readers)
{
	struct stage_map *map = MAP();

	for (int i = 0; i < WAITERS; i++)
		ASSERT_OK(i % 2 ? stage_prep_popitem(WAITER(i), map, NULL) :
				  stage_prep_pop(WAITER(i), map, 7, NULL));
	ALL_PARKED();
	for (int i = 0; i < WAITERS; i++) {
		PUT(7, NUMBER(0));
		EXPECT_CQE(self->waiters, i, 0);
	}
}

TEST_F(scale, appends_skip_live_keys_only_once)
{
	struct stage_map *map = MAP(.capacity = KEYS);

	for (int key = 0; key < KEYS; key++)
		PUT(key, NUMBER(0));
	for (int i = 0; i < WAITERS; i++)
		ASSERT_OK(stage_prep_append(WAITER(i), map, &NUMBER(0), 1, NULL));
	ALL_PARKED();
	for (int i = 0; i < WAITERS; i++) {
		POP(i ? KEYS - 2 + i : KEYS - 1);
		ASSERT_EQ(KEYS - 1 + i, ring_reap(_metadata, self->waiters).key);
	}
}

TEST_F(scale, cancels_and_deadlines_find_their_requests)
{
	uint64_t far = stage_deadline(3600 * STAGE_SEC);
	struct stage_map *map = MAP();

	for (int i = 0; i < WAITERS; i++)
		ASSERT_OK(stage_prep_popitem(WAITER(i), map,
					     OPTS(.deadline = far + scattered(i, WAITERS))));
	ALL_PARKED();
	for (int i = WAITERS; i--;) {
		ASSERT_OK(stage_ring_cancel(self->waiters, i, WAITERS));
		EXPECT_CQE(self->waiters, i, -ECANCELED);
		EXPECT_CQE(self->waiters, WAITERS, 1);
	}
}

TEST_HARNESS_MAIN
