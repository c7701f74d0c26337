/* What tls:// hides and what it turns away, while another client carries on. */
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../../tools/bench/hosts-pair.h"
#include "io/barrier.h"
#include "net/forwarder.h"
#include "support/process.h"

#define URL (self->pair.url)
#define CTX (self->pair.ctx)

FIXTURE(tls)
{
	struct pair pair;
	struct stage_map *map;
	struct forwarder forwarder;
	uint64_t refused, evicted;
};

FIXTURE_SETUP(tls)
{
	uint64_t usual;

	pair_begin(_metadata, &self->pair, "tls");
	usual = limit_descriptors(_metadata, 1024);
	pair_host_far(_metadata, &self->pair, NULL);
	limit_descriptors(_metadata, usual);
	CTX = pair_connect(_metadata, &self->pair, NULL);
	self->map = BYTES(CTX, "m");
}

FIXTURE_TEARDOWN(tls)
{
	forwarder_free(&self->forwarder);
	EXPECT_EQ(0, bytes_put(self->map, 99, MIB, NULL));
	bytes_pop(_metadata, self->map, 99, MIB);
	WAIT_UNTIL(server_stats(_metadata, CTX).clients == 2);
	WAIT_UNTIL(server_stats(_metadata, CTX).refused >= self->refused);
	EXPECT_EQ(self->refused, server_stats(_metadata, CTX).refused);
	EXPECT_EQ(self->evicted, server_stats(_metadata, CTX).evicted);
	EXPECT_EQ(0, pool_stats(_metadata, CTX).in_use);
	pair_end(_metadata, &self->pair);
}

static struct stage_ctx *connect_forwarded(TH_CASE, FIXTURE_DATA(tls) *self)
{
	struct stage_ctx *ctx = NULL;

	forwarder_start(_metadata, &self->forwarder, URL);
	ASSERT_OK(stage_open(self->forwarder.url, NULL, &ctx));
	return ctx;
}

/* In the arguments, attached to a frame, and sent separately. */
TEST_F(tls, capture_of_a_forwarded_port_holds_no_payload)
{
	static const size_t sizes[] = { 64, 4096, MIB };
	static const char word[16] = "a tensor's bytes";
	struct stage_ctx *ctx = connect_forwarded(_metadata, self);
	struct stage_map *map = BYTES(ctx, "a map's name");
	struct forwarder *forwarder = &self->forwarder;
	static char bytes[MIB];

	for (size_t at = 0; at < sizeof(bytes); at += sizeof(word))
		memcpy(bytes + at, word, sizeof(word));
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		struct stage_tensor tensor = { bytes, STAGE_SHAPE(sizes[i]), .dtype = STAGE_UINT8 };
		struct stage_tuple *tuple;

		ASSERT_OK(stage_put(map, 1, &tensor, 1, NULL));
		ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
		EXPECT_EQ(0, memcmp(bytes, tuple->tensors[0].data, sizes[i]));
		stage_tuple_release(tuple);
	}
	stage_close(ctx);
	forwarder_join(forwarder);
	for (int way = TO_SERVER; way <= TO_CLIENT; way++) {
		EXPECT_LT(MIB, forwarder->len[way]);
		EXPECT_NULL(memmem(forwarder->seen[way], forwarder->len[way], word, 8));
		EXPECT_NULL(memmem(forwarder->seen[way], forwarder->len[way], "map's name", 10));
		EXPECT_NULL(memmem(forwarder->seen[way], forwarder->len[way], "secret of", 9));
	}
}

TEST_F(tls, wrong_secret)
{
	struct stage_ctx *ctx;
	char path[64];

	scratch_file(_metadata, path, "the secret of other tests\n");
	EXPECT_ERROR(-EACCES, "another secret",
		     stage_open(URL, OPEN(.secret_file = path, .flags = STAGE_OPEN_WAIT), &ctx));
	self->refused++;
	/* White space around it is no part of it. */
	scratch_file(_metadata, path, " the secret of these tests\r\n\r\n");
	stage_close(pair_connect(_metadata, &self->pair, OPEN(.secret_file = path)));
	/* Nor is a byte order mark. */
	scratch_file(_metadata, path, "\xef\xbb\xbfthe secret of these tests\r\n");
	stage_close(pair_connect(_metadata, &self->pair, OPEN(.secret_file = path)));
}

