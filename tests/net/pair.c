#include "net/pair.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../../tools/bench/hosts-pair.h"

const char *scratch_file(TH_CASE, char path[64], const char *text)
{
	int fd = memfd_create("scratch", MFD_CLOEXEC);

	ASSERT_LE(0, fd);
	ASSERT_EQ((ssize_t)strlen(text), write(fd, text, strlen(text)));
	snprintf(path, 64, "/proc/%d/fd/%d", getpid(), fd);
	return path;
}

uint64_t limit_descriptors(TH_CASE, uint64_t nr)
{
	struct rlimit limit;

	ASSERT_EQ(0, getrlimit(RLIMIT_NOFILE, &limit));
	ASSERT_EQ(0, setrlimit(RLIMIT_NOFILE, &(struct rlimit){ nr, limit.rlim_max }));
	return limit.rlim_cur;
}

uint64_t scaled(uint64_t nanoseconds)
{
	return (uint64_t)((double)nanoseconds *
			  strtod(getenv("STAGE_TEST_TIMEOUT_SCALE") ?: "1", NULL));
}

void pair_begin(TH_CASE, struct pair *pair, const char *scheme)
{
	char path[64];

	*pair = (struct pair){ pair_create(), NEAR_ADDRESS, FAR_ADDRESS, scheme };
	if (pair->far < 0) {
		pair->near_address = pair->far_address = "127.0.0.1";
		setenv("UCX_TLS", "tcp", 1);
		setenv("UCX_NET_DEVICES", "lo", 1);
	}
	setenv("STAGE_SECRET_FILE", scratch_file(_metadata, path, "the secret of these tests\n"),
	       1);
	/* For a test that is run by hand, from the top of the build tree. */
	setenv("STAGE_NET_MODULE", "libstage/.libs/libstage-net.so", 0);
	unsetenv("STAGE_PEER_TIMEOUT");
	unsetenv("STAGE_CLUSTER_FILE");
	unsetenv("TF_CONFIG");
}

void pair_end(TH_CASE, struct pair *pair)
{
	stage_close(pair->ctx);
	stage_close(pair->host);
	if (pair->server)
		child_kill(_metadata, pair->server);
}

static void host_at(TH_CASE, struct pair *pair, const char *address,
		    const struct stage_open_opts *given)
{
	struct stage_open_opts opts = given ? *given : *OPEN();
	char url[64];

	snprintf(url, sizeof(url), "%s://%s:0", pair->scheme, address);
	opts.listen = url;
	ASSERT_OK(stage_open(NULL, &opts, &pair->host));
	snprintf(pair->url, sizeof(pair->url), "%s", stage_listening(pair->host));
}

void pair_host(TH_CASE, struct pair *pair, const struct stage_open_opts *opts)
{
	host_at(_metadata, pair, pair->near_address, opts);
}

/* Sets *@sock to each side's end of a pair. */
static pid_t fork_far(TH_CASE, const struct pair *pair, int *sock)
{
	int socks[2];
	pid_t pid;

	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, socks));
	pid = child_fork(_metadata);
	*sock = socks[!pid];
	close(socks[!!pid]);
	if (!pid && pair->far >= 0)
		pair_enter_far(pair->far);
	return pid;
}

static void await_invitation(TH_CASE, struct pair *pair, int sock)
{
	ASSERT_EQ((ssize_t)sizeof(pair->url), read(sock, pair->url, sizeof(pair->url)));
}

void pair_invite(TH_CASE, const struct pair *pair, int gate)
{
	ASSERT_EQ((ssize_t)sizeof(pair->url), write(gate, pair->url, sizeof(pair->url)));
}

pid_t pair_fork_far(TH_CASE, struct pair *pair, int *gate)
{
	pid_t pid = fork_far(_metadata, pair, gate);

	if (!pid)
		await_invitation(_metadata, pair, *gate);
	return pid;
}

void pair_host_far(TH_CASE, struct pair *pair, const struct stage_open_opts *opts)
{
	int sock;

	pair->server = fork_far(_metadata, pair, &sock);
	if (pair->server) {
		await_invitation(_metadata, pair, sock);
		close(sock);
		return;
	}
	host_at(_metadata, pair, pair->far_address, opts);
	pair_invite(_metadata, pair, sock);
	for (;;)
		pause();
}

struct stage_ctx *pair_connect(TH_CASE, const struct pair *pair, const struct stage_open_opts *opts)
{
	struct stage_ctx *ctx = NULL;

	ASSERT_OK(stage_open(pair->url, opts, &ctx));
	return ctx;
}

void pair_expect_ucx_in_child(TH_CASE, const struct pair *pair)
{
	struct stage_ctx *ctx;

	if (!HAVE_THREAD_SANITIZER || strcmp(pair->scheme, "ucx") != 0)
		return;
	EXPECT_ERROR(-EPROTONOSUPPORT, "ThreadSanitizer", stage_open(pair->url, NULL, &ctx));
	child_exit();
}

struct stage_map *bytes_open(TH_CASE, struct stage_ctx *ctx, const char *name,
			     struct stage_map_desc desc)
{
	struct stage_map *map = NULL;

	desc.size = sizeof(desc);
	desc.fields = &(struct stage_field){ .dtype = STAGE_UINT8 };
	desc.nr_fields = 1;
	ASSERT_OK(stage_map_open(ctx, name, &desc, NULL, &map));
	return map;
}

/* A prime, so that a piece of any likely size shows if it is out of place. */
#define PERIOD 4093

static uint8_t *pattern(size_t size, int64_t seed)
{
	uint8_t *bytes = malloc(size + PERIOD);

	for (size_t i = 0; bytes && i < PERIOD; i++)
		bytes[i] = (uint8_t)((i * i >> 3) + i + seed * 37);
	for (size_t at = PERIOD; bytes && at < size; at += PERIOD)
		memcpy(bytes + at, bytes, PERIOD);
	return bytes;
}

int bytes_put(struct stage_map *map, int64_t key, size_t size, const struct stage_opts *opts)
{
	struct stage_tensor tensor = { .data = pattern(size, key),
				       STAGE_SHAPE(size),
				       .dtype = STAGE_UINT8 };
	int ret = stage_put(map, key, &tensor, 1, opts);

	free(tensor.data);
	return ret;
}

void bytes_queue(TH_CASE, struct stage_ring *ring, struct stage_map *map, int64_t key, size_t size,
		 bool any_key, const struct stage_opts *opts)
{
	struct stage_sqe *sqe = ring_sqe(_metadata, ring, key);
	struct stage_tensor tensor = { .data = pattern(size, key),
				       STAGE_SHAPE(size),
				       .dtype = STAGE_UINT8 };
	int ret = any_key ? stage_prep_append(sqe, map, &tensor, 1, opts) :
			    stage_prep_put(sqe, map, key, &tensor, 1, opts);

	free(tensor.data);
	ASSERT_OK(ret);
}

void bytes_expect(TH_CASE, const struct stage_tensor *tensor, size_t size, int64_t seed)
{
	uint8_t *expected = pattern(size, seed);

	EXPECT_EQ(size, tensor->nbytes);
	EXPECT_TRUE(expected && size == tensor->nbytes && !memcmp(expected, tensor->data, size));
	free(expected);
}

void bytes_pop(TH_CASE, struct stage_map *map, int64_t key, size_t size)
{
	struct stage_tuple *tuple;

	ASSERT_OK(stage_pop(map, key, NULL, &tuple));
	bytes_expect(_metadata, &tuple->tensors[0], size, key);
	stage_tuple_release(tuple);
}
