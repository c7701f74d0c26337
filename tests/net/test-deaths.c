/* Processes that die, and links that are cut, in the middle of things. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../../tools/bench/hosts-pair.h"
#include "net/pair.h"
#include "support/process.h"

#define HOST  (self->pair.host)
#define LARGE (64 * MIB)

FIXTURE(death)
{
	struct pair pair;
	uint64_t timeout;
	const char *reason; /* that a consumer expects for the end of its link */
};

ON_EACH_CARRIER(death);

FIXTURE_SETUP(death)
{
	pair_begin(_metadata, &self->pair, variant->scheme);
	self->timeout = scaled(STAGE_SEC);
	self->reason = "has been silent";
}

FIXTURE_TEARDOWN(death)
{
	pair_end(_metadata, &self->pair);
}

#define NR_FDS()     count_entries(_metadata, "/proc/self/fd")
#define NR_THREADS() count_entries(_metadata, "/proc/self/task")

TEST_F(death, producer_halfway_through_a_put)
{
	struct pair *pair = &self->pair;
	struct stage_tuple *tuple;
	struct stage_map *map;
	unsigned int fds, threads;
	int gate;
	char wanted[128];
	pid_t pid = pair_fork_far(_metadata, pair, &gate);

	if (!pid) {
		pair->ctx = pair_connect(_metadata, pair, NULL);
		ASSERT_OK(stage_map_open(pair->ctx, "m", NULL, OPTS(.flags = STAGE_WATCHED), &map));
		/* At this rate the put cannot end before the kill, however late that comes. */
		if (pair->far >= 0)
			pair_throttle("8mbit", 4 * MIB);
		bytes_put(map, 1, pair->far >= 0 ? LARGE : 8 * LARGE, NULL);
		pause();
	}
	pair_host(_metadata, pair, NULL);
	map = BYTES(HOST, "m");
	fds = NR_FDS();
	threads = NR_THREADS();
	pair_invite(_metadata, pair, gate);
	WAIT_UNTIL(pool_stats(_metadata, HOST).resident >= 2 * MIB);
	child_kill(_metadata, pid);

	snprintf(wanted, sizeof(wanted), "process %d on %s", pid, pair->far_address);
	EXPECT_ERROR(-EOWNERDEAD, wanted, stage_pop(map, 1, NULL, &tuple));
	EXPECT_EQ(0, map_stats(_metadata, map).puts);
	EXPECT_EQ(0, stage_size(map) + stage_incomplete_size(map));
	WAIT_UNTIL(server_stats(_metadata, HOST).clients == 1);
	EXPECT_EQ(0, pool_stats(_metadata, HOST).in_use);
	EXPECT_EQ(0, pool_stats(_metadata, HOST).cached);
	WAIT_UNTIL(NR_FDS() == fds && NR_THREADS() == threads);
}

/* Returns once a child's 12 puts of 1 MiB have met a map that has room for one. */
static struct stage_map *start_flood(TH_CASE, struct pair *pair, pid_t *pid)
{
	struct stage_map *map;
	int gate;

	*pid = pair_fork_far(_metadata, pair, &gate);
	if (!*pid) {
		struct stage_ring *ring =
			ring_new(_metadata, pair->ctx = pair_connect(_metadata, pair, NULL), 32);

		map = BYTES(pair->ctx, "m", .capacity = 1);
		for (int64_t key = 0; key < 12; key++)
			bytes_queue(_metadata, ring, map, key, MIB, false, NULL);
		ASSERT_OK(stage_ring_submit(ring));
		pause();
	}
	pair_host(_metadata, pair, NULL);
	map = BYTES(pair->host, "m", .capacity = 1);
	pair_invite(_metadata, pair, gate);
	WAIT_UNTIL(map_stats(_metadata, map).parked_puts == 11);
	return map;
}

TEST_F(death, producer_that_is_held_back)
{
	pid_t pid;
	struct stage_map *map = start_flood(_metadata, &self->pair, &pid);

	child_kill(_metadata, pid);
	WAIT_UNTIL(server_stats(_metadata, HOST).clients == 1);
	bytes_pop(_metadata, map, 0, MIB);
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(0, pool_stats(_metadata, HOST).in_use);
}

TEST_F(death, producer_whose_held_put_was_admitted)
{
	pid_t pid;
	struct stage_map *map = start_flood(_metadata, &self->pair, &pid);
	struct stage_tuple *tuple;

	child_stop(_metadata, pid);
	ASSERT_OK(stage_finish(map));
	child_kill(_metadata, pid);
	/* Those within the window had arrived, and the stream ends without the rest. */
	for (int64_t key = 0; key < 9; key++)
		bytes_pop(_metadata, map, key, MIB);
	EXPECT_EQ(-EPIPE, stage_popitem(map, NULL, &tuple));
	WAIT_UNTIL(!pool_stats(_metadata, HOST).in_use);
}

