/* Dtypes, shapes and tensor records: the checks and sizes that client and server share. */
#ifndef CORE_TENSOR_H
#define CORE_TENSOR_H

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

/* Whether its elements have a fixed size. */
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
		/* Two factors below 2^32 cannot overflow, and a negative one is not among them. */
		if (unlikely((size | (uint64_t)shape[dim]) > UINT32_MAX))
			return tensor_check_slowly(dtype, shape, ndim, nbytes);
		size *= shape[dim];
	}
	if (unlikely(size > UINT32_MAX || (*nbytes && *nbytes != size)))
		return tensor_check_slowly(dtype, shape, ndim, nbytes);
	*nbytes = size;
	return 0;
}

/*
 * Copies a shape, reading it once, and returns the payload's size if that and each dimension are at
 * most STAGE_MAX_INLINE, and it fits any @wanted one; otherwise something larger. @dtype is fixed.
 */
static inline uint64_t copy_small_shape(int64_t *dst, const int64_t *src, uint32_t ndim,
					uint32_t dtype, const int64_t *wanted)
{
	uint64_t nbytes = dtype_infos[dtype].size;

	for (uint32_t dim = 0; dim < ndim; dim++) {
		uint64_t extent = __atomic_load_n(&src[dim], __ATOMIC_RELAXED);

		nbytes *= extent;
		if (unlikely(extent > STAGE_MAX_INLINE || nbytes > STAGE_MAX_INLINE))
			return UINT64_MAX;
		if (wanted && wanted[dim] != STAGE_ANY_DIM && wanted[dim] != (int64_t)extent)
			return UINT64_MAX;
		dst[dim] = (int64_t)extent;
	}
	return nbytes;
}

/* For a string tensor that has passed tensor_check(). Reads every offset. 0 or -EINVAL. */
int tensor_check_strings(const void *data, uint64_t nbytes, const int64_t *shape, uint32_t ndim);

/* Room for "[d0, d1, ...]" with the most and the longest dimensions. */
#define SHAPE_TEXT_SIZE (STAGE_MAX_DIMS * 22 + 3)
const char *shape_format(char text[SHAPE_TEXT_SIZE], const int64_t *shape, uint32_t ndim);

#define MAX_RECORD_SIZE \
	(sizeof(struct stage_tensor_record) + STAGE_MAX_DIMS * sizeof(int64_t) + STAGE_MAX_INLINE)

/* The bytes of a record up to its payload. */
static inline size_t record_head_size(unsigned int ndim)
{
	return sizeof(struct stage_tensor_record) +
	       align_up(ndim * sizeof(int64_t), STAGE_ARG_ALIGN);
}

static inline size_t record_size(const struct stage_tensor_record *record)
{
	return record_head_size(record->ndim) +
	       (record->ref ? 0 : align_up(record->nbytes, STAGE_ARG_ALIGN));
}

static inline int64_t *record_shape(const struct stage_tensor_record *record)
{
	return (int64_t *)(record + 1);
}

static inline void *record_payload(const struct stage_tensor_record *record)
{
	return (char *)record + record_head_size(record->ndim);
}

static inline struct stage_tensor_record *record_next(const struct stage_tensor_record *record)
{
	return (void *)((char *)record + record_size(record));
}

#endif
