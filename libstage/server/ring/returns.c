#include "server/ring/returns.h"

#include "io/undo.h"
#include "server/batch/rows.h"
#include "server/gateway.h"
#include "server/gpu/gpu.h"

/* A popped tuple, while its map is busy or its values go back to a GPU. */
struct returning {
	struct named_map *named;
	struct chore chore;
	struct receipt receipt;
	uint64_t missing;
	struct map_request put;
};

/* The rows of a batch. It holds its map, so that no reader finds only some of them back. */
struct returning_batch {
	struct named_map *named;
	struct chore chore;
	uint8_t group;
	struct rows rows;
};

static bool is_earlier_servers(const struct server *server, uint32_t epoch)
{
	return epoch - server->first_epoch - 1 >= server->last_epoch - server->first_epoch;
}

struct receipt receipt_from_record(const struct named_map *named, uint8_t group, int64_t key,
				   const struct stage_receipt_record *record)
{
	struct receipt receipt = { key,		 record->rank,	     named->id, record->epoch,
				   record->born, record->deliveries, group };

	if (named->cleared_at || !is_earlier_servers(named->server, record->epoch))
		return receipt;
	receipt.epoch = named->epoch;
	/* That server's clock may have been another host's. */
	receipt.born = 0;
	receipt.rank = rank_from_stamp(named, (uint32_t)receipt.rank);
	return receipt;
}

static void put_back(struct chore *chore)
{
	struct returning *tuple = container_of(chore, struct returning, chore);
	const struct receipt *receipt = &tuple->receipt;
	const struct map_receipt place = { receipt->rank, receipt->born, tuple->missing,
					   receipt->deliveries, receipt->group };
	struct named_map *named = tuple->named;
	struct server *server = named->server;

	slice_spend(&server->slice, 1);
	if (!receipt_map(server, receipt)) {
		put_drop_values(server, &tuple->put);
	} else if (map_undo_pop(&named->map, &tuple->put, &place)) {
		chore_add(server, chore, put_back);
		return;
	}
	named->nr_returning--;
	named_map_unref(named);
	free(tuple);
}

/* If the copy has failed, the tuple comes back in host memory. */
static void uploaded(void *owner, int res)
{
	put_back(&((struct returning *)owner)->chore);
}

int return_values(struct server *server, const struct receipt *receipt, uint64_t missing,
		  struct map_request *put)
{
	struct named_map *named = receipt_map(server, receipt);
	struct returning *tuple = named ? malloc(sizeof(*tuple)) : NULL;

	if (!tuple) {
		put_drop_values(server, put);
		return named ? fail_nomem() : 0;
	}
	*tuple = (struct returning){ named, .receipt = *receipt, .missing = missing, .put = *put };
	tuple->put.key = receipt->key;
	chore_init(&tuple->chore);
	named->refs++;
	named->nr_returning++;
	if (!named->gpu || !server->gpus->upload_returned(named, &tuple->put, uploaded, tuple))
		put_back(&tuple->chore);
	return 0;
}

static int read_values(struct handle *handle, struct map_request *put, uint64_t *missing,
		       const char *args, uint32_t len, bool seen)
{
	_Alignas(STAGE_ARG_ALIGN) char copy[MAX_RECORD_SIZE];
	struct stage_tensor_record *record = (void *)copy;
	struct map_value **last = &put->values;
	uint32_t size;

	do {
		struct value *value;
		int ret;

		size = record_copy_head(record, args, len);
		if (!size || record->field >= handle->named->map.config.nr_fields ||
		    (put->fields | *missing) >> record->field)
			return fail(-EINVAL, "a returned tensor's record is malformed");
		if (record->flags & STAGE_TENSOR_MISSING && handle->named->may_miss) {
			*missing |= BIT(record->field);
			continue;
		}
		memcpy(record + 1, args + sizeof(*record), size - sizeof(*record));
		record->flags = seen || record->flags & STAGE_TENSOR_SHARED ? 0 : STAGE_TENSOR_COPY;
		record->segment = 0;
		record->cuda_ordinal = 0;
		ret = value_read(handle, record->field, copy, size, &value);
		if (ret)
			return ret;
		*last = &value->head;
		last = &value->head.next;
		put->fields |= BIT(record->field);
		put->bytes += value->head.nbytes;
	} while (args += size, len -= size);
	return 0;
}

