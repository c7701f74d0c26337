/*
 * The server's handling of requests. The input steers two clients through well-formed requests on a
 * few maps and keys, so that they meet, and may then damage any byte of each.
 */
#include <stdio.h>
#include <string.h>

#include "core/batch.h"
#include "core/map_options.h"
#include "fuzz/fuzz.h"
#include "io/undo.h"
#include "server/op/opdef.h"
#include "support/raw.h"

#define ENTRIES	  64
#define ARG_SPACE 2048 /* for each request */
#define NR_KEPT	  4
#define NR_FIELDS 2
#define SYNC_TAG  UINT64_MAX

/* It remembers the latest handles, buffers, tokens and results that it was given. */
struct client {
	struct raw raw;
	bool cut_off;
	uint32_t maps[NR_KEPT];
	struct stage_buffer_record buffers[NR_KEPT];
	uint64_t tokens[NR_KEPT];
	struct result {
		struct stage_cqe cqe;
		char args[ARG_SPACE];
	} popped, batch;
};

static const char *const names[] = { "a", "c/a", "c/b", "c", "d" };

/* Gives some of the options that live in the trailer a small value, and returns its length. */
static uint32_t write_trailer(struct input *input, char *trailer)
{
	uint32_t len = 0;

	for_each_map_option(option) {
		struct number_record *record = (void *)(trailer + len);
		struct stage_group *groups = (void *)(trailer + len + sizeof(record->head));
		uint8_t value = option->type ? take_byte(input) : 0;

		if (value < 0xc0)
			continue;
		*record = (struct number_record){ { option->type, 8 }, value % 4 + 1 };
		/* Either a time is over at once, or it never is. */
		if (option->info.kind == STAGE_OPTION_TIME && value & 4)
			record->value <<= 50;
		if (option->type == STAGE_OPT_GROUPS) {
			groups[0] = (struct stage_group){ "a", value & 3 };
			groups[1] = (struct stage_group){ "b", value >> 2 & 3 };
			record->head.len = 2 * sizeof(*groups);
		}
		len += sizeof(record->head) + record->head.len;
	}
	return len;
}

static uint32_t write_description(struct input *input, struct description *desc)
{
	static const char *const devices[] = { "", "cpu", "/job:localhost/cpu:0", "GPU:1" };
	uint8_t choice = take_byte(input), bounds = take_byte(input);

	snprintf(desc->map.name, sizeof(desc->map.name), "%s", names[choice % 4]);
	if (choice & 4)
		return description_size(0);
	snprintf(desc->map.device, sizeof(desc->map.device), "%s", devices[choice >> 3 & 3]);
	desc->map.flags = choice >> 5 & 3;
	desc->map.capacity = bounds & 3;
	desc->map.memory_limit = (bounds >> 2 & 7) * 32;
	desc->map.writers = bounds >> 5 & 3;
	desc->map.nr_fields = NR_FIELDS;
	desc->fields[0] = (struct stage_field_record){ "x", STAGE_INT64, 1, STAGE_FIELD_SHAPED,
						       .shape = { STAGE_ANY_DIM } };
	desc->fields[1].dtype = bounds & 128 ? STAGE_STRING : STAGE_INT64;
	return description_size(NR_FIELDS) + write_trailer(input, (void *)&desc->fields[NR_FIELDS]);
}

static uint32_t write_tensors(struct input *input, const struct client *client, uint64_t fields,
			      char *args)
{
	uint32_t len = 0;

	for_each_bit(field, fields) {
		struct stage_tensor_record *record = (void *)(args + len);
		uint8_t choice = take_byte(input), nr = choice % 16;
		bool strings = choice >= 0xe0;

		*record = (struct stage_tensor_record){ strings ? STAGE_STRING : STAGE_INT64, 1,
							field, .nbytes = (nr + strings) * 8 };
		record_shape(record)[0] = nr;
		if (choice & 16) {
			record->ref = client->buffers[nr % NR_KEPT].ref;
			record->offset = client->buffers[nr % NR_KEPT].offset;
		}
		len += record_size(record);
	}
	return len;
}

