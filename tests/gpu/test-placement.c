/* Which card a map lands on, and which processes have to call CUDA for that. */
#include <stdio.h>
#include <stdlib.h>

#include "gpu/gpu-rig.h"

#define OWN "/job:localhost/replica:0/task:0/device:"

GPU_FIXTURE(placement);

static const char *device_of(const struct stage_map *map)
{
	return stage_map_describe(map)->device;
}

static int try_device(struct stage_ctx *ctx, const char *device)
{
	struct stage_map *map;

	return words_try_open(ctx, "tried", (struct stage_map_desc){ .device = device }, &map);
}

static struct stage_device_stats nth_device(TH_CASE, struct stage_ctx *ctx, int position)
{
	struct stage_device_stats stats = { sizeof(stats) };

	for (uint64_t cursor = 0; position-- >= 0;)
		ASSERT_EQ(1, stage_next_device(ctx, &cursor, &stats));
	return stats;
}

TEST_F(placement, every_spelling_names_one_card)
{
	const char *spellings[] = { "/gpu:0", "/device:GPU:0", "GPU:0", "cuda:0", "cuda", "/" };

	/* Reopening a map on another device would be an error. */
	for (size_t i = 0; i < sizeof(spellings) / sizeof(*spellings); i++)
		EXPECT_STREQ(OWN "GPU:0",
			     device_of(WORDS(self->rig.ctx, "m", .device = spellings[i])));
}

TEST_F(placement, a_bad_name_points_at_its_bad_part)
{
	struct stage_ctx *ctx = self->rig.ctx;

	EXPECT_ERROR(-EINVAL, "offset 5, in \"/job:\"", try_device(ctx, "/job:/task:0"));
	EXPECT_ERROR(-EINVAL, "offset 12", try_device(ctx, "/device:GPU:-1"));
	EXPECT_ERROR(-EINVAL, "offset 6", try_device(ctx, "/gpu:0x"));
	EXPECT_ERROR(-EINVAL, "offset 5", try_device(ctx, "/gpu:12345678901234567890"));
}

TEST_F(placement, an_absent_card_is_refused_or_softened)
{
	struct stage_ctx *ctx = self->rig.ctx;

	EXPECT_ERROR(-ENODEV, OWN "CPU:0, " OWN "GPU:0", try_device(ctx, "GPU:99"));
	EXPECT_ERROR(-ENODEV, OWN "CPU:0, " OWN "GPU:0", try_device(ctx, "cuda:99"));
	EXPECT_STREQ(OWN "GPU:0", device_of(WORDS(ctx, "m", .device = "cuda:99",
						  .flags = STAGE_MAP_SOFT_PLACEMENT)));
}

TEST_F(placement, the_devices_are_the_drivers)
{
	struct stage_device_stats gpu = nth_device(_metadata, self->rig.ctx, 1);
	size_t memory;
	CUuuid uuid;
	int count;

	ASSERT_CUDA(cuInit(0));
	ASSERT_CUDA(cuDeviceGetCount(&count));
	ASSERT_CUDA(cuDeviceGetUuid(&uuid, 0));
	ASSERT_CUDA(cuDeviceTotalMem(&memory, 0));
	EXPECT_EQ(count, gpu_count(_metadata, self->rig.ctx));
	EXPECT_STREQ(OWN "GPU:0", gpu.name);
	EXPECT_EQ(0, gpu.cuda_ordinal);
	EXPECT_EQ(memory, gpu.memory);
	EXPECT_EQ(0, memcmp(uuid.bytes, gpu.uuid, sizeof(gpu.uuid)));
	EXPECT_LT(nth_device(_metadata, self->rig.ctx, 0).priority, gpu.priority);
}

