/* Contexts that reconnect, on this host and from another, while one server follows another. */
#include "net/remote/restart.h"

#define SOON OPTS(.deadline = stage_deadline(20 * STAGE_MSEC))

TEST_F(restart, waits_and_handles_outlast_a_crash)
{
	struct stage_map *closed = BYTES(CTX, "closed"), *found;
	struct stage_ring_stats stats = { sizeof(stats) };
	struct stage_tuple *in_hand;

	ASSERT_OK(stage_map_open(CTX, "m", NULL, NULL, &found));
	stage_map_close(closed);
	ASSERT_OK(bytes_put(self->map, 1, MIB, NULL));
	ASSERT_OK(stage_pop(found, 1, NULL, &in_hand));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, self->ring, 2), found, 2, NULL));
	ring_expect_parked(_metadata, self->ring);
	STOP_FIRST(false);
	START_SECOND();
	ASSERT_OK(stage_put(self->map, 2, in_hand->tensors, 1, NULL));
	EXPECT_CQE(self->ring, 2, 0);
	ASSERT_OK(stage_put(self->map, 1, in_hand->tensors, 1, NULL));
	stage_tuple_release(in_hand);
	bytes_pop(_metadata, found, 1, MIB);
	EXPECT_EQ(2, map_stats(_metadata, found).capacity);
	EXPECT_EQ(1, server_stats(_metadata, CTX).maps);
	ASSERT_OK(stage_ring_stat(self->ring, &stats));
}

TEST_F(restart, only_unanswered_puts_are_repeated_and_in_order)
{
	for (int64_t item = 0; item < 8; item++)
		bytes_queue(_metadata, self->ring, self->map, item, item % 2 ? 8 : 2 * MIB, true,
			    NULL);
	ASSERT_OK(stage_ring_submit(self->ring));
	WAIT_UNTIL(stage_size(self->map) == 2);
	STOP_FIRST(true);
	START_SECOND();
	for (int64_t item = 2; item < 8; item++) {
		struct stage_tuple *tuple;

		ASSERT_OK(stage_popitem(self->map, NULL, &tuple));
		bytes_expect(_metadata, &tuple->tensors[0], item % 2 ? 8 : 2 * MIB, item);
		stage_tuple_release(tuple);
	}
	for (int64_t item = 0; item < 8; item++)
		EXPECT_CQE(self->ring, item, 0);
	EXPECT_EQ(0, stage_size(self->map));
}

TEST_F(restart, deadlines_hold_while_no_server_is_there)
{
	struct stage_tuple *tuple;
	struct stage_ring *ring;

	STOP_FIRST(true);
	EXPECT_EQ(-ETIMEDOUT, stage_popitem(self->map, SOON, &tuple));
	EXPECT_ERROR(-ETIMEDOUT, "has not come back", bytes_put(self->map, 1, MIB, SOON));
	ring = ring_new(_metadata, CTX, 2);
	bytes_queue(_metadata, ring, self->map, 2, 8, false, NULL);
	ASSERT_OK(stage_ring_cancel(ring, 2, 100));
	EXPECT_CQE(ring, 2, -ECANCELED);
	EXPECT_CQE(ring, 100, 1);
	bytes_queue(_metadata, ring, self->map, 3, 8, false, NULL);
	ASSERT_OK(stage_ring_submit(ring));
	START_SECOND();
	EXPECT_CQE(ring, 3, 0);
	EXPECT_EQ(1, stage_size(self->map));
}

TEST_F(restart, call_that_does_not_wait_says_that_the_server_may_be_gone)
{
	struct stage_ctx *ctx = pair_connect(
		_metadata, &self->pair,
		OPEN(.flags = STAGE_OPEN_RECONNECT, .peer_timeout = scaled(500 * STAGE_MSEC)));
	struct stage_map *map = BYTES(ctx, "m", .capacity = 2);

	STOP_FIRST(false);
	EXPECT_ERROR(-ETIMEDOUT, "gone", stage_size(map));
	stage_close(ctx);
}

TEST_F(restart, close_needs_no_server)
{
	bytes_queue(_metadata, self->ring, self->map, 1, MIB, false, NULL);
	STOP_FIRST(false);
	ASSERT_OK(stage_ring_submit(self->ring));
}

TEST_F(restart, old_lease_does_not_end_a_new_one)
{
	struct stage_tuple *old, *new;

	ASSERT_OK(bytes_put(self->map, 1, 8, NULL));
	ASSERT_OK(stage_leaseitem(self->map, NULL, &old));
	STOP_FIRST(false);
	START_SECOND();
	ASSERT_OK(bytes_put(self->map, 2, 8, NULL));
	ASSERT_OK(stage_leaseitem(self->map, NULL, &new));
	EXPECT_EQ(-ESTALE, stage_ack(self->map, old->token));
	EXPECT_EQ(0, stage_ack(self->map, new->token));
	stage_tuple_release(old);
	stage_tuple_release(new);
}

TEST_F(restart, batch_that_a_server_without_state_cuts_short_is_in_doubt)
{
	const struct stage_column column = { { rig_zeros, STAGE_SHAPE(3, 1),
					       .dtype = STAGE_UINT8 } };

	ASSERT_OK(stage_prep_put_batch(ring_sqe(_metadata, self->ring, 1), self->map,
				       (int64_t[]){ 1, 2, 3 }, 3, &column, 1, NULL, NULL));
	ASSERT_OK(stage_ring_submit(self->ring));
	WAIT_UNTIL(stage_size(self->map) == 2);
	STOP_FIRST(true);
	EXPECT_CQE(self->ring, 1, -EINPROGRESS);
}

TEST_F(restart, handle_that_knows_of_its_maps_removal_makes_none)
{
	struct stage_map *again;

	ASSERT_OK(stage_map_remove(CTX, "m"));
	EXPECT_EQ(-EIDRM, bytes_put(self->map, 1, 8, NULL));
	STOP_FIRST(true);
	START_SECOND();
	EXPECT_ERROR(-EIDRM, "removed", bytes_put(self->map, 1, 8, NULL));
	EXPECT_EQ(-ENOENT, stage_map_open(CTX, "m", NULL, NULL, &again));
}

static bool is_stopped(pid_t pid)
{
	char path[32], state = 0;
	FILE *file;

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	file = fopen(path, "re");
	if (!file)
		return false;
	if (fscanf(file, "%*s %*s %c", &state) != 1)
		state = 0;
	fclose(file);
	return state == 'T';
}

TEST_F(restart, handle_fails_if_its_map_has_changed)
{
	struct stage_map *other = BYTES(CTX, "other");
	struct stage_ctx *early;
	pid_t pid;

	/* This process is stopped, so that another describes the map first. */
	STOP_FIRST(true);
	pid = child_fork(_metadata);
	if (!pid) {
		kill(getppid(), SIGSTOP);
		WAIT_UNTIL(is_stopped(getppid()));
		START_SECOND();
		ASSERT_OK(stage_open(self->name, NULL, &early));
		BYTES(early, "m", .capacity = 3);
		stage_close(early);
		kill(getppid(), SIGCONT);
		child_exit();
	}
	child_wait(_metadata, pid);
	EXPECT_ERROR(-EINVAL, "could not be opened on the new server",
		     bytes_put(self->map, 1, 8, NULL));
	EXPECT_EQ(0, bytes_put(other, 1, 8, NULL));
}

TEST_HARNESS_MAIN
