/* The statistics of maps, their groups and the requests that wait. None looks at many keys. */
#include <stdio.h>

#include "server/handle.h"
#include "server/op/explain.h"
#include "server/op/stat.h"

/* The engine's times can be a little ahead of the clock: see map_env_tick(). */
static uint64_t age_of(uint64_t start, uint64_t now)
{
	return now > start ? now - start : 1;
}

static uint32_t group_as_in_sqe(unsigned int group)
{
	return group == MAP_DEAD ? STAGE_GROUP_DEAD : group;
}

static struct stage_lease_stats describe_lease(const struct map_lease *lease, uint64_t now)
{
	struct stage_lease_stats stats = { 0 };
	const struct conn *holder;

	if (!lease || lease->delayed)
		return stats;
	holder = container_of(lease->holder, struct conn, leases);
	stats.key = (int64_t)lease->entry->by_key.key;
	stats.age = age_of(lease->granted, now);
	stats.group = group_as_in_sqe(lease->group);
	stats.pid = holder->peer.pid;
	memcpy(stats.host, holder->peer.host, sizeof(holder->peer.host));
	return stats;
}

static struct stage_join_stats describe_join(const struct map *map, const struct map_entry *entry,
					     uint64_t now)
{
	if (!entry)
		return (struct stage_join_stats){ 0 };
	return (struct stage_join_stats){ (int64_t)entry->by_key.key, age_of(entry->born, now),
					  map->all_fields & ~entry->fields };
}

static struct stage_wait_times times_so_far(const struct waits *waits, uint64_t now)
{
	struct stage_wait_times times = waits->times;

	times.stalled += waits->nr_parked ? now - waits->since : 0;
	return times;
}

int stat_map(struct request *req, const struct named_map *named)
{
	const struct stage_map_record *record = &named->desc->map;
	const struct map *map = &named->map;
	const struct map_counts *counts = &map->counts;
	const struct map_lease *oldest = list_first(&map->leases_by_age, struct map_lease, by_age);
	uint64_t now = server_now(named->server);
	struct stage_map_stats stats = {
		.flags = record->flags,
		.state = (map_finished(map) ? STAGE_STATE_FINISHED : 0) |
			 (map->failure ? STAGE_STATE_ABORTED : 0),
		.nr_fields = record->nr_fields,
		.writers = record->writers,
		.finished_writers = map->finished_writers,
		.handles = named->nr_handles,
		.capacity = record->capacity,
		.memory_limit = record->memory_limit,
		.keys = map_nr_keys(map, MAP_PLAIN) - counts->arriving,
		.incomplete_keys = counts->incomplete,
		.leased_keys = map->leases.count - counts->delayed,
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
		.age = now - named->created,
		.bytes_put = counts->bytes_put,
		.put_waits = times_so_far(&named->put_waits, now),
		.read_waits = times_so_far(&named->read_waits, now),
		.copy_waits = named->copy_waits,
		.copy_wait_time = named->copy_wait_time,
		.slots = counts->slots,
		.delayed_keys = counts->delayed,
		.dead_keys = map->dead ? map->dead->counts.slots : 0,
		.dead_bytes = map->dead ? map->dead->counts.bytes : 0,
		.taken = map_keys_taken(map),
		.dropped = counts->left[MAP_DROPPED],
		.dropped_below = counts->left[MAP_BELOW_FLOOR],
		.expired = counts->left[MAP_EXPIRED],
		.overflowed = counts->left[MAP_OVERFLOWED],
		.set_aside = counts->left[MAP_SET_ASIDE],
		.cleared = counts->left[MAP_CLEARED],
		.join_timeouts = counts->joined_short,
		.lease_timeouts = counts->lease_timeouts,
		.oldest_lease = describe_lease(oldest, now),
		.oldest_incomplete = describe_join(map, map_oldest_incomplete(map), now),
	};

	if (!named->id)
		return explain_removed(named);
	memcpy(stats.name, record->name, sizeof(stats.name));
	memcpy(stats.device, record->device, sizeof(stats.device));
	return send_record(req, &stats, sizeof(stats));
}

