/* Puts in a GPU map, and all that can happen while their copies are in flight. */
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

#include "gpu/gpu-rig.h"

GPU_FIXTURE(puts);

/* The pools are empty, on the card and on the host, and the map is as good as new. */
static void expect_nothing_left(TH_CASE, struct stage_ctx *ctx, struct stage_map *map)
{
	EXPECT_EQ(0, gpu_pool_stats(_metadata, ctx).in_use);
	EXPECT_EQ(0, pool_stats(_metadata, ctx).in_use);
	EXPECT_EQ(0, map_stats(_metadata, map).bytes);
	ASSERT_OK(words_put(map, 1, PINNED_WORDS, NOWAIT));
	stage_tuple_release(words_pop(_metadata, map, 1, PINNED_WORDS, NULL));
}

/* Returns once key 1 has been admitted, and its copy cannot run. */
static struct stage_ring *begin_copy(TH_CASE, struct stage_ctx *ctx, struct stage_map *map,
				     const struct stage_opts *opts)
{
	struct stage_ring *ring = ring_new(_metadata, ctx, 16);

	copies_hold();
	words_submit(_metadata, ring, map, 1, PINNED_WORDS, opts);
	WAIT_UNTIL(standin->waiting);
	return ring;
}

TEST_F(puts, every_size_arrives_on_the_card)
{
	const size_t sizes[] = { 0, 1, INLINE_WORDS, BOUNCED_WORDS, PINNED_WORDS + 3, 5 << 20 };
	struct stage_map *map = WORDS(self->rig.ctx, "m");

	for (int key = 0; key < 6; key++) {
		struct stage_tuple *tuple;

		ASSERT_OK(words_put(map, key, sizes[key], NULL));
		tuple = words_pop(_metadata, map, key, sizes[key], NOWAIT);
		EXPECT_EQ(STAGE_ON_CUDA, tuple->tensors[0].device_type);
		EXPECT_EQ(0, (uintptr_t)tuple->tensors[0].data % 256);
		EXPECT_EQ(0, tuple->tensors[0].flags);
		stage_tuple_release(tuple);
	}
	expect_nothing_left(_metadata, self->rig.ctx, map);
}

TEST_F(puts, strings_stay_on_the_host)
{
	const struct stage_field fields[] = { { .dtype = STAGE_STRING }, { .dtype = STAGE_INT64 } };
	struct stage_map *map = WORDS(self->rig.ctx, "m", .fields = fields, .nr_fields = 2);
	uint64_t payload[4];
	struct stage_tensor tensors[] = { { payload, .dtype = STAGE_STRING }, NUMBER(7) };
	struct stage_string string = { "cat.png", 7 };
	struct stage_tuple *tuple;

	tensors[0].nbytes = stage_strings_pack(&string, 1, payload, sizeof(payload));
	ASSERT_OK(stage_put(map, 1, tensors, 2, NULL));
	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	ASSERT_EQ(STAGE_ON_HOST, tuple->tensors[0].device_type);
	ASSERT_OK(stage_string_at(&tuple->tensors[0], 0, &string));
	EXPECT_EQ(0, memcmp("cat.png", string.data, 7));
	EXPECT_EQ(STAGE_ON_CUDA, tuple->tensors[1].device_type);
	stage_tuple_release(tuple);
}

TEST_F(puts, a_key_is_not_visible_until_its_copy_ends)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m", .capacity = 1);
	struct stage_tuple *tuple;
	struct stage_ring *ring;

	NEEDS_STANDIN();
	ring = begin_copy(_metadata, self->rig.ctx, map, NULL);
	ring_expect_parked(_metadata, ring);
	EXPECT_EQ(-EAGAIN, stage_get(map, 1, NOWAIT, &tuple));
	EXPECT_EQ(-EAGAIN, stage_popitem(map, NOWAIT, &tuple));
	EXPECT_EQ(0, stage_size(map));
	/* It has its fields and its slot all the same. */
	EXPECT_EQ(-EEXIST, words_put(map, 1, 1, NULL));
	EXPECT_EQ(-EAGAIN, words_put(map, 2, 1, NOWAIT));
	copies_resume();
	EXPECT_CQE(ring, 1, 0);
	stage_tuple_release(words_pop(_metadata, map, 1, PINNED_WORDS, NOWAIT));
}

TEST_F(puts, a_key_waits_for_the_copy_of_its_last_field)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m", .nr_fields = 2);
	struct stage_tuple *tuple;
	struct stage_ring *ring;

	NEEDS_STANDIN();
	ring = begin_copy(_metadata, self->rig.ctx, map, OPTS(STAGE_FIELDS(1)));
	words_submit(_metadata, ring, map, 1, INLINE_WORDS, OPTS(STAGE_FIELDS(0)));
	standin->permits = 1;
	EXPECT_CQE(ring, 1, 0);
	EXPECT_EQ(-EAGAIN, stage_get(map, 1, NOWAIT, &tuple));
	copies_resume();
	tuple = words_pop(_metadata, map, 1, INLINE_WORDS, NULL);
	words_expect(_metadata, &tuple->tensors[1], PINNED_WORDS, 1);
	stage_tuple_release(tuple);
}

