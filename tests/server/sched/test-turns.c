/* Whichever thread runs the engine, and whatever it puts off, every request is served. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/ring/ring.h"
#include "server/maps.h"
#include "server/ring/submit.h"
#include "server/sched/call.h"
#include "server/sched/lock.h"
#include "server/sched/poll.h"
#include "server/sched/thread.h"
#include "support/rig.h"

#define BATCH 128

FIXTURE(turns)
{
	struct rig rig;
};

FIXTURE_SETUP(turns)
{
	rig_open(_metadata, &self->rig, false, NULL);
}

FIXTURE_TEARDOWN(turns)
{
	rig_close(_metadata, &self->rig);
}

struct producer {
	struct __test_metadata *metadata;
	struct stage_ctx *ctx;
	pthread_t thread;
	int64_t first, nr;
};

static void *produce(void *arg)
{
	const struct producer *producer = arg;
	struct __test_metadata *_metadata = producer->metadata;
	struct stage_map *map = NUMBERS(producer->ctx, "m", .capacity = BATCH);
	struct stage_ring *ring = ring_new(_metadata, producer->ctx, BATCH);

	for (int64_t key = producer->first; key < producer->first + producer->nr;) {
		for (int i = 0; i < BATCH; i++, key++)
			ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 0), map, key,
						 &NUMBER(~key), 1, NULL));
		for (int i = 0; i < BATCH; i++)
			EXPECT_CQE(ring, 0, 0);
	}
	stage_ring_free(ring);
	return NULL;
}

static void start(struct producer *producer)
{
	struct __test_metadata *_metadata = producer->metadata;

	ASSERT_EQ(0, pthread_create(&producer->thread, NULL, produce, producer));
}

/* Batches are offered among the host's threads, and deferred for the other contexts. */
TEST_F(turns, batches_from_many_sides_all_arrive_once)
{
	const int64_t each = (int64_t)100 * BATCH;
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = BATCH);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, BATCH);
	struct producer producers[4];
	int64_t sum = 0, total = 4 * each;

	for (int i = 0; i < 4; i++) {
		struct stage_ctx *ctx = i % 2 ? rig_connect(_metadata, &self->rig) : self->rig.ctx;

		producers[i] = (struct producer){ _metadata, ctx, .first = i * each, .nr = each };
		start(&producers[i]);
	}
	for (int64_t done = 0; done < total; done += BATCH) {
		for (int i = 0; i < BATCH; i++)
			ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 0), map, NULL));
		for (int i = 0; i < BATCH; i++) {
			const struct stage_cqe *cqe;
			struct stage_tensor tensor;

			ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
			ASSERT_EQ(1, stage_cqe_view(ring, cqe, &tensor, 1));
			ASSERT_EQ(~cqe->key, *(int64_t *)tensor.data);
			sum += cqe->key;
			stage_ring_cqe_seen(ring);
		}
	}
	for (int i = 0; i < 4; i++) {
		pthread_join(producers[i].thread, NULL);
		if (i % 2)
			stage_close(producers[i].ctx);
	}
	EXPECT_EQ(total * (total - 1) / 2, sum);
	EXPECT_EQ(0, stage_size(map));
}

/* The host never waits here, and keeps the server's thread standing by. */
TEST_F(turns, a_busy_host_parks_a_deferred_batch_in_the_end)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = BATCH);
	struct producer producer = { _metadata, rig_connect(_metadata, &self->rig),
				     .nr = (int64_t)20 * BATCH };

	start(&producer);
	for (int64_t key = 0; key < producer.nr; key++) {
		while (key % BATCH == 0 && key + BATCH < producer.nr &&
		       map_stats(_metadata, map).parked_puts < BATCH)
			;
		ASSERT_EQ(~key, number_pop(_metadata, map, key, NULL));
	}
	pthread_join(producer.thread, NULL);
	stage_close(producer.ctx);
}

