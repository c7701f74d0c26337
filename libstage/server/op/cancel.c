/* Requests that end or undo other requests. */
#include "server/ring/park.h"
#include <inttypes.h>

#include "io/undo.h"
#include "server/batch/put.h"
#include "server/op/tuple.h"
#include "server/ring/complete.h"
#include "server/ring/undo.h"

/* Few requests are ever cancelled, so none is indexed until a cancel comes. */
static void index_parked(struct server_ring *ring)
{
	for (struct list *link = ring->parked.prev; link != &ring->parked; link = link->prev) {
		struct request *req = container_of(link, struct request, link);

		if (req->indexed)
			break;
		req->indexed = true;
		hash_add(&ring->by_user_data, &req->by_user_data, req->cqe.user_data);
	}
}

/* For all, the newest: ending an older put could admit one that was queued behind it. */
static struct request *next_to_cancel(struct server_ring *ring, bool all, uint64_t user_data)
{
	struct hash_node *node;

	if (all)
		return list_last(&ring->parked, struct request, link);
	index_parked(ring);
	node = hash_find(&ring->by_user_data, user_data);
	return node ? container_of(node, struct request, by_user_data) : NULL;
}

/* Such a batch ends with the keys that it has, like a read that wins the race with its cancel. */
static bool has_begun_to_take(const struct request *req)
{
	return req->handle && is_batch_read(&req->map) && req->map.batch->taken;
}

int op_cancel(struct request *req, const struct stage_sqe *sqe)
{
	struct server_ring *ring = req->ring;
	bool all = sqe->flags & STAGE_SQE_ALL;
	struct request *parked;
	int nr;

	while ((parked = next_to_cancel(ring, all, sqe->value))) {
		if (!slice_step(&ring->server->slice))
			return OP_AGAIN;
		ring->nr_cancelled += !has_begun_to_take(parked);
		request_cancel(parked, -ECANCELED);
	}
	nr = ring->nr_cancelled;
	if (sqe->flags & STAGE_SQE_GIVE_UP && (all || !nr) && !undo_results(ring, sqe))
		return OP_AGAIN;
	ring->nr_cancelled = 0;
	if (nr)
		return nr;
	if (all)
		return fail(-ENOENT, "no request is parked");
	return fail(-ENOENT, "no parked request has user_data %#" PRIx64, (uint64_t)sqe->value);
}

/* Posted puts have a ring to themselves, so only the oldest request of each needs a look. */
struct request *oldest_posted(const struct server_ring *ring)
{
	struct request *req = list_first(&ring->parked, struct request, link);

	if (!req || (req->cqe.opcode != STAGE_OP_PUT && req->cqe.opcode != STAGE_OP_PUT_BATCH))
		return NULL;
	return req->map.in_order ? req : NULL;
}

bool admit_posted(struct handle *handle)
{
	struct map *map = &handle->named->map;
	struct server_ring *ring;
	struct request *put;

	list_for_each(ring, &handle->conn->rings, conn_link) {
		while ((put = oldest_posted(ring)) && put->handle == handle &&
		       put->cqe.opcode == STAGE_OP_PUT) {
			if (map->busy || !slice_step(&ring->server->slice))
				return false;
			map_admit(map, &put->map);
		}
	}
	return !map->busy && !put_batches_force(handle->named, handle);
}

int op_catch_up(struct request *req, const struct stage_sqe *sqe)
{
	return !(sqe->flags & STAGE_SQE_ALL) || admit_posted(req->handle) ? 0 : OP_AGAIN;
}

/* Ends a closed handle with the last return that it was kept for. */
static void count_return(struct request *req)
{
	struct handle *handle = req->handle;

	if (!handle || !handle->returns_due || --handle->returns_due)
		return;
	req->handle = NULL;
	handle_close(handle);
}

/* A tuple that comes with neither a receipt nor a stamp goes to the front. */
static int return_through_handle(struct request *req, const struct stage_sqe *sqe)
{
	const struct named_map *named = req->handle->named;
	struct receipt receipt = receipt_of(named, sqe->key, -1);
	const char *args = request_args(req, sqe);
	uint32_t len = sqe_records_end(sqe);
	struct stage_receipt_record record;
	uint8_t group;
	int ret = check_group(named, sqe->group, &group);

	if (ret)
		return ret;
	if (sqe->flags & STAGE_SQE_RECEIPT && len) {
		memcpy(&record, args + len, sizeof(record));
		receipt = receipt_from_record(named, group, sqe->key, &record);
	} else if (sqe->value) {
		receipt = receipt_from_stamp(named, sqe->key, sqe->value - 1);
	}
	receipt.group = group;
	ret = return_pop(req->ring->conn, &receipt, args, len, true);
	/* A request that lacks memory may be issued again. */
	if (ret != -ENOMEM)
		count_return(req);
	return ret;
}

int op_return(struct request *req, const struct stage_sqe *sqe)
{
	const struct receipt receipt = req->ring->receipts[sqe->value & req->ring->mem.mask];

	req->cqe.key = sqe->key;
	if (req->handle)
		return return_through_handle(req, sqe);
	if (sqe->group || sqe->flags)
		return fail(-EINVAL, "a return with a group or a receipt needs its map");
	if (!receipt.map || receipt.key != sqe->key)
		return fail(-ESTALE, "this ring has no record of a pop of key %" PRId64,
			    (int64_t)sqe->key);
	return return_pop(req->ring->conn, &receipt, request_args(req, sqe), sqe->arg_len, true);
}

int op_return_batch(struct request *req, const struct stage_sqe *sqe)
{
	int ret = return_batch(req->ring->conn, req->handle ? req->handle->named : NULL,
			       request_args(req, sqe), sqe->arg_len, true);

	count_return(req);
	/* Not as a result, since a request that lacks memory may be issued again. */
	request_finish(req, ret);
	return OP_HANDLED;
}
