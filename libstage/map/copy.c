/* Puts that have been admitted, and whose values are still on their way. */
#include "map/internal.h"

void copy_begin(struct map *map, struct map_entry *entry, struct map_copy *copy, uint64_t fields)
{
	*copy = (struct map_copy){ entry, fields };
	hash_add(&map->copies, &copy->by_key, entry_key(entry));
	entry->nr_copies++;
	if (map->groups)
		offers_of(map, entry)->copying |= fields;
}

static void forget(struct hash_node *node, void *arg)
{
	struct map_copy *copy = container_of(node, struct map_copy, by_key);
	struct map *map = arg;

	hash_del(&map->copies, node);
	copy->entry->nr_copies--;
	if (map->groups)
		offers_of(map, copy->entry)->copying &= ~copy->fields;
	if (copy->acked_by)
		map_group(map, copy->acked_by)->acks_in_flight--;
	copy->entry = NULL;
}

void copies_forget(struct map *map, struct map_entry *entry)
{
	while (entry->nr_copies)
		forget(hash_find(&map->copies, entry_key(entry)), map);
}

void copies_forget_all(struct map *map)
{
	hash_walk(&map->copies, forget, map);
}

/* Takes the put's fields out again. False if that leaves the key with no value. */
static bool undo_put(struct map *map, struct map_entry *entry, const struct map_copy *copy)
{
	uint64_t missing = map_missing(entry, entry->fields);

	entry_drop_fields(map, entry, copy->fields);
	if (entry->fields == missing) {
		leases_void(map, entry);
		entry_empty(map, entry);
		return false;
	}
	/* A key that has stopped waiting for its fields does not start again. */
	if (missing)
		entry_add_missing(entry, copy->fields);
	if (copy->acked_by && state_for(map, copy->acked_by, entry) == ENTRY_TAKEN) {
		offer_set_state(map, copy->acked_by, entry, ENTRY_READY);
		map_group(map, copy->acked_by)->taken--;
	}
	return true;
}

void map_copy_done(struct map *map, struct map_copy *copy, bool ok)
{
	struct map_entry *entry = copy->entry;

	map->counts.done[MAP_PUT] -= !ok;
	if (!entry)
		return;
	forget(&copy->by_key, map);
	if (ok || undo_put(map, entry, copy))
		entry_update(map, entry);
	run_parked_for_key(map, entry);
	run_parked(map);
}
