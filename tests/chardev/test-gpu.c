/* GPU maps through the file operations, on the stand-in driver. */
#include "gpu/gpu-rig.h"
#include "talk.h"

FIXTURE(gpu)
{
	struct talk talk;
};

FIXTURE_SETUP(gpu)
{
	cuda_begin();
	talk_begin(_metadata, &self->talk, O_NONBLOCK);
	MAP = NUMBERS(self->talk.ctx, "card", .device = "/device:GPU:0");
	HANDLE = open_by_name(_metadata, PORT, "card");
}

FIXTURE_TEARDOWN(gpu)
{
	copies_resume();
	talk_end(&self->talk);
	cuda_end(_metadata);
}

TEST_F(gpu, reads_give_host_copies)
{
	static int64_t args[(96 << 10) / sizeof(int64_t)];

	for (size_t nr = 0; nr <= 8192; nr = nr * 90 + 1) {
		size_t len = vector_args(args, nr);
		const struct completion *done;

		ASSERT_EQ(0,
			  ASK_WITH(PORT, SQE(PUT, .map = HANDLE, .fields = 1), args, len)->cqe.res);
		done = ASK(PORT, SQE(POP, .map = HANDLE, .fields = 1));
		ASSERT_EQ(len, done->cqe.arg_len);
		EXPECT_EQ(0, memcmp(args, done->room, len));
	}
}

TEST_F(gpu, nothing_passes_a_read_that_is_being_copied)
{
	ASSERT_OK(stage_put(MAP, 1, &NUMBER(10), 1, NULL));
	copies_hold();
	SEND(PORT, SQE(LEASE, .user_data = 1, .map = HANDLE, .key = 1));
	SEND(PORT, SQE(CLOSE, .user_data = 2, .map = HANDLE));
	SEND(PORT, SQE(CLEAR, .user_data = 3, .map = HANDLE));
	WAIT_UNTIL(standin->waiting);
	EXPECT_EQ(POLLOUT, port_poll(PORT));
	copies_resume();
	EXPECT_NEXT(PORT, 1, 0);
	EXPECT_NEXT(PORT, 2, 0);
	EXPECT_NEXT(PORT, 3, -EINVAL);
	EXPECT_EQ(10, number_pop(_metadata, MAP, 1, OPTS(.flags = STAGE_TO_HOST | STAGE_NOWAIT)));
}

TEST_F(gpu, a_put_that_is_being_copied_outlives_its_handle)
{
	struct number_put put = number_put(HANDLE, 1, 10);

	copies_hold();
	send_entry(_metadata, PORT, put.sqe, &put.args, sizeof(put.args));
	SEND(PORT, SQE(CLOSE, .user_data = 2, .map = HANDLE));
	EXPECT_NEXT(PORT, 2, 0);
	copies_resume();
	EXPECT_NEXT(PORT, 0, 0);
	EXPECT_EQ(10, number_pop(_metadata, MAP, 1, TO_HOST));
}

TEST_HARNESS_MAIN
