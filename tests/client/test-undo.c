/* A read that is undone takes nothing: its tuple goes back to its old position. */
#include "client/give-up.h"

RIG_FIXTURE(undo);

/* Gives up the only request, which has completed and is tagged 1. */
static void give_up_completed(TH_CASE, struct stage_ring *ring)
{
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	ASSERT_EQ(0, stage_ring_give_up(ring, 1, 2));
	EXPECT_CQE(ring, 1, -ECANCELED);
	EXPECT_CQE(ring, 2, -ENOENT);
}

TEST_F(undo, a_pop_goes_back_to_its_old_position_in_a_full_and_finished_map)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 3);
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 1);

	PUT_KEYS(map, 7, 3, 5);
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 3, NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	PUT_KEYS(map, 1);
	ASSERT_OK(stage_finish(map));
	give_up_completed(_metadata, ring);
	EXPECT_EQ(0, map_stats(_metadata, map).pops);
	EXPECT_KEYS(map, 7, 3, 5, 1);
}

TEST_F(undo, a_pop_that_was_handed_its_put_comes_before_later_keys)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 2);

	PUT_KEYS(map, 9);
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 4, NULL));
	ring_expect_parked(_metadata, ring);
	PUT_KEYS(map, 4, 2);
	give_up_completed(_metadata, ring);
	EXPECT_KEYS(map, 9, 4, 2);
}

TEST_F(undo, some_fields_join_the_others_again)
{
	const struct stage_tensor tensors[] = { NUMBER(1), ZEROS(4096) };
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 2);
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 1);
	struct stage_tuple *tuple;

	ASSERT_OK(stage_put(map, 1, tensors, 2, NULL));
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 1), map, OPTS(STAGE_FIELDS(1))));
	give_up_completed(_metadata, ring);
	ASSERT_OK(stage_popitem(map, NOWAIT, &tuple));
	EXPECT_EQ(sizeof(int64_t[4096]), tuple->tensors[1].nbytes);
	stage_tuple_release(tuple);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(undo, a_key_that_was_put_anew_keeps_both_tuples)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 1);

	PUT_KEYS(map, 1);
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 1, NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	ASSERT_OK(stage_put(map, 1, &NUMBER(100), 1, NULL));
	give_up_completed(_metadata, ring);
	EXPECT_EQ(100, number_pop(_metadata, map, 1, NOWAIT));
	EXPECT_EQ(1, number_pop(_metadata, map, 1, NOWAIT));
}

TEST_F(undo, a_key_that_can_never_be_completed_makes_way)
{
	const struct stage_tensor tensors[] = { NUMBER(1), NUMBER(2) };
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 2);
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 1);

	ASSERT_OK(stage_put(map, 1, tensors, 2, NULL));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 1, NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	ASSERT_OK(stage_put(map, 1, &NUMBER(100), 1, OPTS(STAGE_FIELDS(0))));
	give_up_completed(_metadata, ring);
	EXPECT_EQ(1, stage_incomplete_size(map));
	ASSERT_OK(stage_finish(map));
	EXPECT_KEYS(map, 1);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(undo, some_fields_do_not_join_a_key_that_was_put_anew)
{
	const struct stage_tensor old[] = { NUMBER(10), NUMBER(11) };
	const struct stage_tensor new[] = { NUMBER(20), NUMBER(21) };
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 2);
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 1);
	struct stage_tuple *tuple;

	ASSERT_OK(stage_put(map, 1, old, 2, NULL));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 1, OPTS(STAGE_FIELDS(0))));
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	EXPECT_EQ(11, number_pop(_metadata, map, 1, OPTS(STAGE_FIELDS(1))));
	ASSERT_OK(stage_put(map, 1, new, 2, NULL));
	EXPECT_EQ(20, number_pop(_metadata, map, 1, OPTS(STAGE_FIELDS(0))));
	give_up_completed(_metadata, ring);
	EXPECT_EQ(-EAGAIN, stage_popitem(map, NOWAIT, &tuple));
	EXPECT_EQ(21, number_pop(_metadata, map, 1, OPTS(STAGE_FIELDS(1))));
	EXPECT_EQ(10, number_pop(_metadata, map, 1, OPTS(STAGE_FIELDS(0))));
}

TEST_F(undo, the_result_of_a_get_cannot_be_returned)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_tuple *tuple;

	PUT_KEYS(map, 1);
	ASSERT_OK(stage_get(map, 1, NULL, &tuple));
	EXPECT_EQ(-EINVAL, stage_return(map, tuple));
	stage_tuple_release(tuple);
	EXPECT_KEYS(map, 1);
	EXPECT_EQ(-EAGAIN, stage_popitem(map, NOWAIT, &tuple));
}

