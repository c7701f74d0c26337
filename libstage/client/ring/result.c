/* Reading completions: their errors, and the tensors of a read. */
#include <stdlib.h>
#include <string.h>

#include "client/batch/result.h"
#include "client/gpu/import.h"
#include "client/ring/result.h"
#include "core/record.h"
#include "io/undo.h"

#define PAYLOAD_ALIGN 64

/* Followed by the buffers, and then by copies of the shapes and the small payloads. */
struct tuple_block {
	struct block block;
	struct tuple_origin origin;
	struct stage_tuple tuple;
	struct stage_tensor tensors[];
};

static size_t block_size(size_t nr_tensors, size_t arg_len)
{
	return sizeof(struct tuple_block) + arg_len +
	       nr_tensors *
		       (sizeof(struct stage_tensor) + sizeof(struct stage_buf) + PAYLOAD_ALIGN);
}

int stage_cqe_result(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	if (likely(cqe->res >= 0))
		return cqe->res;
	if (cqe->arg_len)
		return fail(cqe->res, "%.*s", (int)cqe->arg_len - 1,
			    (const char *)cqe_args(ring, cqe));
	if (cqe->res == -EAGAIN)
		return fail(cqe->res, "the request would have to wait");
	errno = -cqe->res;
	return fail_errno("the request failed");
}

const struct stage_tensor_record *cqe_first_record(const struct stage_ring *ring,
						   const struct stage_cqe *cqe)
{
	size_t skip = cqe->opcode == STAGE_OP_LEASE ? sizeof(struct stage_lease_record) : 0;

	return (const void *)((const char *)cqe_args(ring, cqe) + skip);
}

static inline const struct stage_receipt_record *cqe_receipt(const struct stage_ring *ring,
							     const struct stage_cqe *cqe)
{
	if (likely(!(cqe->flags & STAGE_CQE_RECEIPT)))
		return NULL;
	return (const void *)((const char *)cqe_args(ring, cqe) + cqe_records_end(cqe));
}

void cqe_drop_refs(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	const struct stage_tensor_record *record = cqe_first_record(ring, cqe);

	if (opcode_reads_batch(cqe->opcode))
		batch_drop_unseen(ring, cqe);
	for (unsigned int i = 0; i < cqe->nr_tensors; i++, record = record_next(record))
		if (record->ref)
			ref_release(ring->ctx, record->ref);
}

static __cold int import_for_retry(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	struct device_place place;
	int ret = segment_locate(ring->ctx, cqe->value, 0, &place);

	/* With -ENOENT, another reader took the key, and the segment has gone since. */
	if (ret && ret != -ENOENT)
		return ret;
	return fail(-EREMOTE, "the read had to map device memory first: prepare it again");
}

int cqe_check_read(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	int ret = cqe_check(ring, cqe);

	return unlikely(ret == -EREMOTE) ? import_for_retry(ring, cqe) : ret;
}

static inline int check_readable(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	int ret = cqe_check_read(ring, cqe);

	if (likely(!ret) && unlikely(!cqe->nr_tensors || cqe->opcode > STAGE_OP_LEASE))
		return fail(-EINVAL, "the completion is not that of a read of one key");
	if (likely(!ret) && unlikely(cqe->flags & STAGE_CQE_DEVICE))
		return records_import(ring->ctx, cqe_first_record(ring, cqe), cqe->nr_tensors);
	return ret;
}

static inline void view_record(struct stage_tensor *tensor, char *pool,
			       const struct stage_tensor_record *record)
{
	*tensor = (struct stage_tensor){
		.data = record->ref ? pool + record->offset : record_payload(record),
		.shape = record_shape(record),
		.nbytes = record->nbytes,
		.ndim = record->ndim,
		.dtype = record->dtype,
		.field = record->field,
		.flags = record->flags,
	};
}

static inline int view_records(struct stage_ring *ring, const struct stage_cqe *cqe,
			       struct stage_tensor *tensors)
{
	const struct stage_tensor_record *record = cqe_args(ring, cqe);
	int nr = cqe->nr_tensors;

