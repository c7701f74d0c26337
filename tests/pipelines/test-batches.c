/* Putting and reading many keys in one request. */
#include "pipelines/anywhere.h"

#define MANY 20000 /* keys: several slices of the server's work, and past an argument area */

FIXTURE_ANYWHERE(batches);

/* Element N is N. */
static int64_t *counting(void)
{
	static int64_t numbers[1 << 17];

	for (size_t i = 0; !numbers[ARRAY_SIZE(numbers) - 1]; i++)
		numbers[i] = (int64_t)i;
	return numbers;
}

/* Rows of @width numbers, which count on from @first. */
#define COLUMN(first, nr, width) \
	((struct stage_column){  \
		{ .data = counting() + (first), STAGE_SHAPE(nr, width), .dtype = STAGE_INT64 } })

/* Key N holds the one number N. */
static void put_range(TH_CASE, struct stage_map *map, int64_t first, uint32_t nr)
{
	ASSERT_OK(
		stage_put_batch(map, counting() + first, nr, &COLUMN(first, nr, 1), 1, NULL, NULL));
}

static void expect_counting(TH_CASE, const void *numbers, int64_t first, size_t nr)
{
	EXPECT_EQ(0, memcmp(numbers, counting() + first, nr * sizeof(int64_t)));
}

/* Pops what put_range() has put. */
static void expect_range(TH_CASE, struct stage_map *map, int64_t first, uint32_t nr)
{
	struct stage_batch *batch = NULL;

	ASSERT_OK(stage_pop_batch(map, TERMS(nr, nr), NULL, &batch));
	ASSERT_EQ(nr, batch->nr_keys);
	expect_counting(_metadata, batch->keys, first, nr);
	expect_counting(_metadata, batch->columns[0].values.data, first, nr);
	stage_batch_release(batch);
}

#define EXPECT_NO_BUFFER(ctx) WAIT_UNTIL(!pool_stats(_metadata, ctx).buffers)

TEST_F(batches, columns_of_any_size_come_back_whole_and_in_part)
{
	static const int64_t widths[] = { 0, 1, 64, 65, 1000 };
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 2);

	for (size_t i = 0; i < ARRAY_SIZE(widths); i++) {
		const struct stage_column columns[] = { COLUMN(0, 100, widths[i]),
							COLUMN(7, 100, 2) };
		uint32_t stored;

		ASSERT_OK(stage_put_batch(map, counting(), 100, columns, 2, NULL, &stored));
		EXPECT_EQ(100, stored);
		for (int64_t first = 0; first < 100; first += 60) {
			int64_t nr = first ? 40 : 60;
			struct stage_batch *batch;

			ASSERT_OK(stage_pop_batch(map, TERMS(60), NULL, &batch));
			ASSERT_EQ(nr, batch->nr_keys);
			ASSERT_EQ(2, batch->nr_columns);
			stage_batch_trim(batch);
			EXPECT_EQ(nr, batch->columns[0].values.shape[0]);
			EXPECT_EQ(widths[i], batch->columns[0].values.shape[1]);
			EXPECT_EQ(nr * widths[i] * 8, batch->columns[0].values.nbytes);
			expect_counting(_metadata, batch->keys, first, nr);
			expect_counting(_metadata, batch->columns[0].values.data, first * widths[i],
					nr * widths[i]);
			expect_counting(_metadata, batch->columns[1].values.data, 7 + first * 2,
					nr * 2);
			EXPECT_EQ(-EINVAL, stage_return_batch(map, batch));
			stage_batch_release(batch);
		}
	}
	EXPECT_NO_BUFFER(self->rig.ctx);
}

