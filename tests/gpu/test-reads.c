/* Reading a GPU map: device pointers and their streams, and copies to the host. */
#include "client/ring/ring.h"
#include "gpu/gpu-rig.h"

GPU_FIXTURE(reads);

static struct stage_map *map_with_key(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_map *map = WORDS(ctx, "m");

	ASSERT_OK(words_put(map, 1, PINNED_WORDS, NULL));
	return map;
}

/* Releases key 1 while a held stream has yet to read it, and returns where that copies it to. */
static struct stage_tensor release_under_stream(TH_CASE, struct stage_map *map, uint64_t hold,
						void **address)
{
	static const int64_t shape[] = { PINNED_WORDS };
	struct stage_tuple *tuple = words_pop(_metadata, map, 1, PINNED_WORDS, NULL);
	CUdeviceptr result = side_words(_metadata, 0, PINNED_WORDS, 99);
	struct stage_tensor tensor = tuple->tensors[0];
	CUstream stream = side_stream(_metadata, 0);

	/* What counts is the work queued by the release, not by the time of the record. */
	ASSERT_OK(stage_buf_record_stream(tensor.buf, NULL));
	ASSERT_OK(stage_buf_record_stream(tensor.buf, stream));
	stream_hold(_metadata, stream, hold);
	ASSERT_CUDA(cuMemcpyDtoDAsync(result, (uintptr_t)tensor.data, tensor.nbytes, stream));
	stage_tuple_release(tuple);
	*address = tensor.data;
	tensor.data = (void *)(uintptr_t)result;
	tensor.shape = shape;
	return tensor;
}

static void finish_stream(TH_CASE, const struct stage_tensor *result)
{
	side_resume();
	ASSERT_CUDA(cuStreamSynchronize(side_stream(_metadata, 0)));
	words_expect(_metadata, result, PINNED_WORDS, 1);
}

TEST_F(reads, memory_is_not_reused_until_the_consumers_stream_has_passed)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	void *address;
	struct stage_tensor result = release_under_stream(_metadata, map, 0, &address);

	for (int key = 2; key < 10; key++) {
		struct stage_tuple *tuple;

		/* Too small to be pinned, for which a real driver may wait for the held stream. */
		ASSERT_OK(words_put(map, key, BOUNCED_WORDS, NULL));
		ASSERT_OK(stage_pop(map, key, NULL, &tuple));
		EXPECT_NE(address, tuple->tensors[0].data);
		stage_tuple_release(tuple);
		EXPECT_EQ(1, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	}
	finish_stream(_metadata, &result);
	WAIT_UNTIL(!gpu_pool_stats(_metadata, self->rig.ctx).buffers);
}

/* The server's end unpins its pool, which may wait for the stream. So the hold ends by itself. */
TEST_F(reads, a_stream_keeps_its_memory_past_the_context_and_the_server)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	void *address;
	struct stage_tensor result = release_under_stream(_metadata, map, LONG_KERNEL, &address);

	rig_close(_metadata, &self->rig);
	finish_stream(_metadata, &result);
}

TEST_F(reads, a_stream_that_cannot_be_marked_is_still_waited_for)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	struct stage_tensor result;
	void *address;

	NEEDS_STANDIN();
	driver_fail("cuEventRecord", CUDA_ERROR_UNKNOWN, 2, 2);
	result = release_under_stream(_metadata, map, 0, &address);
	WAIT_UNTIL(standin->draining);
	EXPECT_EQ(1, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	finish_stream(_metadata, &result);
	WAIT_UNTIL(!gpu_pool_stats(_metadata, self->rig.ctx).buffers);
}

