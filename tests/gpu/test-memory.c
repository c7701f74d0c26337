/* Device segments and pinned pages: when they are taken, reused and given back. */
#include "gpu/gpu-rig.h"

#define MIB (1 << 20)

GPU_FIXTURE(memory);

static void stream_keys(TH_CASE, struct stage_map *map, int nr)
{
	const size_t sizes[] = { PINNED_WORDS, BOUNCED_WORDS, INLINE_WORDS };

	for (int key = 0; key < nr; key++) {
		struct stage_tuple *tuple;

		ASSERT_OK(words_put(map, key, sizes[key % 3], NULL));
		ASSERT_OK(stage_pop(map, key, NULL, &tuple));
		stage_tuple_release(tuple);
	}
}

/* From one buffer, because which of the pool's pages a new one gets depends on timing. */
TEST_F(memory, a_steady_stream_never_stalls_the_device)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	struct stage_tensor tensor = { .dtype = STAGE_UINT32 };
	int stalls = 0;

	NEEDS_STANDIN();
	ASSERT_OK(stage_buf_alloc(self->rig.ctx, MIB, NULL, &tensor.buf));
	tensor.data = stage_buf_data(tensor.buf);
	for (int key = 0; key < 200; key++) {
		struct stage_tuple *tuple;

		tensor.shape = &(int64_t){ PINNED_WORDS >> key % 16 };
		tensor.ndim = 1;
		ASSERT_OK(stage_put(map, key, &tensor, 1, NULL));
		ASSERT_OK(stage_pop(map, key, NULL, &tuple));
		ASSERT_OK(
			stage_buf_record_stream(tuple->tensors[0].buf, side_stream(_metadata, 0)));
		stage_tuple_release(tuple);
		WAIT_UNTIL(!gpu_pool_stats(_metadata, self->rig.ctx).buffers);
		stalls = key ? stalls : standin->stalls;
	}
	stage_buf_release(tensor.buf);
	EXPECT_EQ(stalls, (int)standin->stalls);
	EXPECT_EQ(0, (int)standin->pageable_copies);
	EXPECT_EQ(1, (int)standin->registrations);
}

TEST_F(memory, a_thread_that_runs_the_engine_never_calls_cuda)
{
	NEEDS_STANDIN();
	stream_keys(_metadata, WORDS(self->rig.ctx, "m", .device = "cuda:0"), 30);
	/* In another process it imports, but runs no engine. */
	EXPECT_EQ(variant->remote, !!standin_counts().main_thread_calls);
}

TEST_F(memory, what_cannot_be_pinned_is_bounced)
{
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 4);
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	const size_t nr = 7 * PINNED_WORDS + 5;

	NEEDS_STANDIN();
	driver_fail("cuMemHostRegister", CUDA_ERROR_NOT_SUPPORTED, 0, 100);
	/* Held, so that refilling a half of the bounce buffer too early would spoil the data. */
	copies_hold();
	words_submit(_metadata, ring, map, 1, nr, NULL);
	words_submit(_metadata, ring, map, 2, nr, NULL);
	WAIT_UNTIL(standin->waiting);
	copies_resume();
	stage_tuple_release(words_pop(_metadata, map, 1, nr, TO_HOST));
	stage_tuple_release(words_pop(_metadata, map, 2, nr, TO_HOST));
	/* Ten attempts were due, and only the two downloads were left to the driver. */
	EXPECT_EQ(98, (int)standin->fail_times);
	EXPECT_EQ(2, (int)standin->pageable_copies);
	EXPECT_EQ(2, pool_stats(_metadata, self->rig.ctx).pin_failures);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).pinned);
	EXPECT_EQ(4 * nr * 4, gpu_pool_stats(_metadata, self->rig.ctx).bounced);
}