#ifndef OVER_NETWORK
TEST_F(batches, rows_that_lie_side_by_side_are_never_copied)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_column column = { { STAGE_SHAPE(12), .dtype = STAGE_INT64 },
				       (const int64_t[]){ 1, 3, 3, 7, 12 } };
	struct stage_batch *batch;

	ASSERT_OK(stage_buf_alloc(self->rig.ctx, 12 * 8, NULL, &column.values.buf));
	column.values.data = memcpy(stage_buf_data(column.values.buf), counting(), 12 * 8);
	ASSERT_OK(stage_put_batch(map, NULL, 4, &column, 1, NULL, NULL));
	ASSERT_OK(stage_pop_batch(map, TERMS(4, .ragged = 1), NULL, &batch));
	EXPECT_TRUE(batch->columns[0].values.data == (int64_t *)column.values.data + 1);
	EXPECT_EQ(11 * 8, stage_buf_size(batch->columns[0].values.buf));
	EXPECT_TRUE(batch->columns[0].values.flags & STAGE_TENSOR_SHARED);
	stage_batch_release(batch);
	stage_buf_release(column.values.buf);

	/* A copy that the put made is the reader's alone. */
	ASSERT_OK(stage_put_batch(map, NULL, 4, &COLUMN(0, 4, 1000), 1, NULL, NULL));
	ASSERT_OK(stage_pop_batch(map, TERMS(4), NULL, &batch));
	EXPECT_TRUE(batch->columns[0].values.buf);
	EXPECT_EQ(0, batch->columns[0].values.flags);
	stage_batch_release(batch);
	EXPECT_NO_BUFFER(self->rig.ctx);
}

TEST_F(batches, a_full_pool_does_not_stop_the_read_that_would_empty_it)
{
	struct stage_map *map;
	struct rig small;
	uint32_t stored;

	rig_open(_metadata, &small, variant->remote,
		 STAGE_OPTS(stage_open_opts, .pool_limit = 1 << 20));
	map = NUMBERS(small.ctx, "m");
	EXPECT_EQ(-ENOMEM,
		  stage_put_batch(map, counting(), MANY, &COLUMN(0, MANY, 1), 1, NULL, &stored));
	ASSERT_LT(1000, stored);
	expect_range(_metadata, map, 0, stored);
	rig_close(_metadata, &small);
}
#endif

TEST_F(batches, ragged_rows_that_lie_apart_are_joined)
{
	static const int64_t offsets[] = { 0, 3, 3, 203, 204, 900 };
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_batch *batch;

	for (int key = 0; key < 5; key++) {
		const struct stage_tensor row = { counting() + 2 * offsets[key],
						  STAGE_SHAPE(offsets[key + 1] - offsets[key], 2),
						  .dtype = STAGE_INT64 };

		ASSERT_OK(stage_put(map, key, &row, 1, NULL));
	}
	EXPECT_ERROR(-EINVAL, "key 1 cannot be part of a column: its shape is [0, 2]",
		     stage_pop_batch(map, TERMS(5), NULL, &batch));
	EXPECT_EQ(5, stage_size(map));
	for (int round = 0; round < 2; round++) {
		ASSERT_OK(stage_pop_batch(map, TERMS(5, .ragged = 1), NULL, &batch));
		EXPECT_EQ(0, memcmp(offsets, batch->columns[0].offsets, sizeof(offsets)));
		EXPECT_EQ(900, batch->columns[0].values.shape[0]);
		expect_counting(_metadata, batch->columns[0].values.data, 0, 1800);
		if (!round)
			ASSERT_OK(stage_put_batch(map, batch->keys, 5, batch->columns, 1, NULL,
						  NULL));
		stage_batch_release(batch);
	}
	EXPECT_NO_BUFFER(self->rig.ctx);
}

/* Its two fields have the pairs of numbers that @offsets give its key. */
static void expect_uneven_row(TH_CASE, struct stage_tuple *tuple, const int64_t *offsets)
{
	int64_t first = offsets[tuple->key], length = offsets[tuple->key + 1] - first;

	for (int field = 0; field < 2; field++) {
		ASSERT_EQ(length, tuple->tensors[field].shape[0]);
		ASSERT_EQ(16 * length, tuple->tensors[field].nbytes);
		if (length)
			expect_counting(_metadata, tuple->tensors[field].data, 2 * first,
					2 * length);
	}
	stage_tuple_release(tuple);
}

