/* What the gateway turns away, each with its reason, while another client carries on. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "net/pair.h"
#include "net/ucx/handshake.h"
#include "net/wire/link.h"

#define URL    (self->pair.url)
#define LIMITS (&(struct wait_limits){ stage_deadline(3600 * STAGE_SEC), false, -1 })

FIXTURE(gateway)
{
	struct pair pair;
	struct stage_map *map;
	struct credentials credentials;
	struct link link; /* driven by hand */
	uint64_t refused, evicted;
};

FIXTURE_SETUP(gateway)
{
	pair_begin(_metadata, &self->pair, "ucx");
	pair_host_far(_metadata, &self->pair, NULL);
	self->pair.ctx = pair_connect(_metadata, &self->pair, NULL);
	self->map = BYTES(self->pair.ctx, "m");
	ASSERT_NULL(stage_net_module.attach(&net_library));
	ASSERT_OK(credentials_read(&self->credentials, OPEN()));
	ASSERT_OK(ucx_carrier.prepare(&self->credentials, false));
	link_init(&self->link, &ucx_carrier, -1, false);
}

static void hang_up(struct link *link)
{
	struct message *message;

	link_close(link);
	loop_free(link->loop);
	while ((message = message_pop(&link->sent)))
		free(message);
	link_init(link, &ucx_carrier, -1, false);
}

FIXTURE_TEARDOWN(gateway)
{
	hang_up(&self->link);
	EXPECT_EQ(0, bytes_put(self->map, 1, MIB, NULL));
	bytes_pop(_metadata, self->map, 1, MIB);
	WAIT_UNTIL(server_stats(_metadata, self->pair.ctx).clients == 2);
	EXPECT_EQ(self->refused, server_stats(_metadata, self->pair.ctx).refused);
	WAIT_UNTIL(server_stats(_metadata, self->pair.ctx).evicted >= self->evicted);
	EXPECT_EQ(self->evicted, server_stats(_metadata, self->pair.ctx).evicted);
	EXPECT_EQ(0, pool_stats(_metadata, self->pair.ctx).in_use);
	pair_end(_metadata, &self->pair);
}

static struct control *call(TH_CASE, FIXTURE_DATA(gateway) *self)
{
	int sock = address_connect(URL, LIMITS);

	ASSERT_OK(sock);
	hang_up(&self->link);
	link_init(&self->link, &ucx_carrier, sock, false);
	return &self->link.control;
}

#define CALL() call(_metadata, self)

#define EXPECT_REFUSAL(control, err, text)                                             \
	do {                                                                           \
		EXPECT_ERROR(err, text, control_await(control, CONTROL_BEAT, LIMITS)); \
		EXPECT_TRUE((control)->refused);                                       \
		self->refused++;                                                       \
	} while (0)

TEST_F(gateway, wrong_secret)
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
}

TEST_F(gateway, missing_secret)
{
	static const struct {
		const char *text, *reason;
	} files[] = { { "", "empty" }, { " \n", "empty" }, { "fifteen letters\n", "too short" } };
	struct control *control = CALL();
	struct stage_ctx *ctx;
	char path[64];

	for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
		scratch_file(_metadata, path, files[i].text);
		EXPECT_ERROR(-EINVAL, files[i].reason,
			     stage_open(URL, OPEN(.secret_file = path), &ctx));
		EXPECT_ERROR(-EINVAL, files[i].reason,
			     stage_open(NULL,
					OPEN(.secret_file = path, .listen = "ucx://127.0.0.1:0"),
					&ctx));
	}
	EXPECT_ERROR(-EINVAL, "longer", stage_open(URL, OPEN(.secret_file = "/dev/zero"), &ctx));
	EXPECT_ERROR(-ENOENT, "/absent", stage_open(URL, OPEN(.secret_file = "/absent"), &ctx));
	unsetenv("STAGE_SECRET_FILE");
	EXPECT_ERROR(-EACCES, "STAGE_SECRET_FILE", stage_open(URL, NULL, &ctx));
	EXPECT_ERROR(-EACCES, "STAGE_SECRET_FILE",
		     stage_open(NULL, OPEN(.listen = "ucx://127.0.0.1:0"), &ctx));

	/* A client that goes ahead without one. */
	ASSERT_OK(control_send(control, CONTROL_HELLO, &(struct hello){ .peer_timeout = STAGE_SEC },
			       sizeof(struct hello)));
	ASSERT_OK(control_await(control, CONTROL_HELLO, LIMITS));
	ASSERT_OK(control_send(control, CONTROL_PROOF, "", 0));
	EXPECT_REFUSAL(control, -EACCES, "proof is wrong");
}