TEST_F(reads, a_foreign_stream_may_be_destroyed_with_work_queued)
{
	const unsigned int flags[] = { CU_STREAM_DEFAULT, CU_STREAM_NON_BLOCKING };

	for (int i = 0; i < 2; i++) {
		struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
		struct stage_tuple *tuple = words_pop(_metadata, map, 1, PINNED_WORDS, NULL);
		CUstream stream;

		ASSERT_CUDA(cuStreamCreate(&stream, flags[i]));
		ASSERT_OK(stage_buf_record_foreign_stream(tuple->tensors[0].buf, stream));
		stream_hold(_metadata, stream, 0);
		ASSERT_CUDA(cuStreamDestroy(stream));
		stage_tuple_release(tuple);
		/* Only the second kind takes a wait for the whole card. */
		WAIT_UNTIL(!standin || standin->draining == i);
		for (int look = 0; look < 20; look++, rig_pause())
			EXPECT_EQ(1, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
		side_resume();
		WAIT_UNTIL(!gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	}
}

TEST_F(reads, a_copy_of_a_buffer_is_the_callers_own)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	struct stage_tuple *tuple = words_pop(_metadata, map, 1, PINNED_WORDS, NULL);
	struct stage_tensor copy = tuple->tensors[0];

	EXPECT_EQ(-EINVAL, stage_buf_copy(NULL, &copy.buf));
	if (standin) {
		driver_fail("cuMemCreate", CUDA_ERROR_OUT_OF_MEMORY, 0, 1);
		EXPECT_EQ(-ENOMEM, stage_buf_copy(copy.buf, &copy.buf));
	}
	ASSERT_OK(stage_buf_copy(copy.buf, &copy.buf));
	copy.data = stage_buf_data(copy.buf);
	copy.shape = &(int64_t){ PINNED_WORDS };
	EXPECT_NE(tuple->tensors[0].data, copy.data);
	stage_tuple_release(tuple);
	EXPECT_EQ(0, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	ASSERT_OK(stage_put(map, 1, &copy, 1, NULL));
	stage_buf_release(copy.buf);
	stage_tuple_release(words_pop(_metadata, map, 1, PINNED_WORDS, NULL));
}

TEST_F(reads, waits_for_copies_are_counted)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 4);
	uint64_t before_put, held_from, held_for, waited;

	NEEDS_STANDIN();
	stage_tuple_release(words_pop(_metadata, map, 1, PINNED_WORDS, NULL));
	EXPECT_EQ(0, map_stats(_metadata, map).copy_waits);
	ASSERT_OK(stage_prep_get(ring_sqe(_metadata, ring, 9), map, 2, NULL));
	ring_expect_parked(_metadata, ring);

	/* The time before the put is the producer's, and is not counted. */
	before_put = stage_deadline(0);
	copies_hold();
	words_submit(_metadata, ring, map, 2, PINNED_WORDS, NULL);
	WAIT_UNTIL(standin->waiting);
	held_from = stage_deadline(0);
	rig_pause();
	held_for = stage_deadline(0) - held_from;
	copies_resume();
	EXPECT_CQE(ring, 2, 0);
	EXPECT_CQE(ring, 9, 0);
	waited = map_stats(_metadata, map).copy_wait_time;
	EXPECT_LE(held_for, waited);
	EXPECT_GE(stage_deadline(0) - before_put, waited);

	stage_tuple_release(words_pop(_metadata, map, 2, PINNED_WORDS, TO_HOST));
	EXPECT_EQ(2, map_stats(_metadata, map).copy_waits);
	EXPECT_LT(waited, map_stats(_metadata, map).copy_wait_time);
}

TEST_F(reads, only_a_stream_of_the_buffers_card_can_be_recorded)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	struct stage_tuple *tuple;

	ASSERT_OK(stage_get(map, 1, TO_HOST, &tuple));
	EXPECT_EQ(-EINVAL, stage_buf_record_stream(tuple->tensors[0].buf, NULL));
	stage_tuple_release(tuple);
	if (gpu_count(_metadata, self->rig.ctx) < 2 && !standin)
		SKIP(return, "it needs two cards");
	ASSERT_OK(stage_get(map, 1, NULL, &tuple));
	EXPECT_ERROR(-EIO, "cuda:0",
		     stage_buf_record_stream(tuple->tensors[0].buf, side_stream(_metadata, 1)));
	stage_tuple_release(tuple);
}

TEST_F(reads, a_tensor_outlives_its_server)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	struct stage_tuple *tuple;

	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	if (variant->remote)
		rig_kill_server(_metadata, &self->rig);
	rig_close(_metadata, &self->rig);
	words_expect(_metadata, tuple->tensors, PINNED_WORDS, 1);
	stage_tuple_release(tuple);
}

