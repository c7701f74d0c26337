/* The smallest steps of the engine, which the general code and the fast path both inline. */
#pragma once

#include "map/map.h"

static inline int64_t entry_key(const struct map_entry *entry)
{
	return (int64_t)entry->by_key.key;
}

static inline void entry_blank(struct map_entry *entry)
{
	entry->fields = 0;
	entry->bytes = 0;
	entry->state = ENTRY_ABSENT;
	entry->nr_copies = 0;
	entry->unfinished = false;
	entry->queues = 0;
	entry->deliveries = 0;
}

/* @bucket is the one in which @key has just been looked for. */
static __hot_inline struct map_entry *entry_new_in(struct map *map, struct hash_node **bucket,
						   int64_t key)
{
	struct map_entry *entry = recycler_alloc(map->env->records, map->entry_size);

	if (unlikely(!entry))
		return NULL;
	entry_blank(entry);
	list_init(&entry->readers);
	list_init(&entry->puts);
	hash_add_to(&map->entries, bucket, &entry->by_key, key);
	return entry;
}

static inline void entry_free(struct map *map, struct map_entry *entry)
{
	hash_del(&map->entries, &entry->by_key);
	recycler_free(map->env->records, entry, map->entry_size);
}

/* The position of a key that becomes ready now. */
static inline int64_t next_rank(struct map *map, int64_t key)
{
	return map->config.flags & STAGE_MAP_ORDERED ? key : (int64_t)map->clock++;
}

static inline void entry_queue_as_ready(struct map *map, struct map_entry *entry)
{
	map->ready.whole.users++;
	rank_queue_add(&map->ready.whole.queue, &entry->by_rank, next_rank(map, entry_key(entry)));
}

static inline void entry_stamp(struct map *map, struct map_entry *entry)
{
	entry->born = ++map->env->recently;
}

static inline void count_bytes_put(struct map *map, uint64_t bytes)
{
	map->counts.bytes += bytes;
	map->counts.bytes_put += bytes;
	raise_peak(&map->counts.peak_bytes, map->counts.bytes);
}

static inline void auto_key_given(struct map *map, int64_t key)
{
	map->auto_key = (int64_t)((uint64_t)key + 1);
	map->auto_skip = map->auto_key;
}

static inline void key_left(struct map *map, int64_t key)
{
	if (unlikely(key >= map->auto_key && key < map->auto_skip))
		map->auto_skip = key;
}

static inline void read_park(struct map *map, struct map_request *read, struct map_entry *entry)
{
	read->arrival = map->clock++;
	read->entry = entry;
	read->parked = true;
	list_add_tail(&map->reads, &read->by_age);
	map->counts.parked_reads++;
}

static inline void read_park_for_key(struct map *map, struct map_request *read,
				     struct map_entry *entry)
{
	read_park(map, read, entry);
	list_add_tail(&entry->readers, &read->by_key);
}

/* The caller has already counted @read among the users of @group. */
static inline void read_park_for_any(struct map *map, struct map_request *read,
				     struct mask_group *group)
{
	read_park(map, read, NULL);
	read->alike = group;
	rank_queue_add(&group->queue, &read->by_rank, (int64_t)read->arrival);
	map->counts.parked_any_reads++;
}

static inline void read_unlist(struct map *map, struct map_request *read)
{
	read->parked = false;
	list_unlink(&read->by_age);
	map->counts.parked_reads--;
}

/* For a read of one key through the plain handle. */
static inline void read_unpark(struct map *map, struct map_request *read)
{
	if (read->any_key) {
		rank_queue_del(&read->alike->queue, &read->by_rank);
		mask_group_leave(&map->any_reads, read->alike);
		map->counts.parked_any_reads--;
	} else {
		list_unlink(&read->by_key);
	}
	read_unlist(map, read);
}