TEST_F(placement, an_open_that_waits_for_a_card_can_be_cancelled)
{
	const struct stage_field field = { .dtype = STAGE_UINT32 };
	const struct stage_map_desc desc = { sizeof(desc), &field, 1, .device = "GPU:0" };
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 4);

	/* The server starts all three in one go, before a worker can report. */
	ASSERT_OK(stage_prep_map_open(ring_sqe(_metadata, ring, 1), "dropped", &desc, NULL));
	ASSERT_OK(stage_prep_map_open(ring_sqe(_metadata, ring, 2), "kept", &desc, NULL));
	ASSERT_OK(stage_ring_cancel(ring, 1, 99));
	EXPECT_CQE(ring, 1, -ECANCELED);
	EXPECT_CQE(ring, 99, 1);
	EXPECT_CQE(ring, 2, 0);
	EXPECT_EQ(1, server_stats(_metadata, self->rig.ctx).maps);
}

TEST_F(placement, a_card_that_would_not_open_is_tried_again)
{
	NEEDS_STANDIN();
	driver_fail("cuMemHostAlloc", CUDA_ERROR_OUT_OF_MEMORY, 0, 1);
	EXPECT_ERROR(-ENOMEM, "cannot open GPU:0: cuMemHostAlloc",
		     try_device(self->rig.ctx, "GPU:0"));
	EXPECT_EQ(0, server_stats(_metadata, self->rig.ctx).maps);
	EXPECT_EQ(0, try_device(self->rig.ctx, "GPU:0"));
}

TEST_F(placement, a_driver_that_lacks_a_call_is_no_driver)
{
	NEEDS_STANDIN();
	strcpy(standin->missing_call, "cuMemCreate");
	EXPECT_ERROR(-ENODEV, "lacks cuMemCreate", try_device(self->rig.ctx, "GPU:0"));
}

/* Each child opens the map its own way, and puts one key. */
static void produce_in_children(TH_CASE, const struct rig *rig, struct stage_map *map)
{
	const char *devices[] = { NULL, "GPU:0", "cuda:0" };

	for (int key = 0; key < 3; key++) {
		pid_t child = child_fork(_metadata);

		if (!child) {
			struct stage_ctx *ctx = rig_connect(_metadata, rig);

			if (devices[key])
				map = WORDS(ctx, "m", .device = devices[key]);
			else
				ASSERT_OK(stage_map_open(ctx, "m", NULL, NULL, &map));
			ASSERT_OK(words_put(map, key, PINNED_WORDS, NULL));
			if (standin)
				EXPECT_EQ(0, standin_counts().calls);
			child_exit();
		}
		child_wait(_metadata, child);
		stage_tuple_release(words_pop(_metadata, map, key, PINNED_WORDS, NULL));
	}
}

TEST_F(placement, forked_producers_make_no_cuda_call)
{
	side_stream(_metadata, 0);
	produce_in_children(_metadata, &self->rig, WORDS(self->rig.ctx, "m", .device = "cuda:0"));
}

FIXTURE(machine)
{
	struct rig rig;
};

FIXTURE_SETUP(machine)
{
	cuda_begin();
}

FIXTURE_TEARDOWN(machine)
{
	rig_close(_metadata, &self->rig);
	cuda_end(_metadata);
}

static int open_visible(const char *visible, struct stage_ctx **ctxp)
{
	return stage_open(NULL, STAGE_OPTS(stage_open_opts, .visible_devices = visible), ctxp);
}

TEST_F(machine, two_servers_have_their_own_ids)
{
	struct stage_ctx *ctxs[2];

	if (open_visible("1", &ctxs[1]) == -ENODEV && !standin)
		SKIP(return, "it needs two cards");
	ASSERT_OK(open_visible("0", &ctxs[0]));
	for (int ordinal = 0; ordinal < 2; ordinal++) {
		struct stage_map *map = WORDS(ctxs[ordinal], "m", .device = "GPU:0");
		struct stage_tuple *tuple;

		EXPECT_EQ(1, gpu_count(_metadata, ctxs[ordinal]));
		EXPECT_EQ(-ENODEV, try_device(ctxs[ordinal], ordinal ? "cuda:0" : "cuda:1"));
		ASSERT_OK(words_put(map, 5, PINNED_WORDS, NULL));
		tuple = words_pop(_metadata, map, 5, PINNED_WORDS, NULL);
		EXPECT_EQ(ordinal, tuple->tensors[0].device_id);
		stage_tuple_release(tuple);
	}
	stage_close(ctxs[0]);
	stage_close(ctxs[1]);
}

