/*
 * Preparing the put of a batch. A column is referenced if it lies in a buffer of this context, and
 * otherwise copied once, into the batch itself: in the ring if that is small, or else in the pool.
 */
#include "client/batch/prep_put.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/batch/strings.h"
#include "client/gpu/copy.h"
#include "client/prep/put.h"
#include "client/ring/holds.h"
#include "core/batch.h"

struct source {
	const struct stage_column *column;
	struct stage_column *cut; /* what @column is, if its strings had to be cut into rows */
	unsigned int field;
	struct stage_tensor values; /* the column's, with its size set */
	uint64_t slice_bytes;	    /* of one step along its first dimension */
	bool ragged;		    /* its rows make one ragged run */
	uint64_t payload;	    /* how much is copied, and then where that goes on */
};

struct builder {
	struct stage_ring *ring;
	struct stage_map *map;
	const struct stage_opts *opts;
	uint32_t nr_keys;
	unsigned int nr; /* how many of @sources are in use */
	uint64_t bytes, nr_runs, runs_len, largest_copied_row;
	bool by_rows; /* some column needs a run for each row */
	char *base;
	struct stage_run_record *next_run;
	struct source sources[STAGE_MAX_FIELDS];
};

static bool is_referenced(const struct builder *builder, const struct stage_tensor *tensor)
{
	const struct stage_ctx *ctx = builder->map->ctx;

	return tensor->nbytes && !ctx->flat_batches &&
	       (tensor->device_type || (tensor->buf && tensor->buf->ctx == ctx));
}

/* Checks a tensor as a put does, and sets its size. */
static int read_tensor(struct stage_tensor *tensor, const struct stage_tensor *given)
{
	uint64_t nbytes;
	int ret = tensor_names_device(given) ? check_device_tensor(given) : 0;

	if (!ret)
		ret = put_check_tensor(given, &nbytes);
	if (ret)
		return ret;
	*tensor = *given;
	tensor->nbytes = nbytes;
	return 0;
}

static int check_row(const struct builder *builder, const struct source *source, uint32_t dtype,
		     const int64_t *shape, uint32_t ndim)
{
	return field_check_tensor(&builder->map->record->fields[source->field], dtype, shape, ndim);
}

static void count_rows(struct builder *builder, struct source *source,
		       const struct stage_tensor *tensor, uint64_t row_bytes, uint32_t nr_rows)
{
	builder->bytes += min_u64(row_bytes * nr_rows, STAGE_MAX_POOL);
	if (is_referenced(builder, tensor))
		return;
	source->payload =
		align_up(source->payload, dtype_infos[tensor->dtype].align) + row_bytes * nr_rows;
	raise_peak(&builder->largest_copied_row, row_bytes);
}

/* For a column of rows of any size, whose runs take @len bytes unless they make a ragged one. */
static void count_uneven(struct builder *builder, const struct source *source, uint32_t ndim,
			 uint64_t len)
{
	builder->nr_runs += builder->nr_keys;
	builder->runs_len +=
		source->ragged ? run_size(ndim) + run_ends_size(builder->nr_keys) : len;
	builder->by_rows |= !source->ragged;
}

/* Whether a row will be copied right behind those before it, and differs only in its length. */
static bool joins(const struct builder *builder, const struct stage_tensor *row,
		  const struct stage_tensor *first)
{
	if (!row->ndim || row->ndim != first->ndim || row->dtype == STAGE_STRING ||
	    row->device_type || is_referenced(builder, row))
		return false;
	for (uint32_t dim = 1; dim < row->ndim; dim++)
		if (row->shape[dim] != first->shape[dim])
			return false;
	return true;
}

static int measure_list(struct builder *builder, struct source *source)
{
	const struct stage_tensor *first = source->column->rows;
	bool all_join = true;
	uint64_t len = 0;

	for (uint32_t row = 0; row < builder->nr_keys; row++) {
		struct stage_tensor tensor;
		int ret = read_tensor(&tensor, &source->column->rows[row]);

		if (!ret)
			ret = check_row(builder, source, tensor.dtype, tensor.shape, tensor.ndim);
		if (ret)
			return fail(ret, "row %u: %s", row, stage_last_error());
		count_rows(builder, source, &tensor, tensor.nbytes, 1);
		len += run_size(tensor.ndim);
		all_join = all_join && joins(builder, &tensor, first);
	}
	source->ragged = all_join && source->payload;
	count_uneven(builder, source, first->ndim, len);
	return 0;
}

