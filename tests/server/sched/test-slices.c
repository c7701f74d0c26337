/*
 * No hold of the lock does more than a slice of work. The server's thread is stopped here, and each
 * case does its job by hand and counts what every slice achieves.
 */
#include <pthread.h>
#include <stdio.h>

#include "client/ring/ring.h"
#include "map/staging.h"
#include "server/conn/close.h"
#include "server/conn/refs.h"
#include "server/maps.h"
#include "server/ring/park.h"
#include "server/ring/submit.h"
#include "server/sched/lock.h"
#include "server/sched/thread.h"

#define CROWD (10 * SLICE_STEPS)
/* A step may take a few keys or requests with it. */
#define MOST (SLICE_STEPS + 128)

FIXTURE(slices)
{
	struct rig rig;
	struct server *server;
	struct stage_ring *crowd, *ring;
};

FIXTURE_SETUP(slices)
{
	rig_open(_metadata, &self->rig, false, NULL);
	self->server = self->rig.ctx->conn->server;
	self->crowd = ring_new(_metadata, self->rig.ctx, CROWD + 1);
	self->ring = RING();
	server_thread_stop(self->server);
}

FIXTURE_TEARDOWN(slices)
{
	rig_close(_metadata, &self->rig);
}

#define SLICES	    FIXTURE_DATA(slices) *self
#define MEMBER(tag) ring_sqe(_metadata, self->crowd, tag)
#define NEXT(tag)   ring_sqe(_metadata, self->ring, tag)
#define ENDED	    (self->crowd->server_ring->completed)

static void expect_crowd(TH_CASE, SLICES, int res)
{
	for (int i = 0; i < CROWD; i++)
		ASSERT_EQ(res, ring_reap(_metadata, self->crowd).res);
}

static void fill(TH_CASE, struct stage_map *map)
{
	for (int key = 0; key < CROWD; key++)
		PUT(key, NUMBER(key));
}

static bool run_slice(SLICES)
{
	bool more;

	server_lock(self->server);
	more = chores_run(self->server);
	server_unlock(self->server);
	return more;
}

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

