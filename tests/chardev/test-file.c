/* The file operations without CUSE: calls that wait, here, and requests.c and refusals.c. */
#include <stdlib.h>
#include <sys/resource.h>

#include "direct.h"
#include "talk.h"

TALK_FIXTURE(calls, 0)

#define POP_ONE SQE(POP, .map = HANDLE, .key = 1, .fields = 1)

static struct completion done;

static void fill(TH_CASE, struct talk *talk)
{
	for (uint32_t i = 0; i < talk->info.entries; i++)
		SEND(talk->port, SQE(POP, .user_data = i, .map = talk->handle, .fields = 1));
}

TEST_F(calls, a_read_waits_for_a_put)
{
	struct pollfd ring = { file_fd(PORT->file), POLLIN };
	struct test_call read = { 0 };

	SEND(PORT, POP_ONE);
	ASSERT_TRUE(start_read(PORT, &read, &done, sizeof(done)));
	PORT->notifications = 0;
	ASSERT_OK(stage_put(MAP, 1, &NUMBER(10), 1, NULL));
	ASSERT_EQ(1, poll(&ring, 1, -1));
	file_run(PORT->file);
	EXPECT_LT(0, read.res);
	EXPECT_EQ(1, done.cqe.key);
	EXPECT_LT(0, PORT->notifications);
	EXPECT_EQ(0, poll(&ring, 1, 0));
}

TEST_F(calls, an_interrupted_read_leaves_the_request)
{
	struct test_call read = { 0 };

	SEND(PORT, POP_ONE);
	ASSERT_TRUE(start_read(PORT, &read, &done, sizeof(done)));
	file_interrupt(PORT->file, &read.call);
	EXPECT_EQ(-EINTR, read.res);
	ASSERT_OK(stage_put(MAP, 1, &NUMBER(10), 1, NULL));
	EXPECT_EQ(1, RECEIVE(PORT)->cqe.key);
}

TEST_F(calls, an_answer_that_does_not_arrive_consumes_nothing)
{
	struct test_call gone = { .vanished = true }, next = { 0 };

	ASSERT_TRUE(start_read(PORT, &gone, &done, sizeof(done)));
	ASSERT_TRUE(start_read(PORT, &next, &done, sizeof(done)));
	SEND(PORT, SQE(NOP));
	EXPECT_TRUE(gone.answered);
	EXPECT_EQ(sizeof(done.cqe), next.res);
}

TEST_F(calls, a_write_waits_for_room_and_a_cancel_passes_it)
{
	struct stage_sqe nop = SQE(NOP, .user_data = 100);
	struct test_call write = { 0 };

	fill(_metadata, &self->talk);
	ASSERT_TRUE(start_write(PORT, &write, &nop, sizeof(nop)));
	nop.user_data = 0;
	SEND(PORT, SQE(CANCEL, .user_data = 101, .value = 5));
	EXPECT_NEXT(PORT, 5, -ECANCELED);
	EXPECT_FALSE(write.answered);
	EXPECT_NEXT(PORT, 101, 1);
	EXPECT_EQ(sizeof(nop), write.res);
	EXPECT_NEXT(PORT, 100, 0);
}

TEST_F(calls, an_interrupted_write_consumes_nothing)
{
	struct number_put put = number_put(HANDLE, 1, 10);
	struct test_call write = { 0 };

	fill(_metadata, &self->talk);
	ASSERT_TRUE(start_write(PORT, &write, &put, sizeof(put)));
	file_interrupt(PORT->file, &write.call);
	EXPECT_EQ(-EINTR, write.res);
	SEND(PORT, SQE(CANCEL, .flags = STAGE_SQE_ALL));
	EXPECT_LT(0, port_read(PORT, &done, sizeof(done)));
	EXPECT_EQ(0, stage_size(MAP));
}

TEST_F(calls, release_ends_those_that_wait)
{
	struct test_call read = { 0 }, write = { 0 };

	fill(_metadata, &self->talk);
	ASSERT_TRUE(start_read(PORT, &read, &done, sizeof(done)));
	ASSERT_TRUE(start_write(PORT, &write, &SQE(NOP), sizeof(struct stage_sqe)));
	port_close(PORT);
	PORT = NULL;
	EXPECT_EQ(-ECONNRESET, read.res);
	EXPECT_EQ(-ECONNRESET, write.res);
}

