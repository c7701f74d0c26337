/* Requests and completions in flat form: the uapi's own records, with every payload inline. */
#include <inttypes.h>
#include <string.h>

#include "client/prep/prep.h"
#include "client/ring/holds.h"
#include "client/ring/result.h"
#include "core/batch.h"
#include "io/undo.h"

static bool goes_in_pool(const struct stage_tensor_record *flat)
{
	return flat->nbytes > STAGE_MAX_INLINE;
}

/*
 * Returns the bytes that @len bytes of flat records take in a ring. It checks only what the server
 * will not see: that no record names a buffer, and the payloads that go in the pool.
 */
static int64_t measure_records(const struct stage_tensor_record *flat, size_t len,
			       uint64_t max_payload)
{
	uint64_t payload = 0;
	size_t ring_len = 0;

	for (size_t size; len; len -= size, flat = record_next(flat)) {
		int ret;

		size = record_measure(flat, len, len);
		if (!size || flat->ref || flat->offset)
			return fail(-EINVAL, "a tensor's record is malformed, or names a buffer");
		ret = goes_in_pool(flat) ? record_check(flat) : 0;
		if (ret)
			return ret;
		payload += flat->nbytes;
		ring_len += goes_in_pool(flat) ? record_head_size(flat->ndim) : size;
	}
	if (payload > max_payload)
		return fail(-E2BIG, "the payload is past the max_payload of %" PRIu64 " bytes",
			    max_payload);
	return (int64_t)ring_len;
}

static int copy_record(struct stage_ring *ring, struct stage_tensor_record *dst,
		       const struct stage_tensor_record *flat)
{
	struct stage_buf *buf;
	int ret;

	memcpy(dst, flat, goes_in_pool(flat) ? record_head_size(flat->ndim) : record_size(flat));
	if (!goes_in_pool(flat))
		return 0;
	ret = holds_reserve(ring, 1) ?:
				       buf_alloc_for(
					       ring->ctx, flat->nbytes,
					       &(struct stage_opts){ sizeof(struct stage_opts),
								     .deadline = ring_pending_sqe(ring)->deadline },
					       &buf);
	if (ret) {
		holds_undo(ring);
		return ret;
	}
	memcpy(buf->data, record_payload(flat), flat->nbytes);
	holds_add(ring, buf);
	buf_mark_copy(buf);
	buf_name_in_record(buf, buf->data, dst);
	return 0;
}

/* Its runs could name buffers too. */
static int check_flat_batch(const struct stage_tensor_record *flat, size_t len)
{
	const struct stage_batch_record *head = record_payload(flat);
	int ret;

	if (record_size(flat) != len || flat->nbytes < sizeof(*head))
		return fail(-EINVAL, "the record that carries the batch is malformed");
	ret = batch_check_head(head, flat->nbytes);
	if (!ret)
		ret = batch_check_runs(head, (const char *)head + head->runs_off, flat->nbytes);
	if (ret < 0)
		return ret;
	for_each_run(run, (const char *)head + head->runs_off, head->runs_len)
		if (run->tensor.ref)
			return fail(-EINVAL, "a run of the batch names a buffer");
	return 0;
}

static int copy_args(struct stage_ring *ring, const struct stage_sqe *raw, const char *args,
		     uint64_t max_payload)
{
	bool is_batch = raw->opcode == STAGE_OP_PUT_BATCH || raw->opcode == STAGE_OP_RETURN_BATCH;
	/*
	 * Any other opcode that chooses fields has records, so a new one cannot let a reference in.
	 */
	bool has_records = is_batch || raw->opcode == STAGE_OP_RETURN ||
			   (raw->fields && !opcode_reads_batch(raw->opcode));
	int64_t len = has_records ? measure_records((const void *)args, raw->arg_len, max_payload) :
				    raw->arg_len;
	void *dst;

	if (len < 0)
		return (int)len;
	if (is_batch && check_flat_batch((const void *)args, raw->arg_len))
		return -EINVAL;
	if (len >= ring->mem.arg_size)
		return fail(-E2BIG, "the arguments are larger than the ring's argument area");
	dst = ring_reserve_args(ring, len);
	if (!dst)
		return fail_args_full();
	if (!has_records) {
		memcpy(dst, args, len);
		return 0;
	}
	for (const void *flat = args; flat != args + raw->arg_len; flat = record_next(flat)) {
		int ret = copy_record(ring, dst, flat);

		if (ret)
			return ret;
		dst = record_next(dst);
	}
	return 0;
}

