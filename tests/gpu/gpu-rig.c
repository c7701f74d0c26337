#include "gpu/gpu-rig.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_SIDES	2
#define MAX_ALLOCATIONS 4

/* The longest that a stream is held, so that a failed test does not leave a card spinning. */
#define HOLD_LIMIT (40 * STAGE_SEC)

/*
 * A kernel that runs until *gate is set, or for so many nanoseconds. A host function may not wait
 * like that. It is PTX so that the tests need no nvcc.
 */
static const char hold_ptx[] = ".version 7.0\n"
			       ".target sm_52\n"
			       ".address_size 64\n"
			       ".visible .entry hold(.param .u64 gate, .param .u64 limit) {\n"
			       "	.reg .pred %shut, %again;\n"
			       "	.reg .u32 %word;\n"
			       "	.reg .u64 %address, %end, %now;\n"
			       "	ld.param.u64 %address, [gate];\n"
			       "	ld.param.u64 %end, [limit];\n"
			       "	mov.u64 %now, %globaltimer;\n"
			       "	add.u64 %end, %end, %now;\n"
			       "look:	ld.volatile.global.u32 %word, [%address];\n"
			       "	mov.u64 %now, %globaltimer;\n"
			       "	setp.eq.u32 %shut, %word, 0;\n"
			       "	setp.lt.and.u64 %again, %now, %end, %shut;\n"
			       "	@%again bra look;\n"
			       "	ret;\n"
			       "}\n";

struct standin *standin;

static struct side {
	CUcontext context;
	CUstream stream;
	CUmodule module;
	CUfunction hold;
	atomic_int *gate; /* pinned */
	CUdeviceptr allocations[MAX_ALLOCATIONS];
	int nr_allocations;
} sides[MAX_SIDES];

static bool has_context;

void cuda_begin(void)
{
	standin = standin_reset ? standin_reset() : NULL;
}

static void make_current(TH_CASE, CUcontext context)
{
	if (has_context)
		ASSERT_CUDA(cuCtxPopCurrent(&(CUcontext){ NULL }));
	has_context = context;
	if (context)
		ASSERT_CUDA(cuCtxPushCurrent(context));
}

void cuda_end(TH_CASE)
{
	side_resume();
	for (int ordinal = 0; ordinal < MAX_SIDES; ordinal++) {
		struct side *side = &sides[ordinal];

		if (!side->context)
			continue;
		make_current(_metadata, side->context);
		cuCtxSynchronize();
		cuStreamDestroy(side->stream);
		cuModuleUnload(side->module);
		cuMemFreeHost(side->gate);
		while (side->nr_allocations)
			cuMemFree(side->allocations[--side->nr_allocations]);
		make_current(_metadata, NULL);
		ASSERT_CUDA(cuDevicePrimaryCtxRelease(ordinal));
	}
	if (!standin || th_failed(_metadata))
		return;
	/* A release that waits for a stream ends on a thread of the library's. */
	WAIT_UNTIL(!standin_counts().objects);
	EXPECT_EQ(0, (int)standin->violations);
}

void gpu_rig_open(TH_CASE, struct rig *rig, bool remote, const struct stage_open_opts *opts)
{
	cuda_begin();
	rig_open(_metadata, rig, remote, opts);
}

void gpu_rig_close(TH_CASE, struct rig *rig)
{
	copies_resume();
	side_resume();
	rig_close(_metadata, rig);
	cuda_end(_metadata);
}

void copies_hold(void)
{
	standin->permits = 0;
}

void copies_resume(void)
{
	if (standin)
		standin->permits = STANDIN_UNLIMITED;
}

void driver_fail(const char *call, CUresult result, int skip, int times)
{
	snprintf(standin->fail_call, sizeof(standin->fail_call), "%s", call);
	standin->fail_result = result;
	standin->fail_skip = skip;
	standin->fail_times = times;
}

CUstream side_stream(TH_CASE, int ordinal)
{
	struct side *side = &sides[ordinal];

	if (!side->context) {
		ASSERT_CUDA(cuInit(0));
		ASSERT_CUDA(cuDevicePrimaryCtxRetain(&side->context, ordinal));
	}
	make_current(_metadata, side->context);
	if (side->stream)
		return side->stream;
	ASSERT_CUDA(cuStreamCreate(&side->stream, CU_STREAM_NON_BLOCKING));
	ASSERT_CUDA(cuModuleLoadData(&side->module, hold_ptx));
	ASSERT_CUDA(cuModuleGetFunction(&side->hold, side->module, "hold"));
	ASSERT_CUDA(cuMemHostAlloc((void **)&side->gate, sizeof(*side->gate),
				   CU_MEMHOSTALLOC_DEVICEMAP));
	return side->stream;
}

void stream_hold(TH_CASE, CUstream stream, uint64_t nanoseconds)
{
	struct side *side = &sides[0];

	side_stream(_metadata, 0);
	*side->gate = 0;
	nanoseconds = nanoseconds ?: HOLD_LIMIT;
	ASSERT_CUDA(cuLaunchKernel(side->hold, 1, 1, 1, 1, 1, 1, 0, stream,
				   (void *[]){ &side->gate, &nanoseconds }, NULL));
}