/* The engine trusts a returned tuple to have the fields of a pop by that reader. */
static int check_fields(const struct named_map *named, unsigned int group, uint64_t fields,
			uint64_t missing)
{
	const struct map *map = &named->map;
	bool sound = group == MAP_DEAD || !map->config.nr_groups ?
			     fields | missing :
			     group && (fields | missing) == map_group(map, group)->fields;

	if (sound && (!missing || named->may_miss))
		return 0;
	return fail(-EINVAL, "a tuple goes back through the handle that it was read through");
}

int return_pop(struct conn *conn, const struct receipt *receipt, const char *args, uint32_t len,
	       bool seen)
{
	struct server *server = conn->server;
	struct handle handle = { .named = receipt_map(server, receipt), .conn = conn };
	struct map_request put = { .values = NULL };
	uint64_t missing = 0;
	int ret;

	if (!handle.named)
		return 0;
	/* The records were in the pool a moment ago, and others may have taken their room. */
	server->pool.grace = server->pool.limit;
	ret = read_values(&handle, &put, &missing, args, len, seen);
	server->pool.grace = 0;
	if (!ret)
		ret = check_fields(handle.named, receipt->group, put.fields, missing);
	if (ret) {
		put_drop_values(server, &put);
		return ret;
	}
	return return_values(server, receipt, missing, &put);
}

static int return_row(struct returning_batch *batch)
{
	struct named_map *named = batch->named;
	struct server *server = named->server;
	struct map_request put = { .values = NULL };
	struct stage_receipt_record record;
	struct receipt receipt;
	uint64_t missing;
	int ret;

	rows_receipt(&batch->rows, &record);
	if (record.token) {
		struct map_lease *lease = map_find_lease(&named->map, record.token);

		batch->rows.next++;
		if (lease)
			map_undo_lease(lease);
		return 0;
	}
	receipt = receipt_from_record(named, batch->group, rows_key(&batch->rows), &record);
	server->pool.grace = server->pool.limit;
	ret = rows_take(&batch->rows, named, &put, &missing);
	server->pool.grace = 0;
	if (!ret)
		ret = check_fields(named, batch->group, put.fields, missing);
	if (!ret)
		return return_values(server, &receipt, missing, &put);
	put_drop_values(server, &put);
	return ret;
}

static void batch_free(struct returning_batch *batch)
{
	rows_close(&batch->rows);
	free(batch);
}

/* A row that fails does not keep the others out. Returns the last error. */
static int return_rows(struct returning_batch *batch)
{
	struct named_map *named = batch->named;
	int ret = 0;

	while (batch->rows.next < batch->rows.head.nr_keys && !named->map.busy &&
	       slice_step(&named->server->slice))
		ret = return_row(batch) ?: ret;
	return ret;
}

static void return_slice(struct chore *chore)
{
	struct returning_batch *batch = container_of(chore, struct returning_batch, chore);
	struct named_map *named = batch->named;

	return_rows(batch);
	if (batch->rows.next < batch->rows.head.nr_keys) {
		chore_add(named->server, chore, return_slice);
		return;
	}
	named->nr_holds--;
	named->nr_returning--;
	named_map_unref(named);
	batch_free(batch);
}

static void drop_run_refs(struct conn *conn, const struct rows *rows)
{
	for_each_run(run, rows->runs, rows->head.runs_len)
		if (run_owns_ref(run))
			ref_drop(conn, run->tensor.ref);
}

void batch_drop_refs(struct conn *conn, const char *args, uint32_t len)
{
	struct rows rows;

	if (!rows_open(&rows, conn, args, len))
		drop_run_refs(conn, &rows);
	rows_close(&rows);
}

