/*
 * Puts of batches. One request submits its rows to the engine one after the other, and is parked
 * while one of them is. Whenever it could go on and has not yet, it holds its map, so that no later
 * request passes its rows.
 */
#include "server/batch/put.h"

#include <inttypes.h>

#include "map/fastpath.h"
#include "server/batch/rows.h"
#include "server/conn/memory.h"
#include "server/gpu/upload.h"
#include "server/op/explain.h"
#include "server/op/tuple.h"
#include "server/ring/complete.h"
#include "server/ring/park.h"
#include "server/snapshot/snapshots.h"

enum batch_state {
	BATCH_RUNNING,
	BATCH_SUBMITTING, /* in a call of map_put() */
	BATCH_IN_ENGINE,  /* its row is parked */
	BATCH_DUE,	  /* as a chore */
	BATCH_BEHIND,	  /* an earlier batch: see first_alike() */
	BATCH_UPLOADING,  /* only copies to a GPU are left */
};

struct key_range {
	int64_t first, count;
};

struct put_batch {
	struct request *req; /* NULL if its ring has ended while it was uploading */
	struct named_map *named;
	uint64_t fields;
	enum batch_state state;
	bool has_grace, forced, undone;
	int res;
	char *message; /* of @res, while it is uploading */
	uint32_t stored, nr_uploads;
	struct list link; /* in its map's list, oldest first */
	struct chore chore;
	/* The keys that the map has picked. */
	struct key_range *ranges;
	uint32_t nr_ranges, max_ranges;
	struct rows rows;
};

static void go_on(struct chore *chore);

static bool picks_keys(const struct put_batch *batch)
{
	return !batch->rows.head.keys_off;
}

/* Its client would repeat it whole to the next server, so it must not stop half way. */
static bool must_finish(const struct put_batch *batch)
{
	return batch->stored && batch->named->server->snapshots->saves_soon;
}

static void make_due(struct put_batch *batch, bool urgent)
{
	batch->state = BATCH_DUE;
	batch->named->nr_holds++;
	/* This sends server_unlock() the long way, on which it runs the urgent chores. */
	ring_mark_unpublished(batch->req->ring);
	if (urgent)
		chore_add_urgent(batch->named->server, &batch->chore, go_on);
	else
		chore_add(batch->named->server, &batch->chore, go_on);
}

/* The oldest other batch that the same ring has sent for the same handle and fields, or NULL. */
static struct put_batch *first_alike(const struct put_batch *batch)
{
	const struct request *req = batch->req;
	struct put_batch *other;

	list_for_each(other, &batch->named->put_batches, link)
		if (other != batch && other->req->ring == req->ring &&
		    other->req->handle == req->handle && other->fields == batch->fields)
			return other;
	return NULL;
}

static int reply_with_keys(struct put_batch *batch)
{
	struct request *req = batch->req;
	uint64_t size = batch->nr_ranges * sizeof(*batch->ranges);
	struct stage_tensor_record record = { STAGE_INT64, 2, .nbytes = size };
	const int64_t shape[2] = { batch->nr_ranges, 2 };
	struct stage_tensor_record *reply;
	int ret = size > STAGE_MAX_INLINE ? memory_grant_reply(req->ring->conn, &record) : 0;

	if (ret)
		return ret;
	reply = reply_reserve(req, record_size(&record));
	if (!reply) {
		ref_drop(req->ring->conn, record.ref);
		return fail_nomem();
	}
	*reply = record;
	memcpy(record_shape(reply), shape, sizeof(shape));
	memcpy(record.ref ? req->ring->server->pool.shm.base + record.offset :
			    record_payload(reply),
	       batch->ranges, size);
	req->cqe.nr_tensors = 1;
	req->cqe.flags = record.ref ? STAGE_CQE_REFS : 0;
	return 0;
}

/* If it has failed, this thread's message says why. */
static void finish(struct put_batch *batch)
{
	struct request *req = batch->req;

	if (req) {
		int res = batch->res;

		if (!res && picks_keys(batch))
			res = reply_with_keys(batch);
		req->cqe.value = batch->stored;
		req->cqe.flags |= batch->undone ? STAGE_CQE_UNDONE : 0;
		if (batch->state == BATCH_UPLOADING)
			request_finish_offloaded(req, res);
		else
			request_finish(req, res);
	}
	free(batch->ranges);
	free(batch->message);
	free(batch);
}

static void note_failure(struct put_batch *batch, int res)
{
	batch->res = res;
	if (batch->nr_uploads)
		batch->message = strdup(stage_last_error());
}

