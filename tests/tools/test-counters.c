/* After a known workload, every counter has exactly the expected value. */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "harness/harness.h"
#include "support/rig.h"

#define POOL_LIMIT (64 << 20)
#define MIB	   (1 << 20)
#define CPU_NAME   "/job:localhost/replica:0/task:0/device:CPU:0"

RIG_FIXTURE(counters, .flags = STAGE_OPEN_NO_SPIN, .pool_limit = POOL_LIMIT);

/* Compares whole records, so that a member which a test leaves out has to be zero. */
static void expect_same(TH_CASE, const void *expected, const void *seen, size_t size)
{
	for (size_t offset = 0; offset < size; offset += sizeof(uint32_t)) {
		uint32_t a, b;

		memcpy(&a, (const char *)expected + offset, sizeof(a));
		memcpy(&b, (const char *)seen + offset, sizeof(b));
		EXPECT_EQ(a, b)
		{
			TH_LOG("at offset %zu of the record", offset);
		}
	}
}

#define EXPECT_RECORD(seen, ...)                                                              \
	expect_same(_metadata, &(typeof(seen)){ .size = sizeof(seen), __VA_ARGS__ }, &(seen), \
		    sizeof(seen))

static struct stage_ring_stats ring_stats(TH_CASE, struct stage_ring *ring)
{
	struct stage_ring_stats stats = { sizeof(stats) };

	ASSERT_OK(stage_ring_stat(ring, &stats));
	return stats;
}

static uint64_t count_waits(const struct stage_wait_times *times)
{
	uint64_t count = 0;

	for (int i = 0; i < STAGE_WAIT_BUCKETS; i++)
		count += times->buckets[i];
	return count;
}

static void put_pair(TH_CASE, struct stage_map *map, int64_t key)
{
	ASSERT_OK(stage_put(map, key, (struct stage_tensor[]){ ZEROS(1), ZEROS(10) }, 2, NOWAIT));
}

static uint64_t lease(TH_CASE, struct stage_map *map, int64_t key)
{
	struct stage_tuple *tuple;
	uint64_t token;

	ASSERT_OK(stage_lease(map, key, NOWAIT, &tuple));
	token = tuple->token;
	stage_tuple_release(tuple);
	return token;
}

TEST_F(counters, of_a_map)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *map = NUMBERS(ctx, "m", .nr_fields = 2, .flags = STAGE_MAP_ORDERED,
					.capacity = 5, .memory_limit = 1000, .writers = 3);
	struct stage_map_stats stats;
	struct stage_tuple *tuple;
	struct stage_map *second;

	ASSERT_OK(stage_map_open(ctx, "m", NULL, NULL, &second));
	for (int key = 0; key < 5; key++)
		put_pair(_metadata, map, key);
	ASSERT_OK(stage_put(map, 9, &ZEROS(3), 1, OPTS(STAGE_FIELDS(1))));
	for (int i = 0; i < 7; i++) {
		ASSERT_OK(stage_get(map, 0, NULL, &tuple));
		stage_tuple_release(tuple);
	}
	number_pop(_metadata, map, 0, NULL);
	number_pop(_metadata, map, 1, OPTS(STAGE_FIELDS(1)));
	for (int i = 0; i < 3; i++)
		ASSERT_OK(stage_nack(map, lease(_metadata, map, 2)));
	ASSERT_OK(stage_ack(map, lease(_metadata, map, 2)));
	lease(_metadata, map, 3);
	ASSERT_OK(stage_finish(map));
	/* What fails counts for nothing. */
	EXPECT_EQ(-EEXIST, stage_put(map, 9, &ZEROS(3), 1, OPTS(STAGE_FIELDS(1))));
	EXPECT_EQ(-EAGAIN, stage_pop(map, 9, NOWAIT, &tuple));
	EXPECT_EQ(-ENODATA, stage_get(map, 1, NULL, &tuple));

	stats = map_stats(_metadata, map);
	EXPECT_RECORD(stats, .name = "m", .device = CPU_NAME, .flags = STAGE_MAP_ORDERED,
		      .nr_fields = 2, .writers = 3, .finished_writers = 1, .handles = 2,
		      .capacity = 5, .memory_limit = 1000, .keys = 3, .incomplete_keys = 1,
		      .leased_keys = 1, .bytes = 8 + 2 * 88 + 24, .peak_keys = 5,
		      .peak_bytes = 5 * 88 + 24, .puts = 6, .gets = 7, .pops = 2, .leases = 5,
		      .acks = 1, .nacks = 3, .bytes_put = 5 * 88 + 24, .age = stats.age, .slots = 3,
		      .taken = 2, .oldest_lease = { 3, stats.oldest_lease.age, .pid = getpid() },
		      .oldest_incomplete = { 9, stats.oldest_incomplete.age, 1 });

	ASSERT_OK(stage_finish(map));
	ASSERT_OK(stage_finish(map));
	EXPECT_EQ(STAGE_STATE_FINISHED, map_stats(_metadata, map).state);
	ASSERT_OK(stage_reset(map));
	ASSERT_OK(stage_abort(map, "enough"));
	stats = map_stats(_metadata, map);
	EXPECT_EQ(STAGE_STATE_ABORTED, stats.state);
	EXPECT_EQ(0, stats.keys + stats.incomplete_keys + stats.leased_keys + stats.bytes);
	EXPECT_EQ(6, stats.puts);
}

