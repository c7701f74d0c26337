/* What the GPU tests share. They run on the stand-in or on a driver, whichever the loader finds. */
#pragma once

#include <cuda.h>

#include "gpu/standin/standin.h"
#include "support/rig.h"

#define ASSERT_CUDA(call) ASSERT_EQ(CUDA_SUCCESS, call)

/* Sizes in words, which take each of the three ways from a producer to the card. */
#define INLINE_WORDS  16
#define BOUNCED_WORDS 4096
#define PINNED_WORDS  (1 << 18)

/* A kernel that lasts long enough to lose any race that the library leaves open. */
#define LONG_KERNEL (100 * STAGE_MSEC)

/* NULL on a real driver. */
extern struct standin *standin;

#define NEEDS_STANDIN()                                                \
	do {                                                           \
		if (!standin)                                          \
			SKIP(return, "it steers the stand-in driver"); \
	} while (0)

/* The first comes before any fork or use of CUDA. The second checks that nothing has leaked. */
void cuda_begin(void);
void cuda_end(TH_CASE);

/* As rig_open() and rig_close(), between those two. */
void gpu_rig_open(TH_CASE, struct rig *rig, bool remote, const struct stage_open_opts *opts);
void gpu_rig_close(TH_CASE, struct rig *rig);
#define GPU_FIXTURE(name) RIG_FIXTURE_WITH(name, gpu_rig_open, gpu_rig_close)

/* Steering the stand-in. copies_resume() is harmless on a driver. */
void copies_hold(void);
void copies_resume(void);
/* After @skip calls of @call, the next @times give @result. */
void driver_fail(const char *call, CUresult result, int skip, int times);

/* The test's own stream on one card, whose context becomes current. cuda_end() closes it. */
CUstream side_stream(TH_CASE, int ordinal);
/*
 * Queues a kernel on a stream of card 0 that runs until side_resume(), or for @nanoseconds unless
 * that is 0. Calls that synchronise, as those that pin or map memory, wait for it too.
 */
void stream_hold(TH_CASE, CUstream stream, uint64_t nanoseconds);
/* Holds the side stream of card 0. */
void side_hold(TH_CASE);
void side_resume(void);
/* Device memory that holds pattern @seed, and lasts until cuda_end(). */
CUdeviceptr side_words(TH_CASE, int ordinal, size_t nr, uint32_t seed);

/* Opens a map of uint32 fields. @desc gives the rest; by default one field, on GPU:0. */
int words_try_open(struct stage_ctx *ctx, const char *name, struct stage_map_desc desc,
		   struct stage_map **mapp);
struct stage_map *words_open(TH_CASE, struct stage_ctx *ctx, const char *name,
			     struct stage_map_desc desc);
#define WORDS(ctx, name, ...) \
	words_open(_metadata, ctx, name, (struct stage_map_desc){ __VA_ARGS__ })

/* Each seed gives a pattern of its own. */
void words_fill(uint32_t *words, size_t nr, uint32_t seed);
/* Puts the pattern of @key, from ordinary memory. On a ring, @key is the user_data too. */
int words_put(struct stage_map *map, int64_t key, size_t nr, const struct stage_opts *opts);
void words_submit(TH_CASE, struct stage_ring *ring, struct stage_map *map, int64_t key, size_t nr,
		  const struct stage_opts *opts);
/* Checks a tensor on the host or on a card. */
void words_expect(TH_CASE, const struct stage_tensor *tensor, size_t nr, uint32_t seed);
/* Pops a key's one field and checks it. */
struct stage_tuple *words_pop(TH_CASE, struct stage_map *map, int64_t key, size_t nr,
			      const struct stage_opts *opts);

#define TO_HOST OPTS(.flags = STAGE_TO_HOST)

struct stage_pool_stats gpu_pool_stats(TH_CASE, struct stage_ctx *ctx);
int gpu_count(TH_CASE, struct stage_ctx *ctx);
