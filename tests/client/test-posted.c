/* Posted puts keep their order, report each late error, and lose nothing that was flushed. */
#include <pthread.h>
#include <stdlib.h>

#include "core/util.h"
#include "support/process.h"

#define WINDOW STAGE_MAX_POSTED
#define SOON   OPTS(.deadline = stage_deadline(5 * STAGE_MSEC))

RIG_FIXTURE(posted, .pool_limit = 64 << 20);
RIG_FIXTURE(tight, .pool_limit = 1 << 20);

static struct stage_map *posting(TH_CASE, struct stage_map *map)
{
	ASSERT_OK(stage_post_puts(map, NULL));
	return map;
}

#define POSTING(ctx, ...) posting(_metadata, NUMBERS(ctx, "m", __VA_ARGS__))

static struct stage_map *find(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_map *map = NULL;

	ASSERT_OK(stage_map_open(ctx, "m", NULL, OPTS(.flags = STAGE_WAIT), &map));
	return map;
}

/* Mostly small, with some that need a buffer. */
static int64_t length_of(int64_t key)
{
	return key % 7 == 3 ? 100 + key % 900 : 1 + key % 5;
}

static int put_item(struct stage_map *map, int64_t key, const struct stage_opts *opts)
{
	int64_t item[1000];
	const int64_t length = length_of(key);

	for (int64_t i = 0; i < length; i++)
		item[i] = key + i;
	return stage_put(map, key,
			 &(struct stage_tensor){ item, STAGE_SHAPE(length), .dtype = STAGE_INT64 },
			 1, opts);
}

static void put_items(TH_CASE, struct stage_map *map, int64_t nr)
{
	for (int64_t key = 0; key < nr; key++)
		ASSERT_OK(put_item(map, key, NULL));
}

static void expect_item(TH_CASE, struct stage_tuple *tuple, int64_t key)
{
	const int64_t *item = tuple->tensors[0].data;

	ASSERT_EQ(key, tuple->key);
	ASSERT_EQ(length_of(key) * 8, tuple->tensors[0].nbytes);
	ASSERT_EQ(key + length_of(key) - 1, item[length_of(key) - 1]);
	stage_tuple_release(tuple);
}

static void expect_items(TH_CASE, struct stage_map *map, int64_t nr, const struct stage_opts *opts)
{
	struct stage_tuple *tuple;

	for (int64_t key = 0; key < nr; key++) {
		ASSERT_OK(stage_popitem(map, opts, &tuple));
		expect_item(_metadata, tuple, key);
	}
}

static void expect_late(TH_CASE, int64_t key)
{
	int64_t named = -1;

	EXPECT_EQ(STAGE_LATE_PUT, stage_late_error(&named));
	EXPECT_EQ(key, named);
}

struct producer {
	pthread_t thread;
	struct stage_map *map;
	int64_t first, nr, step;
	int result;
};

static void *produce(void *arg)
{
	struct producer *producer = arg;

	for (int64_t i = 0; i < producer->nr && !producer->result; i++)
		producer->result =
			put_item(producer->map, producer->first + i * producer->step, NULL);
	producer->result = producer->result ?: stage_flush(producer->map, NULL);
	return NULL;
}

static void producer_start(TH_CASE, struct producer *producer)
{
	ASSERT_EQ(0, pthread_create(&producer->thread, NULL, produce, producer));
}

static void producer_join(TH_CASE, struct producer *producer)
{
	pthread_join(producer->thread, NULL);
	EXPECT_EQ(0, producer->result);
}

TEST_F(posted, small_puts_do_not_pass_large_ones)
{
	struct producer producer = { .map = POSTING(self->rig.ctx, .memory_limit = 9000),
				     .nr = 3000,
				     .step = 1 };

	producer_start(_metadata, &producer);
	expect_items(_metadata, find(_metadata, self->rig.ctx), producer.nr, NULL);
	producer_join(_metadata, &producer);
}

