/* What the device refuses. Each fault is set alone, in a request that is otherwise good. */
#include "talk.h"

TALK_FIXTURE(refusals, O_NONBLOCK)

#define EXPECT_REFUSED(err, reply)                                      \
	do {                                                            \
		const struct completion *done_ = reply;                 \
                                                                        \
		EXPECT_EQ(err, done_->cqe.res);                         \
		EXPECT_EQ(strlen(done_->text) + 1, done_->cqe.arg_len); \
	} while (0)

/* Applies @change to a copy of @good, which is an SQE and its arguments. */
#define EXPECT_INVALID(good, change)                                                          \
	do {                                                                                  \
		typeof(good) bad = good;                                                      \
                                                                                              \
		bad.change;                                                                   \
		EXPECT_REFUSED(-EINVAL, ASK_WITH(PORT, bad.sqe, &bad.args, bad.sqe.arg_len)); \
	} while (0)

TEST_F(refusals, short_writes_consume_nothing)
{
	struct number_put puts[] = { number_put(HANDLE, 1, 10), number_put(HANDLE, 2, 20) };

	for (size_t len = 1; len < sizeof(*puts); len++)
		EXPECT_EQ(-EINVAL, port_write(PORT, puts, len));
	EXPECT_EQ(POLLOUT, port_poll(PORT));
	EXPECT_EQ(sizeof(*puts), port_write(PORT, puts, sizeof(puts) - 1));
	EXPECT_EQ(1, stage_size(MAP));
	EXPECT_EQ(sizeof(*puts), port_write(PORT, &puts[1], sizeof(*puts)));
	EXPECT_EQ(2, stage_size(MAP));
}

TEST_F(refusals, a_small_buffer_consumes_nothing)
{
	struct {
		struct stage_cqe cqe;
		struct number_args number;
	} done;

	ASSERT_OK(stage_put(MAP, 1, &ZEROS(1), 1, NULL));
	SEND(PORT, SQE(POP, .map = HANDLE, .key = 1, .fields = 1));
	EXPECT_EQ(-EMSGSIZE, port_read(PORT, &done, 1));
	EXPECT_EQ(-EMSGSIZE, port_read(PORT, &done, sizeof(done) - 1));
	EXPECT_EQ(sizeof(done), port_read(PORT, &done, sizeof(done)));
	EXPECT_EQ(1, done.cqe.key);
}

TEST_F(refusals, bad_sqes)
{
	const struct stage_sqe sqes[] = {
		{ .opcode = 200 },
		SQE(ALLOC, .value = 64),
		SQE(NOP, .map = HANDLE),
		SQE(NOP, .key = 1),
		SQE(NOP, .fields = 1),
		SQE(GET, .map = HANDLE, .fields = 1, .flags = STAGE_SQE_ANY_KEY),
		SQE(POP, .map = HANDLE),
		SQE(POP, .map = HANDLE, .fields = 2),
		SQE(STAT, .key = 99),
		SQE(STAT, .key = 1LL << 32),
		SQE(STAT, .map = HANDLE, .key = STAGE_STAT_POOL),
	};

	for (size_t i = 0; i < sizeof(sqes) / sizeof(*sqes); i++)
		EXPECT_REFUSED(-EINVAL, ASK(PORT, sqes[i]));
	EXPECT_REFUSED(-EINVAL, ASK_WITH(PORT, SQE(NOP), "x", 1));
	EXPECT_REFUSED(-EINVAL, ASK_WITH(PORT, SQE(REMOVE), "m\0x", 3));
	EXPECT_REFUSED(-E2BIG, ASK_WITH(PORT, SQE(REMOVE), rig_zeros, STAGE_MAX_NAME + 1));
}

