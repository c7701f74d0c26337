/*
 * Reads of the latest key.
 *
 * The parked ones are queued twice. A new key serves those that ask for the least, and the end of
 * the stream fails those that ask for the most.
 */
#include "map/internal.h"

struct falling {
	struct rank_node by_key;
	struct map_request *read;
};

static struct rank_queue *rising_queue(struct map *map, unsigned int group)
{
	return group ? &map_group(map, group)->latest_reads : &map->latest_reads;
}

static int serve(struct map *map, struct map_request *read, const struct map_entry *entry)
{
	read->key = entry_key(entry);
	read->fields = read->fields ?: fields_for(map, group_of(map, read));
	return read->fields & ~entry->fields ? -ENODATA : deliver(map, read, entry);
}

static bool has_ended(struct map *map, const struct map_request *read)
{
	int64_t key;

	if (key_index_last(&map->index, KEY_MAY_COME, &key) && key >= read->key)
		return false;
	return stream_has_ended(map);
}

static int park(struct map *map, struct map_request *read, unsigned int group)
{
	struct falling *falling = recycler_alloc(map->env->records, sizeof(*falling));

	if (!falling)
		return -ENOMEM;
	read_park(map, read, NULL);
	if (group)
		map_group(map, group)->parked_reads++;
	falling->read = read;
	read->by_falling_key = &falling->by_key;
	rank_queue_add(&map->latest_falling, &falling->by_key, ~read->key);
	rank_queue_add(rising_queue(map, group), &read->by_rank, read->key);
	return 0;
}

void latest_unpark(struct map *map, struct map_request *read)
{
	rank_queue_del(rising_queue(map, group_of(map, read)), &read->by_rank);
	rank_queue_del(&map->latest_falling, read->by_falling_key);
	recycler_free(map->env->records, container_of(read->by_falling_key, struct falling, by_key),
		      sizeof(struct falling));
}

void latest_submit(struct map *map, struct map_request *read)
{
	unsigned int group = group_of(map, read);
	int64_t key;
	int ret;

	if (key_index_last(&map->index, group ? group_bit(group) : KEY_READY, &key) &&
	    key >= read->key)
		ret = serve(map, read, map_find(map, key));
	else if (has_ended(map, read))
		ret = -EPIPE;
	else if (read->nowait)
		ret = -EAGAIN;
	else if (!(ret = park(map, read, group)))
		return;
	request_complete(map, read, ret);
}

static void serve_queue(struct map *map, unsigned int group, const struct map_entry *entry)
{
	struct map_request *read;

	while ((read = read_at(rank_queue_first(rising_queue(map, group)))) &&
	       read->key <= entry_key(entry) && may_step(map)) {
		read_leave(map, read);
		request_complete(map, read, serve(map, read, entry));
	}
}

void latest_serve(struct map *map, struct map_entry *entry)
{
	if (entry->state == ENTRY_READY)
		serve_queue(map, MAP_PLAIN, entry);
	for_each_group(id, map)
		if (state_for(map, id, entry) >= ENTRY_READY)
			serve_queue(map, id, entry);
}

void latest_end(struct map *map)
{
	struct rank_node *first;

	while (!map->busy && (first = rank_queue_first(&map->latest_falling))) {
		struct map_request *read = container_of(first, struct falling, by_key)->read;

		if (!has_ended(map, read) || !may_step(map))
			return;
		end_parked(map, read, -EPIPE);
	}
}
