/* Requests that end other requests. */
#include "server/ring/park.h"
#include <inttypes.h>

#include "server/op/opdef.h"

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

static int cancel_matching(struct server_ring *ring, uint64_t user_data)
{
	struct hash_node *node;
	int nr = 0;

	index_parked(ring);
	for (; (node = hash_find(&ring->by_user_data, user_data)); nr++)
		request_cancel(container_of(node, struct request, by_user_data), -ECANCELED);
	return nr;
}

int op_cancel(struct request *req, const struct stage_sqe *sqe)
{
	if (sqe->flags & STAGE_SQE_ALL)
		return ring_cancel_all(req->ring) ?: fail(-ENOENT, "no request is parked");
	return cancel_matching(req->ring, sqe->value) ?:
		       fail(-ENOENT, "no parked request has user_data %#" PRIx64,
			    (uint64_t)sqe->value);
}