struct caller {
	struct control control;
	const struct credentials *credentials;
	int ret;
};

static void *shake_hands(void *arg)
{
	struct caller *caller = arg;
	struct session session;

	caller->ret = handshake(&caller->control, caller->credentials, LIMITS, &session);
	return NULL;
}

/* Passes one message on, and keeps it in @copy. */
static void overhear(TH_CASE, struct control *from, struct control *to, enum control_type type,
		     struct control *copy)
{
	ASSERT_OK(control_await(from, type, LIMITS));
	ASSERT_OK(control_send(to, type, from->body, from->head.len));
	*copy = *from;
}

static void repeat(TH_CASE, struct control *to, const struct control *copy)
{
	ASSERT_OK(control_send(to, copy->head.type, copy->body, copy->head.len));
}

static pthread_t start_caller(TH_CASE, struct caller *caller, struct control *tap)
{
	pthread_t thread;
	int socks[2];

	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_STREAM, 0, socks));
	caller->control = (struct control){ socks[0] };
	*tap = (struct control){ socks[1], true };
	ASSERT_EQ(0, pthread_create(&thread, NULL, shake_hands, caller));
	return thread;
}

TEST_F(gateway, replayed_handshake)
{
	static struct control tap, hello, challenge, proof, answer;
	static struct caller caller;
	struct control *server = CALL();
	pthread_t thread;

	caller.credentials = &self->credentials;
	thread = start_caller(_metadata, &caller, &tap);
	overhear(_metadata, &tap, server, CONTROL_HELLO, &hello);
	overhear(_metadata, server, &tap, CONTROL_HELLO, &challenge);
	overhear(_metadata, &tap, server, CONTROL_PROOF, &proof);
	overhear(_metadata, server, &tap, CONTROL_PROOF, &answer);
	pthread_join(thread, NULL);
	ASSERT_EQ(0, caller.ret);

	server = CALL();
	repeat(_metadata, server, &hello);
	repeat(_metadata, server, &proof);
	ASSERT_OK(control_await(server, CONTROL_HELLO, LIMITS));
	EXPECT_REFUSAL(server, -EACCES, "replays an old handshake");

	/* Nor does a client believe a server's old words, or its own. */
	thread = start_caller(_metadata, &caller, &tap);
	repeat(_metadata, &tap, &challenge);
	repeat(_metadata, &tap, &answer);
	pthread_join(thread, NULL);
	EXPECT_EQ(-EACCES, caller.ret);
	thread = start_caller(_metadata, &caller, &tap);
	overhear(_metadata, &tap, &tap, CONTROL_HELLO, &hello);
	overhear(_metadata, &tap, &tap, CONTROL_PROOF, &proof);
	pthread_join(thread, NULL);
	EXPECT_EQ(-EACCES, caller.ret);
}

