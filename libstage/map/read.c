/* Reads: get, pop and lease, of a named key or of whichever is next. */
#include "map/internal.h"

static int pop_part(struct map *map, struct map_entry *entry, struct map_request *read)
{
	struct mask_group *rest = mask_group_join(&map->ready, entry->fields & ~read->fields);
	int ret;

	if (!rest)
		return -ENOMEM;
	ret = map->env->ops->deliver(map, read, entry);
	if (ret) {
		mask_group_leave(&map->ready, rest);
		return ret;
	}
	rank_queue_del(&mask_group_of(&map->ready, entry->fields)->queue, &entry->by_rank);
	mask_group_leave(&map->ready, mask_group_of(&map->ready, entry->fields));
	entry_drop_fields(map, entry, read->fields);
	rank_queue_add(&rest->queue, &entry->by_rank, entry->by_rank.rank);
	return 0;
}

/* @entry is ready. */
static int serve(struct map *map, struct map_entry *entry, struct map_request *read)
{
	int ret;

	read->key = entry_key(entry);
	if (unlikely(read->fields & ~entry->fields))
		return -ENODATA;
	if (read->op == MAP_LEASE)
		return lease_grant(map, entry, read);
	if (read->op == MAP_POP && read->fields != entry->fields)
		return pop_part(map, entry, read);
	ret = map->env->ops->deliver(map, read, entry);
	if (likely(!ret) && read->op == MAP_POP)
		entry_empty(map, entry);
	return ret;
}

static int park(struct map *map, struct map_request *read, struct map_entry *entry)
{
	struct mask_group *group;

	if (read->any_key) {
		group = mask_group_join(&map->any_reads, read->fields);
		if (!group)
			return -ENOMEM;
		read_park_for_any(map, read, group);
		return 0;
	}
	entry = entry ?: entry_new(map, read->key);
	if (!entry)
		return -ENOMEM;
	read_park_for_key(map, read, entry);
	return 0;
}

/* The oldest parked reader of @entry, whether it names the key or would take any. */
static struct map_request *next_reader(const struct map *map, const struct map_entry *entry)
{
	struct map_request *named = list_first(&entry->readers, struct map_request, by_key);
	struct rank_node *any;

	if (!map->counts.parked_any_reads)
		return named;
	any = mask_queue_first_within(&map->any_reads, entry->fields);
	if (!any || (named && (int64_t)named->arrival < any->rank))
		return named;
	return container_of(any, struct map_request, by_rank);
}

void reads_serve(struct map *map, struct map_entry *entry)
{
	struct map_request *read;

	while (entry->state == ENTRY_READY && (read = next_reader(map, entry)) && may_step(map)) {
		read_unpark(map, read);
		request_complete(map, read, serve(map, entry, read));
	}
}

static void end_read(struct map *map, struct map_request *read)
{
	read_unpark(map, read);
	request_complete(map, read, -EPIPE);
}

void reads_end_key(struct map *map, struct map_entry *entry)
{
	struct map_request *read;

	while (!entry_has_slot(entry) &&
	       (read = list_first(&entry->readers, struct map_request, by_key)) && may_step(map))
		end_read(map, read);
}

/* Whether a finished map may yet offer @fields, after a nack or at the end of a copy. */
static bool any_key_may_come(const struct map *map, uint64_t fields)
{
	return map->counts.arriving || mask_queue_covers(&map->ready, fields);
}

void reads_end_any(struct map *map)
{
	struct mask_group *group, *next;

	list_for_each_safe(group, next, &map->any_reads.groups, link) {
		if (!group->users || any_key_may_come(map, group_mask(group)))
			continue;
		/* The last reader frees the group. */
		for (size_t left = group->users; left && may_step(map); left--)
			end_read(map, container_of(rank_queue_first(&group->queue),
						   struct map_request, by_rank));
	}
}

static struct map_entry *find_entry(const struct map *map, const struct map_request *read)
{
	struct rank_node *first;

	if (!read->any_key)
		return map_find(map, read->key);
	first = mask_queue_first_covering(&map->ready, read->fields);
	return first ? container_of(first, struct map_entry, by_rank) : NULL;
}

/* That happens if one failed for lack of memory, or was cancelled while the map was busy. */
void end_polling_read(struct map *map)
{
	struct map_request *newest = list_last(&map->reads, struct map_request, by_age);

	if (!map->busy && newest && newest->nowait)
		map_cancel(map, newest, -EAGAIN);
}

/* Returns 0 if the read was parked, even if its demand then served it at once. */
static int wait_for_key(struct map *map, struct map_request *read, struct map_entry *entry)
{
	struct map_request *put = NULL;
	int ret;

	if (unlikely(map_finished(map)) &&
	    !(read->any_key ? any_key_may_come(map, read->fields) : entry && entry_has_slot(entry)))
		return -EPIPE;
	/* A read that cannot wait still admits a parked put that is sure to serve it. */
	if (read->nowait && !(put = put_sure_to_serve(map, read, entry)))
		return -EAGAIN;
	ret = park(map, read, entry);
	if (unlikely(ret) || !map->counts.parked_puts)
		return ret;
	entry = put ? put_force(map, put) : read->entry;
	if (entry)
		run_parked_for_key(map, entry);
	if (put)
		end_polling_read(map);
	run_parked(map);
	return 0;
}

void map_read(struct map *map, struct map_request *req)
{
	struct map_entry *entry = find_entry(map, req);
	int ret = map->failure;

	req->parked = false;
	if (likely(!ret) && entry && entry->state == ENTRY_READY) {
		request_complete(map, req, serve(map, entry, req));
		run_parked_for_key(map, entry);
		run_parked(map);
		return;
	}
	ret = ret ?: wait_for_key(map, req, entry);
	if (ret)
		request_complete(map, req, ret);
}
