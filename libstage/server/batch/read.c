/*
 * Reads of several keys. The engine shows the keys twice: the first pass checks and measures them,
 * and the second writes the batch. Both find its runs in the same way.
 */
#include "server/batch/read.h"

#include <inttypes.h>

#include "core/batch.h"
#include "map/fastpath.h"
#include "server/conn/memory.h"
#include "server/op/tuple.h"
#include "server/ring/complete.h"
#include "server/ring/park.h"
#include "server/ring/returns.h"

/* The rows of one field, so far. */
struct column {
	uint64_t payload;	      /* the end of those that lie in the batch */
	struct stage_run_record *run; /* the last, in the second pass */
	uint32_t next_row;	      /* after the last run; 0 before the first */
	bool in_buffer;		      /* whether that run is */
	/* Of the last row that lay in a buffer. */
	uint32_t ref;
	const struct buffer *buffer;
	uint64_t end;
	/* The last run's record. */
	struct stage_tensor_record last;
	int64_t shape[STAGE_MAX_DIMS];
};

struct read_batch {
	struct map_batch terms;
	uint64_t ragged, max_size;
	uint64_t bytes;
	uint32_t nr_runs, runs_len;
	/* From the first delivery on. */
	struct stage_batch_record head;
	char *base;
	struct {
		struct stage_tensor_record record;
		int64_t shape[2];
	} carrier;
	struct column columns[];
};

static struct read_batch *batch_of(const struct request *req)
{
	return container_of(req->map.batch, struct read_batch, terms);
}

static void columns_reset(struct read_batch *batch, const struct map *map)
{
	for (unsigned int field = 0; field < map->config.nr_fields; field++) {
		batch->columns[field].next_row = 0;
		batch->columns[field].buffer = NULL;
	}
}

static inline bool same_dims(const struct column *column, const struct stage_tensor_record *record,
			     unsigned int from)
{
	if (record->ndim != column->last.ndim)
		return false;
	for (unsigned int dim = from; dim < record->ndim; dim++)
		if (record_shape(record)[dim] != column->shape[dim])
			return false;
	return true;
}

