/* The result of a read of several keys: its rows as tuples, as columns, and on their way back. */
#include "client/batch/result.h"

#include <stdlib.h>
#include <string.h>

#include "client/batch/strings.h"
#include "client/gpu/copy.h"
#include "client/gpu/import.h"
#include "client/gpu/release.h"
#include "client/prep/prep.h"
#include "client/ring/holds.h"
#include "client/ring/result.h"
#include "core/batch.h"
#include "io/undo.h"

struct run_view {
	const struct stage_run_record *run;
	char *data;
	struct stage_buf *buf; /* that holds it; NULL if it lies in the batch's own memory */
	struct device_place place;
};

/* The rows of one field. */
struct field_view {
	struct run_view *runs;
	uint32_t nr_runs;
	/* If it is a column. */
	int64_t *offsets;
	void *gathered;
	struct stage_buf *gathered_on_gpu;
	int64_t shape[STAGE_MAX_DIMS];
};

/* Followed by what its pointers lead to. */
struct batch_block {
	struct block block;
	struct stage_batch batch;
	struct stage_ctx *ctx;
	const struct stage_batch_record *head;
	uint64_t size;
	struct stage_buf *carrier; /* NULL if the batch was copied from the ring */
	struct stage_buf *bufs;	   /* of the runs */
	uint32_t nr_bufs, nr_fields;
	struct field_view *fields;
	bool returned, rows_dropped;
};

/* A batch in a completion, checked and counted. */
struct survey {
	const struct stage_tensor_record *record;
	const struct stage_batch_record *head;
	uint64_t fields;
	uint32_t nr_runs, nr_bufs;
	uint32_t runs_of[STAGE_MAX_FIELDS];
};

#define for_each_run_in(run, head) \
	for_each_run(run, (const char *)(head) + (head)->runs_off, (head)->runs_len)

static struct batch_block *block_of(const struct stage_batch *batch)
{
	return container_of(batch, struct batch_block, batch);
}

/* It may come from another host, so nothing in it is trusted. */
static int survey_batch(struct stage_ring *ring, const struct stage_cqe *cqe, struct survey *survey)
{
	const struct stage_tensor_record *record = cqe_args(ring, cqe);
	const struct stage_batch_record *head =
		record->ref ? ring->ctx->pool + record->offset : record_payload(record);
	uint64_t in_buffers = 0;
	int nr;

	if (record->nbytes < sizeof(*head) || batch_check_head(head, record->nbytes) ||
	    !head->keys_off || !head->receipts_off)
		return fail(-EPROTO, "the server's batch is malformed");
	nr = batch_check_runs(head, (const char *)head + head->runs_off, record->nbytes);
	if (nr < 0)
		return -EPROTO;
	survey->record = record;
	survey->head = head;
	survey->nr_runs = nr;
	survey->fields = survey->nr_bufs = 0;
	for_each_run_in(run, head) {
		unsigned int field = run->tensor.field;

		if (!(survey->fields & BIT(field)))
			survey->runs_of[field] = 0;
		survey->fields |= BIT(field);
		survey->runs_of[field]++;
		survey->nr_bufs += run_owns_ref(run);
		in_buffers |= (uint64_t)run_owns_ref(run) << field;
		if (run->tensor.ref ? ring->ctx->flat_batches || !(in_buffers & BIT(field)) :
				      run->tensor.segment)
			return fail(-EPROTO, "the server's batch names memory that is not there");
	}
	return 0;
}

void batch_drop_unseen(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	struct survey survey;

	if (survey_batch(ring, cqe, &survey))
		return;
	for_each_run_in(run, survey.head)
		if (run_owns_ref(run))
			ref_release(ring->ctx, run->tensor.ref);
}

static void *carve(char **room, size_t size)
{
	void *start = *room;

	*room += size;
	return start;
}

/* Takes no reference yet, so that free() undoes it. */
static struct batch_block *block_new(struct stage_ctx *ctx, const struct survey *survey)
{
	uint32_t nr_fields = count_bits(survey->fields), nr_bufs = survey->nr_bufs + 1;
	size_t copied = survey->record->ref ? 0 : survey->record->nbytes;
	char *room = malloc(sizeof(struct batch_block) + nr_bufs * sizeof(struct stage_buf) +
			    nr_fields * (sizeof(struct field_view) + sizeof(struct stage_column)) +
			    survey->nr_runs * sizeof(struct run_view) + COLUMN_ALIGN + copied);
	struct batch_block *block;
	struct field_view *view;

