/*
 * Tuples that enter a map without a put: undone pops, and keys that are set aside.
 *
 * Neither can be refused. If its key is in use, such a tuple is *displaced*: it waits in line, out
 * of the bounds, until the key has left or it can rejoin the fields that it was popped from.
 */
#include "map/internal.h"

static unsigned int group_for(const struct map *map, const struct returning *tuple)
{
	return group_of(map, &tuple->receipt);
}

/* Whether the live key is the tuple that the pop took its fields from. */
static bool can_rejoin(const struct map *map, const struct map_entry *entry,
		       const struct returning *tuple)
{
	const struct map_receipt *receipt = &tuple->receipt;

	if (receipt->born && receipt->born != entry->born)
		return false;
	if (map->groups)
		return state_for(map, receipt->group, entry) == ENTRY_TAKEN;
	if (entry->state != ENTRY_READY || entry->fields & (tuple->fields | receipt->missing))
		return false;
	/* Without a time of birth, only a rank can tell tuples apart. */
	return receipt->born || map->config.flags & STAGE_MAP_ORDERED || receipt->rank < 0 ||
	       entry->by_rank.rank < 0 || entry->by_rank.rank == receipt->rank;
}

/* A group's pop leaves the values in the map, unless it was the last. */
static void store(struct map *map, struct map_entry *entry, struct returning *tuple)
{
	entry_add_missing(entry, (tuple->fields | tuple->receipt.missing) & ~entry->fields);
	for_each_bit(field, tuple->fields) {
		struct map_value *value = tuple->values;

		tuple->values = value->next;
		if (entry->values[field]) {
			value_drop(map, value);
			continue;
		}
		entry->values[field] = value;
		entry->bytes += value->nbytes;
		map->counts.bytes += value->nbytes;
	}
	raise_peak(&map->counts.peak_bytes, map->counts.bytes);
}

static void restore_place(struct map *map, struct map_entry *entry, const struct returning *tuple)
{
	unsigned int group = group_for(map, tuple);

	place_for(map, group, entry)->by_rank.rank =
		map->config.flags & STAGE_MAP_ORDERED ? tuple->key : tuple->receipt.rank;
	*deliveries_for(map, group, entry) = tuple->receipt.deliveries;
	entry_requeue(map, group, entry);
}

static bool rejoin(struct map *map, struct map_entry *entry, struct returning *tuple)
{
	struct mask_group *alike;

	if (!tuple->alike) {
		store(map, entry, tuple);
		restore_place(map, entry, tuple);
	} else {
		if (!mask_group_join(&map->ready, entry->fields | group_mask(tuple->alike)))
			return false;
		alike = mask_group_of(&map->ready, entry->fields);
		rank_queue_del(&alike->queue, &entry->by_rank);
		mask_group_leave(&map->ready, alike);
		store(map, entry, tuple);
		entry_requeue(map, MAP_PLAIN, entry);
	}
	map->counts.partial_takes -= !!map->counts.partial_takes;
	return true;
}

static bool has_expired(struct map *map, uint64_t born)
{
	return map->config.ttl && born && time_after(born, map->config.ttl) <= map_now(map);
}

static void enter(struct map *map, struct map_entry *entry, struct returning *tuple)
{
	if (tuple->key < map->floor || has_expired(map, tuple->receipt.born)) {
		map->counts.left[tuple->key < map->floor ? MAP_BELOW_FLOOR : MAP_EXPIRED]++;
		values_drop(map, tuple->values);
		return;
	}
	entry_begin(map, entry, tuple->receipt.born);
	store(map, entry, tuple);
	if (!tuple->alike) {
		entry_add_missing(entry, map->all_fields & ~entry->fields);
		entry_set_state(map, entry, ENTRY_READY);
		for_each_group(id, map)
			offer_set_state(map, id, entry, ENTRY_TAKEN);
	} else {
		tuple->alike->users++;
	}
	restore_place(map, entry, tuple);
}

/* The end of the stream has left such a key unreadable, and it would never leave. */
static bool is_stranded(const struct map *map, const struct map_entry *entry)
{
	return entry->state == ENTRY_INCOMPLETE && !entry->nr_copies && stream_is_drained(map) &&
	       !key_may_come(map, entry);
}

static bool can_return(const struct map *map, const struct map_entry *entry,
		       const struct returning *tuple)
{
	return entry->state == ENTRY_ABSENT || is_stranded(map, entry) ||
	       can_rejoin(map, entry, tuple);
}

/* After can_return(). False without memory, which can happen only while the key is in use. */
static bool put_back(struct map *map, struct map_entry *entry, struct returning *tuple)
{
	if (is_stranded(map, entry))
		entry_drop(map, entry, MAP_DROPPED);
	if (entry->state != ENTRY_ABSENT)
		return rejoin(map, entry, tuple);
	enter(map, entry, tuple);
	return true;
}

static void release_queue(struct map *map, const struct returning *tuple)
{
	if (!tuple->alike)
		return;
	tuple->alike->hidden--;
	mask_group_leave(&map->ready, tuple->alike);
}

static struct returning *first_in_line(const struct map *map, int64_t key)
{
	struct hash_node *node = hash_find(&map->displaced, key);

	return node ? container_of(node, struct returning, by_key) : NULL;
}

static struct returning *in_line(struct list *link)
{
	return container_of(link, struct returning, line);
}

static void count_displaced(struct map *map, const struct returning *tuple, uint64_t step)
{
	map->counts.displaced += step;
	if (map->groups)
		map_group(map, tuple->receipt.group)->displaced += step;
	map->extras &= ~EXTRA_DISPLACED;
	map->extras |= map->counts.displaced ? EXTRA_DISPLACED : 0;
}