void side_hold(TH_CASE)
{
	stream_hold(_metadata, side_stream(_metadata, 0), 0);
}

void side_resume(void)
{
	if (sides[0].gate)
		*sides[0].gate = 1;
}

void words_fill(uint32_t *words, size_t nr, uint32_t seed)
{
	for (size_t i = 0; i < nr; i++)
		words[i] = (seed + 1) * 2654435761U + (uint32_t)i;
}

static uint32_t *words_new(size_t nr, uint32_t seed)
{
	uint32_t *words = calloc(nr + 1, sizeof(*words));

	if (!words)
		abort();
	words_fill(words, nr, seed);
	return words;
}

CUdeviceptr side_words(TH_CASE, int ordinal, size_t nr, uint32_t seed)
{
	CUstream stream = side_stream(_metadata, ordinal);
	struct side *side = &sides[ordinal];
	CUdeviceptr *address = &side->allocations[side->nr_allocations++];
	uint32_t *words;

	ASSERT_GE(MAX_ALLOCATIONS, side->nr_allocations);
	ASSERT_CUDA(cuMemAlloc(address, nr * sizeof(*words)));
	words = words_new(nr, seed);
	EXPECT_EQ(CUDA_SUCCESS, cuMemcpyHtoDAsync(*address, words, nr * sizeof(*words), stream) ?:
					cuStreamSynchronize(stream));
	free(words);
	return *address;
}

int words_try_open(struct stage_ctx *ctx, const char *name, struct stage_map_desc desc,
		   struct stage_map **mapp)
{
	static const struct stage_field fields[] = { { .dtype = STAGE_UINT32 },
						     { .dtype = STAGE_UINT32 } };

	desc.size = sizeof(desc);
	desc.fields = desc.fields ?: fields;
	desc.nr_fields = desc.nr_fields ?: 1;
	desc.device = desc.device ?: "GPU:0";
	return stage_map_open(ctx, name, &desc, NULL, mapp);
}

struct stage_map *words_open(TH_CASE, struct stage_ctx *ctx, const char *name,
			     struct stage_map_desc desc)
{
	struct stage_map *map = NULL;

	ASSERT_OK(words_try_open(ctx, name, desc, &map));
	return map;
}

#define WORDS_OF(key, nr) \
	((struct stage_tensor){ words_new(nr, key), STAGE_SHAPE(nr), .dtype = STAGE_UINT32 })

int words_put(struct stage_map *map, int64_t key, size_t nr, const struct stage_opts *opts)
{
	struct stage_tensor tensor = WORDS_OF(key, nr);
	int ret = stage_put(map, key, &tensor, 1, opts);

	free(tensor.data);
	return ret;
}

void words_submit(TH_CASE, struct stage_ring *ring, struct stage_map *map, int64_t key, size_t nr,
		  const struct stage_opts *opts)
{
	struct stage_tensor tensor = WORDS_OF(key, nr);
	int ret = stage_prep_put(ring_sqe(_metadata, ring, key), map, key, &tensor, 1, opts);

	free(tensor.data);
	ASSERT_OK(ret);
	ASSERT_OK(stage_ring_submit(ring));
}

void words_expect(TH_CASE, const struct stage_tensor *tensor, size_t nr, uint32_t seed)
{
	size_t size = nr * sizeof(uint32_t);
	uint32_t *wanted, *seen;

	ASSERT_EQ(size, tensor->nbytes);
	ASSERT_EQ(nr, tensor->shape[0]);
	wanted = words_new(nr, seed);
	seen = words_new(nr, ~seed);
	if (tensor->device_type == STAGE_ON_HOST) {
		memcpy(seen, tensor->data, size);
	} else if (size) {
		/* On the default stream, which a held side stream does not hold up. */
		side_stream(_metadata, tensor->device_id);
		EXPECT_EQ(CUDA_SUCCESS,
			  cuMemcpyDtoHAsync(seen, (uintptr_t)tensor->data, size, NULL) ?:
				  cuStreamSynchronize(NULL));
	}
	EXPECT_EQ(0, memcmp(wanted, seen, size))
	{
		TH_LOG("the %zu words are not pattern %u", nr, seed);
	}
	free(wanted);
	free(seen);
}

struct stage_tuple *words_pop(TH_CASE, struct stage_map *map, int64_t key, size_t nr,
			      const struct stage_opts *opts)
{
	struct stage_tuple *tuple;

	ASSERT_OK(stage_pop(map, key, opts, &tuple));
	words_expect(_metadata, &tuple->tensors[0], nr, key);
	return tuple;
}

struct stage_pool_stats gpu_pool_stats(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_pool_stats stats = { sizeof(stats) };
	uint64_t cursor = 0;

	while (!stats.id)
		ASSERT_EQ(1, stage_next_pool(ctx, &cursor, &stats));
	return stats;
}

int gpu_count(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_device_stats stats = { sizeof(stats) };
	uint64_t cursor = 0;
	int nr = 0;

	while (stage_next_device(ctx, &cursor, &stats) > 0)
		nr += stats.cuda_ordinal >= 0;
	return nr;
}