TEST_F(batches, ragged_rows_that_lie_together_are_read_and_returned_in_any_way)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 2);
	int64_t offsets[13] = { 0 }, shapes[12][2];
	struct stage_tensor rows[12];
	struct stage_batch *batch;
	struct stage_tuple *tuple;

	for (int64_t width = 1; width < 1000; width *= 20) {
		struct stage_column columns[] = { { .rows = rows }, COLUMN(0, 12 * width, 2) };

		for (int i = 0; i < 12; i++) {
			shapes[i][0] = i % 3 * width;
			shapes[i][1] = 2;
			offsets[i + 1] = offsets[i] + shapes[i][0];
			rows[i] = (struct stage_tensor){ counting() + 2 * offsets[i],
							 .shape = shapes[i], .ndim = 2,
							 .dtype = STAGE_INT64 };
		}
		columns[1].offsets = offsets;
		ASSERT_OK(stage_put_batch(map, counting(), 12, columns, 2, NULL, NULL));
		ASSERT_OK(stage_pop_batch(map, TERMS(8, 8, .ragged = 3), NULL, &batch));
		for (int field = 0; field < 2; field++) {
			EXPECT_EQ(0, memcmp(offsets, batch->columns[field].offsets,
					    9 * sizeof(*offsets)));
			expect_counting(_metadata, batch->columns[field].values.data, 0,
					2 * offsets[8]);
		}
		for (uint32_t i = 0; i < 8; i++) {
			ASSERT_OK(stage_batch_tuple(batch, i, &tuple));
			expect_uneven_row(_metadata, tuple, offsets);
		}
		ASSERT_OK(stage_return_batch(map, batch));
		stage_batch_release(batch);
		for (int64_t key = 0; key < 12; key++) {
			ASSERT_OK(stage_pop(map, key, NULL, &tuple));
			expect_uneven_row(_metadata, tuple, offsets);
		}
	}
	EXPECT_NO_BUFFER(self->rig.ctx);
}

TEST_F(batches, strings_go_as_rows_and_as_columns)
{
	const struct stage_field field = { .dtype = STAGE_STRING };
	const struct stage_map_desc desc = { sizeof(desc), &field, 1 };
	static const char *const words[] = { "one", "two", "", "eightish", "eight to" };
	static const int64_t cuts[] = { 0, 2, 2, 5 };
	struct stage_tensor rows[5];
	struct stage_column column;
	struct stage_batch *batch;
	uint64_t packed[5][4];
	struct stage_map *map;

	ASSERT_OK(stage_map_open(self->rig.ctx, "m", &desc, NULL, &map));
	for (int i = 0; i < 5; i++) {
		rows[i] = (struct stage_tensor){ packed[i], .dtype = STAGE_STRING };
		rows[i].nbytes =
			stage_strings_pack(&(struct stage_string){ words[i], strlen(words[i]) }, 1,
					   packed[i], sizeof(packed[i]));
	}
	ASSERT_OK(stage_put_batch(map, NULL, 5, &(struct stage_column){ .rows = rows }, 1, NULL,
				  NULL));
	/* The same rows go round as one column, and then as a ragged one of 2, 0 and 3. */
	ASSERT_OK(stage_pop_batch(map, TERMS(5), NULL, &batch));
	EXPECT_ERROR(-EINVAL, "5 rows for 4 keys",
		     stage_put_batch(map, NULL, 4, batch->columns, 1, NULL, NULL));
	column = (struct stage_column){ batch->columns[0].values, cuts };
	ASSERT_OK(stage_put_batch(map, NULL, 3, &column, 1, NULL, NULL));
	stage_batch_release(batch);
	ASSERT_OK(stage_pop_batch(map, TERMS(5, .ragged = 1), NULL, &batch));
	EXPECT_EQ(0, memcmp(cuts, batch->columns[0].offsets, sizeof(cuts)));
	column = (struct stage_column){ batch->columns[0].values };
	ASSERT_OK(stage_put_batch(map, NULL, 5, &column, 1, NULL, NULL));
	stage_batch_release(batch);

	ASSERT_OK(stage_pop_many(map, TERMS(9), NULL, &batch));
	for (uint32_t i = 0; i < 5; i++) {
		struct stage_string string;
		struct stage_tuple *tuple;

		ASSERT_OK(stage_batch_tuple(batch, i, &tuple));
		ASSERT_OK(stage_string_at(&tuple->tensors[0], 0, &string));
		ASSERT_EQ(strlen(words[i]), string.len);
		EXPECT_EQ(0, memcmp(words[i], string.data, string.len));
		stage_tuple_release(tuple);
	}
	stage_batch_release(batch);
}

