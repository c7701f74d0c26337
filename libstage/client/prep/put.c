/* Preparing puts. A payload is referenced, carried in the ring, or copied once into the pool. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "client/prep/small_put.h"
#include "client/ring/holds.h"
#include "client/ring/result.h"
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

int put_check_tensor(const struct stage_tensor *tensor, uint64_t *nbytes)
{
	return check_tensor(tensor, nbytes);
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

/* The record's head is written, but for where the payload is. */
static int carry_payload(struct stage_ring *ring, struct stage_tensor_record *record,
			 const struct stage_tensor *tensor, uint64_t nbytes,
			 const struct stage_opts *opts)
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
		ret = buf_alloc_for(ring->ctx, nbytes, opts, &buf);
		if (ret)
			return ret;
		buf_mark_copy(buf);
		stage_parallel_memcpy(ring->ctx->threads, buf->data, data, nbytes);
		data = buf->data;
	}
	holds_add(ring, buf);
	buf_name_in_record(buf, data, record);
	return 0;
}

static int write_records(struct stage_ring *ring, uint64_t fields,
			 struct stage_tensor_record *record, const struct stage_tensor *tensor,
			 const uint64_t *nbytes, uint8_t kept_flags, const struct stage_opts *opts)
{
	for_each_bit(field, fields) {
		int ret;

		*record = (struct stage_tensor_record){ tensor->dtype, tensor->ndim, field,
							tensor->flags & kept_flags,
							.nbytes = *nbytes };
		for (uint32_t dim = 0; dim < tensor->ndim; dim++)
			record_shape(record)[dim] = tensor->shape[dim];
		ret = carry_payload(ring, record, tensor++, *nbytes++, opts);
		if (unlikely(ret)) {
			holds_undo(ring);
			return ret;
		}
		record = record_next(record);
	}
	return 0;
}

static size_t ring_bytes(const struct stage_tensor *tensor, enum payload_mode payload_mode,
			 uint64_t nbytes)
{
	return record_head_size(tensor->ndim) +
	       (payload_mode == IN_RING ? align_up(nbytes, STAGE_ARG_ALIGN) : 0);
}

/* Writes the pending SQE's @len bytes of records. */
static int write_args(struct stage_sqe *sqe, uint32_t len, const struct stage_tensor *tensors,
		      const uint64_t *sizes, const struct stage_opts *opts)
{
	void *args = ring_reserve_args(pending_sqe_ring(sqe), len);

	if (unlikely(!args))
		return fail_args_full();
	return write_records(pending_sqe_ring(sqe), sqe->fields, args, tensors, sizes, 0, opts);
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
		len += ring_bytes(&tensors[i], payload_mode, sizes[i]);
		copies |= payload_mode == BY_COPY;
		i++;
	}
	ret = copies ? check_before_copying(map, fields, tensors, sizes) : 0;
	return ret ?: (int)len;
}

int prep_put_records(struct stage_sqe *sqe, struct stage_map *map, const int64_t *key,
		     const struct stage_tensor *tensors, const struct stage_opts *opts)
{
	uint64_t sizes[STAGE_MAX_FIELDS];
	int ret = measure(map, sqe->fields, tensors, sizes);

	if (unlikely(ret < 0))
		return ret;
	ret = write_args(sqe, ret, tensors, sizes, opts);
	if (unlikely(ret))
		return ret;

	sqe->key = key ? *key : 0;
	sqe->flags = (key ? 0 : STAGE_SQE_ANY_KEY) | (opts->flags & ~STAGE_NO_ASK);
	sqe->deadline = opts->deadline;
	prep_finish(sqe, STAGE_OP_PUT, NULL);
	return 0;
}

int prep_popped_tuple(struct stage_sqe *sqe, const struct stage_tuple *tuple)
{
	struct tuple_origin *origin = tuple_origin(tuple);
	struct stage_ring *ring = pending_sqe_ring(sqe);
	uint64_t sizes[STAGE_MAX_FIELDS] = { 0 };
	size_t trailer = origin->has_receipt && sqe->map ? sizeof(origin->receipt) : 0, len = 0;
	char *args;
	int ret;

	for (uint32_t i = 0; i < tuple->nr_tensors; i++) {
		const struct stage_tensor *tensor = &tuple->tensors[i];

		sizes[i] = tensor->nbytes;
		sqe->fields |= BIT(tensor->field);
		len += ring_bytes(tensor, payload_mode_of(ring->ctx, tensor, sizes[i]), sizes[i]);
	}
	args = ring_reserve_args(ring, len + trailer);
	if (!args)
		return fail_args_full();
	ret = write_records(ring, sqe->fields, (void *)args, tuple->tensors, sizes,
			    STAGE_TENSOR_MISSING, &no_wait);
	if (ret)
		return ret;
	if (trailer) {
		memcpy(args + len, &origin->receipt, trailer);
		sqe->flags = STAGE_SQE_RECEIPT;
	} else if (sqe->map && ring->ctx->features & STAGE_FEAT_PIPELINES) {
		sqe->value = origin->stamp + UINT64_C(1);
	}
	sqe->key = tuple->key;
	origin->returned = true;
	ring_outlast_process(ring);
	if (ring->ctx->features & STAGE_FEAT_GIVE_UP)
		prep_finish(sqe, STAGE_OP_RETURN, NULL);
	else
		prep_finish(sqe, STAGE_OP_PUT, &no_wait);
	return 0;
}

int stage_prep_return(struct stage_sqe *sqe, struct stage_map *map, const struct stage_tuple *tuple)
{
	int ret = tuple ? prep_begin(sqe, map, NULL) : fail(-EINVAL, "the tuple is NULL");

	if (ret)
		return ret;
	if (tuple_origin(tuple)->from_get)
		return fail(-EINVAL, "a get takes nothing, so its tuple cannot be returned");
	if (tuple_origin(tuple)->returned)
		return stage_prep_nop(sqe);
	if (!tuple->token) {
		sqe->group = map->group;
		return prep_popped_tuple(sqe, tuple);
	}
	sqe->value = tuple->token;
	sqe->flags = map->ctx->features & STAGE_FEAT_GIVE_UP ? STAGE_SQE_UNDELIVERED : 0;
	prep_finish(sqe, STAGE_OP_NACK, NULL);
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
	int ret = opts_read(&opts, given, STAGE_NOWAIT | STAGE_NO_ASK, true);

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
			buf_mark_copy(room);
			gathered[i].buf = room;
			gathered[i].data = room->data + size;
			stage_parallel_memcpy(map->ctx->threads, gathered[i].data, tensor->data,
					      nbytes);
		}
		size += nbytes;
	}
	return size;
}
