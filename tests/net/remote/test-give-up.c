/* Giving up across a link. A stopped server is as silent as a cut link, and can come back. */
#include "../../../tools/bench/hosts-pair.h"
#include "net/pair.h"
#include "support/process.h"

#define SOON OPTS(.deadline = stage_deadline(STAGE_MSEC))

FIXTURE(link)
{
	struct pair pair;
	struct stage_ctx *hasty;
	struct stage_map *map, *watched;
};

ON_EACH_CARRIER(link);

FIXTURE_SETUP(link)
{
	const struct stage_open_opts *opts =
		OPEN(.peer_timeout = 600 * STAGE_SEC, .grace = 30 * STAGE_MSEC);

	pair_begin(_metadata, &self->pair, variant->scheme);
	pair_host_far(_metadata, &self->pair, opts);
	self->pair.ctx = pair_connect(_metadata, &self->pair, NULL);
	self->hasty = pair_connect(_metadata, &self->pair, opts);
	self->watched = BYTES(self->pair.ctx, "m");
	self->map = BYTES(self->hasty, "m");
	for (int64_t key = 3; key; key--)
		ASSERT_OK(bytes_put(self->watched, key, key == 2 ? MIB : 8, NULL));
}

FIXTURE_TEARDOWN(link)
{
	stage_close(self->hasty);
	pair_end(_metadata, &self->pair);
}

static void expect_untouched(TH_CASE, struct stage_map *map)
{
	struct stage_tuple *tuple;

	for (int64_t key = 3; key; key--) {
		ASSERT_OK(stage_leaseitem(map, NULL, &tuple));
		EXPECT_EQ(key, tuple->key);
		EXPECT_EQ(1, tuple->deliveries);
		bytes_expect(_metadata, &tuple->tensors[0], key == 2 ? MIB : 8, key);
		stage_tuple_release(tuple);
	}
}

TEST_F(link, late_answers_go_back_with_no_further_call)
{
	struct stage_ring *ring = ring_new(_metadata, self->hasty, 2);
	struct stage_ring *marker = ring_new(_metadata, self->hasty, 1);
	struct stage_map_stats stats;
	struct stage_tuple *tuple;

	EXPECT_LT(30 * STAGE_MSEC, stage_grace(self->hasty));
	child_stop(_metadata, self->pair.server);
	EXPECT_ERROR(-ETIMEDOUT, "does not answer", stage_pop(self->map, 2, SOON, &tuple));
	ASSERT_OK(stage_prep_lease(ring_sqe(_metadata, ring, 1), self->map, 1, NULL));
	ASSERT_OK(stage_ring_submit(ring));
	EXPECT_EQ(0, stage_ring_give_up(ring, 1, 2));
	/* This shows when the server has run the two reads. */
	ASSERT_OK(stage_prep_finish(ring_sqe(_metadata, marker, 3), self->map));
	ASSERT_OK(stage_ring_submit(marker));
	kill(self->pair.server, SIGCONT);
	WAIT_UNTIL((stats = map_stats(_metadata, self->watched)).state && stats.keys == 3 &&
		   !stats.leased_keys);
	expect_untouched(_metadata, self->watched);
}

TEST_F(link, results_that_have_arrived_go_back_from_among_others)
{
	struct stage_ring *ring = ring_new(_metadata, self->hasty, 3);
	struct stage_tuple *tuple;

	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), self->map, 2, NULL));
	ASSERT_OK(stage_prep_nop(ring_sqe(_metadata, ring, 2)));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 3), self->map, 1, NULL));
	ASSERT_EQ(3, stage_ring_submit_and_wait(ring, 3, 0));
	EXPECT_EQ(0, stage_ring_give_up(ring, 1, 4));
	EXPECT_CQE(ring, 2, 0);
	ASSERT_OK(stage_cqe_take(ring, stage_ring_peek_cqe(ring), &tuple));
	stage_ring_cqe_seen(ring);
	for (int i = 0; i < 2; i++) {
		struct stage_cqe cqe = ring_reap(_metadata, ring);

		EXPECT_EQ(cqe.user_data == 1 ? -ECANCELED : -ENOENT, cqe.res);
	}
	ASSERT_OK(stage_return(self->map, tuple));
	stage_tuple_release(tuple);
	WAIT_UNTIL(stage_size(self->watched) == 3);
	expect_untouched(_metadata, self->watched);
}

