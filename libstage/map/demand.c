/* Which puts the waiting readers let past the bounds. For named keys, see key_in_demand(). */
#include "map/put.h"

/* How many more keys than are ready the group's readers need. */
static uint64_t keys_wanted(const struct map *map, unsigned int group)
{
	uint64_t readers =
		group ? map_group(map, group)->parked_any_reads : map->counts.parked_any_reads;

	if (likely(!(map->extras & EXTRA_BATCHES)))
		return readers;
	return max_u64(readers, batches_shortfall(map, group));
}

static bool is_slowest(const struct map *map, const struct map_group *group)
{
	for_each_group(id, map)
		if (map_group(map, id)->keys[ENTRY_TAKEN] < group->keys[ENTRY_TAKEN])
			return false;
	return true;
}

static unsigned int kinds_for_group(const struct map *map, unsigned int id, uint64_t wanted)
{
	const struct map_group *group = map_group(map, id);
	uint64_t arriving = group->keys[ENTRY_ARRIVING];

	if (wanted <= arriving)
		return 0;
	if (wanted <= arriving + group->keys[ENTRY_INCOMPLETE] || !is_slowest(map, group))
		return ALL_KINDS & ~KINDS_BEGIN;
	return ALL_KINDS;
}

unsigned int kinds_in_demand(const struct map *map)
{
	unsigned int kinds = 0;

	if (likely(!map->groups) && keys_wanted(map, MAP_PLAIN) > map->counts.arriving)
		return ALL_KINDS & ~KIND(PUT_BEGINS);
	for_each_group(id, map)
		kinds |= kinds_for_group(map, id, keys_wanted(map, id));
	return kinds;
}

/* Whether the key's parked puts bring it @needed, leaving out those that would be refused. */
static bool is_promised(const struct map *map, const struct map_entry *entry, uint64_t needed)
{
	uint64_t limit = map->config.memory_limit ?: UINT64_MAX;
	uint64_t fields = entry->fields, bytes = entry->bytes;
	struct map_request *put;

	list_for_each(put, &entry->puts, by_key) {
		slice_spend(map->env->slice, 1);
		if (put->copy)
			return false;
		if (fields & put->fields || bytes + put->bytes > limit)
			continue;
		fields |= put->fields;
		bytes += put->bytes;
		if (!(needed & ~fields))
			return true;
	}
	return false;
}

/* Looks only at the oldest put of each kind that the group's reader would demand. */
static struct map_request *put_for_next_key(struct map *map, unsigned int group)
{
	uint64_t needed = fields_for(map, group);
	struct map_request *oldest = NULL;

	for_each_bit(kind, kinds_for_group(map, group, 1)) {
		struct map_request *put = find_queued(map, KIND(kind), UINT64_MAX);
		uint64_t held = put && !(kind & PUT_BEGINS) ? put->entry->fields : 0;

		if (put && needed & ~held && !(needed & ~(held | put->fields)) &&
		    (!oldest || put->arrival < oldest->arrival))
			oldest = put;
	}
	return oldest;
}

struct map_request *put_sure_to_serve(struct map *map, const struct map_request *read,
				      const struct map_entry *entry)
{
	unsigned int group = group_of(map, read);
	uint64_t needed = fields_for(map, group);
	struct map_request *put;
	int64_t key;

	if (!map->counts.parked_puts || (entry && state_for(map, group, entry) >= ENTRY_ARRIVING))
		return NULL;
	/* Give up if a popitem is parked: it came first, and would take the key. */
	if (group ? map_group(map, group)->parked_any_reads : map->counts.parked_any_reads)
		return NULL;
	if (read->any_key) {
		put = group ? put_for_next_key(map, group) :
			      find_queued(map, KINDS_COMPLETE, UINT64_MAX);
		return put && !put->copy && !check_put(map, put, put->entry) ? put : NULL;
	}
	if (entry && (entry->fields || !list_empty(&entry->puts)))
		return is_promised(map, entry, needed) ?
			       list_first(&entry->puts, struct map_request, by_key) :
			       NULL;
	put = first_auto_put(map);
	if (!put || put->copy || needed & ~put->fields)
		return NULL;
	find_auto_key(map, &key);
	return key == read->key ? put : NULL;
}
