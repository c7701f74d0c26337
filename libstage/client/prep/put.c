/* Preparing puts. A payload is referenced, carried in the ring, or copied once into the pool. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "client/prep/small_put.h"
#include "client/ring/holds.h"
#include "core/record.h"

enum payload_mode {
	BY_REFERENCE,
	IN_RING,
	BY_COPY,
};

static enum payload_mode payload_mode_of(const struct stage_ctx *ctx,
					 const struct stage_tensor *tensor, uint64_t nbytes)
{
	if (tensor->buf && tensor->buf->ctx == ctx && nbytes)
		return BY_REFERENCE;
	return nbytes <= STAGE_MAX_INLINE ? IN_RING : BY_COPY;
}

static inline int check_tensor(const struct stage_tensor *tensor, uint64_t *nbytes)
{
	const struct stage_buf *buf = tensor->buf;
	int ret;

	*nbytes = tensor->nbytes;
	if (unlikely(tensor->resv))
		return fail(-EINVAL, "the tensor sets what is reserved");
	ret = tensor_check(tensor->dtype, tensor->shape, tensor->ndim, nbytes);
	if (unlikely(ret))
		return ret;
	if (!*nbytes)
		return 0;
	if (unlikely(!tensor->data))
		return fail(-EINVAL, "the tensor has no data");
	if (buf && unlikely(*nbytes > buf->size ||
			    (uintptr_t)tensor->data - (uintptr_t)buf->data > buf->size - *nbytes))
		return fail(-EINVAL, "the tensor does not lie within its buffer");
	if (unlikely(tensor->dtype == STAGE_STRING))
		return tensor_check_strings(tensor->data, *nbytes, tensor->shape, tensor->ndim);
	return 0;
}

/* The server checks these too, but only after a copy that may wait for memory, or fail for it. */
static int check_before_copying(const struct stage_map *map, uint64_t fields,
				const struct stage_tensor *tensors, const uint64_t *sizes)
{
	uint64_t total = 0, limit = map->desc.memory_limit;

	for_each_bit(field, fields) {
		int ret = field_check_tensor(&map->record->fields[field], tensors->dtype,
					     tensors->shape, tensors->ndim);

		if (ret)
			return field_blame(map->record, field, ret);
		tensors++;
		total += min_u64(*sizes++, STAGE_MAX_POOL);
	}
	if (limit && total > limit)
		return fail(-E2BIG,
			    "put in map \"%s\": %" PRIu64
			    " bytes are past the memory limit of %" PRIu64,
			    map_name(map), total, limit);
	return 0;
}

int put_check(const struct stage_map *map, uint64_t fields, const struct stage_tensor *tensors,
	      uint64_t *sizes)
{
	size_t i = 0;

	for_each_bit(field, fields) {
		int ret = check_tensor(&tensors[i], &sizes[i]);

		if (ret)
			return field_blame(map->record, field, ret);
		i++;
	}
	return check_before_copying(map, fields, tensors, sizes);
}

int put_alloc(struct stage_ctx *ctx, uint64_t size, const struct stage_opts *opts,
	      struct stage_buf **bufp)
{
	return stage_buf_alloc(ctx, size,
			       STAGE_OPTS(stage_opts, .flags = opts->flags & STAGE_WAIT,
					  .deadline = opts->deadline),
			       bufp);
}

/* The record's head is written, but for where the payload is. */
static int carry_payload(struct stage_ring *ring, struct stage_tensor_record *record,
			 const struct stage_tensor *tensor, uint64_t nbytes)
{
	enum payload_mode payload_mode = payload_mode_of(ring->ctx, tensor, nbytes);
	const char *data = tensor->data;
	struct stage_buf *buf;
	int ret;

	if (payload_mode == IN_RING) {
		if (nbytes)
			memcpy(record_payload(record), data, nbytes);
		return 0;
	}
	ret = holds_reserve(ring, 1);
	if (unlikely(ret))
		return ret;
	if (payload_mode == BY_REFERENCE) {
		buf = stage_buf_ref(tensor->buf);
	} else {
		ret = stage_buf_alloc(ring->ctx, nbytes, NULL, &buf);
		if (ret)
			return ret;
		stage_parallel_memcpy(ring->ctx->threads, buf->data, data, nbytes);
		data = buf->data;
	}
	holds_add(ring, buf);
	record->ref = buf->ref;
	record->offset = (uintptr_t)data - (uintptr_t)buf->origin;
	return 0;
}

static int write_records(struct stage_ring *ring, uint64_t fields,
			 struct stage_tensor_record *record, const struct stage_tensor *tensor,
			 const uint64_t *nbytes)
{
	for_each_bit(field, fields) {
		int ret;

		*record = (struct stage_tensor_record){ tensor->dtype, tensor->ndim, field,
							.nbytes = *nbytes };
		for (uint32_t dim = 0; dim < tensor->ndim; dim++)
			record_shape(record)[dim] = tensor->shape[dim];
		ret = carry_payload(ring, record, tensor++, *nbytes++);
		if (unlikely(ret)) {
			holds_undo(ring);
			return ret;
		}
		record = record_next(record);
	}
	return 0;
}

