/* What is particular to a context whose server is on another host. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

#include "net/pair.h"

#define CTX (self->pair.ctx)

FIXTURE(far)
{
	struct pair pair;
};

ON_EACH_CARRIER(far);

FIXTURE_SETUP(far)
{
	pair_begin(_metadata, &self->pair, variant->scheme);
	pair_host_far(_metadata, &self->pair, OPEN(.pool_limit = 32 * MIB));
	CTX = pair_connect(_metadata, &self->pair, OPEN(.pool_limit = 48 * MIB));
}

FIXTURE_TEARDOWN(far)
{
	pair_end(_metadata, &self->pair);
}

TEST_F(far, payloads_on_both_sides_of_every_threshold)
{
	static const size_t edges[] = { 1, STAGE_MAX_INLINE, 4096, 32 << 10, 256 << 10, 5 * MIB };
	struct stage_map *map = BYTES(CTX, "m");

	for (size_t i = 0; i < sizeof(edges) / sizeof(*edges); i++) {
		for (int64_t size = (int64_t)edges[i] - 1; size <= (int64_t)edges[i] + 1; size++) {
			ASSERT_OK(bytes_put(map, size, size, NULL));
			bytes_pop(_metadata, map, size, size);
		}
	}
	EXPECT_EQ(0, pool_stats(_metadata, CTX).in_use);
}

/* So that a new opcode without tensors needs no change in the network module. */
TEST_F(far, unknown_opcode_is_left_to_the_server)
{
	struct stage_ring *ring = ring_new(_metadata, CTX, 4);
	struct stage_sqe *sqe = stage_ring_get_sqe(ring);
	const struct stage_cqe *cqe;

	ASSERT_OK(stage_prep_nop(sqe));
	sqe->opcode = 200;
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
	EXPECT_EQ(200, cqe->opcode);
	EXPECT_ERROR(-EINVAL, "200 is not an opcode", stage_cqe_result(ring, cqe));
}

/* With 512 words each, this is the largest frame that there is. */
TEST_F(far, widest_tuples)
{
	struct stage_map *map = NUMBERS(CTX, "m", .nr_fields = STAGE_MAX_FIELDS);
	struct stage_tensor tensors[STAGE_MAX_FIELDS];
	int64_t shapes[STAGE_MAX_FIELDS][STAGE_MAX_DIMS];
	static int64_t words[STAGE_MAX_FIELDS + 8192];
	static const int64_t lengths[] = { 64, 512, 513, 8192 };

	for (size_t i = 0; i < sizeof(words) / sizeof(*words); i++)
		words[i] = (int64_t)i;
	for (int key = 0; key < 5; key++) {
		struct stage_tuple *tuple;

		for (int i = 0; i < STAGE_MAX_FIELDS; i++) {
			for (int dim = 0; dim < STAGE_MAX_DIMS; dim++)
				shapes[i][dim] = dim ? 1 : lengths[key < 4 ? key : i % 4];
			tensors[i] = (struct stage_tensor){ .data = words + i,
							    .shape = shapes[i],
							    .ndim = STAGE_MAX_DIMS,
							    .dtype = STAGE_INT64 };
		}
		ASSERT_OK(stage_put(map, key, tensors, STAGE_MAX_FIELDS, NULL));
		ASSERT_OK(stage_pop(map, key, NULL, &tuple));
		for (int i = 0; i < STAGE_MAX_FIELDS; i++) {
			ASSERT_EQ(shapes[i][0] * 8, (int64_t)tuple->tensors[i].nbytes);
			EXPECT_EQ(0, memcmp(words + i, tuple->tensors[i].data, shapes[i][0] * 8));
		}
		stage_tuple_release(tuple);
	}
}

TEST_F(far, requests_start_in_order_whatever_their_size)
{
	struct stage_ring *ring = ring_new(_metadata, CTX, 32);
	struct stage_map *map = BYTES(CTX, "m");

	for (int64_t key = 0; key < 24; key++)
		bytes_queue(_metadata, ring, map, key, key % 2 ? 8 : MIB, true, NULL);
	ASSERT_OK(stage_ring_submit(ring));
	/* Even from another ring. */
	EXPECT_EQ(24, stage_size(map));
	for (int64_t key = 0; key < 24; key++) {
		EXPECT_CQE(ring, key, 0);
		bytes_pop(_metadata, map, key, key % 2 ? 8 : MIB);
	}
}

