/*
 * Dropping all keys.
 *
 * The map gets a new table and counts of zero in one step, so it is busy only for as long as its
 * leases and parked requests take. The old table is then freed while the map is in use again.
 */
#include "map/internal.h"

/* What freeing a segment of buckets counts for, since its pages may go back to the system. */
#define SEGMENT_STEPS 64

void clear_begin(struct map *map)
{
	struct map_copy *copy;

	map->hid_keys = map->leases.count || map->counts.arriving;
	list_for_each(copy, &map->copies, link)
		copy->entry = NULL;
	list_init(&map->copies);
	map->phase = PHASE_VOID_LEASES;
}

static void drop_values(struct map *map, const struct map_entry *entry)
{
	for_each_bit(field, entry->fields) {
		slice_spend(map->env->slice, 1);
		map->env->ops->drop(map, entry->values[field]);
	}
}

static void free_entry(struct hash_node *node, void *arg)
{
	struct map_entry *entry = container_of(node, struct map_entry, by_key);
	struct map *map = arg;

	drop_values(map, entry);
	hash_del(&map->dropped, node);
	recycler_free(map->env->records, entry, map->entry_size);
}

bool clear_free_dropped(struct map *map)
{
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

static void drop_table(struct map *map)
{
	hash_move(&map->dropped, &map->entries);
	map->dropping = true;
	map->cursor = 0;
	mask_queue_clear(&map->ready);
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
	if (map_find(map, entry_key(entry)) == entry)
		return;
	drop_values(map, entry);
	entry_blank(entry);
	hash_del(&map->dropped, &entry->by_key);
	hash_add(&map->entries, &entry->by_key, entry_key(entry));
	puts_requeue(map, entry);
}

static void void_leases(struct map *map)
{
	/* There is room for only one old table. */
	if (!clear_free_dropped(map))
		become_busy(map);
	while (map->leases.count && may_step(map))
		hash_walk_some(&map->leases, &map->cursor, lease_void, map);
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
