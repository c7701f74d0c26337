/* Writes to the character device: good entries with bytes changed, cut short, or raw. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "../../tools/stagectl/chardev/file.h"
#include "../../tools/stagectl/chardev/queue.h"
#include "fuzz/fuzz.h"
#include "server/op/opdef.h"

#define MAX_WRITES 32

struct message {
	struct stage_sqe sqe;
	union {
		struct {
			struct stage_map_record map;
			struct stage_field_record field;
		} open;
		struct {
			struct stage_tensor_record record;
			int64_t shape[2], values[2];
		} put;
		char text[1024];
	};
};

struct client {
	struct file_call call;
	struct file *file;
	ssize_t res;
	uint32_t handle;
	uint64_t token;
};

static void ignore(void *arg)
{
}

/* What is read must be whole completions. They supply the handle and token of later entries. */
static bool on_answer(struct file_call *call, ssize_t res, const void *data)
{
	struct client *client = (struct client *)call;
	ssize_t at = 0;

	client->res = res;
	while (data && at < res) {
		const struct stage_cqe *cqe = (const void *)((const char *)data + at);

		at += sizeof(*cqe) + pad_args(cqe->arg_len);
		REQUIRE(at <= res && !cqe->arg_off && !cqe->flags);
		if (cqe->opcode == STAGE_OP_OPEN && !cqe->res)
			client->handle = cqe->value;
		if (cqe->opcode == STAGE_OP_LEASE && !cqe->res)
			client->token = ((const struct stage_lease_record *)(cqe + 1))->token;
	}
	return true;
}

static ssize_t transfer(struct client *client, const void *data, size_t size)
{
	client->call = (struct file_call){ true, size, data, on_answer };
	REQUIRE(!file_start(client->file, &client->call));
	return client->res;
}

static void compose(struct message *msg, uint8_t opcode, const struct client *client)
{
	struct stage_sqe *sqe = &msg->sqe;

	memset(msg, 0, sizeof(*msg));
	sqe->opcode = opcode;
	if (opcode && opcode != STAGE_OP_CANCEL && opcode != STAGE_OP_OPEN &&
	    opcode != STAGE_OP_REMOVE)
		sqe->map = client->handle;
	sqe->fields = opcode >= STAGE_OP_PUT && opcode <= STAGE_OP_POP;
	sqe->value = opcode == STAGE_OP_ACK || opcode == STAGE_OP_NACK ? client->token : 0;
	if (opcode == STAGE_OP_OPEN) {
		msg->open.map = (struct stage_map_record){ "m", .capacity = 2, .nr_fields = 1 };
		msg->open.field.dtype = STAGE_INT64;
		sqe->arg_len = sizeof(msg->open);
	} else if (opcode == STAGE_OP_PUT) {
		msg->put.record = (struct stage_tensor_record){ STAGE_INT64, 1, .nbytes = 16 };
		msg->put.shape[0] = 2;
		sqe->arg_len = sizeof(msg->put);
	} else if (opcode == STAGE_OP_REMOVE || opcode == STAGE_OP_ABORT) {
		msg->text[0] = 'm';
		sqe->arg_len = 1;
	}
}

static void write_one(struct client *client, struct input *input)
{
	uint8_t choice = take_byte(input);
	struct message msg;
	size_t size;
	ssize_t res;
	void *exact;

	/* Any of the server's opcodes, or the first that it does not know. */
	compose(&msg, take_byte(input) % (nr_op_defs + 1), client);
	size = sizeof(msg.sqe) + pad_args(msg.sqe.arg_len);
	for (int changes = choice & 7; changes; changes--) {
		size_t high = take_byte(input), at = (high << 8 | take_byte(input)) % size;

		((uint8_t *)&msg)[at] = take_byte(input);
	}
	if (choice & 8)
		size = 1 + take_byte(input) * 4;
	if (choice >= 0xf0)
		take_bytes(input, &msg, size);

	/* In a block of its own, so that ASan sees a read past its end. */
	exact = malloc(size);
	REQUIRE(exact);
	res = transfer(client, memcpy(exact, &msg, size), size);
	REQUIRE(res > 0 ? (size_t)res <= size : res == -EINVAL || res == -E2BIG || res == -EAGAIN);
	free(exact);
	if (!(choice & 16))
		transfer(client, NULL, MAX_TRANSFER);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct file_shared shared;
	struct input input = { data, size };
	struct client client = { 0 };

	shared.ctx = fuzz_server_start();
	REQUIRE(!file_open(&shared, O_RDWR, ignore, NULL, &client.file));
	for (int i = 0; input.size && i < MAX_WRITES; i++)
		write_one(&client, &input);
	file_release(client.file);
	fuzz_server_finish(shared.ctx);
	return 0;
}