TEST_F(reads, gets_and_leases_share_one_copy)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	struct stage_tuple *got, *leased;

	ASSERT_OK(stage_get(map, 1, NULL, &got));
	ASSERT_OK(stage_leaseitem(map, NULL, &leased));
	EXPECT_EQ(got->tensors[0].data, leased->tensors[0].data);
	EXPECT_EQ(STAGE_TENSOR_SHARED, leased->tensors[0].flags);
	stage_tuple_release(got);
	ASSERT_OK(stage_ack(map, leased->token));
	EXPECT_EQ(1, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	words_expect(_metadata, leased->tensors, PINNED_WORDS, 1);
	stage_tuple_release(leased);
	EXPECT_EQ(0, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
}

TEST_F(reads, a_failed_import_loses_nothing)
{
	struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);
	struct stage_map *map = map_with_key(_metadata, ctx);
	struct stage_ring *ring = ring_new(_metadata, ctx, 4);
	const struct stage_cqe *cqe;
	struct stage_tuple *tuple;
	struct stage_tensor view;

	if (standin) {
		driver_fail("cuMemImportFromShareableHandle", CUDA_ERROR_UNKNOWN, 0, 3);
		EXPECT_ERROR(-EIO, "cuMemImportFromShareableHandle",
			     stage_pop(map, 1, NULL, &tuple));
		EXPECT_EQ(-EIO, stage_leaseitem(map, NULL, &tuple));
	}
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 1, NOWAIT));
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
	if (standin)
		EXPECT_EQ(-EIO, stage_cqe_take(ring, cqe, &tuple));
	ASSERT_EQ(1, stage_cqe_view(ring, cqe, &view, 1));
	words_expect(_metadata, &view, PINNED_WORDS, 1);
	stage_close(ctx);
}

TEST_F(reads, a_ring_can_import_before_it_takes)
{
	struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);
	struct stage_map *map = map_with_key(_metadata, ctx);
	struct stage_ring *ring = ring_new(_metadata, ctx, 4);
	const struct stage_cqe *cqe;
	struct stage_tuple *tuple;
	int tries = 0, ret;

	do {
		EXPECT_EQ(1, stage_size(map));
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 1,
					 OPTS(.flags = STAGE_IMPORT_FIRST)));
		ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
		ret = stage_cqe_take(ring, cqe, &tuple);
		stage_ring_cqe_seen(ring);
		tries++;
	} while (ret == -EREMOTE);
	ASSERT_OK(ret);
	EXPECT_EQ(2, tries);
	stage_tuple_release(tuple);
	stage_close(ctx);
}

TEST_F(reads, a_card_that_cannot_share_serves_other_processes_on_the_host)
{
	struct stage_tuple *tuple;
	struct stage_map *map;

	NEEDS_STANDIN();
	standin->cannot_share = true;
	map = map_with_key(_metadata, self->rig.ctx);
	if (variant->remote)
		EXPECT_ERROR(-ENODEV, "cannot share", stage_pop(map, 1, NULL, &tuple));
	stage_tuple_release(
		words_pop(_metadata, map, 1, PINNED_WORDS, variant->remote ? TO_HOST : NULL));
}

TEST_F(reads, to_the_host_needs_no_cuda_in_the_reader)
{
	const size_t sizes[] = { 0, INLINE_WORDS, BOUNCED_WORDS, PINNED_WORDS + 3 };
	struct stage_map *map = WORDS(self->rig.ctx, "m");

	for (int key = 0; key < 4; key++) {
		struct stage_tuple *tuple;

		ASSERT_OK(words_put(map, key, sizes[key], NULL));
		tuple = words_pop(_metadata, map, key, sizes[key], TO_HOST);
		EXPECT_EQ(STAGE_ON_HOST, tuple->tensors[0].device_type);
		EXPECT_EQ(0, tuple->tensors[0].flags);
		stage_tuple_release(tuple);
	}
	EXPECT_EQ(0, gpu_pool_stats(_metadata, self->rig.ctx).in_use);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
	if (standin)
		EXPECT_EQ(0, standin_counts().main_thread_calls);
}

