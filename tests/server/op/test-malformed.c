/* Requests and messages with one fault each: refused with it, and served without it. */
#include "core/description.h"
#include "io/socket.h"
#include "support/process.h"
#include "support/raw.h"

#define BUF_SIZE 4096

FIXTURE(malformed)
{
	struct rig rig;
	struct raw raw;
	uint32_t map;
	struct stage_buffer_record buffer;
};

FIXTURE_SETUP(malformed)
{
	rig_open(_metadata, &self->rig, true, NULL);
	ASSERT_OK(raw_open(&self->raw, self->rig.endpoint, 4));
	self->map = raw_map_open(&self->raw, "m", 2, 0);
	ASSERT_OK(raw_alloc(&self->raw, BUF_SIZE, &self->buffer));
}

FIXTURE_TEARDOWN(malformed)
{
	raw_close(&self->raw);
	rig_close(_metadata, &self->rig);
}

struct request {
	struct stage_sqe sqe;
	union {
		struct {
			struct stage_tensor_record small;
			int64_t small_shape[2], payload[2];
			struct stage_tensor_record large;
			int64_t large_shape[2];
		};
		struct {
			struct stage_map_record map;
			struct stage_field_record fields[2];
		};
		char text[STAGE_MAX_MESSAGE + 1];
	};
};

static int send_request(struct raw *raw, const struct request *req)
{
	memcpy(raw->ring.sq_args, req->text, sizeof(req->text));
	return raw_call(raw, req->sqe, NULL, 0);
}

static void expect_refusal(TH_CASE, FIXTURE_DATA(malformed) *self, const struct request *good,
			   const struct request *bad, int err, const char *text, const char *fault)
{
	uint64_t in_use = pool_stats(_metadata, self->rig.ctx).in_use;
	uint32_t maps = server_stats(_metadata, self->rig.ctx).maps;
	int ret = send_request(&self->raw, bad);
	const char *message = ret < 0 ? raw_cqe_args(&self->raw) : "";

	EXPECT_TRUE(ret == err && strstr(message, text))
	{
		TH_LOG("%s gave %d, '%s'", fault, ret, message);
	}
	EXPECT_EQ(in_use, pool_stats(_metadata, self->rig.ctx).in_use);
	EXPECT_EQ(maps, server_stats(_metadata, self->rig.ctx).maps);
	EXPECT_LE(0, send_request(&self->raw, good))
	{
		TH_LOG("without %s: '%s'", fault, (const char *)raw_cqe_args(&self->raw));
	}
}