TEST_F(death, orderly_close_is_none)
{
	struct stage_map *map, *remote;
	struct stage_tuple *tuple;
	struct stage_ctx *ctx;

	pair_host(_metadata, &self->pair, NULL);
	map = BYTES(HOST, "m");
	ctx = pair_connect(_metadata, &self->pair, NULL);
	ASSERT_OK(stage_map_open(ctx, "m", NULL, OPTS(.flags = STAGE_WATCHED), &remote));
	ASSERT_OK(bytes_put(remote, 1, 8, NULL));
	ASSERT_OK(stage_lease(remote, 1, NULL, &tuple));
	stage_tuple_release(tuple);
	stage_close(ctx);
	/* By the time that it returns, the server has taken the lease back. */
	EXPECT_EQ(0, map_stats(_metadata, map).leased_keys);
	EXPECT_EQ(-EAGAIN, stage_pop(map, 2, NOWAIT, &tuple));
}

/* So many that the server undoes their pops in slices. */
#define NR_MANY 4000

/* The puts also widen the connection's window, so that a stopped server gets all the pops. */
static struct stage_ring *put_many(TH_CASE, struct stage_ctx *ctx, struct stage_map *many)
{
	struct stage_ring *ring = ring_new(_metadata, ctx, NR_MANY);

	for (int64_t key = 0; key < NR_MANY; key++)
		bytes_queue(_metadata, ring, many, key, 1000, false, NULL);
	for (int64_t key = 0; key < NR_MANY; key++)
		EXPECT_CQE(ring, key, 0);
	return ring;
}

/* Takes key 1. Once the server is stopped, it asks for keys 2 and 3, and stops for good. */
static void read_from_stopped_server(TH_CASE, struct pair *pair, bool give_up)
{
	struct stage_ctx *ctx = pair_connect(_metadata, pair, OPEN(.grace = 30 * STAGE_MSEC));
	struct stage_ring *ring = ring_new(_metadata, ctx, 4);
	struct stage_map *map = BYTES(ctx, "m"), *many = BYTES(ctx, "many");
	struct stage_ring *deep = give_up ? NULL : put_many(_metadata, ctx, many);
	struct stage_tuple *tuple;

	bytes_pop(_metadata, map, 1, 8);
	ASSERT_EQ(0, raise(SIGSTOP));
	if (deep) {
		for (int i = 0; i < NR_MANY; i++)
			ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, deep, i), many, NULL));
		ASSERT_OK(stage_ring_submit(deep));
	}
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 2), map, 2, NULL));
	ASSERT_OK(stage_ring_submit(ring));
	EXPECT_EQ(-ETIMEDOUT, stage_pop(map, 3, OPTS(.deadline = stage_deadline(1)), &tuple));
	if (give_up)
		ASSERT_EQ(0, stage_ring_give_up(ring, 2, 3));
	/* This shows when the server has run the rest. */
	ASSERT_OK(stage_prep_finish(ring_sqe(_metadata, ring, 4), map));
	EXPECT_EQ(-ETIMEDOUT,
		  stage_ring_submit_and_wait(ring, 1, stage_deadline(stage_grace(ctx))));
	raise(SIGSTOP);
	child_exit();
}

static void await_stop(TH_CASE, pid_t pid)
{
	int status;

	ASSERT_EQ(pid, waitpid(pid, &status, WUNTRACED));
	ASSERT_TRUE(WIFSTOPPED(status));
}

/* Leaves both the server and the reader stopped. */
static struct stage_map *strand_reader(TH_CASE, struct pair *pair, bool give_up, pid_t *pid)
{
	struct stage_map *map;
	int gate;

	*pid = pair_fork_far(_metadata, pair, &gate);
	if (!*pid) {
		/* io_uring would keep its socket open for a moment after its death. */
		setenv("STAGE_IO", "epoll", 1);
		read_from_stopped_server(_metadata, pair, give_up);
	}
	pair_host_far(_metadata, pair, NULL);
	pair->ctx = pair_connect(_metadata, pair, NULL);
	map = BYTES(pair->ctx, "m");
	for (int64_t key = 1; key <= 3; key++)
		ASSERT_OK(bytes_put(map, key, key == 2 ? MIB : 8, NULL));
	pair_invite(_metadata, pair, gate);
	await_stop(_metadata, *pid);
	child_stop(_metadata, pair->server);
	ASSERT_EQ(0, kill(*pid, SIGCONT));
	await_stop(_metadata, *pid);
	return map;
}