TEST_F(reads, the_end_of_a_stream_does_not_pass_a_copy_to_the_host)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 4);
	const struct stage_cqe *cqe;
	struct stage_tensor view;

	NEEDS_STANDIN();
	ASSERT_OK(stage_finish(map));
	copies_hold();
	for (int tag = 1; tag <= 2; tag++)
		ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, tag), map, TO_HOST));
	ASSERT_OK(stage_ring_submit(ring));
	WAIT_UNTIL(standin->waiting);
	ASSERT_OK(stage_clear(map));
	EXPECT_EQ(1, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	EXPECT_NULL(stage_ring_peek_cqe(ring));
	copies_resume();
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
	ASSERT_EQ(1, stage_cqe_view(ring, cqe, &view, 1));
	words_expect(_metadata, &view, PINNED_WORDS, 1);
	EXPECT_CQE(ring, 1, 0);
	EXPECT_CQE(ring, 2, -EPIPE);
}

TEST_F(reads, a_failed_copy_to_the_host_gives_a_lease_back)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	struct stage_tuple *tuple;

	NEEDS_STANDIN();
	driver_fail("cuMemcpyDtoHAsync", CUDA_ERROR_UNKNOWN, 0, 2);
	EXPECT_ERROR(-EIO, "cannot copy key 1", stage_get(map, 1, TO_HOST, &tuple));
	EXPECT_EQ(-EIO, stage_lease(map, 1, TO_HOST, &tuple));
	stage_tuple_release(words_pop(_metadata, map, 1, PINNED_WORDS, TO_HOST));
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(reads, a_pop_whose_copy_to_the_host_fails_keeps_its_tuple)
{
	const char *calls[] = { "cuMemcpyDtoHAsync", "cuEventRecord", "cuEventSynchronize" };
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *map = WORDS(ctx, "m", .nr_fields = 2, .capacity = 2);
	struct stage_tuple *tuple;

	NEEDS_STANDIN();
	for (int key = 2; key > 0; key--) {
		ASSERT_OK(words_put(map, key, PINNED_WORDS, OPTS(STAGE_FIELDS(0))));
		ASSERT_OK(words_put(map, key, INLINE_WORDS, OPTS(STAGE_FIELDS(1))));
	}
	ASSERT_OK(stage_finish(map));
	for (int i = 0; i < 3; i++) {
		driver_fail(calls[i], CUDA_ERROR_UNKNOWN, 0, 1);
		EXPECT_ERROR(-EIO, "cannot copy key 2", stage_popitem(map, TO_HOST, &tuple));
		driver_fail(calls[i], CUDA_ERROR_UNKNOWN, 0, 1);
		EXPECT_EQ(-EIO,
			  stage_pop(map, 2, OPTS(STAGE_FIELDS(1), .flags = STAGE_TO_HOST), &tuple));
	}
	EXPECT_EQ(0, map_stats(_metadata, map).pops);
	for (int key = 2; key > 0; key--) {
		ASSERT_OK(stage_popitem(map, NOWAIT, &tuple));
		EXPECT_EQ(key, tuple->key);
		EXPECT_EQ(STAGE_ON_CUDA, tuple->tensors[1].device_type);
		EXPECT_EQ(0, tuple->tensors[0].flags);
		words_expect(_metadata, &tuple->tensors[0], PINNED_WORDS, key);
		words_expect(_metadata, &tuple->tensors[1], INLINE_WORDS, key);
		stage_tuple_release(tuple);
	}
	EXPECT_EQ(0, map_stats(_metadata, map).bytes);
	EXPECT_EQ(0, pool_stats(_metadata, ctx).in_use);
	EXPECT_EQ(0, gpu_pool_stats(_metadata, ctx).in_use);
}

TEST_F(reads, a_clear_drops_the_tuple_of_a_pop_that_then_fails)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 4);

	NEEDS_STANDIN();
	copies_hold();
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 1, TO_HOST));
	ASSERT_OK(stage_ring_submit(ring));
	WAIT_UNTIL(standin->waiting);
	ASSERT_OK(stage_clear(map));
	standin->fault_in = 1;
	copies_resume();
	EXPECT_CQE(ring, 1, -EIO);
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(0, gpu_pool_stats(_metadata, self->rig.ctx).in_use);
}

