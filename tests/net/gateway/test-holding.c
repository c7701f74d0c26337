/* A full map holds a remote producer back, and its payloads stay with it. */
#include <pthread.h>

#include "net/pair.h"

#define NR   48
#define SIZE (MIB / 2)
/* The map's two keys and the gateway's window, with a little for records. */
#define BOUND (2 * SIZE + 8 * MIB + SIZE)

FIXTURE(full)
{
	struct pair pair;
	struct stage_map *local, *remote;
	struct stage_ring *ring;
};

ON_EACH_CARRIER(full);

FIXTURE_SETUP(full)
{
	pair_begin(_metadata, &self->pair, variant->scheme);
	pair_host(_metadata, &self->pair, NULL);
	self->pair.ctx = pair_connect(_metadata, &self->pair, NULL);
	self->local = BYTES(self->pair.host, "m", .capacity = 2);
	self->remote = BYTES(self->pair.ctx, "m", .capacity = 2);
	self->ring = ring_new(_metadata, self->pair.ctx, 2 * NR);
}

/* Whatever became of the puts, all memory comes back. */
FIXTURE_TEARDOWN(full)
{
	stage_close(self->pair.ctx);
	self->pair.ctx = NULL;
	stage_clear(self->local);
	WAIT_UNTIL(!pool_stats(_metadata, self->pair.host).in_use);
	pair_end(_metadata, &self->pair);
}

/* Puts keys 0 to NR - 1, of which two fit. A request behind them shows that all were judged. */
static void flood(TH_CASE, FIXTURE_DATA(full) *self, bool any_key, const struct stage_opts *opts)
{
	for (int64_t key = 0; key < NR; key++)
		bytes_queue(_metadata, self->ring, self->remote, key, SIZE, any_key, opts);
	EXPECT_CQE(self->ring, 0, 0);
	EXPECT_CQE(self->ring, 1, 0);
	EXPECT_EQ(2, stage_size(self->remote));
	EXPECT_GE(BOUND, pool_stats(_metadata, self->pair.host).in_use);
	EXPECT_EQ(NR - 2, map_stats(_metadata, self->local).parked_puts);
}

#define FLOOD(any_key, opts) flood(_metadata, self, any_key, opts)

/* In any order. */
static void expect_all(TH_CASE, struct stage_ring *ring, int nr, int res)
{
	while (nr--)
		EXPECT_EQ(res, ring_reap(_metadata, ring).res);
}

TEST_F(full, server_stays_small_and_the_order_holds)
{
	FLOOD(true, NULL);
	bytes_queue(_metadata, self->ring, self->remote, NR, 8, true, NOWAIT);
	EXPECT_CQE(self->ring, NR, -EAGAIN);
	/* Even a put that needs no memory waits its turn. */
	bytes_queue(_metadata, self->ring, self->remote, NR, 8, true, NULL);
	ASSERT_OK(stage_ring_submit(self->ring));
	for (int64_t key = 0; key <= NR; key++) {
		struct stage_tuple *tuple;

		ASSERT_OK(stage_popitem(self->local, NULL, &tuple));
		bytes_expect(_metadata, &tuple->tensors[0], key < NR ? SIZE : 8, key);
		stage_tuple_release(tuple);
		EXPECT_GE(BOUND + 2 * SIZE, pool_stats(_metadata, self->pair.host).in_use);
	}
	expect_all(_metadata, self->ring, NR - 1, 0);
}

TEST_F(full, other_requests_pass)
{
	struct stage_map *other = BYTES(self->pair.ctx, "other");

	FLOOD(false, NULL);
	ASSERT_OK(bytes_put(other, 1, 8 * MIB, NULL));
	bytes_pop(_metadata, other, 1, 8 * MIB);
	EXPECT_EQ(-EAGAIN, bytes_put(self->remote, NR, SIZE, NOWAIT));
	bytes_pop(_metadata, self->remote, 0, SIZE);
	EXPECT_CQE(self->ring, 2, 0);
}

TEST_F(full, demand_reaches_a_held_put_and_no_other)
{
	FLOOD(false, NULL);
	bytes_pop(_metadata, self->local, NR - 1, SIZE);
	EXPECT_CQE(self->ring, NR - 1, 0);
	bytes_pop(_metadata, self->remote, NR - 5, SIZE);
	EXPECT_CQE(self->ring, NR - 5, 0);
	EXPECT_EQ(-ETIMEDOUT,
		  stage_pop(self->local, 999, OPTS(.deadline = stage_deadline(60 * STAGE_MSEC)),
			    &(struct stage_tuple *){ NULL }));
	EXPECT_GE(BOUND, pool_stats(_metadata, self->pair.host).in_use);
}