static inline bool follows(const struct column *column, const struct value *value)
{
	return value->buffer && value->buffer == column->buffer &&
	       value->record.offset == column->end;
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

static void begin_run(struct column *column, const struct value *value)
{
	memcpy(&column->last, &value->record, record_head_size(value->record.ndim));
	column->in_buffer = value->buffer;
	column->payload = align_up(column->payload, dtype_infos[value->record.dtype].align);
}

static inline void add_row(struct column *column, const struct value *value, uint32_t row)
{
	column->next_row = row + 1;
	if (value->buffer) {
		column->buffer = value->buffer;
		column->end = value->record.offset + value->record.nbytes;
	} else {
		column->payload += value->record.nbytes;
	}
}

static int refuse_column(const struct request *req, const struct stage_tensor_record *record,
			 const char *fault)
{
	return field_blame(req->handle->named->desc, record->field,
			   fail(-EINVAL, "key %" PRId64 " cannot be part of a column: %s",
				req->map.key, fault));
}

static int check_column(const struct request *req, const struct stage_tensor_record *record,
			uint32_t row)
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

		if (req->read_flags & STAGE_SQE_COLUMNS && check_column(req, record, row))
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

/* Finds room for the @nr keys that were measured: @aside, if other requests may complete first. */
static int begin_batch(struct request *req, uint32_t nr, bool aside)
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

static __hot_inline void write_run(struct request *req, struct column *column,
				   const struct value *value, uint32_t row)
{
	struct read_batch *batch = batch_of(req);
	struct stage_run_record *run =
		(void *)(batch->base + batch->head.runs_off + batch->head.runs_len);
	bool continues = follows(column, value);

	*run = (struct stage_run_record){ row, .flags = continues ? STAGE_RUN_CONTINUES : 0 };
	/* A copy of fixed size needs no call. */
	if (likely(record_head_size(value->record.ndim) == record_head_size(1)))
		memcpy(&run->tensor, &value->record, record_head_size(1));
	else
		memcpy(&run->tensor, &value->record, record_head_size(value->record.ndim));
	batch->head.runs_len += run_size(value->record.ndim);
	column->run = run;
	if (!value->buffer) {
		run->tensor.offset = column->payload;
		return;
	}
	if (!continues) {
		buffer_ref(value->buffer);
		column->ref = ref_grant(req->ring->conn, value->buffer);
		req->cqe.flags |= STAGE_CQE_REFS;
	}
	run->tensor.ref = column->ref;
}

/* Adds a row to the column's last run. */
static __hot_inline void write_row(struct read_batch *batch, struct column *column,
				   struct value *value, uint32_t row, bool shared)
{
	column->run->nr_rows++;
	if (shared)
		column->run->tensor.flags |= STAGE_TENSOR_SHARED;
	if (value->buffer)
		value->unseen = false;
	else
		memcpy(batch->base + column->payload, record_payload(&value->record),
		       value->record.nbytes);
	add_row(column, value, row);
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
		ret = begin_batch(req, batch->terms.gathered, true);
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

static inline struct map_entry *next_entry(const struct map_entry *entry)
{
	struct rank_node *next = entry->by_rank.next;

	return next ? container_of(next, struct map_entry, by_rank) : NULL;
}

/* Whether a field of @nr keys from @entry on makes one run. */
static bool is_one_run(const struct map_entry *entry, unsigned int field, uint32_t nr)
{
	const struct value *first = to_value(entry->values[field]);
	const uint64_t nbytes = first->record.nbytes, step = first->buffer ? nbytes : 0;
	const unsigned int ndim = first->record.ndim;

	for (uint64_t offset = first->record.offset; nr;
	     nr--, offset += step, entry = next_entry(entry)) {
		const struct value *value = to_value(entry->values[field]);

		if (value->buffer != first->buffer || value->record.offset != offset ||
		    value->record.nbytes != nbytes || value->record.ndim != ndim ||
		    (ndim > 1 && memcmp(record_shape(&value->record), record_shape(&first->record),
					ndim * sizeof(int64_t)) != 0))
			return false;
	}
	return true;
}

static bool concern_others(const struct map *map, const struct map_entry *entry, uint32_t nr)
{
	if (!map->unfinished && !map->counts.parked_puts)
		return false;
	for (; nr; nr--, entry = next_entry(entry))
		if (entry->unfinished || !list_empty(&entry->puts))
			return true;
	return false;
}

/* Whether a ragged column's rows lie end to end in one buffer, and so make one ragged run. */
static bool is_ragged_run(const struct map_entry *entry, unsigned int field, uint32_t nr,
			  struct column *column)
{
	const struct buffer *buffer = NULL;
	uint64_t end = 0;

	begin_run(column, to_value(entry->values[field]));
	for (; nr; nr--, entry = next_entry(entry)) {
		const struct value *value = to_value(entry->values[field]);

		if (!same_dims(column, &value->record, 1) ||
		    !value->buffer != !value->record.nbytes)
			return false;
		if (!value->buffer)
			continue;
		if (buffer && (value->buffer != buffer || value->record.offset != end))
			return false;
		buffer = value->buffer;
		end = value->record.offset + value->record.nbytes;
	}
	return buffer;
}

/* For a field that gets a run for each key. False if its rows make no column, and have to. */
static bool measure_uneven(struct request *req, const struct map_entry *entry, unsigned int field,
			   uint32_t nr)
{
	struct read_batch *batch = batch_of(req);
	struct column *column = &batch->columns[field];
	bool as_column = req->read_flags & STAGE_SQE_COLUMNS, ragged = batch->ragged & BIT(field);
	uint64_t payload = 0, runs_len = 0;

	begin_run(column, to_value(entry->values[field]));
	batch->nr_runs += nr;
	for (; nr; nr--, entry = next_entry(entry)) {
		const struct value *value = to_value(entry->values[field]);

		if (as_column && !same_dims(column, &value->record, ragged))
			return false;
		runs_len += run_size(value->record.ndim);
		payload += value->buffer ? 0 : value->record.nbytes;
	}
	column->payload = payload;
	batch->runs_len += runs_len;
	return batch->nr_runs <= STAGE_MAX_RUNS - STAGE_MAX_FIELDS;
}

/* Sets *@ragged to the fields that make a ragged run, and *@uneven to those that are not one run.
 */
static bool measure_whole(struct request *req, const struct map_entry *first, uint32_t nr,
			  uint64_t *ragged, uint64_t *uneven)
{
	struct read_batch *batch = batch_of(req);

	*ragged = *uneven = batch->nr_runs = batch->runs_len = 0;
	for_each_bit(field, req->map.fields) {
		const struct value *value = to_value(first->values[field]);

		if (value->record.dtype == STAGE_STRING ||
		    (req->read_flags & STAGE_SQE_COLUMNS && check_column(req, &value->record, 0)))
			return false;
		batch->columns[field].payload = value->buffer ? 0 : nr * value->record.nbytes;
		if (is_one_run(first, field, nr)) {
			batch->nr_runs++;
			batch->runs_len += run_size(value->record.ndim);
			continue;
		}
		if (batch->ragged & BIT(field) &&
		    is_ragged_run(first, field, nr, &batch->columns[field])) {
			*ragged |= BIT(field);
			batch->columns[field].payload = 0;
			batch->nr_runs++;
			batch->runs_len += run_size(value->record.ndim) + run_ends_size(nr);
			continue;
		}
		*uneven |= BIT(field);
		if (!measure_uneven(req, first, field, nr))
			return false;
	}
	return true;
}

static void move_values(struct request *req, const struct map_entry *entry, unsigned int field,
			uint32_t nr)
{
	struct read_batch *batch = batch_of(req);
	struct column *column = &batch->columns[field];
	const struct value *first = to_value(entry->values[field]);
	bool has_others = first->buffer && first->buffer->refs > nr, seen = false;
	size_t head_size = record_head_size(first->record.ndim);
	size_t size = first->buffer ? 0 : first->record.nbytes;
	struct server *server = req->ring->server;
	char *dst;

	write_run(req, column, first, 0);
	column->run->nr_rows = nr;
	for (dst = batch->base + column->payload; nr;
	     nr--, dst += size, entry = next_entry(entry)) {
		struct value *value = to_value(entry->values[field]);

		if (size)
			memcpy(dst, (char *)&value->record + head_size, size);
		else
			seen |= !value->unseen;
		value_free(server, value);
	}
	if (has_others && seen)
		column->run->tensor.flags = STAGE_TENSOR_SHARED;
}

static void move_ragged(struct request *req, const struct map_entry *entry, unsigned int field,
			uint32_t nr)
{
	struct read_batch *batch = batch_of(req);
	struct column *column = &batch->columns[field];
	struct server *server = req->ring->server;
	const struct map_entry *lead = entry;
	uint64_t length = 0, nbytes = 0, *ends;
	struct buffer *buffer;
	bool seen = false;

	while (!(buffer = to_value(lead->values[field])->buffer))
		lead = next_entry(lead);
	write_run(req, column, to_value(lead->values[field]), 0);
	ends = run_make_ragged(column->run, nr);
	batch->head.runs_len += run_ends_size(nr);
	for (; nr; nr--, entry = next_entry(entry)) {
		struct value *value = to_value(entry->values[field]);

		*ends++ = length += record_shape(&value->record)[0];
		nbytes += value->record.nbytes;
		seen |= value->buffer && !value->unseen;
		value_free(server, value);
	}
	record_shape(&column->run->tensor)[0] = (int64_t)length;
	column->run->tensor.nbytes = nbytes;
	/* The reader's own reference keeps the buffer. */
	if (seen && buffer->refs > 1)
		column->run->tensor.flags = STAGE_TENSOR_SHARED;
}

static void move_uneven(struct request *req, const struct map_entry *entry, uint64_t fields,
			uint32_t nr)
{
	struct read_batch *batch = batch_of(req);
	struct server *server = req->ring->server;

	for (uint32_t row = 0; row < nr; row++, entry = next_entry(entry)) {
		for_each_bit(field, fields) {
			struct value *value = to_value(entry->values[field]);
			struct column *column = &batch->columns[field];
			bool shared = value_is_shared(value, true);

			write_run(req, column, value, row);
			write_row(batch, column, value, row, shared);
			value_free(server, value);
		}
	}
}

static void move_keys(struct request *req, struct map_entry *entry, uint32_t nr)
{
	struct read_batch *batch = batch_of(req);
	struct named_map *named = req->handle->named;
	struct stage_receipt_record *receipt = (void *)(batch->base + batch->head.receipts_off);
	int64_t *key = (void *)(batch->base + batch->head.keys_off);
	const uint32_t epoch = named->epoch;

	for (struct map_entry *next; nr; nr--, entry = next) {
		next = next_entry(entry);
		*key++ = entry_key(entry);
		*receipt++ = (struct stage_receipt_record){ 0, entry->by_rank.rank, entry->born,
							    entry->deliveries, epoch };
		fastpath_popped(&named->map, entry);
	}
}

/* The fast path, for the usual batch: whole keys. It leaves all errors to the other. */
bool batch_take_at_once(struct map *map, struct map_request *read, uint32_t nr)
{
	struct request *req = to_request(read);
	struct read_batch *batch = batch_of(req);
	struct map_entry *first = fastpath_first_whole(map);
	uint64_t ragged, uneven;

	if (!req->handle->named->fastpath || req->max_bytes || batch->max_size ||
	    concern_others(map, first, nr) || !measure_whole(req, first, nr, &ragged, &uneven) ||
	    tuple_check_reader(req) || refs_reserve(req->ring->conn, batch->nr_runs + 1) ||
	    begin_batch(req, nr, false))
		return false;
	for_each_bit(field, read->fields & ~uneven)
		(ragged & BIT(field) ? move_ragged : move_values)(req, first, field, nr);
	if (uneven)
		move_uneven(req, first, uneven, nr);
	move_keys(req, first, nr);
	return true;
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
		{ min_u64(terms.count, STAGE_MAX_BATCH), terms.min_count, terms.linger },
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
