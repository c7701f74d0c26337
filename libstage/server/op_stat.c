/* Statistics, gathered on request from counters that are always kept. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "server/opdef.h"

/* The first member of each record is its size. */
static int send_record(struct request *req, void *record, uint32_t size)
{
	void *reply = reply_reserve(req, size);

	if (!reply)
		return fail_nomem();
	memcpy(record, &size, sizeof(size));
	memcpy(reply, record, size);
	return 0;
}

static int stat_server(struct request *req, const struct server *server)
{
	struct stage_server_stats stats = {
		.version = STAGE_PROTOCOL_VERSION,
		.features = SERVER_FEATURES,
		.io = server->loop->ops->io,
		.pid = server->host->peer.pid,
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

	return send_record(req, &stats, sizeof(stats));
}

static int stat_map(struct request *req, const struct named_map *named)
{
	const struct stage_map_record *record = &named->desc->map;
	const struct map *map = &named->map;
	const struct map_counts *counts = &map->counts;
	struct stage_map_stats stats = {
		.flags = record->flags,
		.state = (map_finished(map) ? STAGE_MAP_FINISHED : 0) |
			 (map->failure ? STAGE_MAP_ABORTED : 0),
		.nr_fields = record->nr_fields,
		.writers = record->writers,
		.finished_writers = map->finished_writers,
		.handles = named->nr_handles,
		.capacity = record->capacity,
		.memory_limit = record->memory_limit,
		.keys = counts->slots - counts->arriving,
		.incomplete_keys = counts->incomplete,
		.leased_keys = map->leases.count,
		.bytes = counts->bytes,
		.peak_keys = counts->peak_slots,
		.peak_bytes = counts->peak_bytes,
		.overshoots = counts->overshoots,
		.parked_puts = counts->parked_puts,
		.parked_reads = counts->parked_reads,
		.puts = counts->done[MAP_PUT],
		.gets = counts->done[MAP_GET],
		.pops = counts->done[MAP_POP],
		.leases = counts->done[MAP_LEASE],
		.acks = counts->acks,
		.nacks = counts->nacks,
	};

	if (!named->id)
		return explain_removed(named);
	memcpy(stats.name, record->name, sizeof(stats.name));
	memcpy(stats.device, record->device, sizeof(stats.device));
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
	};
	uint64_t shelved_buffers = 0;
	struct conn *conn;

	list_for_each(conn, &server->conns, link) {
		struct shelved shelved;

		refs_collect_released(conn);
		shelved = shelves_count(conn);
		stats.cached += shelved.bytes;
		shelved_buffers += shelved.buffers;
	}
	stats.in_use = pool->used - min_u64(stats.cached, pool->used);
	stats.buffers = pool->nr_buffers - min_u64(shelved_buffers, pool->nr_buffers);
	snprintf(stats.device, sizeof(stats.device), "%s", devices_cpu_name(server));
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
		return (*cursor)++ ? 0 : stat_pool(req, server);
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
	ret = req->handle ? stat_map(req, req->handle->named) : stat_next(req, sqe->key, &cursor);
	req->cqe.value = cursor;
	return ret;
}
