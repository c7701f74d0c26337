/* Groups, lease terms, drops and batches, through the device. */
#include "talk.h"

TALK_FIXTURE(pipelines, O_NONBLOCK)

#define NEXT (STAGE_SQE_ANY_KEY | STAGE_SQE_NOWAIT)

/* A batch with the record that carries it. */
struct batch {
	struct stage_tensor_record carrier;
	int64_t shape[2];
	struct stage_batch_record head;
};

static uint32_t open_with_options(TH_CASE, struct talk *talk, const char *name)
{
	const struct completion *done;

	send_open(_metadata, talk->port, name, SQE(OPEN, .value = talk->info.features));
	done = RECEIVE(talk->port);
	ASSERT_EQ(0, done->cqe.res);
	return done->cqe.value;
}

/* Makes the map "p" anew, and opens it through the port. */
#define FRESH(...)                                                                               \
	(stage_map_remove(self->talk.ctx, "p"), MAP = NUMBERS(self->talk.ctx, "p", __VA_ARGS__), \
	 HANDLE = open_with_options(_metadata, &self->talk, "p"))

static const struct completion *read_batch(TH_CASE, struct talk *talk, int opcode, uint32_t count)
{
	const struct stage_sqe sqe = { opcode, .flags = STAGE_SQE_NOWAIT, .map = talk->handle,
				       .fields = opcode == STAGE_OP_POP_BATCH };
	const struct stage_batch_terms terms = { count };

	return ASK_WITH(talk->port, sqe, &terms, sizeof(terms));
}

#define READ_BATCH(op, count) read_batch(_metadata, &self->talk, STAGE_OP_##op##_BATCH, count)

static const struct stage_batch_record *head_of(const struct completion *done)
{
	return &((const struct batch *)done->room)->head;
}

#define PART(done, offset) ((const void *)((const char *)head_of(done) + head_of(done)->offset))

TEST_F(pipelines, a_group_adds_a_field_with_its_ack)
{
	const struct stage_group groups[] = { { "a", 1 }, { "b" } };
	struct stage_chardev_stat stat = { .kind = STAGE_STAT_GROUP };
	struct stage_group_stats group;
	struct number_put ack;

	FRESH(.nr_fields = 2, .groups = groups, .nr_groups = 2);
	ASSERT_OK(stage_put(MAP, 7, &NUMBER(70), 1, OPTS(STAGE_FIELDS(0))));
	EXPECT_EQ(-EINVAL, ASK(PORT, SQE(LEASE, .map = HANDLE, .flags = NEXT))->cqe.res);
	ack = number_put(HANDLE, 0, 71);
	ack.sqe.opcode = STAGE_OP_ACK;
	ack.sqe.value =
		ASK(PORT, SQE(LEASE, .map = HANDLE, .group = 1, .flags = NEXT))->lease.token;
	/* The lease outlasts an ack that fails. */
	EXPECT_EQ(-EEXIST, ASK_WITH(PORT, ack.sqe, &ack.args, sizeof(ack.args))->cqe.res);
	ack.sqe.fields = 2;
	ack.args.record.field = 1;
	EXPECT_EQ(0, ASK_WITH(PORT, ack.sqe, &ack.args, sizeof(ack.args))->cqe.res);

	ASSERT_EQ(0, port_ioctl(PORT, STAGE_IOC_STAT, &stat));
	memcpy(&group, stat.record, sizeof(group));
	EXPECT_STREQ("a", group.name);
	EXPECT_EQ(1, group.taken);
	EXPECT_EQ(2, ASK(PORT, SQE(POP, .map = HANDLE, .group = 2, .fields = 3, .flags = NEXT))
			     ->cqe.nr_tensors);
	EXPECT_EQ(1, map_stats(_metadata, MAP).taken);
}