int stage_prep_raw(struct stage_sqe *sqe, const struct stage_sqe *raw, const void *args,
		   uint64_t max_payload)
{
	struct stage_sqe blank;
	int ret;

	if (!claim_pending_sqe(sqe))
		return prep_refuse(sqe);
	if (!raw || (raw->arg_len && !args) || !max_payload)
		return fail(-EINVAL, "the request or its arguments are NULL, or max_payload is 0");
	if (raw->opcode == STAGE_OP_ALLOC)
		return fail(-EINVAL, "a request that is passed on cannot allocate shared memory");
	if (raw->flags & STAGE_SQE_GIVE_UP)
		return fail(-EINVAL, "only stage_ring_give_up() can give up a request");
	if (raw->flags & STAGE_SQE_RECEIPT || (raw->opcode == STAGE_OP_RETURN_BATCH && !raw->map))
		return fail(
			-EINVAL,
			"a return that is passed on has no receipt, and a batch's needs its map");
	if (raw->arg_off || raw->resv2)
		return fail(-EINVAL, "the SQE's arg_off or a reserved member is not zero");
	blank = *sqe;
	*sqe = *raw;
	sqe->user_data = blank.user_data;
	sqe->resv2 = blank.resv2;
	if (opcode_is_read(raw->opcode)) {
		sqe->flags |= STAGE_SQE_TO_HOST;
		sqe->value = min_u64(raw->value ?: UINT64_MAX, max_payload);
	}
	ret = raw->arg_len ? copy_args(pending_sqe_ring(sqe), raw, args, max_payload) : 0;
	if (!ret)
		queue_pending_sqe(pending_sqe_ring(sqe), sqe);
	return ret;
}

/* Returns as flatten_args(). */
static size_t flatten_batch(const struct stage_ring *ring, const struct stage_cqe *cqe, char *dst)
{
	const struct stage_tensor_record *record = cqe_args(ring, cqe);
	const char *batch = record->ref ? ring->ctx->pool + record->offset : record_payload(record);
	uint64_t size =
		batch_flatten(dst ? dst + record_head_size(1) : NULL, batch, ring->ctx->pool);

	if (dst)
		carrier_init((void *)dst, size);
	return record_head_size(1) + size;
}

/* Returns the size of @cqe's arguments in flat form, and writes them unless @dst is NULL. */
static size_t flatten_args(const struct stage_ring *ring, const struct stage_cqe *cqe, char *dst)
{
	const char *args = cqe_args(ring, cqe);
	const struct stage_tensor_record *record = cqe_first_record(ring, cqe);
	size_t len = cqe->nr_tensors ? (size_t)((const char *)record - args) : cqe->arg_len;

	if (cqe->nr_tensors && opcode_reads_batch(cqe->opcode))
		return flatten_batch(ring, cqe, dst);
	if (dst)
		memcpy(dst, args, len);
	for (unsigned int i = 0; i < cqe->nr_tensors; i++, record = record_next(record)) {
		const struct stage_tensor_record head = { record->dtype, record->ndim,
							  record->field,
							  record->flags & STAGE_TENSOR_MISSING,
							  .nbytes = record->nbytes };

		if (dst) {
			/*
			 * The padding is zeroed, since the ring's may hold another client's bytes.
			 */
			struct stage_tensor_record *flat = memset(dst + len, 0, record_size(&head));

			*flat = head;
			memcpy(record_shape(flat), record_shape(record),
			       head.ndim * sizeof(int64_t));
			memcpy(record_payload(flat),
			       record->ref ? ring->ctx->pool + record->offset :
					     record_payload(record),
			       head.nbytes);
		}
		len += record_size(&head);
	}
	return len;
}

int64_t stage_cqe_copy_args(struct stage_ring *ring, const struct stage_cqe *cqe, void *dst,
			    size_t size)
{
	size_t len;

	if (!ring || !cqe || cqe != ring_head(ring) || ring->head_taken)
		return fail(-EINVAL,
			    "that is not the ring's oldest completion, or is taken already");
	if (cqe->flags & STAGE_CQE_DEVICE)
		return fail(-ENODEV, "the result is in device memory: read it with STAGE_TO_HOST");
	len = flatten_args(ring, cqe, NULL);
	if (len <= size) {
		flatten_args(ring, cqe, dst);
		ring_mark_delivered(ring);
	}
	return (int64_t)len;
}