TEST_F(undo, a_clear_drops_only_the_tuples_that_were_waiting_for_their_keys)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 1);

	for (int64_t epoch = 0; epoch < 2; epoch++) {
		ASSERT_OK(stage_clear(map));
		ASSERT_OK(stage_put(map, 1, &NUMBER(epoch), 1, NULL));
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 1, NULL));
		ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
		ASSERT_OK(stage_put(map, 1, &NUMBER(100), 1, NULL));
		give_up_completed(_metadata, ring);
	}
	ASSERT_OK(stage_finish(map));
	EXPECT_EQ(100, number_pop(_metadata, map, 1, NOWAIT));
	EXPECT_KEYS(map, 1);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(undo, nothing_comes_back_after_a_clear)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 1);

	ASSERT_OK(stage_put(map, 1, &ZEROS(4096), 1, NULL));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 1, NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	ASSERT_OK(stage_clear(map));
	give_up_completed(_metadata, ring);
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(undo, a_lease_a_get_an_open_and_an_allocation_leave_no_trace)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 1);
	struct stage_tuple *tuple;

	ASSERT_OK(stage_put(map, 1, &ZEROS(4096), 1, NULL));
	ASSERT_OK(stage_prep_leaseitem(ring_sqe(_metadata, ring, 1), map, NULL));
	give_up_completed(_metadata, ring);
	ASSERT_OK(stage_prep_get(ring_sqe(_metadata, ring, 1), map, 1, NULL));
	give_up_completed(_metadata, ring);
	ASSERT_OK(stage_prep_map_open(ring_sqe(_metadata, ring, 1), "m", NULL, NULL));
	give_up_completed(_metadata, ring);
	ASSERT_OK(stage_prep_buf_alloc(ring_sqe(_metadata, ring, 1), 100000));
	give_up_completed(_metadata, ring);

	ASSERT_OK(stage_lease(map, 1, NOWAIT, &tuple));
	EXPECT_EQ(1, tuple->deliveries);
	ASSERT_OK(stage_ack(map, tuple->token));
	stage_tuple_release(tuple);
	EXPECT_EQ(1, map_stats(_metadata, map).handles);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(undo, a_result_that_was_looked_at_is_never_undone)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 2);
	const struct stage_cqe *cqe;
	struct stage_tensor tensor;

	PUT_KEYS(map, 1, 2, 3);
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 1), map, NULL));
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 2), map, NULL));
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
	ASSERT_EQ(1, stage_cqe_view(ring, cqe, &tensor, 1));
	stage_ring_free(ring);
	EXPECT_KEYS(map, 2, 3);
}

TEST_F(undo, freeing_a_ring_puts_back_results_that_found_no_room_in_it)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 64);
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 8);
	const int64_t widest_inline = STAGE_MAX_INLINE / sizeof(int64_t);
	struct stage_tensor tensors[64];
	struct stage_tuple *tuple;

	for (int i = 0; i < 64; i++)
		tensors[i] = (struct stage_tensor){
			.data = rig_zeros, .shape = &widest_inline, .ndim = 1, .dtype = STAGE_INT64
		};
	for (int64_t key = 8; key; key--) {
		ASSERT_OK(stage_put(map, key, tensors, 64, NULL));
		ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, key), map, NULL));
	}
	ASSERT_GT(8, stage_ring_submit_and_wait(ring, 8, 0));
	stage_ring_free(ring);
	for (int64_t key = 8; key; key--) {
		ASSERT_OK(stage_popitem(map, NOWAIT, &tuple));
		EXPECT_EQ(key, tuple->key);
		stage_tuple_release(tuple);
	}
}

TEST_F(undo, tuples_in_hand_are_returned_in_any_order)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 2);
	struct stage_tuple *tuples[3];
	const struct stage_cqe *cqe;

	PUT_KEYS(map, 5, 4, 3, 2, 1);
	for (int i = 0; i < 2; i++) {
		ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 0), map, NULL));
		ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
		ASSERT_OK(stage_cqe_take(ring, cqe, &tuples[i]));
		stage_ring_cqe_seen(ring);
	}
	ASSERT_OK(stage_pop(map, 2, NULL, &tuples[2]));
	for (int i = 0; i < 3; i++) {
		ASSERT_OK(stage_return(map, tuples[i]));
		stage_tuple_release(tuples[i]);
	}
	for (int i = 0; i < 2; i++) {
		ASSERT_OK(stage_leaseitem(map, NULL, &tuples[0]));
		EXPECT_EQ(1, tuples[0]->deliveries);
		ASSERT_OK(stage_return(map, tuples[0]));
		stage_tuple_release(tuples[0]);
	}
	EXPECT_KEYS(map, 5, 4, 3, 2, 1);
}

/*
 * A stopped process stands for one that is still freeing its memory: it lives, and reads nothing.
 */
TEST_F(undo, a_waiter_that_is_killed_takes_nothing)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_tuple *tuple;

	for (int leases = 0; leases < 2; leases++) {
		pid_t pid = child_fork(_metadata);

		if (!pid) {
			map = NUMBERS(rig_connect(_metadata, &self->rig), "m");
			(leases ? stage_leaseitem : stage_popitem)(map, NULL, &tuple);
			child_linger(NULL);
		}
		WAIT_UNTIL(map_stats(_metadata, map).parked_reads);
		child_stop(_metadata, pid);
		PUT_KEYS(map, 2, 1);
		child_kill(_metadata, pid);
		ASSERT_OK(stage_lease(map, 2, NULL, &tuple));
		EXPECT_EQ(1, tuple->deliveries);
		ASSERT_OK(stage_nack(map, tuple->token));
		stage_tuple_release(tuple);
		EXPECT_KEYS(map, 2, 1);
	}
}

TEST_HARNESS_MAIN
