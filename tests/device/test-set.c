/* What the recorded vectors leave out: attributes, refusals and the caller's priorities. */
#include <limits.h>
#include <stage/device.h>

#include "support/expect-error.h"

#define TASK "/job:a/replica:0/task:0"

#define ADD(...) stage_device_set_add(self->set, STAGE_OPTS(stage_device_attrs, __VA_ARGS__))

FIXTURE(set)
{
	struct stage_device_set *set;
};

FIXTURE_SETUP(set)
{
	ASSERT_EQ(0, stage_device_set_new(&self->set));
}

FIXTURE_TEARDOWN(set)
{
	stage_device_set_free(self->set);
}

TEST_F(set, keeps_its_own_copy_of_the_attributes)
{
	const struct stage_device_attrs *attrs;
	char name[] = "/gpu:3" TASK;

	ASSERT_EQ(0, ADD(.name = name, .memory = 1ULL << 36, .numa_node = 1, .cuda_ordinal = 2,
			 .uuid = { [15] = 9 }));
	memset(name, 0, sizeof(name));
	attrs = stage_device_set_get(self->set, 0);
	ASSERT_EQ(1, ADD(.name = TASK "/cpu:0"));
	EXPECT_STREQ(TASK "/device:GPU:3", attrs->name);
	EXPECT_STREQ("GPU", attrs->type);
	EXPECT_EQ(1ULL << 36, attrs->memory);
	EXPECT_EQ(1, attrs->numa_node);
	EXPECT_EQ(2, attrs->cuda_ordinal);
	EXPECT_EQ(9, attrs->uuid[15]);
	EXPECT_NULL(stage_device_set_get(self->set, 2));
	EXPECT_NULL(stage_device_set_get(self->set, -1));
}

TEST_F(set, refusals_change_nothing)
{
	ASSERT_EQ(0, ADD(.name = TASK "/device:GPU:0", .type = "GPU"));
	EXPECT_ERROR(-EEXIST, TASK "/device:GPU:0", ADD(.name = TASK "/gpu:00"));
	EXPECT_ERROR(-EINVAL, "needs a job", ADD(.name = "/gpu:1"));
	EXPECT_ERROR(-EINVAL, "type \"GPU\"", ADD(.name = TASK "/cpu:0", .type = "GPU"));
	EXPECT_ERROR(-EINVAL, "missing", stage_device_set_add(self->set, NULL));
	EXPECT_ERROR(-EINVAL, "type name", stage_device_set_prioritize_type(self->set, "a b", 1));
	EXPECT_EQ(1, stage_device_set_count(self->set));
	EXPECT_EQ(1, stage_device_set_types(self->set, NULL, 0));
}

TEST_F(set, a_shared_alias_finds_the_first)
{
	ASSERT_EQ(0, ADD(.name = TASK "/device:gpu:0"));
	ASSERT_EQ(1, ADD(.name = TASK "/device:GPU:0"));
	EXPECT_EQ(0, stage_device_set_find(self->set, TASK "/gpu:0"));
	EXPECT_EQ(1, stage_device_set_find(self->set, TASK "/device:GPU:0"));
	EXPECT_ERROR(-ENOENT, "/GPU:0", stage_device_set_find(self->set, TASK "/GPU:0"));
}

TEST_F(set, the_callers_priority_outranks_the_types)
{
	const char *types[2];
	int order[4];

	ASSERT_EQ(0, ADD(.name = TASK "/cpu:0", .local = 1));
	ASSERT_EQ(1, ADD(.name = TASK "/gpu:1"));
	ASSERT_EQ(2, stage_device_set_types(self->set, types, 2));
	EXPECT_STREQ("GPU", types[0]);

	ASSERT_EQ(2, ADD(.name = TASK "/cpu:1", .priority = INT_MAX));
	ASSERT_EQ(3, ADD(.name = TASK "/gpu:0", .priority = INT_MIN));
	ASSERT_EQ(4, stage_device_set_order(self->set, order, 4));
	EXPECT_EQ(0, memcmp((int[]){ 2, 1, 0, 3 }, order, sizeof(order)));
	ASSERT_EQ(2, stage_device_set_types(self->set, types, 2));
	EXPECT_STREQ("CPU", types[0]);
}

TEST_F(set, the_two_orders_of_types_break_ties_differently)
{
	const char *types[2];

	ASSERT_EQ(0, ADD(.name = TASK "/device:DSP:0"));
	ASSERT_EQ(1, ADD(.name = TASK "/device:NPU:0", .local = 1));
	ASSERT_EQ(2, stage_device_set_types(self->set, types, 2));
	EXPECT_STREQ("DSP", types[0]);
	ASSERT_EQ(2, stage_device_set_order_types(self->set, types, 2));
	EXPECT_STREQ("NPU", types[0]);
}

TEST_F(set, a_types_priority_can_change_after_adding)
{
	int best;

	ASSERT_EQ(0, ADD(.name = TASK "/gpu:0"));
	ASSERT_EQ(1, ADD(.name = TASK "/cpu:0"));
	ASSERT_EQ(0, stage_device_set_prioritize_type(self->set, "CPU", 300));
	ASSERT_EQ(0, stage_device_set_prioritize_type(self->set, "TPU", 400));
	EXPECT_EQ(300, stage_device_set_type_priority(self->set, "CPU"));
	EXPECT_EQ(2, stage_device_set_order(self->set, &best, 1));
	EXPECT_EQ(1, best);
	EXPECT_EQ(2, stage_device_set_types(self->set, NULL, 0));
}

TEST_F(set, lists_stop_at_the_room_given)
{
	const struct stage_device_name any = STAGE_DEVICE_NAME_INIT;
	const char *types[2] = { NULL };
	int positions[2] = { -1, -1 };

	ASSERT_EQ(0, ADD(.name = TASK "/cpu:0"));
	ASSERT_EQ(1, ADD(.name = TASK "/gpu:0"));
	EXPECT_EQ(2, stage_device_set_match(self->set, &any, positions, 1));
	EXPECT_EQ(2, stage_device_set_order(self->set, positions, 1));
	EXPECT_EQ(2, stage_device_set_order_types(self->set, types, 1));
	EXPECT_EQ(-1, positions[1]);
	EXPECT_NULL(types[1]);
}

TEST_HARNESS_MAIN
