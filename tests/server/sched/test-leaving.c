/* What a client leaves when it cancels, gives up, closes or dies is cleared away in slices. */
#include "server/conn/close.h"
#include "server/conn/refs.h"
#include "server/ring/undo.h"
#include "slices.h"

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

#define UNSEEN 7

/* Pops a crowd of keys with that user_data, and looks at no result. */
static void pop_unseen(TH_CASE, struct stage_ring *ring, struct stage_map *map)
{
	for (int i = 0; i < CROWD; i++)
		ASSERT_OK(stage_prep_popitem(SQE(UNSEEN), map, NULL));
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

TEST_F(slices, a_give_up_undoes_its_pops)
{
	struct stage_map *map = MAP();

	for (int round = 0; round < 4; round++) {
		uint32_t calls;

		fill(_metadata, map);
		pop_unseen(_metadata, self->crowd, map);
		calls = self->server->embedded_calls;
		ASSERT_OK(round % 2 ? ring_give_up_all(self->crowd) :
				      stage_ring_give_up(self->crowd, UNSEEN, 0));
		EXPECT_LE(CROWD / MOST, self->server->embedded_calls - calls);
		expect_crowd(_metadata, self, -ECANCELED);
		EXPECT_CQE(self->crowd, 0, -ENOENT);
		for (int key = 0; key < CROWD; key++)
			ASSERT_EQ(key, POP_NEXT());
	}
}

TEST_F(slices, a_death_during_a_give_up_undoes_the_other_pops_too)
{
	const struct stage_sqe give_up = { .value = UNSEEN };
	struct stage_map *map = MAP(), *its_map;
	struct stage_ring *ring;
	struct stage_ctx *proxy;

	fill(_metadata, map);
	PUT(CROWD, NUMBER(0));
	ASSERT_OK(stage_open_proxy(self->rig.ctx, &proxy));
	ring = ring_new(_metadata, proxy, CROWD + 1);
	its_map = NUMBERS(proxy, "m");
	ASSERT_OK(stage_prep_popitem(SQE(UNSEEN + 1), its_map, NULL));
	pop_unseen(_metadata, ring, its_map);
	server_lock(self->server);
	EXPECT_FALSE(undo_results(ring->server_ring, &give_up));
	server_unlock(self->server);
	ASSERT_TRUE(run_slice(self));
	kill_proxy(self, proxy);
	while (run_slice(self))
		;
	for (int key = 0; key <= CROWD; key++)
		ASSERT_EQ(key, POP_NEXT());
	stage_close(proxy);
}

TEST_F(slices, each_death_reaches_every_handle_once)
{
	struct stage_map *map = MAP(), *writers[2];
	uint64_t before, ended;

	for (size_t i = 0; i < ARRAY_SIZE(writers); i++)
		ASSERT_OK(stage_map_open(self->rig.ctx, "m", NULL, OPTS(.flags = STAGE_WATCHED),
					 &writers[i]));
	/* Each handle has four reads, and loses one for each writer. */
	for (int i = 0; i < CROWD; i++) {
		if (i % 4 == 0)
			map = MAP();
		ASSERT_OK(stage_prep_popitem(MEMBER(i), map, NULL));
	}
	ring_expect_parked(_metadata, self->crowd);
	before = ENDED;
	for (size_t i = 0; i < ARRAY_SIZE(writers); i++) {
		ended = ENDED;
		stage_map_abandon(writers[i]);
		ASSERT_GE(MOST, ENDED - ended);
	}
	for (bool more = true; more;) {
		ended = ENDED;
		more = run_slice(self);
		ASSERT_GE(MOST, ENDED - ended);
	}
	ASSERT_EQ(CROWD / 2, ENDED - before);
	for (int i = 0; i < CROWD / 2; i++) {
		struct stage_cqe cqe = ring_reap(_metadata, self->crowd);

		ASSERT_EQ(-EOWNERDEAD, cqe.res);
		ASSERT_GT(2, cqe.user_data % 4);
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

RIG_FIXTURE(whole);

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