/* With one wait, its length is the stalled time, and decides its bucket. */
static void expect_one_wait(TH_CASE, const struct stage_wait_times *times)
{
	int bucket = 0;

	while (bucket < STAGE_WAIT_BUCKETS - 1 && times->total >= 1024ULL << 2 * bucket)
		bucket++;
	EXPECT_EQ(1, count_waits(times));
	EXPECT_EQ(1, times->buckets[bucket]);
	EXPECT_EQ(times->total, times->stalled);
}

TEST_F(counters, of_time_spent_waiting)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 1);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 8);
	struct stage_map_stats before, after;

	ASSERT_OK(stage_put(map, 0, &NUMBER(0), 1, NULL));
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 1), map, 1, &NUMBER(1), 1, NULL));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 2), map, 2, NULL));
	ring_expect_parked(_metadata, ring);
	before = map_stats(_metadata, map);
	after = map_stats(_metadata, map);
	EXPECT_EQ(1, after.parked_puts);
	EXPECT_EQ(1, after.parked_reads);
	EXPECT_LT(before.age, after.age);
	EXPECT_EQ(after.age - before.age, after.put_waits.stalled - before.put_waits.stalled);
	EXPECT_EQ(after.age - before.age, after.read_waits.stalled - before.read_waits.stalled);
	EXPECT_EQ(0, count_waits(&after.put_waits) + count_waits(&after.read_waits));

	ASSERT_OK(stage_put(map, 2, &NUMBER(2), 1, NOWAIT));
	EXPECT_CQE(ring, 2, 0);
	number_pop(_metadata, map, 0, NULL);
	EXPECT_CQE(ring, 1, 0);
	before = map_stats(_metadata, map);
	after = map_stats(_metadata, map);
	EXPECT_EQ(1, after.overshoots);
	EXPECT_EQ(2, after.peak_keys);
	EXPECT_EQ(0, after.parked_puts + after.parked_reads);
	expect_one_wait(_metadata, &before.put_waits);
	expect_one_wait(_metadata, &before.read_waits);
	EXPECT_EQ(before.put_waits.stalled, after.put_waits.stalled);
	EXPECT_EQ(before.read_waits.stalled, after.read_waits.stalled);
}