/* Makes room for one more put at each of its calls, which are a millisecond apart on its clock. */
static void play_steady_host(struct server *server, uint32_t ring_id)
{
	struct server_ring *ring = id_table_get(&server->rings, ring_id);

	for (uint64_t now = clock_now(); ring_has_work(ring); now += STAGE_MSEC) {
		server_lock(server);
		server->now = now;
		server->polling.standing_by = true;
		poll_ring_rang(ring);
		map_clear(&maps_find(server, "m")->map);
		server_end_call(server, false);
	}
}

TEST(a_slow_steady_host_does_not_hold_up_what_is_behind_a_batch)
{
	struct stage_ring *ring;
	struct stage_ctx *ctx;
	struct stage_map *map;
	struct stage_cqe cqe;
	struct rig rig;

	rig_open(_metadata, &rig, false, NULL);
	ctx = rig_connect(_metadata, &rig);
	map = NUMBERS(ctx, "m", .capacity = 1);
	ring = ring_new(_metadata, ctx, BATCH);
	server_thread_stop(rig.ctx->conn->server);
	for (int key = 0; key < BATCH; key++)
		ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 0), map, key, &NUMBER(0), 1,
					 NULL));
	ASSERT_OK(stage_ring_cancel_all(ring, 1));
	ASSERT_OK(stage_ring_submit(ring));
	play_steady_host(rig.ctx->conn->server, ring->layout.id);
	do
		cqe = ring_reap(_metadata, ring);
	while (!cqe.user_data);
	/* The batch was put off for ten calls, and no longer. */
	EXPECT_EQ(BATCH - 11, cqe.res);
	rig_close(_metadata, &rig);
	stage_close(ctx);
}

/* The thread that holds the lock last read the clock while the reader was alive. */
TEST(a_put_passes_a_reader_that_died_during_the_hold)
{
	struct stage_ring *ring;
	struct stage_map *map;
	struct server *server;
	struct stage_ctx *ctx;
	struct conn *conn;
	struct rig rig;
	pid_t reader;

	rig_open(_metadata, &rig, false, NULL);
	server = rig.ctx->conn->server;
	map = NUMBERS(rig.ctx, "m");
	reader = child_fork(_metadata);
	if (!reader)
		number_pop(_metadata, NUMBERS(rig_connect(_metadata, &rig), "m"), 1, NULL);
	WAIT_UNTIL(map_stats(_metadata, map).parked_reads);
	ctx = rig_connect(_metadata, &rig);
	ring = ring_new(_metadata, ctx, 1);
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 0), NUMBERS(ctx, "m"), 1, &NUMBER(7), 1,
				 NULL));

	server_lock(server);
	list_for_each(conn, &server->conns, link)
		conn->seen_alive = server_now(server);
	child_kill(_metadata, reader);
	ASSERT_OK(stage_ring_submit(ring));
	ring_serve(id_table_get(&server->rings, ring->layout.id), 1, false);
	EXPECT_EQ(1, maps_find(server, "m")->map.counts.slots);
	server_unlock(server);
	stage_close(ctx);
	rig_close(_metadata, &rig);
}

/* While it is set, this thread's next yield lasts past @deadline, and puts key 0 at its end. */
static __thread struct {
	struct stage_map *map;
	uint64_t deadline;
} long_yield;

int sched_yield(void)
{
	struct stage_map *map = long_yield.map;

	if (!map)
		return (int)syscall(SYS_sched_yield);
	long_yield.map = NULL;
	WAIT_UNTIL(deadline_passed(long_yield.deadline));
	return stage_put(map, 0, &NUMBER(0), 1, NULL);
}