TEST_F(calls, more_completes_at_once_than_the_ring_holds)
{
	const uint32_t entries = self->talk.info.entries;
	struct stage_map *wide = NUMBERS(self->talk.ctx, "wide", .nr_fields = STAGE_MAX_FIELDS);
	uint32_t handle = open_by_name(_metadata, PORT, "wide");
	struct stage_tensor tensors[STAGE_MAX_FIELDS], small = ZEROS(STAGE_MAX_INLINE / 8);

	for (uint32_t i = 0; i < entries; i++)
		SEND(PORT, SQE(GET, .user_data = i, .map = handle, .fields = UINT64_MAX));
	for (int i = 0; i < STAGE_MAX_FIELDS; i++)
		tensors[i] = small;
	ASSERT_OK(stage_put(wide, 0, tensors, STAGE_MAX_FIELDS, NULL));
	for (uint32_t i = 0; i < entries; i++) {
		port_await_input(PORT);
		ASSERT_LT(0, port_read(PORT, &done, 64 << 10));
		EXPECT_EQ(i, done.cqe.user_data);
		EXPECT_EQ(STAGE_MAX_FIELDS, done.cqe.nr_tensors);
	}
}

TEST_F(calls, handles_are_bounded)
{
	send_open(_metadata, PORT, "absent", SQE(OPEN));
	EXPECT_NEXT(PORT, 0, -ENOENT);
	for (int i = 1; i < 1024; i++)
		open_by_name(_metadata, PORT, "m");
	send_open(_metadata, PORT, "m", SQE(OPEN));
	EXPECT_NEXT(PORT, 0, -E2BIG);
}

TEST_F(calls, an_open_without_descriptors_harms_no_other_file)
{
	struct file_shared *shared = calloc(1, sizeof(*shared));
	struct rlimit limit;
	struct file *file;

	ASSERT_EQ(0, getrlimit(RLIMIT_NOFILE, &limit));
	shared->ctx = self->talk.ctx;
	EXPECT_EQ(0, setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, limit.rlim_max }));
	EXPECT_EQ(-ENFILE, file_open(shared, O_RDWR, NULL, NULL, &file));
	EXPECT_EQ(0, setrlimit(RLIMIT_NOFILE, &limit));
	EXPECT_EQ(0, ASK(PORT, SQE(CLOSE, .map = HANDLE))->cqe.res);
	free(shared);
}

TEST_F(calls, files_are_bounded)
{
	static struct file_shared shared = { .nr_files = MAX_FILES - 1 };
	struct file *last, *extra;

	shared.ctx = self->talk.ctx;
	for (int round = 0; round < 2; round++) {
		ASSERT_EQ(0, file_open(&shared, O_RDWR, NULL, NULL, &last));
		EXPECT_EQ(-ENFILE, file_open(&shared, O_RDWR, NULL, NULL, &extra));
		file_release(last);
	}
}

TEST_F(calls, the_librarys_raw_calls_refuse_misuse)
{
	const struct stage_sqe huge = SQE(REMOVE, .arg_len = UINT32_MAX);
	struct stage_ctx *client, *proxy;
	const struct stage_cqe *cqe;
	struct stage_tuple *tuple;
	struct stage_ring *ring;
	uint64_t small = 7;

	ASSERT_OK(stage_open(stage_endpoint(self->talk.ctx), NULL, &client));
	EXPECT_EQ(-EINVAL, stage_open_proxy(client, &proxy));
	stage_close(client);

	ASSERT_OK(stage_ring_new(self->talk.ctx, 1, &ring));
	EXPECT_EQ(-EBUSY, stage_prep_raw(NULL, &SQE(NOP), NULL, 1));
	EXPECT_EQ(-E2BIG, stage_prep_raw(stage_ring_get_sqe(ring), &huge, "", 1));
	ASSERT_OK(stage_put(MAP, 1, &NUMBER(10), 1, NULL));
	ASSERT_OK(stage_prep_pop(stage_ring_get_sqe(ring), MAP, 1, NULL));
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
	EXPECT_EQ(cqe->arg_len, stage_cqe_copy_args(ring, cqe, &small, sizeof(small)));
	EXPECT_EQ(7, small);
	ASSERT_OK(stage_cqe_take(ring, cqe, &tuple));
	EXPECT_EQ(-EINVAL, stage_cqe_copy_args(ring, cqe, NULL, 0));
	stage_tuple_release(tuple);
}

TEST_HARNESS_MAIN
