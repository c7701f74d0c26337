/* A hosting thread's batch of pops, and the puts that wait in another context's ring. */
#include "client/ring/ring.h"
#include "server/maps.h"
#include "server/ring/submit.h"
#include "server/sched/lock.h"
#include "server/sched/poll.h"
#include "server/sched/thread.h"
#include "support/rig.h"

#define BATCH 64

/* The server's thread is stopped, so only the host's calls serve the writer's ring. */
FIXTURE(pairs)
{
	struct rig rig;
	struct server *server;
	struct stage_ctx *far;
	struct stage_map *map, *far_map, *far_other;
	struct stage_ring *reader, *writer, *second;
	struct server_ring *served;
};

FIXTURE_VARIANT(pairs)
{
	bool by_key;
	uint32_t flags;
};

FIXTURE_VARIANT_ADD(pairs, by_key){ .by_key = true };
FIXTURE_VARIANT_ADD(pairs, next_key){ 0 };
FIXTURE_VARIANT_ADD(pairs, least_key){ .flags = STAGE_MAP_ORDERED };

FIXTURE_SETUP(pairs)
{
	rig_open(_metadata, &self->rig, false, NULL);
	self->server = self->rig.ctx->conn->server;
	self->far = rig_connect(_metadata, &self->rig);
	self->map = NUMBERS(self->rig.ctx, "m", .flags = variant->flags);
	self->far_map = NUMBERS(self->far, "m", .flags = variant->flags);
	self->far_other = NUMBERS(self->far, "other");
	self->reader = ring_new(_metadata, self->rig.ctx, 2 * BATCH);
	self->writer = ring_new(_metadata, self->far, 4 * BATCH);
	self->second = ring_new(_metadata, self->far, BATCH);
	server_thread_stop(self->server);
	self->served = id_table_get(&self->server->rings, self->writer->layout.id);
}

FIXTURE_TEARDOWN(pairs)
{
	rig_close(_metadata, &self->rig);
	stage_close(self->far);
}

static void queue_puts_on(TH_CASE, struct stage_ring *ring, struct stage_map *map, int64_t first,
			  int64_t end)
{
	for (int64_t key = first; key < end; key++)
		ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, key), map, key, &NUMBER(~key), 1,
					 NULL));
	ASSERT_OK(stage_ring_submit(ring));
}

static void queue_puts(TH_CASE, FIXTURE_DATA(pairs) *self, struct stage_map *map, int64_t first,
		       int64_t end)
{
	queue_puts_on(_metadata, self->writer, map, first, end);
}

static void pop_batch(TH_CASE, FIXTURE_DATA(pairs) *self, bool by_key, int64_t first)
{
	for (int64_t key = first; key < first + BATCH; key++) {
		struct stage_sqe *sqe = ring_sqe(_metadata, self->reader, key);

		ASSERT_OK(by_key ? stage_prep_pop(sqe, self->map, key, NULL) :
				   stage_prep_popitem(sqe, self->map, NULL));
	}
	server_lock(self->server);
	self->server->polling.standing_by = true;
	poll_ring_rang(self->served);
	server_unlock(self->server);
	ASSERT_OK(stage_ring_submit(self->reader));
}

static void expect_keys(TH_CASE, struct stage_ring *ring, int64_t first, int64_t end)
{
	for (int64_t key = first; key < end; key++, stage_ring_cqe_seen(ring)) {
		const struct stage_cqe *cqe = stage_ring_peek_cqe(ring);
		struct stage_tensor tensor;

		ASSERT_TRUE(cqe);
		ASSERT_EQ(key, (int64_t)cqe->user_data);
		ASSERT_EQ(key, cqe->key);
		ASSERT_EQ(1, stage_cqe_view(ring, cqe, &tensor, 1));
		ASSERT_EQ(~key, *(int64_t *)tensor.data);
	}
	EXPECT_NULL(stage_ring_peek_cqe(ring));
}

TEST_F(pairs, pass_through_the_map_and_are_counted)
{
	struct stage_map_stats stats;

	queue_puts(_metadata, self, self->far_map, 0, BATCH);
	pop_batch(_metadata, self, variant->by_key, 0);
	expect_keys(_metadata, self->reader, 0, BATCH);
	for (int key = 0; key < BATCH; key++)
		EXPECT_CQE(self->writer, key, 0);
	EXPECT_EQ(0, self->reader->server_ring->nr_touched);
	EXPECT_EQ(BATCH, self->reader->server_ring->submitted);
	stats = map_stats(_metadata, self->map);
	EXPECT_EQ(1, stats.peak_keys);
	EXPECT_EQ(BATCH, stats.puts);
	EXPECT_EQ(BATCH, stats.pops);
	EXPECT_EQ(0, stats.keys + stats.bytes);
}

