/*
 * The fast path against the general path. Two servers get the same random requests, some of them
 * damaged. One of them has its fast path closed.
 */
#include "client/context.h"
#include "core/record.h"
#include "io/undo.h"
#include "server/conn/conn.h"
#include "server/maps.h"
#include "server/sched/lock.h"
#include "support/dice.h"
#include "support/raw.h"
#include "support/rig.h"

#define ENTRIES	 64
#define KEYS	 6
#define FIELDS	 2
#define BUF_SIZE 4096

enum {
	FAST,
	GENERAL,
	NR_SIDES
};

static struct rig rigs[NR_SIDES];

FIXTURE(paths)
{
	struct raw raws[NR_SIDES];
	struct stage_map *maps[NR_SIDES];
	/* The servers are alike, and so give out the same numbers. */
	uint32_t map, nr_groups;
	struct stage_buffer_record buffer;
	struct dice dice;
	uint64_t tag, last_token;
};

FIXTURE_VARIANT(paths)
{
	struct stage_map_desc desc;
};

FIXTURE_VARIANT_ADD(paths, unbounded){ { 0 } };
FIXTURE_VARIANT_ADD(paths, capacity){ { .capacity = 2 } };
FIXTURE_VARIANT_ADD(paths, memory_limit){ { .memory_limit = 300 } };
FIXTURE_VARIANT_ADD(paths, ordered){ { .flags = STAGE_MAP_ORDERED } };
FIXTURE_VARIANT_ADD(paths, ordered_and_both_bounds){
	{ .flags = STAGE_MAP_ORDERED, .capacity = 3, .memory_limit = 400 }
};

FIXTURE_VARIANT_ADD(paths, ttl){ { .ttl = 3600 * STAGE_SEC, .capacity = 3 } };
FIXTURE_VARIANT_ADD(paths, overflow){ { .overflow = STAGE_OVERFLOW_DROP_OLDEST, .capacity = 3 } };
FIXTURE_VARIANT_ADD(paths, max_deliveries){ { .max_deliveries = 1 } };

static const struct stage_group groups[] = { { "first", 1 }, { "whole" } };

FIXTURE_VARIANT_ADD(paths, groups){ { .groups = groups, .nr_groups = 2, .capacity = 4 } };

/* Both servers are to give out the same tokens. */
static void prepare_server(struct server *server, bool fast)
{
	server_lock(server);
	server->env.last_token = 0;
	maps_find(server, "m")->fastpath = fast;
	server_unlock(server);
}

static uint32_t find_map(TH_CASE, struct raw *raw)
{
	struct description *desc = memset(raw->ring.sq_args, 0, description_size(0));
	const struct stage_sqe sqe = { STAGE_OP_OPEN, .value = STAGE_FEAT_PIPELINES,
				       .arg_len = description_size(0) };

	desc->map.name[0] = 'm';
	ASSERT_OK(raw_call(raw, sqe, NULL, 0));
	return raw->cqe.value;
}

FIXTURE_SETUP(paths)
{
	struct stage_map_desc desc = variant->desc;

	desc.nr_fields = FIELDS;
	for (int side = 0; side < NR_SIDES; side++) {
		rig_open(_metadata, &rigs[side], false, NULL);
		ASSERT_OK(raw_open(&self->raws[side], rigs[side].endpoint, ENTRIES));
		self->maps[side] = numbers_open(_metadata, rigs[side].ctx, "m", desc);
		prepare_server(rigs[side].ctx->conn->server, side == FAST);
		self->map = find_map(_metadata, &self->raws[side]);
		ASSERT_OK(raw_alloc(&self->raws[side], BUF_SIZE, &self->buffer));
	}
	self->nr_groups = desc.nr_groups;
	self->dice = dice_new();
}

FIXTURE_TEARDOWN(paths)
{
	for (int side = NR_SIDES; side--;) {
		raw_close(&self->raws[side]);
		rig_close(_metadata, &rigs[side]);
	}
}

struct request {
	struct stage_sqe sqe;
	_Alignas(STAGE_ARG_ALIGN) unsigned char args[FIELDS * MAX_RECORD_SIZE];
};

static void add_record(FIXTURE_DATA(paths) *self, struct request *req, unsigned int field)
{
	struct stage_tensor_record *record = (void *)(req->args + req->sqe.arg_len);

	*record = (struct stage_tensor_record){ STAGE_INT64, roll(&self->dice, 4), field,
						.nbytes = sizeof(int64_t) };
	for (unsigned int dim = 0; dim < record->ndim; dim++) {
		record_shape(record)[dim] = roll(&self->dice, 5);
		record->nbytes *= record_shape(record)[dim];
	}
	if (one_in(&self->dice, 8)) {
		record->ref = self->buffer.ref;
		record->offset = self->buffer.offset;
	} else {
		memset(record_payload(record), (int)self->tag, record->nbytes);
	}
	req->sqe.arg_len += record_size(record);
}

