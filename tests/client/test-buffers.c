/* Pool buffers: no copies, and references that end only by release. */
#include <pthread.h>
#include <unistd.h>

#include "support/rig.h"

RIG_FIXTURE(buffers);

static struct stage_buf *counting_buf(TH_CASE, struct stage_ctx *ctx, size_t nr)
{
	struct stage_buf *buf;

	ASSERT_OK(stage_buf_alloc(ctx, nr * sizeof(int64_t), NULL, &buf));
	for (size_t i = 0; i < nr; i++)
		((int64_t *)stage_buf_data(buf))[i] = (int64_t)i;
	return buf;
}

#define SLICE(buffer, first, nr)                                                     \
	((struct stage_tensor){ (int64_t *)stage_buf_data(buffer) + (first), buffer, \
				STAGE_SHAPE(nr), .dtype = STAGE_INT64 })

TEST_F(buffers, are_aligned)
{
	const size_t page = getpagesize(),
		     sizes[] = { 0, 1, 65, 1000, page - 1, page, 3 * page + 1 };

	/* The later rounds come from the shelves. */
	for (int round = 0; round < 4; round++) {
		for (size_t i = 0; i < sizeof(sizes) / sizeof(sizes[0]); i++) {
			struct stage_buf *buf;

			ASSERT_OK(stage_buf_alloc(self->rig.ctx, sizes[i], NULL, &buf));
			EXPECT_EQ(0,
				  (uintptr_t)stage_buf_data(buf) % (sizes[i] < page ? 64 : page));
			EXPECT_EQ(sizes[i], stage_buf_size(buf));
			stage_buf_release(buf);
		}
	}
}

TEST_F(buffers, another_process_sees_the_same_memory)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_buf *buf = counting_buf(_metadata, self->rig.ctx, 1000);
	pid_t child;

	ASSERT_OK(stage_put(map, 1, &SLICE(buf, 0, 1000), 1, NULL));
	child = child_fork(_metadata);
	if (!child) {
		struct stage_tuple *tuple;

		map = NUMBERS(rig_connect(_metadata, &self->rig), "m");
		ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
		EXPECT_EQ(STAGE_TENSOR_SHARED, tuple->tensors[0].flags);
		((int64_t *)tuple->tensors[0].data)[999] = -1;
		child_exit();
	}
	child_wait(_metadata, child);
	EXPECT_EQ(-1, ((int64_t *)stage_buf_data(buf))[999]);
	stage_buf_release(buf);
}

TEST_F(buffers, slices_share_one_and_outlive_the_callers_reference)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 4);
	struct stage_buf *buf = counting_buf(_metadata, self->rig.ctx, 400);

	for (int key = 0; key < 4; key++)
		ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, key), map, key,
					 &SLICE(buf, 100 * key, 100), 1, NULL));
	/* Before the puts have even been submitted. */
	stage_buf_release(buf);
	EXPECT_EQ(1, pool_stats(_metadata, self->rig.ctx).buffers);
	for (int key = 0; key < 4; key++)
		EXPECT_CQE(ring, key, 0);
	for (int key = 0; key < 4; key++) {
		EXPECT_EQ(1, pool_stats(_metadata, self->rig.ctx).buffers);
		EXPECT_EQ(100 * key, number_pop(_metadata, map, key, NULL));
	}
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(buffers, slice_must_lie_within_and_be_aligned)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_buf *buf = counting_buf(_metadata, self->rig.ctx, 100);
	struct stage_tensor odd = SLICE(buf, 0, 10);

	odd.data = (char *)odd.data + 1;
	EXPECT_ERROR(-EINVAL, "within its buffer", stage_put(map, 1, &SLICE(buf, 1, 100), 1, NULL));
	EXPECT_ERROR(-EINVAL, "not aligned for int64", stage_put(map, 1, &odd, 1, NULL));
	EXPECT_EQ(0, stage_put(map, 1, &SLICE(buf, 1, 99), 1, NULL));
	stage_buf_release(buf);
}

