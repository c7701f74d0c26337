/* However large a change to a map, no hold of the lock does more than a slice of it. */
#include <stdio.h>

#include "server/ring/park.h"
#include "slices.h"

/* Submits what is on self->ring, which must end the whole crowd with @res, a slice at a time. */
static void end_crowd_in_slices(TH_CASE, SLICES, int res)
{
	uint64_t ended;

	ring_expect_parked(_metadata, self->crowd);
	ended = ENDED;
	ASSERT_OK(stage_ring_submit(self->ring));
	for (bool more = true;; more = run_slice(self)) {
		ASSERT_GE(MOST, ENDED - ended);
		ended = ENDED;
		if (!more)
			break;
	}
	expect_crowd(_metadata, self, res);
	ASSERT_LE(0, ring_reap(_metadata, self->ring).res);
}

static void park_puts(TH_CASE, SLICES, struct stage_map *map)
{
	PUT(-1, NUMBER(0));
	for (int key = 0; key < CROWD; key++)
		ASSERT_OK(stage_prep_put(MEMBER(key), map, key, &NUMBER(key), 1, NULL));
}

TEST_F(slices, a_finish_ends_its_readers)
{
	struct stage_map *map = MAP();

	park_pops(_metadata, self, map, NULL);
	ASSERT_OK(stage_prep_finish(NEXT(0), map));
	end_crowd_in_slices(_metadata, self, -EPIPE);
}

TEST_F(slices, a_finish_admits_its_puts)
{
	struct stage_map *map = MAP(.capacity = 1);

	park_puts(_metadata, self, map);
	ASSERT_OK(stage_prep_finish(NEXT(0), map));
	end_crowd_in_slices(_metadata, self, 0);
}

TEST_F(slices, an_abort_fails_its_waiters)
{
	struct stage_map *map = MAP();

	park_pops(_metadata, self, map, NULL);
	ASSERT_OK(stage_prep_map_control(NEXT(0), map, STAGE_OP_ABORT));
	end_crowd_in_slices(_metadata, self, -ECONNABORTED);
}

TEST_F(slices, a_put_serves_all_who_get_its_key)
{
	struct stage_map *map = MAP();

	for (int i = 0; i < CROWD; i++)
		ASSERT_OK(stage_prep_get(MEMBER(i), map, 7, NULL));
	ASSERT_OK(stage_prep_put(NEXT(0), map, 7, &NUMBER(0), 1, NULL));
	end_crowd_in_slices(_metadata, self, 0);
}

TEST_F(slices, what_comes_during_an_operation_sees_it_whole)
{
	struct stage_map *map = MAP(.capacity = 1);

	park_puts(_metadata, self, map);
	ring_expect_parked(_metadata, self->crowd);
	ASSERT_OK(stage_finish(map));
	ASSERT_GE(MOST, ENDED);
	EXPECT_EQ(CROWD + 1, stage_size(map));
}

TEST_F(slices, deadlines_expire)
{
	uint64_t deadline = stage_deadline(3600 * STAGE_SEC);

	park_pops(_metadata, self, MAP(), OPTS(.deadline = deadline));
	ring_expect_parked(_metadata, self->crowd);
	for (uint64_t next = 1, ended = ENDED; next; ended = ENDED) {
		server_lock(self->server);
		self->server->now = deadline;
		next = deadlines_expire(self->server);
		server_unlock(self->server);
		ASSERT_GE(MOST, ENDED - ended);
	}
	expect_crowd(_metadata, self, -ETIMEDOUT);
}

/* Frees what is left of keys that were charged @charge each, and no more than MOST in a slice. */
static void free_in_slices(TH_CASE, SLICES, uint64_t used, uint64_t charge)
{
	for (bool more = true;; more = run_slice(self)) {
		ASSERT_GE(MOST * charge, used - self->server->pool.used);
		used = self->server->pool.used;
		if (!more)
			break;
		ASSERT_NULL(stage_ring_peek_cqe(self->ring));
	}
	ASSERT_EQ(0, used);
}

