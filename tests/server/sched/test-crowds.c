/* More results, and more sleepers, than the server's shortcuts have room for. */
#include <poll.h>

#include "support/rig.h"

RIG_FIXTURE(crowd);

#define CTX (self->rig.ctx)

/* The reader's ring holds the arguments of about half of these, and it reads none until the end. */
TEST_F(crowd, puts_reach_waiting_pops_whose_ring_has_no_room)
{
	enum {
		POPS = 256,
		WORDS = STAGE_MAX_INLINE / sizeof(int64_t)
	};
	struct stage_map *map = NUMBERS(CTX, "m", .nr_fields = 2);
	struct stage_ring *ring = ring_new(_metadata, CTX, POPS);
	int64_t words[WORDS] = { 0 };
	const struct stage_tensor tensor = { words, STAGE_SHAPE(WORDS), .dtype = STAGE_INT64 };
	struct stage_tensor tensors[] = { tensor, tensor };

	for (int key = 0; key < POPS; key++)
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, key), map, key, NULL));
	ASSERT_OK(stage_ring_submit(ring));
	WAIT_UNTIL(map_stats(_metadata, map).parked_reads == POPS);
	for (int key = 0; key < POPS; key++) {
		words[WORDS - 1] = ~key;
		ASSERT_OK(stage_put(map, key, tensors, 2, NULL));
	}
	for (int key = 0; key < POPS; key++, stage_ring_cqe_seen(ring)) {
		const struct stage_cqe *cqe;

		ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
		ASSERT_EQ(key, cqe->key);
		ASSERT_EQ(2, stage_cqe_view(ring, cqe, tensors, 2));
		ASSERT_EQ(~key, ((int64_t *)tensors[1].data)[WORDS - 1]);
	}
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(0, pool_stats(_metadata, CTX).in_use);
}

TEST_F(crowd, one_request_wakes_every_sleeper)
{
	enum {
		SLEEPERS = 40
	};
	struct stage_map *map = NUMBERS(CTX, "m");
	struct stage_ring *rings[SLEEPERS];

	for (int i = 0; i < SLEEPERS; i++) {
		rings[i] = ring_new(_metadata, CTX, 1);
		ASSERT_OK(stage_prep_get(ring_sqe(_metadata, rings[i], i), map, 1, NULL));
		ASSERT_EQ(0, stage_ring_arm(rings[i]));
	}
	WAIT_UNTIL(map_stats(_metadata, map).parked_reads == SLEEPERS);
	ASSERT_OK(stage_put(map, 1, &NUMBER(0), 1, NULL));
	for (int i = 0; i < SLEEPERS; i++) {
		ASSERT_EQ(1, poll(&(struct pollfd){ stage_ring_fd(rings[i]), POLLIN }, 1, -1));
		EXPECT_CQE(rings[i], i, 0);
	}
}

TEST_HARNESS_MAIN
