/* Calls end on time whatever the server does, and what is given up takes and changes nothing. */
#include <pthread.h>

#include "client/give-up.h"

#define SOON  OPTS(.deadline = stage_deadline(STAGE_MSEC))
#define GRACE (30 * STAGE_MSEC)

/* The rig's own context looks on with its long grace. */
FIXTURE(stopped)
{
	struct rig rig;
	struct stage_ctx *ctx;
	struct stage_map *map, *watched;
	struct stage_ring *ring;
};

/* The far deadlines keep a busy machine from passing for a stopped server. */
static void open_impatiently(TH_CASE, FIXTURE_DATA(stopped) *self)
{
	const struct stage_open_opts opts = { sizeof(opts), .grace = GRACE, .deadline = UINT64_MAX,
					      .peer_timeout = 100 * STAGE_MSEC };
	const struct stage_opts patient = { sizeof(patient), .deadline = UINT64_MAX };

	ASSERT_OK(stage_open(self->rig.endpoint, &opts, &self->ctx));
	ASSERT_OK(stage_map_open(self->ctx, "m", NULL, &patient, &self->map));
	self->ring = ring_open(_metadata, self->ctx, 8);
}

FIXTURE_SETUP(stopped)
{
	rig_open(_metadata, &self->rig, true, NULL);
	self->watched = NUMBERS(self->rig.ctx, "m", .capacity = 3);
	open_impatiently(_metadata, self);
}

FIXTURE_TEARDOWN(stopped)
{
	kill(self->rig.server, SIGCONT);
	stage_close(self->ctx);
	rig_close(_metadata, &self->rig);
}

#define STOP()	   child_stop(_metadata, self->rig.server)
#define CONTINUE() ASSERT_EQ(0, kill(self->rig.server, SIGCONT))

TEST_F(stopped, reads_time_out_and_take_nothing)
{
	struct stage_tuple *tuple;
	uint64_t began = stage_deadline(0);

	PUT_KEYS(self->watched, 3, 1, 2);
	STOP();
	EXPECT_ERROR(-ETIMEDOUT, "does not answer", stage_pop(self->map, 1, SOON, &tuple));
	EXPECT_LE(began + GRACE * 9 / 10, stage_deadline(0));
	EXPECT_EQ(INT64_MAX + GRACE * UINT64_C(9) / 10,
		  stage_give_up_time(self->ctx, OPTS(.deadline = INT64_MAX)));
	for (int i = 0; i < 10; i++)
		EXPECT_EQ(-ETIMEDOUT, stage_leaseitem(self->map, SOON, &tuple));
	EXPECT_EQ(-ETIMEDOUT, stage_popitem(self->map, NOWAIT, &tuple));
	CONTINUE();
	EXPECT_KEYS(self->watched, 3, 1, 2);
	PUT_KEYS(self->map, 4);
	EXPECT_KEYS(self->watched, 4);
}

TEST_F(stopped, a_put_that_was_not_begun_is_never_applied)
{
	STOP();
	EXPECT_EQ(-ETIMEDOUT, stage_put(self->map, 1, &NUMBER(1), 1, SOON));
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, self->ring, 1), self->map, 2, &NUMBER(2), 1,
				 NULL));
	ASSERT_OK(stage_ring_submit(self->ring));
	EXPECT_EQ(1, stage_ring_give_up(self->ring, 1, 2));
	CONTINUE();
	EXPECT_CQE(self->ring, 1, -ECANCELED);
	PUT_KEYS(self->map, 3);
	EXPECT_KEYS(self->watched, 3);
}

struct caller {
	struct stage_map *map;
	bool puts;
	atomic_int result;
};

static void *call_for_ever(void *arg)
{
	struct caller *caller = arg;
	struct stage_tuple *tuple;

	caller->result = caller->puts ? stage_put(caller->map, 4, &NUMBER(4), 1, NULL) :
					stage_popitem(caller->map, NULL, &tuple);
	return NULL;
}