static void park_pops(TH_CASE, SLICES, struct stage_map *map, const struct stage_opts *opts)
{
	for (int i = 0; i < CROWD; i++)
		ASSERT_OK(i % 2 ? stage_prep_popitem(MEMBER(i), map, opts) :
				  stage_prep_pop(MEMBER(i), map, i, opts));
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

TEST_F(slices, closing_a_handle_cancels_its_requests)
{
	struct stage_map *map = MAP();
	uint32_t calls;

	park_pops(_metadata, self, map, NULL);
	ring_expect_parked(_metadata, self->crowd);
	calls = self->server->embedded_calls;
	stage_map_close(map);
	EXPECT_LE(CROWD / MOST, self->server->embedded_calls - calls);
	expect_crowd(_metadata, self, -ECANCELED);
}

TEST_F(slices, a_cancel_of_many_counts_them_all)
{
	struct stage_map *map = MAP();

	for (int all = 0; all <= 1; all++) {
		uint32_t calls;

		for (int i = 0; i < CROWD; i++)
			ASSERT_OK(stage_prep_pop(MEMBER(7), map, i, NULL));
		ring_expect_parked(_metadata, self->crowd);
		calls = self->server->embedded_calls;
		ASSERT_OK(all ? stage_ring_cancel_all(self->crowd, 1) :
				stage_ring_cancel(self->crowd, 7, 1));
		ASSERT_OK(stage_ring_submit(self->crowd));
		EXPECT_LE(CROWD / MOST, self->server->embedded_calls - calls);
		expect_crowd(_metadata, self, -ECANCELED);
		EXPECT_CQE(self->crowd, 1, CROWD);
	}
}

TEST_F(slices, a_dead_clients_requests_end_and_its_leases_return)
{
	struct stage_map *map = MAP(), *its_map;
	const struct map *engine = &((struct named_map *)id_table_get(&self->server->maps, 1))->map;
	struct stage_tuple *tuple;
	struct stage_ring *ring;
	struct stage_ctx *proxy;

	fill(_metadata, map);
	ASSERT_OK(stage_open_proxy(self->rig.ctx, &proxy));
	its_map = NUMBERS(proxy, "m");
	ring = ring_new(_metadata, proxy, CROWD + 1);
	for (int key = 0; key < CROWD; key++) {
		ASSERT_OK(stage_lease(its_map, key, NULL, &tuple));
		stage_tuple_release(tuple);
		ASSERT_OK(stage_prep_pop(SQE(0), its_map, key, NULL));
	}
	PARKED();
	server_lock(self->server);
	conn_close(proxy->conn, false);
	server_unlock(self->server);
	for (uint64_t had = 2ULL * CROWD; had; run_slice(self)) {
		uint64_t has = engine->counts.parked_reads + engine->leases.count;

		ASSERT_GE(MOST, had - has);
		had = has;
	}
	for (int key = 0; key < CROWD; key++)
		ASSERT_EQ(key, POP_NEXT());
	stage_close(proxy);
}

static void kill_proxy(SLICES, struct stage_ctx *proxy)
{
	/* A server that is ending undoes nothing. */
	self->server->stopping = false;
	server_lock(self->server);
	conn_close(proxy->conn, false);
	server_unlock(self->server);
}

/* Pops a crowd of keys, and looks at no result. */
static void pop_unseen(TH_CASE, struct stage_ring *ring, struct stage_map *map)
{
	for (int i = 0; i < CROWD; i++)
		ASSERT_OK(stage_prep_popitem(SQE(i), map, NULL));
	ASSERT_OK(stage_ring_submit(ring));
	ASSERT_EQ(0, stage_size(map));
}

TEST_F(slices, a_dead_clients_pops_are_undone)
{
	struct stage_map *map = MAP(.nr_fields = 2);
	const struct map *engine = &((struct named_map *)id_table_get(&self->server->maps, 1))->map;
	struct stage_ring *ring;
	struct stage_ctx *proxy;

	/* So large that the ring holds only some of them, and the rest are in its backlog. */
	for (int key = 0; key < CROWD; key++)
		PUT(key, ZEROS(STAGE_MAX_INLINE / 8), ZEROS(STAGE_MAX_INLINE / 8));
	ASSERT_OK(stage_open_proxy(self->rig.ctx, &proxy));
	ring = ring_new(_metadata, proxy, CROWD);
	pop_unseen(_metadata, ring, NUMBERS(proxy, "m", .nr_fields = 2));
	ASSERT_LT(MOST, ring->server_ring->cq_tail);
	ASSERT_LT(MOST, CROWD - ring->server_ring->cq_tail);
	PUT(CROWD, NUMBER(0), NUMBER(0));
	kill_proxy(self, proxy);
	for (uint64_t had = 1, more = true;; more = run_slice(self)) {
		ASSERT_GE(MOST, engine->counts.slots - had);
		had = engine->counts.slots;
		if (!more)
			break;
	}
	for (int key = 0; key <= CROWD; key++)
		ASSERT_EQ(key, POP_NEXT());
	stage_close(proxy);
}

TEST_F(slices, a_reader_sees_an_undoing_whole_and_other_maps_go_on)
{
	struct stage_map *map = MAP(), *other = NUMBERS(self->rig.ctx, "other");
	struct stage_ctx *proxy;

	fill(_metadata, map);
	ASSERT_OK(stage_open_proxy(self->rig.ctx, &proxy));
	pop_unseen(_metadata, ring_new(_metadata, proxy, CROWD), NUMBERS(proxy, "m"));
	ASSERT_OK(stage_finish(map));
	kill_proxy(self, proxy);
	run_slice(self);
	EXPECT_EQ(0, stage_size(other));
	EXPECT_EQ(1, self->server->nr_undoing);
	for (int key = 0; key < CROWD; key++)
		ASSERT_EQ(key, POP_NEXT());
	stage_close(proxy);
}

TEST_F(slices, a_give_up_of_all_undoes_its_pops)
{
	struct stage_map *map = MAP();

	for (int round = 0; round < 2; round++) {
		uint32_t calls;

		fill(_metadata, map);
		pop_unseen(_metadata, self->crowd, map);
		calls = self->server->embedded_calls;
		ASSERT_OK(ring_give_up_all(self->crowd));
		EXPECT_LE(CROWD / MOST, self->server->embedded_calls - calls);
		expect_crowd(_metadata, self, -ECANCELED);
		EXPECT_CQE(self->crowd, 0, -ENOENT);
		for (int key = 0; key < CROWD; key++)
			ASSERT_EQ(key, POP_NEXT());
	}
}

TEST_F(slices, a_dead_clients_handles_close_and_it_dies_once)
{
	struct stage_map *map = MAP();
	const struct named_map *named = id_table_get(&self->server->maps, 1);
	struct stage_ctx *proxy;

	ASSERT_OK(stage_open_proxy(self->rig.ctx, &proxy));
	for (int i = 0; i < CROWD; i++)
		ASSERT_OK(stage_map_open(proxy, "m", NULL, OPTS(.flags = STAGE_WATCHED), &map));
	kill_proxy(self, proxy);
	for (uint32_t had = CROWD + 1, more = true;; more = run_slice(self)) {
		ASSERT_GE(MOST, had - named->nr_handles);
		had = named->nr_handles;
		if (!more)
			break;
	}
	EXPECT_EQ(1, named->nr_handles);
	EXPECT_EQ(1, named->nr_deaths);
	stage_close(proxy);
}

static void alloc_crowd(TH_CASE, struct stage_ctx *ctx, struct stage_buf **bufs)
{
	for (int i = 0; i < CROWD; i++)
		ASSERT_OK(stage_buf_alloc(ctx, 64, NULL, &bufs[i]));
}

/* Runs the chores, which must leave no more than @kept buffers. */
static void unref_in_slices(TH_CASE, SLICES, uint64_t had, uint64_t kept)
{
	for (bool more = true;; more = run_slice(self)) {
		ASSERT_GE(MOST, had - self->server->pool.nr_buffers);
		had = self->server->pool.nr_buffers;
		if (!more)
			break;
	}
	EXPECT_EQ(kept, had);
}

TEST_F(slices, released_references_are_collected)
{
	static struct stage_buf *bufs[CROWD];
	uint64_t had;

	alloc_crowd(_metadata, self->rig.ctx, bufs);
	had = self->server->pool.nr_buffers;
	for (int i = 0; i < CROWD; i++)
		stage_buf_release(bufs[i]);
	server_lock(self->server);
	refs_collect_released(self->rig.ctx->conn);
	server_unlock(self->server);
	unref_in_slices(_metadata, self, had, had - CROWD);
}

TEST_F(slices, a_dead_clients_references_are_dropped)
{
	struct server *server = self->server;
	struct buffer *buffer;
	struct conn *conn;

	server->stopping = false;
	ASSERT_OK(conn_new(server, -1, &(struct peer){ .pidfd = -1 }, &conn));
	server_lock(server);
	ASSERT_OK(id_table_reserve(&conn->refs, CROWD));
	for (int i = 0; i < CROWD; i++) {
		ASSERT_OK(pool_alloc(&server->pool, 64, &buffer));
		ref_grant(conn, buffer);
	}
	server_unlock(server);
	conn_free(conn);
	unref_in_slices(_metadata, self, CROWD, 0);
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

static void *take_lock(void *arg)
{
	struct server *server = arg;

	server_lock(server);
	server->refused++;
	server_unlock(server);
	return NULL;
}

TEST_F(slices, a_thread_that_has_waited_long_gets_the_lock_next)
{
	for (int round = 1; round <= 20; round++) {
		pthread_t thread;

		server_lock(self->server);
		ASSERT_EQ(0, pthread_create(&thread, NULL, take_lock, self->server));
		WAIT_UNTIL(load_relaxed(&self->server->lock_promised));
		server_unlock(self->server);
		server_lock(self->server);
		EXPECT_EQ(round, self->server->refused);
		server_unlock(self->server);
		pthread_join(thread, NULL);
	}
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

TEST_F(whole, a_killed_client_with_crowds_of_everything_leaves_nothing)
{
	struct stage_map *map = MAP();
	pid_t child;

	fill(_metadata, map);
	child = child_fork(_metadata);
	if (!child) {
		static struct stage_buf *bufs[CROWD];
		struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);
		struct stage_ring *ring = ring_new(_metadata, ctx, CROWD);

		map = NUMBERS(ctx, "m");
		alloc_crowd(_metadata, ctx, bufs);
		for (int i = 0; i < 2 * CROWD; i++) {
			ring = i == CROWD ? ring_new(_metadata, ctx, CROWD) : ring;
			ASSERT_OK(stage_prep_leaseitem(SQE(0), map, NULL));
			ASSERT_OK(stage_ring_submit(ring));
		}
		for (;;)
			rig_pause();
	}
	WAIT_UNTIL(STATS().parked_reads == CROWD);
	child_kill(_metadata, child);
	for (int key = 0; key < CROWD; key++)
		ASSERT_EQ(key, number_pop(_metadata, map, key, NULL));
	WAIT_UNTIL(!pool_stats(_metadata, self->rig.ctx).in_use);
	WAIT_UNTIL(STATS().handles == 1);
}

TEST_F(whole, a_killed_clients_crowd_of_unseen_pops_goes_back_in_order)
{
	struct stage_map *map = MAP();
	pid_t child;

	fill(_metadata, map);
	child = child_fork(_metadata);
	if (!child) {
		struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);
		struct stage_ring *ring = ring_new(_metadata, ctx, CROWD);

		map = NUMBERS(ctx, "m");
		for (int i = 0; i < CROWD; i++)
			ASSERT_OK(stage_prep_popitem(SQE(0), map, NULL));
		ASSERT_OK(stage_ring_submit(ring));
		for (;;)
			rig_pause();
	}
	WAIT_UNTIL(!stage_size(map));
	child_kill(_metadata, child);
	WAIT_UNTIL(stage_size(map));
	for (int key = 0; key < CROWD; key++)
		ASSERT_EQ(key, POP_NEXT());
	WAIT_UNTIL(STATS().handles == 1);
}

TEST_HARNESS_MAIN
