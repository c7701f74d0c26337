/* The fast path of maps that have extras. See fastpath.h. */
#include "map/fastpath.h"
#include "map/internal.h"

void fastpath_stored_with_extras(struct map *map, struct map_entry *entry, bool automatic,
				 uint64_t bytes)
{
	if (map->extras == EXTRA_TTL) {
		entry_sync_clock(map);
		fastpath_stored(map, entry, automatic, bytes);
		expiry_start(map, entry);
		return;
	}
	fastpath_count_put(map, entry_key(entry), automatic, bytes);
	entry_begin(map, entry, 0);
	entry->fields = map->all_fields;
	entry->bytes = bytes;
	entry->state = ENTRY_READY;
	if (map->groups)
		offers_update(map, entry);
	else
		entry_queue_as_ready(map, entry);
	entry_track(map, entry);
}

struct map_entry *fastpath_find_with_extras(const struct map *map, unsigned int group,
					    const int64_t *key)
{
	struct map_entry *entry;

	if (group > map->config.nr_groups || (!group && map->groups))
		return NULL;
	entry = key ? map_find(map, *key) : next_ready(map, group, map->all_fields);
	if (!entry || state_for(map, group, entry) != ENTRY_READY)
		return NULL;
	if (group ? entry->awaited || !list_empty(&entry->readers) :
		    entry->fields != map->all_fields)
		return NULL;
	return map->extras & EXTRA_TERMS && map_missing(entry, fields_for(map, group)) ? NULL :
											 entry;
}

void fastpath_popped_with_extras(struct map *map, unsigned int group, struct map_entry *entry)
{
	if (map->extras == EXTRA_TTL) {
		if (likely(entry->queues & IN_EXPIRIES))
			expiry_stop(map, entry);
		for (unsigned int i = 0; i < map->config.nr_fields; i++)
			value_drop(map, entry->values[i]);
		fastpath_popped(map, entry);
		return;
	}
	map->counts.done[MAP_POP]++;
	if (group)
		group_take(map, group, entry);
	else
		entry_empty(map, entry);
	entry_settle(map, entry);
}