TEST_F(refusals, bad_puts)
{
	struct number_put put = number_put(HANDLE, 1, 10);

	EXPECT_INVALID(put, sqe.resv1 = 1);
	EXPECT_INVALID(put, sqe.resv2 = 1);
	EXPECT_INVALID(put, sqe.flags = 1 << 15);
	EXPECT_INVALID(put, sqe.flags = STAGE_SQE_ANY_KEY);
	EXPECT_INVALID(put, sqe.value = 1);
	EXPECT_INVALID(put, sqe.arg_off = 16);
	EXPECT_INVALID(put, sqe.arg_len -= 16);
	EXPECT_INVALID(put, sqe.map = 0);
	EXPECT_INVALID(put, sqe.fields = 0);
	EXPECT_INVALID(put, sqe.fields = 3);
	EXPECT_INVALID(put, args.record.dtype = STAGE_FLOAT64);
	EXPECT_INVALID(put, args.record.ndim = 255);
	EXPECT_INVALID(put, args.record.field = 1);
	EXPECT_INVALID(put, args.record.flags = 1);
	EXPECT_INVALID(put, args.record.ref = 1);
	EXPECT_INVALID(put, args.record.offset = 64);
	EXPECT_INVALID(put, args.record.segment = 1);
	EXPECT_INVALID(put, args.record.cuda_ordinal = 1);
	EXPECT_INVALID(put, args.record.nbytes = UINT64_MAX);
	EXPECT_INVALID(put, args.shape[0] = 1 << 20);
	EXPECT_EQ(0, ASK_WITH(PORT, put.sqe, &put.args, sizeof(put.args))->cqe.res);

	/* A size of 0 is good for an empty tensor alone. */
	put.sqe.key = 2;
	put.sqe.arg_len = vector_args(&put.args, 0);
	EXPECT_INVALID(put, args.shape[0] = 1000);
	EXPECT_EQ(0, ASK_WITH(PORT, put.sqe, &put.args, put.sqe.arg_len)->cqe.res);
}

TEST_F(refusals, bad_opens)
{
	struct {
		struct stage_sqe sqe;
		struct {
			struct stage_map_record map;
			struct stage_field_record field;
		} args;
	} good = { SQE(OPEN, .arg_len = sizeof(good.args)),
		   { { .name = "opened", .nr_fields = 1 }, { .dtype = STAGE_INT8 } } };

	EXPECT_INVALID(good, sqe.flags = STAGE_SQE_WATCHED);
	EXPECT_INVALID(good, sqe.arg_len = 16);
	EXPECT_INVALID(good, args.map.nr_fields = 2);
	EXPECT_INVALID(good, args.map.flags = 1 << 20);
	EXPECT_INVALID(good, args.map.name[STAGE_MAX_NAME] = 'x');
	EXPECT_INVALID(good, args.map.device[9] = 'x');
	EXPECT_INVALID(good, args.map.resv[2] = 1);
	EXPECT_INVALID(good, args.map.ordinal_tag = 1);
	EXPECT_INVALID(good, args.map.uuid[15] = 1);
	EXPECT_INVALID(good, args.field.dtype = 0);
	EXPECT_INVALID(good, args.field.ndim = 1);
	EXPECT_INVALID(good, args.field.ndim = 255);
	EXPECT_INVALID(good, args.field.flags = 2);
	EXPECT_INVALID(good, args.field.resv[4] = 1);
	EXPECT_INVALID(good, args.field.shape[31] = 1);
	EXPECT_EQ(0, ASK_WITH(PORT, good.sqe, &good.args, sizeof(good.args))->cqe.res);
}

TEST_F(refusals, another_files_handle)
{
	struct port *other = port_open(_metadata, O_RDWR | O_NONBLOCK);

	EXPECT_REFUSED(-EINVAL, ASK(other, SQE(CLEAR, .map = HANDLE)));
	port_close(other);
}

TEST_F(refusals, a_lease_of_another_file_or_handle)
{
	struct port *other = port_open(_metadata, O_RDWR | O_NONBLOCK);
	uint32_t theirs = open_by_name(_metadata, other, "m");
	uint32_t second = open_by_name(_metadata, PORT, "m");
	uint64_t token;

	ASSERT_OK(stage_put(MAP, 1, &NUMBER(10), 1, NULL));
	token = ASK(PORT, SQE(LEASE, .map = HANDLE, .key = 1))->lease.token;
	EXPECT_REFUSED(-ESTALE, ASK(other, SQE(ACK, .map = theirs, .value = token)));
	EXPECT_REFUSED(-ESTALE, ASK(other, SQE(NACK, .map = theirs, .value = token)));
	EXPECT_REFUSED(-ESTALE, ASK(other, SQE(NACK, .value = token)));
	EXPECT_REFUSED(-ESTALE, ASK(PORT, SQE(ACK, .map = second, .value = token)));
	port_close(other);
	EXPECT_EQ(0, ASK(PORT, SQE(ACK, .map = HANDLE, .value = token))->cqe.res);
}

TEST_F(refusals, a_bad_cancel_leaves_its_target_to_a_good_one)
{
	SEND(PORT, SQE(POP, .user_data = 1, .map = HANDLE, .fields = 1));
	EXPECT_REFUSED(-EINVAL, ASK(PORT, SQE(CANCEL, .value = 1, .key = 1)));
	EXPECT_REFUSED(-EINVAL, ASK(PORT, SQE(CANCEL, .value = 9, .key = 1)));
	SEND(PORT, SQE(CANCEL, .user_data = 2, .value = 1));
	EXPECT_NEXT(PORT, 1, -ECANCELED);
	EXPECT_NEXT(PORT, 2, 1);
}

