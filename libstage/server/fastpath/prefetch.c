/*
 * Fetching what the next requests will touch, if the map is large or another CPU has filled it.
 *
 * Each follows a chain of pointers, from its bucket to its entry and on, and would wait for memory
 * at every link. Taking the same link for many requests at a time lets those waits overlap.
 */
#include "server/fastpath/fastpath.h"

#define GROUP 64

static void fetch_object(const void *object, size_t size)
{
	if (!object)
		return;
	for (size_t off = 0; off < size; off += 64)
		fetch_to_write((const char *)object + off);
	fetch_to_write((const char *)object + size - 1);
}

static void fetch_first_value(const struct map_entry *entry)
{
	fetch_object(entry->values[0], 2 * sizeof(struct value));
}

static void fetch_rank_neighbours(const struct rank_node *node)
{
	fetch_object(node->next, sizeof(*node));
	fetch_object(node->prev, sizeof(*node));
	if (node->parent != node) {
		fetch_object(node->parent, sizeof(*node));
		fetch_object(node->child[1], sizeof(*node));
	}
}

static void fetch_list_neighbours(const struct list *node)
{
	fetch_to_write(node->prev);
	fetch_to_write(node->next);
}

static struct request *first_reader(const struct map_entry *entry)
{
	struct map_request *read = list_first(&entry->readers, struct map_request, by_key);

	return read ? to_request(read) : NULL;
}

static void fetch_contents(const struct map_entry *entry)
{
	const struct request *reader = first_reader(entry);

	fetch_to_write(entry->by_key.next);
	if (reader)
		fetch_object(reader, offsetof(struct request, map.by_key) + sizeof(struct list));
	if (entry->state == ENTRY_READY && entry->fields & 1) {
		fetch_first_value(entry);
		fetch_rank_neighbours(&entry->by_rank);
	}
}

static void fetch_fellow_waiters(const struct request *reader)
{
	fetch_list_neighbours(&reader->link);
	fetch_list_neighbours(&reader->map.by_age);
	if (reader->deadline.due)
		fetch_list_neighbours(&reader->deadline.in_slot);
}

/* The keys are only hints, so it does no harm if they are another map's, or change. */
void prefetch_keys(struct server_ring *ring, const struct map *map)
{
	uint32_t nr = min_u64(ring->sq_tail - ring->sq_head, GROUP);
	size_t entry_size = min_u64(map->entry_size, 2 * sizeof(struct map_entry));
	const struct map_entry *entries[GROUP];
	struct hash_node **buckets[GROUP];
	int64_t keys[GROUP];

	if (ring->sq_prefetched - ring->sq_head - 1 < GROUP || nr < 4)
		return;
	ring->sq_prefetched = ring->sq_head + nr;
	for (uint32_t i = 0; i < nr; i++) {
		keys[i] = load_relaxed(&ring->mem.sqes[(ring->sq_head + i) & ring->mem.mask].key);
		buckets[i] = map_bucket(map, keys[i]);
		fetch_to_write(buckets[i]);
	}
	for (uint32_t i = 0; i < nr; i++)
		fetch_to_write(*buckets[i]);
	for (uint32_t i = 0; i < nr; i++) {
		const struct hash_node *first = *buckets[i];

		if (first)
			fetch_object((int64_t)first->key == keys[i] ? first : first->next,
				     entry_size);
	}
	for (uint32_t i = 0; i < nr; i++)
		if ((entries[i] = map_find_in(buckets[i], keys[i])))
			fetch_contents(entries[i]);
	for (uint32_t i = 0; i < nr; i++)
		if (entries[i] && first_reader(entries[i]))
			fetch_fellow_waiters(first_reader(entries[i]));
}

static const struct map_entry *successor(const struct map_entry *entry)
{
	struct rank_node *next = entry->by_rank.next;

	return next ? container_of(next, struct map_entry, by_rank) : NULL;
}

/* Reading the next entry does not stall, since the previous pop has fetched it. */
void prefetch_successors(const struct map_entry *entry)
{
	const struct map_entry *next = successor(entry);

	if (!next)
		return;
	fetch_first_value(next);
	fetch_object(successor(next), sizeof(*next) + sizeof(struct map_value *));
}