TEST_F(far, one_cancel_ends_all_that_share_its_target)
{
	struct stage_ring *ring = ring_new(_metadata, CTX, 4);
	struct stage_map *map = BYTES(CTX, "m");

	for (int64_t key = 0; key < 4; key++)
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, key ? 7 : 8), map, key, NULL));
	/* These leave the gateway's ring no room to turn the next into three at once. */
	for (int i = 0; i < 3; i++)
		ASSERT_OK(stage_ring_cancel(ring, 99, 1));
	ASSERT_OK(stage_ring_cancel(ring, 7, 2));
	for (int i = 0; i < 3; i++)
		EXPECT_CQE(ring, 1, -ENOENT);
	for (int i = 0; i < 3; i++)
		EXPECT_CQE(ring, 7, -ECANCELED);
	EXPECT_CQE(ring, 2, 3);
	EXPECT_EQ(1, map_stats(_metadata, map).parked_reads);
}

TEST_F(far, deadline_travels_as_time_left)
{
	struct stage_wait_stats wait = { sizeof(wait) };
	struct stage_ring *ring = ring_new(_metadata, CTX, 4);
	struct stage_map *map = BYTES(CTX, "m");
	uint64_t deadline = stage_deadline(20 * STAGE_MSEC);
	struct stage_tuple *tuple;

	EXPECT_ERROR(-ETIMEDOUT, "timed out",
		     stage_pop(map, 1, OPTS(.deadline = deadline), &tuple));
	EXPECT_LE(deadline, stage_deadline(0));
	EXPECT_EQ(-ETIMEDOUT, stage_pop(map, 1, OPTS(.deadline = 1), &tuple));

	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 0), map, 1,
				 OPTS(.deadline = stage_deadline(3600 * STAGE_SEC))));
	ASSERT_OK(stage_ring_submit(ring));
	ASSERT_EQ(1, stage_next_wait(CTX, &(uint64_t){ 0 }, &wait));
	EXPECT_LE(wait.time_left, 3600 * STAGE_SEC);
	EXPECT_GE(wait.time_left, 3000 * STAGE_SEC);
	EXPECT_EQ(getpid(), (pid_t)wait.pid);
}

TEST_F(far, tensors_outlive_the_server_and_the_context)
{
	struct stage_map *map = BYTES(CTX, "m");
	struct stage_tuple *tuple, *other;

	ASSERT_OK(bytes_put(map, 1, MIB, NULL));
	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	child_kill(_metadata, self->pair.server);
	self->pair.server = 0;
	EXPECT_ERROR(-ECONNRESET, self->pair.url, stage_pop(map, 2, NULL, &other));
	EXPECT_EQ(-ECONNRESET, stage_ring_new(CTX, 4, &(struct stage_ring *){ NULL }));
	stage_close(CTX);
	CTX = NULL;
	bytes_expect(_metadata, &tuple->tensors[0], MIB, 1);
	stage_tuple_release(tuple);
}

TEST_F(far, buffers_are_local_and_bounded)
{
	struct stage_map *map = BYTES(CTX, "m");
	struct stage_buf *buf, *more;

	ASSERT_OK(bytes_put(map, 1, 4 * MIB, NULL));
	ASSERT_OK(stage_buf_alloc(CTX, 47 * MIB, NULL, &buf));
	EXPECT_GT(5 * MIB, pool_stats(_metadata, CTX).in_use);
	EXPECT_ERROR(-ENOMEM, "of a limit of", stage_buf_alloc(CTX, 2 * MIB, NULL, &more));
	EXPECT_EQ(-ETIMEDOUT,
		  stage_buf_alloc(CTX, 2 * MIB,
				  OPTS(.flags = STAGE_WAIT, .deadline = stage_deadline(STAGE_MSEC)),
				  &more));
	EXPECT_EQ(-ENOMEM, stage_buf_alloc(CTX, 49 * MIB, OPTS(.flags = STAGE_WAIT), &more));
	/* A result has left its map by the time it arrives, so it passes the limit. */
	bytes_pop(_metadata, map, 1, 4 * MIB);
	stage_buf_release(buf);
}

static void on_alarm(int signal)
{
}

TEST_F(far, signal_ends_a_wait_for_local_memory)
{
	const struct itimerval often = { { 0, 2000 }, { 0, 2000 } };
	struct stage_buf *buf, *more;

	ASSERT_OK(stage_buf_alloc(CTX, 47 * MIB, NULL, &buf));
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_alarm }, NULL);
	setitimer(ITIMER_REAL, &often, NULL);
	EXPECT_EQ(-EINTR, stage_buf_alloc(CTX, 2 * MIB, OPTS(.flags = STAGE_WAIT), &more));
	setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL);
	stage_buf_release(buf);
}

static void *put_when_there_is_memory(void *map)
{
	return (void *)(intptr_t)bytes_put(map, 2, 20 * MIB, OPTS(.flags = STAGE_WAIT));
}