TEST_F(puts, keys_appear_in_the_order_of_admission)
{
	const size_t sizes[] = { PINNED_WORDS, 0, INLINE_WORDS, BOUNCED_WORDS };
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 32);
	struct stage_map *map = WORDS(self->rig.ctx, "m");

	for (int key = 31; key >= 0; key--)
		words_submit(_metadata, ring, map, key, sizes[key % 4], NULL);
	for (int key = 31; key >= 0; key--) {
		struct stage_tuple *tuple;

		EXPECT_CQE(ring, key, 0);
		ASSERT_OK(stage_popitem(map, NOWAIT, &tuple));
		EXPECT_EQ(key, tuple->key);
		words_expect(_metadata, tuple->tensors, sizes[key % 4], key);
		stage_tuple_release(tuple);
	}
}

TEST_F(puts, a_parked_put_takes_no_device_memory)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m", .capacity = 1);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 8);

	ASSERT_OK(words_put(map, 1, PINNED_WORDS, NULL));
	words_submit(_metadata, ring, map, 2, PINNED_WORDS, NULL);
	words_submit(_metadata, ring, map, 3, PINNED_WORDS, NULL);
	ring_expect_parked(_metadata, ring);
	EXPECT_EQ(PINNED_WORDS * 4, gpu_pool_stats(_metadata, self->rig.ctx).peak);
	ASSERT_OK(stage_ring_cancel(ring, 3, 99));
	EXPECT_CQE(ring, 3, -ECANCELED);
	EXPECT_CQE(ring, 99, 1);
	stage_tuple_release(words_pop(_metadata, map, 1, PINNED_WORDS, NULL));
	EXPECT_CQE(ring, 2, 0);
	stage_tuple_release(words_pop(_metadata, map, 2, PINNED_WORDS, NULL));
	expect_nothing_left(_metadata, self->rig.ctx, map);
}

TEST_F(puts, nothing_ends_an_admitted_put_early)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m"), *other = WORDS(self->rig.ctx, "m");
	uint64_t deadline = stage_deadline(STAGE_MSEC);
	struct stage_tuple *tuple;
	struct stage_ring *ring;

	NEEDS_STANDIN();
	ring = begin_copy(_metadata, self->rig.ctx, map, OPTS(.deadline = deadline));
	ASSERT_OK(stage_ring_cancel(ring, 1, 99));
	EXPECT_CQE(ring, 99, -ENOENT);
	EXPECT_ERROR(-ETIMEDOUT, "still being copied",
		     stage_get(map, 1, OPTS(.deadline = stage_deadline(2 * STAGE_MSEC)), &tuple));
	stage_map_close(map);
	ASSERT_OK(stage_finish(other));
	EXPECT_EQ(-EAGAIN, stage_popitem(other, NOWAIT, &tuple));
	ring_expect_parked(_metadata, ring);
	copies_resume();
	EXPECT_CQE(ring, 1, 0);
	stage_tuple_release(words_pop(_metadata, other, 1, PINNED_WORDS, NOWAIT));
	EXPECT_EQ(-EPIPE, stage_popitem(other, NULL, &tuple));
}

TEST_F(puts, clear_discards_a_copy_but_frees_nothing_under_it)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	struct stage_ring *ring;

	NEEDS_STANDIN();
	ring = begin_copy(_metadata, self->rig.ctx, map, NULL);
	ring_expect_parked(_metadata, ring);
	ASSERT_OK(stage_clear(map));
	EXPECT_EQ(1, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	EXPECT_EQ(1, pool_stats(_metadata, self->rig.ctx).buffers);
	words_submit(_metadata, ring, map, 1, BOUNCED_WORDS, NULL);
	copies_resume();
	EXPECT_CQE(ring, 1, 0);
	EXPECT_CQE(ring, 1, 0);
	stage_tuple_release(words_pop(_metadata, map, 1, BOUNCED_WORDS, NOWAIT));
	expect_nothing_left(_metadata, self->rig.ctx, map);
}

TEST_F(puts, remove_discards_a_copy_but_frees_nothing_under_it)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	struct stage_ring *ring;

	NEEDS_STANDIN();
	ring = begin_copy(_metadata, self->rig.ctx, map, NULL);
	ASSERT_OK(stage_map_remove(self->rig.ctx, "m"));
	stage_map_close(map);
	map = WORDS(self->rig.ctx, "m");
	EXPECT_EQ(1, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	copies_resume();
	EXPECT_CQE(ring, 1, 0);
	EXPECT_EQ(0, stage_size(map));
	expect_nothing_left(_metadata, self->rig.ctx, map);
}