TEST_F(posted, a_batch_is_one_put_of_a_window_that_can_be_set)
{
	struct stage_map *map = POSTING(self->rig.ctx, .capacity = 1);
	int64_t keys[] = { 0, 1, 2, 3, 4, 5, 6, 7 };
	struct stage_column column = { { keys, STAGE_SHAPE(2), .dtype = STAGE_INT64 } };
	uint32_t stored = 9;

	EXPECT_EQ(-EINVAL, stage_post_window(find(_metadata, self->rig.ctx), 2));
	EXPECT_EQ(-EINVAL, stage_post_window(map, 0));
	EXPECT_EQ(-EINVAL, stage_post_window(map, WINDOW + 1));
	ASSERT_OK(stage_post_window(map, 2));
	ASSERT_OK(stage_put_batch(map, keys, 2, &column, 1, NULL, NULL));
	ASSERT_OK(stage_put_batch(map, keys + 2, 2, &column, 1, NULL, NULL));
	EXPECT_EQ(-ETIMEDOUT, stage_put_batch(map, keys + 4, 2, &column, 1, SOON, NULL));
	ASSERT_OK(stage_flush(map, OPTS(STAGE_PAST_BOUNDS)));
	EXPECT_EQ(4, stage_size(map));
	/* One that asks for its count waits for the map. */
	EXPECT_EQ(-ETIMEDOUT, stage_put_batch(map, keys + 4, 2, &column, 1, SOON, &stored));
	EXPECT_EQ(0, stored);
}

TEST_F(posted, threads_share_a_handle_with_its_consumer)
{
	struct stage_map *map = POSTING(self->rig.ctx, .capacity = 8);
	struct producer producers[3];
	int64_t next[] = { 0, 1, 2 };
	struct stage_tuple *tuple;

	for (int i = 0; i < 3; i++) {
		producers[i] = (struct producer){ .map = map, .first = i, .nr = 600, .step = 3 };
		producer_start(_metadata, &producers[i]);
	}
	for (int i = 0; i < 1800; i++) {
		ASSERT_OK(stage_popitem(map, NULL, &tuple));
		next[tuple->key % 3] += 3;
		expect_item(_metadata, tuple, next[tuple->key % 3] - 3);
	}
	for (int i = 0; i < 3; i++)
		producer_join(_metadata, &producers[i]);
}

TEST_F(posted, the_window_is_bounded_and_a_queued_put_has_no_deadline)
{
	struct stage_map *map = POSTING(self->rig.ctx, .capacity = 2);
	const int64_t nr = 2 + WINDOW;

	for (int64_t key = 0; key < nr; key++)
		ASSERT_OK(put_item(map, key, key % 2 ? NOWAIT : OPTS(.deadline = 1)));
	EXPECT_EQ(-EAGAIN, put_item(map, nr, NOWAIT));
	EXPECT_EQ(-EAGAIN, put_item(map, nr, OPTS(.flags = STAGE_NO_ASK)));
	EXPECT_ERROR(-ETIMEDOUT, "earlier posted puts", put_item(map, nr, SOON));
	EXPECT_EQ(STAGE_NOT_LATE, stage_late_error(NULL));
	EXPECT_EQ(-EAGAIN, stage_flush(map, NOWAIT));
	EXPECT_EQ(-ETIMEDOUT, stage_flush(map, SOON));
	EXPECT_EQ(2, stage_size(map));
	expect_items(_metadata, map, nr, NOWAIT);
	EXPECT_EQ(0, stage_flush(map, NULL));
	EXPECT_EQ(0, stage_size(map));
}

TEST_F(posted, the_window_is_bounded_in_bytes)
{
	struct stage_map *map = POSTING(self->rig.ctx, .capacity = 1);
	const struct stage_tensor large = { calloc(3, 1 << 20), STAGE_SHAPE(3 << 17),
					    .dtype = STAGE_INT64 };

	for (int64_t key = 0; key < 3; key++)
		ASSERT_OK(stage_put(map, key, &large, 1, NULL));
	EXPECT_EQ(-EAGAIN, stage_put(map, 3, &large, 1, NOWAIT));
	EXPECT_EQ(0, stage_flush(map, OPTS(.flags = STAGE_PAST_BOUNDS)));
	EXPECT_EQ(3, stage_size(map));
	free(large.data);
}

