/*
 * The fast path, for the usual batch: whole keys, popped. It moves them a field at a time, and
 * leaves all errors to read.c.
 */
#include "map/fastpath.h"
#include "server/batch/columns.h"
#include "server/batch/read.h"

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

/* Sets *@ragged to the fields that make a ragged run, and *@uneven to those of several runs. */
static bool measure_whole(struct request *req, const struct map_entry *first, uint32_t nr,
			  uint64_t *ragged, uint64_t *uneven)
{
	struct read_batch *batch = batch_of(req);

	*ragged = *uneven = batch->nr_runs = batch->runs_len = 0;
	for_each_bit(field, req->map.fields) {
		const struct value *value = to_value(first->values[field]);

		if (value->record.dtype == STAGE_STRING ||
		    (req->read_flags & STAGE_SQE_COLUMNS && column_check(req, &value->record, 0)))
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

bool batch_take_at_once(struct map *map, struct map_request *read, uint32_t nr)
{
	struct request *req = to_request(read);
	struct read_batch *batch = batch_of(req);
	struct map_entry *first = fastpath_first_whole(map);
	uint64_t ragged, uneven;

	if (!req->handle->named->fastpath || req->max_bytes || batch->max_size ||
	    concern_others(map, first, nr) || !measure_whole(req, first, nr, &ragged, &uneven) ||
	    tuple_check_reader(req) || refs_reserve(req->ring->conn, batch->nr_runs + 1) ||
	    batch_begin(req, nr, false))
		return false;
	for_each_bit(field, read->fields & ~uneven) {
		if (ragged & BIT(field))
			move_ragged(req, first, field, nr);
		else
			move_values(req, first, field, nr);
	}
	if (uneven)
		move_uneven(req, first, uneven, nr);
	move_keys(req, first, nr);
	return true;
}