	if (!room)
		return NULL;
	block = carve(&room, sizeof(*block));
	*block = (struct batch_block){ { 1 },
				       .ctx = ctx,
				       .head = survey->head,
				       .size = survey->record->nbytes,
				       .nr_fields = nr_fields };
	block->bufs = carve(&room, nr_bufs * sizeof(*block->bufs));
	block->batch.columns = carve(&room, nr_fields * sizeof(struct stage_column));
	view = block->fields = carve(&room, nr_fields * sizeof(*view));
	for_each_bit(field, survey->fields) {
		memset(view, 0, offsetof(struct field_view, shape));
		view++->runs = carve(&room, survey->runs_of[field] * sizeof(struct run_view));
	}
	if (copied)
		block->head = memcpy(room + -(uintptr_t)room % COLUMN_ALIGN, survey->head, copied);
	block->batch.keys = (const int64_t *)((const char *)block->head + block->head->keys_off);
	block->batch.nr_keys = block->head->nr_keys;
	return block;
}

/* Sorts the runs by field, and finds where their rows lie and which buffer will hold each. */
static int locate_runs(struct batch_block *block, const struct survey *survey)
{
	struct stage_buf *last_buf[STAGE_MAX_FIELDS];

	block->carrier = survey->record->ref ? &block->bufs[survey->nr_bufs] : NULL;
	for_each_run_in(run, block->head) {
		const struct stage_tensor_record *tensor = &run->tensor;
		struct field_view *field =
			&block->fields[count_bits(survey->fields & (BIT(tensor->field) - 1))];
		struct run_view *view = &field->runs[field->nr_runs++];
		int ret = 0;

		if (run_owns_ref(run))
			last_buf[tensor->field] = &block->bufs[block->nr_bufs++];
		*view = (struct run_view){ run,
					   NULL,
					   tensor->ref ? last_buf[tensor->field] : block->carrier,
					   { tensor->ref ? block->ctx->pool :
							   (char *)block->head } };
		if (unlikely(tensor->segment))
			ret = segment_locate(block->ctx, tensor->segment, (int)tensor->cuda_ordinal,
					     &view->place);
		if (ret)
			return ret;
		view->data = (char *)((uintptr_t)view->place.origin + tensor->offset);
	}
	return 0;
}

static void take_buf(struct batch_block *block, struct stage_buf *buf,
		     const struct stage_tensor_record *record)
{
	buf_init(buf, block->ctx, record->ref, record->offset, 0);
	buf->block = &block->block;
	block->block.users++;
}

static void take_refs(struct batch_block *block, const struct survey *survey)
{
	if (block->carrier) {
		take_buf(block, block->carrier, survey->record);
		block->carrier->size = block->size;
	}
	for (struct field_view *field = block->fields; field < block->fields + block->nr_fields;
	     field++) {
		for (struct run_view *view = field->runs; view < field->runs + field->nr_runs;
		     view++) {
			const struct stage_tensor_record *tensor = &view->run->tensor;

			if (run_owns_ref(view->run))
				take_buf(block, view->buf, tensor);
			if (run_owns_ref(view->run) && tensor->segment)
				buf_place(view->buf, tensor->offset, &view->place);
			if (tensor->ref)
				view->buf->size += run_bytes(view->run);
		}
	}
}

/* The first row of a run, or all of a ragged one. */
static struct stage_tensor tensor_of(const struct run_view *view)
{
	const struct stage_tensor_record *record = &view->run->tensor;
	struct stage_tensor tensor = {
		.data = view->data,
		.buf = record->nbytes ? view->buf : NULL,
		.shape = record_shape(record),
		.nbytes = record->nbytes,
		.ndim = record->ndim,
		.dtype = record->dtype,
		.field = record->field,
		.flags = record->flags,
	};

