/* Tuples that go back to a full pool, from contexts whose payloads have to be copied there. */
#include "net/pair.h"
#include "support/process.h"

#define CTX   (self->pair.ctx)
#define LIMIT (8 * MIB)
/* Within the eighth by which returns may pass the limit, and beyond it. */
#define SMALL	 (MIB / 4)
#define LARGE	 (2 * MIB)
#define LEASED	 3
#define MAX_FILL 64

FIXTURE(returns)
{
	struct pair pair;
	struct stage_map *local, *remote;
	struct stage_ring *ring;
	struct stage_buf *fill[MAX_FILL];
	unsigned int nr_fill;
};

ON_EACH_CARRIER(returns);

FIXTURE_VARIANT_ADD(returns, local){ NULL };

FIXTURE_SETUP(returns)
{
	struct pair *pair = &self->pair;

	pair_begin(_metadata, pair, variant->scheme);
	if (variant->scheme) {
		pair_host(_metadata, pair, OPEN(.pool_limit = LIMIT));
	} else {
		endpoint_make_up(pair->url, sizeof(pair->url));
		ASSERT_OK(stage_open(pair->url,
				     OPEN(.flags = STAGE_OPEN_LISTEN, .pool_limit = LIMIT),
				     &pair->host));
	}
	CTX = pair_connect(_metadata, pair,
			   OPEN(.flags = variant->scheme ? 0 : STAGE_OPEN_RECONNECT,
				.grace = scaled(5 * STAGE_SEC)));
	self->local = BYTES(pair->host, "m");
	self->remote = BYTES(CTX, "m");
	self->ring = ring_new(_metadata, CTX, 8);
}

static void release_fill(FIXTURE_DATA(returns) *self)
{
	while (self->nr_fill)
		stage_buf_release(self->fill[--self->nr_fill]);
}

FIXTURE_TEARDOWN(returns)
{
	release_fill(self);
	pair_end(_metadata, &self->pair);
}

/* Queues the return of a key that has been popped, once the pool has let go of it. */
static void queue_return(TH_CASE, FIXTURE_DATA(returns) *self, int64_t key, size_t size)
{
	struct stage_tuple *tuple;

	ASSERT_OK(bytes_put(self->local, key, size, NULL));
	ASSERT_OK(stage_pop(self->remote, key, NULL, &tuple));
	ASSERT_OK(stage_prep_return(ring_sqe(_metadata, self->ring, key), self->remote, tuple));
	stage_tuple_release(tuple);
}

static void queue_ack(TH_CASE, FIXTURE_DATA(returns) *self, size_t size)
{
	struct stage_tuple *tuple;

	ASSERT_OK(bytes_put(self->local, LEASED, size, NULL));
	ASSERT_OK(stage_lease(self->remote, LEASED, NULL, &tuple));
	ASSERT_OK(stage_prep_ack(ring_sqe(_metadata, self->ring, LEASED), self->remote,
				 tuple->token));
	stage_tuple_release(tuple);
}

/* First waits until what was popped is free, which leaves the @kept bytes of a lease. */
static void fill_pool(TH_CASE, FIXTURE_DATA(returns) *self, uint64_t kept)
{
	WAIT_UNTIL(pool_stats(_metadata, self->pair.host).in_use < kept + SMALL);
	for (size_t size = LIMIT; size >= 64; size /= 2)
		while (self->nr_fill < MAX_FILL &&
		       !stage_buf_alloc(self->pair.host, size, NULL, &self->fill[self->nr_fill]))
			self->nr_fill++;
}

TEST_F(returns, pass_the_limit_before_the_context_closes)
{
	queue_return(_metadata, self, 1, SMALL);
	queue_return(_metadata, self, 2, 1000);
	fill_pool(_metadata, self, 0);
	ASSERT_OK(stage_ring_submit(self->ring));
	stage_close(CTX);
	CTX = NULL;
	ASSERT_EQ(2, stage_size(self->local));
	bytes_pop(_metadata, self->local, 1, SMALL);
	bytes_pop(_metadata, self->local, 2, 1000);
}

TEST_F(returns, one_that_must_wait_outlasts_a_cancel_of_all_and_its_handle)
{
	queue_return(_metadata, self, 1, LARGE);
	fill_pool(_metadata, self, 0);
	ASSERT_OK(stage_ring_cancel_all(self->ring, 2));
	ASSERT_OK(stage_ring_submit(self->ring));
	stage_map_close(self->remote);
	EXPECT_EQ(2, ring_reap(_metadata, self->ring).user_data);
	/* The context's other calls go on meanwhile. */
	EXPECT_GE(LIMIT, pool_stats(_metadata, CTX).in_use);
	release_fill(self);
	EXPECT_CQE(self->ring, 1, 0);
	EXPECT_EQ(1, map_stats(_metadata, self->local).handles);
	ASSERT_EQ(1, stage_size(self->local));
	bytes_pop(_metadata, self->local, 1, LARGE);
}

TEST_F(returns, one_that_must_wait_lets_the_ack_pass_that_makes_room)
{
	queue_return(_metadata, self, 1, LARGE);
	queue_ack(_metadata, self, LARGE);
	fill_pool(_metadata, self, LARGE);
	EXPECT_CQE(self->ring, LEASED, 0);
	EXPECT_CQE(self->ring, 1, 0);
	bytes_pop(_metadata, self->local, 1, LARGE);
}

TEST_F(returns, none_is_lost_behind_a_put_that_waits_for_memory)
{
	struct stage_tensor tensor = { rig_zeros, STAGE_SHAPE(4000), .dtype = STAGE_UINT8 };
	struct stage_sqe *put = ring_sqe(_metadata, self->ring, 2);

	ASSERT_OK(stage_prep_put(put, self->remote, 2, &tensor, 1, NULL));
	put->flags |= STAGE_SQE_WAIT;
	queue_return(_metadata, self, 1, SMALL);
	queue_ack(_metadata, self, 8);
	fill_pool(_metadata, self, 0);
	ASSERT_OK(stage_ring_submit(self->ring));
	stage_map_close(self->remote);
	release_fill(self);
	for (int i = 0; i < 3; i++) {
		struct stage_cqe cqe = ring_reap(_metadata, self->ring);

		if (cqe.user_data != 2)
			EXPECT_EQ(0, cqe.res);
	}
	EXPECT_EQ(0, stage_contains(self->local, LEASED));
	ASSERT_EQ(1, stage_contains(self->local, 1));
	bytes_pop(_metadata, self->local, 1, SMALL);
}

TEST_HARNESS_MAIN