/* Submits no more rows. */
static void end(struct put_batch *batch, int res)
{
	struct put_batch *next = batch->state == BATCH_BEHIND ? NULL : first_alike(batch);

	list_del(&batch->link);
	rows_close(&batch->rows);
	if (next && next->state == BATCH_BEHIND)
		make_due(next, true);
	if (batch->res)
		error_set("%s", batch->message ?: "out of memory");
	else if (res)
		note_failure(batch, res);
	if (!batch->nr_uploads) {
		finish(batch);
		return;
	}
	batch->state = BATCH_UPLOADING;
	request_offload(batch->req, &batch->req);
}

static void row_uploaded(void *owner, int res)
{
	struct put_batch *batch = owner;

	if (res && !batch->res)
		note_failure(batch, res);
	batch->undone |= !!res;
	batch->stored -= !!res;
	if (--batch->nr_uploads || batch->state != BATCH_UPLOADING)
		return;
	if (batch->res)
		error_set("%s", batch->message ?: "out of memory");
	finish(batch);
}

static int reserve_range(struct put_batch *batch)
{
	uint32_t max = batch->max_ranges ? 2 * batch->max_ranges : 2;
	struct key_range *ranges;

	if (likely(batch->nr_ranges < batch->max_ranges))
		return 0;
	ranges = realloc(batch->ranges, max * sizeof(*ranges));
	if (!ranges)
		return fail_nomem();
	batch->ranges = ranges;
	batch->max_ranges = max;
	return 0;
}

static void note_keys(struct put_batch *batch, int64_t first, uint32_t count)
{
	struct key_range *last = batch->nr_ranges ? &batch->ranges[batch->nr_ranges - 1] : NULL;

	/* It has none if its keys are given. */
	if (!batch->ranges)
		return;
	if (last && (uint64_t)last->first + last->count == (uint64_t)first)
		last->count += count;
	else
		batch->ranges[batch->nr_ranges++] = (struct key_range){ first, count };
}

void put_batch_row_ended(struct request *req, int res)
{
	struct put_batch *batch = req->put_batch;
	bool was_parked = batch->state == BATCH_IN_ENGINE;

	batch->state = BATCH_RUNNING;
	if (unlikely(res)) {
		res = tuple_fail(req, res);
		if (!batch->res) {
			batch->res = res;
			batch->message = strdup(stage_last_error());
		}
	} else {
		batch->stored++;
		note_keys(batch, req->map.key, 1);
		if (unlikely(batch->named->gpu)) {
			batch->nr_uploads++;
			upload_start_for(&req->map, row_uploaded, batch);
		}
	}
	if (!was_parked)
		return;
	if (batch->res || batch->rows.next == batch->rows.head.nr_keys)
		end(batch, 0);
	else
		make_due(batch, true);
}

/* Leaves the row in the engine, or the batch running. */
static int submit_row(struct put_batch *batch)
{
	struct request *req = batch->req;
	struct named_map *named = batch->named;
	struct map_request *put = &req->map;
	struct pool *pool = &named->server->pool;
	uint64_t missing;
	int ret;

	put->key = picks_keys(batch) ? 0 : rows_key(&batch->rows);
	put->nowait = req->instead_of_waiting;
	put->copy = NULL;
	pool->grace = batch->has_grace ? pool->limit : 0;
	ret = rows_take(&batch->rows, named, put, &missing);
	pool->grace = 0;
	if (!ret && unlikely(put->fields != batch->fields))
		ret = fail(-EINVAL, "row %u of the batch does not have the fields of its request",
			   batch->rows.next - 1);
	if (likely(!ret))
		ret = quota_check(named);
	if (unlikely(named->gpu) && !ret)
		ret = upload_prepare(named, put);
	if (unlikely(ret)) {
		put_drop_values(named->server, put);
		return ret;
	}
	batch->state = BATCH_SUBMITTING;
	if (unlikely(batch->forced || must_finish(batch)))
		map_put_forced(&named->map, put);
	else
		map_put(&named->map, put);
	if (batch->state == BATCH_SUBMITTING)
		batch->state = BATCH_IN_ENGINE;
	return 0;
}

static bool store_rows(struct put_batch *batch)
{
	struct map *map = &batch->named->map;
	int64_t first_key = fastpath_auto_key(map);
	uint32_t nr = batch->fields == map->all_fields ? rows_store(&batch->rows, batch->named) : 0;

	if (!nr)
		return false;
	batch->stored += nr;
	note_keys(batch, first_key, nr);
	map_serve_batches(map);
	return true;
}