static int stat_group(struct request *req, const struct named_map *named, unsigned int number)
{
	const struct map_group *group = map_group(&named->map, number);
	struct stage_group_stats stats = {
		.group = number,
		.fields = group->fields,
		.incomplete_keys = group->keys[ENTRY_INCOMPLETE] + group->keys[ENTRY_ARRIVING],
		.ready_keys = group->keys[ENTRY_READY] + group->keys[ENTRY_GATHERED],
		.leased_keys = group->keys[ENTRY_LEASED] - group->delayed,
		.delayed_keys = group->delayed,
		.parked_reads = group->parked_reads,
		.taken = group->taken,
	};

	memcpy(stats.name, named->map.config.groups[number - 1].name, sizeof(stats.name));
	memcpy(stats.map, named->desc->map.name, sizeof(stats.map));
	return send_record(req, &stats, sizeof(stats));
}

/*
 * The cursor's high half is the last map that is done, and its low half the next map's last group.
 */
int stat_next_group(struct request *req, struct server *server, uint64_t *cursor)
{
	uint64_t id = *cursor >> 32, first = id + 1;
	const struct named_map *named;

	while ((named = id_table_next(&server->maps, &id))) {
		uint32_t done = id == first ? (uint32_t)*cursor : 0;

		if (done >= named->map.config.nr_groups)
			continue;
		*cursor = (id - 1) << 32 | (done + 1);
		return stat_group(req, named, done + 1);
	}
	return 0;
}

/* The lease that keeps a parked read from the key that it names. */
static const struct map_lease *lease_in_the_way(const struct map *map,
						const struct map_request *read)
{
	const struct map_entry *entry = map_find(map_seen_by(map, read->group), read->key);
	struct map_key_info info = { 0 };

	if (entry)
		map_describe(map, read->group, entry, &info);
	return info.lease;
}

static void describe_wait_on_map(struct stage_wait_stats *stats, const struct request *parked,
				 uint64_t now)
{
	const struct map *map = &parked->handle->named->map;
	const struct map_request *req = &parked->map;
	uint64_t missing;

	stats->reason = explain_wait(parked, &missing);
	stats->missing = missing;
	stats->flags = req->op == MAP_LATEST ? STAGE_SQE_LATEST :
		       req->any_key	     ? STAGE_SQE_ANY_KEY :
					       0;
	stats->key = stats->flags & STAGE_SQE_ANY_KEY ? 0 : req->key;
	stats->fields = req->fields;
	if (req->op == MAP_PUT) {
		stats->bytes = req->bytes;
		return;
	}
	stats->group = group_as_in_sqe(req->group);
	if (req->op == MAP_POP_MANY || req->op == MAP_LEASE_MANY)
		stats->min_count = req->batch->min_count;
	if (stats->reason == STAGE_WAIT_LEASED && !req->any_key)
		stats->lease = describe_lease(lease_in_the_way(map, req), now);
}

int stat_wait(struct request *req, const struct request *parked)
{
	const struct peer *peer = &parked->ring->conn->peer;
	uint64_t now = server_now(req->ring->server);
	const char *map = "";
	struct stage_wait_stats stats = {
		.ring = parked->ring->id,
		.pid = peer->pid,
		.opcode = parked->cqe.opcode,
		.age = now - parked->parked_at,
		.time_left =
			parked->deadline.due ? max_u64(parked->deadline.due, now + 1) - now : 0,
	};

	if (parked->cqe.opcode == STAGE_OP_ALLOC) {
		stats.reason = STAGE_WAIT_POOL;
		stats.bytes = parked->alloc.size;
	} else if (parked->cqe.opcode == STAGE_OP_OPEN) {
		stats.reason = parked->open.desc ? STAGE_WAIT_DEVICE : STAGE_WAIT_MAP;
		map = parked->open.desc ? parked->open.desc->map.name : parked->open.name;
	} else if (parked->cqe.opcode == STAGE_OP_STAT) {
		stats.reason = STAGE_WAIT_DEVICE;
	} else if (parked->handle) {
		describe_wait_on_map(&stats, parked, now);
		map = parked->handle->named->desc->map.name;
	}
	snprintf(stats.map, sizeof(stats.map), "%s", map);
	memcpy(stats.host, peer->host, sizeof(peer->host));
	return send_record(req, &stats, sizeof(stats));
}
