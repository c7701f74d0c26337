/* A key's entry: its values, its state, and the counts that follow from them. */
#include "map/internal.h"

struct map_entry *entry_new(struct map *map, int64_t key)
{
	struct map_entry *entry = entry_new_in(map, map_bucket(map, key), key);

	if (unlikely(map->extras & EXTRA_INDEX) && entry &&
	    !key_index_set(&map->index, map->env->records, key, KEY_PRESENT))
		map->index_failed = true;
	return entry;
}

void entry_begin(struct map *map, struct map_entry *entry, uint64_t born)
{
	if (!born && (map->config.ttl || map->config.join_timeout))
		entry_sync_clock(map);
	if (born)
		entry->born = born;
	else
		entry_stamp(map, entry);
	if (map->config.ttl)
		expiry_start(map, entry);
	if (map->groups)
		offers_begin(map, entry);
}

static __hot_inline void count_state(struct map *map, enum entry_state state, uint64_t step)
{
	map->counts.arriving += state == ENTRY_ARRIVING ? step : 0;
	map->counts.slots += state >= ENTRY_ARRIVING ? step : 0;
}

static __noinline void set_incomplete(struct map *map, struct map_entry *entry, bool incomplete)
{
	uint64_t step = incomplete ? 1 : -1;

	map->counts.incomplete += step;
	map->counts.slots += map->groups ? step : 0;
	if (!incomplete) {
		rank_queue_del(&map->incomplete, &entry->by_rank);
		return;
	}
	rank_queue_add(&map->incomplete, &entry->by_rank, (int64_t)entry->born);
	if (unlikely(map->config.join_timeout))
		timer_at(map, time_after(entry->born, map->config.join_timeout));
}

static __hot_inline void set_state(struct map *map, struct map_entry *entry, enum entry_state state)
{
	bool was_incomplete = entry->state == ENTRY_INCOMPLETE;

	count_state(map, entry->state, -1);
	count_state(map, state, 1);
	entry->state = state;
	if (was_incomplete != (state == ENTRY_INCOMPLETE))
		set_incomplete(map, entry, !was_incomplete);
	if (was_incomplete || state == ENTRY_INCOMPLETE)
		puts_requeue(map, entry);
	if (state != ENTRY_ABSENT)
		raise_peak(&map->counts.peak_slots, map->counts.slots);
}

void entry_set_state(struct map *map, struct map_entry *entry, enum entry_state state)
{
	set_state(map, entry, state);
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
	if (entry->fields != map->all_fields)
		entry_set_state(map, entry, ENTRY_INCOMPLETE);
	else if (entry->nr_copies)
		entry_set_state(map, entry, ENTRY_ARRIVING);
	else
		set_state(map, entry, ENTRY_READY);

	if (unlikely(map->groups))
		offers_update(map, entry);
	else if (entry->state == ENTRY_READY)
		entry_queue_as_ready(map, entry);
}

void entry_requeue(struct map *map, unsigned int group, struct map_entry *entry)
{
	if (group) {
		offer_set_state(map, group, entry, ENTRY_READY);
		return;
	}
	set_state(map, entry, ENTRY_READY);
	rank_queue_add(&mask_group_of(&map->ready, entry->fields)->queue, &entry->by_rank,
		       entry->by_rank.rank);
}

/* A missing field is among the entry's fields, and its value is NULL. */
void entry_add_missing(struct map_entry *entry, uint64_t fields)
{
	for_each_bit(field, fields)
		entry->values[field] = NULL;
	entry->fields |= fields;
}

uint64_t map_missing(const struct map_entry *entry, uint64_t fields)
{
	uint64_t missing = 0;

	for_each_bit(field, fields & entry->fields)
		missing |= entry->values[field] ? 0 : BIT(field);
	return missing;
}

void entry_drop_fields(struct map *map, struct map_entry *entry, uint64_t fields)
{
	for_each_bit(field, fields) {
		struct map_value *value = entry->values[field];

		if (unlikely(!value))
			continue;
		entry->bytes -= value->nbytes;
		map->counts.bytes -= value->nbytes;
		value_drop(map, value);
	}
	entry->fields &= ~fields;
}

void entry_empty(struct map *map, struct map_entry *entry)
{
	if (unlikely(map->groups)) {
		offers_end(map, entry);
	} else if (entry->state >= ENTRY_READY) {
		struct mask_group *alike = mask_group_of(&map->ready, entry->fields);

		if (entry->state == ENTRY_READY)
			rank_queue_del(&alike->queue, &entry->by_rank);
		mask_group_leave(&map->ready, alike);
		entry->deliveries = 0;
	}
	if (unlikely(entry->queues & IN_EXPIRIES))
		expiry_stop(map, entry);
	entry_drop_fields(map, entry, entry->fields);
	set_state(map, entry, ENTRY_ABSENT);
	key_left(map, entry_key(entry));
}

void values_drop(struct map *map, struct map_value *values)
{
	for (struct map_value *next; values; values = next) {
		next = values->next;
		value_drop(map, values);
	}
}