TEST_F(counters, of_a_ring)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 16);
	struct stage_ring_stats stats;

	for (int i = 0; i < 4; i++)
		ASSERT_OK(stage_prep_nop(ring_sqe(_metadata, ring, 0)));
	for (int i = 0; i < 2; i++)
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 0), map, 0, NOWAIT));
	for (int key = 1; key <= 3; key++)
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, key), map, key, NULL));
	ASSERT_EQ(9, stage_ring_submit(ring));
	WAIT_UNTIL(ring_stats(_metadata, ring).submitted == 9);
	ASSERT_TRUE(stage_ring_peek_cqe(ring));
	stage_ring_cqe_seen(ring);
	stats = ring_stats(_metadata, ring);
	/* A server in another process needs the doorbell only if it has fallen asleep by then. */
	EXPECT_LE(stats.doorbells, variant->remote);
	EXPECT_RECORD(stats, .id = stats.id, .pid = getpid(), .entries = 16, .cq_depth = 5,
		      .parked = 3, .submitted = 9, .completed = 6, .errors = 2,
		      .doorbells = stats.doorbells);

	while (stage_ring_peek_cqe(ring))
		stage_ring_cqe_seen(ring);
	for (int key = 1; key <= 2; key++) {
		struct pollfd readable = { stage_ring_fd(ring), POLLIN };

		ASSERT_EQ(0, stage_ring_arm(ring));
		ASSERT_OK(stage_put(map, key, &NUMBER(0), 1, NULL));
		ASSERT_EQ(1, poll(&readable, 1, -1));
		EXPECT_CQE(ring, key, 0);
	}
	ASSERT_EQ(0, stage_ring_arm(ring));
	stats = ring_stats(_metadata, ring);
	EXPECT_RECORD(stats, .id = stats.id, .pid = getpid(), .entries = 16, .parked = 1,
		      .submitted = 9, .completed = 8, .errors = 2, .sleeps = 3, .wakeups = 2,
		      .doorbells = stats.doorbells);
}

/* Sizes differ, so that the server shelves none ahead of need. */
TEST_F(counters, of_the_pool_and_its_holders)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *map = NUMBERS(ctx, "m");
	struct stage_holder_stats holder = { sizeof(holder) };
	struct stage_buf *bufs[3], *refused;
	struct stage_tensor slice = ZEROS(1000);
	struct stage_pool_stats stats;
	uint64_t cursor = 0;

	for (int i = 0; i < 3; i++) {
		ASSERT_OK(stage_buf_alloc(ctx, (8 << i) * MIB, NULL, &bufs[i]));
		memset(stage_buf_data(bufs[i]), 1, stage_buf_size(bufs[i]));
	}
	EXPECT_EQ(-ENOMEM, stage_buf_alloc(ctx, 9 * MIB, NULL, &refused));
	EXPECT_EQ(56 * MIB, pool_stats(_metadata, ctx).resident);
	stage_buf_release(bufs[2]);
	stats = pool_stats(_metadata, ctx);
	/* Freed pages go back to the system when a timer says. */
	EXPECT_RECORD(stats, .device = CPU_NAME, .limit = POOL_LIMIT, .in_use = 24 * MIB,
		      .peak = 56 * MIB, .buffers = 2, .refusals = 1, .resident = stats.resident);

	slice.buf = bufs[0];
	slice.data = stage_buf_data(bufs[0]);
	ASSERT_OK(stage_put(map, 0, &slice, 1, NULL));
	stage_buf_release(bufs[0]);
	ASSERT_EQ(1, stage_next_holder(ctx, &cursor, &holder));
	EXPECT_RECORD(holder, .map = "m", .bytes = 8000);
	ASSERT_EQ(1, stage_next_holder(ctx, &cursor, &holder));
	EXPECT_RECORD(holder, .pid = getpid(), .bytes = 16 * MIB);
	EXPECT_EQ(0, stage_next_holder(ctx, &cursor, &holder));

	ASSERT_OK(stage_clear(map));
	stage_buf_release(bufs[1]);
	stats = pool_stats(_metadata, ctx);
	EXPECT_EQ(0, stats.in_use + stats.cached + stats.buffers);
}

