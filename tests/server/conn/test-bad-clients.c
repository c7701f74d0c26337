/* A client that misbehaves costs itself its connection at most, and others carry on. */
#include <poll.h>

#include "io/barrier.h"
#include "io/socket.h"
#include "support/parcel.h"
#include "support/raw.h"

#define BUF_SIZE (64 << 10)

RIG_FIXTURE(bad, .pool_limit = 64 << 20);

/* The client is another process, so that its races with the server are no sanitizer's business. */
static void work_beside(TH_CASE, struct rig *rig, void (*misbehave)(TH_CASE, const char *endpoint))
{
	atomic_int *done = SHARED(atomic_int);
	pid_t pid = child_fork(_metadata);

	if (!pid) {
		misbehave(_metadata, rig->endpoint);
		child_linger(done);
	}
	while (!*done && !th_failed(_metadata))
		parcels_pass(_metadata, rig->ctx, 4);
	parcels_pass(_metadata, rig->ctx, 50);
	child_kill(_metadata, pid);
	stage_map_remove(rig->ctx, "own");
	WAIT_UNTIL(!pool_stats(_metadata, rig->ctx).in_use);
}

static void scribble(void *mem, size_t size, uint64_t *seed)
{
	for (size_t i = 0; i < size / sizeof(uint64_t); i++)
		((uint64_t *)mem)[i] = next_random(seed);
}

static void await_eviction(struct raw *raw)
{
	while (doorbell_drain(raw->doorbell) >= 0)
		poll(&(struct pollfd){ raw->doorbell, POLLIN }, 1, -1);
}

static void scribble_over_rings(TH_CASE, const char *endpoint)
{
	struct raw raw;

	for (uint64_t seed = 0, round = 0; round < 20; round++) {
		ASSERT_OK(raw_open(&raw, endpoint, 8));
		scribble(raw.ring_shm.base, raw.ring_shm.size, &seed);
		doorbell_ring(raw.doorbell, NULL);
		await_eviction(&raw);
		raw_close(&raw);
	}
}

TEST_F(bad, random_bytes_over_the_ring)
{
	work_beside(_metadata, &self->rig, scribble_over_rings);
	EXPECT_EQ(20, server_stats(_metadata, self->rig.ctx).evicted);
}

/* Good puts, with sound indices, whose bytes keep changing while the server reads them. */
static void scribble_over_requests(TH_CASE, const char *endpoint)
{
	const struct stage_tensor_record record = { STAGE_INT64, .nbytes = 8 };
	struct stage_sqe put = { STAGE_OP_PUT, .flags = STAGE_SQE_NOWAIT | STAGE_SQE_ANY_KEY,
				 .fields = 1, .arg_len = sizeof(record) + STAGE_ARG_ALIGN };
	uint64_t seed = 0, accepted = 0, refused = 0;
	struct raw raw;

	ASSERT_OK(raw_open(&raw, endpoint, 64));
	put.map = raw_map_open(&raw, "own", 1, 0);
	while (accepted < 1000 || refused < 1000) {
		memcpy(raw.ring.sq_args, &record, sizeof(record));
		for (int i = 0; i < 64; i++)
			raw_push(&raw, &put);
		raw_submit(&raw);
		for (uint64_t nr = next_random(&seed) % 200; nr--;) {
			struct stage_sqe *sqe = &raw.ring.sqes[next_random(&seed) & raw.ring.mask];
			uint64_t noise = next_random(&seed);

			/* Past the opcode, the flags and the handle, so that none can park. */
			((char *)sqe)[8 + noise % 56] = (char)(noise >> 32);
			if (noise % 199 == 0)
				raw.ring.sq_args[noise % sizeof(record)] = (char)(noise >> 40);
		}
		for (int i = 0; i < 64; i++) {
			ASSERT_OK(raw_reap(&raw));
			++*(raw.cqe.res ? &refused : &accepted);
		}
	}
}

TEST_F(bad, requests_that_change_under_the_server)
{
	work_beside(_metadata, &self->rig, scribble_over_requests);
	EXPECT_EQ(0, server_stats(_metadata, self->rig.ctx).evicted);
}

static void scribble_over_contexts(TH_CASE, const char *endpoint)
{
	struct stage_buffer_record record;
	struct raw raw;

	for (uint64_t seed = 0, round = 0; round < 20; round++) {
		ASSERT_OK(raw_open(&raw, endpoint, 8));
		for (int i = 0; i < 6; i++)
			ASSERT_OK(raw_alloc(&raw, BUF_SIZE, &record));
		scribble(raw.ctx, 64 << 10, &seed);
		/* Half of the lists begin with a true reference, and go wrong later. */
		if (round % 2)
			store_release(&raw.ctx->header.released, record.ref);
		raw_call(&raw, (struct stage_sqe){ STAGE_OP_NOP }, NULL, 0);
		await_eviction(&raw);
		raw_close(&raw);
	}
}

TEST_F(bad, random_bytes_over_the_context)
{
	work_beside(_metadata, &self->rig, scribble_over_contexts);
	EXPECT_EQ(20, server_stats(_metadata, self->rig.ctx).evicted);
}