TEST_F(batches, bad_columns_and_terms_change_nothing)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_column column = COLUMN(0, 3, 1);
	struct stage_batch *batch;

	EXPECT_ERROR(-EINVAL, "3 rows for 4 keys",
		     stage_put_batch(map, NULL, 4, &column, 1, NULL, NULL));
	EXPECT_ERROR(-EINVAL, "at least one",
		     stage_put_batch(map, NULL, 0, &column, 1, NULL, NULL));
	EXPECT_ERROR(-EINVAL, "0 columns", stage_put_batch(map, NULL, 3, NULL, 1, NULL, NULL));
	column.offsets = (const int64_t[]){ 0, 1, 4 };
	EXPECT_ERROR(-EINVAL, "row 1: the offsets",
		     stage_put_batch(map, NULL, 2, &column, 1, NULL, NULL));
	column.values.dtype = STAGE_UINT64;
	EXPECT_ERROR(-EINVAL, "uint64", stage_put_batch(map, NULL, 1, &column, 1, NULL, NULL));
	EXPECT_EQ(0, stage_size(map));
	EXPECT_ERROR(-EINVAL, "min_count", stage_pop_many(map, TERMS(0), NULL, &batch));
	EXPECT_ERROR(-EINVAL, "min_count", stage_pop_many(map, TERMS(2, 3), NULL, &batch));
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_BATCH", stage_pop_many(map, TERMS(-1U, -1U), NULL, &batch));
	EXPECT_ERROR(-EINVAL, "ragged", stage_pop_batch(map, TERMS(1, .ragged = 2), NULL, &batch));
}

TEST_F(batches, the_first_row_that_fails_ends_a_put)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 6);
	uint32_t stored;

	put_range(_metadata, map, 3, 1);
	EXPECT_ERROR(-EEXIST, "key 3",
		     stage_put_batch(map, counting(), 5, &COLUMN(0, 5, 1), 1, NULL, &stored));
	EXPECT_EQ(3, stored);
	EXPECT_EQ(-EAGAIN,
		  stage_put_batch(map, counting() + 4, 5, &COLUMN(4, 5, 1), 1, NOWAIT, &stored));
	EXPECT_EQ(2, stored);
	EXPECT_EQ(3, NEXT_KEY(map));
	EXPECT_ERROR(-ETIMEDOUT, "full",
		     stage_put_batch(map, counting() + 6, 5, &COLUMN(6, 5, 1), 1,
				     WITHIN(STAGE_MSEC), &stored));
	EXPECT_EQ(1, stored);
	EXPECT_EQ(6, stage_size(map));
}

TEST_F(batches, puts_larger_than_the_map_keep_their_order_and_outlast_a_finish)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 8);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 4);
	struct stage_batch *batch;

	for (int i = 0; i < 3; i++)
		ASSERT_OK(stage_prep_put_batch(ring_sqe(_metadata, ring, i), map, NULL, 30,
					       &COLUMN(30 * i, 30, 1), 1, NULL, NULL));
	ring_expect_parked(_metadata, ring);
	for (int64_t first = 0; first < 40; first += 5)
		expect_range(_metadata, map, first, 5);
	ASSERT_OK(stage_finish(map));
	for (int i = 0; i < 3; i++) {
		const struct stage_cqe *cqe;
		int64_t keys[30];

		ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
		ASSERT_OK(stage_cqe_copy_keys(ring, cqe, keys));
		expect_counting(_metadata, keys, 30 * i, 30);
		stage_ring_cqe_seen(ring);
	}
	expect_range(_metadata, map, 40, 50);
	EXPECT_EQ(-EPIPE, stage_pop_many(map, TERMS(5), NULL, &batch));
}

TEST_F(batches, a_cancel_keeps_the_rows_that_are_in)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 2);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 4);

	for (int i = 0; i < 2; i++)
		ASSERT_OK(stage_prep_put_batch(ring_sqe(_metadata, ring, i), map, NULL, 5,
					       &COLUMN(0, 5, 100), 1, NULL, NULL));
	ring_expect_parked(_metadata, ring);
	ASSERT_OK(stage_ring_cancel_all(ring, 9));
	for (int i = 0; i < 3; i++) {
		struct stage_cqe cqe = ring_reap(_metadata, ring);

		EXPECT_EQ(cqe.user_data == 9 ? 2 : -ECANCELED, cqe.res);
		EXPECT_EQ(cqe.user_data ? 0 : 2, cqe.value);
	}
	EXPECT_EQ(2, stage_drop_below(map, 100));
	EXPECT_NO_BUFFER(self->rig.ctx);
}