TEST_F(slices, a_clear_is_one_step_and_completes_once_the_memory_is_free)
{
	struct stage_map *map = MAP(.flags = STAGE_MAP_ORDERED);
	struct stage_tuple *tuple;
	uint64_t used;

	fill(_metadata, map);
	used = self->server->pool.used;
	ASSERT_OK(stage_prep_clear(NEXT(1), map));
	ASSERT_OK(stage_ring_submit(self->ring));
	EXPECT_EQ(0, STATS().keys + STATS().bytes);
	EXPECT_EQ(-EAGAIN, stage_popitem(map, NOWAIT, &tuple));
	for (int key = 0; key < CROWD; key++) {
		PUT(key, NUMBER(~key));
		ASSERT_EQ(~key, POP(key));
	}
	free_in_slices(_metadata, self, used, used / CROWD);
	EXPECT_CQE(self->ring, 1, 0);
}

TEST_F(slices, a_reset_voids_leases_and_keeps_their_readers)
{
	struct stage_map *map = MAP();
	struct named_map *named = id_table_get(&self->server->maps, 1);
	struct stage_tuple *tuple;

	fill(_metadata, map);
	for (int key = 0; key < CROWD; key++) {
		ASSERT_OK(stage_lease(map, key, NULL, &tuple));
		stage_tuple_release(tuple);
		ASSERT_OK(stage_prep_pop(MEMBER(key), map, key, NULL));
	}
	ring_expect_parked(_metadata, self->crowd);
	ASSERT_OK(stage_prep_reset(NEXT(1), map));
	ASSERT_OK(stage_ring_submit(self->ring));
	for (size_t leases = CROWD; leases; run_slice(self)) {
		ASSERT_GE(MOST, leases - named->map.leases.count);
		leases = named->map.leases.count;
	}
	fill(_metadata, map);
	expect_crowd(_metadata, self, 0);
	EXPECT_EQ(0, stage_size(map));
}

/* Submits on self->ring what stage_container_remove() would wait for. */
static void start_removal(TH_CASE, SLICES, const char *container)
{
	struct stage_sqe sqe = { STAGE_OP_REMOVE, .flags = STAGE_SQE_CONTAINER, .user_data = 1,
				 .arg_len = strlen(container) };

	ASSERT_OK(stage_prep_raw(NEXT(1), &sqe, container, UINT64_MAX));
	ASSERT_OK(stage_ring_submit(self->ring));
}

TEST_F(slices, a_container_goes_at_once_and_its_memory_later)
{
	struct stage_map *map;
	uint64_t used;

	fill(_metadata, NUMBERS(self->rig.ctx, "c/a"));
	fill(_metadata, map = NUMBERS(self->rig.ctx, "c/b"));
	used = self->server->pool.used;
	start_removal(_metadata, self, "c");
	free_in_slices(_metadata, self, used, used / CROWD / 2);
	EXPECT_CQE(self->ring, 1, 2);
	EXPECT_EQ(-EIDRM, stage_size(map));
}

/* Returns the last, which is named "c/0". */
static struct stage_map *open_crowd(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_map *map = NULL;

	for (int i = CROWD; i--;) {
		char name[16];

		snprintf(name, sizeof(name), "c/%d", i);
		map = NUMBERS(ctx, name);
	}
	return map;
}

TEST_F(slices, a_crowded_container_goes_in_slices)
{
	struct stage_map *map = MAP();
	uint32_t had = CROWD + 1;

	open_crowd(_metadata, self->rig.ctx);
	start_removal(_metadata, self, "c");
	PUT(1, NUMBER(1));
	for (bool more = true;; more = run_slice(self)) {
		ASSERT_GE(MOST, had - self->server->maps.count);
		had = self->server->maps.count;
		if (!more)
			break;
	}
	EXPECT_CQE(self->ring, 1, CROWD);
	EXPECT_EQ(1, POP(1));
}

TEST_F(slices, a_handle_sees_a_containers_removal_whole)
{
	struct stage_map *map = open_crowd(_metadata, self->rig.ctx);

	start_removal(_metadata, self, "c");
	EXPECT_EQ(-EIDRM, stage_put(map, 1, &NUMBER(1), 1, NULL));
}