static void expect_hang_up(TH_CASE, int sock)
{
	char bytes[4096];

	while (recv(sock, bytes, sizeof(bytes), 0) > 0)
		;
	close(sock);
}

TEST_F(tls, replay)
{
	struct stage_ctx *ctx = connect_forwarded(_metadata, self);
	struct forwarder *forwarder = &self->forwarder;
	int sock;

	ASSERT_OK(bytes_put(BYTES(ctx, "m"), 1, 8, NULL));
	stage_close(ctx);
	forwarder_join(forwarder);
	bytes_pop(_metadata, self->map, 1, 8);

	sock = connect_to_url(_metadata, URL);
	ASSERT_LT(0, write(sock, forwarder->seen[TO_SERVER], forwarder->len[TO_SERVER]));
	expect_hang_up(_metadata, sock);
	self->refused++;
	EXPECT_EQ(1, map_stats(_metadata, self->map).puts);
}

TEST_F(tls, changed_byte_of_a_put)
{
	struct stage_ctx *ctx = connect_forwarded(_metadata, self);

	store_release(&self->forwarder.change_at[TO_SERVER], MIB / 2);
	EXPECT_ERROR(-ECONNRESET, "traffic was changed", bytes_put(BYTES(ctx, "m"), 1, MIB, NULL));
	stage_close(ctx);
	forwarder_join(&self->forwarder);
	self->evicted++;
	EXPECT_EQ(0, map_stats(_metadata, self->map).puts);
}

TEST_F(tls, changed_byte_of_a_result)
{
	struct stage_ctx *ctx = connect_forwarded(_metadata, self);
	struct stage_tuple *tuple;

	ASSERT_OK(bytes_put(self->map, 1, MIB, NULL));
	store_release(&self->forwarder.change_at[TO_CLIENT], MIB / 2);
	EXPECT_ERROR(-ECONNRESET, "traffic was changed",
		     stage_lease(BYTES(ctx, "m"), 1, NULL, &tuple));
	stage_close(ctx);
	forwarder_join(&self->forwarder);
	bytes_pop(_metadata, self->map, 1, MIB);
	/* The server counts that only if the client's alert reached it before the hang-up. */
	WAIT_UNTIL(server_stats(_metadata, CTX).clients == 2);
	self->evicted = !!server_stats(_metadata, CTX).evicted;
}

TEST_F(tls, idle_strangers_lock_nobody_out)
{
	int socks[300];

	for (size_t i = 0; i < ARRAY_SIZE(socks); i++)
		socks[i] = connect_to_url(_metadata, URL);
	stage_close(pair_connect(_metadata, &self->pair, NULL));
	for (size_t i = 0; i < ARRAY_SIZE(socks); i++) {
		if (!i)
			expect_hang_up(_metadata, socks[i]);
		else
			close(socks[i]);
	}
	self->refused = ARRAY_SIZE(socks);
}

/* Each direction changes its key after 16,384 records, and each of these payloads takes two. */
TEST_F(tls, link_outlasts_its_first_keys)
{
	struct stage_ring *ring = ring_new(_metadata, CTX, 512);

	for (int round = 0; round < 33; round++) {
		for (int64_t key = 0; key < 256; key++) {
			bytes_queue(_metadata, ring, self->map, key, 4097, false, NULL);
			ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, key), self->map, key,
						 NULL));
		}
		for (int i = 0; i < 512; i++)
			ASSERT_EQ(0, ring_reap(_metadata, ring).res);
	}
}

static int is_ucx(struct dl_phdr_info *info, size_t size, void *unused)
{
	return strstr(info->dlpi_name, "/libuc") != NULL;
}