TEST_F(batches, picked_keys_step_over_those_in_use)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	int64_t keys[100];

	for (int i = 0; i < 100; i++)
		keys[i] = 2 * i;
	ASSERT_OK(stage_put_batch(map, keys, 100, &COLUMN(0, 100, 1), 1, NULL, NULL));
	ASSERT_OK(stage_append_batch(map, 100, &COLUMN(0, 100, 1), 1, NULL, keys, NULL));
	for (int i = 0; i < 100; i++)
		EXPECT_EQ(2 * i + 1, keys[i]);
}

TEST_F(batches, a_read_waits_for_its_terms_and_takes_nothing_meanwhile)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);
	uint64_t earliest = stage_deadline(5 * STAGE_MSEC);
	struct stage_batch *batch;

	put_range(_metadata, map, 0, 2);
	ASSERT_OK(stage_pop_many(map, TERMS(4, 1, 5 * STAGE_MSEC), NULL, &batch));
	EXPECT_GE(stage_deadline(0), earliest);
	EXPECT_EQ(2, batch->nr_keys);
	ASSERT_OK(stage_return_batch(map, batch));
	stage_batch_release(batch);

	EXPECT_ERROR(-ETIMEDOUT, "fewer than 3",
		     stage_pop_many(map, TERMS(4, 3), WITHIN(STAGE_MSEC), &batch));
	ASSERT_OK(stage_pop_many(map, TERMS(4, 2, UINT64_MAX), WITHIN(STAGE_MSEC), &batch));
	ASSERT_OK(stage_return_batch(map, batch));
	stage_batch_release(batch);

	ASSERT_OK(stage_prep_pop_many(ring_sqe(_metadata, ring, 1), map, TERMS(4, 3), NULL));
	ring_expect_parked(_metadata, ring);
	EXPECT_EQ(0, NEXT_KEY(map));
	put_range(_metadata, map, 2, 2);
	EXPECT_EQ(3, ring_reap(_metadata, ring).value);
}

static void submit_count(TH_CASE, struct stage_ring *ring, struct stage_map *map,
			 const struct stage_batch_terms *terms, const struct stage_opts *opts)
{
	struct stage_sqe *sqe = ring_sqe(_metadata, ring, 1);

	ASSERT_OK(stage_prep_lease_many(sqe, map, terms, opts));
	sqe->flags |= STAGE_SQE_ALL;
}

static void expect_count(TH_CASE, struct stage_ring *ring, uint64_t ready, bool ended)
{
	struct stage_cqe cqe = ring_reap(_metadata, ring);

	EXPECT_EQ(-EOVERFLOW, cqe.res);
	EXPECT_EQ(ready | (ended ? STAGE_COUNT_ENDED : 0), cqe.value);
}

TEST_F(batches, a_batch_that_only_counts_waits_and_takes_nothing)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_tuple *leased;
	struct stage_ring *ring;

	ASSERT_OK(stage_ring_new_opts(self->rig.ctx, 4, NULL, &ring));
	submit_count(_metadata, ring, map, TERMS(4), NOWAIT);
	expect_count(_metadata, ring, 0, false);
	put_range(_metadata, map, 0, 2);
	submit_count(_metadata, ring, map, TERMS(4, 3), WITHIN(STAGE_MSEC));
	expect_count(_metadata, ring, 2, false);
	submit_count(_metadata, ring, map, TERMS(4, 3), NULL);
	ring_expect_parked(_metadata, ring);
	put_range(_metadata, map, 2, 1);
	expect_count(_metadata, ring, 3, false);
	submit_count(_metadata, ring, map, TERMS(2), NULL);
	expect_count(_metadata, ring, 2, false);

	ASSERT_OK(stage_finish(map));
	ASSERT_OK(stage_leaseitem(map, NULL, &leased));
	submit_count(_metadata, ring, map, TERMS(9, 9), NULL);
	expect_count(_metadata, ring, 2, true);
	/* A key that would be leased alone is as good as a full batch. */
	ASSERT_OK(stage_nack(map, leased->token));
	stage_tuple_release(leased);
	submit_count(_metadata, ring, map, TERMS(9, 9), NULL);
	expect_count(_metadata, ring, 9, true);

	expect_range(_metadata, map, 0, 3);
	submit_count(_metadata, ring, map, TERMS(1), NULL);
	EXPECT_EQ(-EPIPE, ring_reap(_metadata, ring).res);
}