/* The answers are several times what the ring's argument area holds. */
static void ask_without_reading(TH_CASE, const char *endpoint)
{
	struct stage_sqe open = { STAGE_OP_OPEN, .arg_len = sizeof(struct stage_map_record) };
	struct raw raw;

	ASSERT_OK(raw_open(&raw, endpoint, 32));
	ASSERT_OK(raw_map_open(&raw, "own", STAGE_MAX_FIELDS, 0));
	ASSERT_OK(raw_map_open(&raw, "own", 0, 0));
	for (int i = 0; i < 64; i++)
		raw_push(&raw, &open);
	raw_submit(&raw);
	WAIT_UNTIL(load_acquire(&raw.ring.header->sq_head) == raw.sq_tail);
	EXPECT_EQ(1, load_relaxed(&raw.ring.header->cq_backlog));
}

TEST_F(bad, completions_that_are_never_read)
{
	work_beside(_metadata, &self->rig, ask_without_reading);
	EXPECT_EQ(0, server_stats(_metadata, self->rig.ctx).evicted);
}

/* It asks to be woken each time, and lets the doorbells pile up until their socket is full. */
static void ignore_doorbells(TH_CASE, const char *endpoint)
{
	struct raw raw;

	ASSERT_OK(raw_open(&raw, endpoint, 512));
	for (int i = 0; i < 512; i++) {
		announce_sleep(&raw.ring.header->client_asleep);
		raw_push(&raw, &(struct stage_sqe){ STAGE_OP_NOP });
		raw_submit(&raw);
		WAIT_UNTIL(load_acquire(&raw.ring.header->cq_tail) == raw.sq_tail);
	}
}

TEST_F(bad, doorbells_that_are_never_read)
{
	work_beside(_metadata, &self->rig, ignore_doorbells);
}

static void ignore_replies(TH_CASE, const char *endpoint)
{
	struct raw raw;

	ASSERT_OK(raw_open(&raw, endpoint, 1));
	while (doorbell_drain(raw.doorbell) >= 0)
		if (socket_send(raw.sock, &RAW_MSG(STAGE_MSG_RING, 0), sizeof(struct stage_msg),
				NULL))
			rig_pause();
}

TEST_F(bad, replies_that_are_never_read)
{
	work_beside(_metadata, &self->rig, ignore_replies);
	EXPECT_EQ(1, server_stats(_metadata, self->rig.ctx).evicted);
}

TEST_F(bad, stopped_at_any_moment)
{
	atomic_int *passes = SHARED(atomic_int);
	pid_t pid = child_fork(_metadata);
	uint64_t seed = 0;

	if (!pid) {
		self->rig.flags = STAGE_OPEN_RESTART;
		for (struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);; ++*passes)
			parcels_pass(_metadata, ctx, 8);
	}
	for (int round = 0; round < 20; round++) {
		int before = *passes;

		WAIT_UNTIL(*passes != before);
		usleep(next_random(&seed) % 500);
		child_stop(_metadata, pid);
		parcels_pass(_metadata, self->rig.ctx, 20);
		ASSERT_EQ(0, kill(pid, SIGCONT));
	}
	child_kill(_metadata, pid);
}

static void overrun_ring(struct raw *raw)
{
	raw->sq_tail += raw->ring.mask + 2;
	raw_submit(raw);
}

static void send_junk(struct raw *raw)
{
	socket_send(raw->sock, "junk", 4, NULL);
}

static void send_nothing(struct raw *raw)
{
	socket_send(raw->sock, "", 0, NULL);
}

static void release_what_it_lacks(struct raw *raw)
{
	raw_release(raw, 1000);
	raw_call(raw, (struct stage_sqe){ STAGE_OP_NOP }, NULL, 0);
}

/* It may go on writing to them, so in another's hands they would be damaged. */
TEST_F(bad, evicted_client_keeps_its_buffers_until_it_goes)
{
	static void (*const offences[])(struct raw *) = { overrun_ring, send_junk, send_nothing,
							  release_what_it_lacks };

	for (size_t i = 0; i < ARRAY_SIZE(offences); i++) {
		struct stage_buffer_record record;
		struct stage_buf *bufs[8];
		struct raw raw;

		ASSERT_OK(raw_open(&raw, self->rig.endpoint, 4));
		ASSERT_OK(raw_alloc(&raw, BUF_SIZE, &record));
		memset(raw.pool.base + record.offset, 0xee, BUF_SIZE);
		offences[i](&raw);
		await_eviction(&raw);
		EXPECT_EQ(i + 1, server_stats(_metadata, self->rig.ctx).evicted);

		EXPECT_EQ(BUF_SIZE, pool_stats(_metadata, self->rig.ctx).in_use);
		for (size_t j = 0; j < ARRAY_SIZE(bufs); j++)
			bufs[j] = painted_buf(_metadata, self->rig.ctx, BUF_SIZE, 1);
		EXPECT_TRUE(is_painted(raw.pool.base + record.offset, BUF_SIZE, 0xee));
		for (size_t j = 0; j < ARRAY_SIZE(bufs); j++)
			stage_buf_release(bufs[j]);
		raw_close(&raw);
		WAIT_UNTIL(!pool_stats(_metadata, self->rig.ctx).in_use);
	}
}

TEST_HARNESS_MAIN
