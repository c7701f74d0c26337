/*
 * Reads of several keys. The engine shows the keys twice: the first pass checks and measures them,
 * and the second writes the batch. Both find its runs in the same way.
 */
#include "server/batch/read.h"

#include <inttypes.h>

#include "server/batch/columns.h"
#include "server/conn/memory.h"
#include "server/op/tuple.h"
#include "server/ring/complete.h"
#include "server/ring/park.h"
#include "server/ring/returns.h"

static void columns_reset(struct read_batch *batch, const struct map *map)
{
	for (unsigned int field = 0; field < map->config.nr_fields; field++) {
		batch->columns[field].next_row = 0;
		batch->columns[field].buffer = NULL;
	}
}

static inline bool extends_run(const struct column *column, const struct value *value, uint32_t row)
{
	const struct stage_tensor_record *record = &value->record;

	if (!row || column->next_row != row || column->in_buffer != !!value->buffer ||
	    record->nbytes != column->last.nbytes || record->flags != column->last.flags ||
	    !same_dims(column, record, 0))
		return false;
	/* Only strings can have a size that would leave the next row misaligned. */
	if (unlikely(record->dtype == STAGE_STRING) && record->nbytes % sizeof(uint64_t))
		return false;
	return !value->buffer || follows(column, value);
}

static int refuse_column(const struct request *req, const struct stage_tensor_record *record,
			 const char *fault)
{
	return field_blame(req->handle->named->desc, record->field,
			   fail(-EINVAL, "key %" PRId64 " cannot be part of a column: %s",
				req->map.key, fault));
}

int column_check(const struct request *req, const struct stage_tensor_record *record, uint32_t row)
{
	const struct read_batch *batch = batch_of(req);
	const struct column *column = &batch->columns[record->field];
	bool ragged = batch->ragged & BIT(record->field);
	char own[SHAPE_TEXT_SIZE], others[SHAPE_TEXT_SIZE];

	if (unlikely(record->flags & STAGE_TENSOR_MISSING))
		return refuse_column(req, record, "the field is missing, so read it as a row");
	if (unlikely(ragged ? !record->ndim : record->ndim == STAGE_MAX_DIMS))
		return refuse_column(req, record,
				     ragged ? "a scalar has no dimension to be ragged in" :
					      "one more dimension is past STAGE_MAX_DIMS");
	if (likely(!row || same_dims(column, record, ragged)))
		return 0;
	error_set("its shape is %s, and that of the keys before it %s",
		  shape_format(own, record_shape(record), record->ndim),
		  shape_format(others, column->shape, column->last.ndim));
	return refuse_column(req, record, stage_last_error());
}

/* At most how many bytes of a batch are not payload, once it has gathered @nr_keys. */
static uint64_t records_size(const struct read_batch *batch, uint32_t nr_keys)
{
	return nr_keys * (sizeof(int64_t) + sizeof(struct stage_receipt_record)) + batch->runs_len +
	       (uint64_t)batch->nr_runs * STAGE_ARG_ALIGN;
}

/* Returns as batch_gather(). */
static int check_key(const struct request *req, struct map_value *const *values, uint32_t row)
{
	struct read_batch *batch = batch_of(req);
	uint64_t bytes = batch->bytes;

	for_each_bit(field, req->map.fields) {
		const struct stage_tensor_record *record = &to_value(values[field])->record;

		if (req->read_flags & STAGE_SQE_COLUMNS && column_check(req, record, row))
			return -EINVAL;
		bytes += record->nbytes;
	}
	if (unlikely(req->max_bytes) && bytes > req->max_bytes)
		return row ? MAP_BATCH_FULL : tuple_too_large(req, bytes);
	if (unlikely(batch->max_size) && row && bytes + records_size(batch, row) > batch->max_size)
		return MAP_BATCH_FULL;
	if (unlikely(batch->nr_runs > STAGE_MAX_RUNS - STAGE_MAX_FIELDS))
		return MAP_BATCH_FULL;
	batch->bytes = bytes;
	return 0;
}