TEST_F(slices, a_name_sees_a_containers_removal_whole)
{
	struct stage_map *map = open_crowd(_metadata, self->rig.ctx);

	PUT(1, NUMBER(1));
	start_removal(_metadata, self, "c");
	map = NUMBERS(self->rig.ctx, "c/0");
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(1, self->server->maps.count);
	open_crowd(_metadata, self->rig.ctx);
	while (run_slice(self))
		;
	EXPECT_CQE(self->ring, 1, CROWD);
	start_removal(_metadata, self, "c");
	EXPECT_EQ(-ENOENT, stage_map_remove(self->rig.ctx, "c/0"));
}

TEST_F(slices, an_append_steps_over_live_keys)
{
	struct stage_map *map = MAP();
	struct named_map *named = id_table_get(&self->server->maps, 1);
	int64_t key;

	fill(_metadata, map);
	server_lock(self->server);
	EXPECT_FALSE(map_prepare_append(&named->map));
	EXPECT_GE(MOST, named->map.auto_skip);
	server_unlock(self->server);
	ASSERT_OK(stage_append(map, &NUMBER(0), 1, NULL, &key));
	EXPECT_EQ(CROWD, key);
}

TEST_F(slices, a_huge_batch_takes_many_holds_and_has_started_when_its_submit_returns)
{
	uint32_t calls;

	park_pops(_metadata, self, MAP(), NULL);
	calls = self->server->embedded_calls;
	ASSERT_OK(stage_ring_submit(self->crowd));
	EXPECT_LE(CROWD / SLICE_STEPS, self->server->embedded_calls - calls);
	EXPECT_EQ(CROWD, self->crowd->server_ring->nr_parked);
}

TEST(memory_that_a_clear_is_freeing_is_not_refused)
{
	struct stage_ring *ring;
	struct stage_buf *buf;
	struct stage_map *map;
	struct rig rig;

	rig_open(_metadata, &rig, false, STAGE_OPTS(stage_open_opts, .pool_limit = 8 << 20));
	map = NUMBERS(rig.ctx, "m");
	ring = ring_new(_metadata, rig.ctx, 1);
	server_thread_stop(rig.ctx->conn->server);
	fill(_metadata, map);
	ASSERT_EQ(-ENOMEM, stage_buf_alloc(rig.ctx, 5 << 20, NULL, &buf));
	ASSERT_OK(stage_prep_clear(SQE(0), map));
	ASSERT_OK(stage_ring_submit(ring));
	ASSERT_OK(stage_buf_alloc(rig.ctx, 5 << 20, NULL, &buf));
	EXPECT_EQ(1, pool_stats(_metadata, rig.ctx).refusals);
	stage_buf_release(buf);
	while (!stage_ring_peek_cqe(ring))
		server_help(rig.ctx->conn->server);
	rig_close(_metadata, &rig);
}

RIG_FIXTURE(whole);

TEST_F(whole, the_servers_thread_finishes_what_is_postponed)
{
	struct stage_map *map = MAP();
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, CROWD + 2);

	for (int round = 0; round < 2; round++) {
		for (int key = 0; key < CROWD; key++)
			ASSERT_OK(stage_prep_put(SQE(0), map, key, &NUMBER(0), 1, NULL));
		ASSERT_OK(stage_prep_clear(SQE(0), map));
		ASSERT_OK(stage_prep_clear(SQE(0), map));
		for (int i = 0; i < CROWD + 2; i++)
			ASSERT_EQ(0, ring_reap(_metadata, ring).res);
		ASSERT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
	}
	for (int key = 0; key < CROWD; key++)
		ASSERT_OK(stage_prep_pop(SQE(0), map, key, NULL));
	PARKED();
	ASSERT_OK(stage_map_remove(self->rig.ctx, "m"));
	for (int i = 0; i < CROWD; i++)
		ASSERT_EQ(-EIDRM, ring_reap(_metadata, ring).res);
}

TEST_HARNESS_MAIN