TEST_F(buffers, popped_tensor_goes_on_without_a_copy)
{
	struct stage_map *first = NUMBERS(self->rig.ctx, "first"),
			 *next = NUMBERS(self->rig.ctx, "next");
	struct stage_tuple *tuple;
	void *data;

	ASSERT_OK(stage_put(first, 1, &ZEROS(5000), 1, NULL));
	ASSERT_OK(stage_pop(first, 1, NULL, &tuple));
	EXPECT_EQ(0, tuple->tensors[0].flags);
	data = tuple->tensors[0].data;
	ASSERT_OK(stage_put(next, 2, tuple->tensors, 1, NULL));
	stage_tuple_release(tuple);
	ASSERT_OK(stage_pop(next, 2, NULL, &tuple));
	EXPECT_EQ(data, tuple->tensors[0].data);
	stage_tuple_release(tuple);
}

TEST_F(buffers, one_of_another_server_is_copied)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ctx *other;
	struct stage_buf *buf;

	ASSERT_OK(stage_open(NULL, NULL, &other));
	buf = counting_buf(_metadata, other, 1000);
	ASSERT_OK(stage_put(map, 1, &SLICE(buf, 7, 900), 1, NULL));
	stage_buf_release(buf);
	stage_close(other);
	EXPECT_EQ(7, number_pop(_metadata, map, 1, NULL));
}

TEST_F(buffers, large_copy_arrives_whole)
{
	enum {
		NR = 3 << 19
	};
	static int64_t numbers[NR];
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_tuple *tuple;

	for (int i = 0; i < NR; i++)
		numbers[i] = i;
	ASSERT_OK(stage_put(
		map, 1, &(struct stage_tensor){ numbers, STAGE_SHAPE(NR), .dtype = STAGE_INT64 }, 1,
		NULL));
	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	EXPECT_EQ(0, memcmp(numbers, tuple->tensors[0].data, sizeof(numbers)));
	stage_tuple_release(tuple);
}

static void *release_on_thread(void *buf)
{
	stage_buf_release(buf);
	return NULL;
}

TEST_F(buffers, tensor_outlives_its_tuple_map_and_context)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_buf *buf = counting_buf(_metadata, self->rig.ctx, 1000);
	struct stage_tuple *tuple;
	pthread_t thread;

	ASSERT_OK(stage_put(map, 1, &SLICE(buf, 0, 1000), 1, NULL));
	stage_buf_release(buf);
	ASSERT_OK(stage_get(map, 1, NULL, &tuple));
	buf = stage_buf_ref(tuple->tensors[0].buf);
	stage_tuple_release(tuple);
	ASSERT_OK(stage_map_remove(self->rig.ctx, "m"));
	rig_close(_metadata, &self->rig);

	EXPECT_EQ(999, ((int64_t *)stage_buf_data(buf))[999]);
	ASSERT_EQ(0, pthread_create(&thread, NULL, release_on_thread, buf));
	pthread_join(thread, NULL);
}

TEST_F(buffers, closed_context_keeps_their_bytes_but_not_their_place)
{
	struct stage_ctx *leaver = rig_connect(_metadata, &self->rig);
	struct stage_buf *kept = counting_buf(_metadata, leaver, 1000);

	stage_close(leaver);
	WAIT_UNTIL(!pool_stats(_metadata, self->rig.ctx).buffers);
	ASSERT_OK(stage_put(NUMBERS(self->rig.ctx, "m"), 1, &ZEROS(1000), 1, NULL));
	EXPECT_EQ(999, ((int64_t *)stage_buf_data(kept))[999]);
	stage_buf_release(kept);
	WAIT_UNTIL(pool_stats(_metadata, self->rig.ctx).buffers == 1);
}

