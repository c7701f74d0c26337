#include <stage/device.h>

#include "support/expect-error.h"

#define TASK "/job:localhost/replica:0/task:0"

/* The card whose UUID starts with @byte and is otherwise zero. */
#define CARD(byte) "cuda:GPU-" byte "000000-0000-0000-0000-000000000000"

enum {
	CPU,
	GPU1,
	GPU0
};

FIXTURE(place)
{
	struct stage_device_set *set;
	struct stage_placement found;
	int matches[3];
};

#define ADD(...) stage_device_set_add(self->set, STAGE_OPTS(stage_device_attrs, __VA_ARGS__))

/* Returns the winner or the error. */
static int place(FIXTURE_DATA(place) *self, const char *device, const struct stage_place_opts *opts)
{
	int ret = stage_device_place(self->set, device, opts, &self->found, self->matches, 3);

	return ret ?: self->found.winner;
}

#define PLACE(device, ...) place(self, device, STAGE_OPTS(stage_place_opts, __VA_ARGS__))

#define SOFT .flags = STAGE_DEVICE_SOFT

FIXTURE_SETUP(place)
{
	ASSERT_EQ(0, stage_device_set_new(&self->set));
	ASSERT_EQ(CPU, ADD(.name = TASK "/cpu:0"));
}

FIXTURE_TEARDOWN(place)
{
	stage_device_set_free(self->set);
}

/* As with the visible-device list "2,0". */
static void add_gpus(struct __test_metadata *_metadata, FIXTURE_DATA(place) *self)
{
	ASSERT_EQ(GPU1, ADD(.name = TASK "/gpu:1", .cuda_ordinal = 0, .uuid = { 0xa0 }));
	ASSERT_EQ(GPU0, ADD(.name = TASK "/gpu:0", .cuda_ordinal = 2, .uuid = { 0xa2 }));
}

TEST_F(place, spellings_agree)
{
	add_gpus(_metadata, self);
	EXPECT_EQ(CPU, PLACE(NULL));
	EXPECT_EQ(CPU, PLACE(""));
	EXPECT_EQ(CPU, PLACE("cpu"));
	EXPECT_EQ(CPU, PLACE("cpu:0"));
	EXPECT_EQ(GPU0, PLACE("/gpu:0"));
	EXPECT_EQ(GPU0, PLACE("/device:GPU:0"));
	EXPECT_EQ(GPU0, PLACE("GPU:0"));
	EXPECT_EQ(GPU0, PLACE("cuda"));
	EXPECT_EQ(GPU1, PLACE("gpu:1"));
	EXPECT_EQ(GPU1, PLACE(TASK "/device:*:1"));
}

TEST_F(place, cards_go_by_ordinal_or_uuid)
{
	add_gpus(_metadata, self);
	EXPECT_EQ(GPU1, PLACE("cuda:0"));
	EXPECT_EQ(1, self->found.nr_matches);
	EXPECT_EQ(GPU0, PLACE("cuda:2"));
	EXPECT_EQ(GPU1, PLACE(CARD("a0")));
	EXPECT_EQ(GPU0, PLACE(CARD("a2")));
	EXPECT_ERROR(-ENODEV, "\"cuda:1\"", PLACE("cuda:1"));
	EXPECT_ERROR(-ENODEV, CARD("a1"), PLACE(CARD("a1")));
	ASSERT_LE(0, ADD(.name = TASK "/gpu:2", .cuda_ordinal = -1));
	EXPECT_EQ(-ENODEV, PLACE(CARD("00")));
}

TEST_F(place, reports_the_merge_and_the_matches)
{
	stage_device_text text;

	add_gpus(_metadata, self);
	ASSERT_EQ(GPU0, PLACE("/"));
	EXPECT_EQ(0, memcmp((int[]){ GPU0, GPU1, CPU }, self->matches, sizeof(self->matches)));
	EXPECT_FALSE(self->found.softened);
	ASSERT_EQ(0, stage_device_place(self->set, "gpu", NULL, &self->found, NULL, 0));
	EXPECT_EQ(2, self->found.nr_matches);
	ASSERT_EQ(0, stage_device_name_print(&self->found.merged, text));
	EXPECT_STREQ(TASK "/device:GPU:*", text);
}

TEST_F(place, soft_drops_the_id_and_then_the_type)
{
	EXPECT_EQ(CPU, PLACE("GPU:7", SOFT));
	EXPECT_STREQ("", self->found.pattern.type);
	EXPECT_EQ(CPU, PLACE("cuda:0", SOFT));

	add_gpus(_metadata, self);
	EXPECT_EQ(GPU0, PLACE("GPU:7", SOFT));
	EXPECT_TRUE(self->found.softened);
	EXPECT_EQ(7, self->found.merged.id);
	EXPECT_STREQ("GPU", self->found.pattern.type);
	EXPECT_EQ(CPU, PLACE("CPU:1", SOFT));
	EXPECT_EQ(GPU0, PLACE(CARD("ff"), SOFT));
	EXPECT_EQ(GPU1, PLACE("GPU:1", SOFT));
	EXPECT_FALSE(self->found.softened);
}

TEST_F(place, no_match_lists_the_devices)
{
	add_gpus(_metadata, self);
	EXPECT_EQ(-ENODEV, PLACE("gpu:2"));
	EXPECT_STREQ("no device matches \"gpu:2\" (" TASK "/device:GPU:2); the devices are: " TASK
		     "/device:CPU:0, " TASK "/device:GPU:1, " TASK "/device:GPU:0",
		     stage_last_error());
}

TEST_F(place, a_long_list_counts_what_it_leaves_out)
{
	stage_device_text name;

	for (int id = 1; id < 200; id++) {
		ASSERT_EQ(0, stage_device_name_full("localhost", 0, 0, "CPU", id, name));
		ASSERT_EQ(id, ADD(.name = name));
	}
	EXPECT_EQ(-ENODEV, PLACE("cuda"));
	EXPECT_STREQ(" more", strrchr(stage_last_error(), ' '));
}

TEST_F(place, stays_in_the_servers_task)
{
	ASSERT_EQ(1, ADD(.name = "/job:worker/replica:2/task:3/gpu:0"));
	EXPECT_EQ(1, PLACE("/task:3", .job = "worker", .replica = 2, .task = 3));
	EXPECT_EQ(CPU, PLACE("cuda", SOFT));
	EXPECT_ERROR(-ENODEV, "jobs differ", PLACE("/job:worker", SOFT));
	EXPECT_ERROR(-ENODEV, TASK "/device:CPU:0", PLACE("/task:1/cpu:0"));
	EXPECT_ERROR(-ENODEV, "no device matches", PLACE("cpu", .job = "ps", SOFT));
}

TEST_F(place, bad_input_is_not_softened)
{
	EXPECT_ERROR(-EINVAL, "offset 12", PLACE("/device:GPU:-1", SOFT));
	EXPECT_ERROR(-EINVAL, "\"a-b\"", PLACE("cpu", .job = "a-b"));
	EXPECT_ERROR(-EINVAL, "task is -1", PLACE("cpu", .task = -1));
	EXPECT_ERROR(-EINVAL, "unknown flag", PLACE("cpu", .flags = 2));
	EXPECT_ERROR(-EINVAL, "unknown flag", PLACE("cpu", .resv = 1));
}

TEST_HARNESS_MAIN