/* Whether the first dimension, or the offsets into it, give a row for each key. */
static int check_extent(const struct source *source, uint32_t nr_keys)
{
	const int64_t *offsets = source->column->offsets;
	int64_t extent;

	if (!source->values.ndim)
		return fail(-EINVAL, "a column needs a first dimension");
	extent = source->values.shape[0];
	if (!offsets && extent != nr_keys)
		return fail(-EINVAL, "the column has %" PRId64 " rows for %u keys", extent,
			    nr_keys);
	for (uint32_t row = 0; offsets && row < nr_keys; row++)
		if (offsets[row] < 0 || offsets[row + 1] < offsets[row] ||
		    offsets[row + 1] > extent)
			return fail(
				-EINVAL,
				"row %u: the offsets must not fall, and must lie from 0 to %" PRId64,
				row, extent);
	return 0;
}

static int measure_strings(struct builder *builder, struct source *source)
{
	int ret = strings_cut(&source->values, source->column->offsets, builder->nr_keys,
			      &source->cut);

	if (ret)
		return ret;
	source->column = source->cut;
	return measure_list(builder, source);
}

static int measure_ragged(struct builder *builder, struct source *source)
{
	const struct stage_tensor *values = &source->values;
	const int64_t *offsets = source->column->offsets;
	int64_t shape[STAGE_MAX_DIMS];

	memcpy(shape, values->shape, values->ndim * sizeof(*shape));
	for (uint32_t row = 0; row < builder->nr_keys; row++) {
		int ret;

		shape[0] = offsets[row + 1] - offsets[row];
		ret = check_row(builder, source, values->dtype, shape, values->ndim);
		if (ret)
			return fail(ret, "row %u: %s", row, stage_last_error());
		count_rows(builder, source, values, shape[0] * source->slice_bytes, 1);
	}
	source->ragged = source->slice_bytes && offsets[builder->nr_keys] > offsets[0] &&
			 !values->device_type;
	count_uneven(builder, source, values->ndim, builder->nr_keys * run_size(values->ndim));
	return 0;
}

static int measure_column(struct builder *builder, struct source *source)
{
	const struct stage_column *column = source->column;
	struct stage_tensor *values = &source->values;
	int ret;

	if (column->rows && column->offsets)
		return fail(-EINVAL, "a column has either rows or offsets");
	if (column->rows)
		return measure_list(builder, source);
	ret = read_tensor(values, &column->values);
	if (!ret)
		ret = check_extent(source, builder->nr_keys);
	if (ret)
		return ret;
	if (values->dtype == STAGE_STRING)
		return measure_strings(builder, source);
	source->slice_bytes = values->nbytes ? values->nbytes / values->shape[0] : 0;
	if (column->offsets)
		return measure_ragged(builder, source);
	count_rows(builder, source, values, source->slice_bytes, builder->nr_keys);
	builder->nr_runs++;
	builder->runs_len += run_size(values->ndim - 1);
	return check_row(builder, source, values->dtype, values->shape + 1, values->ndim - 1);
}

static int measure(struct builder *builder, uint64_t fields, const struct batch_put *put)
{
	struct source *source = builder->sources;

	if (!put->columns || put->nr != count_bits(fields))
		return fail(-EINVAL, "put in map \"%s\": %u columns were given for %u fields",
			    map_name(builder->map), put->columns ? put->nr : 0, count_bits(fields));
	if (!put->nr_keys)
		return fail(-EINVAL, "a batch needs at least one key");
	if (put->nr_keys > STAGE_MAX_PUT_BATCH)
		return fail(-E2BIG, "a batch is limited to %d keys (STAGE_MAX_PUT_BATCH)",
			    STAGE_MAX_PUT_BATCH);
	for_each_bit(field, fields) {
		int ret;

		source->column = &put->columns[builder->nr++];
		source->cut = NULL;
		source->field = field;
		source->payload = 0;
		source->ragged = false;
		ret = measure_column(builder, source++);
		if (ret)
			return field_blame(builder->map->record, field, ret);
	}
	if (builder->nr_runs > STAGE_MAX_RUNS)
		return fail(-E2BIG,
			    "a batch is limited to %d ragged or listed rows (STAGE_MAX_RUNS)",
			    STAGE_MAX_RUNS);
	return 0;
}

/* Takes over a reference, until the server has started the put. */
static int hold(struct builder *builder, struct stage_buf *buf)
{
	int ret = holds_reserve(builder->ring, 1);

	if (ret)
		stage_buf_release(buf);
	else
		holds_add(builder->ring, buf);
	return ret;
}