/* The producer has not yet seen its completions, so it still has references to the copies. */
TEST_F(buffers, what_a_put_copied_is_its_popper_s_to_write)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_ctx *producer = rig_connect(_metadata, &self->rig);
	struct stage_ring *ring = ring_new(_metadata, producer, 2);
	struct stage_tuple *popped, *got;

	for (int key = 0; key < 2; key++)
		ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, key), NUMBERS(producer, "m"),
					 key, &ZEROS(1000), 1, NULL));
	ASSERT_OK(stage_ring_submit(ring));
	ASSERT_OK(stage_pop(map, 0, NULL, &popped));
	EXPECT_EQ(0, popped->tensors[0].flags);
	stage_tuple_release(popped);

	/* A get gives another view of it. */
	ASSERT_OK(stage_get(map, 1, NULL, &got));
	ASSERT_OK(stage_pop(map, 1, NULL, &popped));
	EXPECT_EQ(STAGE_TENSOR_SHARED, popped->tensors[0].flags);
	stage_tuple_release(popped);
	stage_tuple_release(got);
	stage_close(producer);
}

static uint64_t requests_so_far(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_ring_stats stats = { sizeof(stats) };
	uint64_t cursor = 0, sum = 0;

	while (stage_next_ring(ctx, &cursor, &stats) > 0)
		sum += stats.submitted;
	return sum;
}

static void expect_steady_stream(TH_CASE, struct stage_ctx *ctx)
{
	enum {
		ROUNDS = 1000,
		WARM_UP = 10
	};
	struct stage_map *map = NUMBERS(ctx, "m");
	uint64_t before = 0, during, counting;

	for (int round = -WARM_UP; round < ROUNDS; round++) {
		if (!round)
			before = requests_so_far(_metadata, ctx);
		ASSERT_OK(stage_put(map, 1, &ZEROS(8000), 1, NULL));
		number_pop(_metadata, map, 1, NULL);
	}
	during = requests_so_far(_metadata, ctx) - before;
	counting = requests_so_far(_metadata, ctx) - before - during;
	EXPECT_EQ(2 * ROUNDS, during - counting);
	/* Freed pages are used again, where fresh ones would have come to 64 MB. */
	EXPECT_GT(1 << 20, pool_stats(_metadata, ctx).resident);
}

TEST_F(buffers, steady_stream_never_asks_the_server)
{
	struct stage_buf *buf;

	expect_steady_stream(_metadata, self->rig.ctx);
	/* A refusal takes the shelves back, as an idle spell does. */
	ASSERT_EQ(-ENOMEM, stage_buf_alloc(self->rig.ctx, STAGE_MAX_POOL, NULL, &buf));
	ASSERT_EQ(0, pool_stats(_metadata, self->rig.ctx).cached);
	expect_steady_stream(_metadata, self->rig.ctx);
}

TEST_F(buffers, one_buffer_of_a_cached_copy_is_allocated_ahead)
{
	const size_t size = 4 << 20;
	struct stage_buf *bufs[8];

	for (size_t i = 0; i < sizeof(bufs) / sizeof(bufs[0]); i++)
		ASSERT_OK(stage_buf_alloc(self->rig.ctx, size, NULL, &bufs[i]));
	EXPECT_GE(size, pool_stats(_metadata, self->rig.ctx).cached);
	for (size_t i = 0; i < sizeof(bufs) / sizeof(bufs[0]); i++)
		stage_buf_release(bufs[i]);
}

RIG_FIXTURE(without_spinning, .flags = STAGE_OPEN_NO_SPIN);

TEST_F(without_spinning, large_buffers_take_no_more_than_is_in_hand)
{
	const size_t size = 8 << 20;
	struct stage_ctx *contexts[] = { self->rig.ctx, rig_connect(_metadata, &self->rig) };

	for (int round = 0; round < 8; round++) {
		struct stage_buf *buf;

		ASSERT_OK(stage_buf_alloc(contexts[round % 2], size, NULL, &buf));
		stage_buf_release(buf);
	}
	EXPECT_GT(2 * size, pool_stats(_metadata, self->rig.ctx).peak);
	stage_close(contexts[1]);
}

TEST_HARNESS_MAIN