/*
 * A payload of this size goes through the pool, so the server sees a record that the device made.
 */
TEST_F(refusals, bad_puts_of_pool_size)
{
	struct {
		struct stage_sqe sqe;
		union {
			struct number_args head;
			char room[2048];
		} args;
	} put = { SQE(PUT, .map = HANDLE, .fields = 1) };

	put.sqe.arg_len = vector_args(&put.args, 128);
	EXPECT_INVALID(put, args.head.record.offset = 64);
	EXPECT_INVALID(put, args.head.record.field = 1);
	EXPECT_INVALID(put, args.head.shape[0] = 129);
	EXPECT_EQ(0, ASK_WITH(PORT, put.sqe, &put.args, put.sqe.arg_len)->cqe.res);

	/* No reference is taken, though after such puts the file's context holds some. */
	for (put.sqe.key = 1; put.args.head.record.ref++ < 8;) {
		const struct completion *done =
			ASK_WITH(PORT, put.sqe, &put.args, offsetof(struct number_args, values));

		EXPECT_EQ(-EINVAL, done->cqe.res);
		EXPECT_TRUE(strstr(done->text, "names a buffer"));
	}
}

TEST_F(refusals, a_large_put_consumes_nothing)
{
	static int64_t args[(96 << 10) / sizeof(int64_t)];
	size_t len = vector_args(args, self->talk.info.max_payload / sizeof(int64_t) + 1);
	struct stage_sqe put = SQE(PUT, .map = HANDLE, .fields = 1);

	EXPECT_REFUSED(-E2BIG, ASK_WITH(PORT, put, args, len));
	put.arg_len = self->talk.info.max_transfer;
	EXPECT_EQ(-E2BIG, port_write(PORT, &put, sizeof(put)));
	EXPECT_EQ(POLLOUT, port_poll(PORT));
	EXPECT_EQ(0, stage_size(MAP));
}

TEST_F(refusals, a_large_tuple_stays_in_the_map)
{
	static int64_t large[(64 << 10) / sizeof(int64_t) + 1] = { 42 };
	const struct stage_tensor tensor = { large, STAGE_SHAPE(sizeof(large) / sizeof(*large)),
					     .dtype = STAGE_INT64 };
	struct stage_sqe pop = SQE(POP, .map = HANDLE, .key = 1, .fields = 1);

	SEND(PORT, pop);
	ASSERT_OK(stage_put(MAP, 1, &tensor, 1, NULL));
	EXPECT_REFUSED(-E2BIG, RECEIVE(PORT));
	pop.value = UINT64_MAX;
	EXPECT_REFUSED(-E2BIG, ASK(PORT, pop));
	EXPECT_REFUSED(-E2BIG, ASK(PORT, SQE(LEASE, .map = HANDLE, .key = 1)));
	EXPECT_EQ(42, number_pop(_metadata, MAP, 1, NOWAIT));

	ASSERT_OK(stage_put(MAP, 1, &NUMBER(10), 1, NULL));
	pop.value = sizeof(int64_t) - 1;
	EXPECT_REFUSED(-E2BIG, ASK(PORT, pop));
	EXPECT_EQ(1, stage_size(MAP));
}

TEST_F(refusals, bad_ioctls)
{
	struct stage_chardev_stat stat = { .kind = 99 };

	EXPECT_EQ(-EINVAL, port_ioctl(PORT, STAGE_IOC_STAT, &stat));
	EXPECT_EQ(-ENOTTY, port_ioctl(PORT, _IO(0xE7, 0x7f), &stat));
	EXPECT_EQ(-ENOTTY, port_ioctl(PORT, _IOR(0xE7, 0x00, int), &stat));
}

TEST_F(refusals, a_ticket_takes_read_and_write_access)
{
	struct stage_ticket ticket;

	for (int mode = O_RDONLY; mode <= O_RDWR; mode++) {
		struct port *port = port_open(_metadata, mode);

		EXPECT_EQ(mode == O_RDWR ? 0 : -EACCES,
			  port_ioctl(port, STAGE_IOC_TICKET, &ticket));
		EXPECT_EQ(0, port_ioctl(port, STAGE_IOC_STAT, &(struct stage_chardev_stat){ 0 }));
		port_close(port);
	}
}
