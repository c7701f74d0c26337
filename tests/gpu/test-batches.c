/* Batches, groups and returns in a map on a GPU. */
#include "gpu/gpu-rig.h"
#include "pipelines/anywhere.h"

#define NR_ROWS 4
#define WIDTH	(BOUNCED_WORDS / NR_ROWS)

GPU_FIXTURE(batches);

/* The rows together hold pattern 1. */
static int put_from_host(struct stage_map *map, uint32_t *storedp)
{
	static uint32_t words[BOUNCED_WORDS];
	const struct stage_column column = { { words, STAGE_SHAPE(NR_ROWS, WIDTH),
					       .dtype = STAGE_UINT32 } };

	words_fill(words, BOUNCED_WORDS, 1);
	return stage_put_batch(map, NULL, NR_ROWS, &column, 1, NULL, storedp);
}

/* Pops that pattern. The caller releases the batch. */
static struct stage_batch *pop_column(TH_CASE, struct stage_map *map, bool to_host)
{
	struct stage_batch *batch = NULL;
	struct stage_tensor flat;

	WAIT_UNTIL(stage_size(map) == NR_ROWS);
	ASSERT_OK(stage_pop_batch(map, TERMS(NR_ROWS, NR_ROWS), to_host ? TO_HOST : NULL, &batch));
	flat = batch->columns[0].values;
	EXPECT_EQ(to_host ? 0 : STAGE_ON_CUDA, flat.device_type);
	EXPECT_EQ(WIDTH, flat.shape[1]);
	flat.shape = (const int64_t[]){ BOUNCED_WORDS };
	flat.ndim = 1;
	words_expect(_metadata, &flat, BOUNCED_WORDS, 1);
	return batch;
}

#define EXPECT_CARD_EMPTY(ctx) WAIT_UNTIL(!gpu_pool_stats(_metadata, ctx).buffers)

TEST_F(batches, rows_from_the_host_are_joined_on_the_card_or_on_the_host)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");

	for (int to_host = 0; to_host < 2; to_host++) {
		ASSERT_OK(put_from_host(map, NULL));
		stage_batch_release(pop_column(_metadata, map, to_host));
	}
	EXPECT_CARD_EMPTY(self->rig.ctx);
}

TEST_F(batches, a_column_on_the_card_stays_in_one_buffer)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	const struct stage_column column = {
		{ (void *)(uintptr_t)side_words(_metadata, 0, BOUNCED_WORDS, 1),
		  STAGE_SHAPE(NR_ROWS, WIDTH), .dtype = STAGE_UINT32, .device_type = STAGE_ON_CUDA }
	};
	struct stage_batch *batch;

	ASSERT_OK(stage_put_batch(map, NULL, NR_ROWS, &column, 1, NULL, NULL));
	batch = pop_column(_metadata, map, false);
	stage_batch_trim(batch);
	EXPECT_EQ(1, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	EXPECT_EQ(0, gpu_pool_stats(_metadata, self->rig.ctx).copied);
	stage_batch_release(batch);

	ASSERT_OK(stage_put_batch(map, NULL, NR_ROWS, &column, 1, NULL, NULL));
	stage_batch_release(pop_column(_metadata, map, true));
	EXPECT_CARD_EMPTY(self->rig.ctx);
}

TEST_F(batches, what_was_read_to_the_host_goes_back_to_the_card)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 1);
	struct stage_batch *batch;
	struct stage_tuple *tuple;

	ASSERT_OK(put_from_host(map, NULL));
	ASSERT_OK(stage_finish(map));
	batch = pop_column(_metadata, map, true);
	ASSERT_OK(stage_return_batch(map, batch));
	stage_batch_release(batch);
	WAIT_UNTIL(stage_size(map) == NR_ROWS);
	ASSERT_OK(stage_prep_pop_many(ring_sqe(_metadata, ring, 1), map, TERMS(NR_ROWS, NR_ROWS),
				      TO_HOST));
	give_up_completed(_metadata, ring);
	ASSERT_OK(stage_pop(map, 0, TO_HOST, &tuple));
	ASSERT_OK(stage_return(map, tuple));
	stage_tuple_release(tuple);
	stage_batch_release(pop_column(_metadata, map, false));
}

TEST_F(batches, the_stream_does_not_end_while_a_read_that_was_given_up_is_being_copied)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);
	struct stage_tuple *tuple;

	NEEDS_STANDIN();
	ASSERT_OK(words_put(map, 1, PINNED_WORDS, NULL));
	ASSERT_OK(stage_finish(map));
	copies_hold();
	ASSERT_OK(stage_prep_pop_many(ring_sqe(_metadata, ring, 1), map, TERMS(NR_ROWS), TO_HOST));
	ASSERT_OK(stage_ring_submit(ring));
	WAIT_UNTIL(standin->waiting);
	ASSERT_OK(stage_ring_give_up(ring, 1, 2));
	EXPECT_EQ(-EAGAIN, stage_popitem(map, NOWAIT, &tuple));
	copies_resume();
	stage_tuple_release(words_pop(_metadata, map, 1, PINNED_WORDS, NULL));
	EXPECT_EQ(-EPIPE, stage_popitem(map, NULL, &tuple));
}

TEST_F(batches, a_failed_copy_is_reported_and_loses_nothing_else)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	struct stage_batch *batch;
	uint32_t stored;

	NEEDS_STANDIN();
	ASSERT_OK(put_from_host(map, NULL));
	driver_fail("cuMemcpyDtoHAsync", CUDA_ERROR_UNKNOWN, 1, 1);
	EXPECT_ERROR(-EIO, "to the host", stage_pop_many(map, TERMS(NR_ROWS), TO_HOST, &batch));
	stage_batch_release(pop_column(_metadata, map, false));

	driver_fail("cuMemcpyHtoDAsync", CUDA_ERROR_UNKNOWN, 1, 1);
	EXPECT_ERROR(-EIO, "key 5", put_from_host(map, &stored));
	EXPECT_EQ(NR_ROWS - 1, stored);
	EXPECT_EQ(NR_ROWS - 1, stage_size(map));
}

TEST_F(batches, the_fields_of_an_ack_reach_the_card)
{
	struct stage_map *map =
		WORDS(self->rig.ctx, "m", .nr_fields = 2, GROUPS({ "first", BIT(0) }, { "both" }));
	uint32_t words[INLINE_WORDS];
	const struct stage_tensor added = { words, STAGE_SHAPE(INLINE_WORDS),
					    .dtype = STAGE_UINT32 };
	struct stage_tuple *tuple;

	words_fill(words, INLINE_WORDS, 2);
	ASSERT_OK(words_put(map, 1, BOUNCED_WORDS, OPTS(STAGE_FIELDS(0))));
	ASSERT_OK(stage_leaseitem(GROUP(map, "first"), NULL, &tuple));
	ASSERT_OK(stage_ack_with(map, tuple->token, &added, 1, OPTS(STAGE_FIELDS(1))));
	stage_tuple_release(tuple);
	ASSERT_OK(stage_popitem(GROUP(map, "both"), NULL, &tuple));
	EXPECT_EQ(STAGE_ON_CUDA, tuple->tensors[1].device_type);
	words_expect(_metadata, &tuple->tensors[0], BOUNCED_WORDS, 1);
	words_expect(_metadata, &tuple->tensors[1], INLINE_WORDS, 2);
	stage_tuple_release(tuple);
	EXPECT_CARD_EMPTY(self->rig.ctx);
}

TEST_HARNESS_MAIN