static void damage(struct dice *dice, struct request *req)
{
	unsigned char *members = (void *)&req->sqe.key;
	size_t size = sizeof(req->sqe) - offsetof(struct stage_sqe, key);

	if (req->sqe.arg_len && !one_in(dice, 4))
		req->args[roll(dice, min_u64(req->sqe.arg_len, 128))] ^= BIT(roll(dice, 8));
	else
		members[roll(dice, size)] ^= BIT(roll(dice, 8));
}

static void invent(FIXTURE_DATA(paths) *self, struct request *req)
{
	struct dice *dice = &self->dice;
	struct stage_sqe *sqe = &req->sqe;

	*sqe = (struct stage_sqe){
		.opcode = PICK(dice, STAGE_OP_PUT, STAGE_OP_PUT, STAGE_OP_PUT, STAGE_OP_POP,
			       STAGE_OP_POP, STAGE_OP_POP, STAGE_OP_GET, STAGE_OP_LEASE),
		.flags = one_in(dice, 6) ? STAGE_SQE_NOWAIT : 0,
		.map = self->map,
		.user_data = ++self->tag,
		.deadline = PICK(dice, 0, 0, 0, 0, 1, INT64_MAX),
		.fields = one_in(dice, 12) ? 1 + roll(dice, 2) : low_bits(FIELDS),
	};
	if (sqe->opcode != STAGE_OP_GET && one_in(dice, 4))
		sqe->flags |= STAGE_SQE_ANY_KEY;
	else
		sqe->key = roll(dice, KEYS);
	if (sqe->opcode == STAGE_OP_LEASE && one_in(dice, 2))
		sqe->fields = 0;
	else if (sqe->opcode == STAGE_OP_LEASE)
		sqe->flags |= STAGE_SQE_AS_POP;
	if (self->nr_groups && sqe->opcode != STAGE_OP_PUT && !one_in(dice, 12)) {
		sqe->group = 1 + roll(dice, self->nr_groups);
		sqe->fields = one_in(dice, 8) ? sqe->fields : 0;
	}
	if (sqe->opcode == STAGE_OP_POP && one_in(dice, 4))
		sqe->flags |= STAGE_SQE_RECEIPT;
	if (one_in(dice, 50))
		sqe->group = PICK(dice, 1, 3, STAGE_GROUP_DEAD);
	for_each_bit(field, sqe->opcode == STAGE_OP_PUT ? sqe->fields : 0)
		add_record(self, req, field);
	if (one_in(dice, 6))
		damage(dice, req);
}

/* Sends a few requests in one batch, so that some make runs. */
static void push_batch(FIXTURE_DATA(paths) *self, unsigned int nr)
{
	for (size_t i = 0; i < nr; i++) {
		struct request req = { 0 };

		invent(self, &req);
		if (req.sqe.opcode == STAGE_OP_PUT)
			req.sqe.arg_off += i * sizeof(req.args);
		for (int side = 0; side < NR_SIDES; side++) {
			memcpy(self->raws[side].ring.sq_args + i * sizeof(req.args), req.args,
			       sizeof(req.args));
			raw_push(&self->raws[side], &req.sqe);
		}
	}
}

static void push_both(FIXTURE_DATA(paths) *self, struct stage_sqe sqe)
{
	for (int side = 0; side < NR_SIDES; side++)
		raw_push(&self->raws[side], &sqe);
}

/* Leaves out the padding of tensors' records, which the library does not write. */
static void compare_args(TH_CASE, const struct stage_cqe *cqe, const char *general,
			 const char *fast)
{
	size_t lead = cqe->opcode == STAGE_OP_LEASE ? sizeof(struct stage_lease_record) : 0;
	size_t at = cqe->nr_tensors ? lead : cqe->arg_len;

	ASSERT_EQ(0, memcmp(general, fast, at));
	while (at < cqe_records_end(cqe)) {
		const struct stage_tensor_record *one = (const void *)(general + at);
		const struct stage_tensor_record *other = (const void *)(fast + at);

		ASSERT_EQ(0, memcmp(one, other, sizeof(*one) + one->ndim * sizeof(int64_t)));
		ASSERT_EQ(0, memcmp(record_payload(one), record_payload(other),
				    one->ref ? 0 : one->nbytes));
		at += record_size(one);
	}
}

