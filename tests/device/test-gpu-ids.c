#include <pthread.h>
#include <stage/device.h>
#include <stdatomic.h>

#include "support/expect-error.h"

#define RACERS	  4
#define RACED_IDS 500

FIXTURE(ids)
{
	struct stage_gpu_ids *ids;
	atomic_int next_ordinal;
	atomic_int wins;
};

FIXTURE_SETUP(ids)
{
	ASSERT_EQ(0, stage_gpu_ids_new(&self->ids));
}

FIXTURE_TEARDOWN(ids)
{
	stage_gpu_ids_free(self->ids);
}

TEST_F(ids, an_id_has_one_ordinal)
{
	EXPECT_ERROR(-ENOENT, "GPU:5", stage_gpu_ids_lookup(self->ids, 5));
	EXPECT_EQ(0, stage_gpu_ids_insert(self->ids, 5, 2));
	EXPECT_EQ(0, stage_gpu_ids_insert(self->ids, 5, 2));
	EXPECT_ERROR(-EEXIST, "GPU:5 is CUDA ordinal 2, so it cannot be ordinal 3",
		     stage_gpu_ids_insert(self->ids, 5, 3));
	EXPECT_EQ(2, stage_gpu_ids_lookup(self->ids, 5));
	EXPECT_EQ(-EINVAL, stage_gpu_ids_insert(self->ids, -1, 0));
	EXPECT_EQ(-EINVAL, stage_gpu_ids_insert(self->ids, 0, -1));
}

TEST_F(ids, two_maps_hold_different_lists)
{
	struct stage_gpu_ids *other;

	ASSERT_EQ(0, stage_gpu_ids_new(&other));
	EXPECT_EQ(2, stage_gpu_ids_fill(self->ids, "2, 0", 3));
	EXPECT_EQ(1, stage_gpu_ids_fill(other, "1", 3));
	EXPECT_EQ(2, stage_gpu_ids_lookup(self->ids, 0));
	EXPECT_EQ(0, stage_gpu_ids_lookup(self->ids, 1));
	EXPECT_EQ(1, stage_gpu_ids_lookup(other, 0));
	EXPECT_EQ(-ENOENT, stage_gpu_ids_lookup(other, 1));
	stage_gpu_ids_free(other);
}

TEST_F(ids, null_is_every_card_and_empty_is_none)
{
	EXPECT_EQ(0, stage_gpu_ids_fill(self->ids, "", 3));
	EXPECT_EQ(0, stage_gpu_ids_fill(self->ids, NULL, 0));
	EXPECT_EQ(-ENOENT, stage_gpu_ids_lookup(self->ids, 0));
	EXPECT_EQ(3, stage_gpu_ids_fill(self->ids, NULL, 3));
	for (int id = 0; id < 3; id++)
		EXPECT_EQ(id, stage_gpu_ids_lookup(self->ids, id));
}

TEST_F(ids, a_bad_list_names_its_entry_and_inserts_nothing)
{
	struct stage_gpu_ids *ids = self->ids;

	EXPECT_ERROR(-EINVAL, "card 0 is listed twice", stage_gpu_ids_fill(ids, "0,0", 2));
	EXPECT_ERROR(-EINVAL, "offset 4, in \"1\"", stage_gpu_ids_fill(ids, "0,1,1", 2));
	EXPECT_ERROR(-ENODEV, "no card 7 among the 2", stage_gpu_ids_fill(ids, "7", 2));
	EXPECT_ERROR(-ENODEV, "no card 2", stage_gpu_ids_fill(ids, "0,2", 2));
	EXPECT_ERROR(-ENODEV, "no card 0", stage_gpu_ids_fill(ids, "0", 0));
	EXPECT_ERROR(-EINVAL, "in \"-1\"", stage_gpu_ids_fill(ids, "0,-1", 2));
	EXPECT_ERROR(-EINVAL, "in \"1x\"", stage_gpu_ids_fill(ids, "0,1x", 2));
	EXPECT_ERROR(-EINVAL, "offset 2, in \"\"", stage_gpu_ids_fill(ids, "0,", 2));
	EXPECT_ERROR(-EINVAL, "in \"4294967297\"", stage_gpu_ids_fill(ids, "0,4294967297", 2));
	EXPECT_ERROR(-EINVAL, "-1 cards", stage_gpu_ids_fill(ids, NULL, -1));
	ASSERT_EQ(0, stage_gpu_ids_insert(ids, 1, 0));
	EXPECT_ERROR(-EEXIST, "GPU:1", stage_gpu_ids_fill(ids, "0,1", 2));
	EXPECT_EQ(-ENOENT, stage_gpu_ids_lookup(ids, 0));
}

TEST_F(ids, reset_forgets_every_id)
{
	ASSERT_EQ(2, stage_gpu_ids_fill(self->ids, "1,0", 2));
	EXPECT_EQ(0, stage_gpu_ids_reset(self->ids));
	EXPECT_EQ(-ENOENT, stage_gpu_ids_lookup(self->ids, 0));
}

static void *claim_every_id(void *arg)
{
	FIXTURE_DATA(ids) *self = arg;
	int ordinal = self->next_ordinal++;

	for (int id = 0; id < RACED_IDS; id++) {
		if (stage_gpu_ids_insert(self->ids, id, ordinal))
			continue;
		self->wins += stage_gpu_ids_lookup(self->ids, id) == ordinal;
	}
	return NULL;
}

TEST_F(ids, one_racer_wins_each_id)
{
	pthread_t racers[RACERS];

	for (int i = 0; i < RACERS; i++)
		ASSERT_EQ(0, pthread_create(&racers[i], NULL, claim_every_id, self));
	for (int i = 0; i < RACERS; i++)
		pthread_join(racers[i], NULL);
	EXPECT_EQ(RACED_IDS, (int)self->wins);
	EXPECT_EQ(0, stage_gpu_ids_reset(self->ids));
}

TEST_HARNESS_MAIN