TEST_F(batches, pops_that_can_be_undone_end_in_one_request)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_batch *batch, *popped;
	struct stage_tuple *other;

	put_range(_metadata, map, 0, MANY + 2);
	ASSERT_OK(stage_pop_many(map, TERMS(MANY), OPTS(.flags = STAGE_AS_POP), &batch));
	ASSERT_OK(stage_return_batch(map, batch));
	stage_batch_release(batch);
	ASSERT_OK(stage_pop_batch(map, TERMS(MANY, MANY), OPTS(.flags = STAGE_AS_POP), &batch));
	expect_counting(_metadata, batch->columns[0].values.data, 0, MANY);
	EXPECT_EQ(MANY + 2, stage_size(map));

	ASSERT_OK(stage_leaseitem(map, NULL, &other));
	ASSERT_OK(stage_pop_many(map, TERMS(1), NULL, &popped));
	EXPECT_ERROR(-EINVAL, "not leased", stage_ack_batch(map, popped));
	EXPECT_EQ(1, stage_drop(map, 0));
	ASSERT_OK(stage_ack_batch(map, batch));
	EXPECT_EQ(1, stage_size(map));
	ASSERT_OK(stage_ack(map, other->token));
	stage_tuple_release(other);
	stage_batch_release(popped);
	stage_batch_release(batch);
	EXPECT_NO_BUFFER(self->rig.ctx);
}

TEST_F(batches, each_lease_ends_by_itself_and_a_second_delivery_comes_alone)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .max_deliveries = 3);
	struct stage_tuple *tuples[3];
	struct stage_batch *batch;

	put_range(_metadata, map, 0, 5);
	ASSERT_OK(stage_lease_many(map, TERMS(3), NULL, &batch));
	for (uint32_t i = 0; i < 3; i++)
		ASSERT_OK(stage_batch_tuple(batch, i, &tuples[i]));
	EXPECT_EQ(-EINVAL, stage_batch_tuple(batch, 3, tuples));
	stage_batch_release(batch);
	for (int i = 0; i < 3; i++) {
		EXPECT_EQ(i, number_at(tuples[i], 0));
		EXPECT_EQ(1, tuples[i]->deliveries);
		ASSERT_OK(i == 1 ? stage_nack(map, tuples[i]->token) :
				   stage_ack(map, tuples[i]->token));
		stage_tuple_release(tuples[i]);
	}
	ASSERT_OK(stage_lease_many(map, TERMS(3), NULL, &batch));
	ASSERT_EQ(1, batch->nr_keys);
	ASSERT_OK(stage_batch_tuple(batch, 0, tuples));
	EXPECT_EQ(2, tuples[0]->deliveries);
	stage_tuple_release(tuples[0]);
	stage_batch_release(batch);
}

TEST_F(batches, a_read_that_is_given_up_takes_nothing)
{
	static const uint32_t counts[] = { 3, MANY };
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", GROUPS({ "a" }, { "b" }));
	struct stage_map *readers[] = { NUMBERS(self->rig.ctx, "plain"), GROUP(map, "a"),
					GROUP(map, "b") };
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);

	for (size_t i = 0; i < ARRAY_SIZE(counts); i++) {
		uint32_t nr = counts[i];

		put_range(_metadata, readers[0], 0, nr + 1);
		put_range(_metadata, map, 0, nr + 1);
		for (size_t r = 0; r < ARRAY_SIZE(readers); r++) {
			ASSERT_OK(stage_prep_lease_many(ring_sqe(_metadata, ring, 1), readers[r],
							TERMS(nr), NULL));
			give_up_completed(_metadata, ring);
			ASSERT_OK(stage_prep_pop_batch(ring_sqe(_metadata, ring, 1), readers[r],
						       TERMS(nr), NULL));
			give_up_completed(_metadata, ring);
			expect_range(_metadata, readers[r], 0, nr + 1);
		}
	}
	EXPECT_NO_BUFFER(self->rig.ctx);
}

