/* The end of the stream: which readers get -EPIPE, and when. */
#include "map/internal.h"

/* How long to wait before asking env->may_return() again. The wait doubles each time. */
#define FIRST_RECHECK (STAGE_MSEC / 10)
#define LAST_RECHECK  (20 * STAGE_MSEC)

static void recheck_after(struct map *map, uint64_t delay)
{
	map->recheck_delay = delay;
	map->recheck_at = map_now(map) + delay;
	timer_at(map, map->recheck_at);
}

static bool pop_may_return(struct map *map)
{
	return map->env->may_return && map->env->may_return(map->owner);
}

bool stream_is_drained(const struct map *map)
{
	if (!map_finished(map) || map->counts.parked_puts)
		return false;
	return map->groups || !map->config.join_timeout || !map->counts.incomplete;
}

bool stream_is_complete(const struct map *map)
{
	bool looked = map->phase != PHASE_ADMIT && list_empty(&map->unvisited_displaced);

	return stream_is_drained(map) &&
	       (looked || !map->counts.displaced || !map->counts.incomplete);
}

bool stream_has_ended(struct map *map)
{
	if (!stream_is_complete(map))
		return false;
	if (!pop_may_return(map))
		return true;
	if (!map->recheck_at)
		recheck_after(map, FIRST_RECHECK);
	return false;
}

void stream_recheck(struct map *map)
{
	map->recheck_at = 0;
	if (!map_finished(map) || !map->counts.parked_reads)
		return;
	if (pop_may_return(map))
		recheck_after(map, min_u64(2 * map->recheck_delay, LAST_RECHECK));
	else
		revisit_all(map);
}

bool key_may_come(const struct map *map, const struct map_entry *entry)
{
	if (!entry || entry->state == ENTRY_ABSENT)
		return false;
	return entry_is_complete(entry) || map->groups || map->config.join_timeout;
}

/* It may come after a nack, at the end of a copy, or when a displaced tuple is back. */
bool any_key_may_come(const struct map *map, unsigned int id, uint64_t fields)
{
	const struct map_group *group;

	if (!id)
		return map->counts.arriving || map->counts.displaced ||
		       mask_queue_covers(&map->ready, fields);
	group = map_group(map, id);
	return group->keys[ENTRY_TAKEN] < map->counts.slots || group->displaced ||
	       group->acks_in_flight;
}

static void end_read(struct map *map, struct map_request *read)
{
	read_leave(map, read);
	request_complete(map, read, -EPIPE);
}

void stream_end_key(struct map *map, struct map_entry *entry)
{
	struct map_request *read;

	if (map->busy || key_may_come(map, entry) || !stream_has_ended(map))
		return;
	while ((read = first_reader(map, entry)) && may_step(map))
		end_read(map, read);
}

/* Ends the @nr readers in @queue, which the last of them may free. */
static void end_any_reads(struct map *map, unsigned int group, uint64_t fields,
			  const struct rank_queue *queue, size_t nr)
{
	if (!nr || map->busy || any_key_may_come(map, group, fields) || !stream_has_ended(map))
		return;
	for (; nr && may_step(map); nr--)
		end_read(map, read_at(rank_queue_first(queue)));
}

/* The dead map is finished for as long as its owner has no key that could be set aside. */
static void update_dead(struct map *map)
{
	bool finished = !map->counts.slots && !map->counts.displaced;

	if (map->dead->finished_writers == finished)
		return;
	map->dead->finished_writers = finished;
	if (finished)
		revisit_all(map->dead);
}

void stream_end_others(struct map *map)
{
	struct mask_group *alike, *next;

	list_for_each_safe(alike, next, &map->any_reads.groups, link)
		end_any_reads(map, MAP_PLAIN, group_mask(alike), &alike->queue, alike->users);
	for_each_group(id, map)
		end_any_reads(map, id, 0, &map_group(map, id)->any_reads,
			      map_group(map, id)->parked_any_reads);
	latest_end(map);
	if (map->dead && !map->busy)
		update_dead(map);
}