TEST_F(pairs, come_after_stored_keys_and_parked_pops)
{
	for (int64_t key = 0; key < 5; key++)
		ASSERT_OK(stage_put(self->map, key, &NUMBER(~key), 1, NULL));
	queue_puts(_metadata, self, self->far_map, 5, BATCH - 5);
	pop_batch(_metadata, self, variant->by_key, 0);
	expect_keys(_metadata, self->reader, 0, BATCH - 5);

	queue_puts(_metadata, self, self->far_map, BATCH - 5, 2L * BATCH);
	pop_batch(_metadata, self, variant->by_key, BATCH);
	expect_keys(_metadata, self->reader, BATCH - 5, 2L * BATCH);
}

TEST_F(pairs, take_no_put_of_another_map_or_of_a_key_that_is_there)
{
	ASSERT_OK(stage_put(self->map, BATCH, &NUMBER(~BATCH), 1, NULL));
	queue_puts(_metadata, self, self->far_other, 0, 1);
	queue_puts(_metadata, self, self->far_map, BATCH, BATCH + 1);
	queue_puts(_metadata, self, self->far_map, 1, 2);
	pop_batch(_metadata, self, true, 0);
	expect_keys(_metadata, self->reader, 1, 2);
	EXPECT_CQE(self->writer, 0, 0);
	EXPECT_CQE(self->writer, BATCH, -EEXIST);
	EXPECT_CQE(self->writer, 1, 0);
}

TEST_F(pairs, go_back_in_order_if_given_up)
{
	queue_puts(_metadata, self, self->far_map, 0, BATCH);
	pop_batch(_metadata, self, variant->by_key, 0);
	ASSERT_OK(stage_put(self->map, BATCH, &NUMBER(~BATCH), 1, NULL));
	ASSERT_OK(ring_give_up_all(self->reader));
	ASSERT_OK(ring_drain(self->reader, (struct patience){ 0 }));
	pop_batch(_metadata, self, false, 0);
	expect_keys(_metadata, self->reader, 0, BATCH);
	EXPECT_EQ(1, stage_size(self->map));
}

TEST_F(pairs, leave_further_puts_in_the_map)
{
	queue_puts(_metadata, self, self->far_map, 0, 3L * BATCH);
	for (int64_t first = 0; first < 3L * BATCH; first += BATCH) {
		pop_batch(_metadata, self, variant->by_key, first);
		expect_keys(_metadata, self->reader, first, first + BATCH);
		EXPECT_FALSE(ring_has_work(self->served));
	}
}

/* Queues a batch on each of two rings, and pops the first. Returns the second ring. */
static struct server_ring *pop_one_of_two(TH_CASE, FIXTURE_DATA(pairs) *self, bool by_key)
{
	struct server_ring *second = id_table_get(&self->server->rings, self->second->layout.id);

	queue_puts(_metadata, self, self->far_map, 0, BATCH);
	queue_puts_on(_metadata, self->second, self->far_map, BATCH, 2L * BATCH);
	server_lock(self->server);
	poll_ring_rang(self->served);
	poll_ring_rang(second);
	server_unlock(self->server);
	pop_batch(_metadata, self, by_key, 0);
	expect_keys(_metadata, self->reader, 0, BATCH);
	EXPECT_TRUE(ring_has_work(second));
	return second;
}

TEST_F(pairs, keep_a_second_rings_puts_for_the_next_pops)
{
	pop_one_of_two(_metadata, self, variant->by_key);
	pop_batch(_metadata, self, variant->by_key, BATCH);
	expect_keys(_metadata, self->reader, BATCH, 2L * BATCH);
	EXPECT_EQ(2 * BATCH, map_stats(_metadata, self->map).puts);
}

TEST_F(pairs, let_those_puts_in_when_the_host_asks_for_anything_else)
{
	struct server_ring *second = pop_one_of_two(_metadata, self, variant->by_key);

	EXPECT_EQ(~BATCH, number_pop(_metadata, self->map, BATCH, NOWAIT));
	EXPECT_FALSE(ring_has_work(second));
	EXPECT_EQ(BATCH - 1, stage_size(self->map));
}

TEST_HARNESS_MAIN
