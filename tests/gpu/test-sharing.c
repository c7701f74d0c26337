/* A process in which other code uses CUDA too: with its own copies, streams and captures. */
#include "client/context.h"
#include "gpu/gpu-rig.h"
#include "server/gpu/job.h"
#include "server/sched/lock.h"

#define MIB	  (1 << 20)
#define MIB_WORDS (MIB / 4)

RIG_FIXTURE_WITH(sharing, gpu_rig_open, gpu_rig_close, .pool_limit = 1024 * MIB);

static struct stage_tensor on_card(CUdeviceptr address, const int64_t *nr, void *stream)
{
	return (struct stage_tensor){ .data = (void *)(uintptr_t)address,
				      .shape = nr,
				      .nbytes = *nr * 4,
				      .ndim = 1,
				      .dtype = STAGE_UINT32,
				      .device_type = STAGE_ON_CUDA,
				      .stream = stream };
}

static void expect_on_card(TH_CASE, CUdeviceptr address, int64_t nr, uint32_t seed)
{
	const struct stage_tensor tensor = on_card(address, &nr, NULL);

	ASSERT_CUDA(cuStreamSynchronize(side_stream(_metadata, 0)));
	words_expect(_metadata, &tensor, nr, seed);
}

static struct stage_buf *pool_buffer(TH_CASE, struct stage_ctx *ctx, size_t size)
{
	struct stage_buf *buf = NULL;

	ASSERT_OK(stage_buf_alloc(ctx, size, NULL, &buf));
	return buf;
}

/* Puts the start of @buf, and pops it from the card. */
static struct stage_tuple *through_card(TH_CASE, struct stage_map *map, struct stage_buf *buf,
					int64_t nr)
{
	const struct stage_tensor tensor = { stage_buf_data(buf), buf, &nr, .ndim = 1,
					     .dtype = STAGE_UINT32 };
	struct stage_tuple *tuple = NULL;

	ASSERT_OK(stage_put(map, 0, &tensor, 1, NULL));
	ASSERT_OK(stage_pop(map, 0, NULL, &tuple));
	return tuple;
}

/* As a trainer does, which does not wait for its kernel. */
static void queue_step(TH_CASE, struct stage_tuple *batch, uint64_t nanoseconds)
{
	CUstream stream = side_stream(_metadata, 0);

	ASSERT_OK(stage_buf_record_stream(batch->tensors[0].buf, stream));
	stream_hold(_metadata, stream, nanoseconds);
	stage_tuple_release(batch);
}

TEST_F(sharing, the_applications_copies_from_the_pool_are_ordinary)
{
	struct stage_buf *buf = pool_buffer(_metadata, self->rig.ctx, 2 * MIB);
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	CUdeviceptr target = side_words(_metadata, 0, 2 * MIB_WORDS, 0);
	CUstream stream = side_stream(_metadata, 0);
	uint32_t *words = stage_buf_data(buf);

	words_fill(words, 2 * MIB_WORDS, 7);
	stage_tuple_release(through_card(_metadata, map, buf, MIB_WORDS));

	/* A copy of pageable memory has read it when it returns, and may span any of it. */
	stream_hold(_metadata, stream, LONG_KERNEL);
	ASSERT_CUDA(cuMemcpyHtoDAsync(target, words, MIB, stream));
	words_fill(words, 2 * MIB_WORDS, 9);
	expect_on_card(_metadata, target, MIB_WORDS, 7);
	EXPECT_EQ(CUDA_SUCCESS, cuMemcpyHtoDAsync(target, words, 2 * MIB, stream));
	expect_on_card(_metadata, target, 2 * MIB_WORDS, 9);
	stage_buf_release(buf);
}

static void end_capture_and_launch(TH_CASE, CUstream stream)
{
	CUgraphExec executable;
	CUgraph graph;

	ASSERT_CUDA(cuStreamEndCapture(stream, &graph));
	ASSERT_CUDA(cuGraphInstantiate(&executable, graph, 0));
	ASSERT_CUDA(cuGraphLaunch(executable, stream));
	ASSERT_CUDA(cuGraphExecDestroy(executable));
	ASSERT_CUDA(cuGraphDestroy(graph));
}