TEST_F(pipelines, lease_terms)
{
	uint32_t other;
	uint64_t token;

	FRESH(.max_deliveries = 2, .lease_timeout = 1000 * STAGE_SEC);
	other = open_with_options(_metadata, &self->talk, "p");
	ASSERT_OK(stage_put(MAP, 7, &NUMBER(70), 1, NULL));
	token = ASK(PORT, SQE(LEASE, .map = HANDLE, .flags = NEXT))->lease.token;
	EXPECT_EQ(-ESTALE, ASK(PORT, SQE(RENEW, .map = other, .value = token))->cqe.res);
	EXPECT_EQ(0, ASK(PORT, SQE(RENEW, .map = HANDLE, .value = token))->cqe.res);
	EXPECT_EQ(0,
		  ASK(PORT, SQE(NACK, .map = HANDLE, .value = token, .key = STAGE_MSEC))->cqe.res);
	EXPECT_EQ(
		2,
		ASK(PORT, SQE(LEASE, .map = other, .flags = STAGE_SQE_ANY_KEY))->lease.deliveries);
	EXPECT_EQ(0, ASK(PORT, SQE(CLOSE, .map = other))->cqe.res);
	EXPECT_EQ(70, ASK(PORT, SQE(POP, .map = HANDLE, .group = STAGE_GROUP_DEAD, .fields = 1,
				    .flags = STAGE_SQE_ANY_KEY))
			      ->scalar.value);
}

TEST_F(pipelines, the_latest_key_listing_and_drops)
{
	const struct completion *done;

	FRESH(.capacity = 0);
	for (int key = 1; key <= 4; key++)
		ASSERT_OK(stage_put(MAP, key, &NUMBER(10 * key), 1, NULL));
	done = ASK(PORT, SQE(GET, .map = HANDLE, .fields = 1, .flags = STAGE_SQE_LATEST));
	EXPECT_EQ(40, done->scalar.value);
	EXPECT_EQ(1, ASK(PORT, SQE(DROP, .map = HANDLE, .key = 4))->cqe.res);
	EXPECT_EQ(2, ASK(PORT, SQE(DROP_BELOW, .map = HANDLE, .key = 3))->cqe.res);
	EXPECT_EQ(-ERANGE, ASK(PORT, SQE(GET, .map = HANDLE, .key = 2, .fields = 1))->cqe.res);
	done = ASK(PORT, SQE(KEYS, .map = HANDLE));
	ASSERT_EQ(1, done->cqe.res);
	EXPECT_EQ(3, ((const struct stage_key_info *)done->room)->key);
}

TEST_F(pipelines, a_batch_goes_in_and_comes_out)
{
	struct {
		struct batch batch;
		struct stage_run_record run;
		int64_t rows[4];
	} put = {
		{ { STAGE_UINT8, 1 },
		  .head = { 3, .runs_off = sizeof(put.batch.head), .runs_len = sizeof(put.run) } },
		{ 0, 3,
		  .tensor = { STAGE_INT64, .offset = sizeof(put.batch.head) + sizeof(put.run),
			      .nbytes = 8 } },
		{ 10, 11, 12 },
	};
	const struct stage_run_record *run;
	const struct completion *done;

	FRESH(.capacity = 0);
	put.batch.carrier.nbytes = sizeof(put) - offsetof(struct batch, head);
	put.batch.shape[0] = (int64_t)put.batch.carrier.nbytes;
	done = ASK_WITH(PORT, SQE(PUT_BATCH, .map = HANDLE, .fields = 1), &put, sizeof(put));
	ASSERT_EQ(0, done->cqe.res);
	EXPECT_EQ(3, done->cqe.value);
	done = READ_BATCH(POP, 8);
	ASSERT_EQ(3, done->cqe.value);
	run = PART(done, runs_off);
	ASSERT_EQ(3, run->nr_rows);
	EXPECT_EQ(0, memcmp(put.rows, (const char *)head_of(done) + run->tensor.offset, 24));
	EXPECT_EQ(0, ASK_WITH(PORT, SQE(RETURN_BATCH, .map = HANDLE), done->room, done->cqe.arg_len)
			     ->cqe.res);
	EXPECT_EQ(3, stage_size(MAP));
}