TEST_F(gateway, other_versions_and_protocols)
{
	static const struct {
		struct control_head head;
		const char *reason;
	} openings[] = {
		{ { NET_MAGIC, 777, CONTROL_HELLO }, "and the client 777" },
		{ { 0x20544547 /* "GET " */ }, "not libstage's protocol" },
		{ { NET_MAGIC, NET_VERSION, CONTROL_HELLO }, "hello is malformed" },
		{ { NET_MAGIC, NET_VERSION, CONTROL_HELLO, UINT32_MAX }, "too long" },
		{ { NET_MAGIC, NET_VERSION, CONTROL_ADDRESS }, "out of turn" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(openings); i++) {
		struct control *control = CALL();

		ASSERT_LT(0, write(control->sock, &openings[i].head, sizeof(struct control_head)));
		EXPECT_REFUSAL(control, -EPROTO, openings[i].reason);
	}
}

TEST_F(gateway, idle_strangers_lock_nobody_out)
{
	int socks[300];

	for (size_t i = 0; i < ARRAY_SIZE(socks); i++)
		ASSERT_OK(socks[i] = address_connect(URL, LIMITS));
	stage_close(pair_connect(_metadata, &self->pair, NULL));
	EXPECT_EQ(-ECONNRESET, control_await(&(struct control){ socks[0] }, CONTROL_BEAT, LIMITS));
	for (size_t i = 0; i < ARRAY_SIZE(socks); i++)
		socket_close(socks[i]);
	self->refused = ARRAY_SIZE(socks);
	WAIT_UNTIL(server_stats(_metadata, self->pair.ctx).refused == self->refused);
}

/* A ring's opening, then one entry, and then arguments. */
struct frame {
	struct entry open, entry;
	struct stage_tensor_record record;
	struct entry more[2];
};

#define OPEN_RING_1                                \
	{                                          \
		ENTRY_OPEN_RING, 1, .sqe.value = 1 \
	}
#define PUT(len)                                                            \
	{                                                                   \
		ENTRY_REQUEST, 1, .sqe = { STAGE_OP_PUT, .arg_len = (len) } \
	}
#define UP_TO(member) offsetof(struct frame, member)

static void expect_cut_off(TH_CASE, FIXTURE_DATA(gateway) *self, const void *frame, size_t len,
			   size_t payload, const char *reason)
{
	struct link *link = &self->link;
	struct transfer transfer = { link, .pending = 2 };
	struct loop *loop;

	CALL();
	ASSERT_OK(link_authenticate(link, &self->credentials, LIMITS));
	ASSERT_OK(loop_new(STAGE_IO_EPOLL, &loop));
	ASSERT_OK(link_watch(link, loop));
	ASSERT_OK(link_start(link, 0, *LIMITS));
	link->carrier->send(link, 2, frame, len, &transfer);
	link->carrier->send(link, 1, rig_zeros, payload, &transfer);
	while (!link->error) {
		link_receive(link);
		link_wait(link, 0);
	}
	EXPECT_EQ(-EPROTO, link->error);
	EXPECT_TRUE(link->control.refused && strstr(link->reason, reason))
	{
		TH_LOG("wanted '%s' in '%s'", reason, link->reason);
	}
	hang_up(link);
	self->evicted++;
}

TEST_F(gateway, malformed_frames)
{
	static const struct {
		struct frame frame;
		size_t len;
		const char *reason;
	} faults[] = {
		{ { OPEN_RING_1, PUT(0) }, UP_TO(record) - 1, "entry is cut short" },
		{ { OPEN_RING_1, PUT(UINT32_MAX) }, UP_TO(more), "entry is cut short" },
		{ { OPEN_RING_1, { 99 } }, UP_TO(record), "no known type" },
		{ { OPEN_RING_1, { ENTRY_REQUEST, STAGE_MAX_RINGS + 1 } },
		  UP_TO(record),
		  "out of range" },
		{ { OPEN_RING_1, { ENTRY_REQUEST, 2 } }, UP_TO(record), "out of turn" },
		{ { OPEN_RING_1, OPEN_RING_1 }, UP_TO(record), "out of turn" },
		{ { OPEN_RING_1, { ENTRY_RESULT, 1 } }, UP_TO(record), "out of turn" },
		{ { OPEN_RING_1, PUT(16) }, UP_TO(more), "record is cut short" },
		{ { OPEN_RING_1, PUT(32), { .nbytes = 64 } }, UP_TO(more), "record is cut short" },
		{ { OPEN_RING_1, PUT(32), { .ref = 1, .nbytes = UINT64_MAX } },
		  UP_TO(more),
		  "past a limit" },
		{ { OPEN_RING_1, PUT(32), { .ref = 1, .nbytes = 64 } },
		  UP_TO(more),
		  "attachment is cut short" },
		{ { OPEN_RING_1, PUT(32), { .ref = 1, .nbytes = 8000 } },
		  UP_TO(more),
		  "shorter than its tensor" },
		{ { OPEN_RING_1, PUT(32), { .ref = 1, .nbytes = 5000 } },
		  UP_TO(more),
		  "longer than it may be" },
		{ { OPEN_RING_1, PUT(32), { 0 }, { PUT(0), PUT(0) } },
		  sizeof(struct frame),
		  "in flight" },
	};
	static char oversized[MAX_FRAME + 1];

	for (size_t i = 0; i < ARRAY_SIZE(faults); i++)
		expect_cut_off(_metadata, self, &faults[i].frame, faults[i].len, 6000,
			       faults[i].reason);
	expect_cut_off(_metadata, self, oversized, sizeof(oversized), 0, "longer than it may be");
}

TEST_HARNESS_MAIN