	if (unlikely(record->segment)) {
		tensor.buf = view->buf;
		tensor.device_type = STAGE_ON_CUDA;
		tensor.device_id = view->place.ordinal;
		tensor.stream = STAGE_NO_STREAM;
	}
	return tensor;
}

/* Copies the rows of a column that lie apart. @values describes the whole, but for where it is. */
static int gather(struct batch_block *block, struct field_view *field, struct stage_tensor *values)
{
	const struct run_view *view = field->runs, *end = view + field->nr_runs;
	char *dst;
	int ret = 0;

	if (values->device_type)
		ret = buf_alloc_private(block->ctx, values->device_id, values->nbytes,
					&field->gathered_on_gpu);
	else if (posix_memalign(&field->gathered, COLUMN_ALIGN, values->nbytes))
		ret = fail_nomem();
	if (ret)
		return ret;
	values->buf = field->gathered_on_gpu;
	values->data = dst = values->buf ? values->buf->data : field->gathered;
	values->flags = 0;
	for (; !ret && view < end; dst += run_bytes(view++->run)) {
		if (!values->device_type)
			stage_parallel_memcpy(block->ctx->threads, dst, view->data,
					      run_bytes(view->run));
		else if (run_bytes(view->run))
			ret = copy_to_card(values->buf, dst, view->data, run_bytes(view->run),
					   view->run->tensor.segment);
	}
	return ret;
}

/* As gather(), for strings. */
static int gather_strings(struct field_view *field, struct stage_tensor *values)
{
	const struct run_view *view, *last = field->runs + field->nr_runs;
	struct stage_string *strings, *end;
	size_t count = 0;
	int ret = 0;

	for (view = field->runs; view < last; view++) {
		struct stage_tensor row = tensor_of(view);

		count += view->run->nr_rows * strings_count(&row);
	}
	strings = end = calloc(count ?: 1, sizeof(*strings));
	if (!strings)
		return fail_nomem();
	for (view = field->runs; view < last; view++) {
		struct stage_tensor row = tensor_of(view);

		for (uint32_t i = 0; !ret && i < view->run->nr_rows; i++) {
			row.data = view->data + i * row.nbytes;
			ret = strings_list(&row, &end);
		}
	}
	if (!ret)
		ret = strings_join(strings, count, values);
	if (!ret)
		field->gathered = values->data;
	free(strings);
	return ret;
}

/* The server has checked the rows. This check is for a server that only claims to be one. */
static bool suits_column(const struct stage_run_record *run, const struct stage_run_record *first,
			 bool ragged)
{
	const struct stage_tensor_record *own = &run->tensor, *model = &first->tensor;

	if (own->flags & STAGE_TENSOR_MISSING || (own->dtype == STAGE_STRING && own->segment) ||
	    (run_is_ragged(run) && !ragged))
		return false;
	return own->dtype == model->dtype && own->ndim == model->ndim &&
	       (ragged ? own->ndim : own->ndim < STAGE_MAX_DIMS) &&
	       !memcmp(record_shape(own) + ragged, record_shape(model) + ragged,
		       (own->ndim - ragged) * sizeof(int64_t));
}

static int measure_column(const struct batch_block *block, struct field_view *field, bool ragged,
			  struct stage_tensor *values)
{
	const struct stage_run_record *first = field->runs->run;
	uint32_t row = 0, nr_keys = block->batch.nr_keys;
	uint64_t length = 0;

	field->offsets = ragged ? malloc((nr_keys + 1) * sizeof(int64_t)) : NULL;
	if (ragged && !field->offsets)
		return fail_nomem();
	for (uint32_t i = 0; i < field->nr_runs; i++) {
		const struct stage_run_record *run = field->runs[i].run;

		if (run->first != row || !suits_column(run, first, ragged))
			break;
		for (uint32_t n = 0; ragged && n < run->nr_rows; n++) {
			field->offsets[row + n] = (int64_t)length;
			length += run_is_ragged(run) ? run_row_length(run, n) :
						       (uint64_t)record_shape(&run->tensor)[0];
		}
		row += run->nr_rows;
	}
	if (row != nr_keys)
		return fail(-EPROTO, "the server's batch does not make columns");
	if (ragged)
		field->offsets[row] = (int64_t)length;
	field->shape[0] = ragged ? (int64_t)length : nr_keys;
	memcpy(field->shape + 1, record_shape(&first->tensor) + ragged,
	       (first->tensor.ndim - ragged) * sizeof(int64_t));
	values->shape = field->shape;
	values->ndim = first->tensor.ndim + !ragged;
	return 0;
}

