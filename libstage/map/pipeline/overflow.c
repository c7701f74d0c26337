/*
 * STAGE_OVERFLOW_DROP_OLDEST. The keys that may be dropped wait in a queue of their own, with their
 * number and bytes, so that a put can tell whether dropping them would help before it drops any.
 */
#include "map/put.h"

static struct victim *victim_of(const struct map *map, const struct map_entry *entry)
{
	return entry_part(entry, map->victim_at);
}

static bool may_be_dropped(const struct map *map, const struct map_entry *entry)
{
	const struct offers *offers = offers_of(map, entry);

	if (!map->groups)
		return entry->state == ENTRY_READY;
	return entry->state != ENTRY_ABSENT && !offers->leased &&
	       offers->untaken & ~offers->unoffered;
}

static int64_t victim_rank(const struct map *map, const struct map_entry *entry)
{
	if (!map->groups)
		return entry->by_rank.rank;
	return map->config.flags & STAGE_MAP_ORDERED ? entry_key(entry) : (int64_t)entry->born;
}

void overflow_track(struct map *map, struct map_entry *entry)
{
	struct victim *victim = victim_of(map, entry);
	bool is_victim = may_be_dropped(map, entry);

	if (entry->queues & IN_VICTIMS) {
		map->victim_bytes -= victim->bytes;
		if (!is_victim || victim->by_rank.rank != victim_rank(map, entry)) {
			rank_queue_del(&map->victims, &victim->by_rank);
			entry->queues &= ~IN_VICTIMS;
			map->nr_victims--;
		}
	}
	if (!is_victim)
		return;
	victim->bytes = entry->bytes;
	map->victim_bytes += victim->bytes;
	if (entry->queues & IN_VICTIMS)
		return;
	rank_queue_add(&map->victims, &victim->by_rank, victim_rank(map, entry));
	entry->queues |= IN_VICTIMS;
	map->nr_victims++;
}

static uint64_t room_without(const struct map *map, uint64_t bytes)
{
	uint64_t limit = map->config.memory_limit;

	return limit ? limit - min_u64(limit, map->counts.bytes - bytes) : UINT64_MAX;
}

static bool has_slot_without(const struct map *map, uint64_t keys)
{
	return map->counts.slots - keys <= map->config.capacity - 1;
}

static bool fits_without(const struct map *map, const struct map_request *put,
			 const struct map_entry *entry, uint64_t keys, uint64_t bytes)
{
	bool takes_slot = KIND(kind_of(map, put, entry)) & kinds_that_take_a_slot(map);

	return (!takes_slot || has_slot_without(map, keys)) &&
	       put->bytes <= room_without(map, bytes);
}

bool overflow_makes_room(const struct map *map, const struct map_request *put,
			 const struct map_entry *entry)
{
	bool spared = entry && entry->queues & IN_VICTIMS && !entry_is_complete(entry);

	return fits_without(map, put, entry, map->nr_victims - spared,
			    map->victim_bytes - (spared ? entry->bytes : 0));
}

bool overflow_begin(struct map *map)
{
	struct map_request *put = list_first(&map->puts, struct map_request, by_age);
	unsigned int kinds = kinds_that_may_pass(map);

	if (!put || !map->nr_victims)
		return false;
	if (overflow_makes_room(map, put, put->entry)) {
		map->overflowing = put;
		return true;
	}
	if (!has_slot_without(map, map->nr_victims))
		kinds &= ~kinds_that_take_a_slot(map);
	for_each_bit(kind, kinds) {
		put = find_queued(map, KIND(kind), room_without(map, map->victim_bytes));
		if (put && overflow_makes_room(map, put, put->entry) &&
		    (!map->overflowing || put->arrival < map->overflowing->arrival))
			map->overflowing = put;
	}
	return map->overflowing;
}

static struct map_entry *first_victim(struct map *map, const struct map_entry *spared)
{
	struct rank_node *own = NULL, *first = rank_queue_first(&map->victims);

	if (spared && first == &victim_of(map, spared)->by_rank) {
		own = first;
		rank_queue_del(&map->victims, own);
		first = rank_queue_first(&map->victims);
		rank_queue_add(&map->victims, own, own->rank);
	}
	return first ? entry_around(first, map->victim_at) : NULL;
}

void overflow_continue(struct map *map)
{
	struct map_request *put;

	while ((put = map->overflowing) && may_step(map)) {
		struct map_entry *entry = NULL;

		/* Nothing is dropped for a put that will be refused. */
		if (!fits_without(map, put, put->entry, 0, 0) && !check_put(map, put, put->entry))
			entry = first_victim(map, put->entry);
		if (entry) {
			entry_drop(map, entry, MAP_OVERFLOWED);
			run_later(map, entry);
		} else if ((entry = put_force(map, put))) {
			run_parked_for_key(map, entry);
		}
	}
}
