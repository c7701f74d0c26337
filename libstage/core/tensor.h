/* Dtypes and shapes: the checks and sizes that client and server share. */
#pragma once

#include <stage/tensor.h>
#include <string.h>

#include "core/util.h"

struct dtype_info {
	const char *name;
	uint8_t size; /* of an element; for a string, of its offset */
	uint8_t align;
};

#define NR_DTYPES (STAGE_STRING + 1)
extern __internal const struct dtype_info dtype_infos[NR_DTYPES];

static inline bool dtype_valid(uint32_t dtype)
{
	return dtype && dtype < NR_DTYPES;
}

/* Whether the elements of @dtype have a fixed size. */
static inline bool dtype_is_fixed(uint32_t dtype)
{
	return dtype - 1 < STAGE_STRING - 1;
}

int tensor_check_slowly(uint32_t dtype, const int64_t *shape, uint32_t ndim, uint64_t *nbytes);

/*
 * Checks a dtype and a shape, and that they agree with *@nbytes, which is set if it is 0 and the
 * dtype has a fixed size. 0, -EINVAL or -E2BIG.
 */
static inline int tensor_check(uint32_t dtype, const int64_t *shape, uint32_t ndim,
			       uint64_t *nbytes)
{
	uint64_t size;

	if (unlikely(!dtype_is_fixed(dtype) || ndim > STAGE_MAX_DIMS || (ndim && !shape)))
		return tensor_check_slowly(dtype, shape, ndim, nbytes);
	size = dtype_infos[dtype].size;
	for (uint32_t dim = 0; dim < ndim; dim++) {
		/* Keep both factors below 2^32, which rules out overflow and negatives. */
		if (unlikely((size | (uint64_t)shape[dim]) > UINT32_MAX))
			return tensor_check_slowly(dtype, shape, ndim, nbytes);
		size *= shape[dim];
	}
	if (unlikely(size > UINT32_MAX || (*nbytes && *nbytes != size)))
		return tensor_check_slowly(dtype, shape, ndim, nbytes);
	*nbytes = size;
	return 0;
}

/* For a string tensor that has passed tensor_check(). Reads every offset. 0 or -EINVAL. */
int tensor_check_strings(const void *data, uint64_t nbytes, const int64_t *shape, uint32_t ndim);

/* Room for "[d0, d1, ...]" with the most and the longest dimensions. */
#define SHAPE_TEXT_SIZE (STAGE_MAX_DIMS * 22 + 3)
const char *shape_format(char text[SHAPE_TEXT_SIZE], const int64_t *shape, uint32_t ndim);