TEST_F(posted, an_unbounded_map_takes_every_put_that_may_not_wait)
{
	struct stage_map *map = POSTING(self->rig.ctx);

	for (int64_t key = 0; key < 8 * WINDOW; key++)
		ASSERT_OK(put_item(map, key, NOWAIT));
	expect_items(_metadata, map, 8 * WINDOW, NOWAIT);
}

TEST_F(posted, puts_of_many_fields_outgrow_the_argument_area)
{
	struct stage_map *map = POSTING(self->rig.ctx, .nr_fields = 32, .capacity = 1);
	const struct stage_tensor field = ZEROS(64);
	struct stage_tensor tensors[32];

	for (int i = 0; i < 32; i++)
		tensors[i] = field;
	for (int64_t key = 0; key < 50; key++)
		ASSERT_OK(stage_put(map, key, tensors, 32, NULL));
	ASSERT_OK(stage_finish(map));
	EXPECT_EQ(50, stage_size(map));
}

TEST_F(posted, a_later_call_passes_no_put)
{
	struct stage_map *map = POSTING(self->rig.ctx, .capacity = 4);
	int64_t chosen = -1;

	for (int64_t key = 0; key < 300; key++) {
		ASSERT_OK(stage_put(map, key, &NUMBER(key), 1, NULL));
		EXPECT_EQ(1, key % 2 ? stage_size(map) : stage_contains(map, key));
		ASSERT_OK(stage_put(map, -1, &NUMBER(key), 1, NULL));
		ASSERT_EQ(key, number_pop(_metadata, map, -1, NOWAIT));
		ASSERT_EQ(key, number_pop(_metadata, map, key, NOWAIT));
	}
	put_items(_metadata, map, 20);
	ASSERT_OK(stage_clear(map));
	EXPECT_EQ(0, stage_size(map));
	for (int i = 0; i < 3; i++)
		ASSERT_OK(stage_append(map, &NUMBER(i), 1, NULL, i < 2 ? NULL : &chosen));
	EXPECT_EQ(2, chosen);
	EXPECT_EQ(0, stage_flush(map, NULL));
}

TEST_F(posted, each_late_error_comes_once_with_its_key)
{
	struct stage_map *map = POSTING(self->rig.ctx, .capacity = 3);
	const int64_t keys[] = { 5, INT64_MIN, 7 };
	unsigned int nr = 0;
	int ret;

	for (int i = 0; i < 3; i++)
		ASSERT_OK(stage_put(map, keys[i], &NUMBER(1), 1, NULL));
	/* A put that returns a late error is not made, so it is repeated. */
	for (int i = 0; i < 3 || nr < 3; i += !ret) {
		ret = i < 3 ? stage_put(map, keys[i], &NUMBER(2), 1, NULL) : stage_flush(map, NULL);
		ASSERT_TRUE(ret == -EEXIST || i < 3);
		if (ret)
			expect_late(_metadata, keys[nr++ % 3]);
	}
	EXPECT_ERROR(-EEXIST, "put of key 7 failed", ret);
	EXPECT_EQ(0, stage_flush(map, NULL));
	EXPECT_EQ(1, number_pop(_metadata, map, 7, NOWAIT));
}

TEST_F(posted, a_late_error_stops_the_next_put_and_a_finish)
{
	struct stage_map *map = POSTING(self->rig.ctx);
	int64_t key = 2;
	int ret;

	ASSERT_OK(put_item(map, 1, NULL));
	ASSERT_OK(put_item(map, 1, NULL));
	/* Only a full window or a flush waits for the error to arrive. */
	while (!(ret = put_item(map, key, NULL)))
		ASSERT_LE(key++, 1 + WINDOW);
	EXPECT_EQ(-EEXIST, ret);
	expect_late(_metadata, 1);
	ASSERT_OK(put_item(map, 1, NULL));
	EXPECT_EQ(-EEXIST, stage_finish(map));
	EXPECT_EQ(0, map_stats(_metadata, map).state);
	EXPECT_EQ(key - 1, stage_size(map));
	ASSERT_OK(stage_finish(map));
	ASSERT_OK(stage_append(map, &NUMBER(1), 1, NULL, NULL));
	EXPECT_ERROR(-EPIPE, "posted append", stage_flush(map, NULL));
	EXPECT_EQ(STAGE_LATE_APPEND, stage_late_error(NULL));
}

