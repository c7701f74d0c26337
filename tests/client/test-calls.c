/* Opening a context, and blocking calls from many threads and under signals. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>

#include "support/rig.h"

RIG_FIXTURE(calls);
RIG_FIXTURE(restarting, .flags = STAGE_OPEN_RESTART);

enum {
	THREADS = 6,
	ITEMS_EACH = 3000
};

struct worker {
	struct __test_metadata *metadata;
	struct stage_map *map;
	pthread_t thread;
	int64_t sum;
	int result;
};

static void *append_items(void *arg)
{
	struct worker *worker = arg;
	struct __test_metadata *_metadata = worker->metadata;
	int64_t numbers[100] = { 0 };

	/* Every other one is too large to travel in the ring. */
	for (numbers[0] = 1; numbers[0] <= ITEMS_EACH; numbers[0]++)
		ASSERT_OK(stage_append(
			worker->map,
			&(struct stage_tensor){ numbers, STAGE_SHAPE(numbers[0] % 2 ? 1 : 100),
						.dtype = STAGE_INT64 },
			1, NULL, NULL));
	ASSERT_OK(stage_finish(worker->map));
	return NULL;
}

static void *sum_items(void *arg)
{
	struct worker *worker = arg;
	struct stage_tuple *tuple;
	int ret;

	while (!(ret = stage_popitem(worker->map, NULL, &tuple))) {
		worker->sum += number_at(tuple, 0);
		stage_tuple_release(tuple);
	}
	worker->result = ret;
	return NULL;
}

TEST_F(calls, threads_share_a_context_and_a_handle)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 8, .writers = THREADS / 2);
	struct worker workers[THREADS];
	int64_t sum = 0;

	for (int i = 0; i < THREADS; i++) {
		workers[i] = (struct worker){ _metadata, map };
		ASSERT_EQ(0, pthread_create(&workers[i].thread, NULL,
					    i % 2 ? append_items : sum_items, &workers[i]));
	}
	for (int i = 0; i < THREADS; i++) {
		pthread_join(workers[i].thread, NULL);
		sum += workers[i].sum;
		EXPECT_EQ(i % 2 ? 0 : -EPIPE, workers[i].result);
	}
	EXPECT_EQ(THREADS / 2 * ITEMS_EACH * (ITEMS_EACH + 1) / 2, sum);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

static void *time_out(void *arg)
{
	struct worker *worker = arg;
	struct stage_tuple *tuple;

	worker->result =
		stage_popitem(worker->map, OPTS(.deadline = stage_deadline(STAGE_MSEC)), &tuple);
	return NULL;
}

/* The kernel cancels the io_uring requests of a thread that exits. */
TEST_F(calls, ring_passes_from_thread_to_thread)
{
	struct worker worker = { _metadata, NUMBERS(self->rig.ctx, "m") };

	for (int i = 0; i < 20; i++) {
		ASSERT_EQ(0, pthread_create(&worker.thread, NULL, time_out, &worker));
		pthread_join(worker.thread, NULL);
		EXPECT_EQ(-ETIMEDOUT, worker.result);
	}
	EXPECT_EQ(1, server_stats(_metadata, self->rig.ctx).rings - variant->remote);
}

static void ignore(int signo)
{
}

static void signal_every(long usec)
{
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, usec }, { 0, usec } }, NULL);
}

TEST_F(calls, signal_ends_a_wait_and_changes_nothing)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 1);
	struct stage_tuple *tuple;

	ASSERT_OK(stage_put(map, 1, &NUMBER(10), 1, NULL));
	signal_every(1000);
	EXPECT_EQ(-EINTR, stage_pop(map, 3, NULL, &tuple));
	EXPECT_EQ(-EINTR, stage_put(map, 2, &ZEROS(1000), 1, OPTS(.deadline = UINT64_MAX)));
	signal_every(0);
	EXPECT_EQ(10, number_pop(_metadata, map, 1, NULL));
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

/* Some of these cancels come too late, and those calls must then return their tuples. */
TEST_F(calls, interrupted_pops_lose_nothing)
{
	enum {
		ITEMS = 2000
	};
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	pid_t producer = child_fork(_metadata);
	struct stage_tuple *tuple;
	int next = 0, ret;

	if (!producer) {
		map = NUMBERS(rig_connect(_metadata, &self->rig), "m");
		for (; next < ITEMS; next++, rig_pause())
			ASSERT_OK(stage_append(map, &NUMBER(next), 1, NULL, NULL));
		ASSERT_OK(stage_finish(map));
		child_exit();
	}
	signal_every(130);
	while ((ret = stage_popitem(map, NULL, &tuple)) != -EPIPE) {
		if (ret == -EINTR)
			continue;
		ASSERT_OK(ret);
		ASSERT_EQ(next++, number_at(tuple, 0));
		stage_tuple_release(tuple);
	}
	signal_every(0);
	EXPECT_EQ(ITEMS, next);
	child_wait(_metadata, producer);
}

