/* Statistics, gathered on request from counters that are always kept. */
#include "server/op/stat.h"
#include "server/conn/refs.h"
#include "server/conn/shelf.h"
#include "server/devices.h"
#include "server/gpu/cards.h"
#include "server/gpu/memory.h"
#include "server/op/explain.h"
#include "server/quota.h"
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "server/op/opdef.h"

static int stat_server(struct request *req, const struct server *server)
{
	struct stage_server_stats stats = {
		.version = STAGE_PROTOCOL_VERSION,
		.features = server_features(),
		.io = server->loop->ops->io,
		.pid = server->owner->peer.pid,
		.clients = server->nr_conns,
		.rings = server->rings.count,
		.maps = server->maps.count,
		.uptime = clock_now() - server->started,
		.sleeps = server->sleeps,
		.refused = server->refused,
		.evicted = server->evicted,
	};

	memcpy(stats.endpoint, server->endpoint.text, sizeof(server->endpoint.text));
	return send_record(req, &stats, sizeof(stats));
}

static int stat_ring(struct request *req, const struct server_ring *ring)
{
	const struct stage_ring_header *header = ring->mem.header;
	uint32_t slots = ring->mem.mask + 1, posted_or_backlogged = (uint32_t)ring->completed;
	struct stage_ring_stats stats = {
		.id = ring->id,
		.pid = ring->conn->peer.pid,
		.entries = ring->entries,
		.sq_depth = min_u64(load_relaxed(&header->sq_tail) - ring->sq_head, slots),
		.cq_depth = min_u64(posted_or_backlogged - load_relaxed(&header->cq_head), slots),
		.parked = ring->nr_parked,
		.submitted = ring->submitted,
		.completed = ring->completed,
		.errors = ring->errors,
		.sleeps = load_relaxed(&header->sleeps),
		.wakeups = ring->wakeups,
		.doorbells = ring->doorbells,
	};

	memcpy(stats.host, ring->conn->peer.host, sizeof(ring->conn->peer.host));
	return send_record(req, &stats, sizeof(stats));
}

static int stat_pool(struct request *req, struct server *server)
{
	const struct pool *pool = &server->pool;
	struct stage_pool_stats stats = {
		.limit = pool->limit,
		.peak = pool->peak,
		.resident = pool_resident(pool),
		.refusals = server->memory_refusals,
		.pinned = load_relaxed(&server->gpus->pins.bytes),
		.pin_failures = load_relaxed(&server->gpus->pins.failures),
	};
	uint64_t shelved_buffers = 0;
	const struct request *waiter;
	struct conn *conn;

	list_for_each(waiter, &server->memory_waiters, alloc.link)
		stats.parked++;
	list_for_each(conn, &server->conns, link) {
		struct shelved shelved;

		refs_collect_released(conn);
		shelved = shelves_count(conn);
		stats.cached += shelved.bytes;
		shelved_buffers += shelved.buffers;
	}
	stats.in_use = pool->used - min_u64(stats.cached, pool->used);
	stats.buffers = pool->nr_buffers - min_u64(shelved_buffers, pool->nr_buffers);
	snprintf(stats.device, sizeof(stats.device), "%s", devices_name(server, 0));
	return send_record(req, &stats, sizeof(stats));
}

static int stat_next_pool(struct request *req, struct server *server, uint64_t *cursor)
{
	struct stage_pool_stats stats;
	struct conn *conn;

	if (!*cursor) {
		*cursor = 1;
		return stat_pool(req, server);
	}
	list_for_each(conn, &server->conns, link)
		refs_collect_released(conn);
	if (!gpus_stat_next(server->gpus, cursor, &stats))
		return 0;
	snprintf(stats.device, sizeof(stats.device), "%s", devices_name(server, stats.id));
	return send_record(req, &stats, sizeof(stats));
}

static int stat_quota(struct request *req, const struct quota *quota)
{
	struct stage_quota_stats stats = { .limit = quota->limit,
					   .in_use = quota->used,
					   .refusals = quota->refusals };

	memcpy(stats.container, quota->container, sizeof(stats.container));
	return send_record(req, &stats, sizeof(stats));
}

/* The cursor runs through the maps' ids, and from here on through the connections' serials. */
#define CONN_CURSORS BIT(32)

