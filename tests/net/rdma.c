/*
 * Links over Soft-RoCE, for test-rdma.sh. Its guest has rxe0 and rxe1, which cannot reach each
 * other.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "net/pair.h"

FIXTURE(rdma)
{
	struct pair pair;
};

FIXTURE_SETUP(rdma)
{
	char path[64];

	self->pair = (struct pair){ -1, "10.77.0.1", "10.77.0.1", "ucx" };
	setenv("STAGE_SECRET_FILE", scratch_file(_metadata, path, "the secret of these tests"), 1);
	setenv("UCX_TLS", "\\rc_verbs,tcp", 1);
	setenv("UCX_NET_DEVICES", "rxe0:1,veth0", 1);
	setenv("UCX_IB_GID_INDEX", "1", 1);
}

FIXTURE_TEARDOWN(rdma)
{
	pair_end(_metadata, &self->pair);
}

static long packets_sent(TH_CASE)
{
	FILE *file = fopen("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts", "re");
	char text[32] = "";

	ASSERT_TRUE(file && fgets(text, sizeof(text), file));
	fclose(file);
	return strtol(text, NULL, 10);
}

static void put_and_pop(TH_CASE, struct stage_map *map, int64_t key)
{
	ASSERT_OK(bytes_put(map, key, MIB, NULL));
	bytes_pop(_metadata, map, key, MIB);
}

/* The card keeps the pages that were registered, so UCX must hear when the pool frees them. */
static void use_pages_again(TH_CASE, struct pair *pair, bool load_ucx_first)
{
	long packets = packets_sent(_metadata);
	struct stage_map *map;
	int gate;
	pid_t pid = pair_fork_far(_metadata, pair, &gate);

	if (!pid) {
		pair->ctx = pair_connect(_metadata, pair, NULL);
		map = BYTES(pair->ctx, "m");
		put_and_pop(_metadata, map, 1);
		WAIT_UNTIL(pool_stats(_metadata, pair->ctx).resident < MIB);
		put_and_pop(_metadata, map, 2);
		stage_close(pair->ctx);
		child_exit();
	}
	if (load_ucx_first)
		ASSERT_TRUE(dlopen("libucp.so.0", RTLD_NOW));
	pair_host(_metadata, pair, NULL);
	pair_invite(_metadata, pair, gate);
	child_wait(_metadata, pid);
	/* A packet holds 1 KiB, so this shows that the payloads did not take TCP. */
	EXPECT_LE(2048, packets_sent(_metadata) - packets);
}

TEST_F(rdma, pages_that_were_given_back)
{
	use_pages_again(_metadata, &self->pair, false);
}

TEST_F(rdma, the_same_if_the_program_loaded_ucx_first)
{
	use_pages_again(_metadata, &self->pair, true);
}

TEST_F(rdma, dead_port_falls_back_to_tcp)
{
	pair_host_far(_metadata, &self->pair, NULL);
	setenv("UCX_NET_DEVICES", "rxe1:1,veth0", 1);
	self->pair.ctx = pair_connect(_metadata, &self->pair, NULL);
	put_and_pop(_metadata, BYTES(self->pair.ctx, "m"), 1);
}

TEST_HARNESS_MAIN