TEST_F(restarting, waits_outlast_signals)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_tuple *tuple;

	signal_every(1000);
	EXPECT_EQ(-ETIMEDOUT,
		  stage_pop(map, 1, OPTS(.deadline = stage_deadline(30 * STAGE_MSEC)), &tuple));
	signal_every(0);
}

TEST_F(calls, read_can_refuse_a_large_payload)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_tuple *tuple;

	ASSERT_OK(stage_put(map, 1, &ZEROS(100), 1, NULL));
	EXPECT_ERROR(-E2BIG, "800 bytes", stage_pop(map, 1, OPTS(.max_bytes = 799), &tuple));
	EXPECT_EQ(0, number_pop(_metadata, map, 1, OPTS(.max_bytes = 800)));
}

TEST_F(calls, options_may_be_older_or_newer)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct {
		struct stage_opts known;
		uint64_t unknown;
	} newer = { { sizeof(newer), STAGE_NOWAIT }, 1 };
	struct stage_opts older = { offsetof(struct stage_opts, fields), STAGE_NOWAIT,
				    .fields = (int[]){ 7 } };
	struct stage_tuple *tuple;

	EXPECT_ERROR(-EINVAL, "does not know", stage_pop(map, 1, &newer.known, &tuple));
	newer.unknown = 0;
	EXPECT_EQ(-EAGAIN, stage_pop(map, 1, &newer.known, &tuple));
	EXPECT_EQ(-EAGAIN, stage_pop(map, 1, &older, &tuple));
	EXPECT_ERROR(-EINVAL, "size is 0", stage_pop(map, 1, &(struct stage_opts){ 0 }, &tuple));
	EXPECT_ERROR(-EINVAL, "flags", stage_pop(map, 1, OPTS(.flags = STAGE_WATCHED), &tuple));
}

TEST(private_server_can_be_reached_by_its_generated_name)
{
	struct stage_ctx *host, *other_host, *guest;

	ASSERT_OK(stage_open(NULL, NULL, &host));
	ASSERT_OK(stage_open(NULL, NULL, &other_host));
	EXPECT_STRNE(stage_endpoint(host), stage_endpoint(other_host));
	ASSERT_OK(stage_open(stage_endpoint(host), NULL, &guest));
	ASSERT_OK(stage_put(NUMBERS(guest, "m"), 1, &NUMBER(10), 1, NULL));
	EXPECT_EQ(10, number_pop(_metadata, NUMBERS(host, "m"), 1, NOWAIT));
	stage_close(guest);
	stage_close(other_host);
	stage_close(host);
}

TEST(open_says_what_is_wrong)
{
	struct stage_ctx *ctx;
	struct rig gone;

	rig_open(_metadata, &gone, false, NULL);
	rig_close(_metadata, &gone);
	EXPECT_ERROR(-ECONNREFUSED, gone.endpoint, stage_open(gone.endpoint, NULL, &ctx));
	EXPECT_ERROR(-ETIMEDOUT, "no server",
		     stage_open(gone.endpoint,
				STAGE_OPTS(stage_open_opts, STAGE_OPEN_WAIT,
					   .deadline = stage_deadline(5 * STAGE_MSEC)),
				&ctx));
	EXPECT_ERROR(-EINVAL, "STAGE_OPEN_LISTEN",
		     stage_open(gone.endpoint, STAGE_OPTS(stage_open_opts, .pool_limit = 1 << 20),
				&ctx));
	EXPECT_ERROR(-EINVAL, "empty", stage_open("", NULL, &ctx));
	EXPECT_ERROR(-EINVAL, "flags",
		     stage_open(NULL, STAGE_OPTS(stage_open_opts, 1U << 31), &ctx));
	ASSERT_EQ(0, setenv("STAGE_IO", "select", 1));
	EXPECT_ERROR(-EINVAL, "uring or epoll", stage_open(NULL, NULL, &ctx));
}

