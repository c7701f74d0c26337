/* Groups, expiry, the latest key, lease terms and listings, from the C calls to the engine. */
#include <unistd.h>

#include "pipelines/anywhere.h"

#define BRIEF (5 * STAGE_MSEC)
#define AGES  (1000 * STAGE_SEC)

FIXTURE_ANYWHERE(keys);

static void put_range(TH_CASE, struct stage_map *map, int64_t first, int64_t end)
{
	for (int64_t key = first; key < end; key++)
		ASSERT_OK(stage_put(map, key, &NUMBER(key), 1, NULL));
}

static struct stage_tuple lease_next(TH_CASE, struct stage_map *map)
{
	struct stage_tuple *tuple = NULL, copy;

	ASSERT_OK(stage_leaseitem(map, NULL, &tuple));
	copy = *tuple;
	stage_tuple_release(tuple);
	return copy;
}

TEST_F(keys, an_ack_adds_the_field_that_the_next_group_waits_for)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 2,
					GROUPS({ "score", BIT(0) }, { "train" }));
	struct stage_map *score = GROUP(map, "score"), *train = GROUP(map, "train");
	struct stage_tuple *tuple, lease;

	ASSERT_OK(stage_put(map, 7, &NUMBER(70), 1, OPTS(STAGE_FIELDS(0))));
	EXPECT_EQ(1, stage_size(score));
	EXPECT_EQ(0, stage_size(train));
	EXPECT_EQ(1, stage_contains(score, 7));
	EXPECT_EQ(0, stage_contains(map, 7));
	EXPECT_ERROR(-ETIMEDOUT, "field 1", stage_pop(train, 7, WITHIN(STAGE_MSEC), &tuple));
	lease = lease_next(_metadata, score);
	EXPECT_EQ(1, lease.nr_tensors);
	EXPECT_ERROR(-EEXIST, "ack of key 7",
		     stage_ack_with(score, lease.token, &NUMBER(0), 1, OPTS(STAGE_FIELDS(0))));
	ASSERT_OK(stage_ack_with(score, lease.token, &ZEROS(4096), 1, OPTS(STAGE_FIELDS(1))));
	EXPECT_EQ(-ESTALE, stage_ack(score, lease.token));
	EXPECT_ERROR(-ENODATA, "already taken", stage_pop(score, 7, NOWAIT, &tuple));
	ASSERT_OK(stage_popitem(train, NOWAIT, &tuple));
	EXPECT_EQ(70, number_at(tuple, 0));
	EXPECT_EQ(4096 * 8, tuple->tensors[1].nbytes);
	EXPECT_TRUE(tuple->tensors[1].flags & STAGE_TENSOR_SHARED || !SHARES_MEMORY);
	stage_tuple_release(tuple);
	EXPECT_EQ(0, map_stats(_metadata, map).bytes);
}

TEST_F(keys, what_a_handle_cannot_do_is_refused_with_the_reason)
{
	struct stage_map *map =
		NUMBERS(self->rig.ctx, "m", .nr_fields = 2, GROUPS({ "a", BIT(0) }, { "b" }));
	struct stage_map *plain = NUMBERS(self->rig.ctx, "plain", .nr_fields = 2);
	struct stage_tuple *tuple;

	EXPECT_ERROR(-EINVAL, "\"a\", \"b\"", stage_popitem(map, NOWAIT, &tuple));
	EXPECT_ERROR(-EINVAL, "\"a\", \"b\"", stage_lease(map, 1, NOWAIT, &tuple));
	EXPECT_EQ(-EAGAIN, stage_get(map, 1, NOWAIT, &tuple));
	EXPECT_ERROR(-EINVAL, "plain handle", stage_clear(GROUP(map, "a")));
	EXPECT_ERROR(-EINVAL, "plain handle",
		     stage_prep_reset(stage_ring_get_sqe(ring_new(_metadata, self->rig.ctx, 1)),
				      GROUP(map, "a")));
	EXPECT_ERROR(-EINVAL, "only its own",
		     stage_get(GROUP(map, "a"), 1, OPTS(STAGE_FIELDS(1)), &tuple));
	EXPECT_ERROR(-EINVAL, "all its fields",
		     stage_pop(GROUP(map, "b"), 1, OPTS(STAGE_FIELDS(1)), &tuple));
	ASSERT_OK(stage_put(plain, 1, (struct stage_tensor[]){ NUMBER(1), NUMBER(2) }, 2, NULL));
	EXPECT_ERROR(-EINVAL, "lease of a group",
		     stage_ack_with(plain, lease_next(_metadata, plain).token, &NUMBER(0), 1,
				    OPTS(STAGE_FIELDS(1))));
}