int batch_gather(struct map *map, struct map_request *read, const struct map_entry *entry)
{
	struct request *req = to_request(read);
	struct read_batch *batch = batch_of(req);
	uint32_t row = batch->terms.gathered;
	struct stand_ins stand_ins;
	struct map_value *const *values = values_of(req, entry, &stand_ins);
	int ret;

	if (!row) {
		batch->bytes = batch->nr_runs = batch->runs_len = 0;
		columns_reset(batch, map);
		for (unsigned int field = 0; field < map->config.nr_fields; field++)
			batch->columns[field].payload = 0;
	}
	ret = check_key(req, values, row);
	if (unlikely(ret))
		return ret;
	for_each_bit(field, read->fields) {
		const struct value *value = to_value(values[field]);
		struct column *column = &batch->columns[field];

		/* A copy from a GPU gives each row a buffer of its own. */
		if (!extends_run(column, value, row) ||
		    (req->read_flags & STAGE_SQE_TO_HOST && value->record.segment)) {
			begin_run(column, value);
			batch->nr_runs++;
			batch->runs_len += run_size(value->record.ndim);
		}
		add_row(column, value, row);
	}
	return 0;
}

int batch_begin(struct request *req, uint32_t nr, bool aside)
{
	struct read_batch *batch = batch_of(req);
	const struct named_map *named = req->handle->named;
	struct stage_tensor_record *carrier = &batch->carrier.record, *reply;
	uint64_t size = batch_lay_out(&batch->head, nr, true, true, batch->runs_len);
	int ret;

	batch->head.runs_len = 0;
	batch->head.map = named->id;
	batch->head.ragged = batch->ragged;
	batch->head.group = req->map.group == MAP_DEAD ? STAGE_GROUP_DEAD : req->map.group;
	batch->head.flags = req->read_flags & STAGE_SQE_COLUMNS;
	columns_reset(batch, &named->map);
	for (unsigned int field = 0; field < named->map.config.nr_fields; field++) {
		uint64_t len = batch->columns[field].payload;

		batch->columns[field].payload = size;
		size += align_up(len, COLUMN_ALIGN);
	}
	carrier_init(carrier, size);
	ret = size > STAGE_MAX_INLINE_BATCH ? memory_grant_reply(req->ring->conn, carrier) : 0;
	if (ret)
		return ret;
	reply = aside ? reply_reserve_aside(req, record_size(carrier)) :
			reply_reserve(req, record_size(carrier));
	if (!reply) {
		ref_drop(req->ring->conn, carrier->ref);
		return fail_nomem();
	}
	memcpy(reply, &batch->carrier, sizeof(batch->carrier));
	batch->base = carrier->ref ? named->server->pool.shm.base + carrier->offset :
				     record_payload(reply);
	req->cqe.flags |= carrier->ref ? STAGE_CQE_REFS : 0;
	return 0;
}

static void write_receipt(struct request *req, const struct map_entry *entry, uint32_t row)
{
	struct read_batch *batch = batch_of(req);
	struct receipt receipt = receipt_for(req, entry);
	bool leased = req->map.op == MAP_LEASE_MANY;

	((int64_t *)(batch->base + batch->head.keys_off))[row] = receipt.key;
	((struct stage_receipt_record *)(batch->base + batch->head.receipts_off))[row] =
		(struct stage_receipt_record){ leased ? req->map.token : 0, receipt.rank,
					       receipt.born, receipt.deliveries + leased,
					       receipt.epoch };
}

/* A key that was dropped between the two passes can split a run in two. The batch then ends. */
static bool runs_fit(const struct request *req, struct map_value *const *values, uint32_t row)
{
	const struct read_batch *batch = batch_of(req);
	uint32_t len = batch->head.runs_len;

	if (likely(len + STAGE_MAX_FIELDS * run_size(STAGE_MAX_DIMS) <= batch->runs_len))
		return true;
	for_each_bit(field, req->map.fields) {
		const struct value *value = to_value(values[field]);

		if (!extends_run(&batch->columns[field], value, row))
			len += run_size(value->record.ndim);
	}
	return len <= batch->runs_len;
}

int batch_deliver(struct request *req, const struct map_entry *entry,
		  struct map_value *const *values)
{
	struct read_batch *batch = batch_of(req);
	uint32_t row = batch->terms.taken;
	bool popped = tuple_is_popped(req);
	int ret = refs_reserve(req->ring->conn, count_bits(req->map.fields) + 1);