TEST_F(sharing, a_capture_outlasts_puts_reads_and_releases)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	CUdeviceptr source = side_words(_metadata, 0, MIB_WORDS, 5);
	CUdeviceptr target = side_words(_metadata, 0, MIB_WORDS, 6);
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
	CUstream stream = side_stream(_metadata, 0);
	struct stage_tuple *tuple;

	ASSERT_CUDA(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
	ASSERT_CUDA(cuMemcpyDtoDAsync(target, source, MIB, stream));
	ASSERT_OK(words_put(map, 1, PINNED_WORDS, NULL));
	ASSERT_OK(stage_get(map, 1, NULL, &tuple));
	ASSERT_OK(stage_buf_record_stream(tuple->tensors[0].buf, NULL));
	stage_tuple_release(tuple);
	stage_tuple_release(words_pop(_metadata, map, 1, PINNED_WORDS, TO_HOST));
	WAIT_UNTIL(!gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	end_capture_and_launch(_metadata, stream);
	expect_on_card(_metadata, target, MIB_WORDS, 5);
	ASSERT_CUDA(cuThreadExchangeStreamCaptureMode(&mode));
	EXPECT_EQ(CU_STREAM_CAPTURE_MODE_GLOBAL, mode);
}

TEST_F(sharing, nothing_is_recorded_on_a_capturing_stream)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	CUdeviceptr result = side_words(_metadata, 0, MIB_WORDS, 6);
	CUdeviceptr spare = side_words(_metadata, 0, MIB_WORDS, 6);
	CUstream stream = side_stream(_metadata, 0);
	const struct stage_tensor unfinished = on_card(spare, &(int64_t){ MIB_WORDS }, stream);
	struct stage_tuple *tuple;

	ASSERT_OK(words_put(map, 1, MIB_WORDS, NULL));
	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	side_hold(_metadata);
	ASSERT_CUDA(cuMemcpyDtoDAsync(result, (uintptr_t)tuple->tensors[0].data, MIB, stream));
	ASSERT_CUDA(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
	ASSERT_CUDA(cuMemcpyDtoDAsync(spare, result, MIB, stream));
	ASSERT_OK(stage_buf_record_stream(tuple->tensors[0].buf, stream));
	stage_tuple_release(tuple);
	EXPECT_ERROR(-EINVAL, "capture", stage_put(map, 2, &unfinished, 1, NULL));
	end_capture_and_launch(_metadata, stream);

	/* What was queued before the capture still keeps the memory. */
	for (int key = 2; key < 20; key++) {
		ASSERT_OK(words_put(map, key, BOUNCED_WORDS, NULL));
		stage_tuple_release(words_pop(_metadata, map, key, BOUNCED_WORDS, TO_HOST));
	}
	EXPECT_EQ(1, gpu_pool_stats(_metadata, self->rig.ctx).buffers);
	side_resume();
	expect_on_card(_metadata, spare, MIB_WORDS, 1);
	WAIT_UNTIL(!gpu_pool_stats(_metadata, self->rig.ctx).buffers);
}

TEST_F(sharing, a_put_never_waits_for_the_end_of_its_own_threads_capture)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	CUstream stream = side_stream(_metadata, 0);
	struct stage_tuple *tuple;
	struct stage_buf *copy;
	CUgraph graph;

	ASSERT_OK(words_put(map, 1, MIB_WORDS, NULL));
	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	ASSERT_OK(stage_buf_record_foreign_stream(tuple->tensors[0].buf, stream));
	ASSERT_CUDA(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
	EXPECT_ERROR(-EINVAL, "capture", stage_put(map, 1, tuple->tensors, 1, NULL));
	EXPECT_ERROR(-EINVAL, "capture", stage_buf_copy(tuple->tensors[0].buf, &copy));
	EXPECT_EQ(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cuStreamEndCapture(stream, &graph));
	ASSERT_OK(stage_put(map, 1, tuple->tensors, 1, NULL));
	stage_tuple_release(tuple);
	stage_tuple_release(words_pop(_metadata, map, 1, MIB_WORDS, NULL));
}

TEST_F(sharing, a_consumer_that_runs_ahead_takes_bounded_memory)
{
	struct stage_buf *buf = pool_buffer(_metadata, self->rig.ctx, 4 * MIB);
	struct stage_map *map = WORDS(self->rig.ctx, "m");

	for (int step = 0; step < 32; step++)
		queue_step(_metadata, through_card(_metadata, map, buf, 4 * MIB_WORDS),
			   LONG_KERNEL / 4);
	EXPECT_GE(32 * MIB, gpu_pool_stats(_metadata, self->rig.ctx).resident);
	stage_buf_release(buf);
}

TEST_F(sharing, a_full_card_waits_for_pending_releases)
{
	struct stage_buf *buf;
	struct stage_map *map;

	NEEDS_STANDIN();
	standin->card_memory = 8 * MIB;
	map = WORDS(self->rig.ctx, "m");
	buf = pool_buffer(_metadata, self->rig.ctx, 4 * MIB);
	for (int step = 0; step < 5; step++)
		queue_step(_metadata, through_card(_metadata, map, buf, 4 * MIB_WORDS),
			   LONG_KERNEL);
	EXPECT_EQ(0, gpu_pool_stats(_metadata, self->rig.ctx).refusals);
	stage_buf_release(buf);
}

TEST_F(sharing, a_full_card_waits_for_a_tensor_that_two_readers_release)
{
	struct stage_tuple *got, *popped;
	struct stage_map *map;

	NEEDS_STANDIN();
	standin->card_memory = 8 * MIB;
	map = WORDS(self->rig.ctx, "m");
	for (int step = 0; step < 4; step++) {
		ASSERT_OK(words_put(map, 1, 4 * MIB_WORDS, NULL));
		ASSERT_OK(stage_get(map, 1, NULL, &got));
		ASSERT_OK(stage_pop(map, 1, NULL, &popped));
		queue_step(_metadata, got, LONG_KERNEL);
		queue_step(_metadata, popped, LONG_KERNEL);
	}
	EXPECT_EQ(0, gpu_pool_stats(_metadata, self->rig.ctx).refusals);
}

TEST_F(sharing, a_put_waits_for_the_streams_that_its_buffer_was_recorded_on)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m");
	CUdeviceptr update = side_words(_metadata, 0, MIB_WORDS, 2);
	CUstream stream = side_stream(_metadata, 0);
	struct stage_tuple *tuple;

	ASSERT_OK(words_put(map, 1, MIB_WORDS, NULL));
	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	ASSERT_OK(stage_buf_record_stream(tuple->tensors[0].buf, stream));
	stream_hold(_metadata, stream, LONG_KERNEL);
	ASSERT_CUDA(cuMemcpyDtoDAsync((uintptr_t)tuple->tensors[0].data, update, MIB, stream));
	ASSERT_OK(stage_put(map, 2, tuple->tensors, 1, NULL));
	stage_tuple_release(tuple);
	stage_tuple_release(words_pop(_metadata, map, 2, MIB_WORDS, NULL));
}