TEST_F(full, demand_reaches_a_held_put_among_many_reads)
{
	struct stage_ring *reads = ring_new(_metadata, self->pair.host, 256);

	FLOOD(false, NULL);
	for (int64_t key = NR + 200; key >= NR - 1; key--)
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, reads, key), self->local, key, NULL));
	EXPECT_CQE(reads, NR - 1, 0);
	EXPECT_CQE(self->ring, NR - 1, 0);
	stage_ring_free(reads);
}

TEST_F(full, held_puts_count_against_the_pool)
{
	struct stage_ring *ring = ring_new(_metadata, self->pair.ctx, 4096);
	uint64_t before;

	FLOOD(false, NULL);
	before = pool_stats(_metadata, self->pair.host).in_use;
	for (int64_t key = NR; key < NR + 4096; key++)
		bytes_queue(_metadata, ring, self->remote, key, 4096, false, NULL);
	ASSERT_OK(stage_ring_submit(ring));
	EXPECT_EQ(2, stage_size(self->remote));
	/* All but the link's first 4 MiB. */
	EXPECT_LE(before + 12 * MIB, pool_stats(_metadata, self->pair.host).in_use);
}

TEST_F(full, cancel_reaches_held_puts)
{
	struct stage_cqe cqe;

	FLOOD(false, NULL);
	ASSERT_OK(stage_ring_cancel(self->ring, NR - 2, 100));
	EXPECT_CQE(self->ring, NR - 2, -ECANCELED);
	EXPECT_CQE(self->ring, 100, 1);
	ASSERT_OK(stage_ring_cancel_all(self->ring, 101));
	expect_all(_metadata, self->ring, NR - 3, -ECANCELED);
	cqe = ring_reap(_metadata, self->ring);
	EXPECT_EQ(101, cqe.user_data);
	EXPECT_EQ(NR - 3, cqe.res);

	/* The payloads that never moved have not put the link out of step. */
	ASSERT_OK(stage_clear(self->remote));
	ASSERT_OK(bytes_put(self->remote, 7, SIZE, NULL));
	bytes_pop(_metadata, self->local, 7, SIZE);
}

TEST_F(full, deadline_reaches_held_puts)
{
	FLOOD(false, NULL);
	EXPECT_ERROR(-ETIMEDOUT, "map \"m\"",
		     bytes_put(self->remote, NR, SIZE,
			       OPTS(.deadline = stage_deadline(20 * STAGE_MSEC))));
	EXPECT_EQ(-ETIMEDOUT, bytes_put(self->remote, NR, 5000, OPTS(.deadline = 1)));
}

/* Under ucx:// they have not begun to move, and under tls:// they are stopped. */
TEST_F(full, timed_put_leaves_no_payload_behind)
{
	uint64_t before;

	for (int64_t key = 0; key < 2; key++)
		ASSERT_OK(bytes_put(self->remote, key, 8, NULL));
	before = pool_stats(_metadata, self->pair.host).peak;
	EXPECT_EQ(-ETIMEDOUT, bytes_put(self->remote, 2, 2 * MIB,
					OPTS(.deadline = stage_deadline(50 * STAGE_MSEC))));
	if (strcmp(variant->scheme, "ucx") == 0)
		EXPECT_GT(before + MIB, pool_stats(_metadata, self->pair.host).peak);
	WAIT_UNTIL(pool_stats(_metadata, self->pair.host).in_use < MIB);
}

TEST_F(full, own_finish_admits_held_puts)
{
	FLOOD(false, NULL);
	ASSERT_OK(stage_finish(self->remote));
	expect_all(_metadata, self->ring, NR - 2, 0);
	EXPECT_EQ(NR, stage_size(self->local));
}

TEST_F(full, anothers_finish_admits_held_puts)
{
	FLOOD(false, NULL);
	ASSERT_OK(stage_finish(self->local));
	for (int64_t key = 0; key < NR; key++)
		bytes_pop(_metadata, self->local, key, SIZE);
	expect_all(_metadata, self->ring, NR - 2, 0);
}

TEST_F(full, abort_fails_held_puts)
{
	FLOOD(false, NULL);
	ASSERT_OK(stage_abort(self->local, "enough"));
	expect_all(_metadata, self->ring, NR - 2, -ECONNABORTED);
}

TEST_F(full, closing_the_handle_cancels_held_puts)
{
	FLOOD(false, NULL);
	stage_map_close(self->remote);
	expect_all(_metadata, self->ring, NR - 2, -ECANCELED);
	EXPECT_EQ(2, stage_size(self->local));
}

FIXTURE(tight)
{
	struct pair pair;
};

ON_EACH_CARRIER(tight);