/* The request `good` is refused once @fault is applied to its members. */
#define REFUSED(err, text, fault)                                                \
	do {                                                                     \
		struct request bad = good;                                       \
                                                                                 \
		bad.fault; /* NOLINT(bugprone-macro-parentheses) */              \
		expect_refusal(_metadata, self, &good, &bad, err, text, #fault); \
	} while (0)

static struct request good_put(const FIXTURE_DATA(malformed) *self)
{
	return (struct request){
		.sqe = { STAGE_OP_PUT, .flags = STAGE_SQE_ANY_KEY, .map = self->map, .fields = 3,
			 .arg_len = 112 },
		.small = { STAGE_INT64, .ndim = 1, .nbytes = 16 },
		.small_shape = { 2 },
		.large = { STAGE_INT64, .ndim = 1, .field = 1, .ref = self->buffer.ref,
			   .offset = self->buffer.offset + 64, .nbytes = 1024 },
		.large_shape = { 128 },
	};
}

TEST_F(malformed, sqe)
{
	const struct request good = good_put(self);

	REFUSED(-EINVAL, "not an opcode", sqe.opcode = STAGE_OP_STAT + 100);
	REFUSED(-EINVAL, "does not take flags", sqe.flags |= STAGE_SQE_WATCHED);
	REFUSED(-EINVAL, "does not take flags", sqe.flags |= 1 << 15);
	REFUSED(-EINVAL, "is not zero", sqe.resv1 = 1);
	REFUSED(-EINVAL, "is not zero", sqe.resv2 = 1);
	REFUSED(-EINVAL, "is not zero", sqe.value = 1);
	REFUSED(-EINVAL, "is not zero", sqe.key = 1);
	REFUSED(-EINVAL, "not an open map handle", sqe.map = 0);
	REFUSED(-EINVAL, "not an open map handle", sqe.map++);
	REFUSED(-EINVAL, "not an open map handle", sqe.map ^= 1U << 31);
	REFUSED(-EINVAL, "no choice among", sqe.fields = 0);
	REFUSED(-EINVAL, "no choice among", sqe.fields = 7);
	REFUSED(-EINVAL, "misaligned", sqe.arg_off = 8);
	REFUSED(-EINVAL, "outside the ring", sqe.arg_off = self->raw.ring.arg_size - 16);
	REFUSED(-EINVAL, "outside the ring", sqe.arg_off = UINT32_MAX - 15);
	REFUSED(-EINVAL, "outside the ring", sqe.arg_len = UINT32_MAX);
	REFUSED(-EINVAL, "record is missing", sqe.arg_len = 64);
	REFUSED(-EINVAL, "record is malformed", sqe.arg_len -= 16);
	REFUSED(-EINVAL, "too many", sqe.arg_len += 16);
}

TEST_F(malformed, tensor_record)
{
	const struct request good = good_put(self);

	REFUSED(-EINVAL, "not a dtype", small.dtype = 0);
	REFUSED(-EINVAL, "not a dtype", large.dtype = 255);
	REFUSED(-EINVAL, "its dtype is", small.dtype = STAGE_UINT64);
	REFUSED(-EINVAL, "malformed", small.ndim = STAGE_MAX_DIMS + 1);
	REFUSED(-EINVAL, "malformed", large.field = 0);
	REFUSED(-EINVAL, "malformed", large.flags = STAGE_TENSOR_SHARED);
	REFUSED(-EINVAL, "malformed", large.segment = 1);
	REFUSED(-EINVAL, "malformed", large.cuda_ordinal = 1);
	REFUSED(-EINVAL, "malformed", small.offset = 64);
	REFUSED(-EINVAL, "malformed", small.nbytes = STAGE_MAX_INLINE + 8);
	REFUSED(-EINVAL, "malformed", small.nbytes = UINT64_MAX);
	REFUSED(-EINVAL, "needs 16 bytes", small.nbytes = 8);
	REFUSED(-EINVAL, "leaves out", large.nbytes = 0);
	REFUSED(-EINVAL, "negative", large_shape[0] = -128);
	/* Its size in bytes wraps around to the right one. */
	REFUSED(-E2BIG, "the shape", large_shape[0] += INT64_C(1) << 61);
	REFUSED(-EINVAL, "not a reference", large.ref++);
	REFUSED(-EINVAL, "not a reference", large.ref = UINT32_MAX);
	REFUSED(-EINVAL, "within its buffer", large.offset -= 128);
	REFUSED(-EINVAL, "within its buffer", large.offset += BUF_SIZE - 1024);
	REFUSED(-EINVAL, "within its buffer", large.offset = UINT64_MAX - 511);
	REFUSED(-EINVAL, "not aligned", large.offset += 4);
}

TEST_F(malformed, map_record)
{
	const struct request good = {
		.sqe = { STAGE_OP_OPEN, .arg_len = description_size(2) },
		.map = { "new", .nr_fields = 2 },
		.fields = { { "x", STAGE_INT8, 1, STAGE_FIELD_SHAPED, .shape = { 3 } },
			    { "y", STAGE_INT8 } },
	};

	REFUSED(-EINVAL, "no map's record", sqe.arg_len = 16);
	REFUSED(-EINVAL, "no map's record", sqe.arg_len = MAX_DESCRIPTION + 1);
	REFUSED(-EINVAL, "malformed", sqe.arg_len--);
	REFUSED(-EINVAL, "malformed", map.nr_fields = 3);
	REFUSED(-EINVAL, "malformed", map.nr_fields = UINT32_MAX);
	REFUSED(-EINVAL, "malformed", map.name[STAGE_MAX_NAME] = 'x');
	REFUSED(-EINVAL, "malformed", map.device[STAGE_MAX_DEVICE_NAME] = 'x');
	REFUSED(-EINVAL, "malformed", map.resv[2] = 1);
	REFUSED(-EINVAL, "not a map's name", map.name[0] = '/');
	REFUSED(-EINVAL, "not flags", map.flags = 1 << 9);
	REFUSED(-EINVAL, "?", map.device[0] = '?');
	REFUSED(-EINVAL, "malformed", fields[0].name[STAGE_MAX_FIELD_NAME] = 'x');
	REFUSED(-EINVAL, "malformed", fields[0].ndim = STAGE_MAX_DIMS + 1);
	REFUSED(-EINVAL, "malformed", fields[0].flags = 0);
	REFUSED(-EINVAL, "malformed", fields[0].shape[1] = 1);
	REFUSED(-EINVAL, "malformed", fields[1].resv[4] = 1);
	REFUSED(-EINVAL, "negative", fields[0].shape[0] = -2);
	REFUSED(-EINVAL, "not a dtype", fields[1].dtype = 0);
	REFUSED(-EINVAL, "both named", fields[1].name[0] = 'x');
}

TEST_F(malformed, other_operations)
{
	struct request good = { .sqe = { STAGE_OP_ALLOC, .value = 64 } };

	REFUSED(-E2BIG, "STAGE_MAX_POOL", sqe.value = UINT64_MAX);
	REFUSED(-EINVAL, "not an open map handle", sqe.key = -1);
	good = (struct request){ .sqe = { STAGE_OP_STAT, .key = STAGE_STAT_POOL } };
	REFUSED(-EINVAL, "", sqe.key = -1);
	good = (struct request){ .sqe = { STAGE_OP_ABORT, .map = self->map, .arg_len = 1 } };
	REFUSED(-E2BIG, "STAGE_MAX_MESSAGE", sqe.arg_len = STAGE_MAX_MESSAGE + 1);
	good = (struct request){ .sqe = { STAGE_OP_REMOVE, .arg_len = 1 }, .text = "m" };
	REFUSED(-E2BIG, "STAGE_MAX_NAME", sqe.arg_len = STAGE_MAX_NAME + 1);
	ASSERT_OK(raw_map_open(&self->raw, "m", 1, 0));
	REFUSED(-EINVAL, "NUL", sqe.arg_len = 2);
}

TEST_F(malformed, hello)
{
	static const struct {
		struct stage_msg msg[2];
		size_t len;
		const char *text;
	} faults[] = {
		{ { { 0, STAGE_PROTOCOL_VERSION, STAGE_MSG_HELLO } }, 16, "no libstage message" },
		{ { { STAGE_MAGIC, 0, STAGE_MSG_HELLO } }, 16, "and the client 0" },
		{ { { STAGE_MAGIC, 99, STAGE_MSG_HELLO } }, 16, "and the client 99" },
		{ { { STAGE_MAGIC, STAGE_PROTOCOL_VERSION, STAGE_MSG_HELLO } }, 15, "no libstage" },
		{ { { STAGE_MAGIC, STAGE_PROTOCOL_VERSION, STAGE_MSG_HELLO } }, 17, "no libstage" },
		{ { { STAGE_MAGIC, STAGE_PROTOCOL_VERSION, STAGE_MSG_HELLO, 1 } },
		  16,
		  "malformed" },
		{ { { STAGE_MAGIC, STAGE_PROTOCOL_VERSION, 0 } }, 16, "unknown" },
		{ { { STAGE_MAGIC, STAGE_PROTOCOL_VERSION, 99 } }, 16, "unknown" },
		{ { { STAGE_MAGIC, STAGE_PROTOCOL_VERSION, STAGE_MSG_RING, 1 } },
		  16,
		  "out of turn" },
	};
	struct raw raw;

	for (size_t i = 0; i < ARRAY_SIZE(faults); i++) {
		ASSERT_OK(raw_dial(&raw, self->rig.endpoint));
		EXPECT_EQ(-EPROTO, raw_ask(&raw, faults[i].msg, faults[i].len));
		EXPECT_TRUE(strstr(raw.reply.message, faults[i].text));
		EXPECT_EQ(STAGE_PROTOCOL_VERSION, raw.reply.version);
		EXPECT_EQ(-ECONNRESET, raw_await_reply(&raw));
		raw_close(&raw);
	}
	ASSERT_OK(raw_open(&raw, self->rig.endpoint, 1));
	EXPECT_EQ(-EPROTO, raw_ask(&raw, &RAW_MSG(STAGE_MSG_HELLO, 0), sizeof(struct stage_msg)));
	raw_close(&raw);
}

TEST_F(malformed, descriptors_from_a_client_are_not_kept)
{
	struct stage_msg wake = RAW_MSG(STAGE_MSG_WAKE, 0);
	int pipe_fds[] = NO_FDS;

	ASSERT_EQ(0, pipe(pipe_fds));
	ASSERT_OK(socket_send(self->raw.sock, &wake, sizeof(wake), pipe_fds));
	close(pipe_fds[1]);
	/* The pipe ends only once the server's copy of that descriptor is gone too. */
	EXPECT_EQ(0, read(pipe_fds[0], &(char){ 0 }, 1));
}

TEST_F(malformed, silent_connection_holds_up_nobody)
{
	struct raw silent;

	ASSERT_OK(raw_dial(&silent, self->rig.endpoint));
	stage_close(rig_connect(_metadata, &self->rig));
	EXPECT_EQ(0, raw_ask(&silent, &RAW_MSG(STAGE_MSG_HELLO, 0), sizeof(struct stage_msg)));
	raw_close(&silent);
}

TEST_HARNESS_MAIN