	ring_mark_delivered(ring);
	ring->next_cq_args = cqe->arg_off + cqe->arg_len;
	for (int i = 0; view_record(&tensors[i], ring->ctx->pool, record), ++i < nr;)
		record = record_next(record);
	return nr;
}

static __noinline int view_any(struct stage_ring *ring, const struct stage_cqe *cqe,
			       struct stage_tensor *tensors, unsigned int nr)
{
	int ret = check_readable(ring, cqe);

	if (ret)
		return ret;
	if (cqe->opcode == STAGE_OP_LEASE)
		return fail(-EINVAL,
			    "a lease cannot be ended without its token: use stage_cqe_take()");
	if (cqe->nr_tensors > nr)
		return fail(-EINVAL, "the result has %u tensors, and there is room for %u",
			    cqe->nr_tensors, nr);
	view_records(ring, cqe, tensors);
	tensors_locate(ring->ctx, cqe_first_record(ring, cqe), tensors, cqe->nr_tensors);
	return cqe->nr_tensors;
}

int stage_cqe_view(struct stage_ring *ring, const struct stage_cqe *cqe,
		   struct stage_tensor *tensors, unsigned int nr)
{
	if (unlikely(!cqe || cqe != ring_head(ring) || cqe->res || ring->head_taken ||
		     cqe->nr_tensors - 1U >= nr || cqe->opcode >= STAGE_OP_LEASE ||
		     cqe->flags & STAGE_CQE_DEVICE))
		return view_any(ring, cqe, tensors, nr);
	return view_records(ring, cqe, tensors);
}

static inline char *tuple_begin(struct tuple_block *result, int64_t key, unsigned int nr,
				const struct stage_receipt_record *receipt)
{
	result->block.users = 1;
	result->origin.from_get = result->origin.returned = false;
	result->origin.has_receipt = receipt;
	/* Member by member: a wider copy of a receipt that has just been built would stall. */
	if (receipt)
		result->origin.receipt =
			(struct stage_receipt_record){ 0, receipt->rank, receipt->born,
						       receipt->deliveries, receipt->epoch };
	result->tuple = (struct stage_tuple){ key, result->tensors, nr };
	return (char *)&result->tensors[nr];
}

/* These two copy all that the tensor needs to @room, and return the room that is left. */
static inline char *keep_small(struct stage_tensor *tensor,
			       const struct stage_tensor_record *record, char *room)
{
	size_t shape_size = record_head_size(record->ndim) - sizeof(*record);
	size_t size = record_size(record) - sizeof(*record);

	view_record(tensor, NULL, record);
	room += -(uintptr_t)(room + shape_size) % PAYLOAD_ALIGN;
	tensor->shape = (const int64_t *)room;
	tensor->data = room + shape_size;
	memcpy(room, record_shape(record), size);
	return room + size;
}

static char *keep_buffer(struct stage_tensor *tensor, const struct stage_tensor_record *record,
			 struct stage_ctx *ctx, struct block *block, char *room)
{
	size_t shape_size = record->ndim * sizeof(int64_t);

	view_record(tensor, ctx->pool, record);
	tensor->shape = memcpy(room, tensor->shape, shape_size);
	tensor->buf = (void *)(room + shape_size);
	buf_init(tensor->buf, ctx, record->ref, record->offset, record->nbytes);
	tensor->buf->block = block;
	block->users++;
	return (char *)(tensor->buf + 1);
}

struct stage_tuple *tuple_from_small_records(int64_t key,
					     const struct stage_tensor_record *const *records,
					     unsigned int nr, uint32_t len,
					     const struct stage_receipt_record *receipt)
{
	struct tuple_block *result = malloc(block_size(nr, len));
	char *room;

	if (unlikely(!result))
		return NULL;
	room = tuple_begin(result, key, nr, receipt);
	for (unsigned int i = 0; i < nr; i++)
		room = keep_small(&result->tensors[i], records[i], room);
	return &result->tuple;
}

