/*
 * Groups. A key has one offer for each, which is queued, leased and taken as a whole key is in a
 * map without groups. The entry's own state says only whether all its fields are there.
 */
#include "map/internal.h"

void offers_begin(struct map *map, struct map_entry *entry)
{
	struct offers *offers = offers_of(map, entry);
	uint32_t all = low_bits(map->config.nr_groups);

	*offers = (struct offers){ .unoffered = all, .untaken = all };
	for_each_group(id, map) {
		offers->of[id - 1].state = ENTRY_INCOMPLETE;
		offers->of[id - 1].deliveries = 0;
		map_group(map, id)->keys[ENTRY_INCOMPLETE]++;
	}
}

static __hot_inline void leave_state(struct map *map, struct map_group *group, struct offer *offer)
{
	group->keys[offer->state]--;
	if (offer->state == ENTRY_READY)
		rank_queue_del(&group->ready, &offer->place.by_rank);
	else if (unlikely(offer->state == ENTRY_GATHERED))
		rank_queue_del(&map->gathered, &offer->place.by_rank);
}

static __hot_inline void set_state(struct map *map, unsigned int id, struct map_entry *entry,
				   enum entry_state state)
{
	struct offers *offers = offers_of(map, entry);
	struct offer *offer = offer_of(map, id, entry);
	struct map_group *group = map_group(map, id);
	struct rank_node *node = &offer->place.by_rank;
	uint32_t bit = group_bit(id);

	leave_state(map, group, offer);
	offer->state = state;
	group->keys[state]++;
	offers->unoffered &= ~bit;
	offers->leased = state == ENTRY_LEASED ? offers->leased | bit : offers->leased & ~bit;
	offers->untaken = state == ENTRY_TAKEN ? offers->untaken & ~bit : offers->untaken | bit;
	if (state == ENTRY_READY)
		rank_queue_add(&group->ready, node, node->rank);
	else if (state == ENTRY_GATHERED)
		rank_queue_add(&map->gathered, node, node->rank);
}

void offer_set_state(struct map *map, unsigned int group, struct map_entry *entry,
		     enum entry_state state)
{
	set_state(map, group, entry, state);
}

void offers_update(struct map *map, struct map_entry *entry)
{
	struct offers *offers = offers_of(map, entry);
	int64_t rank = next_rank(map, entry_key(entry));

	for_each_group_in(id, offers->unoffered) {
		struct map_group *group = map_group(map, id);
		struct offer *offer = &offers->of[id - 1];
		enum entry_state state = ENTRY_READY;

		if (group->fields & ~entry->fields) {
			state = ENTRY_INCOMPLETE;
		} else if (unlikely(group->fields & offers->copying)) {
			state = ENTRY_ARRIVING;
		} else {
			offers->unoffered &= ~group_bit(id);
			rank_queue_add(&group->ready, &offer->place.by_rank, rank);
		}
		group->keys[offer->state]--;
		group->keys[state]++;
		offer->state = state;
	}
}

void offers_end(struct map *map, struct map_entry *entry)
{
	for_each_group(id, map)
		leave_state(map, map_group(map, id), offer_of(map, id, entry));
}

void group_take(struct map *map, unsigned int group, struct map_entry *entry)
{
	set_state(map, group, entry, ENTRY_TAKEN);
	map_group(map, group)->taken++;
	if (offers_of(map, entry)->untaken) {
		map->counts.partial_takes++;
		return;
	}
	if (unlikely(entry->nr_copies))
		copies_forget(map, entry);
	entry_empty(map, entry);
}

/* @entry is NULL for a read of the next key. */
void group_park(struct map *map, struct map_request *read, struct map_entry *entry)
{
	struct map_group *group = map_group(map, read->group);
	struct list *readers;

	read_park(map, read, entry);
	group->parked_reads++;
	if (!entry) {
		rank_queue_add(&group->any_reads, &read->by_rank, (int64_t)read->arrival);
		group->parked_any_reads++;
		map->counts.parked_any_reads++;
		return;
	}
	readers = &offer_of(map, read->group, entry)->readers;
	if (!(entry->awaited & group_bit(read->group)))
		list_init(readers);
	entry->awaited |= group_bit(read->group);
	list_add_tail(readers, &read->by_key);
}

void group_unpark(struct map *map, struct map_request *read)
{
	struct map_group *group = map_group(map, read->group);

	if (read->any_key) {
		rank_queue_del(&group->any_reads, &read->by_rank);
		group->parked_any_reads--;
		map->counts.parked_any_reads--;
		return;
	}
	list_unlink(&read->by_key);
	if (list_empty(&offer_of(map, read->group, read->entry)->readers))
		read->entry->awaited &= ~group_bit(read->group);
}

static struct map_request *older(struct map_request *a, struct map_request *b)
{
	return !a || (b && b->arrival < a->arrival) ? b : a;
}

struct map_request *groups_next_reader(const struct map *map, const struct map_entry *entry)
{
	const struct offers *offers = offers_of(map, entry);
	struct map_request *read = NULL;

	if (entry->state == ENTRY_ABSENT)
		return NULL;
	if (entry->state == ENTRY_READY)
		read = list_first(&entry->readers, struct map_request, by_key);
	/* A reader that names a key which its group has taken ends too, with an error. */
	for_each_group_in(id, entry->awaited & ~offers->unoffered & ~offers->leased)
		read = older(read, list_first(&offer_of(map, id, entry)->readers,
					      struct map_request, by_key));
	if (!map->counts.parked_any_reads)
		return read;
	for_each_group_in(id, offers->untaken & ~offers->unoffered & ~offers->leased)
		read = older(read, read_at(rank_queue_first(&map_group(map, id)->any_reads)));
	return read;
}
