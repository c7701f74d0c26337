/* GPU maps from another host, on the stand-in driver. */
#include <pthread.h>

#include "gpu/gpu-rig.h"
#include "net/pair.h"

FIXTURE(gpu)
{
	struct pair pair;
	struct stage_map *local, *remote;
};

ON_EACH_CARRIER(gpu);

FIXTURE_SETUP(gpu)
{
	pair_begin(_metadata, &self->pair, variant->scheme);
	cuda_begin();
	pair_host(_metadata, &self->pair, NULL);
	self->pair.ctx = pair_connect(_metadata, &self->pair, NULL);
	self->remote = WORDS(self->pair.ctx, "m", .device = "cuda:0");
	self->local = WORDS(self->pair.host, "m");
}

FIXTURE_TEARDOWN(gpu)
{
	copies_resume();
	pair_end(_metadata, &self->pair);
	cuda_end(_metadata);
}

TEST_F(gpu, puts_reach_the_card_and_reads_need_host_copies)
{
	static const size_t sizes[] = { INLINE_WORDS, BOUNCED_WORDS, PINNED_WORDS };

	for (int64_t key = 0; key < 3; key++) {
		struct stage_tuple *tuple;

		ASSERT_OK(words_put(self->remote, key, sizes[key], NULL));
		ASSERT_OK(stage_get(self->local, key, NULL, &tuple));
		EXPECT_EQ(STAGE_ON_CUDA, tuple->tensors[0].device_type);
		words_expect(_metadata, &tuple->tensors[0], sizes[key], key);
		stage_tuple_release(tuple);

		EXPECT_ERROR(-ENODEV, "STAGE_TO_HOST", stage_pop(self->remote, key, NULL, &tuple));
		tuple = words_pop(_metadata, self->remote, key, sizes[key], TO_HOST);
		EXPECT_EQ(0, tuple->tensors[0].device_type);
		stage_tuple_release(tuple);
	}
}

TEST_F(gpu, tensor_on_a_card_travels_through_the_host)
{
	const struct stage_tensor tensor = {
		.data = (void *)(uintptr_t)side_words(_metadata, 0, PINNED_WORDS, 5),
		STAGE_SHAPE(PINNED_WORDS),
		.dtype = STAGE_UINT32,
		.device_type = STAGE_ON_CUDA,
		.stream = side_stream(_metadata, 0),
	};

	ASSERT_OK(stage_put(self->remote, 5, &tensor, 1, NULL));
	stage_tuple_release(words_pop(_metadata, self->local, 5, PINNED_WORDS, NULL));
}

/* More than the gateway's window waits, so the last are admitted before their payloads come. */
TEST_F(gpu, held_puts_reach_the_card)
{
	struct stage_map *full = BYTES(self->pair.ctx, "full", .device = "cuda:0", .capacity = 1);
	struct stage_ring *ring = ring_new(_metadata, self->pair.ctx, 16);

	for (int64_t key = 0; key < 14; key++)
		bytes_queue(_metadata, ring, full, key, MIB, false, NULL);
	EXPECT_CQE(ring, 0, 0);
	ASSERT_OK(stage_ring_cancel(ring, 13, 100));
	EXPECT_CQE(ring, 13, -ECANCELED);
	for (int64_t key = 12; key >= 0; key -= key > 10 ? 1 : 10) {
		struct stage_tuple *tuple;

		ASSERT_OK(stage_pop(full, key, TO_HOST, &tuple));
		bytes_expect(_metadata, &tuple->tensors[0], MIB, key);
		stage_tuple_release(tuple);
	}
}

TEST_F(gpu, cancel_is_too_late_for_a_copy)
{
	struct stage_ring *ring = ring_new(_metadata, self->pair.ctx, 4);

	NEEDS_STANDIN();
	copies_hold();
	words_submit(_metadata, ring, self->remote, 1, PINNED_WORDS, NULL);
	/* Until its payload has arrived and it is admitted, a cancel would still be in time. */
	WAIT_UNTIL(map_stats(_metadata, self->local).bytes);
	ASSERT_OK(stage_ring_cancel(ring, 1, 2));
	EXPECT_CQE(ring, 2, -ENOENT);
	copies_resume();
	EXPECT_CQE(ring, 1, 0);
}

static void *close_host(void *host)
{
	stage_close(host);
	return NULL;
}

TEST_F(gpu, closing_host_delivers_a_pop_that_is_still_being_copied)
{
	struct stage_ring *ring = ring_new(_metadata, self->pair.ctx, 4);
	const struct stage_cqe *cqe;
	struct stage_tensor tensor;
	pthread_t closer;

	NEEDS_STANDIN();
	ASSERT_OK(words_put(self->local, 1, PINNED_WORDS, NULL));
	copies_hold();
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 0), self->remote, 1, TO_HOST));
	ASSERT_OK(stage_ring_submit(ring));
	WAIT_UNTIL(!stage_size(self->local));
	ASSERT_EQ(0, pthread_create(&closer, NULL, close_host, self->pair.host));
	self->pair.host = NULL;

	EXPECT_EQ(-ETIMEDOUT, stage_ring_wait_cqe(ring, stage_deadline(100 * STAGE_MSEC), &cqe));
	copies_resume();
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
	ASSERT_EQ(1, stage_cqe_view(ring, cqe, &tensor, 1));
	words_expect(_metadata, &tensor, PINNED_WORDS, 1);
	pthread_join(closer, NULL);
}

TEST_HARNESS_MAIN
