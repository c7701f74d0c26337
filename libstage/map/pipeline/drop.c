/* Dropping one key, or all those below a floor. */
#include "map/internal.h"

void entry_drop(struct map *map, struct map_entry *entry, enum map_exit way)
{
	leases_void(map, entry);
	copies_forget(map, entry);
	entry_empty(map, entry);
	map->counts.left[way]++;
}

bool map_drop(struct map *map, unsigned int group, int64_t key)
{
	struct map_entry *entry;

	map = map_seen_by(map, group);
	entry = map_find(map, key);
	if (!entry || entry->state == ENTRY_ABSENT)
		return false;
	entry_drop(map, entry, MAP_DROPPED);
	run_parked_for_key(map, entry);
	run_parked(map);
	return true;
}

void floor_continue(struct map *map)
{
	if (map->phase != PHASE_FLOOR)
		return;
	while (key_index_next(&map->index, KEY_PRESENT, &map->floor_reached) &&
	       map->floor_reached < map->floor && may_step(map)) {
		struct map_entry *entry = map_find(map, map->floor_reached);
		struct map_request *req = list_first(&entry->puts, struct map_request, by_key);

		req = req ?: first_reader(map, entry);
		if (req) {
			end_parked(map, req, MAP_STALE);
			continue;
		}
		if (entry->state != ENTRY_ABSENT)
			entry_drop(map, entry, MAP_BELOW_FLOOR);
		run_later(map, entry);
		map->floor_reached++;
	}
	if (!map->busy)
		map->phase = PHASE_NONE;
}

uint64_t map_drop_below(struct map *map, unsigned int group, int64_t floor)
{
	uint64_t nr;

	map = map_seen_by(map, group);
	if (floor <= map->floor)
		return 0;
	nr = key_index_count_below(&map->index, floor);
	map->floor_reached = INT64_MIN;
	map->floor = floor;
	if (map->auto_key < floor)
		map->auto_key = floor;
	if (map->auto_skip < floor)
		map->auto_skip = floor;
	map->phase = PHASE_FLOOR;
	finish_change(map);
	return nr;
}