static int make_column(struct batch_block *block, struct field_view *field,
		       struct stage_column *column)
{
	struct stage_tensor *values = &column->values;
	bool apart = false;
	int ret;

	*column = (struct stage_column){ tensor_of(field->runs) };
	values->nbytes = 0;
	for (const struct run_view *view = field->runs; view < field->runs + field->nr_runs;
	     view++) {
		uint64_t size = values->nbytes;

		if (!run_bytes(view->run))
			continue;
		if (!size)
			*values = tensor_of(view);
		apart |= view->buf != values->buf || view->data != (char *)values->data + size;
		values->nbytes = size + run_bytes(view->run);
		values->flags |= view->run->tensor.flags;
	}
	ret = measure_column(block, field, block->head->ragged & BIT(values->field), values);
	column->offsets = field->offsets;
	if (!ret && values->dtype == STAGE_STRING)
		return gather_strings(field, values);
	return !ret && apart ? gather(block, field, values) : ret;
}

static void free_columns(struct batch_block *block)
{
	for (uint32_t i = 0; i < block->nr_fields; i++) {
		free(block->fields[i].offsets);
		free(block->fields[i].gathered);
		stage_buf_release(block->fields[i].gathered_on_gpu);
	}
}

static int take(struct stage_ring *ring, const struct stage_cqe *cqe, bool makes_columns,
		struct stage_batch **batchp)
{
	struct batch_block *block;
	struct survey survey;
	int ret = cqe_check_read(ring, cqe);

	if (ret)
		return ret;
	if (!opcode_reads_batch(cqe->opcode) || !batchp)
		return fail(-EINVAL,
			    "the completion is not that of a batch, or it has nowhere to go");
	ret = survey_batch(ring, cqe, &survey);
	if (ret)
		return ret;
	block = block_new(ring->ctx, &survey);
	if (!block)
		return fail_nomem();
	ret = locate_runs(block, &survey);
	if (makes_columns && block->head->flags & STAGE_SQE_COLUMNS) {
		block->batch.nr_columns = block->nr_fields;
		for (uint32_t i = 0; !ret && i < block->nr_fields; i++)
			ret = make_column(block, &block->fields[i], &block->batch.columns[i]);
	} else {
		block->batch.columns = NULL;
	}
	if (ret) {
		free_columns(block);
		free(block);
		return ret;
	}
	take_refs(block, &survey);
	ring_mark_taken(ring);
	*batchp = &block->batch;
	return 0;
}

int stage_cqe_take_batch(struct stage_ring *ring, const struct stage_cqe *cqe,
			 struct stage_batch **batchp)
{
	return take(ring, cqe, true, batchp);
}

int batch_take_rows(struct stage_ring *ring, const struct stage_cqe *cqe,
		    struct stage_batch **batchp)
{
	return take(ring, cqe, false, batchp);
}

void stage_batch_trim(struct stage_batch *batch)
{
	struct batch_block *block = batch ? block_of(batch) : NULL;

	if (!block || block->rows_dropped)
		return;
	block->rows_dropped = true;
	for (uint32_t i = 0; i < batch->nr_columns; i++)
		if (batch->columns[i].values.buf)
			stage_buf_ref(batch->columns[i].values.buf);
	for (uint32_t i = 0; i < block->nr_bufs; i++)
		stage_buf_release(&block->bufs[i]);
}

void stage_batch_release(struct stage_batch *batch)
{
	struct batch_block *block;

	if (!batch)
		return;
	block = block_of(batch);
	for (uint32_t i = 0; block->rows_dropped && i < batch->nr_columns; i++)
		stage_buf_release(batch->columns[i].values.buf);
	for (uint32_t i = 0; !block->rows_dropped && i < block->nr_bufs; i++)
		stage_buf_release(&block->bufs[i]);
	free_columns(block);
	stage_buf_release(block->carrier);
	block_unref(&block->block);
}

