/* Keeping a map's keys in order, for the floor, the latest key and listings. See key_index.h. */
#include "map/internal.h"

/* How long the order outlasts a listing, in case another page is asked for. */
#define LISTING_LINGERS (10 * STAGE_SEC)

static uint64_t marks_of(const struct map *map, const struct map_entry *entry)
{
	uint64_t marks = KEY_PRESENT | KEY_COUNTED;

	if (entry->state == ENTRY_ABSENT)
		return KEY_PRESENT;
	if (entry->state == ENTRY_READY)
		marks |= KEY_READY;
	if (key_may_come(map, entry))
		marks |= KEY_MAY_COME;
	if (map->groups)
		marks |= low_bits(map->config.nr_groups) & ~offers_of(map, entry)->unoffered;
	return marks;
}

void index_track(struct map *map, const struct map_entry *entry)
{
	struct recycler *records = map->env->records;

	if (entry_is_unused(entry))
		key_index_del(&map->index, records, entry_key(entry));
	else if (!key_index_set(&map->index, records, entry_key(entry), marks_of(map, entry)))
		map->index_failed = true;
}

static void add_key(struct hash_node *node, void *arg)
{
	struct map *map = arg;

	slice_spend(map->env->slice, 1);
	index_track(map, container_of(node, struct map_entry, by_key));
}

void index_continue(struct map *map)
{
	while (map->phase == PHASE_INDEX && may_step(map))
		if (!hash_walk_some(&map->entries, &map->index_cursor, add_key, map))
			map->phase = PHASE_NONE;
}

void index_give_up(struct map *map)
{
	map->extras &= ~EXTRA_INDEX;
	map->index_until = 0;
	map->index_failed = false;
	key_index_clear(&map->index);
	map->env->postpone(map->owner);
}

static int prepare(struct map *map)
{
	if (map->busy)
		return -EBUSY;
	if (!(map->extras & EXTRA_INDEX) || map->index_stale) {
		map->extras |= EXTRA_INDEX;
		map->index_stale = false;
		map->index_cursor = 0;
		map->phase = PHASE_INDEX;
		index_continue(map);
	}
	if (map->busy)
		return -EBUSY;
	if (likely(!map->index_failed))
		return 0;
	map->index_failed = false;
	map->index_stale = true;
	return -ENOMEM;
}

int map_prepare_order(struct map *map, unsigned int group)
{
	map = map_seen_by(map, group);
	map->extras |= EXTRA_ORDER;
	map->index_until = 0;
	return prepare(map);
}

int map_prepare_listing(struct map *map, unsigned int group)
{
	map = map_seen_by(map, group);
	if (!(map->extras & EXTRA_ORDER)) {
		map->index_until = map_now(map) + LISTING_LINGERS;
		timer_at(map, map->index_until);
	}
	return prepare(map);
}