int ring_reserve_tuple(struct stage_ring *ring)
{
	if (unlikely(!ring->reserve))
		ring->reserve =
			malloc(block_size(STAGE_MAX_FIELDS, STAGE_MAX_FIELDS * MAX_RECORD_SIZE));
	return likely(ring->reserve) ? 0 : fail_nomem();
}

int stage_cqe_take(struct stage_ring *ring, const struct stage_cqe *cqe,
		   struct stage_tuple **tuplep)
{
	const struct stage_tensor_record *record;
	int ret = check_readable(ring, cqe);
	struct tuple_block *result;
	char *room;

	if (unlikely(ret))
		return ret;
	result = malloc(block_size(cqe->nr_tensors, cqe->arg_len));
	if (unlikely(!result)) {
		result = ring->reserve;
		ring->reserve = NULL;
	}
	if (unlikely(!result))
		return fail_nomem();

	room = tuple_begin(result, cqe->key, cqe->nr_tensors, cqe_receipt(ring, cqe));
	result->origin.stamp = cqe_first_record(ring, cqe)->stamp;
	result->origin.from_get = cqe->opcode == STAGE_OP_GET;
	if (cqe->opcode == STAGE_OP_LEASE) {
		const struct stage_lease_record *lease = cqe_args(ring, cqe);

		result->tuple.token = lease->token;
		result->tuple.deliveries = lease->deliveries;
	}
	record = cqe_first_record(ring, cqe);
	for (unsigned int i = 0; i < cqe->nr_tensors; i++, record = record_next(record)) {
		struct stage_tensor *tensor = &result->tensors[i];

		room = record->ref ? keep_buffer(tensor, record, ring->ctx, &result->block, room) :
				     keep_small(tensor, record, room);
	}
	if (unlikely(cqe->flags & STAGE_CQE_DEVICE))
		tensors_locate(ring->ctx, cqe_first_record(ring, cqe), result->tensors,
			       cqe->nr_tensors);
	ring_mark_taken(ring);
	ring->next_cq_args = cqe->arg_off + cqe->arg_len;
	*tuplep = &result->tuple;
	return 0;
}

struct stage_tuple *tuple_from_row(int64_t key, const struct stage_tensor *tensors, unsigned int nr,
				   const struct stage_receipt_record *receipt)
{
	size_t len = 0;
	struct tuple_block *result;
	char *room;

	for (unsigned int i = 0; i < nr; i++)
		len += tensors[i].ndim * sizeof(int64_t) +
		       (tensors[i].buf ? 0 : align_up(tensors[i].nbytes, sizeof(int64_t)));
	result = malloc(block_size(nr, len));
	if (!result)
		return NULL;
	room = tuple_begin(result, key, nr, receipt);
	result->tuple.token = receipt->token;
	result->tuple.deliveries = receipt->token ? receipt->deliveries : 0;
	for (unsigned int i = 0; i < nr; i++) {
		struct stage_tensor *tensor = &result->tensors[i];

		*tensor = tensors[i];
		tensor->shape = memcpy(room, tensor->shape, tensor->ndim * sizeof(int64_t));
		room += tensor->ndim * sizeof(int64_t);
		if (tensor->buf) {
			stage_buf_ref(tensor->buf);
			continue;
		}
		room += -(uintptr_t)room % PAYLOAD_ALIGN;
		tensor->data = memcpy(room, tensor->data, tensor->nbytes);
		room += align_up(tensor->nbytes, sizeof(int64_t));
	}
	return &result->tuple;
}

struct tuple_origin *tuple_origin(const struct stage_tuple *tuple)
{
	return &container_of(tuple, struct tuple_block, tuple)->origin;
}

void stage_tuple_release(struct stage_tuple *tuple)
{
	if (!tuple)
		return;
	for (unsigned int i = 0; i < tuple->nr_tensors; i++)
		if (tuple->tensors[i].buf)
			stage_buf_release(tuple->tensors[i].buf);
	block_unref(&container_of(tuple, struct tuple_block, tuple)->block);
}
