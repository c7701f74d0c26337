/* A kernel checksums each batch on a side stream, while a forked producer stages the next ones. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "gpu/gpu-rig.h"

#define BATCHES 48

GPU_FIXTURE(kernel);

static uint64_t checksum_of(uint32_t seed)
{
	static uint32_t words[PINNED_WORDS];
	uint64_t sum = 0;

	words_fill(words, PINNED_WORDS, seed);
	for (uint64_t i = 0; i < PINNED_WORDS; i++)
		sum += words[i] * (i + 1);
	return sum;
}

static CUmodule load_module(TH_CASE)
{
	char *program = realpath("/proc/self/exe", NULL), path[PATH_MAX];
	CUmodule module;

	ASSERT_TRUE(program);
	*strrchr(program, '/') = '\0';
	snprintf(path, sizeof(path), "%s/checksum.fatbin", program);
	free(program);
	ASSERT_CUDA(cuModuleLoad(&module, path));
	return module;
}

static void produce(TH_CASE, const struct rig *rig)
{
	struct stage_map *map = WORDS(rig_connect(_metadata, rig), "m", .capacity = 2);

	for (int key = 0; key < BATCHES; key++)
		ASSERT_OK(words_put(map, key, PINNED_WORDS, NULL));
	child_exit();
}

/* Each batch is released with its kernel still queued, and nothing here waits for the stream. */
static void consume(TH_CASE, struct stage_map *map, CUfunction kernel, CUdeviceptr sums)
{
	CUstream stream = side_stream(_metadata, 0);

	for (int key = 0; key < BATCHES; key++, sums += sizeof(uint64_t)) {
		uint64_t nr = PINNED_WORDS;
		struct stage_tuple *tuple;

		ASSERT_OK(stage_pop(map, key, NULL, &tuple));
		ASSERT_OK(stage_buf_record_stream(tuple->tensors[0].buf, stream));
		/* So that memory which was reused too early has been overwritten by then. */
		stream_hold(_metadata, stream, LONG_KERNEL / 10);
		ASSERT_CUDA(cuLaunchKernel(kernel, 64, 1, 1, 256, 1, 1, 0, stream,
					   (void *[]){ &tuple->tensors[0].data, &nr, &sums },
					   NULL));
		stage_tuple_release(tuple);
	}
}

TEST_F(kernel, checksums_batches_while_more_are_staged)
{
	pid_t producer = child_fork(_metadata);
	uint64_t sums[BATCHES] = { 0 };
	CUdeviceptr device_sums;
	CUfunction kernel;
	CUmodule module;
	CUstream stream;

	if (!producer)
		produce(_metadata, &self->rig);
	stream = side_stream(_metadata, 0);
	module = load_module(_metadata);
	ASSERT_CUDA(cuModuleGetFunction(&kernel, module, "checksum"));
	device_sums = side_words(_metadata, 0, 2 * BATCHES, 0);
	ASSERT_CUDA(cuMemcpyHtoDAsync(device_sums, sums, sizeof(sums), stream));
	consume(_metadata, WORDS(self->rig.ctx, "m", .capacity = 2), kernel, device_sums);
	ASSERT_CUDA(cuMemcpyDtoHAsync(sums, device_sums, sizeof(sums), stream));
	ASSERT_CUDA(cuStreamSynchronize(stream));
	for (int key = 0; key < BATCHES; key++)
		EXPECT_EQ(checksum_of(key), sums[key]);
	child_wait(_metadata, producer);
	ASSERT_CUDA(cuModuleUnload(module));
	WAIT_UNTIL(!gpu_pool_stats(_metadata, self->rig.ctx).buffers);
}

TEST_HARNESS_MAIN
