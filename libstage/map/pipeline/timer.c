/*
 * What happens when time passes: ttl, join_timeout, and the timers of leases.
 *
 * Each has a queue in the order of its times, and the caller keeps one timer for the earliest. That
 * timer is never moved back when something leaves early, so it may find nothing to do.
 */
#include "map/internal.h"

static void expire_oldest(struct map *map)
{
	struct map_entry *entry = entry_around(rank_queue_first(&map->expiries), map->expiry_at);

	if (entry_is_held(map, entry)) {
		expiry_stop(map, entry);
		return;
	}
	entry_drop(map, entry, MAP_EXPIRED);
	run_parked_for_key(map, entry);
}

static void join_oldest(struct map *map)
{
	struct map_entry *entry = entry_at(map, MAP_PLAIN, rank_queue_first(&map->incomplete));

	entry_add_missing(entry, map->all_fields & ~entry->fields);
	map->counts.joined_short++;
	entry_update(map, entry);
	run_parked_for_key(map, entry);
}

bool join_at_end(struct map *map)
{
	if (!map_finished(map) || stream_is_drained(map))
		return false;
	if (may_step(map))
		join_oldest(map);
	return true;
}

static uint64_t first_due(const struct rank_queue *queue)
{
	const struct rank_node *first = rank_queue_first(queue);

	return first ? (uint64_t)first->rank : NEVER;
}

static uint64_t join_due(const struct map *map)
{
	if (!map->config.join_timeout || !map->counts.incomplete)
		return NEVER;
	return time_after(first_due(&map->incomplete), map->config.join_timeout);
}

static uint64_t next_due(const struct map *map)
{
	uint64_t due = min_u64(first_due(&map->lease_timers), first_due(&map->expiries));

	due = min_u64(due, join_due(map));
	return min_u64(due, min_u64(map->index_until ?: NEVER, map->recheck_at ?: NEVER));
}

static void run_timer(struct map *map, uint64_t due)
{
	if (due == first_due(&map->lease_timers))
		lease_expire(map, container_of(rank_queue_first(&map->lease_timers),
					       struct map_lease, by_due));
	else if (due == first_due(&map->expiries))
		expire_oldest(map);
	else if (due == join_due(map))
		join_oldest(map);
	else if (due == map->index_until)
		index_give_up(map);
	else
		stream_recheck(map);
}

void timers_run(struct map *map)
{
	uint64_t now, due;

	if (map->busy)
		return;
	now = map_now(map);
	while ((due = next_due(map)) <= now && may_step(map)) {
		run_timer(map, due);
		run_parked(map);
	}
	if (map->busy)
		return;
	map->expiring = false;
	timer_at(map, due);
	/* Batches that linger ask for the timer themselves. */
	run_parked(map);
}

void map_expire(struct map *map)
{
	map->timer_due = NEVER;
	for_map_and_dead(each, map)
		each->expiring = true;
	for_map_and_dead(each, map)
		timers_run(each);
}