TEST_F(turns, a_wait_that_ends_between_its_spin_and_its_sleep_hands_the_rings_back)
{
	struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);
	struct stage_map *map = NUMBERS(self->rig.ctx, "m"), *far = NUMBERS(ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 1);
	struct server *server = self->rig.ctx->conn->server;

	for (int round = 0; round < 5; round++) {
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 0), map, 0, NULL));
		do {
			/* Only then is there a ring to poll. */
			ASSERT_EQ(0, stage_size(far));
			ring->spin = (struct spin){ .crowded = true };
			long_yield.map = map;
			long_yield.deadline = stage_deadline(5 * STAGE_MSEC);
		} while (stage_ring_submit_and_wait(ring, 1, long_yield.deadline) == -ETIMEDOUT);
		EXPECT_NULL(load_relaxed(&server->polling.spinning_poller));
		EXPECT_CQE(ring, 0, 0);
	}
	stage_close(ctx);
}

static void *sleep_on_other_map(void *arg)
{
	const struct producer *sleeper = arg;
	struct __test_metadata *_metadata = sleeper->metadata;
	struct stage_map *other = NUMBERS(sleeper->ctx, "other");
	struct stage_tuple *tuple;
	int ret;

	/* Each new wait makes this thread the sleeping poller again, and each timeout ends that. */
	do
		ret = stage_pop(other, 0, OPTS(.deadline = stage_deadline(300000)), &tuple);
	while (ret == -ETIMEDOUT);
	EXPECT_EQ(-EPIPE, ret);
	return NULL;
}

TEST(others_are_served_while_a_thread_of_the_host_sleeps_and_wakes)
{
	struct producer sleeper = { _metadata };
	struct stage_ctx *ctx;
	struct stage_map *map;
	struct rig rig;

	rig_open(_metadata, &rig, false, STAGE_OPTS(stage_open_opts, .flags = STAGE_OPEN_NO_SPIN));
	sleeper.ctx = rig.ctx;
	ctx = rig_connect(_metadata, &rig);
	map = NUMBERS(ctx, "m");
	ASSERT_EQ(0, pthread_create(&sleeper.thread, NULL, sleep_on_other_map, &sleeper));
	for (int64_t key = 0; key < 5000; key++) {
		ASSERT_OK(stage_put(map, key, &NUMBER(~key), 1, NULL));
		ASSERT_EQ(~key, number_pop(_metadata, map, key, NULL));
	}
	ASSERT_OK(stage_finish(NUMBERS(ctx, "other")));
	pthread_join(sleeper.thread, NULL);
	stage_close(ctx);
	rig_close(_metadata, &rig);
}

/* Without a takeover, each of these calls would wait for two or three ticks. */
static void put_many(TH_CASE, struct stage_map *map)
{
	for (int64_t key = 0; key < 1000; key++)
		ASSERT_OK(stage_put(map, key, &NUMBER(0), 1, NULL));
}

/* This thread stops halfway through a wait, as one does in a signal handler. */
TEST_F(turns, others_are_served_while_the_sleeping_poller_is_held_up)
{
	struct server_ring *ring = ring_new(_metadata, self->rig.ctx, 1)->server_ring;
	struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);
	struct stage_map *map = NUMBERS(ctx, "m");

	while (server_poll_asleep(ring) < 0)
		ASSERT_EQ(0, stage_size(map));
	put_many(_metadata, map);
	server_end_poll_asleep(ring);
	EXPECT_EQ(1000, stage_size(map));
	stage_close(ctx);
}

TEST_F(turns, others_are_served_while_the_spinning_poller_is_held_up)
{
	struct server_ring *ring = ring_new(_metadata, self->rig.ctx, 1)->server_ring;
	struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);
	struct stage_map *map = NUMBERS(ctx, "m");

	while (!load_relaxed(&ring->server->polling.spinning_poller)) {
		ASSERT_EQ(0, stage_size(map));
		server_poll_others(ring);
	}
	put_many(_metadata, map);
	server_stop_polling(ring, false);
	EXPECT_EQ(1000, stage_size(map));
	stage_close(ctx);
}

#if CHECK_LOCKING
TEST_F_SIGNAL(turns, a_call_without_the_lock_is_caught, SIGABRT)
{
	maps_find(self->rig.ctx->conn->server, "m");
}
#endif

TEST_HARNESS_MAIN
