/* A caller's mistakes are refused by name, and cost no tuple and no buffer. */
#include <unistd.h>

#include "support/rig.h"

#define POOL_LIMIT (1 << 20)

RIG_FIXTURE(misuse, .pool_limit = POOL_LIMIT);

#define CTX (self->rig.ctx)

TEST_F(misuse, missing_arguments)
{
	struct stage_map *map = NUMBERS(CTX, "m");
	struct stage_map_stats stats = { 0 };
	struct stage_ring *ring;

	ASSERT_OK(stage_put(map, 1, &NUMBER(7), 1, NULL));
	EXPECT_ERROR(-EINVAL, "nowhere to go", stage_pop(map, 1, NULL, NULL));
	EXPECT_ERROR(-EINVAL, "context is NULL", stage_ring_new(NULL, 1, &ring));
	EXPECT_ERROR(-EINVAL, "map is NULL", stage_map_stat(NULL, &stats));
	EXPECT_ERROR(-EINVAL, "sizeof", stage_map_stat(map, &stats));
	EXPECT_ERROR(-EINVAL, "no data",
		     stage_put(map, 2, &(struct stage_tensor){ .dtype = STAGE_INT64 }, 1, NULL));
	EXPECT_EQ(1, stage_size(map));
	EXPECT_EQ(7, number_pop(_metadata, map, 1, NULL));
}

/* Its number could name another map in the ring's own context. */
TEST_F(misuse, handle_of_another_context)
{
	struct stage_ctx *other = rig_connect(_metadata, &self->rig);
	struct stage_map *own = NUMBERS(CTX, "own"), *foreign = NUMBERS(other, "foreign");
	struct stage_ring *ring = ring_new(_metadata, CTX, 1);
	struct stage_sqe *sqe = ring_sqe(_metadata, ring, 0);

	ASSERT_OK(stage_put(own, 1, &NUMBER(7), 1, NULL));
	EXPECT_ERROR(-EINVAL, "not a handle", stage_prep_pop(sqe, foreign, 1, NULL));
	EXPECT_ERROR(-EINVAL, "not a handle", stage_prep_put(sqe, foreign, 2, &NUMBER(0), 1, NULL));
	EXPECT_ERROR(-EINVAL, "not a handle", stage_prep_clear(sqe, foreign));
	EXPECT_EQ(0, stage_ring_submit(ring));
	EXPECT_EQ(1, stage_size(own));
	EXPECT_ERROR(-EINVAL, "hosts a server", stage_adopt(other, STDIN_FILENO));
	stage_close(other);
}

TEST_F(misuse, a_result_outlasts_wrong_ways_of_reading_it)
{
	struct stage_map *map = NUMBERS(CTX, "m", .nr_fields = 2);
	struct stage_tensor tensors[] = { NUMBER(7), NUMBER(8) };
	struct stage_ring *ring = ring_new(_metadata, CTX, 2);
	const struct stage_cqe *put, *pop;
	struct stage_tuple *tuple;
	struct stage_map *opened;

	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 0), map, 1, tensors, 2, NULL));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 0), map, 1, NULL));
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &put));
	EXPECT_ERROR(-EINVAL, "not that of a read", stage_cqe_take(ring, put, &tuple));
	stage_ring_cqe_seen(ring);
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &pop));
	EXPECT_ERROR(-EINVAL, "oldest unseen", stage_cqe_take(ring, put, &tuple));
	EXPECT_ERROR(-EINVAL, "room for 1", stage_cqe_view(ring, pop, tensors, 1));
	EXPECT_ERROR(-EINVAL, "not that of an open", stage_cqe_take_map(ring, pop, &opened));
	ASSERT_OK(stage_cqe_take(ring, pop, &tuple));
	EXPECT_EQ(8, number_at(tuple, 1));
	stage_tuple_release(tuple);
}

/* Neither that failure nor a completion may release the copies of a put that is only queued. */
TEST_F(misuse, a_put_that_fails_halfway_spares_the_one_before_it)
{
	static int64_t words[POOL_LIMIT / sizeof(int64_t)];
	const struct stage_tensor small = { words, STAGE_SHAPE(4096), .dtype = STAGE_INT64 };
	const struct stage_tensor huge = { words, STAGE_SHAPE(POOL_LIMIT / sizeof(int64_t)),
					   .dtype = STAGE_INT64 };
	const struct stage_tensor fits[] = { small, small }, too_large[] = { small, huge };
	struct stage_map *map = NUMBERS(CTX, "m", .nr_fields = 2);
	struct stage_ring *ring = ring_new(_metadata, CTX, 4);

	ASSERT_OK(stage_prep_nop(ring_sqe(_metadata, ring, 0)));
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	words[0] = 7;
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 1), map, 1, fits, 2, NULL));
	words[0] = 8;
	EXPECT_EQ(-ENOMEM,
		  stage_prep_put(ring_sqe(_metadata, ring, 2), map, 2, too_large, 2, NULL));
	EXPECT_CQE(ring, 0, 0);
	ASSERT_OK(stage_put(map, 3, fits, 2, NULL));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_EQ(7, number_pop(_metadata, map, 1, NULL));
	EXPECT_EQ(8, number_pop(_metadata, map, 3, NULL));
	EXPECT_EQ(0, pool_stats(_metadata, CTX).in_use);
}

/* Any process may have written over a string tensor's offsets since it was put. */
TEST(damaged_strings_are_not_followed)
{
	uint64_t data[] = { 0, 8, 0 };
	struct stage_tensor tensor = { data, .nbytes = sizeof(data), .dtype = STAGE_STRING };
	struct stage_string string;

	ASSERT_OK(stage_string_at(&tensor, 0, &string));
	data[1] = 9;
	EXPECT_ERROR(-EINVAL, "damaged", stage_string_at(&tensor, 0, &string));
	data[0] = 8;
	data[1] = 0;
	EXPECT_ERROR(-EINVAL, "damaged", stage_string_at(&tensor, 0, &string));
	tensor.nbytes = sizeof(uint64_t);
	EXPECT_EQ(-EINVAL, stage_string_at(&tensor, 0, &string));
	EXPECT_ERROR(-EINVAL, "not hold strings", stage_string_at(&NUMBER(0), 0, &string));
}

TEST_HARNESS_MAIN
