/* Reads of one key: get, pop and lease, of a named key or of whichever is next. */
#include "map/internal.h"

static int pop_part(struct map *map, struct map_entry *entry, struct map_request *read)
{
	struct mask_group *rest = mask_group_join(&map->ready, entry->fields & ~read->fields);
	struct mask_group *alike = mask_group_of(&map->ready, entry->fields);
	int ret;

	if (!rest)
		return -ENOMEM;
	ret = deliver(map, read, entry);
	if (ret) {
		mask_group_leave(&map->ready, rest);
		return ret;
	}
	rank_queue_del(&alike->queue, &entry->by_rank);
	mask_group_leave(&map->ready, alike);
	entry_drop_fields(map, entry, read->fields);
	rank_queue_add(&rest->queue, &entry->by_rank, entry->by_rank.rank);
	map->counts.partial_takes++;
	return 0;
}

static int serve_group(struct map *map, struct map_entry *entry, struct map_request *read,
		       enum map_op op)
{
	int ret;

	if (unlikely(offer_of(map, read->group, entry)->state == ENTRY_TAKEN))
		return -ENODATA;
	if (op == MAP_LEASE)
		return lease_grant(map, entry, read);
	if (op == MAP_POP || !read->fields)
		read->fields = map_group(map, read->group)->fields;
	ret = deliver(map, read, entry);
	if (likely(!ret) && op == MAP_POP)
		group_take(map, read->group, entry);
	return ret;
}

static __hot_inline int serve(struct map *map, unsigned int group, struct map_entry *entry,
			      struct map_request *read, enum map_op op)
{
	int ret;

	read->key = entry_key(entry);
	if (group)
		return serve_group(map, entry, read, op);
	if (unlikely(read->fields & ~entry->fields))
		return -ENODATA;
	if (op == MAP_LEASE)
		return lease_grant(map, entry, read);
	if (op == MAP_POP && read->fields != entry->fields)
		return pop_part(map, entry, read);
	ret = deliver(map, read, entry);
	if (likely(!ret) && op == MAP_POP)
		entry_empty(map, entry);
	return ret;
}

int read_serve(struct map *map, struct map_entry *entry, struct map_request *read, enum map_op op)
{
	return serve(map, group_of(map, read), entry, read, op);
}

static int park(struct map *map, struct map_request *read, struct map_entry *entry)
{
	struct mask_group *alike;

	if (!read->any_key && !entry && !(entry = entry_new(map, read->key)))
		return -ENOMEM;
	if (group_of(map, read))
		group_park(map, read, entry);
	else if (entry)
		read_park_for_key(map, read, entry);
	else if ((alike = mask_group_join(&map->any_reads, read->fields)))
		read_park_for_any(map, read, alike);
	else
		return -ENOMEM;
	return 0;
}

void read_leave(struct map *map, struct map_request *read)
{
	unsigned int group = group_of(map, read);

	if (likely(!group && read->op < MAP_LATEST)) {
		read_unpark(map, read);
		return;
	}
	if (read->op < MAP_LATEST)
		group_unpark(map, read);
	else if (read->op == MAP_LATEST)
		latest_unpark(map, read);
	else
		batch_unpark(map, read->batch);
	if (group)
		map_group(map, group)->parked_reads--;
	read_unlist(map, read);
}

struct map_request *first_reader(const struct map *map, const struct map_entry *entry)
{
	const struct list *readers = &entry->readers;

	if (list_empty(readers) && map->groups && entry->awaited)
		readers = &offer_of(map, __builtin_ctz(entry->awaited) + 1, entry)->readers;
	return list_first(readers, struct map_request, by_key);
}

/* The oldest parked reader that @entry would end, whether it names the key or would take any. */
static struct map_request *next_reader(const struct map *map, const struct map_entry *entry)
{
	struct map_request *named;
	struct rank_node *any;

	if (unlikely(map->groups))
		return groups_next_reader(map, entry);
	if (entry->state != ENTRY_READY)
		return NULL;
	named = list_first(&entry->readers, struct map_request, by_key);
	if (!map->counts.parked_any_reads)
		return named;
	any = mask_queue_first_within(&map->any_reads, entry->fields);
	return !any || (named && (int64_t)named->arrival < any->rank) ? named : read_at(any);
}

void reads_serve(struct map *map, struct map_entry *entry)
{
	struct map_request *read;

	while ((read = next_reader(map, entry)) && may_step(map)) {
		if (unlikely(map->extras & EXTRA_BATCHES) &&
		    batches_end_one_before(map, read, entry))
			continue;
		read_leave(map, read);
		request_complete(map, read, read_serve(map, entry, read, read->op));
	}
}

/* That happens if one failed for lack of memory, or was cancelled while the map was busy. */
void end_polling_read(struct map *map)
{
	struct map_request *newest = list_last(&map->reads, struct map_request, by_age);

	if (map->busy || !newest || !newest->nowait || newest->op >= MAP_LATEST)
		return;
	end_parked(map, newest, -EAGAIN);
	run_parked(map);
}

/* Returns 0 if the read was parked, even if its demand then served it at once. */
static int wait_for_key(struct map *map, struct map_request *read, struct map_entry *entry)
{
	struct map_request *put = NULL;
	int ret;

	if (unlikely(map_finished(map)) &&
	    !(read->any_key ? any_key_may_come(map, group_of(map, read), read->fields) :
			      key_may_come(map, entry)) &&
	    stream_has_ended(map))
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

static __hot_inline void read_one(struct map *map, struct map_request *read, unsigned int group)
{
	struct map_entry *entry =
		read->any_key ? next_ready(map, group, read->fields) : map_find(map, read->key);
	enum entry_state state = entry ? state_for(map, group, entry) : ENTRY_ABSENT;
	int ret;

	if (state == ENTRY_READY || (group && state == ENTRY_TAKEN)) {
		request_complete(map, read, serve(map, group, entry, read, read->op));
		run_parked_for_key(map, entry);
		run_parked(map);
		return;
	}
	ret = wait_for_key(map, read, entry);
	if (ret)
		request_complete(map, read, ret);
}

static __noinline void read_with_extras(struct map *map, struct map_request *read)
{
	if (unlikely(map->failure))
		request_complete(map, read, map->failure);
	else if (read->op == MAP_LATEST)
		latest_submit(map, read);
	else if (read->op > MAP_LATEST)
		batch_submit(map, read);
	else if (unlikely(read->key < map->floor) && !read->any_key)
		request_complete(map, read, MAP_STALE);
	else
		read_one(map, read, group_of(map, read));
}

void map_read(struct map *map, struct map_request *req)
{
	req->parked = false;
	if (likely(!map->extras && !map->failure && req->op < MAP_LATEST))
		read_one(map, req, MAP_PLAIN);
	else
		read_with_extras(map_seen_by(map, req->group), req);
}
