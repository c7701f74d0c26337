/*
 * The engine's side of the fast path: puts and pops of whole tuples.
 *
 * The fast path applies while the map is open and no put is parked. A request then touches its own
 * key and at most one reader, and lets no other parked request go ahead. So no callbacks are
 * needed: the caller checks the map's state, moves the values itself, and has the change recorded.
 * The effect is exactly that of map_put() or map_read().
 */
#pragma once

#include "map/extras.h"
#include "map/steps.h"

static inline bool map_is_calm(const struct map *map)
{
	return !map->busy && !map->failure && !map_finished(map) && !map->counts.parked_puts;
}

static inline bool map_allows_fastpath(const struct map *map)
{
	return !map->extras && map_is_calm(map);
}

static inline bool fastpath_has_room(const struct map *map, uint64_t bytes)
{
	return map_has_slot(map) && (!map->config.memory_limit || bytes <= map_room(map));
}

/* The key of an automatic put, unless it turns out to be live. */
static inline int64_t fastpath_auto_key(const struct map *map)
{
	return map->auto_skip;
}

/* Whether a put would simply be stored. @entry is what map_find() gave for its key. */
static inline bool fastpath_nobody_waits(const struct map *map, const struct map_entry *entry)
{
	return !entry && !map->counts.parked_any_reads;
}

/* The parked pop that would take the whole put, or NULL if the general code must decide. */
static inline struct map_request *fastpath_waiting_pop(const struct map *map,
						       const struct map_entry *entry)
{
	struct map_request *read;

	if (entry) {
		if (entry->state != ENTRY_ABSENT || map->counts.parked_any_reads)
			return NULL;
		/* With no put parked, only its readers keep an absent key's entry. */
		read = container_of(entry->readers.next, struct map_request, by_key);
	} else {
		if (map->any_reads.others.count)
			return NULL;
		read = container_of(rank_queue_first(&map->any_reads.whole.queue),
				    struct map_request, by_rank);
	}
	return read->op == MAP_POP && read->fields == map->all_fields ? read : NULL;
}

static inline void fastpath_count_put(struct map *map, int64_t key, bool automatic, uint64_t bytes)
{
	if (automatic)
		auto_key_given(map, key);
	raise_peak(&map->counts.peak_slots, ++map->counts.slots);
	count_bytes_put(map, bytes);
	map->counts.done[MAP_PUT]++;
}

static inline void fastpath_count_pop(struct map *map, uint64_t bytes)
{
	map->counts.slots--;
	map->counts.bytes -= bytes;
	map->counts.done[MAP_POP]++;
}

/* Records that a put went straight to @read, which fastpath_waiting_pop() found. */
static __hot_inline void fastpath_handed_over(struct map *map, struct map_request *read,
					      int64_t key, bool automatic, uint64_t bytes)
{
	fastpath_count_put(map, key, automatic, bytes);
	fastpath_count_pop(map, bytes);
	read_unpark(map, read);
	if (read->entry && list_empty(&read->entry->readers))
		entry_free(map, read->entry);
}

/* Records a put that nobody waited for, and a pop that took it at once. */
static inline void fastpath_passed_through(struct map *map, int64_t key, bool automatic,
					   uint64_t bytes)
{
	fastpath_count_put(map, key, automatic, bytes);
	fastpath_count_pop(map, bytes);
	key_left(map, key);
}

/* Records a stored put. @entry is from entry_new_in(), and the caller has set its values. */
static inline void fastpath_stored(struct map *map, struct map_entry *entry, bool automatic,
				   uint64_t bytes)
{
	fastpath_count_put(map, entry_key(entry), automatic, bytes);
	entry->fields = map->all_fields;
	entry->bytes = bytes;
	entry->state = ENTRY_READY;
	entry_stamp(map, entry);
	entry_queue_as_ready(map, entry);
}

/* The entry that a whole popitem would take. */
static inline struct map_entry *fastpath_first_whole(const struct map *map)
{
	struct rank_node *first = rank_queue_first(&map->ready.whole.queue);

	return first ? container_of(first, struct map_entry, by_rank) : NULL;
}

static inline bool fastpath_is_whole(const struct map *map, const struct map_entry *entry)
{
	return entry->state == ENTRY_READY && entry->fields == map->all_fields;
}

/* Records a pop of a whole entry, whose values the caller has taken. */
static inline void fastpath_popped(struct map *map, struct map_entry *entry)
{
	fastpath_count_pop(map, entry->bytes);
	rank_queue_del(&map->ready.whole.queue, &entry->by_rank);
	map->ready.whole.users--;
	key_left(map, entry_key(entry));
	entry_free(map, entry);
}

/* Parks a whole pop that found no entry, in @bucket if it names a key. False without memory. */
static __hot_inline bool fastpath_park(struct map *map, struct map_request *read,
				       struct hash_node **bucket)
{
	struct map_entry *entry;

	if (read->any_key) {
		map->any_reads.whole.users++;
		read_park_for_any(map, read, &map->any_reads.whole);
		return true;
	}
	entry = entry_new_in(map, bucket, read->key);
	if (likely(entry))
		read_park_for_key(map, read, entry);
	return entry;
}

/*
 * A map with extras has a fast path of its own, so that other maps do not test for them. It only
 * stores tuples that nobody waits for, and pops those that are there.
 */

static inline bool map_allows_fastpath_with_extras(const struct map *map)
{
	return map_is_calm(map) && map->extras &&
	       !(map->extras & (EXTRA_BATCHES | EXTRA_DISPLACED));
}

/* Whether a put would simply be stored. @entry is what map_find() gave for @key. */
static inline bool fastpath_may_store_with_extras(const struct map *map, int64_t key,
						  const struct map_entry *entry)
{
	return fastpath_nobody_waits(map, entry) && key >= map->floor &&
	       !rank_queue_first(&map->latest_falling);
}

void fastpath_stored_with_extras(struct map *map, struct map_entry *entry, bool automatic,
				 uint64_t bytes);
/* The entry that a pop of all of @group's fields would take, if that concerns no other request. */
struct map_entry *fastpath_find_with_extras(const struct map *map, unsigned int group,
					    const int64_t *key);
/* The caller has only copied the values. They go to ops->drop() when the key leaves. */
void fastpath_popped_with_extras(struct map *map, unsigned int group, struct map_entry *entry);