/* The client makes no call for it, so the server alone has to put the key back. */
TEST_F(reads, a_read_that_is_given_up_during_its_copy_takes_nothing)
{
	struct stage_map *map = map_with_key(_metadata, self->rig.ctx);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 4);
	struct stage_tuple *tuple;

	NEEDS_STANDIN();
	for (int leases = 0; leases < 2; leases++) {
		struct stage_sqe *sqe = ring_sqe(_metadata, ring, 1);

		copies_hold();
		ASSERT_OK((leases ? stage_prep_lease : stage_prep_pop)(sqe, map, 1, TO_HOST));
		ASSERT_OK(stage_ring_submit(ring));
		WAIT_UNTIL(standin->waiting);
		ASSERT_EQ(0, stage_ring_give_up(ring, 1, 2));
		WAIT_UNTIL(load_acquire(&ring->mem.header->sq_head) == ring->sq_tail);
		copies_resume();
		EXPECT_CQE(ring, 1, -ECANCELED);
		ring_reap(_metadata, ring);
		ASSERT_EQ(1, stage_size(map));
	}
	ASSERT_OK(stage_lease(map, 1, NOWAIT, &tuple));
	EXPECT_EQ(1, tuple->deliveries);
	EXPECT_EQ(STAGE_ON_CUDA, tuple->tensors[0].device_type);
	words_expect(_metadata, &tuple->tensors[0], PINNED_WORDS, 1);
	stage_tuple_release(tuple);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).buffers);
}

typedef int read_call(struct stage_map *map, int64_t key, const struct stage_opts *opts,
		      struct stage_tuple **tuplep);

static void die_during_copy(TH_CASE, const struct rig *rig, read_call *read)
{
	pid_t child = child_fork(_metadata);
	struct stage_ctx *ctx = rig->ctx;
	struct stage_tuple *tuple;

	if (!child) {
		struct stage_map *map = map_with_key(_metadata, rig_connect(_metadata, rig));

		copies_hold();
		read(map, 1, TO_HOST, &tuple);
		child_exit();
	}
	WAIT_UNTIL(standin->waiting);
	child_kill(_metadata, child);
	WAIT_UNTIL(server_stats(_metadata, ctx).clients == 1U + !!rig->server);
	EXPECT_EQ(1, pool_stats(_metadata, ctx).buffers);
	copies_resume();
	stage_tuple_release(words_pop(_metadata, WORDS(ctx, "m"), 1, PINNED_WORDS, TO_HOST));
	EXPECT_EQ(0, pool_stats(_metadata, ctx).in_use);
	EXPECT_EQ(0, gpu_pool_stats(_metadata, ctx).in_use);
}

TEST_F(reads, a_reader_may_die_during_the_copy_of_its_lease)
{
	NEEDS_STANDIN();
	die_during_copy(_metadata, &self->rig, stage_lease);
}

TEST_F(reads, a_reader_may_die_during_the_copy_of_its_pop)
{
	NEEDS_STANDIN();
	die_during_copy(_metadata, &self->rig, stage_pop);
}

TEST_F(reads, the_server_waits_for_its_copies_when_it_ends)
{
	struct stage_ctx *ctx;
	struct stage_ring *ring;
	struct stage_map *map;
	pid_t child;

	NEEDS_STANDIN();
	child = child_fork(_metadata);
	if (child) {
		WAIT_UNTIL(standin->waiting);
		rig_close(_metadata, &self->rig);
		child_wait(_metadata, child);
		return;
	}
	ctx = rig_connect(_metadata, &self->rig);
	map = WORDS(ctx, "m");
	ring = ring_new(_metadata, ctx, 4);
	copies_hold();
	words_submit(_metadata, ring, map, 1, PINNED_WORDS, NULL);
	EXPECT_EQ(-ECONNRESET, stage_ring_submit_and_wait(ring, 1, 0));
	copies_resume();
	child_exit();
}

TEST_HARNESS_MAIN