TEST_F(pipelines, the_rows_of_a_ragged_run_add_up_to_it)
{
	static const uint64_t bad_ends[][4] = {
		{ 1, 1, 3 }, { 1, 1, 5 }, { 2, 1, 4 }, { 9, 9, 4 }
	};
	struct {
		struct batch batch;
		struct stage_run_record run;
		int64_t shape[2];
		uint64_t ends[4];
		int64_t rows[4];
	} put = {
		{ { STAGE_UINT8, 1 }, .head = { 3, .runs_off = sizeof(put.batch.head) } },
		{ 0, 3, STAGE_RUN_RAGGED,
		  .tensor = { STAGE_INT64, 1, .nbytes = sizeof(put.rows) } },
		{ 4 },
		.rows = { 10, 11, 12, 13 },
	};
	struct stage_tuple *tuple;

	FRESH(.capacity = 0);
	put.batch.head.runs_len = sizeof(put.run) + sizeof(put.shape) + sizeof(put.ends);
	put.run.tensor.offset = put.batch.head.runs_off + put.batch.head.runs_len;
	put.batch.carrier.nbytes = sizeof(put) - offsetof(struct batch, head);
	put.batch.shape[0] = (int64_t)put.batch.carrier.nbytes;
#define PUT() ASK_WITH(PORT, SQE(PUT_BATCH, .map = HANDLE, .fields = 1), &put, sizeof(put))->cqe.res
	for (size_t i = 0; i < sizeof(bad_ends) / sizeof(*bad_ends); i++) {
		memcpy(put.ends, bad_ends[i], sizeof(put.ends));
		EXPECT_EQ(-EINVAL, PUT());
	}
	memcpy(put.ends, (uint64_t[4]){ 1, 1, 4 }, sizeof(put.ends));
	put.batch.head.runs_len -= STAGE_ARG_ALIGN;
	EXPECT_EQ(-EINVAL, PUT());
	put.batch.head.runs_len += STAGE_ARG_ALIGN;
	ASSERT_EQ(0, PUT());
#undef PUT
	ASSERT_OK(stage_pop(MAP, 2, NULL, &tuple));
	ASSERT_EQ(3, tuple->tensors[0].shape[0]);
	EXPECT_EQ(0, memcmp(put.rows + 1, tuple->tensors[0].data, 24));
	stage_tuple_release(tuple);
}

TEST_F(pipelines, the_leases_of_a_batch_belong_to_their_handle)
{
	const struct completion *done;
	uint64_t token;

	FRESH(.capacity = 0);
	for (int key = 0; key < 3; key++)
		ASSERT_OK(stage_put(MAP, key, &NUMBER(key), 1, NULL));
	done = READ_BATCH(LEASE, 3);
	ASSERT_EQ(3, done->cqe.value);
	token = ((const struct stage_receipt_record *)PART(done, receipts_off))[1].token;
	EXPECT_EQ(-EINVAL,
		  ASK_WITH(PORT, SQE(RETURN_BATCH, .map = HANDLE), done->room, done->cqe.arg_len)
			  ->cqe.res);
	EXPECT_EQ(0, ASK(PORT, SQE(ACK, .map = HANDLE, .value = token))->cqe.res);
	EXPECT_EQ(0, ASK(PORT, SQE(CLOSE, .map = HANDLE))->cqe.res);
	EXPECT_EQ(0, number_pop(_metadata, MAP, 0, NULL));
	EXPECT_EQ(2, number_pop(_metadata, MAP, 2, NULL));
}

TEST_F(pipelines, a_batch_of_many_small_keys_fits_a_read)
{
	const int nr_keys = 3000;
	int64_t next = 0;

	FRESH(.capacity = 0);
	/* No two neighbours have one shape, so each key needs a run. */
	for (int key = 0; key < nr_keys; key++)
		ASSERT_OK(stage_put(MAP, key, &ZEROS(key % 2), 1, NULL));
	while (next < nr_keys) {
		const struct completion *done = READ_BATCH(POP, nr_keys);

		ASSERT_EQ(0, done->cqe.res);
		EXPECT_LE(sizeof(done->cqe) + done->cqe.arg_len, self->talk.info.max_transfer);
		EXPECT_EQ(next, *(const int64_t *)PART(done, keys_off));
		next += (int64_t)done->cqe.value;
	}
	EXPECT_EQ(nr_keys, next);
}