static int stat_next_holder(struct request *req, struct server *server, uint64_t *cursor)
{
	struct stage_holder_stats stats = { 0 };
	const struct named_map *named;
	struct conn *conn;

	while ((named = id_table_next(&server->maps, cursor))) {
		stats.pool = named->gpu ? named->gpu->id + 1 : 0;
		stats.bytes = named->map.counts.bytes + named->map.counts.parked_bytes;
		stats.bytes += named->map.dead ? named->map.dead->counts.bytes : 0;
		memcpy(stats.map, named->desc->map.name, sizeof(stats.map));
		if (stats.bytes)
			return send_record(req, &stats, sizeof(stats));
	}
	list_for_each(conn, &server->conns, link) {
		if (CONN_CURSORS + conn->serial <= *cursor)
			continue;
		refs_collect_released(conn);
		stats = (struct stage_holder_stats){ .pid = conn->peer.pid };
		memcpy(stats.host, conn->peer.host, sizeof(conn->peer.host));
		stats.bytes = conn->ref_bytes - min_u64(shelves_count(conn).bytes, conn->ref_bytes);
		*cursor = CONN_CURSORS + conn->serial;
		if (stats.bytes)
			return send_record(req, &stats, sizeof(stats));
	}
	return 0;
}

/* The cursor's high half is the last ring that is done, and its low half the next record. */
static int stat_next_wait(struct request *req, struct server *server, uint64_t *cursor)
{
	uint64_t id = *cursor >> 32, first = id + 1;
	const struct server_ring *ring;

	while ((ring = id_table_next(&server->rings, &id))) {
		uint32_t index = id == first ? (uint32_t)*cursor : 0;

		for (; ring->nr_parked && index < ring->nr_touched; index++) {
			if (ring->requests[index].state != REQUEST_PARKED)
				continue;
			*cursor = (id - 1) << 32 | (index + 1);
			return stat_wait(req, &ring->requests[index]);
		}
	}
	return 0;
}

static int stat_next_device(struct request *req, const struct server *server, uint64_t *cursor)
{
	struct stage_device_stats stats = { 0 };
	int ret = devices_stat(server, *cursor, &stats);

	if (ret <= 0)
		return ret == -EINPROGRESS ? gpus_await(req) : ret;
	++*cursor;
	return send_record(req, &stats, sizeof(stats));
}

static int stat_next(struct request *req, int64_t kind, uint64_t *cursor)
{
	struct server *server = req->ring->server;
	const void *item;

	switch (kind) {
	case STAGE_STAT_SERVER:
		return (*cursor)++ ? 0 : stat_server(req, server);
	case STAGE_STAT_RING:
		item = id_table_next(&server->rings, cursor);
		return item ? stat_ring(req, item) : 0;
	case STAGE_STAT_MAP:
		item = id_table_next(&server->maps, cursor);
		return item ? stat_map(req, item) : 0;
	case STAGE_STAT_POOL:
		return stat_next_pool(req, server, cursor);
	case STAGE_STAT_HOLDER:
		return stat_next_holder(req, server, cursor);
	case STAGE_STAT_WAIT:
		return stat_next_wait(req, server, cursor);
	case STAGE_STAT_DEVICE:
		return stat_next_device(req, server, cursor);
	case STAGE_STAT_GROUP:
		return stat_next_group(req, server, cursor);
	case STAGE_STAT_QUOTA:
		return *cursor < server->nr_quotas ? stat_quota(req, &server->quotas[(*cursor)++]) :
						     0;
	default:
		return fail(-EINVAL, "%" PRId64 " is no kind of statistics", kind);
	}
}

int op_stat(struct request *req, const struct stage_sqe *sqe)
{
	uint64_t cursor = sqe->value;
	int ret;

	if (req->handle && (sqe->key != STAGE_STAT_MAP || cursor))
		return fail(-EINVAL, "a map handle goes with STAGE_STAT_MAP and no cursor");
	/* A client's own releases always show. */
	if (chore_is_due(&req->ring->conn->releasing))
		return OP_AGAIN;
	/* A list of maps waits for the end of a container's removal. */
	if (!req->handle && sqe->key == STAGE_STAT_MAP && req->ring->server->removal)
		return OP_AGAIN;
	ret = req->handle ? stat_map(req, req->handle->named) : stat_next(req, sqe->key, &cursor);
	req->cqe.value = cursor;
	return ret;
}

/* Only the walk of devices ever waits. */
void op_stat_resume(struct request *req)
{
	uint64_t cursor = req->cqe.value;
	int ret = stat_next_device(req, req->ring->server, &cursor);

	req->cqe.value = cursor;
	if (ret != OP_HANDLED)
		request_finish(req, ret);
}

void op_stat_cancel(struct request *req, int res)
{
	list_del(&req->by_devices);
	request_finish(req, fail(res, "the server is still looking for its GPUs"));
}
