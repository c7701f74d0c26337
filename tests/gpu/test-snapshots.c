/* Snapshots of GPU maps. */
#include <stdlib.h>
#include <unistd.h>

#include "gpu/gpu-rig.h"

GPU_FIXTURE(snapshots);

/* The last is larger than the buffer that the copies go through. */
static const size_t sizes[] = { 0, INLINE_WORDS, BOUNCED_WORDS, 9 * PINNED_WORDS };

/* Replaces map "m" by what a snapshot has of it. */
static struct stage_map *save_and_restore(TH_CASE, struct stage_ctx *ctx, void (*between)(void))
{
	char path[] = "/tmp/stage-snapshot-XXXXXX";

	close(mkstemp(path));
	ASSERT_OK(stage_save(ctx, path, NULL));
	between();
	ASSERT_OK(stage_map_remove(ctx, "m"));
	ASSERT_OK(stage_restore(ctx, path, NULL));
	unlink(path);
	return WORDS(ctx, "m");
}

TEST_F(snapshots, tensors_come_back_on_the_card)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");

	for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++)
		ASSERT_OK(words_put(map, i, sizes[i], NULL));
	map = save_and_restore(_metadata, self->rig.ctx, copies_resume);
	for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
		struct stage_tuple *tuple = words_pop(_metadata, map, i, sizes[i], NULL);

		EXPECT_NE(0, tuple->tensors[0].device_type);
		stage_tuple_release(tuple);
	}
}

TEST_F(snapshots, a_put_that_is_still_being_copied_is_left_out)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 4);

	NEEDS_STANDIN();
	copies_hold();
	words_submit(_metadata, ring, map, 1, BOUNCED_WORDS, NULL);
	WAIT_UNTIL(map_stats(_metadata, map).slots == 1);
	map = save_and_restore(_metadata, self->rig.ctx, copies_resume);
	EXPECT_EQ(0, map_stats(_metadata, map).slots);
	EXPECT_EQ(0, map_stats(_metadata, map).incomplete_keys);
	ring_reap(_metadata, ring);
}

TEST_HARNESS_MAIN