TEST_F(memory, statistics_tell_pinned_from_bounced)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *map = WORDS(ctx, "m");

	ASSERT_OK(words_put(map, 1, PINNED_WORDS, NULL));
	ASSERT_OK(words_put(map, 2, BOUNCED_WORDS, NULL));
	stage_tuple_release(words_pop(_metadata, map, 1, PINNED_WORDS, TO_HOST));
	EXPECT_EQ((2 * PINNED_WORDS + BOUNCED_WORDS) * 4, gpu_pool_stats(_metadata, ctx).copied);
	EXPECT_EQ(BOUNCED_WORDS * 4, gpu_pool_stats(_metadata, ctx).bounced);
	EXPECT_LE(PINNED_WORDS * 4, pool_stats(_metadata, ctx).pinned);
	EXPECT_EQ(0, pool_stats(_metadata, ctx).pin_failures);
	if (standin)
		EXPECT_EQ((uint64_t)standin->pinned_bytes, pool_stats(_metadata, ctx).pinned);
}

TEST_F(memory, a_full_card_undoes_the_put_and_says_why)
{
	struct stage_map *map;

	NEEDS_STANDIN();
	standin->card_memory = 8 * MIB;
	map = WORDS(self->rig.ctx, "m");
	ASSERT_OK(words_put(map, 1, 4 * PINNED_WORDS, NULL));
	EXPECT_ERROR(-ENOMEM, "GPU:0 cannot supply 6291456 bytes",
		     words_put(map, 2, 6 * PINNED_WORDS, OPTS(.flags = STAGE_WAIT)));
	EXPECT_EQ(1, gpu_pool_stats(_metadata, self->rig.ctx).refusals);
	EXPECT_EQ(4 * MIB, map_stats(_metadata, map).bytes);

	/* The free segment is too small, and makes way for one that is not. */
	stage_tuple_release(words_pop(_metadata, map, 1, 4 * PINNED_WORDS, TO_HOST));
	ASSERT_OK(words_put(map, 2, 6 * PINNED_WORDS, NULL));
	EXPECT_EQ(6 * MIB, gpu_pool_stats(_metadata, self->rig.ctx).resident);
	stage_tuple_release(words_pop(_metadata, map, 2, 6 * PINNED_WORDS, NULL));
}

TEST(a_stuck_stream_holds_up_no_put_for_ever)
{
	struct stage_tuple *tuple;
	struct stage_map *map;
	struct rig rig;

	if (!standin_reset)
		SKIP(return, "it steers the stand-in driver");
	gpu_rig_open(_metadata, &rig, false, NULL);
	standin->card_memory = 2 * MIB;
	map = WORDS(rig.ctx, "m");
	ASSERT_OK(words_put(map, 1, 2 * PINNED_WORDS, NULL));
	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	ASSERT_OK(stage_buf_record_stream(tuple->tensors[0].buf, side_stream(_metadata, 0)));
	side_hold(_metadata);
	stage_tuple_release(tuple);
	EXPECT_ERROR(-ENOMEM, "GPU:0 cannot supply", words_put(map, 2, BOUNCED_WORDS, NULL));
	gpu_rig_close(_metadata, &rig);
}

FIXTURE(pool)
{
	struct rig rig;
};

FIXTURE_SETUP(pool)
{
	cuda_begin();
	rig_open(_metadata, &self->rig, false, STAGE_OPTS(stage_open_opts, .pool_limit = 8 * MIB));
}

FIXTURE_TEARDOWN(pool)
{
	rig_close(_metadata, &self->rig);
	cuda_end(_metadata);
}

TEST_F(pool, a_copy_may_span_pages_that_were_pinned_apart)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	const int64_t firsts[] = { PINNED_WORDS + 1, 3 * PINNED_WORDS, 0 };
	const int64_t sizes[] = { PINNED_WORDS / 2, PINNED_WORDS / 2, 4 * PINNED_WORDS };
	struct stage_buf *buf;

	ASSERT_OK(stage_buf_alloc(self->rig.ctx, 4 * MIB, NULL, &buf));
	for (int key = 0; key < 3; key++) {
		const struct stage_tensor slice = { (uint32_t *)stage_buf_data(buf) + firsts[key],
						    buf, &sizes[key], .ndim = 1,
						    .dtype = STAGE_UINT32 };

		words_fill(slice.data, sizes[key], key);
		ASSERT_OK(stage_put(map, key, &slice, 1, NULL));
		stage_tuple_release(words_pop(_metadata, map, key, sizes[key], NULL));
	}
	stage_buf_release(buf);
	EXPECT_EQ(4 * MIB, pool_stats(_metadata, self->rig.ctx).pinned);
	if (standin)
		EXPECT_LT(2, (int)standin->registrations);
}

