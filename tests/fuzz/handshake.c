/* The messages on a connection's socket, from the first: good, damaged and out of turn. */
#include <errno.h>

#include "fuzz/fuzz.h"
#include "io/socket.h"
#include "support/raw.h"

#define MAX_MESSAGES 16

/* False once the server has cut the client off. */
static bool send_one(struct raw *raw, struct input *input)
{
	uint8_t choice = take_byte(input);
	struct stage_msg msg[4] = { RAW_MSG(1 + choice % 4, 0) };
	size_t len = sizeof(msg[0]);
	int ret;

	if (msg->type == STAGE_MSG_RING)
		msg->value = take_byte(input) << (choice & 4 ? 12 : 0);
	if (choice & 8)
		((uint8_t *)msg)[take_byte(input) % len] ^= take_byte(input);
	if (choice >= 0xf0) {
		len = take_byte(input) % sizeof(msg);
		take_bytes(input, msg, len);
	}
	/* A good wake-up has no reply, and a bad one's is taken for the next message's. */
	if (msg->type == STAGE_MSG_WAKE)
		return !socket_send(raw->sock, msg, len, NULL);
	ret = raw_ask(raw, msg, len);
	REQUIRE(raw->reply.magic == STAGE_MAGIC || ret == -ECONNRESET);
	REQUIRE(!ret || ret == -ECONNRESET || raw->reply.message[0]);
	return ret != -EPROTO && ret != -ECONNRESET;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct stage_ctx *ctx = fuzz_server_start();
	struct input input = { data, size };
	struct raw raw;

	REQUIRE(!raw_dial(&raw, stage_endpoint(ctx)));
	for (int i = 0; input.size && i < MAX_MESSAGES; i++) {
		if (send_one(&raw, &input))
			continue;
		raw_close(&raw);
		REQUIRE(!raw_dial(&raw, stage_endpoint(ctx)));
	}
	raw_close(&raw);
	/* Connections are accepted in order, so the server has now seen all of them. */
	REQUIRE(!raw_open(&raw, stage_endpoint(ctx), 1));
	raw_close(&raw);
	fuzz_server_finish(ctx);
	return 0;
}
