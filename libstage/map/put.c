/* Puts: the bounds, the queue of those that wait for room, and the demand that overrides both. */
#include "map/internal.h"

#define KIND(kind)     (1U << (kind))
#define ALL_KINDS      (KIND(NR_PUT_KINDS) - 1)
#define KINDS_BEGIN    (KIND(PUT_BEGINS) | KIND(PUT_WHOLE))
#define KINDS_COMPLETE (KIND(PUT_COMPLETES) | KIND(PUT_WHOLE))

/* @entry may be NULL, here and below. A put of a complete key waits as if the key were new. */
static uint64_t fields_so_far(const struct map_entry *entry)
{
	return entry && entry->state == ENTRY_INCOMPLETE ? entry->fields : 0;
}

static enum put_kind kind_of(const struct map *map, const struct map_request *put,
			     const struct map_entry *entry)
{
	uint64_t held = fields_so_far(entry);

	return (held ? 0 : PUT_BEGINS) |
	       ((held | put->fields) == map->all_fields ? PUT_COMPLETES : 0);
}

static int check_put(const struct map *map, const struct map_request *put,
		     const struct map_entry *entry)
{
	uint64_t limit = map->config.memory_limit;

	if (entry && (entry_has_slot(entry) || entry->fields & put->fields))
		return -EEXIST;
	if (limit && put->bytes + (entry ? entry->bytes : 0) > limit)
		return -E2BIG;
	return 0;
}

static unsigned int kinds_within_capacity(const struct map *map)
{
	return map_has_slot(map) ? ALL_KINDS : ALL_KINDS & ~KINDS_COMPLETE;
}

bool map_put_lacks_slot(const struct map *map, const struct map_request *put,
			const struct map_entry *entry)
{
	return !(KIND(kind_of(map, put, entry)) & kinds_within_capacity(map));
}

static bool fits(const struct map *map, const struct map_request *put, enum put_kind kind)
{
	return KIND(kind) & kinds_within_capacity(map) && put->bytes <= map_room(map);
}

/* While a put starves, only puts that add to a key may pass: it may need that key to leave. */
static unsigned int kinds_that_may_pass(const struct map *map)
{
	return map->passes >= MAP_MAX_PASSES ? ALL_KINDS & ~KINDS_BEGIN : ALL_KINDS;
}

static unsigned int kinds_in_demand(const struct map *map)
{
	bool unserved = map->counts.parked_any_reads > map->counts.arriving;

	return unserved ? ALL_KINDS & ~KIND(PUT_BEGINS) : 0;
}

static bool key_in_demand(const struct map_entry *entry)
{
	return entry && !list_empty(&entry->readers);
}

static bool is_live(const struct map *map, int64_t key)
{
	const struct map_entry *entry = map_find(map, key);

	return entry && entry->state != ENTRY_ABSENT;
}

bool map_prepare_append(struct map *map)
{
	for (; is_live(map, map->auto_skip); map->auto_skip++)
		if (!slice_step(map->env->slice))
			return false;
	return true;
}

/*
 * Finds the key that an automatic put would get now, and its entry if it has one. Since
 * map_prepare_append(), no key has been admitted.
 */
static struct map_entry *find_auto_key(const struct map *map, int64_t *key)
{
	*key = map->auto_skip;
	return map_find(map, *key);
}

static struct map_request *first_auto_put(const struct map *map)
{
	return list_first(&map->auto_puts, struct map_request, by_key);
}

/* The room that @put needs in order to pass a parked put. */
static uint64_t room_to_pass(const struct map_request *put)
{
	return put->in_order ? UINT64_MAX : put->bytes;
}

static void enqueue(struct map *map, struct map_request *put)
{
	put->kind = kind_of(map, put, put->entry);
	fit_queue_add(&map->queued[put->kind], &put->by_size, put->arrival, room_to_pass(put));
}

/* The oldest of the key's parked puts that is not queued, if there is a place for it. */
static struct map_request *next_to_queue(struct map *map, const struct map_entry *entry)
{
	struct map_request *put;
	unsigned int nr = 0;

	list_for_each(put, &entry->puts, by_key)
		if (put->kind == PUT_UNQUEUED || ++nr == MAP_QUEUED_PER_KEY)
			break;
	slice_spend(map->env->slice, nr / 8);
	return put && put->kind == PUT_UNQUEUED ? put : NULL;
}