static void ignore(int signal)
{
}

/* Parks a call, stops the server, and interrupts the call. Returns its result. */
static int interrupt_parked(TH_CASE, FIXTURE_DATA(stopped) *self, bool puts)
{
	struct caller caller = { self->map, puts, 1 };
	struct stage_map_stats stats;
	pthread_t thread;

	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL);
	ASSERT_EQ(0, pthread_create(&thread, NULL, call_for_ever, &caller));
	WAIT_UNTIL((stats = map_stats(_metadata, self->watched)).parked_puts || stats.parked_reads);
	STOP();
	WAIT_UNTIL(pthread_kill(thread, SIGUSR1) || caller.result != 1);
	pthread_join(thread, NULL);
	return caller.result;
}

TEST_F(stopped, a_put_that_was_begun_is_unanswered)
{
	PUT_KEYS(self->watched, 1, 2, 3);
	EXPECT_EQ(-EINPROGRESS, interrupt_parked(_metadata, self, true));
}

TEST_F(stopped, an_interrupted_read_leaves_a_put_that_raced_with_it)
{
	struct stage_ring *ring = ring_open(_metadata, self->rig.ctx, 2);

	EXPECT_EQ(-EINTR, interrupt_parked(_metadata, self, false));
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 1), self->watched, 2, &NUMBER(2), 1,
				 NULL));
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 2), self->watched, 1, &NUMBER(1), 1,
				 NULL));
	ASSERT_OK(stage_ring_submit(ring));
	CONTINUE();
	EXPECT_KEYS(self->watched, 2, 1);
}

TEST_F(stopped, a_late_answer_goes_back_with_no_further_call)
{
	PUT_KEYS(self->watched, 3, 1, 2);
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, self->ring, 1), self->map, 1, NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(self->ring, 1, 0));
	STOP();
	EXPECT_EQ(0, stage_ring_give_up(self->ring, 1, 2));
	EXPECT_NULL(stage_ring_peek_cqe(self->ring));
	CONTINUE();
	WAIT_UNTIL(stage_size(self->watched) == 3);
	EXPECT_KEYS(self->watched, 3, 1, 2);
}

TEST_F(stopped, what_does_not_wait_gives_up_after_the_peer_timeout)
{
	const struct stage_open_opts opts = { sizeof(opts), .peer_timeout = 100 * STAGE_MSEC };
	struct stage_ring *ring;
	struct stage_map *map;
	struct stage_ctx *ctx;
	struct stage_buf *buf;

	STOP();
	EXPECT_EQ(-ETIMEDOUT, stage_finish(self->map));
	EXPECT_EQ(-ETIMEDOUT, stage_size(self->map));
	EXPECT_EQ(-ETIMEDOUT, stage_map_open(self->ctx, "m", NULL, NULL, &map));
	EXPECT_EQ(-ETIMEDOUT, stage_buf_alloc(self->ctx, 1, NULL, &buf));
	EXPECT_EQ(-ETIMEDOUT, stage_ring_new(self->ctx, 1, &ring));
	EXPECT_EQ(-ETIMEDOUT, stage_ring_new_opts(self->ctx, 2, SOON, &ring));
	EXPECT_EQ(-ETIMEDOUT, stage_open(self->rig.endpoint, &opts, &ctx));
	CONTINUE();

	/* The answer about the ring of one entry is not taken for this one's. */
	ring = ring_open(_metadata, self->ctx, 64);
	for (int i = 0; i < 64; i++)
		ASSERT_OK(stage_prep_nop(ring_sqe(_metadata, ring, i)));
	EXPECT_EQ(64, stage_ring_submit_and_wait(ring, 64, 0));
	PUT_KEYS(self->map, 1);
}