/* Brings a tensor's bytes where a run can name them: into a buffer, or with none into the batch. */
static int place(struct builder *builder, struct source *source, struct stage_tensor *tensor)
{
	bool referenced = is_referenced(builder, tensor);
	struct stage_buf *copy = NULL;
	char *dst;
	int ret = 0;

	if (unlikely(tensor->device_type) && tensor->nbytes)
		ret = make_referable(builder->map, tensor, tensor->nbytes, builder->opts, &copy);
	if (!ret && referenced)
		return hold(builder, copy ?: stage_buf_ref(tensor->buf));
	if (!ret) {
		source->payload = align_up(source->payload, dtype_infos[tensor->dtype].align);
		dst = builder->base + source->payload;
		if (tensor->nbytes)
			stage_parallel_memcpy(builder->map->ctx->threads, dst, tensor->data,
					      tensor->nbytes);
		source->payload += tensor->nbytes;
		tensor->data = dst;
		tensor->buf = NULL;
	}
	stage_buf_release(copy);
	return ret;
}

/* @row has been placed, and stands for @nr_rows from @first on. */
static struct stage_run_record *add_run(struct builder *builder, const struct source *source,
					const struct stage_tensor *row, uint32_t first,
					uint32_t nr_rows)
{
	struct stage_run_record *run = builder->next_run;

	memset(run, 0, run_size(row->ndim));
	builder->next_run = (void *)((char *)run + run_size(row->ndim));
	run->first = first;
	run->nr_rows = nr_rows;
	run->tensor = (struct stage_tensor_record){ row->dtype, row->ndim, source->field,
						    .nbytes = row->nbytes };
	for (uint32_t dim = 0; dim < row->ndim; dim++)
		record_shape(&run->tensor)[dim] = row->shape[dim];
	if (!row->nbytes)
		return run;
	if (row->buf) {
		buf_name_in_record(row->buf, row->data, &run->tensor);
	} else {
		run->tensor.offset = (char *)row->data - builder->base;
		run->tensor.flags = STAGE_TENSOR_COPY;
	}
	return run;
}

static int write_ragged(struct builder *builder, struct source *source)
{
	const struct stage_column *column = source->column;
	struct stage_tensor whole = column->rows ? column->rows[0] : source->values;
	uint64_t start = source->payload, length = 0, *ends;
	struct stage_run_record *run;

	if (column->rows) {
		whole.data = builder->base + start;
		whole.buf = NULL;
		/* Any size but 0 makes the run say where it lies. */
		whole.nbytes = 1;
	}
	run = add_run(builder, source, &whole, 0, builder->nr_keys);
	ends = run_make_ragged(run, builder->nr_keys);
	builder->next_run = run_next(run);
	for (uint32_t i = 0; i < builder->nr_keys; i++) {
		struct stage_tensor row;
		int ret = column->rows ? read_tensor(&row, &column->rows[i]) ?:
					 place(builder, source, &row) :
					 0;

		if (ret)
			return ret;
		length += column->rows ? row.shape[0] : column->offsets[i + 1] - column->offsets[i];
		ends[i] = length;
	}
	record_shape(&run->tensor)[0] = (int64_t)length;
	if (column->rows)
		run->tensor.nbytes = source->payload - start;
	return 0;
}

static int write_row(struct builder *builder, struct source *source, uint32_t index)
{
	const int64_t *offsets = source->column->offsets;
	struct stage_tensor row;
	int ret = 0;

	if (source->ragged) {
		ret = index ? 0 : write_ragged(builder, source);
	} else if (source->column->rows) {
		ret = read_tensor(&row, &source->column->rows[index]);
		if (!ret)
			ret = place(builder, source, &row);
		if (!ret)
			add_run(builder, source, &row, index, 1);
	} else if (offsets) {
		int64_t length = offsets[index + 1] - offsets[index];

		row = source->values;
		row.data = (char *)row.data + (offsets[index] - offsets[0]) * source->slice_bytes;
		row.nbytes = length * source->slice_bytes;
		record_shape(&add_run(builder, source, &row, index, 1)->tensor)[0] = length;
	} else if (!index) {
		row = source->values;
		row.shape++;
		row.ndim--;
		row.nbytes = source->slice_bytes;
		add_run(builder, source, &row, 0, builder->nr_keys);
	}
	return ret;
}

/* Of a ragged column, only the part that its rows cover. */
static int place_column(struct builder *builder, struct source *source)
{
	const int64_t *offsets = source->column->offsets;
	struct stage_tensor *values = &source->values;

	if (source->column->rows)
		return 0;
	if (offsets && values->nbytes) {
		values->data = (char *)values->data + offsets[0] * source->slice_bytes;
		values->nbytes = (offsets[builder->nr_keys] - offsets[0]) * source->slice_bytes;
	}
	return place(builder, source, values);
}