TEST_F(pool, a_read_that_the_host_has_no_room_for_changes_nothing)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	struct stage_tuple *tuple;
	struct stage_buf *buf;

	ASSERT_OK(words_put(map, 1, 4 * PINNED_WORDS, NULL));
	ASSERT_OK(stage_buf_alloc(self->rig.ctx, 6 * MIB, NULL, &buf));
	EXPECT_EQ(-ENOMEM, stage_pop(map, 1, TO_HOST, &tuple));
	stage_buf_release(buf);
	stage_tuple_release(words_pop(_metadata, map, 1, 4 * PINNED_WORDS, TO_HOST));
}

/* Free pages that no new buffer fits are then the pool's to discard, and so to unpin first. */
TEST_F(pool, an_overgrown_pool_is_unpinned_while_its_map_lives)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *map = WORDS(ctx, "m");
	struct stage_buf *larger;

	ASSERT_OK(words_put(map, 1, 4 * PINNED_WORDS, NULL));
	ASSERT_OK(stage_buf_alloc(ctx, 7 * MIB, NULL, &larger));
	WAIT_UNTIL(!pool_stats(_metadata, ctx).resident);
	if (standin)
		EXPECT_EQ(0, (long long)standin->pinned_bytes);
	stage_buf_release(larger);
	stage_tuple_release(words_pop(_metadata, map, 1, 4 * PINNED_WORDS, TO_HOST));
}

/* The stand-in looks at pinned pages when they are unpinned, and objects if any has gone. */
TEST_F(pool, pages_are_discarded_only_after_they_are_unpinned)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *map = WORDS(ctx, "m");
	struct stage_buf *small;
	uint64_t resident;

	ASSERT_OK(words_put(map, 1, 4 * PINNED_WORDS, NULL));
	ASSERT_OK(stage_clear(map));
	/* Small buffers are never pinned, so this one's page shows when the rest were due. */
	ASSERT_OK(stage_buf_alloc(ctx, 64, NULL, &small));
	memset(stage_buf_data(small), 1, 64);
	stage_buf_release(small);
	resident = pool_stats(_metadata, ctx).resident;
	WAIT_UNTIL(pool_stats(_metadata, ctx).resident < resident);
	EXPECT_EQ(4 * MIB, pool_stats(_metadata, ctx).resident);

	ASSERT_OK(stage_map_remove(ctx, "m"));
	WAIT_UNTIL(!pool_stats(_metadata, ctx).resident &&
		   !gpu_pool_stats(_metadata, ctx).resident);
	map = WORDS(ctx, "m");
	ASSERT_OK(words_put(map, 2, 4 * PINNED_WORDS, NULL));
	stage_tuple_release(words_pop(_metadata, map, 2, 4 * PINNED_WORDS, NULL));
}

TEST_F(pool, the_free_pages_of_a_pinned_chunk_go_back_too)
{
	struct stage_ctx *ctx = self->rig.ctx;

	ASSERT_OK(words_put(WORDS(ctx, "m"), 1, PINNED_WORDS + 1, NULL));
	EXPECT_EQ(MIB + MIB / 2, pool_stats(_metadata, ctx).pinned);
	ASSERT_OK(stage_map_remove(ctx, "m"));
	WAIT_UNTIL(!pool_stats(_metadata, ctx).resident);
	EXPECT_EQ(0, pool_stats(_metadata, ctx).pinned);
}

TEST_HARNESS_MAIN
