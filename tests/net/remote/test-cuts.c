/* Contexts that reconnect, over links that are cut while the server lives. */
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>

#include "../../../tools/bench/hosts-pair.h"
#include "net/pair.h"
#include "support/process.h"

#define HOST	  (self->pair.host)
#define RECONNECT OPEN(.flags = STAGE_OPEN_RECONNECT)
#define WINDOW	  8
#define MAX_FDS	  256

FIXTURE(cuts)
{
	struct pair pair;
	uint64_t dice;
};

ON_EACH_CARRIER(cuts);

FIXTURE_SETUP(cuts)
{
	pair_begin(_metadata, &self->pair, variant->scheme);
	self->dice = number_from_env("STAGE_TEST_SEED", 1);
}

FIXTURE_TEARDOWN(cuts)
{
	pair_end(_metadata, &self->pair);
}

static bool is_end_of_link(int sock, int port)
{
	struct sockaddr_in own = { 0 }, peer = { 0 };

	return !getsockname(sock, (void *)&own, &(socklen_t){ sizeof(own) }) &&
	       !getpeername(sock, (void *)&peer, &(socklen_t){ sizeof(peer) }) &&
	       own.sin_family == AF_INET &&
	       (ntohs(own.sin_port) == port || ntohs(peer.sin_port) == port);
}

/* Resets either end of any link in this process, and so drops what it had queued. */
static bool cut_any(FIXTURE_DATA(cuts) *self)
{
	int port = (int)strtol(strrchr(self->pair.url, ':') + 1, NULL, 10), socks[MAX_FDS];
	unsigned int nr = 0;

	/* Look at duplicates, since other threads close these descriptors and open others. */
	for (int fd = 0; fd < MAX_FDS; fd++) {
		socks[nr] = is_end_of_link(fd, port) ? fcntl(fd, F_DUPFD_CLOEXEC, MAX_FDS) : -1;
		if (is_end_of_link(socks[nr], port))
			nr++;
		else
			close(socks[nr]);
	}
	if (nr && connect(socks[next_random(&self->dice) % nr], &(struct sockaddr){ AF_UNSPEC },
			  sizeof(struct sockaddr)))
		abort();
	for (unsigned int i = 0; i < nr; i++)
		close(socks[i]);
	return nr;
}

struct stream {
	struct __test_metadata *metadata;
	struct stage_ctx *producer, *consumer;
	atomic_long nr_put, nr_popped;
	atomic_bool enough;
	size_t scale; /* of the largest items */
};

/* In the ring, in the frame, and by themselves in one piece or several. */
static size_t size_of(int64_t item, size_t scale)
{
	static const size_t sizes[] = { 8, 2000, 8, 20000, 300, 8, 150000 };
	size_t size = sizes[item % ARRAY_SIZE(sizes)];

	return size < 20000 ? size : size * scale;
}

/* The map picks the keys, so a put that was applied twice would not be refused. */
static void *produce(void *arg)
{
	struct stream *stream = arg;
	struct __test_metadata *_metadata = stream->metadata;
	struct stage_ring *ring = ring_new(_metadata, stream->producer, WINDOW);
	struct stage_map *map = BYTES(stream->producer, "m", .capacity = 4);

	while (!stream->enough || stage_ring_in_flight(ring)) {
		struct stage_cqe cqe;

		for (; !stream->enough && stage_ring_in_flight(ring) < WINDOW; stream->nr_put++)
			bytes_queue(_metadata, ring, map, stream->nr_put,
				    size_of(stream->nr_put, stream->scale), true, NULL);
		cqe = ring_reap(_metadata, ring);
		ASSERT_EQ(0, cqe.res);
	}
	ASSERT_OK(stage_finish(map));
	return NULL;
}

/* All its requests share one user_data, and it opens and closes things as it goes. */
static void *consume(void *arg)
{
	struct stream *stream = arg;
	struct __test_metadata *_metadata = stream->metadata;
	int ret = 0;

	while (!ret) {
		struct stage_map *map = BYTES(stream->consumer, "m", .capacity = 4);
		struct stage_ring *ring = ring_new(_metadata, stream->consumer, WINDOW);

		for (int i = 0; i < WINDOW; i++)
			ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 0), map, NULL));
		for (const struct stage_cqe *cqe; !stage_ring_wait_cqe(ring, 0, &cqe);) {
			struct stage_tensor tensor;

			ret = cqe->res;
			if (!ret) {
				ASSERT_EQ(1, stage_cqe_view(ring, cqe, &tensor, 1));
				bytes_expect(_metadata, &tensor,
					     size_of(stream->nr_popped, stream->scale),
					     stream->nr_popped);
				stream->nr_popped++;
			}
			stage_ring_cqe_seen(ring);
		}
		ASSERT_EQ(0, stage_ring_in_flight(ring));
		stage_ring_free(ring);
		stage_map_close(map);
	}
	EXPECT_EQ(-EPIPE, ret);
	return NULL;
}