TEST_F(stopped, a_prep_that_needs_a_buffer_keeps_its_deadline_or_does_not_ask)
{
	struct stage_sqe *sqe = ring_sqe(_metadata, self->ring, 1);
	const struct stage_cqe *cqe;
	struct stage_buf *buf;

	STOP();
	EXPECT_EQ(-ETIMEDOUT, stage_prep_put(sqe, self->map, 1, &ZEROS(512), 1, SOON));
	EXPECT_EQ(-EAGAIN,
		  stage_prep_put(sqe, self->map, 1, &ZEROS(512), 1, OPTS(.flags = STAGE_NO_ASK)));
	ASSERT_OK(stage_prep_buf_alloc(sqe, 4000));
	CONTINUE();
	ASSERT_OK(stage_ring_wait_cqe(self->ring, 0, &cqe));
	ASSERT_OK(stage_cqe_take_buf(self->ring, cqe, &buf));
	EXPECT_EQ(4000, stage_buf_size(buf));
	stage_buf_release(buf);
}

TEST_F(stopped, closing_returns_and_takes_effect_later)
{
	PUT_KEYS(self->watched, 1);
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, self->ring, 1), self->map, 1, NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(self->ring, 1, 0));
	STOP();
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, self->ring, 2), self->map, 2, &NUMBER(2), 1,
				 NULL));
	ASSERT_OK(stage_ring_submit(self->ring));
	stage_ring_free(self->ring);
	CONTINUE();
	WAIT_UNTIL(stage_size(self->watched) == 2);
	STOP();
	stage_map_close(self->map);
	CONTINUE();
	WAIT_UNTIL(map_stats(_metadata, self->watched).handles == 1);
	EXPECT_KEYS(self->watched, 1, 2);
}

static void *pop_absent_key(void *map)
{
	struct stage_tuple *tuple;

	if (!stage_pop(map, 9, NULL, &tuple))
		stage_tuple_release(tuple);
	return NULL;
}

/* The thread has the context's only ring for calls, and a stopped server makes no other. */
TEST_F(stopped, a_close_that_gets_no_ring_takes_effect_later)
{
	struct stage_map *other;
	pthread_t thread;

	ASSERT_OK(stage_map_open(self->ctx, "m", NULL, OPTS(.deadline = UINT64_MAX), &other));
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, self->ring, 1), self->map, NULL));
	ASSERT_OK(stage_ring_submit(self->ring));
	ASSERT_EQ(0, pthread_create(&thread, NULL, pop_absent_key, other));
	WAIT_UNTIL(map_stats(_metadata, self->watched).parked_reads == 2);
	STOP();
	stage_map_close(self->map);
	CONTINUE();
	WAIT_UNTIL(map_stats(_metadata, self->watched).handles == 2);
	EXPECT_CQE(self->ring, 1, -ECANCELED);
	PUT_KEYS(self->watched, 9);
	pthread_join(thread, NULL);
}

/* The closes before it fill the ring for calls. */
static void abandon_behind_other_closes(TH_CASE, FIXTURE_DATA(stopped) *self)
{
	const struct stage_opts watched = { sizeof(watched), STAGE_WATCHED,
					    .deadline = UINT64_MAX };
	struct stage_map *maps[9], *writer;

	for (int i = 0; i < 9; i++)
		ASSERT_OK(stage_map_open(self->ctx, "m", NULL, &watched, &maps[i]));
	ASSERT_OK(stage_map_open(self->ctx, "m", NULL, &watched, &writer));
	STOP();
	for (int i = 0; i < 9; i++)
		stage_map_close(maps[i]);
	stage_map_abandon(writer);
}

TEST_F(stopped, closes_that_find_no_room_take_effect_later)
{
	struct stage_tuple *tuple;

	abandon_behind_other_closes(_metadata, self);
	CONTINUE();
	WAIT_UNTIL(map_stats(_metadata, self->watched).handles == 2);
	EXPECT_EQ(-EOWNERDEAD, stage_popitem(self->watched, SOON, &tuple));
}

