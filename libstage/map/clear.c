/*
 * Dropping all keys.
 *
 * The map gets a new table and counts of zero in one step, so it is busy only for as long as its
 * leases and parked requests take. The old table is then freed while the map is in use again.
 */
#include <string.h>

#include "map/internal.h"

/* What freeing a segment of buckets counts for, since its pages may go back to the system. */
#define SEGMENT_STEPS 64

static void begin(struct map *map)
{
	map->hid_keys = map->leases.count || map->counts.arriving || map->extras;
	copies_forget_all(map);
	map->phase = PHASE_VOID_LEASES;
}

void clear_begin(struct map *map)
{
	for_map_and_dead(each, map)
		begin(each);
}

static void drop_values(struct map *map, const struct map_entry *entry)
{
	for_each_bit(field, entry->fields) {
		slice_spend(map->env->slice, 1);
		if (entry->values[field])
			value_drop(map, entry->values[field]);
	}
}

static void free_entry(struct hash_node *node, void *arg)
{
	struct map_entry *entry = container_of(node, struct map_entry, by_key);
	struct map *map = arg;

	slice_spend(map->env->slice, 1);
	drop_values(map, entry);
	hash_del(&map->dropped, node);
	recycler_free(map->env->records, entry, map->entry_size);
}

bool clear_free_dropped(struct map *map)
{
	if (!key_index_sweep(&map->index, map->env->records, map->env->slice))
		return false;
	while (map->dropping && slice_step(map->env->slice)) {
		if (map->dropped.count) {
			hash_walk_some(&map->dropped, &map->cursor, free_entry, map);
		} else if (hash_shed(&map->dropped)) {
			slice_spend(map->env->slice, SEGMENT_STEPS);
		} else {
			map->dropping = false;
			map->cursor = 0;
		}
	}
	return !map->dropping;
}

/* Empties the queues that link the entries, without visiting them. */
static void forget_queues(struct map *map)
{
	const struct rank_queue empty = { 0 };

	mask_queue_clear(&map->ready);
	key_index_clear(&map->index);
	map->incomplete = empty;
	map->expiries = empty;
	map->victims = empty;
	map->nr_victims = 0;
	map->victim_bytes = 0;
	for_each_group(id, map) {
		struct map_group *group = map_group(map, id);

		memset(group->keys, 0, sizeof(group->keys));
		group->ready = empty;
	}
}

static void drop_table(struct map *map)
{
	hash_move(&map->dropped, &map->entries);
	map->dropping = true;
	map->cursor = 0;
	forget_queues(map);
	map->counts.left[MAP_CLEARED] +=
		map->counts.slots + (map->groups ? 0 : map->counts.incomplete);
	map->counts.slots = 0;
	map->counts.arriving = 0;
	map->counts.incomplete = 0;
	map->counts.bytes = 0;
	map->auto_skip = map->auto_key;
	map->unfinished = NULL;
	list_splice_tail(&map->unvisited, &map->reads);
	list_splice_tail(&map->unvisited, &map->puts);
}

void clear_keep(struct map *map, struct map_entry *entry)
{
	uint32_t awaited = map->groups ? entry->awaited : 0;

	if (map_find(map, entry_key(entry)) == entry)
		return;
	drop_values(map, entry);
	entry_blank(entry);
	entry->awaited = awaited;
	hash_del(&map->dropped, &entry->by_key);
	hash_add(&map->entries, &entry->by_key, entry_key(entry));
	entry_track(map, entry);
	puts_requeue(map, entry);
}

static void void_lease(struct hash_node *node, void *arg)
{
	struct map *map = arg;

	slice_spend(map->env->slice, 1);
	lease_end(map, container_of(node, struct map_lease, by_token));
}

static void void_leases(struct map *map)
{
	/* There is room for only one old table. */
	if (!clear_free_dropped(map))
		become_busy(map);
	while (map->leases.count && may_step(map))
		hash_walk_some(&map->leases, &map->cursor, void_lease, map);
	displaced_drop_all(map);
	if (map->busy)
		return;
	drop_table(map);
	map->phase = PHASE_KEEP_PARKED;
}

static void keep_parked(struct map *map)
{
	struct map_request *req;

	while ((req = next_unvisited(map)))
		if (req->entry)
			clear_keep(map, req->entry);
	/* Readers of leased or arriving keys now create demand, or fail on a finished map. */
	if (!map->busy)
		map->phase = map->hid_keys ? PHASE_ADMIT : PHASE_NONE;
}

void clear_continue(struct map *map)
{
	if (map->phase == PHASE_VOID_LEASES)
		void_leases(map);
	if (map->phase == PHASE_KEEP_PARKED)
		keep_parked(map);
}
