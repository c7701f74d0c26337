/* The ring interface: its flow, its bounds, cancels, and joining another event loop. */
#include <poll.h>

#include "support/rig.h"

RIG_FIXTURE(ring);

#define SQE(tag) ring_sqe(_metadata, ring, tag)

/* Any design that blocks a thread on a request, or serves them strictly in order, hangs here. */
TEST_F(ring, parked_requests_hold_up_nothing)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 3);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 10);
	int64_t put_sum = 0, popped_sum = 0;

	ASSERT_OK(stage_prep_pop(SQE(0), map, 9, NULL));
	for (int key = 1; key <= 4; key++)
		ASSERT_OK(stage_prep_put(SQE(0), map, key, &NUMBER(100 * key), 1, NULL));
	for (int key = 1; key <= 4; key++)
		ASSERT_OK(stage_prep_pop(SQE(0), map, key, NULL));
	ASSERT_OK(stage_prep_put(SQE(0), map, 9, &NUMBER(900), 1, NULL));
	ASSERT_EQ(10, stage_ring_submit_and_wait(ring, 10, 0));

	for (const struct stage_cqe *cqe; (cqe = stage_ring_peek_cqe(ring));
	     stage_ring_cqe_seen(ring)) {
		struct stage_tensor tensor;

		ASSERT_EQ(0, cqe->res);
		if (cqe->opcode == STAGE_OP_PUT) {
			put_sum += cqe->key;
			continue;
		}
		ASSERT_EQ(1, stage_cqe_view(ring, cqe, &tensor, 1));
		EXPECT_EQ(100 * cqe->key, *(int64_t *)tensor.data);
		popped_sum += cqe->key;
	}
	EXPECT_EQ(19, put_sum);
	EXPECT_EQ(19, popped_sum);
	EXPECT_EQ(0, stage_ring_in_flight(ring));
	EXPECT_EQ(3, map_stats(_metadata, map).peak_keys);
}

TEST_F(ring, full_ring_still_has_room_to_cancel_each_request)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 3);

	for (int key = 0; key < 3; key++)
		ASSERT_OK(stage_prep_pop(SQE(key), map, key, NULL));
	EXPECT_NULL(stage_ring_get_sqe(ring));
	EXPECT_ERROR(-EBUSY, "full", stage_prep_nop(stage_ring_get_sqe(ring)));
	for (int key = 0; key < 3; key++)
		ASSERT_OK(stage_ring_cancel(ring, key, 10 + key));
	EXPECT_EQ(-EBUSY, stage_ring_cancel(ring, 0, 0));
	for (int key = 0; key < 3; key++) {
		EXPECT_CQE(ring, key, -ECANCELED);
		EXPECT_CQE(ring, 10 + key, 1);
	}
	EXPECT_EQ(0, map_stats(_metadata, map).parked_reads);
}

TEST_F(ring, late_cancel_leaves_the_result)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);

	ASSERT_OK(stage_prep_pop(SQE(1), map, 5, NULL));
	ring_expect_parked(_metadata, ring);
	ASSERT_OK(stage_put(map, 5, &NUMBER(50), 1, NULL));
	ASSERT_OK(stage_ring_cancel(ring, 1, 2));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_CQE(ring, 2, -ENOENT);
}

TEST_F(ring, failed_prep_queues_nothing)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);
	struct stage_sqe *sqe = SQE(7);
	const struct stage_cqe *cqe;

	EXPECT_ERROR(-EINVAL, "no field 1", stage_prep_pop(sqe, map, 1, OPTS(STAGE_FIELDS(1))));
	EXPECT_EQ(0, stage_ring_in_flight(ring));
	ASSERT_OK(stage_prep_nop(sqe));
	EXPECT_ERROR(-EINVAL, "used up", stage_prep_nop(sqe));
	EXPECT_CQE(ring, 7, 0);
	EXPECT_ERROR(-ENOENT, "in flight", stage_ring_wait_cqe(ring, 0, &cqe));
}

TEST_F(ring, wait_has_a_deadline_of_its_own)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);
	uint64_t deadline = stage_deadline(5 * STAGE_MSEC);

	ASSERT_OK(stage_prep_pop(SQE(1), map, 5, NULL));
	EXPECT_EQ(-ETIMEDOUT, stage_ring_submit_and_wait(ring, 1, deadline));
	EXPECT_LE(deadline, stage_deadline(0));
	ASSERT_OK(stage_put(map, 5, &NUMBER(50), 1, NULL));
	EXPECT_CQE(ring, 1, 0);
}

enum {
	WIDE_FIELDS = STAGE_MAX_FIELDS,
	WIDE_NUMBERS = STAGE_MAX_INLINE / sizeof(int64_t)
};