TEST_F(puts, a_copy_outlives_its_producer)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *map;
	struct stage_buf *buf;
	pid_t child;

	NEEDS_STANDIN();
	child = child_fork(_metadata);
	if (!child) {
		ctx = rig_connect(_metadata, &self->rig);
		begin_copy(_metadata, ctx, WORDS(ctx, "m"), NULL);
		pause();
	}
	WAIT_UNTIL(standin->waiting);
	child_kill(_metadata, child);
	WAIT_UNTIL(server_stats(_metadata, ctx).clients == 1U + variant->remote);

	/* Had the source been freed, this would be it. */
	ASSERT_OK(stage_buf_alloc(ctx, PINNED_WORDS * 4, NULL, &buf));
	memset(stage_buf_data(buf), 0, stage_buf_size(buf));
	stage_buf_release(buf);
	copies_resume();
	map = WORDS(ctx, "m");
	stage_tuple_release(words_pop(_metadata, map, 1, PINNED_WORDS, NULL));
	expect_nothing_left(_metadata, ctx, map);
}

TEST_F(puts, any_driver_error_undoes_the_put)
{
	const char *calls[] = { "cuMemCreate",	     "cuMemExportToShareableHandle",
				"cuMemMap",	     "cuMemAddressReserve",
				"cuMemSetAccess",    "cuMemcpyHtoDAsync",
				"cuEventCreate",     "cuEventRecord",
				"cuEventSynchronize" };
	struct stage_map *map = WORDS(self->rig.ctx, "m", .capacity = 1);

	NEEDS_STANDIN();
	for (size_t i = 0; i < sizeof(calls) / sizeof(*calls); i++) {
		driver_fail(calls[i], CUDA_ERROR_UNKNOWN, 0, 1);
		EXPECT_ERROR(-EIO, calls[i], words_put(map, 1, PINNED_WORDS, NOWAIT));
	}
	EXPECT_EQ(0, map_stats(_metadata, map).puts);
	expect_nothing_left(_metadata, self->rig.ctx, map);
}

TEST_F(puts, a_put_that_fails_halfway_waits_for_its_first_half)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 2, .device = "GPU:0");
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 4);
	const struct stage_tensor tensors[] = { ZEROS(1024), ZEROS(1024) };

	NEEDS_STANDIN();
	copies_hold();
	driver_fail("cuMemcpyHtoDAsync", CUDA_ERROR_UNKNOWN, 1, 1);
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 1), map, 1, tensors, 2, NULL));
	ASSERT_OK(stage_ring_submit(ring));
	WAIT_UNTIL(standin->waiting && !standin->fail_times);
	ring_expect_parked(_metadata, ring);
	EXPECT_EQ(2, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	copies_resume();
	EXPECT_CQE(ring, 1, -EIO);
	EXPECT_EQ(0, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	EXPECT_EQ(0, stage_incomplete_size(map));
}

TEST_F(puts, a_fault_fails_the_copies_in_flight_and_spares_the_server)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *map = WORDS(ctx, "m");
	struct stage_ring *ring;

	NEEDS_STANDIN();
	ring = begin_copy(_metadata, ctx, map, NULL);
	words_submit(_metadata, ring, map, 2, INLINE_WORDS, NULL);
	standin->fault_in = 1;
	copies_resume();
	EXPECT_CQE(ring, 1, -EIO);
	EXPECT_CQE(ring, 2, -EIO);
	EXPECT_ERROR(-EIO, "CUDA_ERROR_ECC_UNCORRECTABLE", words_put(map, 3, 1, NULL));
	EXPECT_EQ(0, map_stats(_metadata, map).bytes);
	expect_nothing_left(_metadata, ctx, WORDS(ctx, "host", .device = "cpu"));
}

