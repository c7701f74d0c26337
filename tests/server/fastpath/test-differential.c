/*
 * The express lane against the general code. Two servers get the same random requests, some of them
 * damaged. Those for one carry a flag that changes nothing here but closes the lane.
 */
#include "core/record.h"
#include "support/dice.h"
#include "support/raw.h"
#include "support/rig.h"

#define ENTRIES	 64
#define KEYS	 6
#define FIELDS	 2
#define BUF_SIZE 4096

enum {
	EXPRESS,
	GENERAL,
	NR_SIDES
};

/* Static, so that a leak check in the second server can reach the context that it inherits. */
static struct rig rigs[NR_SIDES];

FIXTURE(express)
{
	struct raw raws[NR_SIDES];
	/* The servers are alike, and so give out the same numbers. */
	uint32_t map;
	struct stage_buffer_record buffer;
	struct dice dice;
	uint64_t tag;
};

FIXTURE_VARIANT(express)
{
	uint64_t capacity;
};

FIXTURE_VARIANT_ADD(express, unbounded){ 0 };
FIXTURE_VARIANT_ADD(express, bounded){ 2 };

FIXTURE_SETUP(express)
{
	for (int side = 0; side < NR_SIDES; side++)
		rig_open(_metadata, &rigs[side], true, NULL);
	for (int side = 0; side < NR_SIDES; side++) {
		ASSERT_OK(raw_open(&self->raws[side], rigs[side].endpoint, ENTRIES));
		self->map = raw_map_open(&self->raws[side], "m", FIELDS, variant->capacity);
		ASSERT_OK(raw_alloc(&self->raws[side], BUF_SIZE, &self->buffer));
	}
	self->dice = dice_new();
}

FIXTURE_TEARDOWN(express)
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

static void add_record(FIXTURE_DATA(express) *self, struct request *req, unsigned int field)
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

static void invent(FIXTURE_DATA(express) *self, struct request *req)
{
	struct dice *dice = &self->dice;
	struct stage_sqe *sqe = &req->sqe;

	*sqe = (struct stage_sqe){
		.opcode = PICK(dice, STAGE_OP_PUT, STAGE_OP_PUT, STAGE_OP_PUT, STAGE_OP_POP,
			       STAGE_OP_POP, STAGE_OP_POP, STAGE_OP_GET),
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
	for_each_bit(field, sqe->opcode == STAGE_OP_PUT ? sqe->fields : 0)
		add_record(self, req, field);
	if (one_in(dice, 6))
		damage(dice, req);
}

/* Sends a few requests in one batch, so that some make runs. */
static void push_batch(FIXTURE_DATA(express) *self, unsigned int nr)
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
			req.sqe.flags |=
				req.sqe.opcode == STAGE_OP_PUT ? STAGE_SQE_WAIT : STAGE_SQE_TO_HOST;
		}
	}
}

static void push_both(FIXTURE_DATA(express) *self, struct stage_sqe sqe)
{
	for (int side = 0; side < NR_SIDES; side++)
		raw_push(&self->raws[side], &sqe);
}

static void compare_completions(TH_CASE, FIXTURE_DATA(express) *self)
{
	struct raw *express = &self->raws[EXPRESS], *general = &self->raws[GENERAL];

	push_both(self, (struct stage_sqe){ STAGE_OP_NOP });
	raw_submit(express);
	raw_submit(general);
	do {
		ASSERT_OK(raw_reap(express));
		ASSERT_OK(raw_reap(general));
		ASSERT_EQ(general->cqe.user_data, express->cqe.user_data);
		ASSERT_EQ(general->cqe.res, express->cqe.res);
		ASSERT_EQ(general->cqe.key, express->cqe.key);
		ASSERT_EQ(general->cqe.flags, express->cqe.flags);
		ASSERT_EQ(general->cqe.nr_tensors, express->cqe.nr_tensors);
		ASSERT_EQ(general->cqe.arg_len, express->cqe.arg_len);
		ASSERT_EQ(0, memcmp(raw_cqe_args(general), raw_cqe_args(express),
				    general->cqe.arg_len));
	} while (general->cqe.opcode != STAGE_OP_NOP);
}

static struct stage_map_stats stats_of(TH_CASE, struct rig *rig)
{
	struct stage_map_stats stats;
	struct stage_map *map;

	ASSERT_OK(stage_map_open(rig->ctx, "m", NULL, NULL, &map));
	stats = map_stats(_metadata, map);
	stage_map_close(map);
	return stats;
}

static void compare_counts(TH_CASE, FIXTURE_DATA(express) *self)
{
	struct stage_map_stats express = stats_of(_metadata, &rigs[EXPRESS]);
	struct stage_map_stats general = stats_of(_metadata, &rigs[GENERAL]);

	ASSERT_EQ(0, memcmp(&general, &express, offsetof(struct stage_map_stats, name)));
	ASSERT_EQ(general.bytes_put, express.bytes_put);
	ASSERT_EQ(pool_stats(_metadata, rigs[GENERAL].ctx).in_use,
		  pool_stats(_metadata, rigs[EXPRESS].ctx).in_use);
}

TEST_F(express, gives_the_results_of_the_general_code)
{
	for (uint64_t round = dice_rounds(300); round--;) {
		for (int batch = 0; batch < 8; batch++) {
			push_batch(self, 1 + roll(&self->dice, 6));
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