	if (!ret && !row)
		ret = tuple_check_reader(req);
	if (!ret && !row)
		ret = batch_begin(req, batch->terms.gathered, true);
	if (!ret && !runs_fit(req, values, row))
		ret = -ENOSPC;
	if (unlikely(ret))
		return ret;
	write_receipt(req, entry, row);
	for_each_bit(field, req->map.fields) {
		struct value *value = to_value(values[field]);
		struct column *column = &batch->columns[field];
		bool shared = value_is_shared(value, popped);

		if (!extends_run(column, value, row)) {
			begin_run(column, value);
			write_run(req, column, value, row);
		}
		write_row(batch, column, value, row, shared);
	}
	return 0;
}

void batch_reply(struct request *req)
{
	struct read_batch *batch = batch_of(req);

	batch->head.nr_keys = batch->terms.taken;
	memcpy(batch->base, &batch->head, sizeof(batch->head));
	keep_receipt(req->ring, receipt_of(req->handle->named, 0, -1));
	req->cqe.value = batch->terms.taken;
	req->cqe.nr_tensors = 1;
	free(batch);
}

void batch_abandon(struct request *req)
{
	free(batch_of(req));
}

int batch_tell_count(struct request *req, int res)
{
	const struct map_batch *terms = req->map.batch;
	bool is_all;

	if (!terms->only_counts || (res != MAP_COUNTED && res != -EAGAIN && res != -ETIMEDOUT))
		return res;
	req->cqe.value = map_count_batch(map_seen_by(&req->handle->named->map, req->map.group),
					 terms, &is_all);
	req->cqe.value |= is_all ? STAGE_COUNT_ENDED : 0;
	return fail(MAP_COUNTED, "the keys were only counted");
}

static int read_terms(const struct request *req, const struct stage_sqe *sqe,
		      struct stage_batch_terms *terms)
{
	if (sqe->arg_len != sizeof(*terms))
		return fail(-EINVAL, "%u bytes are not the terms of a batch", sqe->arg_len);
	memcpy(terms, request_args(req, sqe), sizeof(*terms));
	compiler_barrier();
	terms->min_count = terms->min_count ?: 1;
	if (terms->min_count > terms->count)
		return fail(-EINVAL, "a batch needs 1 <= min_count <= count, not %u and %u",
			    terms->min_count, terms->count);
	if (terms->min_count > STAGE_MAX_BATCH)
		return fail(-E2BIG, "a read is limited to %d keys (STAGE_MAX_BATCH)",
			    STAGE_MAX_BATCH);
	if (terms->ragged & ~(sqe->flags & STAGE_SQE_COLUMNS ? req->map.fields : 0))
		return fail(-EINVAL, "only a field that is read as a column can be ragged");
	return 0;
}

int op_read_batch(struct request *req, const struct stage_sqe *sqe)
{
	struct map *map = &req->handle->named->map;
	struct stage_batch_terms terms;
	struct read_batch *batch;
	int ret = tuple_prepare_read(
		req, sqe, sqe->opcode == STAGE_OP_POP_BATCH ? MAP_POP_MANY : MAP_LEASE_MANY);

	if (!ret)
		ret = read_terms(req, sqe, &terms);
	if (ret)
		return ret;
	batch = malloc(sizeof(*batch) + map->config.nr_fields * sizeof(struct column));
	if (!batch)
		return fail_nomem();
	*batch = (struct read_batch){
		{ min_u64(terms.count, STAGE_MAX_BATCH), terms.min_count, terms.linger,
		  sqe->flags & STAGE_SQE_ALL },
		terms.ragged,
		terms.max_size,
	};
	req->map.any_key = true;
	req->map.batch = &batch->terms;
	map_read(map, &req->map);
	return OP_HANDLED;
}

void op_read_batch_cancel(struct request *req, int res)
{
	struct map *map = &req->handle->named->map;

	if (res != -ETIMEDOUT) {
		map_cancel(map, &req->map, res);
		return;
	}
	request_drop_deadline(req);
	map_hurry(map, &req->map, res);
}