TEST_F(posted, mistakes_are_not_late)
{
	struct stage_map *map = POSTING(self->rig.ctx);
	const struct stage_tensor bytes = { rig_zeros, .dtype = STAGE_UINT8 };

	EXPECT_ERROR(-EINVAL, "its dtype is int64", stage_put(map, 1, &bytes, 1, NULL));
	EXPECT_ERROR(-EINVAL, "0 tensors", stage_put(map, 1, NULL, 1, NULL));
	EXPECT_ERROR(-EINVAL, "flags", stage_put(map, 1, &NUMBER(1), 1, OPTS(STAGE_WATCHED)));
	EXPECT_ERROR(-EINVAL, "flags", stage_flush(map, OPTS(STAGE_WAIT)));
	EXPECT_ERROR(-EINVAL, "NULL", stage_post_puts(NULL, NULL));
	EXPECT_EQ(STAGE_NOT_LATE, stage_late_error(NULL));
	EXPECT_EQ(0, stage_flush(map, NULL));
}

TEST_F(posted, a_finish_and_a_close_wait_for_no_consumer)
{
	struct stage_map *map = POSTING(self->rig.ctx, .capacity = 1, .writers = 2);
	struct stage_map *other = find(_metadata, self->rig.ctx);

	put_items(_metadata, map, 100);
	ASSERT_OK(stage_finish(map));
	expect_items(_metadata, other, 100, NOWAIT);
	put_items(_metadata, map, 100);
	stage_map_close(map);
	expect_items(_metadata, other, 100, NOWAIT);
}

enum ending {
	CLOSE_HANDLE,
	CLOSE_CONTEXT,
	EXIT,
	FLUSH_AND_DIE,
	NR_ENDINGS
};

static void end_as(TH_CASE, enum ending ending, struct stage_ctx *ctx, struct stage_map *map)
{
	if (ending == CLOSE_HANDLE)
		stage_map_close(map);
	if (ending == CLOSE_CONTEXT)
		stage_close(ctx);
	if (ending == FLUSH_AND_DIE)
		ASSERT_OK(stage_flush(map, OPTS(.flags = STAGE_PAST_BOUNDS)));
	if (ending == EXIT)
		exit(0);
	child_exit();
}

struct steps {
	atomic_int ready, go, queued;
};

/* Puts 100 items once it is told to, and ends. */
static pid_t fork_producer(TH_CASE, struct rig *rig, enum ending ending, struct steps *steps)
{
	pid_t pid = child_fork(_metadata);
	struct stage_ctx *ctx;
	struct stage_map *map;

	if (pid)
		return pid;
	/* This runs after the library's handler, and spares the child a leak check. */
	atexit(child_exit);
	ctx = rig_connect(_metadata, rig);
	map = posting(_metadata, find(_metadata, ctx));
	steps->ready = 1;
	WAIT_UNTIL(steps->go);
	for (int64_t key = 0; key < 100; key++)
		ASSERT_OK(stage_put(map, key, &NUMBER(key), 1, NULL));
	steps->queued = 1;
	end_as(_metadata, ending, ctx, map);
	return 0;
}

TEST_F(posted, no_orderly_end_loses_a_put_even_to_a_stopped_server)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 10);

	for (int ending = 0; ending < NR_ENDINGS; ending++) {
		struct steps *steps = SHARED(struct steps);
		pid_t pid = fork_producer(_metadata, &self->rig, ending, steps);

		WAIT_UNTIL(steps->ready);
		if (self->rig.server)
			child_stop(_metadata, self->rig.server);
		steps->go = 1;
		WAIT_UNTIL(steps->queued);
		if (self->rig.server)
			kill(self->rig.server, SIGCONT);
		child_wait(_metadata, pid);
		ASSERT_EQ(100, stage_size(map));
		for (int64_t key = 0; key < 100; key++)
			ASSERT_EQ(key, number_pop(_metadata, map, key, NOWAIT));
	}
}

