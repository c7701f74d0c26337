/*
 * The commonest put, in one pass: all fields, each of a few bytes of ordinary memory.
 *
 * Any other put, mistakes included, is left to prep_put(), which words the errors.
 */
#pragma once

#include "client/prep/put.h"
#include "core/record.h"

/* Returns the record's size, or 0. */
static __hot_inline uint32_t write_small_record(struct stage_tensor_record *record,
						const struct stage_tensor *tensor,
						unsigned int field)
{
	uint32_t ndim = tensor->ndim;
	uint64_t nbytes;

	if (unlikely(tensor->buf || tensor->resv || tensor_names_device(tensor) || !tensor->data ||
		     !dtype_is_fixed(tensor->dtype) || ndim > STAGE_MAX_DIMS ||
		     (ndim && !tensor->shape)))
		return 0;
	nbytes = record_begin_small(record, field, tensor->dtype, tensor->shape, ndim, NULL);
	if (unlikely(nbytes > STAGE_MAX_INLINE || (tensor->nbytes && tensor->nbytes != nbytes)))
		return 0;
	memcpy((char *)record + record_head_size(ndim), tensor->data, nbytes);
	return record_head_size(ndim) + align_up(nbytes, STAGE_ARG_ALIGN);
}

/* Needs room for @nr of the largest records. Returns their size, or 0. */
static __hot_inline uint32_t write_small_records(char *dst, const struct stage_tensor *tensors,
						 unsigned int nr)
{
	uint32_t len = 0;

	/* The usual case needs no loop. */
	if (nr == 1)
		return write_small_record((void *)dst, tensors, 0);
	for (unsigned int field = 0; field < nr; field++) {
		uint32_t size = write_small_record((void *)(dst + len), &tensors[field], field);

		if (unlikely(!size))
			return 0;
		len += size;
	}
	return len;
}

static inline bool put_is_plain(const struct stage_map *map, const struct stage_tensor *tensors,
				unsigned int nr, const struct stage_opts *opts, uint32_t flags)
{
	return tensors && nr == map->desc.nr_fields && opts_are_plain(opts, flags);
}

/* False if nothing was queued. A NULL @key lets the map pick. */
static __hot_inline bool prep_small_put(struct stage_sqe *sqe, struct stage_map *map,
					const int64_t *key, const struct stage_tensor *tensors,
					unsigned int nr, const struct stage_opts *opts)
{
	struct stage_ring *ring = ring_for(sqe, map);
	uint32_t off, len;

	if (unlikely(!ring || !put_is_plain(map, tensors, nr, opts, STAGE_NOWAIT | STAGE_NO_ASK)))
		return false;
	off = ring_find_args(ring, nr * MAX_RECORD_SIZE);
	if (unlikely(off == ARG_FIFO_FULL))
		return false;
	len = write_small_records(ring->mem.sq_args + off, tensors, nr);
	if (unlikely(!len))
		return false;
	sqe->arg_off = off;
	sqe->arg_len = len;
	prep_plain(ring, sqe, STAGE_OP_PUT, map, key, opts);
	return true;
}