TEST_F(far, full_pool_of_the_server_refuses_or_makes_wait)
{
	struct stage_map *map = BYTES(CTX, "m");
	uint64_t refusals;
	pthread_t thread;
	void *ret;

	ASSERT_OK(bytes_put(map, 1, 20 * MIB, NULL));
	EXPECT_ERROR(-ENOMEM, "map \"m\"", bytes_put(map, 2, 20 * MIB, NULL));
	EXPECT_EQ(-ENOMEM, bytes_put(map, 2, 33 * MIB, OPTS(.flags = STAGE_WAIT)));
	EXPECT_ERROR(
		-ETIMEDOUT, "pool",
		bytes_put(map, 2, 13 * MIB,
			  OPTS(.flags = STAGE_WAIT, .deadline = stage_deadline(50 * STAGE_MSEC))));

	refusals = pool_stats(_metadata, CTX).refusals;
	ASSERT_EQ(0, pthread_create(&thread, NULL, put_when_there_is_memory, map));
	WAIT_UNTIL(pool_stats(_metadata, CTX).refusals > refusals);
	bytes_pop(_metadata, map, 1, 20 * MIB);
	pthread_join(thread, &ret);
	EXPECT_NULL(ret);
	bytes_pop(_metadata, map, 2, 20 * MIB);
}

TEST_F(far, rings_have_their_limits)
{
	struct stage_ring *ring;

	EXPECT_ERROR(-EINVAL, "at least one", stage_ring_new(CTX, 0, &ring));
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_ENTRIES",
		     stage_ring_new(CTX, STAGE_MAX_ENTRIES + 1, &ring));
	ASSERT_OK(stage_ring_new(CTX, STAGE_MAX_ENTRIES, &ring));
	stage_ring_free(ring);
}

/* Each generation forks the next, and then puts its own number. */
static void put_from_descendants(TH_CASE, struct pair *pair, struct stage_map *map, int nr)
{
	int generation = 0;
	pid_t pid = 0;

	while (generation < nr && !(pid = child_fork(_metadata))) {
		generation++;
		EXPECT_ERROR(-EBADF, pair->url, bytes_put(map, generation, 8, NULL));
		stage_close(pair->ctx);
		pair_expect_ucx_in_child(_metadata, pair);
		pair->ctx = pair_connect(_metadata, pair, NULL);
		map = BYTES(pair->ctx, "m");
	}
	if (pid)
		child_wait(_metadata, pid);
	if (!generation)
		return;
	ASSERT_OK(bytes_put(map, generation, MIB, NULL));
	stage_close(pair->ctx);
	child_exit();
}

TEST_F(far, forked_children_connect_anew)
{
	struct stage_map *map = BYTES(CTX, "m");
	bool children_connect = !HAVE_THREAD_SANITIZER || strcmp(variant->scheme, "ucx") != 0;

	put_from_descendants(_metadata, &self->pair, map, 2);
	for (int64_t key = 1; key <= 2 && children_connect; key++)
		bytes_pop(_metadata, map, key, MIB);
	/* The carrier still works here, which it would not if a child had upset it. */
	stage_close(pair_connect(_metadata, &self->pair, NULL));
}

FIXTURE(near)
{
	struct pair pair;
};

ON_EACH_CARRIER(near);

FIXTURE_SETUP(near)
{
	pair_begin(_metadata, &self->pair, variant->scheme);
}

FIXTURE_TEARDOWN(near)
{
	pair_end(_metadata, &self->pair);
}

TEST_F(near, client_may_start_first)
{
	struct pair *pair = &self->pair;
	struct stage_map *map;
	int gate;
	pid_t pid = pair_fork_far(_metadata, pair, &gate);

	if (!pid) {
		EXPECT_ERROR(-ECONNREFUSED, "no server", stage_open(pair->url, NULL, &CTX));
		EXPECT_EQ(-ETIMEDOUT, stage_open(pair->url,
						 OPEN(.flags = STAGE_OPEN_WAIT,
						      .deadline = stage_deadline(5 * STAGE_MSEC)),
						 &CTX));
		pair_invite(_metadata, pair, gate);
		CTX = pair_connect(_metadata, pair, OPEN(.flags = STAGE_OPEN_WAIT));
		ASSERT_OK(stage_map_open(CTX, "m", NULL, OPTS(.flags = STAGE_WAIT), &map));
		ASSERT_OK(bytes_put(map, 1, 8, NULL));
		stage_close(CTX);
		child_exit();
	}
	/* Only to learn of a free port. */
	pair_host(_metadata, pair, NULL);
	stage_close(pair->host);
	pair->host = NULL;
	pair_invite(_metadata, pair, gate);
	ASSERT_LT(0, read(gate, pair->url, sizeof(pair->url)));
	ASSERT_OK(stage_open(pair->url, OPEN(.flags = STAGE_OPEN_LISTEN), &pair->host));
	EXPECT_STREQ(pair->url, stage_endpoint(pair->host));
	EXPECT_ERROR(-EADDRINUSE, pair->url, stage_open(NULL, OPEN(.listen = pair->url), &CTX));
	bytes_pop(_metadata, BYTES(pair->host, "m"), 1, 8);
	child_wait(_metadata, pid);
}