TEST_F(machine, a_bad_visible_list_stops_the_server_from_starting)
{
	struct stage_ctx *ctx;

	EXPECT_ERROR(-EINVAL, "card 0 is listed twice", open_visible("0,0", &ctx));
	EXPECT_ERROR(-EINVAL, "offset 0", open_visible("-1", &ctx));
	EXPECT_ERROR(-ENODEV, "there is no card", open_visible(standin ? "7" : "99", &ctx));
}

TEST_F(machine, an_empty_visible_list_leaves_cuda_alone)
{
	rig_open(_metadata, &self->rig, false, STAGE_OPTS(stage_open_opts, .visible_devices = ""));
	EXPECT_ERROR(-ENODEV, "list is empty", try_device(self->rig.ctx, "cuda:0"));
	EXPECT_EQ(0, gpu_count(_metadata, self->rig.ctx));
	if (standin)
		EXPECT_EQ(0, standin_counts().calls);
}

TEST_F(machine, processes_with_opposite_orders_agree)
{
	stage_device_text uuids[2];
	struct stage_tuple *tuple;
	struct stage_map *map;
	char order[sizeof(uuids)];

	rig_open(_metadata, &self->rig, true, NULL);
	if (gpu_count(_metadata, self->rig.ctx) < 2 && !standin)
		SKIP(return, "it needs two cards");
	for (int id = 0; id < 2; id++)
		stage_device_uuid_print(nth_device(_metadata, self->rig.ctx, 1 + id).uuid,
					uuids[id]);
	snprintf(order, sizeof(order), "%s,%s", uuids[1], uuids[0]);
	setenv("CUDA_VISIBLE_DEVICES", order, 1);

	EXPECT_STREQ(OWN "GPU:1", device_of(WORDS(self->rig.ctx, "first", .device = "cuda:0")));
	map = WORDS(self->rig.ctx, "second", .device = "cuda:1");
	EXPECT_STREQ(OWN "GPU:0", device_of(map));
	ASSERT_OK(words_put(map, 1, PINNED_WORDS, NULL));
	tuple = words_pop(_metadata, map, 1, PINNED_WORDS, NULL);
	EXPECT_EQ(1, tuple->tensors[0].device_id);
	stage_tuple_release(tuple);
}

/* As under `stagectl serve`, where the server cannot tell what the trainer's ordinals mean. */
TEST_F(machine, forked_producers_inherit_their_parents_ordinals)
{
	stage_device_text uuid;

	rig_open(_metadata, &self->rig, true, NULL);
	stage_device_uuid_print(nth_device(_metadata, self->rig.ctx, 1).uuid, uuid);
	setenv("CUDA_VISIBLE_DEVICES", uuid, 1);
	produce_in_children(_metadata, &self->rig, WORDS(self->rig.ctx, "m", .device = "cuda:0"));
}

TEST_F(machine, a_process_without_the_card_keeps_the_key_and_reads_to_the_host)
{
	struct stage_tuple *tuple;
	struct stage_map *map;

	rig_open(_metadata, &self->rig, true, NULL);
	map = WORDS(self->rig.ctx, "m");
	setenv("CUDA_VISIBLE_DEVICES", "", 1);
	ASSERT_OK(words_put(map, 1, PINNED_WORDS, NULL));
	EXPECT_ERROR(-ENODEV, "STAGE_TO_HOST", stage_pop(map, 1, NULL, &tuple));
	stage_tuple_release(words_pop(_metadata, map, 1, PINNED_WORDS, TO_HOST));
}

TEST_HARNESS_MAIN
