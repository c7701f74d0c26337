/* The calls that only look at keys. */
#include "map/internal.h"

/* The group within the map that holds its keys. */
static unsigned int own_group(const struct map *map, unsigned int group)
{
	return map->groups ? group : MAP_PLAIN;
}

struct map_receipt map_receipt_of(const struct map *map, const struct map_request *read,
				  const struct map_entry *entry)
{
	struct map_receipt receipt;

	if (likely(!map->extras))
		return whole_receipt(map, MAP_PLAIN, entry);
	receipt = whole_receipt(map, own_group(map_seen_by(map, read->group), read->group), entry);
	receipt.missing = map_missing(entry, read->fields);
	receipt.group = map->groups || map->dead ? read->group : MAP_PLAIN;
	return receipt;
}

/* Adds what one group, or the only taker, knows about the key. */
static void add_taker(const struct map *map, unsigned int group, const struct map_entry *entry,
		      struct map_key_info *info)
{
	const struct map_lease *lease;

	info->deliveries = max_u64(info->deliveries, *deliveries_for(map, group, entry));
	if (state_for(map, group, entry) != ENTRY_LEASED)
		return;
	info->state = ENTRY_LEASED;
	lease = place_for(map, group, entry)->lease;
	if (lease && (!info->lease || lease->by_token.key < info->lease->by_token.key))
		info->lease = lease;
}

void map_describe(const struct map *map, unsigned int group, const struct map_entry *entry,
		  struct map_key_info *info)
{
	map = map_seen_by(map, group);
	group = own_group(map, group);
	*info = (struct map_key_info){ entry_key(entry), state_for(map, group, entry),
				       entry->fields & ~map_missing(entry, entry->fields),
				       entry->bytes, entry->born };
	if (info->state == ENTRY_GATHERED)
		info->state = ENTRY_READY;
	if (map->groups)
		info->untaken = offers_of(map, entry)->untaken;
	if (group || !map->groups)
		add_taker(map, group, entry, info);
	else
		for_each_group(id, map)
			add_taker(map, id, entry, info);
}

bool map_list(const struct map *map, unsigned int group, int64_t from, struct map_key_info *info)
{
	const struct map *seen = map_seen_by(map, group);

	if (!key_index_next(&seen->index, KEY_COUNTED, &from))
		return false;
	map_describe(map, group, map_find(seen, from), info);
	return true;
}

bool map_contains(const struct map *map, unsigned int group, int64_t key)
{
	const struct map_entry *entry;
	enum entry_state state;

	map = map_seen_by(map, group);
	entry = map_find(map, key);
	state = entry ? state_for(map, own_group(map, group), entry) : ENTRY_ABSENT;
	return state >= ENTRY_ARRIVING && state != ENTRY_TAKEN;
}

uint64_t map_nr_keys(const struct map *map, unsigned int group)
{
	const uint64_t *keys;

	map = map_seen_by(map, group);
	if (!own_group(map, group))
		return map->counts.slots - (map->groups ? map->counts.incomplete : 0);
	keys = map_group(map, group)->keys;
	return map->counts.slots - keys[ENTRY_INCOMPLETE] - keys[ENTRY_TAKEN];
}