static void expect_only_key_1_gone(TH_CASE, struct pair *pair, struct stage_map *map)
{
	WAIT_UNTIL(server_stats(_metadata, pair->ctx).clients == 2);
	ASSERT_EQ(2, stage_size(map));
	bytes_pop(_metadata, map, 2, MIB);
	bytes_pop(_metadata, map, 3, 8);
}

TEST_F(death, waiter_takes_nothing_more)
{
	pid_t pid;
	struct stage_map *map = strand_reader(_metadata, &self->pair, false, &pid);

	child_kill(_metadata, pid);
	ASSERT_EQ(0, kill(self->pair.server, SIGCONT));
	expect_only_key_1_gone(_metadata, &self->pair, map);
	EXPECT_EQ(NR_MANY, stage_size(BYTES(self->pair.ctx, "many")));
}

TEST_F(death, reader_that_had_given_up_takes_nothing)
{
	pid_t pid;
	struct stage_map *map = strand_reader(_metadata, &self->pair, true, &pid);

	ASSERT_EQ(0, kill(self->pair.server, SIGCONT));
	WAIT_UNTIL(map_stats(_metadata, map).state);
	child_kill(_metadata, pid);
	expect_only_key_1_gone(_metadata, &self->pair, map);
}

/* Holds a lease of key 1 and waits for key 2, until the link ends. Reports when that was. */
static void consume_until_cut(TH_CASE, FIXTURE_DATA(death) *self, int gate)
{
	struct stage_ctx *ctx =
		pair_connect(_metadata, &self->pair,
			     OPEN(.peer_timeout = self->timeout, .flags = STAGE_OPEN_RESTART));
	struct stage_tuple *leased, *tuple;
	struct stage_map *map;
	uint64_t ended;

	ASSERT_OK(stage_map_open(ctx, "m", NULL, OPTS(.flags = STAGE_WATCHED), &map));
	ASSERT_OK(stage_lease(map, 1, NULL, &leased));
	EXPECT_ERROR(-ECONNRESET, self->reason, stage_pop(map, 2, NULL, &tuple));
	ended = stage_deadline(0);
	EXPECT_EQ(-ECONNRESET, stage_ack(map, leased->token));
	stage_close(ctx);
	bytes_expect(_metadata, &leased->tensors[0], MIB, 1);
	ASSERT_EQ((ssize_t)sizeof(ended), write(gate, &ended, sizeof(ended)));
	child_exit();
}

/* Returns once the child's wait is parked. */
static struct stage_map *start_consumer(TH_CASE, FIXTURE_DATA(death) *self, pid_t *pid, int *gate)
{
	struct stage_map *map;

	*pid = pair_fork_far(_metadata, &self->pair, gate);
	if (!*pid)
		consume_until_cut(_metadata, self, *gate);
	pair_host(_metadata, &self->pair, OPEN(.peer_timeout = self->timeout));
	map = BYTES(HOST, "m");
	ASSERT_OK(bytes_put(map, 1, MIB, NULL));
	pair_invite(_metadata, &self->pair, *gate);
	WAIT_UNTIL(map_stats(_metadata, map).parked_reads);
	return map;
}

/* The deadline allows for a busy machine, and is still far short of the default timeout. */
static void expect_lease_offered_again(TH_CASE, struct stage_map *map, uint64_t timeout)
{
	struct stage_tuple *tuple;

	EXPECT_EQ(-EOWNERDEAD,
		  stage_pop(map, 3, OPTS(.deadline = stage_deadline(4 * timeout)), &tuple));
	ASSERT_OK(stage_lease(map, 1, NOWAIT, &tuple));
	EXPECT_EQ(2, tuple->deliveries);
	bytes_expect(_metadata, &tuple->tensors[0], MIB, 1);
	stage_tuple_release(tuple);
}

TEST_F(death, cut_link)
{
	uint64_t cut, ended;
	struct stage_map *map;
	pid_t pid;
	int gate;

	if (self->pair.far < 0)
		SKIP(return, "loopback cannot be cut");
	map = start_consumer(_metadata, self, &pid, &gate);
	pair_cut();
	cut = stage_deadline(0);
	/* This goes to the parked pop, whose reply never arrives. */
	ASSERT_OK(bytes_put(map, 2, 8, NULL));
	expect_lease_offered_again(_metadata, map, self->timeout);
	bytes_pop(_metadata, map, 2, 8);
	TH_LOG("the server's wait ended after %.0f ms",
	       (double)(stage_deadline(0) - cut) / STAGE_MSEC);
	ASSERT_EQ((ssize_t)sizeof(ended), read(gate, &ended, sizeof(ended)));
	TH_LOG("the client's wait ended after %.0f ms", (double)(ended - cut) / STAGE_MSEC);
	child_wait(_metadata, pid);
	WAIT_UNTIL(server_stats(_metadata, HOST).clients == 1);
}