TEST_F(calls, a_lease_as_a_pop_can_be_undone)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 2);
	const struct stage_opts *second =
		OPTS(.flags = STAGE_AS_POP | STAGE_NOWAIT, STAGE_FIELDS(1));
	struct stage_tuple *tuple;

	ASSERT_OK(stage_put(map, 7, (struct stage_tensor[]){ NUMBER(1), NUMBER(2) }, 2, NULL));
	for (int ack = 0; ack < 2; ack++) {
		ASSERT_OK(stage_leaseitem(map, second, &tuple));
		ASSERT_EQ(1, tuple->nr_tensors);
		EXPECT_EQ(2, number_at(tuple, 0));
		EXPECT_EQ(0, tuple->tensors[0].flags);
		ASSERT_OK(ack ? stage_ack(map, tuple->token) : stage_nack(map, tuple->token));
		stage_tuple_release(tuple);
	}
	EXPECT_EQ(-EAGAIN, stage_leaseitem(map, second, &tuple));
	EXPECT_EQ(-ENODATA, stage_lease(map, 7, second, &tuple));
	EXPECT_EQ(1, number_pop(_metadata, map, 7, OPTS(STAGE_FIELDS(0))));
	EXPECT_EQ(0, stage_size(map));
}

TEST_F(calls, contains_sees_complete_keys_and_changes_nothing)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 2, .capacity = 1);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);
	const struct stage_tensor pair[] = { NUMBER(1), NUMBER(2) };
	struct stage_tuple *tuple;

	ASSERT_OK(stage_put(map, 7, &pair[0], 1, OPTS(STAGE_FIELDS(0))));
	EXPECT_EQ(0, stage_contains(map, 7));
	ASSERT_OK(stage_put(map, 7, &pair[1], 1, OPTS(STAGE_FIELDS(1))));
	EXPECT_EQ(1, stage_contains(map, 7));
	ASSERT_OK(stage_lease(map, 7, NULL, &tuple));
	EXPECT_EQ(1, stage_contains(map, 7));
	stage_tuple_release(tuple);

	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 1), map, 8, pair, 2, NULL));
	ring_expect_parked(_metadata, ring);
	EXPECT_EQ(0, stage_contains(map, 8));
	EXPECT_EQ(1, map_stats(_metadata, map).parked_puts);
	ASSERT_OK(stage_map_remove(self->rig.ctx, "m"));
	EXPECT_EQ(-EIDRM, stage_contains(map, 7));
	EXPECT_EQ(-EINVAL, stage_contains(NULL, 7));
}

TEST(control_takes_only_the_opcodes_that_act_on_a_whole_map)
{
	struct stage_ring *ring;
	struct stage_map *map;
	struct rig rig;

	rig_open(_metadata, &rig, false, NULL);
	map = NUMBERS(rig.ctx, "m");
	ring = ring_new(_metadata, rig.ctx, 1);
	ASSERT_OK(stage_put(map, 1, &NUMBER(1), 1, NULL));
	EXPECT_EQ(-EINVAL, stage_map_control(map, STAGE_OP_CLOSE));
	EXPECT_EQ(-EINVAL, stage_map_control(map, 200));
	EXPECT_EQ(-EINVAL, stage_prep_map_control(ring_sqe(_metadata, ring, 1), map, STAGE_OP_POP));
	EXPECT_EQ(1, stage_size(map));
	EXPECT_EQ(0, stage_map_control(map, STAGE_OP_CLEAR));
	EXPECT_EQ(0, stage_size(map));
	ASSERT_OK(stage_prep_map_control(ring_sqe(_metadata, ring, 1), map, STAGE_OP_FINISH));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_EQ(-EPIPE, stage_put(map, 1, &NUMBER(1), 1, NULL));
	rig_close(_metadata, &rig);
}

TEST(an_open_whose_deadline_has_passed_still_reaches_a_live_server)
{
	struct rig rig;

	rig_open(_metadata, &rig, true, NULL);
	for (int i = 0; i < 20; i++) {
		struct stage_ctx *ctx;

		ASSERT_OK(stage_open(
			rig.endpoint,
			STAGE_OPTS(stage_open_opts, .deadline = 1, .grace = 20 * STAGE_SEC), &ctx));
		stage_close(ctx);
	}
	rig_close(_metadata, &rig);
}

/* tests/python/test_sharded.py holds Python to the same numbers. */
TEST(the_shard_of_a_key_never_changes)
{
	int counts[8] = { 0 };

	EXPECT_EQ(883, stage_shard_of(0, 1000));
	EXPECT_EQ(566, stage_shard_of(1, 1000));
	EXPECT_EQ(893, stage_shard_of(-1, 1000));
	EXPECT_EQ(0, stage_shard_of(INT64_MAX, 1));
	EXPECT_EQ(-EINVAL, stage_shard_of(7, 0));
	for (int64_t key = 0; key < 8000 * 64; key += 64)
		counts[stage_shard_of(key, 8)]++;
	for (int i = 0; i < 8; i++)
		EXPECT_GT(100, abs(counts[i] - 1000));
}

TEST_HARNESS_MAIN
