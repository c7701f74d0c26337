/* Tuples of a checksum and a payload. The key decides the payload's size and its words. */
#pragma once

#include "support/process.h"

struct stage_map *parcels_open(TH_CASE, struct stage_ctx *ctx);
/* From 0 to 1 MiB, in the ring, copied or in place. Returns as stage_put(). */
int parcel_put(struct stage_ctx *ctx, struct stage_map *map, int64_t key);
void parcel_check(TH_CASE, const struct stage_tuple *tuple);
/* Puts @nr parcels and pops each again: the work of a client that nothing else may disturb. */
void parcels_pass(TH_CASE, struct stage_ctx *ctx, unsigned int nr);

/* A buffer with every byte set to @byte, and the check that it is still so. */
struct stage_buf *painted_buf(TH_CASE, struct stage_ctx *ctx, size_t size, int byte);
bool is_painted(const void *data, size_t size, int byte);
/* The whole of a buffer as a vector of int64. It lasts until the block ends. */
#define BUF_TENSOR(buffer)                                                        \
	((struct stage_tensor){ .data = stage_buf_data(buffer),                   \
				.buf = (buffer),                                  \
				STAGE_SHAPE((int64_t)stage_buf_size(buffer) / 8), \
				.dtype = STAGE_INT64 })