/* Leaves batch->named NULL if the map has been removed. */
static int find_map(struct returning_batch *batch, struct conn *conn, struct named_map *given)
{
	const struct stage_batch_record *head = &batch->rows.head;
	struct named_map *named = id_table_get(&conn->server->maps, head->map);
	struct stage_receipt_record first;
	int ret;

	if (!head->keys_off || !head->receipts_off || head->nr_keys > STAGE_MAX_BATCH)
		return fail(-EINVAL, "the batch is not the result of a read");
	rows_receipt(&batch->rows, &first);
	if (given && is_earlier_servers(conn->server, first.epoch))
		named = given;
	if (!named || (given && !given->id) ||
	    receipt_from_record(named, 0, 0, &first).epoch != named->epoch)
		return 0;
	if (given && given != named)
		return fail(-EINVAL, "the batch was not read from map \"%s\"",
			    given->desc->map.name);
	ret = check_group(named, head->group, &batch->group);
	if (!ret)
		ret = rows_resolve(&batch->rows, conn, named);
	batch->named = ret ? NULL : named;
	return ret;
}

/* Sets *@batchp to what return_slice() has to finish, if there is anything. */
static int begin_batch(struct conn *conn, struct named_map *given, const char *args, uint32_t len,
		       bool seen, struct returning_batch **batchp)
{
	struct returning_batch *batch = malloc(sizeof(*batch));
	int ret;

	*batchp = NULL;
	if (!batch)
		return fail_nomem();
	batch->named = NULL;
	ret = rows_open(&batch->rows, conn, args, len);
	if (!ret)
		ret = rows_keep(&batch->rows);
	if (!ret) {
		batch->rows.seen = seen;
		ret = find_map(batch, conn, given);
		if (!seen)
			drop_run_refs(conn, &batch->rows);
	}
	if (!batch->named) {
		batch_free(batch);
		return ret;
	}
	batch->named->refs++;
	batch->named->nr_holds++;
	batch->named->nr_returning++;
	chore_init(&batch->chore);
	*batchp = batch;
	return 0;
}

int return_batch(struct conn *conn, struct named_map *named, const char *args, uint32_t len,
		 bool seen)
{
	struct returning_batch *batch;
	int ret = begin_batch(conn, named, args, len, seen, &batch);

	if (!batch)
		return ret;
	ret = return_rows(batch);
	return_slice(&batch->chore);
	return ret;
}

void return_batch_later(struct conn *conn, const char *args, uint32_t len)
{
	struct returning_batch *batch;

	begin_batch(conn, NULL, args, len, false, &batch);
	if (batch)
		chore_add(conn->server, &batch->chore, return_slice);
}

/* A completion that is not yet in the ring may have been anything. */
static bool may_be_pop(const struct server_ring *ring, uint32_t index)
{
	const struct stage_cqe *cqe = &ring->mem.cqes[index & ring->mem.mask];

	return (int32_t)(index - ring->cq_tail) >= 0 ||
	       (!cqe->res && (cqe->opcode == STAGE_OP_POP || cqe->opcode == STAGE_OP_POP_BATCH));
}

static bool has_untaken_pop(const struct server_ring *ring, const struct named_map *named)
{
	uint32_t index = first_untaken(&ring->mem, load_acquire(&ring->mem.header->cq_head)), nr;
	const struct waker *waker = ring->conn->waker;

	index -= waker && load_acquire(&waker->rejecting);
	nr = min_u64((uint32_t)ring->completed - index, ring->mem.mask + 1);
	for (; nr; nr--, index++)
		if (ring->receipts[index & ring->mem.mask].epoch == named->epoch &&
		    may_be_pop(ring, index))
			return true;
	return false;
}

/* Whether its untaken results are about to be undone, or may be. */
static bool may_be_undone(const struct server_ring *ring)
{
	const struct waker *waker = ring->conn->waker;

	return give_up_is_pending(ring) || chore_is_due(&ring->undoing) ||
	       (waker && load_acquire(&waker->doubts));
}

bool returns_are_pending(struct map *map)
{
	const struct named_map *named = to_named(map);
	struct server *server = named->server;
	const struct server_ring *ring;

	if (named->nr_returning)
		return true;
	for (uint64_t id = 0; (ring = id_table_next(&server->rings, &id));)
		if (may_be_undone(ring) && has_untaken_pop(ring, named))
			return true;
	return false;
}