TEST_F(puts, a_tensor_on_the_card_is_put_after_its_stream)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *maps[] = { WORDS(ctx, "gpu"), WORDS(ctx, "cpu", .device = "cpu") };
	CUdeviceptr wanted = side_words(_metadata, 0, PINNED_WORDS, 1);
	CUdeviceptr stale = side_words(_metadata, 0, PINNED_WORDS, 2);
	CUdeviceptr made = side_words(_metadata, 0, PINNED_WORDS, 2);
	const struct stage_tensor tensor = { (void *)(uintptr_t)made, STAGE_SHAPE(PINNED_WORDS),
					     .dtype = STAGE_UINT32, .device_type = STAGE_ON_CUDA,
					     .stream = side_stream(_metadata, 0) };

	for (int i = 0; i < 2; i++) {
		struct stage_tuple *tuple;

		stream_hold(_metadata, tensor.stream, LONG_KERNEL);
		ASSERT_CUDA(cuMemcpyDtoDAsync(made, wanted, PINNED_WORDS * 4, tensor.stream));
		ASSERT_OK(stage_put(maps[i], 1, &tensor, 1, NULL));
		ASSERT_CUDA(cuMemcpyDtoDAsync(made, stale, PINNED_WORDS * 4, tensor.stream));
		tuple = words_pop(_metadata, maps[i], 1, PINNED_WORDS, NULL);
		EXPECT_EQ(i ? STAGE_ON_HOST : STAGE_ON_CUDA, tuple->tensors[0].device_type);
		stage_tuple_release(tuple);
	}
	expect_nothing_left(_metadata, ctx, maps[0]);
}

TEST_F(puts, a_popped_tensor_goes_on_without_a_copy)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *first = WORDS(ctx, "first"), *second = WORDS(ctx, "second");
	struct stage_tuple *tuple;
	void *address;

	ASSERT_OK(words_put(first, 1, PINNED_WORDS, NULL));
	tuple = words_pop(_metadata, first, 1, PINNED_WORDS, NULL);
	address = tuple->tensors[0].data;
	ASSERT_OK(stage_put(second, 1, tuple->tensors, 1, NULL));
	stage_tuple_release(tuple);
	tuple = words_pop(_metadata, second, 1, PINNED_WORDS, NULL);
	EXPECT_EQ(address, tuple->tensors[0].data);
	stage_tuple_release(tuple);
	EXPECT_EQ(PINNED_WORDS * 4, gpu_pool_stats(_metadata, ctx).peak);
	expect_nothing_left(_metadata, ctx, second);
}

TEST_F(puts, a_popped_tensor_goes_on_to_another_card)
{
	struct stage_map *first = WORDS(self->rig.ctx, "first"), *second;
	struct stage_tuple *tuple;

	if (gpu_count(_metadata, self->rig.ctx) < 2 && !standin)
		SKIP(return, "it needs two cards");
	second = WORDS(self->rig.ctx, "second", .device = "GPU:1");
	ASSERT_OK(words_put(first, 1, 3 * PINNED_WORDS, NULL));
	tuple = words_pop(_metadata, first, 1, 3 * PINNED_WORDS, NULL);
	ASSERT_OK(stage_put(second, 1, tuple->tensors, 1, NULL));
	stage_tuple_release(tuple);
	tuple = words_pop(_metadata, second, 1, 3 * PINNED_WORDS, NULL);
	EXPECT_EQ(1, tuple->tensors[0].device_id);
	stage_tuple_release(tuple);
}

TEST_F(puts, a_tensor_must_say_truly_where_it_is)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	struct stage_tensor good, bad;
	struct stage_tuple *tuple;

	ASSERT_OK(words_put(map, 1, INLINE_WORDS, NULL));
	tuple = words_pop(_metadata, map, 1, INLINE_WORDS, NULL);
	good = tuple->tensors[0];
	bad = good;
	bad.device_type = STAGE_ON_HOST;
	EXPECT_ERROR(-EINVAL, "STAGE_ON_CUDA", stage_put(map, 2, &bad, 1, NULL));
	bad = good;
	bad.device_id = 99;
	EXPECT_ERROR(-EINVAL, "not on cuda:99", stage_put(map, 2, &bad, 1, NULL));
	bad.buf = NULL;
	EXPECT_ERROR(-ENODEV, "no card 99", stage_put(map, 2, &bad, 1, NULL));
	EXPECT_EQ(0, stage_put(map, 2, &good, 1, NULL));
	stage_tuple_release(tuple);
}

static void resume_at_tenth_alarm(int signal)
{
	static volatile sig_atomic_t alarms;

	if (++alarms == 10)
		copies_resume();
}

/* The call's cancel is answered first, in vain, and the put after it. */
TEST_F(puts, an_interrupted_put_whose_copy_has_begun_succeeds)
{
	const struct itimerval often = { { 0, 5000 }, { 0, 5000 } };
	struct stage_map *map = WORDS(self->rig.ctx, "m");

	NEEDS_STANDIN();
	ASSERT_OK(words_put(map, 0, INLINE_WORDS, NULL));
	copies_hold();
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = resume_at_tenth_alarm }, NULL);
	setitimer(ITIMER_REAL, &often, NULL);
	EXPECT_EQ(0, words_put(map, 1, INLINE_WORDS, NULL));
	setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL);
	copies_resume();
	stage_tuple_release(words_pop(_metadata, map, 1, INLINE_WORDS, TO_HOST));
}

TEST_HARNESS_MAIN