TEST_F(near, closing_host_delivers_what_has_been_popped)
{
	struct pair *pair = &self->pair;
	struct stage_map *map;
	int gate;
	pid_t pid = pair_fork_far(_metadata, pair, &gate);

	if (!pid) {
		struct stage_ring *ring =
			ring_new(_metadata, CTX = pair_connect(_metadata, pair, NULL), 32);
		const struct stage_cqe *cqe;
		struct stage_tensor tensor;

		map = BYTES(CTX, "m");
		for (int64_t key = 0; key <= 16; key++)
			ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, key), map, key, NULL));
		for (int64_t key = 0; key < 16; key++, stage_ring_cqe_seen(ring)) {
			ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
			ASSERT_EQ(1, stage_cqe_view(ring, cqe, &tensor, 1));
			bytes_expect(_metadata, &tensor, 2 * MIB, key);
		}
		EXPECT_ERROR(-ECONNRESET, "has ended", stage_ring_wait_cqe(ring, 0, &cqe));
		stage_close(CTX);
		child_exit();
	}
	pair_host(_metadata, pair, NULL);
	map = BYTES(pair->host, "m");
	for (int64_t key = 0; key < 16; key++)
		ASSERT_OK(bytes_put(map, key, 2 * MIB, NULL));
	pair_invite(_metadata, pair, gate);
	WAIT_UNTIL(!stage_size(map));
	stage_close(pair->host);
	pair->host = NULL;
	child_wait(_metadata, pid);
}

TEST_F(near, idle_link_outlasts_the_shorter_timeout)
{
	uint64_t timeout = scaled(400 * STAGE_MSEC);
	struct stage_tuple *tuple;

	pair_host(_metadata, &self->pair, OPEN(.peer_timeout = timeout));
	CTX = pair_connect(_metadata, &self->pair, OPEN(.peer_timeout = 3600 * STAGE_SEC));
	EXPECT_EQ(-ETIMEDOUT, stage_pop(BYTES(CTX, "m"), 1,
					OPTS(.deadline = stage_deadline(2 * timeout)), &tuple));
}

TEST_F(near, open_says_what_is_wrong)
{
	static const char *const bad[] = { ANY_SCHEME "://",
					   ANY_SCHEME "://127.0.0.1",
					   ANY_SCHEME "://127.0.0.1:",
					   ANY_SCHEME "://:1",
					   ANY_SCHEME "://127.0.0.1:65536",
					   ANY_SCHEME "://127.0.0.1:-1",
					   ANY_SCHEME "://127.0.0.1:1/",
					   ANY_SCHEME "://::1:1",
					   ANY_SCHEME "://[]:1",
					   "tcp://127.0.0.1:1" };

	for (size_t i = 0; i < sizeof(bad) / sizeof(*bad); i++) {
		EXPECT_ERROR(-EINVAL, bad[i], stage_open(bad[i], NULL, &CTX));
		EXPECT_ERROR(-EINVAL, bad[i], stage_open(NULL, OPEN(.listen = bad[i]), &CTX));
	}
	EXPECT_ERROR(-ECONNREFUSED, "begins with tls://", stage_open("127.0.0.1:1", NULL, &CTX));
	EXPECT_ERROR(-EINVAL, "tls://ADDRESS:PORT",
		     stage_open(NULL, OPEN(.listen = "127.0.0.1:1"), &CTX));
	EXPECT_ERROR(-EINVAL, "STAGE_OPEN_LISTEN",
		     stage_open("name", OPEN(.listen = ANY_SCHEME "://127.0.0.1:0"), &CTX));
	EXPECT_ERROR(
		-EINVAL, "both",
		stage_open(ANY_SCHEME "://127.0.0.1:0",
			   OPEN(.flags = STAGE_OPEN_LISTEN, .listen = ANY_SCHEME "://127.0.0.1:0"),
			   &CTX));
	EXPECT_ERROR(-EINVAL, "peer timeout",
		     stage_open(ANY_SCHEME "://127.0.0.1:0", OPEN(.peer_timeout = 5), &CTX));
	setenv("STAGE_PEER_TIMEOUT", "1.5", 1);
	EXPECT_ERROR(-EINVAL, "STAGE_PEER_TIMEOUT",
		     stage_open(ANY_SCHEME "://127.0.0.1:0", NULL, &CTX));

	ASSERT_OK(stage_open(NULL, NULL, &self->pair.host));
	EXPECT_NULL(stage_listening(self->pair.host));
}

TEST_HARNESS_MAIN