TEST_F(keys, a_pop_that_is_given_up_goes_back_for_its_own_group)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", GROUPS({ "a" }, { "b" }));
	struct stage_map *a = GROUP(map, "a"), *b = GROUP(map, "b");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);
	struct stage_tuple *tuple;

	put_range(_metadata, map, 1, 4);
	EXPECT_EQ(1, NEXT_KEY(b));
	/* The first is the key's last pop, and the second leaves it in the map. */
	for (int64_t key = 1; key <= 2; key++) {
		ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 1), a, NULL));
		give_up_completed(_metadata, ring);
		EXPECT_EQ(2, stage_size(b));
		EXPECT_EQ(key, NEXT_KEY(a));
	}
	ASSERT_OK(stage_popitem(b, NULL, &tuple));
	ASSERT_OK(stage_return(b, tuple));
	stage_tuple_release(tuple);
	EXPECT_EQ(2, NEXT_KEY(b));
	EXPECT_EQ(1, stage_size(a));
}

TEST_F(keys, a_floor_ends_the_requests_below_it)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);

	put_range(_metadata, map, 1, 6);
	EXPECT_EQ(1, stage_drop(map, 2));
	EXPECT_EQ(0, stage_drop(map, 2));
	ASSERT_OK(stage_prep_get(ring_sqe(_metadata, ring, 1), map, -5, NULL));
	ring_expect_parked(_metadata, ring);
	EXPECT_EQ(2, stage_drop_below(map, 4));
	EXPECT_CQE(ring, 1, -ERANGE);
	EXPECT_ERROR(-ERANGE, "below 4", stage_put(map, 3, &NUMBER(3), 1, NULL));
	EXPECT_EQ(4, NEXT_KEY(map));
}

TEST_F(keys, the_latest_waits_for_a_newer_key_and_takes_nothing)
{
	struct stage_map *map =
		NUMBERS(self->rig.ctx, "m", .capacity = 2, .overflow = STAGE_OVERFLOW_DROP_OLDEST);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);
	struct stage_tuple *tuple;

	put_range(_metadata, map, 1, 6);
	ASSERT_OK(stage_latest(map, INT64_MIN, NULL, &tuple));
	EXPECT_EQ(5, tuple->key);
	EXPECT_EQ(5, number_at(tuple, 0));
	EXPECT_EQ(-EINVAL, stage_return(map, tuple));
	stage_tuple_release(tuple);
	EXPECT_ERROR(-ETIMEDOUT, "latest key", stage_latest(map, 6, WITHIN(STAGE_MSEC), &tuple));
	ASSERT_OK(stage_prep_latest(ring_sqe(_metadata, ring, 1), map, 6, NULL));
	ring_expect_parked(_metadata, ring);
	put_range(_metadata, map, 9, 10);
	EXPECT_EQ(9, ring_reap(_metadata, ring).key);
	EXPECT_EQ(2, stage_size(map));
}

/* No request comes meanwhile, so only the server's timer can make the room. */
TEST_F(keys, an_expiry_admits_a_parked_put)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 1, .ttl = BRIEF);
	uint64_t earliest = stage_deadline(BRIEF);

	put_range(_metadata, map, 1, 3);
	EXPECT_GE(stage_deadline(0), earliest);
	EXPECT_EQ(0, stage_contains(map, 1));
}