TEST_F(sharing, batches_of_many_sizes_are_pinned_in_few_steps)
{
	struct stage_buf *window[4] = { NULL };
	struct stage_map *map;

	NEEDS_STANDIN();
	map = WORDS(self->rig.ctx, "m");
	for (int batch = 0; batch < 40; batch++) {
		int64_t nr = MIB_WORDS + batch * 7919 * 101 % (7 * MIB_WORDS);
		struct stage_buf **slot = &window[batch % 4];

		stage_buf_release(*slot);
		*slot = pool_buffer(_metadata, self->rig.ctx, nr * 4);
		stage_tuple_release(through_card(_metadata, map, *slot, nr));
	}
	EXPECT_GE(6, (int)standin->registrations);
	for (int i = 0; i < 4; i++)
		stage_buf_release(window[i]);
}

TEST_F(sharing, pinning_is_tried_again_after_a_failure)
{
	struct stage_map *map;

	NEEDS_STANDIN();
	map = WORDS(self->rig.ctx, "m");
	driver_fail("cuMemHostRegister", CUDA_ERROR_OUT_OF_MEMORY, 0, 1);
	for (int key = 0; key < 16; key++) {
		ASSERT_OK(words_put(map, key, PINNED_WORDS, NULL));
		stage_tuple_release(words_pop(_metadata, map, key, PINNED_WORDS, NULL));
	}
	EXPECT_EQ(0, (int)standin->fail_times);
	EXPECT_LT(0, (long long)standin->pinned_bytes);
}

TEST_F(sharing, a_copy_from_the_card_is_not_waited_for_in_steps)
{
	struct stage_map *map = WORDS(self->rig.ctx, "m", .device = "cpu");
	const int64_t nr = 16 * MIB_WORDS;
	const struct stage_tensor tensor =
		on_card(side_words(_metadata, 0, nr, 1), &nr, STAGE_NO_STREAM);
	int waits = standin ? standin->waits : 0;

	/* Nor does it wait for the whole card. */
	side_hold(_metadata);
	ASSERT_OK(stage_put(map, 1, &tensor, 1, NULL));
	if (standin)
		EXPECT_GE(2, standin->waits - waits);
	stage_tuple_release(words_pop(_metadata, map, 1, nr, NULL));
}

static void set_flag(void *flag)
{
	*(atomic_int *)flag = 1;
}

TEST_F(sharing, a_held_stream_holds_up_no_host_function)
{
	atomic_int ran = 0;

	side_hold(_metadata);
	for (int i = 0; i < 100; i++) {
		ASSERT_CUDA(cuLaunchHostFunc(CU_STREAM_PER_THREAD, set_flag, &ran));
		ASSERT_CUDA(cuStreamSynchronize(CU_STREAM_PER_THREAD));
		EXPECT_EQ(1, atomic_exchange(&ran, 0));
	}
}

TEST(a_map_keeps_its_pins_and_segments_however_long_it_is_idle)
{
	struct server *server;
	struct stage_map *map;
	struct rig rig;
	int stalls;

	gpu_rig_open(_metadata, &rig, false, NULL);
	server = rig.ctx->conn->server;
	map = WORDS(rig.ctx, "m");
	ASSERT_OK(words_put(map, 1, PINNED_WORDS, NULL));
	ASSERT_OK(stage_clear(map));
	stalls = standin ? standin->stalls : 0;
	server_lock(server);
	for (int second = 0; second < 3600; second++)
		gpus_tick(server->gpus);
	EXPECT_FALSE(server->gpus->must_unpin);
	server_unlock(server);

	/* A trim would have been queued ahead of this copy. */
	ASSERT_OK(words_put(map, 1, BOUNCED_WORDS, NULL));
	if (standin)
		EXPECT_EQ(stalls, (int)standin->stalls);
	gpu_rig_close(_metadata, &rig);
}

TEST_HARNESS_MAIN
