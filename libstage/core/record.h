/* A tensor's record in an argument area: its layout, and the one definition of a sound one. */
#pragma once

#include "core/error.h"
#include "core/tensor.h"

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

/*
 * Returns the size of the record that begins with @head, or 0 if it is past a limit or longer than
 * @len. It may carry up to @max_inline bytes of payload. @head is not in shared memory.
 */
static inline size_t record_measure(const struct stage_tensor_record *head, size_t len,
				    uint64_t max_inline)
{
	if (len < sizeof(*head) || head->ndim > STAGE_MAX_DIMS ||
	    head->nbytes > (head->ref ? STAGE_MAX_POOL : max_inline))
		return 0;
	return record_size(head) <= len ? record_size(head) : 0;
}

/* Whether @head is for @field, and leaves zero all that only a completion or a buffer sets. */
static inline bool record_suits_put(const struct stage_tensor_record *head, unsigned int field)
{
	return head->field == field && !(head->flags & ~STAGE_TENSOR_COPY) && !head->segment &&
	       !head->cuda_ordinal && (head->ref || !head->offset);
}

/* Checks that a measured record's dtype, shape and size agree. 0, -EINVAL or -E2BIG. */
static inline int record_check(const struct stage_tensor_record *record)
{
	uint64_t nbytes = record->nbytes;
	int ret = tensor_check(record->dtype, record_shape(record), record->ndim, &nbytes);

	if (unlikely(ret))
		return ret;
	if (unlikely(nbytes != record->nbytes))
		return fail(-EINVAL, "the record leaves out the payload's size");
	/* Offsets in the pool could change after any check, so readers check those as they go. */
	if (unlikely(record->dtype == STAGE_STRING) && !record->ref)
		return tensor_check_strings(record_payload(record), nbytes, record_shape(record),
					    record->ndim);
	return 0;
}

/*
 * Checks and writes the head and shape of a small tensor's record in one pass, and returns the size
 * of its payload. A result above STAGE_MAX_INLINE means that the tensor needs the full checks: it
 * is large, unsound, or does not fit the shape @wanted, which may be NULL.
 *
 * @dtype is fixed, and @ndim within the limit. Each dimension is read once and @dst never, so both
 * may be in shared memory.
 */
static __hot_inline uint64_t record_begin_small(struct stage_tensor_record *dst, unsigned int field,
						uint32_t dtype, const int64_t *shape, uint32_t ndim,
						const int64_t *wanted)
{
	uint64_t nbytes = dtype_infos[dtype].size;

	for (uint32_t dim = 0; dim < ndim; dim++) {
		uint64_t extent = __atomic_load_n(&shape[dim], __ATOMIC_RELAXED);

		nbytes *= extent;
		if (unlikely(extent > STAGE_MAX_INLINE || nbytes > STAGE_MAX_INLINE))
			return UINT64_MAX;
		if (wanted && wanted[dim] != STAGE_ANY_DIM && wanted[dim] != (int64_t)extent)
			return UINT64_MAX;
		record_shape(dst)[dim] = (int64_t)extent;
	}
	*dst = (struct stage_tensor_record){ dtype, ndim, field, .nbytes = nbytes };
	return nbytes;
}