TEST_F(keys, a_map_is_removed_with_its_timer_set)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .ttl = BRIEF);
	struct stage_map *clock = NUMBERS(self->rig.ctx, "clock", .capacity = 1, .ttl = 2 * BRIEF);

	put_range(_metadata, map, 1, 2);
	ASSERT_OK(stage_map_remove(self->rig.ctx, "m"));
	EXPECT_EQ(-EIDRM, stage_drop(map, 1));
	stage_map_close(map);
	put_range(_metadata, clock, 1, 3);
}

TEST_F(keys, a_field_that_never_came_is_missing_also_after_a_return)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 3, .join_timeout = BRIEF);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);
	struct stage_tuple *tuple;

	ASSERT_OK(stage_put(map, 1, &NUMBER(11), 1, OPTS(STAGE_FIELDS(1))));
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 1), map, NULL));
	give_up_completed(_metadata, ring);
	for (int round = 0; round < 2; round++) {
		ASSERT_OK(stage_popitem(map, NOWAIT, &tuple));
		ASSERT_EQ(3, tuple->nr_tensors);
		for (int field = 0; field < 3; field++)
			EXPECT_EQ(field != 1,
				  !!(tuple->tensors[field].flags & STAGE_TENSOR_MISSING));
		EXPECT_EQ(11, number_at(tuple, 1));
		ASSERT_OK(stage_return(map, tuple));
		stage_tuple_release(tuple);
	}
}

TEST_F(keys, a_lease_that_keeps_timing_out_is_set_aside)
{
	struct stage_map *map =
		NUMBERS(self->rig.ctx, "m", .lease_timeout = BRIEF, .max_deliveries = 2);
	struct stage_tuple first, *tuple;

	put_range(_metadata, map, 1, 2);
	first = lease_next(_metadata, map);
	EXPECT_EQ(2, lease_next(_metadata, map).deliveries);
	EXPECT_EQ(-ESTALE, stage_renew(map, first.token));
	ASSERT_OK(stage_popitem(DEAD(map), NULL, &tuple));
	EXPECT_EQ(1, number_at(tuple, 0));
	ASSERT_OK(stage_return(DEAD(map), tuple));
	stage_tuple_release(tuple);
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(1, stage_size(DEAD(map)));
	EXPECT_EQ(0, stage_drop(map, 1));
	EXPECT_EQ(1, stage_drop(DEAD(map), 1));
}

TEST_F(keys, a_delayed_nack_lets_others_go_first)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .lease_timeout = AGES);
	struct stage_tuple lease;
	uint64_t earliest;

	put_range(_metadata, map, 1, 3);
	ASSERT_OK(stage_nack_delayed(map, lease_next(_metadata, map).token, UINT64_MAX));
	lease = lease_next(_metadata, map);
	EXPECT_EQ(2, lease.key);
	ASSERT_OK(stage_renew(map, lease.token));
	earliest = stage_deadline(BRIEF);
	ASSERT_OK(stage_nack_delayed(map, lease.token, BRIEF));
	EXPECT_EQ(2, NEXT_KEY(map));
	EXPECT_GE(stage_deadline(0), earliest);
}

TEST_F(keys, a_listing_rises_across_pages_to_the_last_key_there_is)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_key_info page[STAGE_KEYS_PER_PAGE];
	uint64_t cursor = 0;
	int64_t next = -300;

	put_range(_metadata, map, 0, 211);
	put_range(_metadata, map, -300, 0);
	ASSERT_OK(stage_put(map, INT64_MAX, &NUMBER(0), 1, NULL));
	for (int nr = 0; nr < 2; nr++) {
		ASSERT_EQ(STAGE_KEYS_PER_PAGE, stage_list_keys(map, &cursor, page));
		for (int i = 0; i < STAGE_KEYS_PER_PAGE; i++, next++)
			ASSERT_EQ(next == 211 ? INT64_MAX : next, page[i].key);
		EXPECT_EQ(!nr, !!cursor);
	}
}