static int check_has_rows(const struct stage_batch *batch)
{
	if (!batch || block_of(batch)->rows_dropped)
		return fail(-EINVAL, "the batch is NULL, or has let go of its rows");
	return 0;
}

/* NULL if the key of that row does not have the field. */
static const struct run_view *find_run(const struct field_view *field, uint32_t row)
{
	const struct run_view *view = field->runs;

	for (uint32_t nr = field->nr_runs; nr > 1; nr -= nr / 2)
		if (view[nr / 2].run->first <= row)
			view += nr / 2;
	return row - view->run->first < view->run->nr_rows ? view : NULL;
}

/* @shape is room for that of a ragged run's row. */
static struct stage_tensor row_of(const struct run_view *view, uint32_t index, int64_t *shape)
{
	const struct stage_run_record *run = view->run;
	struct stage_tensor row = tensor_of(view);

	if (!run_is_ragged(run)) {
		row.data = view->data + index * row.nbytes;
		return row;
	}
	row.shape = memcpy(shape, row.shape, row.ndim * sizeof(*shape));
	shape[0] = (int64_t)run_row_length(run, index);
	row.data = view->data + run_row_start(run, index) * run_step(run);
	row.nbytes = shape[0] * run_step(run);
	row.buf = row.nbytes ? row.buf : NULL;
	return row;
}

int stage_batch_tuple(const struct stage_batch *batch, uint32_t index, struct stage_tuple **tuplep)
{
	struct stage_tensor tensors[STAGE_MAX_FIELDS];
	int64_t shapes[STAGE_MAX_FIELDS][STAGE_MAX_DIMS];
	const struct stage_receipt_record *receipts;
	const struct batch_block *block;
	struct stage_tuple *tuple;
	unsigned int nr = 0;
	int ret = check_has_rows(batch);

	if (ret)
		return ret;
	if (index >= batch->nr_keys || !tuplep)
		return fail(-EINVAL, "the batch has no row %u, or that has nowhere to go", index);
	block = block_of(batch);
	for (uint32_t i = 0; i < block->nr_fields; i++) {
		const struct run_view *view = find_run(&block->fields[i], index);

		if (!view)
			continue;
		tensors[nr] = row_of(view, index - view->run->first, shapes[nr]);
		nr++;
	}
	receipts = (const void *)((const char *)block->head + block->head->receipts_off);
	tuple = tuple_from_row(batch->keys[index], tensors, nr, &receipts[index]);
	if (!tuple)
		return fail_nomem();
	*tuplep = tuple;
	return 0;
}

uint64_t batch_first_token(const struct stage_batch *batch)
{
	const struct stage_batch_record *head = block_of(batch)->head;
	const struct stage_receipt_record *first =
		(const void *)((const char *)head + head->receipts_off);

	return head->nr_keys ? first->token : 0;
}

int prep_returned_batch(struct stage_sqe *sqe, const struct stage_batch *batch)
{
	struct stage_ring *ring = pending_sqe_ring(sqe);
	struct stage_tensor_record *record;
	struct batch_block *block;
	int ret = check_has_rows(batch);

	if (ret)
		return ret;
	block = block_of(batch);
	if (block->ctx != ring->ctx)
		return fail(-EINVAL, "the batch was read through another context");
	if (block->returned)
		return stage_prep_nop(sqe);
	ret = holds_reserve(ring, block->nr_bufs + 1);
	if (ret)
		return ret;
	record = ring_reserve_args(
		ring, record_head_size(1) +
			      (block->carrier ? 0 : align_up(block->size, STAGE_ARG_ALIGN)));
	if (!record)
		return fail_args_full();
	carrier_init(record, block->size);
	if (block->carrier) {
		buf_name_in_record(block->carrier, block->head, record);
		holds_add(ring, stage_buf_ref(block->carrier));
	} else {
		memcpy(record_payload(record), block->head, block->size);
	}
	for (uint32_t i = 0; i < block->nr_bufs; i++)
		holds_add(ring, stage_buf_ref(&block->bufs[i]));
	block->returned = true;
	ring_outlast_process(ring);
	prep_finish(sqe, STAGE_OP_RETURN_BATCH, NULL);
	return 0;
}
