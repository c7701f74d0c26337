#include "server/batch/rows.h"

#include <string.h>

#include "map/fastpath.h"

/* The most values that one call of rows_store() makes. */
#define STORED_AT_ONCE 1024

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
	slice_spend(&conn->server->slice, head->runs_len / (16 * run_size(1)));
	return 0;
}

/* Checks the run's rows against their field, and sets the size of the *@largest. */
static int check_shapes(const struct stage_run_record *run, const struct stage_field_record *field,
			bool in_buffer, uint64_t *largest)
{
	const struct stage_tensor_record *tensor = &run->tensor;
	int64_t shape[STAGE_MAX_DIMS];
	int ret = 0;

	*largest = tensor->nbytes;
	if (!run_is_ragged(run) || (in_buffer && !(field->flags & STAGE_FIELD_SHAPED)))
		return field_check_tensor(field, tensor->dtype, record_shape(tensor), tensor->ndim);
	*largest = 0;
	memcpy(shape, record_shape(tensor), tensor->ndim * sizeof(*shape));
	for (uint32_t i = 0; !ret && i < run->nr_rows; i++) {
		shape[0] = (int64_t)run_row_length(run, i);
		raise_peak(largest, shape[0] * run_step(run));
		ret = field_check_tensor(field, tensor->dtype, shape, tensor->ndim);
	}
	return ret;
}

static int resolve_run(const struct rows *rows, struct conn *conn, const struct named_map *named,
		       struct stage_run_record *run, struct buffer **bufferp)
{
	struct stage_tensor_record *tensor = &run->tensor;
	uint64_t largest;
	int ret;

	*bufferp = NULL;
	tensor->segment = 0;
	tensor->cuda_ordinal = 0;
	if (tensor->flags & STAGE_TENSOR_MISSING)
		return 0;
	ret = check_shapes(run, &named->desc->fields[tensor->field], tensor->ref || rows->carrier,
			   &largest);
	if (ret || !tensor->nbytes)
		return ret;
	if (tensor->ref)
		return record_find_buffer(conn, named, tensor, run_bytes(run), bufferp);
	if (!rows->carrier && largest > STAGE_MAX_INLINE)
		return fail(-EINVAL, "a row past STAGE_MAX_INLINE has to lie in a buffer");
	*bufferp = rows->carrier;
	tensor->offset += rows->carrier_offset;
	return 0;
}