/* Queues the put, if any, that has moved up among those of @entry, or else among the appends. */
static void move_up(struct map *map, const struct map_entry *entry)
{
	struct map_request *put = entry ? next_to_queue(map, entry) : first_auto_put(map);

	if (put && put->kind == PUT_UNQUEUED)
		enqueue(map, put);
}

static void park(struct map *map, struct map_request *put, struct map_entry *entry)
{
	put->parked = true;
	put->arrival = map->clock++;
	put->entry = entry;
	put->kind = PUT_UNQUEUED;
	map->counts.parked_puts++;
	map->counts.parked_bytes += put->bytes;
	list_add_tail(&map->puts, &put->by_age);
	list_add_tail(entry ? &entry->puts : &map->auto_puts, &put->by_key);
	move_up(map, entry);
}

void put_unpark(struct map *map, struct map_request *put)
{
	if (map->puts.next == &put->by_age)
		map->passes = 0;
	put->parked = false;
	map->counts.parked_puts--;
	map->counts.parked_bytes -= put->bytes;
	list_del(&put->by_age);
	list_del(&put->by_key);
	if (put->kind != PUT_UNQUEUED)
		fit_queue_del(&map->queued[put->kind], &put->by_size);
	move_up(map, put->entry);
}

void puts_requeue(struct map *map, struct map_entry *entry)
{
	struct map_request *put;

	list_for_each(put, &entry->puts, by_key) {
		if (put->kind == PUT_UNQUEUED)
			break;
		slice_spend(map->env->slice, 1);
		if (put->kind == kind_of(map, put, entry))
			continue;
		fit_queue_del(&map->queued[put->kind], &put->by_size);
		enqueue(map, put);
	}
}

/*
 * Past MAP_MAX_PASSES, a pass counts only while the key of an earlier one is still in the map. Keys
 * that leave before the next comes are not what keeps the oldest put out.
 */
static void count_pass(struct map *map, int64_t key)
{
	if (map->passes < MAP_MAX_PASSES) {
		map->passes++;
		map->passer = key;
	} else if (!is_live(map, map->passer)) {
		map->passer = key;
	} else if (key != map->passer && map->passes < MAP_STARVED) {
		map->passes++;
	}
}

/* Only one such key is in the map at a time, so the bounds still hold back what nobody takes. */
static bool oldest_has_starved(const struct map *map)
{
	const struct map_entry *last;

	if (likely(map->passes < MAP_STARVED))
		return false;
	last = map->any_starved ? map_find(map, map->starved_key) : NULL;
	return !last || !entry_has_slot(last);
}

static void admit(struct map *map, struct map_request *put, struct map_entry *entry, bool passing)
{
	map->counts.overshoots += !fits(map, put, kind_of(map, put, entry));
	if (passing)
		count_pass(map, put->key);
	if (put->any_key)
		auto_key_given(map, put->key);
	entry_store(map, entry, put);
	if (put->copy) {
		*put->copy = (struct map_copy){ entry, put->fields };
		list_add_tail(&map->copies, &put->copy->link);
		entry->nr_copies++;
	}
	entry_update(map, entry);
	request_complete(map, put, 0);
}

struct map_entry *put_force(struct map *map, struct map_request *put)
{
	bool passing = map->puts.next != &put->by_age;
	bool starved = !passing && oldest_has_starved(map);
	struct map_entry *entry = put->entry;
	int ret;

	put_unpark(map, put);
	if (put->any_key)
		entry = find_auto_key(map, &put->key) ?: entry_new(map, put->key);
	if (unlikely(starved)) {
		map->any_starved = true;
		map->starved_key = put->key;
	}
	ret = entry ? check_put(map, put, entry) : -ENOMEM;
	if (ret)
		request_complete(map, put, ret);
	else
		admit(map, put, entry, passing);
	return entry;
}

static struct map_request *find_queued(struct map *map, unsigned int kinds, uint64_t space)
{
	struct fit_node *oldest = NULL;

	for_each_bit(kind, kinds)
		if (!fit_queue_empty(&map->queued[kind]))
			oldest = fit_older(oldest, fit_queue_find(&map->queued[kind], space));
	return oldest ? container_of(oldest, struct map_request, by_size) : NULL;
}

