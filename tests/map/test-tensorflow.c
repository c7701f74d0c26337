/* One case for each defect of TensorFlow 2.19.1's MapStagingArea, showing the right behaviour. */
#include "map/staging.h"

RIG_FIXTURE(defect);

TEST_F(defect, every_tensor_of_a_put_is_counted)
{
	struct stage_map *map = MAP(.nr_fields = 2, .memory_limit = 1000);

	for (int epoch = 0; epoch < 2; epoch++) {
		PUT(1, ZEROS(100), NUMBER(0));
		EXPECT_EQ(808, STATS().bytes);
		EXPECT_EQ(-EAGAIN, stage_put(map, 2, TENSORS(ZEROS(100), NUMBER(0)), NOWAIT));
		POP(1);
		EXPECT_EQ(0, STATS().bytes);
	}
	EXPECT_EQ(-E2BIG, stage_put(map, 1, TENSORS(ZEROS(625), NUMBER(0)), NULL));
}

TEST_F(defect, get_leaves_the_byte_count_alone)
{
	struct stage_map *map = MAP(.memory_limit = 80);
	struct stage_tuple *tuple;

	PUT(1, ZEROS(10));
	ASSERT_OK(stage_get(map, 1, NULL, &tuple));
	stage_tuple_release(tuple);
	EXPECT_EQ(80, STATS().bytes);
	EXPECT_EQ(-EAGAIN, stage_put(map, 2, &NUMBER(0), 1, NOWAIT));
}

