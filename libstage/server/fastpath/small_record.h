/*
 * Reading the commonest tensor record from shared memory: one that carries its payload.
 *
 * It accepts no record that value_read() would refuse, and leaves all others to that function.
 */
#pragma once

#include "core/record.h"
#include "io/barrier.h"

struct small_record {
	const struct stage_tensor_record *shared;
	uint32_t ndim, nbytes, size;
};

/* Looks at the head of the record for field @index, at the start of the @len bytes at @args. */
static __hot_inline bool small_record_find(struct small_record *record,
					   const struct stage_field_record *field,
					   unsigned int index, const void *args, uint32_t len)
{
	const struct stage_tensor_record *shared = args;
	struct stage_tensor_record head;

	if (unlikely(len < sizeof(head)))
		return false;
	/* Only these two members are kept, so only they must be read once. */
	head = (struct stage_tensor_record){ .ndim = load_relaxed(&shared->ndim),
					     .nbytes = load_relaxed(&shared->nbytes) };
	if (unlikely(shared->dtype != field->dtype || shared->ref || field->dtype == STAGE_STRING ||
		     !record_suits_put(shared, index)))
		return false;
	*record = (struct small_record){ shared, head.ndim, head.nbytes,
					 record_measure(&head, len, STAGE_MAX_INLINE) };
	return record->size;
}

/* Checks the shape on its way, and never reads @dst, which may be another client's memory. */
static __hot_inline bool small_record_copy(struct stage_tensor_record *dst,
					   const struct small_record *record,
					   const struct stage_field_record *field,
					   unsigned int index)
{
	const int64_t *shape = record_shape(record->shared);
	uint32_t ndim = record->ndim, checked = sizeof(*dst) + ndim * sizeof(*shape);

	if (unlikely(field->flags && ndim != field->ndim) ||
	    unlikely(record->nbytes !=
		     record_begin_small(dst, index, field->dtype, shape, ndim,
					field->flags ? (const int64_t *)field->shape : NULL)))
		return false;
	memcpy((char *)dst + checked, shape + ndim, record->size - checked);
	return true;
}