static void wide_tuple(struct stage_tensor *tensors, int64_t *numbers)
{
	static const int64_t shape[] = { WIDE_NUMBERS };

	for (int field = 0; field < WIDE_FIELDS; field++)
		tensors[field] = (struct stage_tensor){ numbers, .shape = shape, .ndim = 1,
							.dtype = STAGE_INT64 };
}

TEST_F(ring, prep_reports_a_full_argument_area)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = WIDE_FIELDS);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 64);
	struct stage_tensor tensors[WIDE_FIELDS];
	int queued = 0, ret;

	wide_tuple(tensors, rig_zeros);
	while (!(ret = stage_prep_append(SQE(0), map, tensors, WIDE_FIELDS, NULL)))
		queued++;
	EXPECT_ERROR(-ENOBUFS, "argument area", ret);
	ASSERT_EQ(queued, stage_ring_submit_and_wait(ring, queued, 0));
	EXPECT_EQ(0, stage_prep_append(SQE(0), map, tensors, WIDE_FIELDS, NULL));
}

/* The results are many times the size of the ring's argument area. */
TEST_F(ring, completions_wait_for_room_and_keep_their_order)
{
	enum {
		KEYS = 40
	};
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = WIDE_FIELDS);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, KEYS + 1);
	struct stage_tensor tensors[WIDE_FIELDS];
	int64_t numbers[WIDE_NUMBERS] = { 0 };

	wide_tuple(tensors, numbers);
	for (numbers[0] = 0; numbers[0] < KEYS; numbers[0]++)
		ASSERT_OK(stage_append(map, tensors, WIDE_FIELDS, NULL, NULL));
	ASSERT_OK(stage_finish(map));
	for (int key = 0; key <= KEYS; key++)
		ASSERT_OK(stage_prep_popitem(SQE(key), map, NULL));
	EXPECT_GT(KEYS, stage_ring_submit_and_wait(ring, KEYS, 0));

	for (int key = 0; key < KEYS; key++) {
		const struct stage_cqe *cqe;

		ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
		ASSERT_EQ(WIDE_FIELDS, stage_cqe_view(ring, cqe, tensors, WIDE_FIELDS));
		EXPECT_EQ(key, *(int64_t *)tensors[WIDE_FIELDS - 1].data);
		stage_ring_cqe_seen(ring);
	}
	EXPECT_CQE(ring, KEYS, -EPIPE);
}

static void pop_all_late(TH_CASE, struct rig *rig, int keys)
{
	struct stage_ctx *ctx = rig_connect(_metadata, rig);
	struct stage_map *map = NUMBERS(ctx, "m", .nr_fields = WIDE_FIELDS);
	struct stage_ring *ring = ring_new(_metadata, ctx, keys);

	for (int key = 0; key < keys; key++)
		ASSERT_OK(stage_prep_popitem(SQE(key), map, NULL));
	ASSERT_OK(stage_ring_submit(ring));
	WAIT_UNTIL(map_stats(_metadata, map).state & STAGE_STATE_FINISHED);
	for (int key = 0; key < keys; key++) {
		const struct stage_cqe *cqe;

		ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
		EXPECT_EQ(0, cqe->res);
		stage_ring_cqe_seen(ring);
	}
}

TEST(closing_host_delivers_what_has_been_popped)
{
	enum {
		KEYS = 200
	};
	struct stage_tensor tensors[WIDE_FIELDS];
	struct stage_map *map;
	struct rig rig;
	pid_t reader;

	rig_open(_metadata, &rig, false, NULL);
	reader = child_fork(_metadata);
	if (!reader) {
		pop_all_late(_metadata, &rig, KEYS);
		child_exit();
	}
	map = NUMBERS(rig.ctx, "m", .nr_fields = WIDE_FIELDS);
	wide_tuple(tensors, rig_zeros);
	for (int key = 0; key < KEYS; key++)
		ASSERT_OK(stage_append(map, tensors, WIDE_FIELDS, NULL, NULL));
	WAIT_UNTIL(!stage_size(map));
	ASSERT_OK(stage_finish(map));
	rig_close(_metadata, &rig);
	child_wait(_metadata, reader);
}