/* False if the batch has ended. */
static bool submit_rows(struct put_batch *batch)
{
	struct map *map = &batch->named->map;
	int ret = 0;

	batch->state = BATCH_RUNNING;
	while (!ret && !batch->res && batch->rows.next < batch->rows.head.nr_keys) {
		if (map->busy || !slice_step(map->env->slice) ||
		    (picks_keys(batch) && !map_prepare_append(map))) {
			make_due(batch, false);
			return true;
		}
		ret = picks_keys(batch) ? reserve_range(batch) : 0;
		if (!ret && !store_rows(batch))
			ret = submit_row(batch);
		if (batch->state == BATCH_IN_ENGINE)
			return true;
	}
	end(batch, ret);
	return false;
}

static void go_on(struct chore *chore)
{
	struct put_batch *batch = container_of(chore, struct put_batch, chore);

	batch->named->nr_holds--;
	submit_rows(batch);
}

bool put_batches_force(struct named_map *named, const struct handle *poster)
{
	struct put_batch *batch, *parked = NULL;
	bool any = false;

	list_for_each(batch, &named->put_batches, link) {
		if (poster && (batch->req->handle != poster || !batch->req->map.in_order))
			continue;
		any = true;
		batch->forced = true;
		if (!parked && batch->state == BATCH_IN_ENGINE)
			parked = batch;
	}
	if (parked)
		map_admit(&named->map, &parked->req->map);
	return any;
}

bool put_batches_finish_begun(struct named_map *named)
{
	struct put_batch *batch;

	list_for_each(batch, &named->put_batches, link) {
		if (!must_finish(batch))
			continue;
		if (batch->state == BATCH_IN_ENGINE && !named->map.busy)
			map_admit(&named->map, &batch->req->map);
		return true;
	}
	return false;
}

static int explain_behind(const struct put_batch *batch, int res)
{
	return fail(res, "put of a batch in map \"%s\": it was queued behind an older one",
		    batch->named->desc->map.name);
}

void op_put_batch_cancel(struct request *req, int res)
{
	struct put_batch *batch = req->put_batch;

	if (batch->state == BATCH_IN_ENGINE) {
		map_cancel(&batch->named->map, &req->map, res);
	} else if (batch->state == BATCH_BEHIND) {
		end(batch, explain_behind(batch, res));
	} else if (res == -ETIMEDOUT) {
		/* A deadline bounds only the wait for room. */
		request_drop_deadline(req);
		req->instead_of_waiting = (int16_t)(req->instead_of_waiting ?: res);
	} else if (!must_finish(batch) || req->ring->stopped) {
		chore_del(&batch->chore);
		batch->named->nr_holds--;
		end(batch, res);
	}
}

static int read_batch(struct put_batch *batch, const struct stage_sqe *sqe)
{
	struct request *req = batch->req;
	struct rows *rows = &batch->rows;
	int ret = rows_open(rows, req->ring->conn, request_args(req, sqe), sqe->arg_len);

	if (ret)
		return ret;
	if (rows->head.receipts_off || rows->head.map || rows->head.group || rows->head.flags ||
	    rows->head.ragged)
		return fail(-EINVAL, "the batch sets what only a read has");
	rows->seen = true;
	return rows_resolve(rows, req->ring->conn, batch->named);
}

int op_put_batch(struct request *req, const struct stage_sqe *sqe)
{
	struct named_map *named = req->handle->named;
	const struct pool *pool = &named->server->pool;
	struct put_batch *batch;
	bool behind;
	int ret = check_fields(named, sqe->fields);

	if (ret)
		return ret;
	batch = malloc(sizeof(*batch));
	if (!batch)
		return fail_nomem();
	memset(batch, 0, offsetof(struct put_batch, rows));
	batch->req = req;
	batch->named = named;
	batch->fields = sqe->fields;
	batch->has_grace = sqe->flags & STAGE_SQE_WAIT && pool->used <= pool->limit;
	chore_init(&batch->chore);
	ret = read_batch(batch, sqe);
	if (ret) {
		rows_close(&batch->rows);
		free(batch);
		return ret;
	}
	tuple_prepare(req, sqe, MAP_PUT);
	req->map.any_key = picks_keys(batch);
	req->map.in_order = sqe->flags & STAGE_SQE_POSTED;
	req->map.bytes = 0;
	req->put_batch = batch;
	behind = first_alike(batch);
	list_add_tail(&named->put_batches, &batch->link);
	if (behind)
		batch->state = BATCH_BEHIND;
	else if (!submit_rows(batch))
		return OP_HANDLED;
	ret = behind && req->instead_of_waiting ? req->instead_of_waiting : rows_keep(&batch->rows);
	if (ret)
		op_put_batch_cancel(req, ret);
	return OP_HANDLED;
}
