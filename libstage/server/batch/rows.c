#include "server/batch/rows.h"

#include <string.h>

static int find_batch(struct rows *rows, struct conn *conn, const char *args, uint32_t len)
{
	struct stage_tensor_record record = { 0 };
	int ret;

	memcpy(&record, args, min_u64(len, sizeof(record)));
	compiler_barrier();
	if (!len || record_measure(&record, len, STAGE_MAX_INLINE_BATCH) != len ||
	    record.dtype != STAGE_UINT8 || record.ndim != 1 || record.offset % STAGE_ARG_ALIGN ||
	    record.nbytes < sizeof(rows->head))
		return fail(-EINVAL, "the record that carries the batch is malformed");
	rows->size = record.nbytes;
	rows->base = args + record_head_size(1);
	if (!record.ref)
		return 0;
	ret = record_find_buffer(conn, NULL, &record, record.nbytes, &rows->carrier);
	if (ret)
		return ret;
	buffer_ref(rows->carrier);
	rows->carrier_offset = record.offset;
	rows->base = conn->server->pool.shm.base + record.offset;
	return 0;
}

int rows_open(struct rows *rows, struct conn *conn, const char *args, uint32_t len)
{
	const struct stage_batch_record *head = &rows->head;
	int ret;

	memset(rows, 0, offsetof(struct rows, current));
	ret = find_batch(rows, conn, args, len);
	if (ret)
		return ret;
	memcpy(&rows->head, rows->base, sizeof(*head));
	compiler_barrier();
	ret = batch_check_head(head, rows->size);
	if (ret)
		return ret;
	rows->runs = malloc(align_up(head->runs_len, sizeof(void *)) +
			    head->runs_len / sizeof(*rows->runs) * sizeof(struct buffer *));
	if (!rows->runs)
		return fail_nomem();
	memcpy(rows->runs, rows->base + head->runs_off, head->runs_len);
	ret = batch_check_runs(head, rows->runs, rows->size);
	if (ret < 0)
		return ret;
	rows->nr_runs = ret;
	rows->buffers = (void *)((char *)rows->runs + head->runs_len);
	rows->unbegun = rows->runs;
	slice_spend(&conn->server->slice, rows->nr_runs / 16);
	return 0;
}

static int resolve_run(const struct rows *rows, struct conn *conn, const struct named_map *named,
		       struct stage_run_record *run, struct buffer **bufferp)
{
	struct stage_tensor_record *tensor = &run->tensor;
	int ret;

	*bufferp = NULL;
	tensor->segment = 0;
	tensor->cuda_ordinal = 0;
	if (tensor->flags & STAGE_TENSOR_MISSING)
		return 0;
	ret = field_check_tensor(&named->desc->fields[tensor->field], tensor->dtype,
				 record_shape(tensor), tensor->ndim);
	if (ret || !tensor->nbytes)
		return ret;
	if (tensor->ref)
		return record_find_buffer(conn, named, tensor, run_bytes(run), bufferp);
	if (!rows->carrier && tensor->nbytes > STAGE_MAX_INLINE)
		return fail(-EINVAL, "a row past STAGE_MAX_INLINE has to lie in a buffer");
	*bufferp = rows->carrier;
	tensor->offset += rows->carrier_offset;
	return 0;
}

int rows_resolve(struct rows *rows, struct conn *conn, const struct named_map *named)
{
	for_each_run(run, rows->runs, rows->head.runs_len)
	{
		struct buffer **bufferp = &rows->buffers[rows->nr_resolved];
		int ret;

		if (run->tensor.field >= named->map.config.nr_fields)
			return fail(-EINVAL, "map \"%s\" has no field %u", named->desc->map.name,
				    run->tensor.field);
		ret = resolve_run(rows, conn, named, run, bufferp);
		if (ret)
			return field_blame(named->desc, run->tensor.field, ret);
		if (*bufferp)
			buffer_ref(*bufferp);
		rows->nr_resolved++;
	}
	return 0;
}

int rows_keep(struct rows *rows)
{
	if (rows->carrier || rows->kept)
		return 0;
	rows->kept = malloc(rows->size);
	if (!rows->kept)
		return fail_nomem();
	rows->base = memcpy(rows->kept, rows->base, rows->size);
	return 0;
}

void rows_close(struct rows *rows)
{
	for (uint32_t i = 0; i < rows->nr_resolved; i++)
		if (rows->buffers[i])
			buffer_unref(rows->buffers[i]);
	if (rows->carrier)
		buffer_unref(rows->carrier);
	free(rows->runs);
	free(rows->kept);
}

static int make_value(const struct rows *rows, struct named_map *named,
		      const struct current_run *current, uint32_t row, struct value **valuep)
{
	const struct stage_tensor_record *tensor = &current->run->tensor;
	uint64_t nbytes = tensor->nbytes,
		 offset = tensor->offset + (row - current->run->first) * nbytes;
	uint32_t head_size = record_head_size(tensor->ndim);
	struct value *value = value_new(
		named->server,
		head_size + (current->buffer ? 0 : align_up(nbytes, STAGE_ARG_ALIGN)), nbytes);
	int ret = 0;

	if (unlikely(!value))
		return fail_nomem();
	memcpy(&value->record, tensor, head_size);
	value->record.flags = 0;
	value->record.ref = !!current->buffer;
	value->record.offset = current->buffer ? offset : 0;
	value->buffer = current->buffer;
	if (value->buffer) {
		buffer_ref(value->buffer);
		value->unseen = tensor->flags & STAGE_TENSOR_COPY ||
				!(rows->seen || tensor->flags & STAGE_TENSOR_SHARED);
	} else if (nbytes) {
		memcpy(record_payload(&value->record), rows->base + offset, nbytes);
	}
	if (unlikely(tensor->dtype == STAGE_STRING) && record_check(&value->record))
		ret = field_blame(named->desc, tensor->field, -EINVAL);
	if (likely(!ret))
		ret = value_charge(named, value);
	if (unlikely(ret))
		value_free(named->server, value);
	else
		*valuep = value;
	return ret;
}

int rows_take(struct rows *rows, struct named_map *named, struct map_request *put,
	      uint64_t *missing)
{
	struct map_value **last = &put->values;
	uint32_t row = rows->next++;

	for (; rows->nr_begun < rows->nr_runs && rows->unbegun->first <= row; rows->nr_begun++) {
		const struct stage_run_record *run = rows->unbegun;

		rows->fields |= BIT(run->tensor.field);
		rows->current[run->tensor.field] =
			(struct current_run){ run, rows->buffers[rows->nr_begun] };
		rows->unbegun = run_next(run);
	}
	put->values = NULL;
	put->fields = put->bytes = *missing = 0;
	for_each_bit(field, rows->fields) {
		const struct current_run *current = &rows->current[field];
		struct value *value;
		int ret;

		if (unlikely(row - current->run->first >= current->run->nr_rows))
			continue;
		if (unlikely(current->run->tensor.flags & STAGE_TENSOR_MISSING)) {
			*missing |= BIT(field);
			continue;
		}
		ret = make_value(rows, named, current, row, &value);
		if (unlikely(ret)) {
			put_drop_values(named->server, put);
			return ret;
		}
		*last = &value->head;
		last = &value->head.next;
		put->fields |= BIT(field);
		put->bytes += value->head.nbytes;
	}
	return 0;
}