/* Posts ten items that get parked and, to a stopped server, one in a buffer and then a batch. */
static void outlast_and_end(TH_CASE, struct rig *rig, enum ending ending, struct steps *steps)
{
	const struct stage_open_opts opts = { sizeof(opts), .peer_timeout = STAGE_SEC,
					      .grace = STAGE_MSEC };
	const int64_t keys[] = { 11, 12 };
	struct stage_tensor tensor = { .dtype = STAGE_INT64 };
	const struct stage_column column = { { (void *)keys, STAGE_SHAPE(2),
					       .dtype = STAGE_INT64 } };
	struct stage_ctx *ctx;
	struct stage_map *map;
	char name[] = { 'a' + ending, 0 };

	atexit(child_exit);
	ASSERT_OK(stage_open(rig->endpoint, &opts, &ctx));
	map = posting(_metadata, NUMBERS(ctx, name, .capacity = 2));
	put_items(_metadata, map, 10);
	ASSERT_OK(stage_buf_alloc(ctx, 8, NULL, &tensor.buf));
	tensor.data = stage_buf_data(tensor.buf);
	*(int64_t *)tensor.data = 10;
	ASSERT_EQ(2, stage_size(map));
	steps->ready++;
	WAIT_UNTIL(steps->go);
	ASSERT_OK(stage_put(map, 10, &tensor, 1, NULL));
	stage_buf_release(tensor.buf);
	ASSERT_OK(stage_put_batch(map, keys, 2, &column, 1, NULL, NULL));
	if (ending == CLOSE_HANDLE) {
		stage_map_close(map);
		child_linger(&steps->queued);
	}
	end_as(_metadata, ending, ctx, map);
}

TEST(a_server_that_is_silent_for_the_whole_of_an_end_stores_the_puts_later)
{
	struct steps *steps = SHARED(struct steps);
	pid_t pids[FLUSH_AND_DIE];
	struct rig rig;

	rig_open(_metadata, &rig, true, NULL);
	for (int ending = 0; ending < FLUSH_AND_DIE; ending++)
		if (!(pids[ending] = child_fork(_metadata)))
			outlast_and_end(_metadata, &rig, ending, steps);
	WAIT_UNTIL(steps->ready == FLUSH_AND_DIE);
	child_stop(_metadata, rig.server);
	steps->go = 1;
	child_wait(_metadata, pids[CLOSE_CONTEXT]);
	child_wait(_metadata, pids[EXIT]);
	WAIT_UNTIL(steps->queued);
	kill(rig.server, SIGCONT);
	for (char name[] = "a"; name[0] < 'a' + FLUSH_AND_DIE; name[0]++) {
		struct stage_map *map = NUMBERS(rig.ctx, name, .capacity = 2);

		WAIT_UNTIL(stage_size(map) == 13);
		expect_items(_metadata, map, 10, NOWAIT);
		for (int64_t key = 10; key < 13; key++)
			EXPECT_EQ(key, number_pop(_metadata, map, key, NOWAIT));
	}
	child_kill(_metadata, pids[CLOSE_HANDLE]);
	rig_close(_metadata, &rig);
}

TEST_F(posted, a_stopped_or_killed_producer_leaves_no_gap)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 50);
	_Atomic int64_t *queued = SHARED(_Atomic int64_t);
	pid_t pid = child_fork(_metadata);
	struct stage_tuple *tuple;
	int64_t key = 0;

	if (!pid) {
		map = posting(_metadata, find(_metadata, rig_connect(_metadata, &self->rig)));
		for (int ret;; *queued += !ret)
			ASSERT_TRUE(!(ret = put_item(map, *queued, NULL)) || ret == -EINTR);
	}
	for (int round = 0; round < 3; round++) {
		WAIT_UNTIL(*queued > key + 50 && stage_size(map) == 50);
		child_stop(_metadata, pid);
		for (int i = 0; i < 50; i++, key++) {
			ASSERT_OK(stage_popitem(map, NULL, &tuple));
			expect_item(_metadata, tuple, key);
		}
		kill(pid, SIGCONT);
	}
	child_kill(_metadata, pid);
	WAIT_UNTIL(map_stats(_metadata, map).handles == 1);
	for (; !stage_popitem(map, NOWAIT, &tuple); key++)
		expect_item(_metadata, tuple, key);
	EXPECT_LE(key, *queued + 1);
}

