/*
 * No wake-up is lost. With spinning off no timer ever looks at a ring, so a single lost one hangs
 * the case. STAGE_TEST_HANDOFFS sets how many items each case hands over.
 */
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "support/rig.h"

enum layout {
	THREADS,       /* both sides in the hosting process */
	HOST_CONSUMES, /* the producer is another process */
	HOST_PRODUCES, /* the consumer is */
	THIRD_PROCESS, /* the server is neither */
};

struct stream {
	struct __test_metadata *metadata;
	struct stage_ctx *ctx;
	int64_t items;
	unsigned int window; /* 0 for blocking calls */
	bool computes;
};

FIXTURE(wakeups)
{
	struct rig rig;
};

FIXTURE_VARIANT(wakeups)
{
	enum layout layout;
	uint32_t flags;
};

FIXTURE_VARIANT_ADD(wakeups, threads){ THREADS, STAGE_OPEN_NO_SPIN };
FIXTURE_VARIANT_ADD(wakeups, host_consumes){ HOST_CONSUMES, STAGE_OPEN_NO_SPIN };
FIXTURE_VARIANT_ADD(wakeups, host_produces){ HOST_PRODUCES, STAGE_OPEN_NO_SPIN };
FIXTURE_VARIANT_ADD(wakeups, third_process){ THIRD_PROCESS, STAGE_OPEN_NO_SPIN };
/* Here the rings pass back and forth between the host and the server's thread. */
FIXTURE_VARIANT_ADD(wakeups, host_spins){ HOST_CONSUMES };

FIXTURE_SETUP(wakeups)
{
	rig_open(_metadata, &self->rig, variant->layout == THIRD_PROCESS,
		 STAGE_OPTS(stage_open_opts, .flags = variant->flags));
}

FIXTURE_TEARDOWN(wakeups)
{
	rig_close(_metadata, &self->rig);
}

static int64_t handoffs(int64_t by_default)
{
	const char *text = getenv("STAGE_TEST_HANDOFFS");

	return text ? strtoll(text, NULL, 10) : by_default;
}

/* Stays out of the library for an uneven time: mostly microseconds, now and then milliseconds. */
static void compute(const struct stream *stream, int64_t key)
{
	uint64_t noise = (uint64_t)key * 0x9e3779b97f4a7c15 >> 40, end;

	if (!stream->computes || noise % 8)
		return;
	end = stage_deadline(noise % 4096 ? noise % 20000 : 3 * STAGE_MSEC);
	while (stage_deadline(0) < end)
		;
}

static struct stage_map *stream_map(const struct stream *stream)
{
	struct __test_metadata *_metadata = stream->metadata;

	/* So small that each side keeps having to wait for the other. */
	return NUMBERS(stream->ctx, "stream", .capacity = 2);
}

static void produce_one(TH_CASE, struct stage_sqe *sqe, struct stage_map *map, int64_t key)
{
	ASSERT_OK(sqe ? stage_prep_put(sqe, map, key, &NUMBER(~key), 1, NULL) :
			stage_put(map, key, &NUMBER(~key), 1, NULL));
}

static void run_on_ring(const struct stream *stream, struct stage_map *map, bool consumer)
{
	struct __test_metadata *_metadata = stream->metadata;
	struct stage_ring *ring = ring_new(_metadata, stream->ctx, stream->window);
	const struct stage_cqe *cqe;
	struct stage_tensor tensor;
	struct stage_sqe *sqe;

	for (int64_t next = 0, done = 0; done < stream->items; done++) {
		for (; next < stream->items && (sqe = stage_ring_get_sqe(ring)); next++) {
			if (consumer)
				ASSERT_OK(stage_prep_pop(sqe, map, next, NULL));
			else
				produce_one(_metadata, sqe, map, next);
		}
		ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
		ASSERT_EQ(0, cqe->res);
		if (consumer) {
			ASSERT_EQ(1, stage_cqe_view(ring, cqe, &tensor, 1));
			ASSERT_EQ(~done, *(int64_t *)tensor.data);
			compute(stream, done);
		}
		stage_ring_cqe_seen(ring);
	}
}

