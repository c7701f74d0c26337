/* What a context still owes its server when its close has used up the grace. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "net/pair.h"
#include "support/process.h"

#define LIMIT	(8 * MIB)
#define NR_KEYS 3
/* Longer than any case may take. */
#define PATIENT (600 * STAGE_SEC)

/* The server is a child. The case looks on through a plain local context. */
FIXTURE(linger)
{
	struct pair pair;
	char name[64];
	struct stage_map *watched;
};

FIXTURE_VARIANT(linger)
{
	const char *scheme;
	uint32_t flags;
};

ON_TLS(linger)
ON_UCX(linger)
FIXTURE_VARIANT_ADD(linger, reconnecting){ ANY_SCHEME, STAGE_OPEN_RECONNECT };
FIXTURE_VARIANT_ADD(linger, local){ NULL, STAGE_OPEN_RECONNECT };

/* A tuple of the first size travels with its request. One of the last needs a quarter of the pool.
 */
static const size_t sizes[NR_KEYS] = { 8, 100000, 2 * MIB };

static void run_server(TH_CASE, FIXTURE_DATA(linger) *self, int sock)
{
	struct pair *pair = &self->pair;

	snprintf(pair->url, sizeof(pair->url), "%s://%s:0", pair->scheme ?: "", pair->near_address);
	ASSERT_OK(
		stage_open(self->name,
			   OPEN(.flags = STAGE_OPEN_LISTEN, .pool_limit = LIMIT,
				.peer_timeout = PATIENT, .listen = pair->scheme ? pair->url : NULL),
			   &pair->host));
	snprintf(pair->url, sizeof(pair->url), "%s", stage_listening(pair->host) ?: self->name);
	pair_invite(_metadata, pair, sock);
	child_linger(NULL);
}

FIXTURE_SETUP(linger)
{
	struct pair *pair = &self->pair;
	int socks[2];

	pair_begin(_metadata, pair, variant->scheme);
	endpoint_make_up(self->name, sizeof(self->name));
	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, socks));
	pair->server = child_fork(_metadata);
	if (!pair->server)
		run_server(_metadata, self, socks[1]);
	close(socks[1]);
	ASSERT_LT(0, read(socks[0], pair->url, sizeof(pair->url)));
	close(socks[0]);
	ASSERT_OK(stage_open(self->name, NULL, &pair->ctx));
	self->watched = BYTES(pair->ctx, "m");
}

static bool any_context_lingers(void)
{
	bool any = false;
	glob_t names;

	if (glob("/proc/self/task/*/comm", 0, NULL, &names))
		return true;
	for (size_t i = 0; i < names.gl_pathc; i++) {
		FILE *file = fopen(names.gl_pathv[i], "re");
		char name[32];

		if (!file)
			continue;
		any |= fgets(name, sizeof(name), file) && strcmp(name, "stage-remote\n") == 0;
		fclose(file);
	}
	globfree(&names);
	return any;
}

/* An exit waits only for tuples, and a leak check would see a link that is still open. */
FIXTURE_TEARDOWN(linger)
{
	kill(self->pair.server, SIGCONT);
	WAIT_UNTIL(!any_context_lingers());
	pair_end(_metadata, &self->pair);
}

#define CONNECT(timeout)                                                     \
	pair_connect(_metadata, &self->pair,                                 \
		     OPEN(.flags = variant->flags, .grace = 30 * STAGE_MSEC, \
			  .peer_timeout = (timeout)))

/* Leaves all keys popped and untaken in a ring, as a consumer that reads ahead does. */
static void read_ahead(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_map *map = BYTES(ctx, "m");
	struct stage_ring *ring;

	ASSERT_OK(stage_ring_new_opts(ctx, NR_KEYS, NULL, &ring));
	for (int64_t key = 0; key < NR_KEYS; key++) {
		ASSERT_OK(bytes_put(map, key, sizes[key], NULL));
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, key), map, key, NULL));
	}
	ASSERT_OK(stage_ring_submit_and_wait(ring, NR_KEYS, 0));
	ASSERT_EQ(0, stage_size(map));
}

/* Once the client has gone, nothing more can come. */
static void expect_all_back(TH_CASE, FIXTURE_DATA(linger) *self, uint32_t clients)
{
	struct stage_tuple *tuple;

	WAIT_UNTIL(server_stats(_metadata, self->pair.ctx).clients == clients);
	for (int64_t key = 0; key < NR_KEYS; key++) {
		ASSERT_OK(stage_popitem(self->watched, NOWAIT, &tuple));
		EXPECT_EQ(key, tuple->key);
		bytes_expect(_metadata, &tuple->tensors[0], sizes[key], key);
		stage_tuple_release(tuple);
	}
	EXPECT_EQ(0, stage_size(self->watched));
}