/* Ignores the readers of named keys, whose puts run_parked_for_key() admits. */
struct map_request *put_next_due(struct map *map)
{
	struct map_request *put = list_first(&map->puts, struct map_request, by_age);
	int64_t key;

	if (first_auto_put(map) && !map_prepare_append(map)) {
		become_busy(map);
		return NULL;
	}
	if (!put || map_finished(map) || fits(map, put, put->kind) || oldest_has_starved(map))
		return put;
	put = find_queued(map, kinds_within_capacity(map) & kinds_that_may_pass(map),
			  map_room(map));
	if (put || !map->counts.parked_reads)
		return put;
	put = find_queued(map, kinds_in_demand(map), UINT64_MAX);
	if (!put && first_auto_put(map) && key_in_demand(find_auto_key(map, &key)))
		put = first_auto_put(map);
	return put;
}

/* What the key would hold after its parked puts, leaving out those that would be refused. */
static uint64_t fields_promised(const struct map *map, const struct map_entry *entry)
{
	uint64_t limit = map->config.memory_limit ?: UINT64_MAX;
	uint64_t fields = entry->fields, bytes = entry->bytes;
	struct map_request *put;

	list_for_each(put, &entry->puts, by_key) {
		slice_spend(map->env->slice, 1);
		if (put->copy)
			return 0;
		if (fields & put->fields || bytes + put->bytes > limit)
			continue;
		fields |= put->fields;
		bytes += put->bytes;
		if (fields == map->all_fields)
			break;
	}
	return fields;
}

struct map_request *put_sure_to_serve(struct map *map, const struct map_request *read,
				      const struct map_entry *entry)
{
	struct map_request *put;
	int64_t key;

	/* Give up if a popitem is parked: it came first, and would take the key. */
	if (!map->counts.parked_puts || map->counts.parked_any_reads ||
	    (entry && entry_has_slot(entry)))
		return NULL;
	if (read->any_key) {
		put = find_queued(map, KINDS_COMPLETE, UINT64_MAX);
		return put && !put->copy && !check_put(map, put, put->entry) ? put : NULL;
	}
	if (entry && (entry->fields || !list_empty(&entry->puts)))
		return fields_promised(map, entry) == map->all_fields ?
			       list_first(&entry->puts, struct map_request, by_key) :
			       NULL;
	put = first_auto_put(map);
	if (!put || put->copy || put->fields != map->all_fields)
		return NULL;
	find_auto_key(map, &key);
	return key == read->key ? put : NULL;
}

static bool may_enter(const struct map *map, const struct map_request *put,
		      const struct map_entry *entry)
{
	enum put_kind kind = kind_of(map, put, entry);

	if (put->any_key && first_auto_put(map))
		return false;
	if (fits(map, put, kind) && KIND(kind) & kinds_that_may_pass(map) &&
	    (!map->counts.parked_puts || room_to_pass(put) <= map_room(map)))
		return true;
	return key_in_demand(entry) || KIND(kind) & kinds_in_demand(map);
}

static int try_put(struct map *map, struct map_request *put)
{
	struct map_entry *entry;
	bool enters;
	int ret;

	if (unlikely(map->failure || map_finished(map)))
		return map->failure ?: -EPIPE;
	entry = put->any_key ? find_auto_key(map, &put->key) : map_find(map, put->key);
	ret = check_put(map, put, entry);
	if (unlikely(ret))
		return ret;
	enters = may_enter(map, put, entry);
	if (!enters && put->nowait)
		return -EAGAIN;
	if (!enters && put->any_key) {
		park(map, put, NULL);
		return 0;
	}

	entry = entry ?: entry_new(map, put->key);
	if (unlikely(!entry))
		return -ENOMEM;
	if (!enters) {
		park(map, put, entry);
		return 0;
	}
	admit(map, put, entry, map->counts.parked_puts);
	run_parked_for_key(map, entry);
	run_parked(map);
	return 0;
}

void map_put(struct map *map, struct map_request *req)
{
	int ret;

	req->parked = false;
	ret = try_put(map, req);
	if (unlikely(ret))
		request_complete(map, req, ret);
}
