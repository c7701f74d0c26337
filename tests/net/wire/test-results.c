/* How a client takes in results, with no link: what it refuses, and where it keeps the rest. */
#include "net/pair.h"
#include "net/remote/local_pool.h"
#include "net/wire/frame.h"

FIXTURE(result)
{
	struct entry entry;
	struct stage_tensor_record record;
	int64_t shape[2];
};

FIXTURE_SETUP(result)
{
	self->entry = (struct entry){ ENTRY_RESULT, 1 };
	self->entry.cqe = (struct stage_cqe){ .opcode = STAGE_OP_POP,
					      .nr_tensors = 1,
					      .arg_len = record_head_size(2) };
	self->record =
		(struct stage_tensor_record){ STAGE_INT64, 2, .ref = REF_PAYLOAD, .nbytes = MIB };
	self->shape[0] = 8;
	self->shape[1] = MIB / 64;
}

FIXTURE_TEARDOWN(result)
{
}

#define PARSE() entry_parse(self, sizeof(*self), &(struct entry_shape){ 0 })

TEST_F(result, tensor_must_be_as_large_as_its_shape_says)
{
	ASSERT_OK(PARSE());
	self->shape[0] = 9;
	EXPECT_ERROR(-EPROTO, "disagree", PARSE());
	self->shape[0] = -8;
	EXPECT_ERROR(-EPROTO, "disagree", PARSE());
	self->shape[0] = 8;
	self->record.nbytes = 0;
	EXPECT_ERROR(-EPROTO, "disagree", PARSE());
}

TEST_F(result, dtype_must_be_known)
{
	self->record.dtype = NR_DTYPES;
	EXPECT_ERROR(-EPROTO, "dtype", PARSE());
}

TEST_F(result, read_must_have_the_tensors_that_it_counts)
{
	self->entry.cqe.nr_tensors = 2;
	EXPECT_ERROR(-EPROTO, "miscounts", PARSE());
	self->entry.cqe.arg_len = 0;
	EXPECT_ERROR(-EPROTO, "no tensor", PARSE());
}

TEST_F(result, error_text_and_description_must_be_whole)
{
	self->entry.cqe = (struct stage_cqe){ .res = -EIO, .arg_len = 1 };
	EXPECT_ERROR(-EPROTO, "no end", PARSE());
	self->entry.cqe = (struct stage_cqe){ .opcode = STAGE_OP_OPEN, .arg_len = 16 };
	EXPECT_ERROR(-EPROTO, "wrong size", PARSE());
}

/* The client would ask its transport for a segment, and this one has none to give. */
TEST_F(result, cannot_ask_for_device_memory)
{
	self->entry.cqe = (struct stage_cqe){ .res = -EAGAIN, .opcode = STAGE_OP_POP };
	ASSERT_OK(PARSE());
	self->entry.cqe.res = -EREMOTE;
	EXPECT_ERROR(-EPROTO, "device memory", PARSE());
}

/* It has left its map, so to refuse it would be to lose it. */
TEST_F(result, finds_room_far_past_a_low_limit)
{
	struct local_pool local = { 0 };
	struct stage_buffer_record buffer;

	ASSERT_OK(local_pool_init(&local, MIB));
	EXPECT_EQ(-ENOSPC, local_pool_alloc(&local, MIB + 1, &buffer));
	for (int i = 0; i < 64; i++)
		ASSERT_OK(local_pool_alloc_anyway(&local, 8ULL * MIB, &buffer));
	local_pool_destroy(&local);
}

TEST_HARNESS_MAIN
