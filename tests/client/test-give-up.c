/* Calls end on time whatever the server does, and what is given up takes and changes nothing. */
#include <pthread.h>

#include "support/process.h"

#define SOON  OPTS(.deadline = stage_deadline(STAGE_MSEC))
#define GRACE (30 * STAGE_MSEC)

RIG_FIXTURE(undo);

static void put_keys(TH_CASE, struct stage_map *map, const int64_t *keys, size_t nr)
{
	for (size_t i = 0; i < nr; i++)
		ASSERT_OK(stage_put(map, keys[i], &NUMBER(keys[i]), 1, NULL));
}

/* Takes all that is in the map. */
static void expect_keys(TH_CASE, struct stage_map *map, const int64_t *keys, size_t nr)
{
	struct stage_tuple *tuple;

	for (size_t i = 0; i < nr; i++) {
		ASSERT_OK(stage_popitem(map, NULL, &tuple));
		EXPECT_EQ(keys[i], tuple->key);
		EXPECT_EQ(keys[i], number_at(tuple, 0));
		stage_tuple_release(tuple);
	}
	EXPECT_EQ(0, stage_size(map));
}

#define KEYS(...)	      (const int64_t[]){ __VA_ARGS__ }, sizeof((int64_t[]){ __VA_ARGS__ }) / 8
#define PUT_KEYS(map, ...)    put_keys(_metadata, map, KEYS(__VA_ARGS__))
#define EXPECT_KEYS(map, ...) expect_keys(_metadata, map, KEYS(__VA_ARGS__))

static struct stage_ring *ring_open(TH_CASE, struct stage_ctx *ctx, unsigned int entries)
{
	struct stage_ring *ring = NULL;

	ASSERT_OK(stage_ring_new_opts(ctx, entries, OPTS(.deadline = UINT64_MAX), &ring));
	return ring;
}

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
