/* For test-no-gpu.sh, which runs it with each kind of missing driver. It is not linked to one. */
#include <dlfcn.h>
#include <stdlib.h>

#include "support/rig.h"

#define CPU "/job:localhost/replica:0/task:0/device:CPU:0"

RIG_FIXTURE(no_gpu);

static void expect_working(TH_CASE, struct stage_map *map)
{
	EXPECT_STREQ(CPU, stage_map_describe(map)->device);
	ASSERT_OK(stage_put(map, 1, &NUMBER(7), 1, NULL));
	EXPECT_EQ(7, number_pop(_metadata, map, 1, OPTS(.flags = STAGE_TO_HOST)));
}

TEST_F(no_gpu, cpu_maps_never_load_the_driver)
{
	struct stage_pool_stats stats = { sizeof(stats) };
	uint64_t cursor = 0;

	expect_working(_metadata, NUMBERS(self->rig.ctx, "default"));
	expect_working(_metadata, NUMBERS(self->rig.ctx, "named", .device = "/cpu:0"));
	EXPECT_EQ(1, stage_next_pool(self->rig.ctx, &cursor, &stats));
	EXPECT_EQ(0, stage_next_pool(self->rig.ctx, &cursor, &stats));
	EXPECT_NULL(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD));
}

TEST_F(no_gpu, a_gpu_map_fails_with_the_devices_and_the_reason)
{
	const char *devices[] = { "GPU:0", "cuda:0", "cuda" }, *reason = getenv("REASON");
	const struct stage_field field = { .dtype = STAGE_INT64 };
	struct stage_map *map;

	ASSERT_TRUE(reason);
	for (int i = 0; i < 3; i++) {
		const struct stage_map_desc desc = { sizeof(desc), &field, 1,
						     .device = devices[i] };

		EXPECT_ERROR(-ENODEV, "the devices are: " CPU,
			     stage_map_open(self->rig.ctx, "m", &desc, NULL, &map));
		EXPECT_ERROR(-ENODEV, reason,
			     stage_map_open(self->rig.ctx, "m", &desc, NULL, &map));
	}
	expect_working(_metadata, NUMBERS(self->rig.ctx, "m"));
}

TEST_F(no_gpu, soft_placement_lands_on_the_cpu)
{
	expect_working(_metadata, NUMBERS(self->rig.ctx, "m", .device = "cuda:0",
					  .flags = STAGE_MAP_SOFT_PLACEMENT));
}

TEST(a_server_that_lists_a_card_does_not_start)
{
	struct stage_ctx *ctx;

	EXPECT_EQ(-ENODEV,
		  stage_open(NULL, STAGE_OPTS(stage_open_opts, .visible_devices = "0"), &ctx));
}

TEST_HARNESS_MAIN