TEST_F(keys, a_listing_names_each_state_and_the_holder)
{
	static const uint32_t states[] = { STAGE_KEY_LEASED, STAGE_KEY_DELAYED, STAGE_KEY_TAKEN,
					   STAGE_KEY_READY, STAGE_KEY_INCOMPLETE };
	struct stage_map *map =
		NUMBERS(self->rig.ctx, "m", .nr_fields = 2, GROUPS({ "a", BIT(0) }, { "b" }));
	struct stage_key_info page[STAGE_KEYS_PER_PAGE];
	struct stage_map *a = GROUP(map, "a");
	uint64_t cursor = 0;

	for (int key = 0; key < 5; key++)
		ASSERT_OK(stage_put(map, key, &NUMBER(key), 1, OPTS(STAGE_FIELDS(key == 4))));
	lease_next(_metadata, a);
	ASSERT_OK(stage_nack_delayed(a, lease_next(_metadata, a).token, AGES));
	EXPECT_EQ(2, NEXT_KEY(a));
	ASSERT_EQ(5, stage_list_keys(a, &cursor, page));
	for (int key = 0; key < 5; key++) {
		EXPECT_EQ(states[key], page[key].state);
		EXPECT_EQ(8, page[key].bytes);
		EXPECT_EQ(key ? 0 : getpid(), page[key].pid);
		EXPECT_EQ(key == 2 ? BIT(1) : BIT(0) | BIT(1), page[key].groups);
	}
	EXPECT_EQ(SHARES_MEMORY, !page[0].host[0]);
}

TEST_F(keys, a_second_return_and_one_after_a_clear_do_nothing)
{
	struct stage_map *maps[] = { NUMBERS(self->rig.ctx, "plain"),
				     NUMBERS(self->rig.ctx, "ordered", .flags = STAGE_MAP_ORDERED),
				     NUMBERS(self->rig.ctx, "timed", .ttl = AGES) };
	struct stage_tuple *tuple;

	for (int round = 0; round < 9; round++) {
		struct stage_map *map = maps[round % 3];

		put_range(_metadata, map, 1, 2);
		ASSERT_OK(stage_popitem(map, NULL, &tuple));
		ASSERT_OK(stage_return(map, tuple));
		EXPECT_EQ(1, NEXT_KEY(map));
		ASSERT_OK(stage_return(map, tuple));
		stage_tuple_release(tuple);
		EXPECT_EQ(0, stage_size(map));

		put_range(_metadata, map, 2, 3);
		ASSERT_OK(stage_popitem(map, NULL, &tuple));
		ASSERT_OK(stage_clear(map));
		put_range(_metadata, map, 10, 30);
		for (int key = 10; key < 30; key++)
			EXPECT_EQ(key, NEXT_KEY(map));
		ASSERT_OK(stage_return(map, tuple));
		stage_tuple_release(tuple);
		EXPECT_EQ(0, stage_size(map));
	}
}

/* The same key has been popped again since, and stood elsewhere. */
TEST_F(keys, a_return_goes_where_its_own_pop_stood)
{
	struct stage_map *maps[] = { NUMBERS(self->rig.ctx, "plain"),
				     NUMBERS(self->rig.ctx, "timed", .ttl = AGES) };
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 1);

	for (int i = 0; i < 2; i++) {
		const struct stage_cqe *cqe;
		struct stage_tuple *tuple;

		put_range(_metadata, maps[i], 1, 4);
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), maps[i], 2, NULL));
		ASSERT_OK(stage_ring_submit(ring));
		ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
		ASSERT_OK(stage_cqe_take(ring, cqe, &tuple));
		stage_ring_cqe_seen(ring);
		put_range(_metadata, maps[i], 2, 3);
		EXPECT_EQ(2, number_pop(_metadata, maps[i], 2, NULL));
		ASSERT_OK(stage_return(maps[i], tuple));
		stage_tuple_release(tuple);
		for (int key = 1; key < 4; key++)
			EXPECT_EQ(key, NEXT_KEY(maps[i]));
	}
}

TEST_HARNESS_MAIN