#ifdef HAVE_UCX
TEST(ucx_link_that_carries_only_heartbeats)
{
	FIXTURE_DATA(death) data = { .timeout = scaled(STAGE_SEC) }, *self = &data;
	struct stage_map *map;
	pid_t pid;
	int gate;

	pair_begin(_metadata, &self->pair, "ucx");
	if (self->pair.far < 0)
		SKIP(return, "loopback cannot be cut");
	self->reason = "has stopped arriving";
	map = start_consumer(_metadata, self, &pid, &gate);
	pair_cut_all_but(strrchr(self->pair.url, ':') + 1);
	/* This goes to the parked pop, whose reply never arrives. */
	ASSERT_OK(bytes_put(map, 2, 8, NULL));
	expect_lease_offered_again(_metadata, map, self->timeout);
	bytes_pop(_metadata, map, 2, 8);
	child_wait(_metadata, pid);
	pair_end(_metadata, &self->pair);
}
#endif

TEST_F(death, stopped_consumer_is_told_why_it_was_given_up)
{
	pid_t pid;
	int gate;
	struct stage_map *map = start_consumer(_metadata, self, &pid, &gate);

	ASSERT_EQ(0, kill(pid, SIGSTOP));
	expect_lease_offered_again(_metadata, map, self->timeout);
	ASSERT_EQ(0, kill(pid, SIGCONT));
	child_wait(_metadata, pid);
}

TEST_F(death, consumer_whose_answer_was_sent)
{
	pid_t pid;
	int gate;
	struct stage_map *map = start_consumer(_metadata, self, &pid, &gate);

	child_stop(_metadata, pid);
	ASSERT_OK(bytes_put(map, 2, 2000, NULL));
	EXPECT_EQ(1, map_stats(_metadata, map).pops);
	child_kill(_metadata, pid);
	WAIT_UNTIL(server_stats(_metadata, HOST).clients == 1);
	bytes_pop(_metadata, map, 2, 2000);
}

TEST_F(death, consumer_that_ends_just_after_its_pop)
{
	struct stage_map *map;
	int gate;
	pid_t pid = pair_fork_far(_metadata, &self->pair, &gate);

	if (!pid) {
		bytes_pop(_metadata, BYTES(pair_connect(_metadata, &self->pair, NULL), "m"), 1, 8);
		raise(SIGKILL);
	}
	pair_host(_metadata, &self->pair, NULL);
	map = BYTES(HOST, "m");
	ASSERT_OK(bytes_put(map, 1, 8, NULL));
	pair_invite(_metadata, &self->pair, gate);
	ASSERT_EQ(pid, waitpid(pid, NULL, 0));
	WAIT_UNTIL(server_stats(_metadata, HOST).clients == 1);
	EXPECT_EQ(0, stage_size(map));
}

TEST_F(death, server_in_the_middle_of_a_stream)
{
	struct pair *pair = &self->pair;
	const struct stage_cqe *cqe;
	struct stage_ring *ring;
	struct stage_map *map;
	int ret;

	pair_host_far(_metadata, pair, NULL);
	pair->ctx = pair_connect(_metadata, pair, NULL);
	ring = ring_new(_metadata, pair->ctx, 64);
	map = BYTES(pair->ctx, "m");
	for (int64_t key = 0; key < 16; key++) {
		bytes_queue(_metadata, ring, map, key, 2 * MIB, false, NULL);
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, key), map, 2 * key, NULL));
	}
	EXPECT_CQE(ring, 0, 0);
	child_kill(_metadata, pair->server);
	pair->server = 0;
	for (; !(ret = stage_ring_wait_cqe(ring, 0, &cqe)); stage_ring_cqe_seen(ring)) {
		struct stage_tensor tensor;

		if (cqe->opcode == STAGE_OP_POP && stage_cqe_view(ring, cqe, &tensor, 1) == 1)
			bytes_expect(_metadata, &tensor, 2 * MIB, cqe->key);
	}
	EXPECT_EQ(-ECONNRESET, ret);
}

TEST_HARNESS_MAIN