static void stream_through_cuts(TH_CASE, FIXTURE_DATA(cuts) *self, uint64_t nr_cuts, size_t scale)
{
	struct stream stream = { _metadata, .scale = scale };
	pthread_t producer, consumer;
	struct stage_map *map;

	pair_host(_metadata, &self->pair, NULL);
	map = BYTES(HOST, "m", .capacity = 4);
	stream.producer = pair_connect(_metadata, &self->pair, RECONNECT);
	stream.consumer = pair_connect(_metadata, &self->pair, RECONNECT);
	ASSERT_EQ(0, pthread_create(&producer, NULL, produce, &stream));
	ASSERT_EQ(0, pthread_create(&consumer, NULL, consume, &stream));
	for (uint64_t done = 0; done < nr_cuts; done += cut_any(self)) {
		/* With no further item, the cut may hit a link that is just resuming. */
		long next = stream.nr_popped + (long)(next_random(&self->dice) % 3) * WINDOW;

		do
			usleep(next_random(&self->dice) % 1000);
		while (stream.nr_popped < next);
	}
	stream.enough = true;
	pthread_join(producer, NULL);
	pthread_join(consumer, NULL);
	TH_LOG("%ld items passed", (long)stream.nr_popped);
	EXPECT_EQ(stream.nr_put, stream.nr_popped);
	stage_close(stream.producer);
	stage_close(stream.consumer);
	EXPECT_EQ(stream.nr_put, (long)map_stats(_metadata, map).puts);
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(0, server_stats(_metadata, HOST).evicted);
	WAIT_UNTIL(!pool_stats(_metadata, HOST).in_use);
}

TEST_F_TIMEOUT(cuts, every_item_passes_once, 120)
{
	stream_through_cuts(_metadata, self, number_from_env("STAGE_TEST_CUTS", 200), 1);
}

/* Each of the largest fills the gateway's window. */
TEST_F_TIMEOUT(cuts, held_puts_pass_once, 120)
{
	stream_through_cuts(_metadata, self, number_from_env("STAGE_TEST_CUTS", 200) / 20, 56);
}

/* What the server did just before the link went is told once it is back. */
TEST_F(cuts, outage_beyond_the_peer_timeout)
{
	const uint64_t timeout = scaled(300 * STAGE_MSEC);
	struct stage_tuple *leased, *tuple;
	struct stage_map *map, *remote;
	struct stage_ring *ring;
	int gate;
	pid_t pid;

	if (self->pair.far < 0)
		SKIP(return, "loopback cannot be cut");
	pid = pair_fork_far(_metadata, &self->pair, &gate);
	if (!pid) {
		struct stage_ctx *ctx =
			pair_connect(_metadata, &self->pair,
				     OPEN(.flags = STAGE_OPEN_RECONNECT, .peer_timeout = timeout));

		remote = BYTES(ctx, "m", .capacity = 1);
		ring = ring_new(_metadata, ctx, 4);
		ASSERT_OK(stage_lease(remote, 1, NULL, &leased));
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 2), remote, 2, NULL));
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 3), remote, 3, NULL));
		bytes_queue(_metadata, ring, remote, 4, 8, false, NULL);
		EXPECT_CQE(ring, 2, 0);
		EXPECT_CQE(ring, 4, 0);
		EXPECT_EQ(-ESTALE, stage_ack(remote, leased->token));
		ASSERT_OK(bytes_put(remote, 5, 8, NULL));
		EXPECT_CQE(ring, 3, 0);
		stage_tuple_release(leased);
		stage_close(ctx);
		child_exit();
	}
	pair_host(_metadata, &self->pair, OPEN(.peer_timeout = timeout));
	map = BYTES(HOST, "m", .capacity = 1);
	ASSERT_OK(bytes_put(map, 1, 8, NULL));
	pair_invite(_metadata, &self->pair, gate);
	WAIT_UNTIL(map_stats(_metadata, map).parked_puts);
	pair_cut();
	ASSERT_OK(bytes_put(map, 2, 20000, NULL));
	bytes_pop(_metadata, map, 4, 8);
	/* Its lease and its reads do not keep keys from others meanwhile. */
	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	stage_tuple_release(tuple);
	EXPECT_EQ(0, map_stats(_metadata, map).parked_reads);
	pair_mend();
	bytes_pop(_metadata, map, 5, 8);
	ASSERT_OK(bytes_put(map, 3, 8, NULL));
	child_wait(_metadata, pid);
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(5, map_stats(_metadata, map).puts);
}

TEST_F(cuts, read_that_was_given_up_takes_nothing)
{
	struct stage_map *map, *remote;
	struct stage_ring *ring;

	pair_host(_metadata, &self->pair, NULL);
	map = BYTES(HOST, "m");
	self->pair.ctx = pair_connect(_metadata, &self->pair, RECONNECT);
	remote = BYTES(self->pair.ctx, "m");
	ring = ring_new(_metadata, self->pair.ctx, 1);
	for (int64_t key = 0; key < 20; key++) {
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), remote, key, NULL));
		ASSERT_OK(stage_ring_submit(ring));
		WAIT_UNTIL(map_stats(_metadata, map).parked_reads);
		ASSERT_OK(bytes_put(map, key, size_of(key, 1), NULL));
		if (key % 2)
			cut_any(self);
		ASSERT_OK(stage_ring_give_up(ring, 1, 2));
		if (key % 2 == 0)
			cut_any(self);
		for (int i = 0; i < 2; i++) {
			struct stage_cqe cqe = ring_reap(_metadata, ring);

			EXPECT_TRUE(cqe.user_data == 2 || cqe.res == -ECANCELED);
		}
		bytes_pop(_metadata, map, key, size_of(key, 1));
	}
	EXPECT_EQ(0, stage_size(remote));
}

TEST_HARNESS_MAIN