FIXTURE_SETUP(tight)
{
	pair_begin(_metadata, &self->pair, variant->scheme);
	pair_host(_metadata, &self->pair, OPEN(.pool_limit = 4 * MIB));
	self->pair.ctx = pair_connect(_metadata, &self->pair, NULL);
}

FIXTURE_TEARDOWN(tight)
{
	pair_end(_metadata, &self->pair);
}

static void *put_large(void *map)
{
	return (void *)(intptr_t)bytes_put(map, 1, 3 * MIB, OPTS(.flags = STAGE_WAIT));
}

/* The host never leaves room for it, unless the server holds the host back. */
TEST_F(tight, remote_put_gets_its_turn_for_memory)
{
	struct stage_map *map = BYTES(self->pair.ctx, "m");
	struct stage_buf *bufs[3];
	pthread_t thread;
	void *ret;

	for (size_t i = 0; i < ARRAY_SIZE(bufs); i++)
		ASSERT_OK(stage_buf_alloc(self->pair.host, MIB, NULL, &bufs[i]));
	ASSERT_EQ(0, pthread_create(&thread, NULL, put_large, map));
	WAIT_UNTIL(pool_stats(_metadata, self->pair.host).parked);
	for (size_t i = 0; pthread_tryjoin_np(thread, &ret); i = (i + 1) % ARRAY_SIZE(bufs)) {
		stage_buf_release(bufs[i]);
		bufs[i] = NULL;
		stage_buf_alloc(self->pair.host, MIB,
				OPTS(.flags = STAGE_WAIT, .deadline = stage_deadline(STAGE_MSEC)),
				&bufs[i]);
	}
	EXPECT_EQ(0, (intptr_t)ret);
	bytes_pop(_metadata, map, 1, 3 * MIB);
	for (size_t i = 0; i < ARRAY_SIZE(bufs); i++)
		stage_buf_release(bufs[i]);
}

static int put_small(struct stage_map *map, int64_t key, bool as_batch, uint64_t deadline)
{
	const struct stage_opts opts = { sizeof(opts), .flags = STAGE_WAIT, .deadline = deadline };
	const struct stage_column column = { { STAGE_SHAPE(1, 1), .dtype = STAGE_UINT8,
					       .data = "x" } };

	return as_batch ? stage_put_batch(map, &key, 1, &column, 1, &opts, NULL) :
			  bytes_put(map, key, STAGE_MAX_INLINE, &opts);
}

static void *put_small_for_ever(void *map)
{
	return (void *)(intptr_t)put_small(map, -1, false, 0);
}

static void *put_batch_for_ever(void *map)
{
	return (void *)(intptr_t)put_small(map, -1, true, 0);
}

/* Each try that finds the pool full counts as a refusal. */
static void expect_to_park(TH_CASE, struct stage_ctx *host, struct stage_ctx *ctx, bool as_batch)
{
	struct stage_map *own = BYTES(host, "filler"), *map = BYTES(ctx, "m");
	uint64_t refusals;
	pthread_t thread;
	int64_t nr = 0;
	void *ret;

	/* The last batch takes the pool past its limit. */
	while (!put_small(own, nr, false, 1) || !put_small(own, nr, true, 1))
		nr++;
	refusals = pool_stats(_metadata, host).refusals;
	EXPECT_ERROR(-ETIMEDOUT, "pool",
		     put_small(map, -1, as_batch, stage_deadline(50 * STAGE_MSEC)));
	EXPECT_GE(refusals + 6, pool_stats(_metadata, host).refusals);
	ASSERT_EQ(0, stage_size(map));

	ASSERT_EQ(0, pthread_create(&thread, NULL,
				    as_batch ? put_batch_for_ever : put_small_for_ever, map));
	WAIT_UNTIL(pool_stats(_metadata, host).parked);
	ASSERT_OK(stage_clear(own));
	pthread_join(thread, &ret);
	EXPECT_EQ(0, (intptr_t)ret);
	EXPECT_EQ(1, stage_size(map));
	ASSERT_OK(stage_clear(map));
	stage_map_close(map);
	stage_map_close(own);
}

TEST_F(tight, put_without_payloads_parks_for_memory)
{
	struct stage_ctx *host = self->pair.host, *near;

	ASSERT_OK(stage_open(stage_endpoint(host), OPEN(.flags = STAGE_OPEN_RECONNECT), &near));
	for (int as_batch = 0; as_batch < 2; as_batch++) {
		expect_to_park(_metadata, host, self->pair.ctx, as_batch);
		expect_to_park(_metadata, host, near, as_batch);
	}
	stage_close(near);
}

TEST_HARNESS_MAIN