/* Returns once the server has run again, and has let the context go. */
static void close_while_stopped(TH_CASE, FIXTURE_DATA(link) *self, uint32_t clients)
{
	stage_close(self->hasty);
	self->hasty = NULL;
	kill(self->pair.server, SIGCONT);
	WAIT_UNTIL(server_stats(_metadata, self->pair.ctx).clients == clients - 1);
}

TEST_F(link, reads_take_nothing_for_a_context_that_has_closed)
{
	uint32_t clients = server_stats(_metadata, self->pair.ctx).clients;
	struct stage_ring *ring = ring_new(_metadata, self->hasty, 2);
	struct stage_tuple *tuple;

	child_stop(_metadata, self->pair.server);
	EXPECT_EQ(-ETIMEDOUT, stage_pop(self->map, 2, SOON, &tuple));
	ASSERT_OK(stage_prep_lease(ring_sqe(_metadata, ring, 1), self->map, 1, NULL));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 2), self->map, 3, NULL));
	ASSERT_OK(stage_ring_submit(ring));
	close_while_stopped(_metadata, self, clients);
	ASSERT_EQ(3, stage_size(self->watched));
	expect_untouched(_metadata, self->watched);
}

TEST_F(link, a_close_returns_no_tuple_that_was_taken)
{
	uint32_t clients = server_stats(_metadata, self->pair.ctx).clients;
	struct stage_tuple *tuple;

	bytes_pop(_metadata, self->map, 2, MIB);
	bytes_pop(_metadata, self->map, 3, 8);
	child_stop(_metadata, self->pair.server);
	EXPECT_EQ(-ETIMEDOUT, stage_pop(self->map, 1, SOON, &tuple));
	close_while_stopped(_metadata, self, clients);
	ASSERT_EQ(1, stage_size(self->watched));
	bytes_pop(_metadata, self->watched, 1, 8);
}

TEST_F(link, a_ring_that_opens_too_late_is_closed)
{
	uint32_t rings = server_stats(_metadata, self->pair.ctx).rings;
	struct stage_ring *ring;

	child_stop(_metadata, self->pair.server);
	EXPECT_EQ(-ETIMEDOUT, stage_ring_new_opts(self->hasty, 1, SOON, &ring));
	kill(self->pair.server, SIGCONT);
	EXPECT_EQ(3, stage_size(self->map));
	WAIT_UNTIL(server_stats(_metadata, self->pair.ctx).rings == rings);
}

TEST_F(link, openers_that_give_up_leave_one_ring_between_them)
{
	uint32_t rings = server_stats(_metadata, self->pair.ctx).rings;
	struct stage_ring *ring;
	unsigned int fds;

	child_stop(_metadata, self->pair.server);
	EXPECT_EQ(-ETIMEDOUT, stage_ring_new_opts(self->hasty, 1, SOON, &ring));
	fds = count_fds(_metadata, getpid());
	for (int i = 0; i < 5; i++)
		EXPECT_EQ(-ETIMEDOUT, stage_ring_new_opts(self->hasty, 1, SOON, &ring));
	EXPECT_EQ(fds, count_fds(_metadata, getpid()));
	kill(self->pair.server, SIGCONT);
	ring = ring_new(_metadata, self->hasty, 1);
	ASSERT_OK(stage_prep_nop(ring_sqe(_metadata, ring, 1)));
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	EXPECT_CQE(ring, 1, 0);
	stage_ring_free(ring);
	WAIT_UNTIL(server_stats(_metadata, self->pair.ctx).rings == rings);
}

/* The peer timeout is far longer than the case's own. */
TEST_F(link, a_cut_holds_up_no_put_and_no_close)
{
	struct stage_ring *ring = ring_new(_metadata, self->hasty, 1);

	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), self->map, 9, NULL));
	ASSERT_OK(stage_ring_submit(ring));
	if (self->pair.far < 0)
		child_stop(_metadata, self->pair.server);
	else
		pair_cut();
	EXPECT_ERROR(-EINPROGRESS, "whole, or not at all", bytes_put(self->map, 4, 8, SOON));
	EXPECT_EQ(-ETIMEDOUT, bytes_put(self->map, 5, 8, SOON));
	stage_ring_free(ring);
	stage_map_close(self->map);
	stage_close(self->hasty);
	self->hasty = NULL;
	child_kill(_metadata, self->pair.server);
	self->pair.server = 0;
}

TEST_HARNESS_MAIN
