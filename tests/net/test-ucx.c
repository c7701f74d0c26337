/* What UCX would do to a process if the library let it. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "net/pair.h"
#include "support/process.h"

FIXTURE(ucx)
{
	struct pair pair;
};

FIXTURE_SETUP(ucx)
{
	pair_begin(_metadata, &self->pair, "ucx");
}

FIXTURE_TEARDOWN(ucx)
{
	pair_end(_metadata, &self->pair);
}

static void *find_in_ucx(TH_CASE, const char *name)
{
	void *handle = dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD), *symbol;

	ASSERT_TRUE(handle);
	symbol = dlsym(handle, name);
	ASSERT_TRUE(symbol);
	return symbol;
}

static const char *ucx_version(TH_CASE)
{
	const char *(*version)(void) = find_in_ucx(_metadata, "ucp_get_version_string");

	return version();
}

/* CI runs the network tests on a second release of UCX, and names it. */
TEST_F(ucx, is_the_release_that_was_meant)
{
	const char *meant = getenv("STAGE_TEST_UCX_VERSION") ?: "1.";

	pair_host(_metadata, &self->pair, NULL);
	TH_LOG("UCX %s", ucx_version(_metadata));
	EXPECT_EQ(0, strncmp(meant, ucx_version(_metadata), strlen(meant)));
}

TEST_F(ucx, keeps_its_defaults_for_the_program)
{
	int (*get)(const char *name, char *value, size_t size);
	char value[64];

	unsetenv("UCX_LOG_LEVEL");
	pair_host(_metadata, &self->pair, NULL);
	self->pair.ctx = pair_connect(_metadata, &self->pair, NULL);
	get = find_in_ucx(_metadata, "ucs_global_opts_get_value");
	get("LOG_LEVEL", value, sizeof(value));
	EXPECT_STREQ("WARN", value);
	get("MODULES", value, sizeof(value));
	EXPECT_STREQ("all", value);
}

/* TCP's keepalive would end the link within 30 s of an outage, whatever the peer timeout. */
TEST_F(ucx, leaves_a_silent_link_to_the_peer_timeout)
{
	int nr_connections = 0;

	pair_host(_metadata, &self->pair, NULL);
	self->pair.ctx = pair_connect(_metadata, &self->pair, NULL);
	for (int fd = 0; fd < 256; fd++) {
		struct sockaddr_storage peer = { 0 };
		int keepalive = 1;

		if (getpeername(fd, (void *)&peer, &(socklen_t){ sizeof(peer) }) ||
		    peer.ss_family != AF_INET)
			continue;
		nr_connections++;
		getsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &keepalive, &(socklen_t){ sizeof(int) });
		EXPECT_EQ(0, keepalive);
	}
	/* Both ends of the library's socket, and of at least one of UCX's. */
	EXPECT_LE(4, nr_connections);
}

/* A program of 0.1.0 may announce a large put with a small one, to any map and on any ring. */
TEST_F(ucx, starts_all_requests_in_order)
{
	struct stage_map *large, *small, *maps[2];
	struct stage_ring *ring, *reads;

	pair_host(_metadata, &self->pair, NULL);
	self->pair.ctx = pair_connect(_metadata, &self->pair, NULL);
	maps[0] = BYTES(self->pair.host, "large");
	maps[1] = BYTES(self->pair.host, "small");
	reads = ring_new(_metadata, self->pair.host, 2);
	for (int i = 0; i < 2; i++)
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, reads, i), maps[i], 1, NULL));
	ASSERT_OK(stage_ring_submit(reads));

	large = BYTES(self->pair.ctx, "large");
	small = BYTES(self->pair.ctx, "small");
	ring = ring_new(_metadata, self->pair.ctx, 1);
	bytes_queue(_metadata, ring, large, 1, 32 * MIB, false, NULL);
	ASSERT_OK(stage_ring_submit(ring));
	ASSERT_OK(bytes_put(small, 1, 8, NULL));
	EXPECT_CQE(reads, 0, 0);
	EXPECT_CQE(reads, 1, 0);
}

/*
 * UCX warns of a worker that is destroyed with work left, and may then free that twice. Version
 * 1.13 has only to survive the close: see close_endpoint().
 */
TEST_F(ucx, a_close_leaves_no_send_behind)
{
	char path[64], log[4096] = "";
	struct stage_ring *ring;
	struct stage_map *map;

	pair_host_far(_metadata, &self->pair, NULL);
	setenv("UCX_LOG_LEVEL", "warn", 1);
	setenv("UCX_LOG_FILE", scratch_file(_metadata, path, ""), 1);
	self->pair.ctx = pair_connect(_metadata, &self->pair, NULL);
	map = BYTES(self->pair.ctx, "m");
	ring = ring_new(_metadata, self->pair.ctx, 2);
	child_stop(_metadata, self->pair.server);
	for (int64_t key = 0; key < 2; key++)
		bytes_queue(_metadata, ring, map, key, MIB, false, NULL);
	ASSERT_OK(stage_ring_submit(ring));
	stage_close(self->pair.ctx);
	self->pair.ctx = NULL;
	fflush(NULL);
	ASSERT_LE(0, read(open(path, O_RDONLY | O_CLOEXEC), log, sizeof(log) - 1));
	if (strverscmp(ucx_version(_metadata), "1.14") >= 0)
		EXPECT_FALSE(strstr(log, "not returned to mpool"));
}

TEST_F(ucx, without_a_device_is_an_error)
{
	pair_host(_metadata, &self->pair, NULL);
	setenv("UCX_NET_DEVICES", "absent0", 1);
	EXPECT_ERROR(-EIO, "UCX cannot", stage_open(self->pair.url, NULL, &self->pair.ctx));
}

struct caller {
	pthread_t thread;
	const char *url;
	struct stage_ctx *ctx;
	int ret;
};

static void *call(void *arg)
{
	struct caller *caller = arg;

	caller->ret = stage_open(caller->url, NULL, &caller->ctx);
	return NULL;
}

TEST_F(ucx, server_that_is_short_of_descriptors_refuses)
{
	uint64_t usual = limit_descriptors(_metadata, 128);
	struct caller callers[12];
	size_t nr_refused = 0;

	pair_host_far(_metadata, &self->pair, NULL);
	limit_descriptors(_metadata, usual);
	self->pair.ctx = pair_connect(_metadata, &self->pair, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(callers); i++) {
		callers[i] = (struct caller){ .url = self->pair.url };
		ASSERT_EQ(0, pthread_create(&callers[i].thread, NULL, call, &callers[i]));
	}
	for (size_t i = 0; i < ARRAY_SIZE(callers); i++)
		pthread_join(callers[i].thread, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(callers); i++) {
		nr_refused += callers[i].ret == -EMFILE;
		stage_close(callers[i].ctx);
	}
	EXPECT_LT(0, nr_refused);
	EXPECT_EQ(0, bytes_put(BYTES(self->pair.ctx, "m"), 1, MIB, NULL));
}

TEST_F(ucx, client_that_is_short_of_descriptors_fails)
{
	int lowest, ret;

	pair_host_far(_metadata, &self->pair, NULL);
	stage_close(pair_connect(_metadata, &self->pair, NULL));
	lowest = dup(STDERR_FILENO);
	close(lowest);
	for (int spare = 2; spare < 24; spare++) {
		uint64_t usual = limit_descriptors(_metadata, lowest + spare);

		ret = stage_open(self->pair.url, NULL, &self->pair.ctx);
		limit_descriptors(_metadata, usual);
		EXPECT_ERROR(-EMFILE, "ulimit -n", ret);
	}
}

TEST_HARNESS_MAIN
