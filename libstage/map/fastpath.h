/*
 * The engine's shortcuts, for whole puts and whole pops on a calm map.
 *
 * A map is calm while it is open and no put waits. A request then touches its own key and at most
 * one reader, leaves nothing to settle, and leaves the map calm. So these need no callbacks: the
 * caller asks what a request would meet, moves the values itself, and has the change recorded. Each
 * has the very effect that map_put() or map_read() would have had.
 */
#ifndef MAP_FASTPATH_H
#define MAP_FASTPATH_H

#include "map/steps.h"

static inline bool map_allows_fastpath(const struct map *map)
{
	return !map->failure && !map_finished(map) && !map->counts.parked_puts;
}

static inline bool fastpath_has_room(const struct map *map, uint64_t bytes)
{
	/* A bound of 0, which is none, wraps around to the largest. */
	return map->counts.slots <= map->config.capacity - 1 &&
	       (!map->config.memory_limit || map->counts.bytes + bytes <= map->config.memory_limit);
}

/* The key of an automatic put, unless it turns out to be live. */
static inline int64_t fastpath_auto_key(const struct map *map)
{
	return map->auto_skip;
}

/* Whether a put of the key that map_find() gave @entry for would simply be stored. */
static inline bool fastpath_nobody_waits(const struct map *map, const struct map_entry *entry)
{
	return !entry && !map->counts.parked_any_reads;
}

/* The parked pop that would take all of such a put, unless the engine is needed to tell. */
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

/* A put has gone straight to @read, which fastpath_waiting_pop() found. */
static __hot_inline void fastpath_handed_over(struct map *map, struct map_request *read,
					      int64_t key, bool automatic, uint64_t bytes)
{
	fastpath_count_put(map, key, automatic, bytes);
	fastpath_count_pop(map, bytes);
	read_unpark(map, read);
	if (read->entry && list_empty(&read->entry->readers))
		entry_free(map, read->entry);
}

/* @entry is from entry_new(), and the caller has set its values. */
static inline void fastpath_stored(struct map *map, struct map_entry *entry, bool automatic,
				   uint64_t bytes)
{
	fastpath_count_put(map, entry_key(entry), automatic, bytes);
	entry->fields = map->all_fields;
	entry->bytes = bytes;
	entry->state = ENTRY_READY;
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

/* The caller has taken the values of an entry that was whole. */
static inline void fastpath_popped(struct map *map, struct map_entry *entry)
{
	fastpath_count_pop(map, entry->bytes);
	rank_queue_del(&map->ready.whole.queue, &entry->by_rank);
	map->ready.whole.users--;
	key_left(map, entry_key(entry));
	entry_free(map, entry);
}

/* Parks a whole pop that found no entry. False without memory. */
static __hot_inline bool fastpath_park(struct map *map, struct map_request *read)
{
	struct map_entry *entry;

	if (read->any_key) {
		map->any_reads.whole.users++;
		read_park_for_any(map, read, &map->any_reads.whole);
		return true;
	}
	entry = entry_new(map, read->key);
	if (likely(entry))
		read_park_for_key(map, read, entry);
	return entry;
}

#endif