static void run_side(const struct stream *stream, bool consumer)
{
	struct __test_metadata *_metadata = stream->metadata;
	struct stage_map *map = stream_map(stream);

	if (stream->window)
		run_on_ring(stream, map, consumer);
	for (int64_t key = 0; !stream->window && key < stream->items; key++) {
		if (!consumer) {
			produce_one(_metadata, NULL, map, key);
			continue;
		}
		ASSERT_EQ(~key, number_pop(_metadata, map, key, NULL));
		compute(stream, key);
	}
}

static void *produce_on_thread(void *stream)
{
	run_side(stream, false);
	return NULL;
}

static void run_stream(TH_CASE, struct rig *rig, enum layout layout, struct stream stream)
{
	bool child_consumes = layout == HOST_PRODUCES;
	pthread_t thread;
	pid_t child;

	stream.metadata = _metadata;
	stream.ctx = rig->ctx;
	if (layout == THREADS) {
		ASSERT_EQ(0, pthread_create(&thread, NULL, produce_on_thread, &stream));
		run_side(&stream, true);
		pthread_join(thread, NULL);
	} else if ((child = child_fork(_metadata))) {
		run_side(&stream, !child_consumes);
		child_wait(_metadata, child);
	} else {
		stream.ctx = rig_connect(_metadata, rig);
		run_side(&stream, child_consumes);
		child_exit();
	}
	EXPECT_EQ(stream.items, map_stats(_metadata, stream_map(&stream)).pops);
}

TEST_F_TIMEOUT(wakeups, blocking, 120)
{
	run_stream(_metadata, &self->rig, variant->layout,
		   (struct stream){ .items = handoffs(20000) });
}

TEST_F_TIMEOUT(wakeups, blocking_while_the_consumer_computes, 120)
{
	run_stream(_metadata, &self->rig, variant->layout,
		   (struct stream){ .items = handoffs(20000), .computes = true });
}

TEST_F_TIMEOUT(wakeups, batched, 120)
{
	run_stream(_metadata, &self->rig, variant->layout,
		   (struct stream){ .items = handoffs(300000), .window = 32 });
}

TEST_F_TIMEOUT(wakeups, batched_while_the_consumer_computes, 120)
{
	run_stream(_metadata, &self->rig, variant->layout,
		   (struct stream){ .items = handoffs(100000), .window = 32, .computes = true });
}

/* However busy it was, a host that never comes back must not strand the other processes. */
TEST(others_are_served_after_the_host_leaves)
{
	struct stream stream = { _metadata, .items = 50000, .window = 32 };
	struct rig rig;
	pid_t child;

	rig_open(_metadata, &rig, false, NULL);
	stream.ctx = rig.ctx;
	child = child_fork(_metadata);
	if (!child) {
		struct stage_map *map;

		stream.ctx = rig_connect(_metadata, &rig);
		run_side(&stream, false);
		map = NUMBERS(stream.ctx, "afterwards");
		for (int key = 0; key < 1000; key++)
			produce_one(_metadata, NULL, map, key);
		child_exit();
	}
	run_side(&stream, true);
	child_wait(_metadata, child);
	EXPECT_EQ(1000, stage_size(NUMBERS(rig.ctx, "afterwards")));
	rig_close(_metadata, &rig);
}

TEST(waiting_wakes_nobody)
{
	struct stage_ring_stats ring_stats = { sizeof(ring_stats) };
	struct stage_server_stats before, after;
	struct stage_ring *ring;
	struct rig rig;

	rig_open(_metadata, &rig, false, NULL);
	ring = ring_new(_metadata, rig.ctx, 1);
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 0), NUMBERS(rig.ctx, "m"), 1, NULL));
	before = server_stats(_metadata, rig.ctx);
	EXPECT_EQ(-ETIMEDOUT,
		  stage_ring_submit_and_wait(ring, 1, stage_deadline(300 * STAGE_MSEC)));
	after = server_stats(_metadata, rig.ctx);
	ASSERT_OK(stage_ring_stat(ring, &ring_stats));

	/* The server's thread may only now have started, and it ticks once a second. */
	EXPECT_GE(2 + (after.uptime - before.uptime) / STAGE_SEC, after.sleeps - before.sleeps);
	EXPECT_GE(2, ring_stats.sleeps);
	rig_close(_metadata, &rig);
}

TEST_HARNESS_MAIN