TEST_F(counters, of_parked_requests)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *full =
		NUMBERS(ctx, "full", .nr_fields = 2, .capacity = 1, .memory_limit = 200);
	struct stage_map *empty = NUMBERS(ctx, "empty");
	struct stage_ring *ring = ring_new(_metadata, ctx, 8);
	const struct stage_tensor pair[] = { ZEROS(1), ZEROS(2) };
	const struct stage_wait_stats expected[] = {
		{ .opcode = STAGE_OP_GET,
		  STAGE_WAIT_ABSENT,
		  .key = -5,
		  .fields = 2,
		  .map = "full" },
		{ .opcode = STAGE_OP_POP,
		  STAGE_WAIT_INCOMPLETE,
		  .key = 2,
		  .fields = 3,
		  .missing = 2,
		  .map = "full" },
		{ .opcode = STAGE_OP_POP, STAGE_WAIT_LEASED, .key = 1, .fields = 3, .map = "full" },
		{ .opcode = STAGE_OP_POP,
		  STAGE_WAIT_EMPTY,
		  STAGE_SQE_ANY_KEY,
		  .fields = 1,
		  .map = "empty" },
		{ .opcode = STAGE_OP_PUT,
		  STAGE_WAIT_CAPACITY,
		  .key = 3,
		  .fields = 3,
		  .bytes = 24,
		  .map = "full" },
		{ .opcode = STAGE_OP_PUT,
		  STAGE_WAIT_MEMORY_LIMIT,
		  .key = 4,
		  .fields = 1,
		  .bytes = 160,
		  .map = "full" },
	};
	struct stage_wait_stats wait = { sizeof(wait) };
	uint64_t cursor = 0, seen = 0;

	put_pair(_metadata, full, 1);
	lease(_metadata, full, 1);
	ASSERT_OK(stage_put(full, 2, pair, 1, OPTS(STAGE_FIELDS(0))));
	ASSERT_OK(stage_prep_get(ring_sqe(_metadata, ring, 0), full, -5, OPTS(STAGE_FIELDS(1))));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 0), full, 2, NULL));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 0), full, 1, NULL));
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 0), empty, NULL));
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 0), full, 3, pair, 2, NULL));
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 0), full, 4, &ZEROS(20), 1,
				 OPTS(STAGE_FIELDS(0))));
	ring_expect_parked(_metadata, ring);

	for (int nr = 0; nr < 6; nr++) {
		struct stage_wait_stats wanted;
		int i = 0;

		ASSERT_EQ(1, stage_next_wait(ctx, &cursor, &wait));
		while (i < 5 && expected[i].reason != wait.reason)
			i++;
		seen |= 1 << i;
		wanted = expected[i];
		wanted.size = sizeof(wanted);
		wanted.ring = ring_stats(_metadata, ring).id;
		wanted.pid = getpid();
		wanted.age = wait.age;
		if (wanted.reason == STAGE_WAIT_LEASED)
			wanted.lease =
				(struct stage_lease_stats){ 1, wait.lease.age, .pid = getpid() };
		expect_same(_metadata, &wanted, &wait, sizeof(wait));
	}
	EXPECT_EQ(077, seen);
	EXPECT_EQ(0, stage_next_wait(ctx, &cursor, &wait));
}

TEST_F(counters, of_the_server)
{
	struct stage_ctx *ctx = self->rig.ctx, *other = rig_connect(_metadata, &self->rig);
	struct stage_server_stats stats;

	NUMBERS(ctx, "a");
	NUMBERS(ctx, "b");
	ring_new(_metadata, other, 4);
	stats = server_stats(_metadata, ctx);
	EXPECT_STREQ(stage_endpoint(ctx), stats.endpoint);
	EXPECT_EQ(self->rig.server ?: getpid(), stats.pid);
	EXPECT_EQ(STAGE_PROTOCOL_VERSION, stats.version);
	/* Each context has a ring for its blocking calls. */
	EXPECT_EQ(2 + variant->remote, stats.clients);
	EXPECT_EQ(3 + variant->remote, stats.rings);
	EXPECT_EQ(2, stats.maps);
	EXPECT_EQ(0, stats.refused + stats.evicted);
	stage_close(other);
}

TEST_HARNESS_MAIN