int rows_resolve(struct rows *rows, struct conn *conn, const struct named_map *named)
{
	for_each_run(run, rows->runs, rows->head.runs_len) {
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

static void begin_run(struct rows *rows, const struct stage_run_record *run, struct buffer *buffer)
{
	const struct stage_tensor_record *tensor = &run->tensor;
	struct current_run *current = &rows->current[tensor->field];

	rows->fields |= BIT(tensor->field);
	*current = (struct current_run){ run,
					 buffer,
					 tensor->offset - run->first * tensor->nbytes,
					 run_is_ragged(run) ? run_step(run) : 0,
					 record_head_size(tensor->ndim),
					 .record = *tensor };
	current->unseen = tensor->flags & STAGE_TENSOR_COPY ||
			  !(rows->seen || tensor->flags & STAGE_TENSOR_SHARED);
	current->record.flags = 0;
	current->record.ref = !!buffer;
	current->record.offset = 0;
	current->record_size = record_size(&current->record);
}

static inline void begin_runs(struct rows *rows)
{
	while (rows->nr_begun < rows->nr_runs && rows->unbegun->first <= rows->next) {
		begin_run(rows, rows->unbegun, rows->buffers[rows->nr_begun++]);
		rows->unbegun = run_next(rows->unbegun);
	}
}

static inline uint64_t ragged_length(const struct current_run *current, uint32_t row)
{
	return run_row_length(current->run, row - current->run->first);
}

/*
 * It is not yet checked as a string, nor charged for. NULL without memory. @may_be_ragged is a
 * constant, which leaves that code out for other rows.
 */
static __hot_inline struct value *row_value(const char *base, struct server *server,
					    const struct current_run *current, uint32_t row,
					    bool may_be_ragged)
{
	const struct stage_run_record *run = current->run;
	const int64_t *shape = record_shape(&run->tensor);
	uint64_t nbytes = current->record.nbytes, offset = current->row_zero + row * nbytes,
		 length = 0;
	bool ragged = may_be_ragged && current->step;
	uint32_t size = current->record_size;
	struct buffer *buffer = current->buffer;
	struct value *value;

	if (ragged) {
		length = ragged_length(current, row);
		nbytes = length * current->step;
		offset = run->tensor.offset + run_row_start(run, row - run->first) * current->step;
		buffer = length ? buffer : NULL;
		size = current->head_size + (buffer ? 0 : align_up(nbytes, STAGE_ARG_ALIGN));
	}
	value = value_new(server, size, nbytes);
	if (unlikely(!value))
		return NULL;
	value->record = current->record;
	/* A copy of fixed size needs no call. */
	if (likely(current->head_size == record_head_size(1)))
		memcpy(record_shape(&value->record), shape, STAGE_ARG_ALIGN);
	else
		memcpy(record_shape(&value->record), shape, current->record.ndim * sizeof(*shape));
	if (ragged) {
		value->record.nbytes = nbytes;
		record_shape(&value->record)[0] = (int64_t)length;
		if (!buffer)
			value->record.ref = value->record.segment = value->record.cuda_ordinal = 0;
	}
	if (buffer) {
		buffer_ref(buffer);
		value->buffer = buffer;
		value->record.offset = offset;
		value->unseen = current->unseen;
	} else if (nbytes) {
		memcpy((char *)&value->record + current->head_size, base + offset, nbytes);
	}
	return value;
}

static int make_value(const struct rows *rows, struct named_map *named,
		      const struct current_run *current, uint32_t row, struct value **valuep)
{
	struct value *value = row_value(rows->base, named->server, current, row, true);
	int ret = 0;

	if (unlikely(!value))
		return fail_nomem();
	if (unlikely(value->record.dtype == STAGE_STRING) && record_check(&value->record))
		ret = field_blame(named->desc, value->record.field, -EINVAL);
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
	uint32_t row = rows->next;

	begin_runs(rows);
	rows->next++;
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

/* Rows, from the next on, in which each field stays in one run of a dtype of fixed size. */
struct stretch {
	uint64_t ragged; /* those of its fields */
	uint64_t bytes;	 /* of a row, without those fields */
};

/* Gives the stretch's end. */
static uint32_t find_stretch(struct rows *rows, const struct map *map, struct stretch *stretch)
{
	uint32_t end = rows->head.nr_keys;

	begin_runs(rows);
	*stretch = (struct stretch){};
	if (rows->fields != map->all_fields)
		return 0;
	for_each_bit(field, rows->fields) {
		const struct stage_run_record *run = rows->current[field].run;

		if (run->tensor.flags & STAGE_TENSOR_MISSING || run->tensor.dtype == STAGE_STRING)
			return 0;
		end = min_u64(end, run->first + run->nr_rows);
		if (run_is_ragged(run))
			stretch->ragged |= BIT(field);
		else
			stretch->bytes += run->tensor.nbytes;
	}
	return end;
}

static __hot_inline bool fill_entry(struct map_entry *entry, struct named_map *named,
				    const char *base, const struct current_run *runs,
				    unsigned int nr_fields, uint32_t row, bool ragged)
{
	for (unsigned int field = 0; field < nr_fields; field++) {
		struct value *value = row_value(base, named->server, &runs[field], row, ragged);

		if (unlikely(!value)) {
			values_free(named->server, entry->values, field);
			return false;
		}
		value->charge = value_size(ragged ? value->record_size : runs[field].record_size) +
				named->entry_share;
		pool_charge_anyway(&named->server->pool, value->charge);
		entry->values[field] = &value->head;
	}
	return true;
}

/* Returns the first row that it has not stored. */
static __hot_inline uint32_t store_stretch(const struct rows *rows, struct named_map *named,
					   unsigned int nr_fields, uint32_t end,
					   struct stretch stretch)
{
	const int64_t *keys =
		rows->head.keys_off ? (const void *)(rows->base + rows->head.keys_off) : NULL;
	const char *base = rows->base;
	struct map *map = &named->map;
	uint32_t row;

	for (row = rows->next; row < end; row++) {
		int64_t key = keys ? load_relaxed(&keys[row]) : fastpath_auto_key(map);
		struct hash_node **bucket = map_bucket(map, key);
		uint64_t bytes = stretch.bytes;
		struct map_entry *entry;

		for_each_bit(field, stretch.ragged)
			bytes += ragged_length(&rows->current[field], row) *
				 rows->current[field].step;
		if (!fastpath_has_room(map, bytes) || map_find_in(bucket, key))
			break;
		entry = entry_new_in(map, bucket, key);
		if (unlikely(!entry))
			break;
		if (unlikely(!fill_entry(entry, named, base, rows->current, nr_fields, row,
					 stretch.ragged))) {
			entry_free(map, entry);
			break;
		}
		fastpath_stored(map, entry, !keys, bytes);
	}
	return row;
}

uint32_t rows_store(struct rows *rows, struct named_map *named)
{
	struct server *server = named->server;
	const struct map *map = &named->map;
	uint32_t nr_fields = map->config.nr_fields, first = rows->next, end;
	uint32_t limit = min_u64(rows->head.nr_keys, first + STORED_AT_ONCE / nr_fields);
	struct stretch stretch;

	if (!named->fastpath || map->extras & ~EXTRA_BATCHES || !map_is_calm(map) ||
	    map->counts.parked_any_reads)
		return 0;
	/* With this much room in the pool, no charge can fail. */
	if (!pool_has_room(&server->pool,
			   (uint64_t)(limit - first) * nr_fields *
				   (value_size(MAX_RECORD_SIZE) + named->entry_share)))
		return 0;
	while ((end = min_u64(limit, find_stretch(rows, map, &stretch))) > rows->next) {
		const struct stretch even = { 0, stretch.bytes };

		/* Constants give the usual cases loops of their own. */
		if (nr_fields > 1)
			rows->next = store_stretch(rows, named, nr_fields, end, stretch);
		else if (stretch.ragged)
			rows->next = store_stretch(rows, named, 1, end, (struct stretch){ 1 });
		else
			rows->next = store_stretch(rows, named, 1, end, even);
		if (rows->next < end)
			break;
	}
	slice_spend(&server->slice, (rows->next - first) / BULK_KEYS_PER_STEP);
	return rows->next - first;
}
