/*
 * Puts whose payloads are still on another host. Their values have no buffers until they are
 * filled, and the engine takes each for a put with a copy in flight.
 */
#include "server/op/late_put.h"
#include "server/gateway.h"
#include "server/gpu/upload.h"
#include "server/op/tuple.h"
#include "server/ring/complete.h"
#include "server/ring/park.h"
#include "server/sched/lock.h"
#include "server/value.h"

/* Returns the next record. */
static const struct stage_tensor_record *fill_value(struct conn *conn, struct named_map *named,
						    struct value *value,
						    const struct stage_tensor_record *record)
{
	if (!record->ref)
		return record_next(record);
	if (named->quota)
		quota_uncharge(named->server, value);
	value->buffer = id_table_get(&conn->refs, record->ref);
	buffer_ref(value->buffer);
	value->record.offset = record->offset;
	value->unseen = true;
	if (named->quota)
		quota_charge(named->server, named->quota, value);
	return record_next(record);
}

/* From here on it is an ordinary put. Only now does its quota learn its size. */
static int fill_unadmitted(struct request *req, struct late_put *late)
{
	const struct stage_tensor_record *record = late->records;

	for (struct map_value *head = req->map.values; head; head = head->next)
		record = fill_value(req->ring->conn, late->named, to_value(head), record);
	if (!late->named->gpu)
		req->map.copy = NULL;
	req->is_late = false;
	late->state = LATE_OVER;
	return quota_check(late->named);
}

static int prepare(struct request *req, const struct stage_sqe *sqe)
{
	struct conn *conn = req->ring->conn;
	struct pool *pool = &conn->server->pool;
	struct stage_sqe put = *sqe;
	int ret;

	/* The gateway bounds what its held puts take, so their records need not be refused. */
	put.flags &= ~STAGE_SQE_WAIT;
	pool->grace = pool->limit;
	conn->reads_late_put = true;
	ret = tuple_prepare_put(req, &put);
	conn->reads_late_put = false;
	return ret;
}

int op_late_put(struct request *req, const struct stage_sqe *sqe)
{
	struct late_put *late = (void *)(uintptr_t)sqe->value;
	struct named_map *named = req->handle->named;
	int ret;

	req->cqe.opcode = STAGE_OP_PUT;
	if (late->error)
		return fail(late->error, "put in map \"%s\": its payloads could not be received",
			    named->desc->map.name);
	if (sqe->flags & STAGE_SQE_ANY_KEY && !map_prepare_append(&named->map))
		return OP_AGAIN;
	ret = prepare(req, sqe);
	if (ret)
		return ret;
	if (!named->gpu)
		req->map.copy = &late->own_copy;
	req->is_late = true;
	req->late = late;
	late->state = LATE_PARKED;
	late->req = req;
	late->named = named;
	ret = late->records ? fill_unadmitted(req, late) : 0;
	if (ret)
		return tuple_fail(req, ret);
	map_put(&named->map, &req->map);
	return OP_HANDLED;
}

bool late_put_ends_wait(struct request *req, int res)
{
	struct waker *waker = req->ring->conn->waker;
	struct late_put *late = req->late;

	req->is_late = false;
	late->state = res ? LATE_OVER : LATE_ADMITTED;
	if (res && !late->named->gpu)
		req->map.copy = NULL;
	if (res)
		return false;
	late->named->refs++;
	late->copy = req->map.copy;
	late->key = req->cqe.key = req->map.key;
	request_offload(req, &late->req);
	list_init(&late->link);
	if (!waker)
		return true;
	list_add_tail(&waker->admitted, &late->link);
	store_relaxed(&waker->any_admitted, true);
	waker->wake(waker);
	return true;
}

struct late_put *server_next_admitted(struct conn *conn)
{
	struct waker *waker = conn->waker;
	struct late_put *late;

	server_lock(conn->server);
	late = list_first(&waker->admitted, struct late_put, link);
	if (late)
		list_del(&late->link);
	store_relaxed(&waker->any_admitted, !list_empty(&waker->admitted));
	server_unlock(conn->server);
	return late;
}

/* Its key may have been dropped meanwhile, and then there is nothing to fill. */
static void end_admitted(struct conn *conn, struct late_put *late, int res)
{
	struct map_request put = { .key = late->key, .copy = late->copy };
	const struct stage_tensor_record *record = late->records;
	const struct map_entry *entry = res ? NULL : late->copy->entry;
	struct named_map *named = late->named;

	list_del(&late->link);
	late->state = LATE_OVER;
	for_each_bit(field, entry ? late->copy->fields : 0)
		record = fill_value(conn, named, to_value(entry->values[field]), record);
	if (entry)
		res = quota_check(named);
	if (entry && !res && named->gpu) {
		upload_start_offloaded(&put, late->req);
	} else {
		if (late->req)
			request_finish_offloaded(late->req, res);
		map_copy_done(&named->map, late->copy, !res);
		if (named->gpu)
			upload_abandon(&put);
	}
	named_map_unref(named);
}

void server_fill(struct conn *conn, struct late_put *late,
		 const struct stage_tensor_record *records)
{
	int ret = 0;

	server_lock(conn->server);
	late->records = records;
	if (late->state == LATE_PARKED)
		ret = fill_unadmitted(late->req, late);
	else if (late->state == LATE_ADMITTED)
		end_admitted(conn, late, 0);
	if (ret)
		request_cancel(late->req, ret);
	server_unlock(conn->server);
}

bool server_abort(struct conn *conn, struct late_put *late, int err, uint8_t cqe_flags)
{
	bool aborted;

	server_lock(conn->server);
	aborted = late->state != LATE_OVER;
	late->error = err;
	if (aborted && late->req)
		late->req->cqe.flags = cqe_flags;
	if (late->state == LATE_PARKED)
		request_cancel(late->req, err);
	else if (late->state == LATE_ADMITTED)
		end_admitted(conn, late, err);
	server_unlock(conn->server);
	return aborted;
}