/* How far back in the line to look for other fields of the same tuple. */
#define KIN_DISTANCE (2 * STAGE_MAX_FIELDS)

/* Parts of one tuple stand together, so that they come back as one. */
static struct list *place_in_line(struct returning *first, const struct returning *tuple)
{
	struct returning *other = in_line(first->line.prev);

	for (int i = 0; i < KIN_DISTANCE && tuple->receipt.born; i++) {
		if (other->receipt.born == tuple->receipt.born)
			return &other->line;
		if (other == first)
			break;
		other = in_line(other->line.prev);
	}
	return first->line.prev;
}

static bool displace(struct map *map, const struct returning *given)
{
	struct returning *tuple = recycler_alloc(map->env->records, sizeof(*tuple));
	struct returning *first = first_in_line(map, given->key);

	if (!tuple)
		return false;
	*tuple = *given;
	list_init(&tuple->line);
	if (first)
		list_add_head(place_in_line(first, tuple), &tuple->line);
	else
		hash_add(&map->displaced, &tuple->by_key, tuple->key);
	list_add_tail(&map->all_displaced, &tuple->link);
	count_displaced(map, tuple, 1);
	return true;
}

static void free_first_in_line(struct map *map, struct returning *tuple)
{
	hash_del(&map->displaced, &tuple->by_key);
	if (!list_empty(&tuple->line))
		hash_add(&map->displaced, &in_line(tuple->line.next)->by_key, tuple->key);
	list_unlink(&tuple->line);
	list_unlink(&tuple->link);
	count_displaced(map, tuple, -1);
	release_queue(map, tuple);
	recycler_free(map->env->records, tuple, sizeof(*tuple));
}

bool displaced_return_one(struct map *map, struct map_entry *entry)
{
	struct returning *tuple = first_in_line(map, entry_key(entry));

	if (!tuple || !can_return(map, entry, tuple) || !may_step(map) ||
	    !put_back(map, entry, tuple))
		return false;
	free_first_in_line(map, tuple);
	return true;
}

void displaced_revisit(struct map *map)
{
	struct returning *tuple;

	while ((tuple = list_first(&map->unvisited_displaced, struct returning, link)) &&
	       may_step(map)) {
		list_unlink(&tuple->link);
		list_add_tail(&map->all_displaced, &tuple->link);
		run_parked_for_key(map, map_find(map, tuple->key));
	}
}

void displaced_drop_all(struct map *map)
{
	struct returning *tuple;

	while ((tuple = list_first(&map->all_displaced, struct returning, link)) && may_step(map)) {
		tuple = first_in_line(map, tuple->key);
		values_drop(map, tuple->values);
		map->counts.left[MAP_CLEARED]++;
		free_first_in_line(map, tuple);
	}
}

bool returning_take_in(struct map *map, struct returning *tuple)
{
	struct map_entry *entry;

	if (!map->groups) {
		tuple->alike = mask_group_join(&map->ready, tuple->fields | tuple->receipt.missing);
		if (!tuple->alike)
			return false;
		tuple->alike->hidden++;
	}
	entry = map_find(map, tuple->key) ?: entry_new(map, tuple->key);
	if (entry) {
		bool is_next = entry->state != ENTRY_ABSENT || !first_in_line(map, tuple->key);
		bool back = is_next && can_return(map, entry, tuple) && put_back(map, entry, tuple);
		bool taken = back || displace(map, tuple);

		leave_unfinished(map, entry);
		entry_track(map, entry);
		if (back || !taken)
			release_queue(map, tuple);
		return taken;
	}
	release_queue(map, tuple);
	return false;
}

int map_undo_pop(struct map *map, struct map_request *put, const struct map_receipt *receipt)
{
	struct returning tuple = { put->key, put->fields, put->values, *receipt };
	bool taken;

	map = map_seen_by(map, receipt->group);
	if (map->busy)
		return -EBUSY;
	taken = returning_take_in(map, &tuple);
	if (taken) {
		put->values = NULL;
		map->counts.done[MAP_POP] -= !!map->counts.done[MAP_POP];
		if (map->groups)
			map_group(map, receipt->group)->taken -=
				!!map_group(map, receipt->group)->taken;
	}
	finish_change(map);
	return taken ? 0 : -ENOMEM;
}

bool set_aside(struct map *map, struct map_entry *entry)
{
	struct map *dead = map->dead;
	struct returning tuple = { entry_key(entry) };
	struct map_value **link = &tuple.values;
	uint64_t bytes = 0;

	tuple.fields = entry->fields & ~map_missing(entry, entry->fields);
	if (map->groups)
		tuple.fields &= ~offers_of(map, entry)->copying;
	for_each_bit(field, tuple.fields) {
		*link = entry->values[field];
		bytes += (*link)->nbytes;
		link = &(*link)->next;
	}
	*link = NULL;
	tuple.receipt = (struct map_receipt){ (int64_t)dead->clock++, entry->born,
					      map->all_fields & ~tuple.fields,
					      .deliveries = map->config.max_deliveries };
	if (!returning_take_in(dead, &tuple))
		return false;
	/* The addition may have moved keys that a walk of the table has yet to reach. */
	dead->index_cursor = 0;
	entry_add_missing(entry, tuple.fields);
	entry->bytes -= bytes;
	map->counts.bytes -= bytes;
	entry_drop(map, entry, MAP_SET_ASIDE);
	return true;
}