TEST(a_dead_server_is_reported_with_the_first_key_unanswered)
{
	struct stage_map *map;
	struct rig rig;

	rig_open(_metadata, &rig, true, NULL);
	map = POSTING(rig.ctx);
	put_items(_metadata, map, 3);
	ASSERT_OK(stage_flush(map, NULL));
	child_stop(_metadata, rig.server);
	for (int64_t key = 10; key < 15; key++)
		ASSERT_OK(stage_put(map, key, &NUMBER(key), 1, NULL));
	EXPECT_EQ(-ETIMEDOUT, stage_flush(map, SOON));
	rig_kill_server(_metadata, &rig);
	EXPECT_ERROR(-ECONNRESET, "5 posted puts unanswered", stage_flush(map, NULL));
	expect_late(_metadata, 10);
	EXPECT_EQ(-ECONNRESET, put_item(map, 20, NULL));
	rig_close(_metadata, &rig);
}

TEST_F(posted, a_forked_child_neither_posts_nor_flushes)
{
	struct stage_map *map = POSTING(self->rig.ctx, .capacity = 1);
	pid_t pid;

	put_items(_metadata, map, 3);
	pid = child_fork(_metadata);
	if (!pid) {
		ASSERT_EQ(-EBADF, put_item(map, 3, NULL));
		ASSERT_EQ(-EBADF, stage_flush(map, NULL));
		ASSERT_EQ(-EBADF, stage_size(map));
		stage_close(self->rig.ctx);
		child_exit();
	}
	child_wait(_metadata, pid);
	EXPECT_EQ(1, stage_size(map));
}

TEST_F(tight, a_put_that_waits_for_memory_is_not_lost_to_a_full_pool)
{
	struct stage_map *map = POSTING(self->rig.ctx);
	int64_t nr = 0;
	int ret;

	while (!(ret = stage_put(map, nr, &ZEROS(60), 1, OPTS(.flags = STAGE_WAIT, .deadline = 1))))
		nr++;
	EXPECT_EQ(-ETIMEDOUT, ret);
	EXPECT_EQ(STAGE_NOT_LATE, stage_late_error(NULL));
	EXPECT_EQ(0, stage_flush(map, NULL));
	EXPECT_EQ(nr, stage_size(map));
	EXPECT_GT(3 << 19, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(tight, an_idle_handle_keeps_no_large_buffer)
{
	struct stage_map *map = POSTING(self->rig.ctx);
	struct stage_tuple *tuple;

	for (int64_t key = 0; key < 4; key++) {
		struct stage_tensor tensor = { STAGE_SHAPE(80000), .dtype = STAGE_INT64 };

		ASSERT_OK(stage_buf_alloc(self->rig.ctx, 640000, OPTS(STAGE_WAIT), &tensor.buf));
		tensor.data = stage_buf_data(tensor.buf);
		ASSERT_OK(stage_put(map, key, &tensor, 1, NULL));
		stage_buf_release(tensor.buf);
		ASSERT_OK(stage_pop(map, key, NULL, &tuple));
		stage_tuple_release(tuple);
	}
}

TEST_F(tight, many_idle_handles_do_not_fill_the_pool)
{
	for (int64_t key = 0; key < 40; key++) {
		struct stage_map *map = POSTING(self->rig.ctx);

		ASSERT_OK(stage_put(map, key, &ZEROS(8192), 1, OPTS(STAGE_WAIT)));
		EXPECT_EQ(0, number_pop(_metadata, map, key, NULL));
	}
}

TEST_HARNESS_MAIN