TEST_F(tls, needs_no_ucx)
{
	struct stage_ctx *ctx;

	ASSERT_OK(stage_open(NULL, OPEN(.listen = "tls://127.0.0.1:0"), &ctx));
	stage_close(ctx);
	EXPECT_EQ(0, dl_iterate_phdr(is_ucx, NULL));
}

FIXTURE(server)
{
	struct pair pair;
};

FIXTURE_SETUP(server)
{
	pair_begin(_metadata, &self->pair, "tls");
}

FIXTURE_TEARDOWN(server)
{
	pair_end(_metadata, &self->pair);
}

TEST_F(server, hangs_up_on_a_silent_caller)
{
	pair_host(_metadata, &self->pair, OPEN(.peer_timeout = 100 * STAGE_MSEC));
	expect_hang_up(_metadata, connect_to_url(_metadata, URL));
	EXPECT_EQ(1, server_stats(_metadata, self->pair.host).refused);
}

TEST_F(server, that_is_short_of_descriptors_refuses)
{
	uint64_t usual = limit_descriptors(_metadata, 128);
	struct stage_ctx *ctx;
	int socks[128];

	pair_host_far(_metadata, &self->pair, OPEN(.peer_timeout = 600 * STAGE_SEC));
	limit_descriptors(_metadata, usual);
	CTX = pair_connect(_metadata, &self->pair, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(socks); i++)
		socks[i] = connect_to_url(_metadata, URL);
	EXPECT_ERROR(-EMFILE, "ulimit -n", stage_open(URL, NULL, &ctx));
	EXPECT_EQ(0, bytes_put(BYTES(CTX, "m"), 1, MIB, NULL));
	for (size_t i = 0; i < ARRAY_SIZE(socks); i++)
		close(socks[i]);
}

#define HUGE (64 * MIB)

/* At this rate, HUGE bytes from the near host would take a minute, and outlast the case. */
#define SLOW_THE_LINK()                                            \
	do {                                                       \
		if (self->pair.far < 0)                            \
			SKIP(return, "loopback cannot be slowed"); \
		pair_throttle("8mbit", 64 << 10);                  \
	} while (0)

TEST_F(server, lets_small_requests_and_a_cancel_pass_a_large_put)
{
	struct stage_map *map, *other;
	struct stage_ring *ring;

	pair_host_far(_metadata, &self->pair, NULL);
	CTX = pair_connect(_metadata, &self->pair, NULL);
	SLOW_THE_LINK();
	ring = ring_new(_metadata, CTX, 4);
	map = BYTES(CTX, "m", .capacity = 1);
	bytes_queue(_metadata, ring, map, 1, HUGE, false, NULL);
	ASSERT_OK(stage_ring_submit(ring));
	other = BYTES(CTX, "other");
	ASSERT_OK(bytes_put(other, 1, 4096, NULL));
	bytes_pop(_metadata, other, 1, 4096);

	ASSERT_OK(stage_ring_cancel(ring, 1, 2));
	EXPECT_CQE(ring, 1, -ECANCELED);
	EXPECT_CQE(ring, 2, 1);
	ASSERT_OK(bytes_put(map, 1, 8192, NULL));
	EXPECT_EQ(-EAGAIN, bytes_put(map, 2, HUGE, NOWAIT));
	bytes_queue(_metadata, ring, map, 2, HUGE, false,
		    OPTS(.deadline = stage_deadline(500 * STAGE_MSEC)));
	EXPECT_CQE(ring, 2, -ETIMEDOUT);
	bytes_pop(_metadata, map, 1, 8192);
	EXPECT_EQ(0, pool_stats(_metadata, CTX).in_use);
}

TEST_F(server, lets_small_results_pass_a_large_one)
{
	struct stage_map *map;
	int gate;
	pid_t pid = pair_fork_far(_metadata, &self->pair, &gate);

	if (!pid) {
		struct stage_ring *ring =
			ring_new(_metadata, CTX = pair_connect(_metadata, &self->pair, NULL), 4);

		map = BYTES(CTX, "m");
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 1, NULL));
		ASSERT_OK(stage_ring_submit(ring));
		bytes_pop(_metadata, map, 2, 8192);
		EXPECT_NULL(stage_ring_peek_cqe(ring));
		stage_close(CTX);
		child_exit();
	}
	SLOW_THE_LINK();
	pair_host(_metadata, &self->pair, NULL);
	map = BYTES(self->pair.host, "m");
	ASSERT_OK(bytes_put(map, 1, HUGE, NULL));
	ASSERT_OK(bytes_put(map, 2, 8192, NULL));
	pair_invite(_metadata, &self->pair, gate);
	child_wait(_metadata, pid);
}