static uint32_t count_clients(TH_CASE, FIXTURE_DATA(linger) *self)
{
	return server_stats(_metadata, self->pair.ctx).clients;
}

TEST_F(linger, tuples_go_back_after_the_close_and_then_all_is_freed)
{
	uint32_t clients = count_clients(_metadata, self);
	struct stage_ctx *ctx;
	struct stage_buf *kept;
	unsigned int fds;

	/* A carrier keeps some descriptors from its first use on. */
	stage_close(CONNECT(PATIENT));
	fds = count_fds(_metadata, getpid());
	ctx = CONNECT(PATIENT);
	ASSERT_OK(stage_buf_alloc(ctx, MIB, NULL, &kept));
	memset(stage_buf_data(kept), 'k', MIB);
	read_ahead(_metadata, ctx);
	child_stop(_metadata, self->pair.server);
	stage_close(ctx);
	kill(self->pair.server, SIGCONT);
	expect_all_back(_metadata, self, clients);
	EXPECT_EQ(0, stage_prepare_exit());
	EXPECT_GE(fds, count_fds(_metadata, getpid()));
	EXPECT_EQ('k', ((char *)stage_buf_data(kept))[MIB - 1]);
	stage_buf_release(kept);
}

TEST_F(linger, a_tuple_waits_for_memory_after_the_close)
{
	uint32_t clients = count_clients(_metadata, self);
	struct stage_ctx *ctx = CONNECT(PATIENT);
	struct stage_buf *fill;

	read_ahead(_metadata, ctx);
	ASSERT_OK(
		stage_buf_alloc(self->pair.ctx, LIMIT - MIB / 2, OPTS(.flags = STAGE_WAIT), &fill));
	stage_close(ctx);
	EXPECT_EQ(0, stage_contains(self->watched, NR_KEYS - 1));
	stage_buf_release(fill);
	expect_all_back(_metadata, self, clients);
}

/* Returns once the child has closed its context on a stopped server. It then calls exit(). */
static pid_t close_and_exit(TH_CASE, FIXTURE_DATA(linger) *self,
			    const FIXTURE_VARIANT(linger) * variant)
{
	atomic_int *step = SHARED(atomic_int);
	pid_t pid = child_fork(_metadata);
	struct stage_ctx *ctx;

	if (pid) {
		WAIT_UNTIL(*step == 1);
		child_stop(_metadata, self->pair.server);
		*step = 2;
		WAIT_UNTIL(*step == 3);
		return pid;
	}
	ctx = CONNECT(PATIENT);
	read_ahead(_metadata, ctx);
	*step = 1;
	WAIT_UNTIL(*step == 2);
	stage_close(ctx);
	*step = 3;
	exit(0);
}

TEST_F(linger, an_exit_waits_for_the_tuples)
{
	uint32_t clients = count_clients(_metadata, self);
	pid_t pid = close_and_exit(_metadata, self, variant);

	kill(self->pair.server, SIGCONT);
	child_wait(_metadata, pid);
	expect_all_back(_metadata, self, clients);
}

TEST_F(linger, a_tuple_that_is_given_up_is_reported)
{
	struct stage_ctx *ctx = CONNECT(scaled(STAGE_SEC));

	read_ahead(_metadata, ctx);
	child_stop(_metadata, self->pair.server);
	stage_close(ctx);
	EXPECT_ERROR(-ETIMEDOUT, "may be lost", stage_prepare_exit());
}

TEST_F(linger, a_failed_writer_is_reported_from_behind_a_ring_that_has_yet_to_open)
{
	struct stage_ctx *ctx = CONNECT(PATIENT);
	struct stage_tuple *tuple;
	struct stage_ring *ring;
	struct stage_map *map;

	ASSERT_OK(stage_map_open(ctx, "m", NULL, OPTS(.flags = STAGE_WATCHED), &map));
	child_stop(_metadata, self->pair.server);
	EXPECT_EQ(-ETIMEDOUT, stage_ring_new_opts(ctx, 1, OPTS(.deadline = 1), &ring));
	stage_map_abandon(map);
	stage_close(ctx);
	kill(self->pair.server, SIGCONT);
	EXPECT_EQ(-EOWNERDEAD, stage_popitem(self->watched, NULL, &tuple));
}

TEST_HARNESS_MAIN
