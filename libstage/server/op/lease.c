/* Requests that end or renew a lease. */
#include <inttypes.h>

#include "server/op/tuple.h"

/* Newest first, since a nack without a map is for a lease that has only just been granted. */
static struct map_lease *find_own_lease(const struct conn *conn, uint64_t token)
{
	for (struct list *link = conn->leases.prev; link != &conn->leases; link = link->prev) {
		struct map_lease *lease = container_of(link, struct map_lease, by_holder);

		if (lease->by_token.key == token)
			return lease;
	}
	return NULL;
}

static int refuse_token(const struct request *req, uint64_t token)
{
	bool timed = req->handle && req->handle->named->map.config.lease_timeout;

	return fail(-ESTALE,
		    "lease %" PRIu64
		    " has ended or was voided, as by %sa drop, a clear or a restart",
		    token, timed ? "the map's lease_timeout, " : "");
}

static int find_lease(const struct request *req, uint64_t token, struct map_lease **leasep)
{
	*leasep = req->handle ? map_find_lease(&req->handle->named->map, token) :
				find_own_lease(req->ring->conn, token);
	return *leasep ? 0 : refuse_token(req, token);
}

static int ack_with_fields(struct request *req, const struct stage_sqe *sqe,
			   struct map_lease *lease)
{
	int ret;

	if (!lease->map->config.nr_groups || lease->map != lease->map->owner)
		return fail(-EINVAL, "ack in map \"%s\": only the lease of a group can add fields",
			    req->handle->named->desc->map.name);
	ret = tuple_prepare_put(req, sqe);
	if (ret)
		return ret;
	req->map.key = (int64_t)lease->entry->by_key.key;
	map_ack_with(lease, &req->map);
	return OP_HANDLED;
}

/* When it is issued again, it passes over the leases that it has ended. */
static int ack_batch(struct request *req, const struct stage_sqe *sqe)
{
	struct map *map = &req->handle->named->map;

	if (sqe->key < 0 || sqe->key > STAGE_MAX_BATCH || sqe->fields || sqe->arg_len)
		return fail(-EINVAL,
			    "the ack of a batch ends at most %d leases, and adds no fields",
			    STAGE_MAX_BATCH);
	for (int64_t i = 0; i < sqe->key; i++) {
		struct map_lease *lease = map_find_lease(map, sqe->value + i);

		if (!lease)
			continue;
		if (map->busy || !slice_step(&req->ring->server->slice))
			return OP_AGAIN;
		map_ack(lease);
	}
	return 0;
}

int op_ack(struct request *req, const struct stage_sqe *sqe)
{
	struct map_lease *lease;
	int ret;

	if (unlikely(sqe->key))
		return ack_batch(req, sqe);
	ret = find_lease(req, sqe->value, &lease);
	if (ret)
		return ret;
	if (sqe->fields || sqe->arg_len)
		return ack_with_fields(req, sqe, lease);
	map_ack(lease);
	return 0;
}

int op_nack(struct request *req, const struct stage_sqe *sqe)
{
	struct map_lease *lease;
	int ret;

	if (sqe->key < 0 || (sqe->key && sqe->flags & STAGE_SQE_UNDELIVERED))
		return fail(-EINVAL, "a nack's delay is negative, or its lease was not delivered");
	ret = find_lease(req, sqe->value, &lease);
	if (ret)
		return ret;
	if (sqe->flags & STAGE_SQE_UNDELIVERED)
		map_undo_lease(lease);
	else
		map_nack_delayed(lease, sqe->key);
	return 0;
}

int op_renew(struct request *req, const struct stage_sqe *sqe)
{
	struct map_lease *lease;
	int ret = find_lease(req, sqe->value, &lease);

	if (!ret)
		map_renew(lease);
	return ret;
}