/* Finds each payload's size, and returns that of all the records. */
static int measure(const struct stage_map *map, uint64_t fields, const struct stage_tensor *tensors,
		   uint64_t *sizes)
{
	bool copies = false;
	size_t len = 0, i = 0;
	int ret;

	for_each_bit(field, fields) {
		enum payload_mode payload_mode;

		ret = check_tensor(&tensors[i], &sizes[i]);
		if (unlikely(ret))
			return field_blame(map->record, field, ret);
		payload_mode = payload_mode_of(map->ctx, &tensors[i], sizes[i]);
		len += record_head_size(tensors[i].ndim);
		len += payload_mode == IN_RING ? align_up(sizes[i], STAGE_ARG_ALIGN) : 0;
		copies |= payload_mode == BY_COPY;
		i++;
	}
	ret = copies ? check_before_copying(map, fields, tensors, sizes) : 0;
	return ret ?: (int)len;
}

int prep_put_records(struct stage_sqe *sqe, struct stage_map *map, const int64_t *key,
		     const struct stage_tensor *tensors, const struct stage_opts *opts)
{
	uint64_t sizes[STAGE_MAX_FIELDS], fields = sqe->fields;
	void *args;
	int ret;

	ret = measure(map, fields, tensors, sizes);
	if (unlikely(ret < 0))
		return ret;
	args = ring_reserve_args(pending_sqe_ring(sqe), ret);
	if (unlikely(!args))
		return fail(-ENOBUFS,
			    "the ring's argument area is full: submit what is queued first");
	ret = write_records(pending_sqe_ring(sqe), fields, args, tensors, sizes);
	if (unlikely(ret))
		return ret;

	sqe->key = key ? *key : 0;
	sqe->flags = (key ? 0 : STAGE_SQE_ANY_KEY) | opts->flags;
	sqe->deadline = opts->deadline;
	prep_finish(sqe, STAGE_OP_PUT, NULL);
	return 0;
}

int prep_put(struct stage_sqe *sqe, struct stage_map *map, const int64_t *key,
	     const struct stage_tensor *tensors, unsigned int nr, const struct stage_opts *opts)
{
	int ret = prep_begin(sqe, map, opts);

	if (unlikely(ret))
		return ret;
	if (unlikely(!tensors || nr != count_bits(sqe->fields)))
		return fail(-EINVAL, "put in map \"%s\": %u tensors were given for %u fields",
			    map_name(map), tensors ? nr : 0, count_bits(sqe->fields));
	for (unsigned int i = 0; i < nr; i++)
		if (unlikely(tensor_names_device(&tensors[i])))
			return prep_device_put(sqe, map, key, tensors, nr, opts);
	return prep_put_records(sqe, map, key, tensors, opts);
}

static __noinline int prep_any_put(struct stage_sqe *sqe, struct stage_map *map, const int64_t *key,
				   const struct stage_tensor *tensors, unsigned int nr,
				   const struct stage_opts *given)
{
	struct stage_opts opts;
	int ret = opts_read(&opts, given, STAGE_NOWAIT, true);

	if (ret)
		return ret;
	if (given && given->size != sizeof(opts) &&
	    prep_small_put(sqe, map, key, tensors, nr, &opts))
		return 0;
	return prep_put(sqe, map, key, tensors, nr, &opts);
}

int stage_prep_put(struct stage_sqe *sqe, struct stage_map *map, int64_t key,
		   const struct stage_tensor *tensors, unsigned int nr,
		   const struct stage_opts *opts)
{
	if (prep_small_put(sqe, map, &key, tensors, nr, opts))
		return 0;
	return prep_any_put(sqe, map, &key, tensors, nr, opts);
}

int stage_prep_append(struct stage_sqe *sqe, struct stage_map *map,
		      const struct stage_tensor *tensors, unsigned int nr,
		      const struct stage_opts *opts)
{
	if (prep_small_put(sqe, map, NULL, tensors, nr, opts))
		return 0;
	return prep_any_put(sqe, map, NULL, tensors, nr, opts);
}

uint64_t put_gather(const struct stage_map *map, const struct stage_tensor *tensors,
		    unsigned int nr, struct stage_buf *room, struct stage_tensor *gathered)
{
	uint64_t size = 0, nbytes;

	for (unsigned int i = 0; i < nr; i++) {
		const struct stage_tensor *tensor = &tensors[i];

		if (room)
			gathered[i] = *tensor;
		if (tensor_names_device(tensor) || check_tensor(tensor, &nbytes) ||
		    payload_mode_of(map->ctx, tensor, nbytes) != BY_COPY)
			continue;
		size = align_up(size, getpagesize());
		if (room) {
			gathered[i].buf = room;
			gathered[i].data = room->data + size;
			stage_parallel_memcpy(map->ctx->threads, gathered[i].data, tensor->data,
					      nbytes);
		}
		size += nbytes;
	}
	return size;
}
