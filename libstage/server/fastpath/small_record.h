/*
 * Reading the commonest tensor record from shared memory: one that carries its payload.
 *
 * This only accepts, and no record that value_read() would refuse. That deals with the others.
 */
#ifndef SERVER_FASTPATH_SMALL_RECORD_H
#define SERVER_FASTPATH_SMALL_RECORD_H

#include "core/tensor.h"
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
	const struct stage_tensor_record *head = args;
	uint64_t nbytes;

	if (unlikely(len < sizeof(*head)))
		return false;
	/* Of the head only these two are kept, so each is read once. The rest is written anew. */
	record->ndim = load_relaxed(&head->ndim);
	nbytes = load_relaxed(&head->nbytes);
	if (unlikely(head->dtype != field->dtype || head->field != index || head->flags ||
		     head->ref || head->offset || head->segment || head->cuda_ordinal ||
		     record->ndim > STAGE_MAX_DIMS || nbytes > STAGE_MAX_INLINE ||
		     field->dtype == STAGE_STRING))
		return false;
	record->shared = head;
	record->nbytes = nbytes;
	record->size = record_head_size(record->ndim) + align_up(nbytes, STAGE_ARG_ALIGN);
	return record->size <= len;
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
		     copy_small_shape(record_shape(dst), shape, ndim, field->dtype,
				      field->flags ? (const int64_t *)field->shape : NULL)))
		return false;
	*dst = (struct stage_tensor_record){ field->dtype, ndim, index, .nbytes = record->nbytes };
	memcpy((char *)dst + checked, shape + ndim, record->size - checked);
	return true;
}

#endif