/* Up to four rows, in one run for each field, which may be ragged, or in one for each row. */
static uint32_t write_batch(struct input *input, const struct client *client, uint64_t fields,
			    char *args)
{
	uint8_t choice = take_byte(input), nr_keys = choice % 4 + 1,
		step = choice & 4 ? 1 : nr_keys;
	size_t ends_size = (choice & 20) == 16 ? run_ends_size(nr_keys) : 0;
	struct stage_batch_record *head = (void *)(args + record_head_size(1));
	uint64_t payloads =
		batch_lay_out(head, nr_keys, choice & 8, false,
			      count_bits(fields) * (nr_keys / step) * (run_size(1) + ends_size));
	struct stage_run_record *run = (void *)((char *)head + head->runs_off);

	for (uint32_t row = 0; row < nr_keys; row++) {
		if (head->keys_off)
			((int64_t *)((char *)head + head->keys_off))[row] = take_byte(input) % 8;
		for_each_bit(field, row % step ? 0 : fields) {
			uint8_t shape = take_byte(input), nr = shape % 4;
			const struct stage_buffer_record *buffer = &client->buffers[shape >> 6];

			*run = (struct stage_run_record){
				row, step,
				.tensor = { STAGE_INT64, 1, field, .offset = payloads,
					    .nbytes = nr * sizeof(int64_t) }
			};
			record_shape(&run->tensor)[0] = nr;
			if (shape & 16) {
				run->tensor.ref = buffer->ref;
				run->tensor.offset = buffer->offset + row * run->tensor.nbytes;
			}
			for (uint32_t i = 0; ends_size && i < nr_keys; i++)
				(i ? run_ends(run) : run_make_ragged(run, nr_keys))[i] =
					take_byte(input) % 4;
			run = run_next(run);
		}
	}
	carrier_init((void *)args, payloads + 128);
	return record_size((void *)args);
}

static uint32_t write_terms(struct input *input, struct stage_batch_terms *terms)
{
	uint8_t choice = take_byte(input);

	*terms = (struct stage_batch_terms){ choice % 4 + 1, choice >> 2 & 3, choice >> 4 & 1,
					     choice & 32 ? choice >> 6 : 0 };
	return sizeof(*terms);
}

static void write_return(const struct result *result, struct stage_sqe *sqe, char *args)
{
	sqe->key = sqe->opcode == STAGE_OP_RETURN ? result->cqe.key : 0;
	sqe->flags = result->cqe.flags & STAGE_CQE_RECEIPT ? STAGE_SQE_RECEIPT : 0;
	sqe->arg_len = result->cqe.arg_len;
	memcpy(args, result->args, sqe->arg_len);
}

static void write_request(struct input *input, const struct client *client, struct stage_sqe *sqe,
			  char *args)
{
	const struct op_def *def = &op_defs[sqe->opcode];
	uint8_t choice = take_byte(input), flags = take_byte(input), slot = choice % NR_KEPT;
	uint8_t more = take_byte(input);

	sqe->user_data = slot;
	sqe->flags = ((flags & 7) | (flags >> 3 & 7) << 8 | (more & 0x70) | (more & 4) << 13) &
		     def->flags;
	if (def->uses & USES_GROUP)
		sqe->group = more % 4 == 3 ? STAGE_GROUP_DEAD : more % 4;
	sqe->deadline = flags < 0xc0 ? 0 : flags & 1 ? 1 : UINT64_MAX;
	sqe->map = def->uses & USES_MAP ? client->maps[slot] : 0;
	sqe->key = def->uses & USES_KEY && !(sqe->flags & STAGE_SQE_ANY_KEY) ? choice >> 2 & 7 : 0;
	sqe->fields = def->uses & USES_FIELDS ? 3 - (choice >> 5) % 4 : 0;
	switch (sqe->opcode) {
	case STAGE_OP_PUT:
		sqe->arg_len = write_tensors(input, client, sqe->fields, args);
		break;
	case STAGE_OP_PUT_BATCH:
		sqe->arg_len = write_batch(input, client, sqe->fields, args);
		break;
	case STAGE_OP_POP_BATCH:
	case STAGE_OP_LEASE_BATCH:
		sqe->arg_len = write_terms(input, (void *)args);
		break;
	case STAGE_OP_RETURN:
		write_return(&client->popped, sqe, args);
		break;
	case STAGE_OP_RETURN_BATCH:
		write_return(&client->batch, sqe, args);
		break;
	case STAGE_OP_OPEN:
		sqe->arg_len = write_description(input, (void *)args);
		sqe->value = choice & 128 ? 0 : map_options_features();
		break;
	case STAGE_OP_ABORT:
	case STAGE_OP_REMOVE:
		sqe->arg_len = snprintf(args, ARG_SPACE, "%s", names[choice >> 2 & 3]);
		break;
	case STAGE_OP_ACK:
	case STAGE_OP_NACK:
	case STAGE_OP_RENEW:
		sqe->value = client->tokens[slot];
		sqe->arg_len = write_tensors(input, client, sqe->fields, args);
		break;
	case STAGE_OP_ALLOC:
		sqe->value = UINT64_C(128) << choice % 13;
		break;
	case STAGE_OP_STAT:
	case STAGE_OP_CANCEL:
		sqe->value = choice >> 5;
		sqe->flags |= more & 128 ? STAGE_SQE_GIVE_UP & def->flags : 0;
		break;
	}
}

static void keep_result(struct result *result, const struct stage_cqe *cqe, const char *args)
{
	if (cqe->arg_len > sizeof(result->args))
		return;
	result->cqe = *cqe;
	memcpy(result->args, args, cqe->arg_len);
}