/* A sanitizer gives each client's thread and pool far more memory and time. */
#define NR_PROCESSES	    10
#define CLIENTS_PER_PROCESS (HAVE_ADDRESS_SANITIZER || HAVE_THREAD_SANITIZER ? 5 : 100)

static void be_many_clients(TH_CASE, const struct pair *pair, int64_t first_key)
{
	const struct stage_open_opts *opts =
		OPEN(.flags = STAGE_OPEN_NO_SPIN, .peer_timeout = 600 * STAGE_SEC);

	for (int i = 0; i < CLIENTS_PER_PROCESS; i++)
		ASSERT_OK(bytes_put(BYTES(pair_connect(_metadata, pair, opts), "m"), first_key + i,
				    8192, NULL));
	for (;;)
		pause();
}

TEST_F_TIMEOUT(server, holds_a_thousand_clients_with_the_same_threads, 120)
{
	const int nr = NR_PROCESSES * CLIENTS_PER_PROCESS;
	int gates[NR_PROCESSES];
	unsigned int threads;
	pid_t pids[NR_PROCESSES];
	struct stage_map *map;

	limit_descriptors(_metadata, 4096);
	for (int i = 0; i < NR_PROCESSES; i++)
		if (!(pids[i] = pair_fork_far(_metadata, &self->pair, &gates[i])))
			be_many_clients(_metadata, &self->pair, (int64_t)i * CLIENTS_PER_PROCESS);
	pair_host(_metadata, &self->pair, OPEN(.peer_timeout = 600 * STAGE_SEC));
	map = BYTES(self->pair.host, "m");
	threads = count_entries(_metadata, "/proc/self/task");
	for (int i = 0; i < NR_PROCESSES; i++)
		pair_invite(_metadata, &self->pair, gates[i]);
	for (int key = 0; key < nr; key++)
		bytes_pop(_metadata, map, key, 8192);
	EXPECT_EQ(nr + 1, (int)server_stats(_metadata, self->pair.host).clients);
	EXPECT_GE(threads, count_entries(_metadata, "/proc/self/task"));
	for (int i = 0; i < NR_PROCESSES; i++)
		child_kill(_metadata, pids[i]);
}

#ifdef HAVE_UCX
TEST_F(server, listens_on_both_carriers)
{
	struct stage_ctx *ctx;
	char tls[64], ucx[64];

	setenv("UCX_NET_DEVICES", "lo", 1);
	ASSERT_OK(stage_open(NULL, OPEN(.listen = "tls://127.0.0.1:0,ucx://127.0.0.1:0"),
			     &self->pair.host));
	ASSERT_EQ(2, sscanf(stage_listening(self->pair.host), "%63[^,],%63s", tls, ucx));
	ASSERT_OK(stage_open(tls, NULL, &CTX));
	ASSERT_OK(stage_open(ucx, NULL, &ctx));
	ASSERT_OK(bytes_put(BYTES(ctx, "m"), 1, MIB, NULL));
	bytes_pop(_metadata, BYTES(CTX, "m"), 1, MIB);
	stage_close(ctx);

	/* Each port tells a client of the other scheme so. */
	for (int i = 0; i < 3; i++) {
		tls[i] = "ucx"[i];
		ucx[i] = "tls"[i];
	}
	EXPECT_ERROR(-EPROTO, "this port speaks tls://", stage_open(tls, NULL, &ctx));
	EXPECT_ERROR(-EPROTO, "this port speaks ucx://", stage_open(ucx, NULL, &ctx));
}
#endif

TEST_HARNESS_MAIN