static int write_batch(struct builder *builder, const struct stage_batch_record *head,
		       const int64_t *keys)
{
	uint32_t nr_rows = builder->by_rows ? builder->nr_keys : 1;
	int ret = 0;

	memcpy(builder->base, head, sizeof(*head));
	if (keys)
		memcpy(builder->base + head->keys_off, keys, head->nr_keys * sizeof(*keys));
	builder->next_run = (void *)(builder->base + head->runs_off);
	for (unsigned int i = 0; !ret && i < builder->nr; i++)
		ret = place_column(builder, &builder->sources[i]);
	for (uint32_t row = 0; !ret && row < nr_rows; row++)
		for (unsigned int i = 0; !ret && i < builder->nr; i++)
			ret = write_row(builder, &builder->sources[i], row);
	return ret;
}

/* Reserves the request's record, and the @size bytes that it carries. */
static int find_room(struct builder *builder, uint64_t size, struct stage_buf *room)
{
	struct stage_ctx *ctx = builder->map->ctx;
	bool in_ring = size <= (ctx->flat_batches ? STAGE_MAX_INLINE : STAGE_MAX_INLINE_BATCH) &&
		       builder->largest_copied_row <= STAGE_MAX_INLINE;
	struct stage_tensor_record *record =
		ring_reserve_args(builder->ring, record_head_size(1) + (in_ring ? size : 0));
	int ret = 0;

	if (!record)
		return fail_args_full();
	carrier_init(record, size);
	builder->base = record_payload(record);
	if (in_ring)
		return 0;
	if (room && (room->ctx != ctx || room->on_device || room->size < size ||
		     (uintptr_t)room->data % COLUMN_ALIGN))
		return fail(-EINVAL,
			    "the room for the batch is no buffer of %" PRIu64
			    " bytes of this context",
			    size);
	if (room)
		stage_buf_ref(room);
	else
		ret = buf_alloc_for_put(builder->map, size, builder->opts, &room);
	if (ret == -EAGAIN)
		ring_pending_sqe(builder->ring)->value = size;
	if (ret)
		return ret;
	buf_mark_copy(room);
	buf_name_in_record(room, room->data, record);
	builder->base = room->data;
	return hold(builder, room);
}

static int build(struct builder *builder, uint64_t fields, const struct batch_put *put)
{
	struct stage_batch_record head;
	int ret = measure(builder, fields, put);
	uint64_t size;

	if (ret)
		return ret;
	size = batch_lay_out(&head, put->nr_keys, put->keys, false, builder->runs_len);
	for (unsigned int i = 0; i < builder->nr; i++) {
		uint64_t len = builder->sources[i].payload;

		builder->sources[i].payload = size;
		size += align_up(len, COLUMN_ALIGN);
	}
	ret = find_room(builder, size, put->room);
	if (!ret)
		ret = write_batch(builder, &head, put->keys);
	if (ret)
		holds_undo(builder->ring);
	return ret;
}

bool batch_names_device(const struct batch_put *put)
{
	for (unsigned int i = 0; put->columns && i < put->nr; i++) {
		const struct stage_column *column = &put->columns[i];

		for (uint32_t row = 0; row < (column->rows ? put->nr_keys : 1); row++)
			if (tensor_names_device(column->rows ? &column->rows[row] :
							       &column->values))
				return true;
	}
	return false;
}

int prep_put_batch(struct stage_sqe *sqe, struct stage_map *map, const struct batch_put *put,
		   const struct stage_opts *opts, uint64_t *bytesp)
{
	struct builder builder;
	int ret = prep_begin_pipeline(sqe, map, opts);

	if (ret)
		return ret;
	memset(&builder, 0, offsetof(struct builder, sources));
	builder.ring = pending_sqe_ring(sqe);
	builder.map = map;
	builder.opts = opts;
	builder.nr_keys = put->nr_keys;
	ret = build(&builder, sqe->fields, put);
	for (unsigned int i = 0; i < builder.nr; i++)
		free(builder.sources[i].cut);
	if (ret)
		return ret;
	if (bytesp)
		*bytesp = builder.bytes;
	sqe->flags = opts->flags & ~STAGE_NO_ASK;
	sqe->deadline = opts->deadline;
	prep_finish(sqe, STAGE_OP_PUT_BATCH, NULL);
	return 0;
}