static void note_completion(struct client *client)
{
	const struct stage_cqe *cqe = &client->raw.cqe;
	const char *args = raw_cqe_args(&client->raw);
	unsigned int slot = cqe->user_data % NR_KEPT;

	REQUIRE((uint64_t)cqe->arg_off + cqe->arg_len <= client->raw.ring.arg_size);
	if (cqe->res < 0)
		REQUIRE(!cqe->arg_len || !args[cqe->arg_len - 1]);
	else if (cqe->opcode == STAGE_OP_OPEN)
		client->maps[slot] = cqe->value;
	else if (cqe->opcode == STAGE_OP_ALLOC)
		memcpy(&client->buffers[slot], args, sizeof(client->buffers[slot]));
	else if (cqe->opcode == STAGE_OP_LEASE)
		memcpy(&client->tokens[slot], args, sizeof(client->tokens[slot]));
	else if (cqe->opcode == STAGE_OP_POP)
		keep_result(&client->popped, cqe, args);
	else if (opcode_reads_batch(cqe->opcode))
		keep_result(&client->batch, cqe, args);
}

/* Submits, and reaps until everything has completed or is parked. */
static void catch_up(struct client *client)
{
	struct raw *raw = &client->raw;

	raw_push(raw, &(struct stage_sqe){ STAGE_OP_NOP, .user_data = SYNC_TAG });
	raw_submit(raw);
	while (!(client->cut_off = raw_reap(raw)) && raw->cqe.user_data != SYNC_TAG)
		note_completion(client);
}

static void step(struct input *input, struct client *clients)
{
	uint8_t choice = take_byte(input), damage = take_byte(input);
	struct client *client = &clients[choice >> 7];
	struct raw *raw = &client->raw;
	uint32_t off = raw->sq_tail % ENTRIES * ARG_SPACE;
	struct stage_sqe sqe = { .opcode = choice % 32 };
	char *args = memset(raw->ring.sq_args + off, 0, ARG_SPACE);

	if (client->cut_off)
		return;
	if (sqe.opcode == 31) {
		raw_release(raw, client->buffers[damage % NR_KEPT].ref);
		return;
	}
	if (sqe.opcode >= nr_op_defs || !op_defs[sqe.opcode].issue)
		sqe.opcode = STAGE_OP_PUT + sqe.opcode % 4;
	write_request(input, client, &sqe, args);
	sqe.arg_off = sqe.arg_len ? off : 0;
	if (damage >= 0xf0)
		((uint8_t *)&sqe)[take_byte(input) % sizeof(sqe)] ^= take_byte(input);
	else if (damage >= 0xe0 && sqe.arg_len)
		take_bytes(input, args + take_u64(input) % sqe.arg_len, 1 + damage % 8);
	raw_push(raw, &sqe);
	/* Requests go in batches, each of which fits the argument area. */
	if (choice & 64 || raw->sq_tail % (ENTRIES / 2) == 0)
		catch_up(client);
}

/* So that a request finds a map at once, and one of each kind. */
static void open_maps(struct client *client)
{
	static const struct stage_group groups[] = { { "a", 1 }, { "b" } };
	static const struct stage_map_desc kinds[NR_KEPT] = {
		{ .capacity = 2 },
		{ .flags = STAGE_MAP_ORDERED },
		{ .capacity = 4, .groups = groups, .nr_groups = 2, .max_deliveries = 2 },
		{ .join_timeout = 1, .max_deliveries = 1 },
	};

	for (int slot = 0; slot < NR_KEPT; slot++) {
		uint32_t len = description_size(NR_FIELDS) + options_size(&kinds[slot]);
		struct description *desc = memset(client->raw.ring.sq_args, 0, len);

		snprintf(desc->map.name, sizeof(desc->map.name), "%s", names[slot + 1]);
		desc->map.nr_fields = NR_FIELDS;
		desc->fields[0].dtype = desc->fields[1].dtype = STAGE_INT64;
		options_encode(desc, &kinds[slot]);
		REQUIRE(!raw_call(&client->raw,
				  (struct stage_sqe){ STAGE_OP_OPEN,
						      .value = map_options_features(),
						      .arg_len = len },
				  NULL, 0));
		client->maps[slot] = client->raw.cqe.value;
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct stage_ctx *ctx = fuzz_server_start();
	struct input input = { data, size };
	struct client clients[2] = { 0 };

	for (int i = 0; i < 2; i++) {
		REQUIRE(!raw_open(&clients[i].raw, stage_endpoint(ctx), ENTRIES));
		REQUIRE(clients[i].raw.ring.arg_size >= ENTRIES * ARG_SPACE);
		open_maps(&clients[i]);
	}
	while (input.size)
		step(&input, clients);
	for (int i = 0; i < 2; i++) {
		if (!clients[i].cut_off)
			catch_up(&clients[i]);
		raw_close(&clients[i].raw);
	}
	fuzz_server_finish(ctx);
	return 0;
}