TEST_F(ring, result_is_taken_once_and_dropped_if_not)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 3);
	struct stage_tuple *tuple, *again;
	const struct stage_cqe *cqe;

	for (int key = 0; key < 3; key++) {
		ASSERT_OK(stage_put(map, key, &ZEROS(1000), 1, NULL));
		ASSERT_OK(stage_prep_pop(SQE(key), map, key, NULL));
	}
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
	ASSERT_OK(stage_cqe_take(ring, cqe, &tuple));
	EXPECT_ERROR(-EINVAL, "taken", stage_cqe_take(ring, cqe, &again));
	stage_ring_cqe_seen(ring);
	EXPECT_CQE(ring, 1, 0);
	stage_ring_free(ring);

	EXPECT_EQ(1, pool_stats(_metadata, self->rig.ctx).buffers);
	stage_tuple_release(tuple);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(ring, freeing_cancels_requests_and_returns_unseen_leases)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);

	ASSERT_OK(stage_put(map, 1, &NUMBER(10), 1, NULL));
	ASSERT_OK(stage_prep_lease(SQE(0), map, 1, NULL));
	ASSERT_OK(stage_prep_pop(SQE(0), map, 1, NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	stage_ring_free(ring);
	EXPECT_EQ(10, number_pop(_metadata, map, 1, NOWAIT));
}

TEST_F(ring, freeing_runs_nothing_that_was_not_submitted)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 3);

	ASSERT_OK(stage_put(map, 1, &NUMBER(10), 1, NULL));
	ASSERT_OK(stage_prep_popitem(SQE(0), map, NULL));
	ASSERT_OK(stage_prep_put(SQE(0), map, 2, &ZEROS(1000), 1, NULL));
	ASSERT_OK(stage_prep_clear(SQE(0), map));
	stage_ring_free(ring);
	EXPECT_EQ(10, number_pop(_metadata, map, 1, NOWAIT));
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(ring, unseen_lease_returns_after_its_handle_has_closed)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 1);
	const struct stage_cqe *cqe;
	struct stage_tensor tensor;

	ASSERT_OK(stage_put(map, 1, &NUMBER(10), 1, NULL));
	ASSERT_OK(stage_prep_leaseitem(SQE(0), map, NULL));
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
	EXPECT_ERROR(-EINVAL, "token", stage_cqe_view(ring, cqe, &tensor, 1));
	stage_map_close(map);
	stage_ring_free(ring);
	EXPECT_EQ(10, number_pop(_metadata, NUMBERS(self->rig.ctx, "m"), 1, NOWAIT));
}

TEST_F(ring, closing_does_not_hand_an_unseen_lease_to_its_own_pop)
{
	struct stage_ctx *leaver = rig_connect(_metadata, &self->rig);
	struct stage_map *map = NUMBERS(leaver, "m");
	struct stage_ring *ring = ring_new(_metadata, leaver, 1);

	ASSERT_OK(stage_put(map, 1, &NUMBER(10), 1, NULL));
	ASSERT_OK(stage_prep_leaseitem(SQE(0), map, NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	ring = ring_new(_metadata, leaver, 2);
	ASSERT_OK(stage_prep_popitem(SQE(1), map, NULL));
	ring_expect_parked(_metadata, ring);
	stage_close(leaver);
	EXPECT_EQ(10, number_pop(_metadata, NUMBERS(self->rig.ctx, "m"), 1,
				 OPTS(.deadline = stage_deadline(10 * STAGE_SEC))));
}

TEST_F(ring, descriptor_is_readable_only_after_a_completion)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);
	struct pollfd pollfd = { stage_ring_fd(ring), POLLIN };

	ASSERT_OK(pollfd.fd);
	for (int key = 0; key < 3; key++) {
		ASSERT_OK(stage_prep_pop(SQE(key), map, key, NULL));
		ASSERT_EQ(0, stage_ring_arm(ring));
		EXPECT_EQ(0, poll(&pollfd, 1, 0));
		ASSERT_OK(stage_put(map, key, &NUMBER(key), 1, NULL));
		EXPECT_EQ(1, poll(&pollfd, 1, -1));
		EXPECT_EQ(1, stage_ring_arm(ring));
		EXPECT_CQE(ring, key, 0);
	}
}

TEST_F(ring, counts_its_requests)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 5);
	struct stage_ring_stats stats = { sizeof(stats) };

	ASSERT_OK(stage_prep_pop(SQE(0), map, 1, NULL));
	ASSERT_OK(stage_prep_pop(SQE(1), map, 2, NOWAIT));
	ASSERT_OK(stage_prep_nop(SQE(2)));
	ASSERT_EQ(2, stage_ring_submit_and_wait(ring, 2, 0));
	stage_ring_cqe_seen(ring);
	ASSERT_OK(stage_ring_stat(ring, &stats));
	EXPECT_EQ(5, stats.entries);
	EXPECT_EQ(3, stats.submitted);
	EXPECT_EQ(2, stats.completed);
	EXPECT_EQ(1, stats.parked);
	EXPECT_EQ(1, stats.errors);
	EXPECT_EQ(1, stats.cq_depth);
	EXPECT_EQ(0, stats.sq_depth);
}

TEST_HARNESS_MAIN
