/* A context's shared memory as both sides see it. <stage/uapi.h> gives its protocols. */
#pragma once

#include <stage/uapi.h>

#include "core/util.h"

struct ctx_mem {
	struct stage_ctx_header header;
	uint32_t links[STAGE_MAX_REFS + 1];
};

/* How much of it is used while no reference is above @top_ref. */
static inline size_t ctx_mem_size(uint32_t top_ref)
{
	return offsetof(struct ctx_mem, links) +
	       (min_u64(top_ref, STAGE_MAX_REFS) + 1) * sizeof(uint32_t);
}

/* The size of the shelved buffers that serve a request for @size: at most a quarter more. */
static inline uint64_t shelf_size(uint64_t size)
{
	return size <= 256 ? align_up(size ?: 1, 64) : align_up(size, BIT(log2_u64(size) - 2));
}
