/* A key's entry: its values, its state, and the counts that follow from them. */
#include "map/internal.h"

static void count_state(struct map_counts *counts, enum entry_state state, uint64_t step)
{
	counts->incomplete += state == ENTRY_INCOMPLETE ? step : 0;
	counts->arriving += state == ENTRY_ARRIVING ? step : 0;
	counts->slots += state >= ENTRY_ARRIVING ? step : 0;
}

void entry_set_state(struct map *map, struct map_entry *entry, enum entry_state state)
{
	bool was_incomplete = entry->state == ENTRY_INCOMPLETE;

	count_state(&map->counts, entry->state, -1);
	count_state(&map->counts, state, 1);
	raise_peak(&map->counts.peak_slots, map->counts.slots);
	entry->state = state;

	if (state == ENTRY_ABSENT)
		key_left(map, entry_key(entry));
	if (was_incomplete || state == ENTRY_INCOMPLETE)
		puts_requeue(map, entry);
}

void entry_store(struct map *map, struct map_entry *entry, struct map_request *put)
{
	for_each_bit(field, put->fields) {
		entry->values[field] = put->values;
		put->values = put->values->next;
	}
	entry->fields |= put->fields;
	entry->bytes += put->bytes;
	count_bytes_put(map, put->bytes);
}

void entry_update(struct map *map, struct map_entry *entry)
{
	if (entry->fields != map->all_fields) {
		entry_set_state(map, entry, entry->fields ? ENTRY_INCOMPLETE : ENTRY_ABSENT);
	} else if (entry->nr_copies) {
		entry_set_state(map, entry, ENTRY_ARRIVING);
	} else {
		entry_set_state(map, entry, ENTRY_READY);
		entry_queue_as_ready(map, entry);
	}
}

void entry_drop_fields(struct map *map, struct map_entry *entry, uint64_t fields)
{
	for_each_bit(field, fields) {
		struct map_value *value = entry->values[field];

		entry->bytes -= value->nbytes;
		map->counts.bytes -= value->nbytes;
		map->env->ops->drop(map, value);
	}
	entry->fields &= ~fields;
}

void entry_empty(struct map *map, struct map_entry *entry)
{
	if (entry->state == ENTRY_READY)
		rank_queue_del(&mask_group_of(&map->ready, entry->fields)->queue, &entry->by_rank);
	if (entry->state >= ENTRY_READY)
		mask_group_leave(&map->ready, mask_group_of(&map->ready, entry->fields));
	entry_drop_fields(map, entry, entry->fields);
	entry->nr_copies = 0;
	entry->deliveries = 0;
	entry_set_state(map, entry, ENTRY_ABSENT);
}
