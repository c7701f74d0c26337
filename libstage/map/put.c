/* Puts: the bounds, and the queue of those that wait for room. Demand overrides both. */
#include "map/put.h"

/* @entry may be NULL, here and below. A put of a complete key waits as if the key were new. */
static uint64_t fields_so_far(const struct map_entry *entry)
{
	return entry && entry->state == ENTRY_INCOMPLETE ? entry->fields : 0;
}

enum put_kind kind_of(const struct map *map, const struct map_request *put,
		      const struct map_entry *entry)
{
	uint64_t held = fields_so_far(entry);

	return (held ? 0 : PUT_BEGINS) |
	       ((held | put->fields) == map->all_fields ? PUT_COMPLETES : 0);
}

int check_put(const struct map *map, const struct map_request *put, const struct map_entry *entry)
{
	uint64_t limit = map->config.memory_limit;

	if (entry && (entry_is_complete(entry) || entry->fields & put->fields))
		return -EEXIST;
	if (limit && put->bytes + (entry ? entry->bytes : 0) > limit)
		return -E2BIG;
	return 0;
}

unsigned int kinds_that_take_a_slot(const struct map *map)
{
	return map->groups ? KINDS_BEGIN : KINDS_COMPLETE;
}

static unsigned int kinds_within_capacity(const struct map *map)
{
	return map_has_slot(map) ? ALL_KINDS : ALL_KINDS & ~kinds_that_take_a_slot(map);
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
unsigned int kinds_that_may_pass(const struct map *map)
{
	return map->passes >= MAP_MAX_PASSES ? ALL_KINDS & ~KINDS_BEGIN : ALL_KINDS;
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
struct map_entry *find_auto_key(const struct map *map, int64_t *key)
{
	*key = map->auto_skip;
	return map_find(map, *key);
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
	if (unlikely(map->overflowing == put))
		map->overflowing = NULL;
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
	return !last || !entry_is_complete(last);
}

static void admit(struct map *map, struct map_request *put, struct map_entry *entry, bool passing)
{
	map->counts.overshoots += !fits(map, put, kind_of(map, put, entry));
	if (passing)
		count_pass(map, put->key);
	if (put->any_key)
		auto_key_given(map, put->key);
	if (entry->state == ENTRY_ABSENT && likely(!map->extras))
		entry_stamp(map, entry);
	else if (entry->state == ENTRY_ABSENT)
		entry_begin(map, entry, 0);
	entry_store(map, entry, put);
	if (put->copy)
		copy_begin(map, entry, put->copy, put->fields);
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

void map_admit(struct map *map, struct map_request *put)
{
	struct map_entry *entry;

	if (put->any_key && !map_prepare_append(map))
		return;
	entry = put_force(map, put);
	if (entry)
		run_parked_for_key(map, entry);
	run_parked(map);
}

struct map_request *find_queued(struct map *map, unsigned int kinds, uint64_t space)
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
	if (!put && first_auto_put(map) && key_in_demand(map, find_auto_key(map, &key)))
		put = first_auto_put(map);
	return put;
}

/* Whether the parked puts let a new one go first, if it fits. */
static bool may_pass(const struct map *map, const struct map_request *put, enum put_kind kind)
{
	return !map->counts.parked_puts || (KIND(kind) & kinds_that_may_pass(map) &&
					    !(put->in_order && map->config.memory_limit));
}

static bool may_enter(const struct map *map, const struct map_request *put,
		      const struct map_entry *entry)
{
	enum put_kind kind = kind_of(map, put, entry);

	if (put->any_key && first_auto_put(map))
		return false;
	if (fits(map, put, kind) && may_pass(map, put, kind))
		return true;
	return key_in_demand(map, entry) || KIND(kind) & kinds_in_demand(map);
}

/* The error of a put that the map's state or its floor refuses, or 0. */
static int check_stream(const struct map *map, int64_t key)
{
	if (map->failure)
		return map->failure;
	if (key < map->floor)
		return MAP_STALE;
	return map_finished(map) && !(map->groups && is_live(map, key)) ? -EPIPE : 0;
}

static int wait_for_room(struct map *map, struct map_request *put, struct map_entry *entry)
{
	bool overflows = unlikely(map->nr_victims) && !(put->any_key && first_auto_put(map)) &&
			 may_pass(map, put, kind_of(map, put, entry)) &&
			 overflow_makes_room(map, put, entry);

	if (put->nowait && !overflows)
		return -EAGAIN;
	if (put->any_key)
		entry = NULL;
	else if (!entry && !(entry = entry_new(map, put->key)))
		return -ENOMEM;
	park(map, put, entry);
	if (overflows) {
		map->overflowing = put;
		run_parked(map);
	}
	return 0;
}

static __hot_inline int try_put(struct map *map, struct map_request *put, bool forced)
{
	struct map_entry *entry;
	int ret;

	entry = put->any_key ? find_auto_key(map, &put->key) : map_find(map, put->key);
	if (unlikely(map->failure || map_finished(map) || put->key < map->floor)) {
		ret = check_stream(map, put->key);
		if (ret)
			return ret;
		/* It adds to a key, and nothing parks once the stream has ended. */
		forced = true;
	}
	ret = check_put(map, put, entry);
	if (unlikely(ret))
		return ret;
	if (!forced && !may_enter(map, put, entry))
		return wait_for_room(map, put, entry);

	entry = entry ?: entry_new(map, put->key);
	if (unlikely(!entry))
		return -ENOMEM;
	admit(map, put, entry, map->counts.parked_puts);
	run_parked_for_key(map, entry);
	run_parked(map);
	return 0;
}

static __hot_inline void submit(struct map *map, struct map_request *put, bool forced)
{
	int ret;

	put->parked = false;
	ret = try_put(map, put, forced);
	if (unlikely(ret))
		request_complete(map, put, ret);
}

void map_put(struct map *map, struct map_request *req)
{
	submit(map, req, false);
}

void map_put_forced(struct map *map, struct map_request *req)
{
	submit(map, req, true);
}