static void compare_completions(TH_CASE, FIXTURE_DATA(paths) *self)
{
	struct raw *fast = &self->raws[FAST], *general = &self->raws[GENERAL];

	push_both(self, (struct stage_sqe){ STAGE_OP_NOP });
	raw_submit(fast);
	raw_submit(general);
	do {
		ASSERT_OK(raw_reap(fast));
		ASSERT_OK(raw_reap(general));
		ASSERT_EQ(general->cqe.user_data, fast->cqe.user_data);
		ASSERT_EQ(general->cqe.res, fast->cqe.res);
		ASSERT_EQ(general->cqe.key, fast->cqe.key);
		ASSERT_EQ(general->cqe.flags, fast->cqe.flags);
		ASSERT_EQ(general->cqe.nr_tensors, fast->cqe.nr_tensors);
		ASSERT_EQ(general->cqe.arg_len, fast->cqe.arg_len);
		compare_args(_metadata, &general->cqe, raw_cqe_args(general), raw_cqe_args(fast));
		if (general->cqe.opcode == STAGE_OP_LEASE && !general->cqe.res)
			self->last_token =
				((const struct stage_lease_record *)raw_cqe_args(general))->token;
	} while (general->cqe.opcode != STAGE_OP_NOP);
}

static void end_a_lease(FIXTURE_DATA(paths) *self)
{
	push_both(self, (struct stage_sqe){ PICK(&self->dice, STAGE_OP_ACK, STAGE_OP_NACK),
					    .map = self->map,
					    .value = self->last_token - roll(&self->dice, 3) });
}

/* Whether a blocking call succeeded, and with what key and numbers. */
struct outcome {
	int64_t res, key, numbers[FIELDS], flags;
};

/* A @key below 0 lets the map pick. */
static struct outcome call(struct stage_map *map, bool put, int64_t key, int64_t number)
{
	const struct stage_opts *opts = NOWAIT;
	const struct stage_tensor tensors[] = { NUMBER(number), ZEROS(number % 24) };
	struct outcome outcome = { 0 };
	struct stage_tuple *tuple;

	if (put) {
		outcome.res = key < 0 ? stage_append(map, tensors, FIELDS, opts, &outcome.key) :
					stage_put(map, key, tensors, FIELDS, opts);
		return outcome;
	}
	outcome.res =
		key < 0 ? stage_popitem(map, opts, &tuple) : stage_pop(map, key, opts, &tuple);
	if (outcome.res)
		return outcome;
	outcome.key = tuple->key;
	outcome.flags = tuple->tensors[0].flags;
	for (unsigned int i = 0; i < tuple->nr_tensors; i++)
		outcome.numbers[i] = tuple->tensors[i].nbytes +
				     (tuple->tensors[i].nbytes ? number_at(tuple, i) / 2 : 0);
	stage_tuple_release(tuple);
	return outcome;
}

static void compare_calls(TH_CASE, FIXTURE_DATA(paths) *self)
{
	int64_t key = (int64_t)roll(&self->dice, KEYS + 2) - 2, number = (int64_t)++self->tag;
	bool put = one_in(&self->dice, 2);
	const char *group = self->nr_groups && !put ? groups[roll(&self->dice, 2)].name : NULL;
	struct outcome outcomes[NR_SIDES];

	for (int side = 0; side < NR_SIDES; side++) {
		struct stage_map *map = self->maps[side];

		if (group)
			ASSERT_OK(stage_map_group(map, group, &map));
		outcomes[side] = call(map, put, key, number);
	}
	ASSERT_EQ(outcomes[GENERAL].res, outcomes[FAST].res);
	ASSERT_EQ(0, memcmp(&outcomes[GENERAL], &outcomes[FAST], sizeof(outcomes[0])));
}

static void compare_counts(TH_CASE, FIXTURE_DATA(paths) *self)
{
	struct stage_map_stats fast = map_stats(_metadata, self->maps[FAST]);
	struct stage_map_stats general = map_stats(_metadata, self->maps[GENERAL]);

	ASSERT_EQ(0, memcmp(&general, &fast, offsetof(struct stage_map_stats, name)));
	ASSERT_EQ(general.bytes_put, fast.bytes_put);
	ASSERT_EQ(pool_stats(_metadata, rigs[GENERAL].ctx).in_use,
		  pool_stats(_metadata, rigs[FAST].ctx).in_use);
}

TEST_F(paths, give_the_same_results)
{
	for (uint64_t round = dice_rounds(300); round--;) {
		for (int batch = 0; batch < 8; batch++) {
			push_batch(self, 1 + roll(&self->dice, 6));
			if (one_in(&self->dice, 2))
				end_a_lease(self);
			compare_completions(_metadata, self);
			compare_calls(_metadata, self);
			compare_completions(_metadata, self);
		}
		compare_counts(_metadata, self);
		push_both(self, (struct stage_sqe){ STAGE_OP_CANCEL, .flags = STAGE_SQE_ALL });
		if (one_in(&self->dice, 2))
			push_both(self, (struct stage_sqe){ STAGE_OP_CLEAR, .map = self->map });
		compare_completions(_metadata, self);
	}
}

TEST_HARNESS_MAIN