TEST_F(batches, a_result_that_nobody_takes_is_freed_or_goes_back_with_its_ring)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);

	for (int key = 0; key < 6; key++)
		ASSERT_OK(stage_put(map, key, &ZEROS(1000), 1, NULL));
	ASSERT_OK(stage_prep_pop_many(ring_sqe(_metadata, ring, 1), map, TERMS(3), NULL));
	EXPECT_CQE(ring, 1, 0);
	ASSERT_OK(stage_prep_pop_many(ring_sqe(_metadata, ring, 1), map, TERMS(3), NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	stage_ring_free(ring);
	for (int key = 3; key < 6; key++)
		EXPECT_EQ(key, NEXT_KEY(map));
	EXPECT_NO_BUFFER(self->rig.ctx);
}

TEST_F(batches, rows_go_back_to_their_places_once_and_not_after_a_clear)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_batch *batch, *late;
	struct stage_tuple *tuple;

	put_range(_metadata, map, 0, 8);
	ASSERT_OK(stage_pop_many(map, TERMS(3), NULL, &batch));
	ASSERT_OK(stage_pop_many(map, TERMS(3), NULL, &late));
	for (uint32_t row = 0; row < 3; row++) {
		ASSERT_OK(stage_batch_tuple(late, (row + 1) % 3, &tuple));
		ASSERT_OK(stage_return(map, tuple));
		stage_tuple_release(tuple);
	}
	stage_batch_release(late);
	ASSERT_OK(stage_return_batch(map, batch));
	expect_range(_metadata, map, 0, 6);
	ASSERT_OK(stage_return_batch(map, batch));
	stage_batch_release(batch);
	ASSERT_OK(stage_pop_many(map, TERMS(9), NULL, &batch));
	EXPECT_EQ(2, batch->nr_keys);
	ASSERT_OK(stage_clear(map));
	ASSERT_OK(stage_return_batch(map, batch));
	stage_batch_release(batch);
	EXPECT_EQ(0, stage_size(map));
}

TEST_F(batches, a_missing_field_suits_rows_but_no_column)
{
	struct stage_map *map =
		NUMBERS(self->rig.ctx, "m", .nr_fields = 2, .join_timeout = STAGE_SEC * 100);
	struct stage_batch *batch;

	ASSERT_OK(stage_put_batch(map, counting(), 4, &COLUMN(0, 4, 1), 1, OPTS(STAGE_FIELDS(0)),
				  NULL));
	ASSERT_OK(stage_put(map, 2, &NUMBER(2), 1, OPTS(STAGE_FIELDS(1))));
	ASSERT_OK(stage_finish(map));
	EXPECT_ERROR(-EINVAL, "missing", stage_pop_batch(map, TERMS(4), NULL, &batch));
	for (int round = 0; round < 2; round++) {
		ASSERT_OK(stage_pop_many(map, TERMS(4, 4), NULL, &batch));
		for (uint32_t row = 0; row < 4; row++) {
			struct stage_tuple *tuple;

			ASSERT_OK(stage_batch_tuple(batch, row, &tuple));
			EXPECT_EQ(tuple->key, number_at(tuple, 0));
			EXPECT_EQ(tuple->key != 2,
				  !!(tuple->tensors[1].flags & STAGE_TENSOR_MISSING));
			stage_tuple_release(tuple);
		}
		ASSERT_OK(stage_return_batch(map, batch));
		stage_batch_release(batch);
	}
}

TEST_F(batches, max_bytes_ends_a_read_early)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_batch *batch;

	put_range(_metadata, map, 0, 5);
	EXPECT_ERROR(-E2BIG, "at most 7",
		     stage_pop_many(map, TERMS(5), OPTS(.max_bytes = 7), &batch));
	ASSERT_OK(stage_pop_many(map, TERMS(5), OPTS(.max_bytes = 30), &batch));
	EXPECT_EQ(3, batch->nr_keys);
	stage_batch_release(batch);
	expect_range(_metadata, map, 3, 2);
}

TEST_HARNESS_MAIN
