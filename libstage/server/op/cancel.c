/* Requests that end or undo other requests. */
#include "server/ring/park.h"
#include <inttypes.h>

#include "server/op/opdef.h"
#include "server/ring/undo.h"

/* How far back on each ring a return looks for its receipt. */
#define RECEIPTS_SEARCHED 4096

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

int op_cancel(struct request *req, const struct stage_sqe *sqe)
{
	struct server_ring *ring = req->ring;
	bool all = sqe->flags & STAGE_SQE_ALL;
	struct request *parked;
	int nr;

	for (; (parked = next_to_cancel(ring, all, sqe->value)); ring->nr_cancelled++) {
		if (!slice_step(&ring->server->slice))
			return OP_AGAIN;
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
static struct request *oldest_posted(const struct server_ring *ring, const struct handle *handle)
{
	struct request *req = list_first(&ring->parked, struct request, link);

	return req && req->handle == handle && req->cqe.opcode == STAGE_OP_PUT &&
			       req->map.in_order ?
		       req :
		       NULL;
}

int op_catch_up(struct request *req, const struct stage_sqe *sqe)
{
	struct map *map = &req->handle->named->map;
	struct server_ring *ring;
	struct request *put;

	if (!(sqe->flags & STAGE_SQE_ALL))
		return 0;
	list_for_each(ring, &req->ring->conn->rings, conn_link) {
		while ((put = oldest_posted(ring, req->handle))) {
			if (map->busy || !slice_step(&ring->server->slice))
				return OP_AGAIN;
			map_admit(map, &put->map);
		}
	}
	return 0;
}

/* Keeps the later of two receipts for the same key. False if @receipt is for another. */
static bool consider(struct receipt *best, const struct receipt *receipt)
{
	if (receipt->key != best->key || receipt->epoch != best->epoch)
		return false;
	if (receipt->rank > best->rank)
		best->rank = receipt->rank;
	return true;
}

/* A key whose receipt has been overwritten goes to the front. */
static struct receipt find_receipt(const struct handle *handle, int64_t key)
{
	struct receipt best = receipt_of(handle->named, key, -1);
	const struct server_ring *ring;

	consider(&best, &handle->conn->server->last_direct_pop);
	list_for_each(ring, &handle->conn->rings, conn_link) {
		uint64_t nr = min_u64(ring->mem.mask + 1, RECEIPTS_SEARCHED);

		for (uint64_t age = 1; age <= nr; age++)
			if (consider(&best,
				     &ring->receipts[(ring->completed - age) & ring->mem.mask]))
				break;
	}
	return best;
}

int op_return(struct request *req, const struct stage_sqe *sqe)
{
	struct server_ring *ring = req->ring;
	struct receipt receipt = req->handle ? find_receipt(req->handle, sqe->key) :
					       ring->receipts[sqe->value & ring->mem.mask];

	req->cqe.key = sqe->key;
	if (!req->handle && (!receipt.map || receipt.key != sqe->key))
		return fail(-ESTALE, "this ring has no record of a pop of key %" PRId64,
			    (int64_t)sqe->key);
	return undo_pop(ring->conn, &receipt, request_args(req, sqe), sqe->arg_len, true);
}