TEST_F(stopped, an_abandon_that_finds_no_room_outlasts_its_context)
{
	struct stage_tuple *tuple;

	abandon_behind_other_closes(_metadata, self);
	stage_close(self->ctx);
	self->ctx = NULL;
	CONTINUE();
	WAIT_UNTIL(map_stats(_metadata, self->watched).handles == 1);
	EXPECT_EQ(-EOWNERDEAD, stage_popitem(self->watched, SOON, &tuple));
}

TEST_F(stopped, a_closed_context_keeps_no_unseen_pop)
{
	PUT_KEYS(self->watched, 2, 1);
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, self->ring, 1), self->map, NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(self->ring, 1, 0));
	STOP();
	stage_close(self->ctx);
	self->ctx = NULL;
	CONTINUE();
	WAIT_UNTIL(stage_size(self->watched) == 2);
	EXPECT_KEYS(self->watched, 2, 1);
}

/* Both are queued when the server goes on, and either ring may have the first turn. */
TEST_F(stopped, a_finish_overtakes_no_put_of_another_ring)
{
	struct stage_ring *rings[] = { ring_open(_metadata, self->rig.ctx, 1024),
				       ring_open(_metadata, self->rig.ctx, 1) };
	struct stage_map *map = NUMBERS(self->rig.ctx, "unbounded");

	STOP();
	for (int64_t key = 0; key < 1024; key++)
		ASSERT_OK(stage_prep_put(ring_sqe(_metadata, rings[0], key), map, key, &NUMBER(key),
					 1, NULL));
	ASSERT_OK(stage_ring_submit(rings[0]));
	ASSERT_OK(stage_prep_finish(ring_sqe(_metadata, rings[1], 0), map));
	ASSERT_OK(stage_ring_submit(rings[1]));
	CONTINUE();
	EXPECT_CQE(rings[1], 0, 0);
	EXPECT_EQ(1024, stage_size(map));
}

/* The ack names the handle, and is so far back in its ring that the close's ring gets a turn. */
TEST_F(stopped, a_close_overtakes_no_ack_of_another_ring)
{
	struct stage_ring *ring = ring_open(_metadata, self->ctx, 1024);
	struct stage_tuple *tuple;

	PUT_KEYS(self->watched, 1);
	ASSERT_OK(stage_leaseitem(self->map, NULL, &tuple));
	STOP();
	for (int i = 0; i < 1023; i++)
		ASSERT_OK(stage_prep_nop(ring_sqe(_metadata, ring, 0)));
	ASSERT_OK(stage_prep_ack(ring_sqe(_metadata, ring, 1), self->map, tuple->token));
	stage_tuple_release(tuple);
	ASSERT_OK(stage_ring_submit(ring));
	stage_map_close(self->map);
	CONTINUE();
	for (int i = 0; i < 1023; i++)
		EXPECT_CQE(ring, 0, 0);
	EXPECT_CQE(ring, 1, 0);
	EXPECT_EQ(0, stage_size(self->watched));
	WAIT_UNTIL(map_stats(_metadata, self->watched).handles == 1);
}

TEST_F(stopped, two_finishes_do_not_wait_for_each_other)
{
	struct stage_ring *rings[] = { ring_open(_metadata, self->rig.ctx, 2),
				       ring_open(_metadata, self->rig.ctx, 2) };
	struct stage_map *map = NUMBERS(self->rig.ctx, "two", .writers = 2);

	STOP();
	for (int i = 0; i < 2; i++) {
		ASSERT_OK(stage_prep_put(ring_sqe(_metadata, rings[i], 1), map, i, &NUMBER(i), 1,
					 NULL));
		ASSERT_OK(stage_prep_finish(ring_sqe(_metadata, rings[i], 2), map));
		ASSERT_OK(stage_ring_submit(rings[i]));
	}
	CONTINUE();
	for (int i = 0; i < 2; i++) {
		EXPECT_CQE(rings[i], 1, 0);
		EXPECT_CQE(rings[i], 2, 0);
	}
	EXPECT_EQ(STAGE_STATE_FINISHED, map_stats(_metadata, map).state);
}

TEST_HARNESS_MAIN