TEST_F(defect, duplicate_put_is_refused_and_leaks_nothing)
{
	struct stage_map *map = MAP();

	PUT(1, NUMBER(10));
	EXPECT_ERROR(-EEXIST, "already complete", stage_put(map, 1, &ZEROS(1000), 1, NULL));
	EXPECT_EQ(10, POP(1));
	EXPECT_EQ(0, STATS().bytes);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(defect, completing_a_key_respects_capacity)
{
	struct stage_map *map = MAP(.nr_fields = 2, .capacity = 1);
	struct stage_ring *ring = RING();

	PUT_FIELD(2, 0, NUMBER(20));
	PUT(1, NUMBER(10), NUMBER(11));
	ASSERT_OK(stage_prep_put(SQE(1), map, 2, &NUMBER(21), 1, FIELD(1)));
	PARKED();
	EXPECT_EQ(10, POP(1));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_EQ(1, STATS().peak_keys);
}

TEST_F(defect, failed_pop_or_put_changes_nothing)
{
	struct stage_map *map = MAP(.nr_fields = 2);
	struct stage_tuple *tuple;

	PUT_FIELD(1, 1, NUMBER(11));
	EXPECT_EQ(-EEXIST, stage_put(map, 1, TENSORS(NUMBER(-1), NUMBER(-1)), NULL));
	PUT_FIELD(1, 0, NUMBER(10));
	EXPECT_EQ(11, number_pop(_metadata, map, 1, FIELD(1)));
	EXPECT_ERROR(-ENODATA, "field 1 was already popped", stage_pop(map, 1, NULL, &tuple));
	EXPECT_EQ(10, number_pop(_metadata, map, 1, FIELD_NOW(0)));
}

TEST_F(defect, reader_and_writer_of_one_key_meet_on_a_full_map)
{
	struct stage_map *map = MAP(.capacity = 1);
	struct stage_ring *ring = RING();

	PUT(1, NUMBER(10));
	ASSERT_OK(stage_prep_pop(SQE(1), map, 2, NULL));
	PARKED();
	PUT(2, NUMBER(20));
	EXPECT_CQE(ring, 1, 0);

	ASSERT_OK(stage_prep_put(SQE(2), map, 3, &NUMBER(30), 1, NULL));
	PARKED();
	EXPECT_EQ(30, number_pop(_metadata, map, 3, NULL));
	EXPECT_CQE(ring, 2, 0);
}

TEST_F(defect, incomplete_keys_that_fill_the_limit_can_be_completed)
{
	struct stage_map *map = MAP(.nr_fields = 2, .memory_limit = 16);
	struct stage_ring *ring = RING();
	struct stage_tuple *tuple;

	PUT_FIELD(1, 0, NUMBER(10));
	PUT_FIELD(2, 0, NUMBER(20));
	ASSERT_OK(stage_prep_put(SQE(1), map, 2, &NUMBER(21), 1, FIELD(1)));
	PARKED();
	ASSERT_OK(stage_popitem(map, NULL, &tuple));
	EXPECT_EQ(21, number_at(tuple, 1));
	stage_tuple_release(tuple);
	EXPECT_CQE(ring, 1, 0);
}

TEST_F(defect, deadlines_are_kept)
{
	struct stage_map *map = MAP(.capacity = 1);
	struct stage_tuple *tuple;

	EXPECT_EQ(-ETIMEDOUT, stage_get(map, 1, SOON, &tuple));
	EXPECT_EQ(-ETIMEDOUT, stage_pop(map, 1, SOON, &tuple));
	EXPECT_EQ(-ETIMEDOUT, stage_popitem(map, SOON, &tuple));
	PUT(1, NUMBER(10));
	EXPECT_EQ(-ETIMEDOUT, stage_put(map, 2, &NUMBER(20), 1, SOON));
	EXPECT_EQ(10, POP(1));
	EXPECT_EQ(0, stage_size(map));
}

TEST_F(defect, reopening_with_other_dtypes_is_refused)
{
	const struct stage_map_desc *floats = STAGE_OPTS(
		stage_map_desc, .fields = &(struct stage_field){ .dtype = STAGE_FLOAT32 },
		.nr_fields = 1);
	struct stage_map *map = MAP(), *other;

	EXPECT_ERROR(-EINVAL, "{float32}",
		     stage_map_open(self->rig.ctx, "m", floats, NULL, &other));
	EXPECT_EQ(STAGE_INT64, stage_map_describe(map)->fields[0].dtype);
}

TEST_F(defect, bad_index_in_popitem_is_an_error)
{
	struct stage_map *map = MAP(.nr_fields = 2);
	struct stage_tuple *tuple;

	PUT(1, NUMBER(10), NUMBER(11));
	EXPECT_ERROR(-EINVAL, "no field 2", stage_popitem(map, FIELD(2), &tuple));
	EXPECT_ERROR(-EINVAL, "no field -1", stage_popitem(map, FIELD(-1), &tuple));
	EXPECT_EQ(10, POP(1));
}

/* The put belongs after the clear: it begins the key anew, and keeps its data. */
TEST_F(defect, clear_under_a_parked_partial_put_loses_nothing)
{
	struct stage_map *map = MAP(.nr_fields = 2, .capacity = 1);
	struct stage_ring *ring = RING();

	PUT(1, NUMBER(10), NUMBER(11));
	PUT_FIELD(2, 1, NUMBER(-1));
	ASSERT_OK(stage_prep_put(SQE(1), map, 2, &NUMBER(20), 1, FIELD(0)));
	PARKED();
	ASSERT_OK(stage_clear(map));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_EQ(1, stage_incomplete_size(map));
	EXPECT_EQ(8, STATS().bytes);
	PUT_FIELD(2, 1, NUMBER(21));
	EXPECT_EQ(20, POP(2));
}

TEST_F(defect, whole_put_has_its_indices_and_dtypes_checked)
{
	struct stage_map *map = MAP(.nr_fields = 2);
	struct stage_tensor pair[] = { NUMBER(0), NUMBER(1) };

	EXPECT_ERROR(-EINVAL, "0 follows 1", stage_put(map, 1, pair, 2, OPTS(STAGE_FIELDS(1, 0))));
	EXPECT_ERROR(-EINVAL, "0 follows 0", stage_put(map, 1, pair, 2, OPTS(STAGE_FIELDS(0, 0))));
	EXPECT_ERROR(-EINVAL, "no field 5", stage_put(map, 1, pair, 2, OPTS(STAGE_FIELDS(0, 5))));
	pair[1].dtype = STAGE_FLOAT64;
	EXPECT_ERROR(-EINVAL, "field 1 of map \"m\": its dtype is int64, not float64",
		     stage_put(map, 1, pair, 2, NULL));
	EXPECT_EQ(0, STATS().bytes);
}

TEST_HARNESS_MAIN
