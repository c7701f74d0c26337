/* The state of a batch that is being read, and the writing of its rows, which both paths share. */
#pragma once

#include "core/batch.h"
#include "server/conn/memory.h"
#include "server/op/tuple.h"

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

static inline struct read_batch *batch_of(const struct request *req)
{
	return container_of(req->map.batch, struct read_batch, terms);
}

/* Fails if @record cannot be row @row of its field's column. */
int column_check(const struct request *req, const struct stage_tensor_record *record, uint32_t row);
/* Finds room for the @nr keys that were measured: @aside, if other requests may complete first. */
int batch_begin(struct request *req, uint32_t nr, bool aside);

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

static inline void begin_run(struct column *column, const struct value *value)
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
