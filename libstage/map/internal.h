/*
 * What the engine's files share.
 *
 * Between calls, no parked request could go ahead unless the map is busy. To keep that true, each
 * operation makes its one change, calls run_parked_for_key() on the key that it touched, and then
 * run_parked(). One that touches several keys calls run_later() on each instead. Each loop on the
 * way asks may_step(), and map_resume() takes up whichever stopped.
 *
 * pipeline/ has the options that a map may lack, and queues/ the engine's own containers.
 *
 * The keys that were set aside are a second struct map. The two are busy together, share one timer,
 * and show only their owner to the callbacks. Here a group is never MAP_DEAD: see group_of().
 */
#pragma once

#include <errno.h>

#include "map/extras.h"
#include "map/steps.h"

#define NEVER UINT64_MAX

/* Visits @owner and then the map of its keys that were set aside, declaring @each. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): @each is being declared. */
#define for_map_and_dead(each, owner) for (struct map *each = (owner); each; each = each->dead)

/* entry.c: keys and their counts. */
struct map_entry *entry_new(struct map *map, int64_t key);
/* Before an absent key gets its first fields. @born is 0 unless the key is coming back. */
void entry_begin(struct map *map, struct map_entry *entry, uint64_t born);
void entry_set_state(struct map *map, struct map_entry *entry, enum entry_state state);
/* Takes over a put's values. */
void entry_store(struct map *map, struct map_entry *entry, struct map_request *put);
/* Sets the state of a key that is not ready yet from its fields and its copies in flight. */
void entry_update(struct map *map, struct map_entry *entry);
/* Makes a key that has left its queue ready again, in its old position. */
void entry_requeue(struct map *map, unsigned int group, struct map_entry *entry);
void entry_add_missing(struct map_entry *entry, uint64_t fields);
void entry_drop_fields(struct map *map, struct map_entry *entry, uint64_t fields);
/* Drops all that a key with no lease and no copy holds. Its parked requests stay. */
void entry_empty(struct map *map, struct map_entry *entry);
void values_drop(struct map *map, struct map_value *values);

/* copy.c: puts whose values are on their way. */
void copy_begin(struct map *map, struct map_entry *entry, struct map_copy *copy, uint64_t fields);
void copies_forget(struct map *map, struct map_entry *entry);
void copies_forget_all(struct map *map);

/* put.c: admission. */
void put_unpark(struct map *map, struct map_request *put);
/* Admits a parked put despite the bounds. Returns its entry, for run_parked_for_key(), or NULL. */
struct map_entry *put_force(struct map *map, struct map_request *put);
/* The parked put that is due next, or NULL. It may also make the map busy. */
struct map_request *put_next_due(struct map *map);
/* Call when the key's fields change, since that may change the put_kind of its parked puts. */
void puts_requeue(struct map *map, struct map_entry *entry);

/* demand.c: finds a parked put whose admission is sure to serve @read, which is not parked yet. */
struct map_request *put_sure_to_serve(struct map *map, const struct map_request *read,
				      const struct map_entry *entry);

/* overflow.c */
void overflow_track(struct map *map, struct map_entry *entry);
/* Looks for a parked put that dropping keys would let in. False if there is none. */
bool overflow_begin(struct map *map);
/* Drops keys for that put, and admits it. */
void overflow_continue(struct map *map);

/* read.c */
/* Does @op, which is @read's or that of one key in a batch, on a key that is ready for @read. */
int read_serve(struct map *map, struct map_entry *entry, struct map_request *read, enum map_op op);
void reads_serve(struct map *map, struct map_entry *entry);
/* Like read_unpark(), for a read of any kind. */
void read_leave(struct map *map, struct map_request *read);
/* The oldest parked read that names the key, of the first handle that has one. */
struct map_request *first_reader(const struct map *map, const struct map_entry *entry);
/* Fails a read that may not wait, if the puts that it was parked for have not served it. */
void end_polling_read(struct map *map);

/* stream.c: the end of the stream. */
/* Whether a reader that nothing in the map can serve gets -EPIPE now. */
bool stream_has_ended(struct map *map);
/* Whether the map is finished, and has been given all the keys and fields that were waiting. */
bool stream_is_drained(const struct map *map);
/* Also, the displaced tuples that the end of the stream lets back have come. */
bool stream_is_complete(const struct map *map);
/* Whether a finished map may yet offer this key, or any key that has @fields. */
bool key_may_come(const struct map *map, const struct map_entry *entry);
bool any_key_may_come(const struct map *map, unsigned int group, uint64_t fields);
/* On a finished map, these fail the readers that nothing can serve any more. */
void stream_end_key(struct map *map, struct map_entry *entry);
void stream_end_others(struct map *map);
/* For when @recheck_at has come. */
void stream_recheck(struct map *map);

/* group.c: a key's offers, and the groups' readers of single keys. */
void offers_begin(struct map *map, struct map_entry *entry);
void offers_update(struct map *map, struct map_entry *entry);
void offers_end(struct map *map, struct map_entry *entry);
/* To ENTRY_READY or a later state. The offer changes queues, and keeps its rank. */
void offer_set_state(struct map *map, unsigned int group, struct map_entry *entry,
		     enum entry_state state);
/* The key leaves if no other group has yet to take it. */
void group_take(struct map *map, unsigned int group, struct map_entry *entry);
void group_park(struct map *map, struct map_request *read, struct map_entry *entry);
void group_unpark(struct map *map, struct map_request *read);
/* The oldest parked read, of any group or the plain handle, that @entry would end. */
struct map_request *groups_next_reader(const struct map *map, const struct map_entry *entry);

/* batch.c */
void batch_submit(struct map *map, struct map_request *read);
void batch_unpark(struct map *map, struct map_batch *batch);
/* Goes on with the batch that is being served, or puts back the keys that it left. */
void batch_continue(struct map *map);
/* Call after any change, since lingering starts anew whenever too few keys are ready. */
void batches_review(struct map *map);
/* Serves or fails the oldest batch that can end. False if there is none. */
bool batches_end_one(struct map *map);
/* Likewise, among those that came before @read, which @entry is about to serve. */
bool batches_end_one_before(struct map *map, const struct map_request *read,
			    struct map_entry *entry);
/* The most keys that one of the group's batches lacks. */
uint64_t batches_shortfall(const struct map *map, unsigned int group);

/* latest.c */
void latest_submit(struct map *map, struct map_request *read);
void latest_unpark(struct map *map, struct map_request *read);
void latest_serve(struct map *map, struct map_entry *entry);
void latest_end(struct map *map);

/* lease.c */
int lease_grant(struct map *map, struct map_entry *entry, struct map_request *read);
/* Frees the lease, and leaves its key hidden. */
void lease_end(struct map *map, struct map_lease *lease);
void leases_void(struct map *map, struct map_entry *entry);
/* For when the lease's timeout or its delay is over. */
void lease_expire(struct map *map, struct map_lease *lease);
/* Whether the key has a lease that has not ended. */
bool entry_is_held(const struct map *map, const struct map_entry *entry);

/* return.c: tuples that come back, or go to the dead map. */
struct returning {
	int64_t key;
	uint64_t fields; /* that have values */
	struct map_value *values;
	struct map_receipt receipt;
	/* Without groups, it holds the ready queue of its fields, so that returning cannot fail. */
	struct mask_group *alike;

	/* While it is displaced. */
	struct hash_node by_key; /* of the first in line */
	struct list line;	 /* a ring of those with this key */
	struct list link;
};

/* Takes over the tuple, unless there is no memory. Its key's parked requests have yet to be run. */
bool returning_take_in(struct map *map, struct returning *tuple);
/* False without memory, and then nothing has changed. */
bool set_aside(struct map *map, struct map_entry *entry);
/* Brings back the first tuple that waits for this key, if it can come. */
bool displaced_return_one(struct map *map, struct map_entry *entry);
void displaced_revisit(struct map *map);
void displaced_drop_all(struct map *map);

/* drop.c */
/* Drops a live key in any state. */
void entry_drop(struct map *map, struct map_entry *entry, enum map_exit way);
void floor_continue(struct map *map);

/* order.c: keeping the index. Besides these marks, bit 0 is group 1's, and so on. */
#define KEY_READY    BIT(STAGE_MAX_GROUPS)
#define KEY_MAY_COME BIT(STAGE_MAX_GROUPS + 1)
void index_track(struct map *map, const struct map_entry *entry);
void index_continue(struct map *map);
void index_give_up(struct map *map);

/* timer.c */
/* Completes the oldest incomplete key, if the end of the stream calls for that. */
bool join_at_end(struct map *map);
void timers_run(struct map *map);

/* clear.c */
void clear_begin(struct map *map);
/* Goes through the phases before PHASE_ADMIT. */
void clear_continue(struct map *map);
/* During PHASE_KEEP_PARKED, empties @entry and moves it to the new table, unless it is there. */
void clear_keep(struct map *map, struct map_entry *entry);
/* True once all that was dropped has been freed. */
bool clear_free_dropped(struct map *map);

/* run.c: running the parked requests that can now go ahead. The first two may free @entry. */
void run_parked_for_key_slowly(struct map *map, struct map_entry *entry);
void run_later(struct map *map, struct map_entry *entry);
/* Like run_later(), but @entry is sure to stay until then. */
void leave_unfinished(struct map *map, struct map_entry *entry);
void run_parked_slowly(struct map *map);
/* Ends a parked request. It may free the request's entry. */
void end_parked(struct map *map, struct map_request *req, int res);
/* Has each parked request look at the map again. */
void revisit_all(struct map *map);
/* Does all the work that is left, in @map and in its other half. */
void finish_change(struct map *map);

static inline void become_busy(struct map *map)
{
	for_map_and_dead(each, map->owner)
		each->busy = true;
	map->env->postpone(map->owner);
}

/* Whether one more step may be taken now. If not, the map is busy. */
static inline bool may_step(struct map *map)
{
	if (likely(!map->busy) && unlikely(!slice_step(map->env->slice)))
		become_busy(map);
	return !map->busy;
}

/* Returns a request to its own list. NULL once none is left, or the map is busy. */
static inline struct map_request *next_unvisited(struct map *map)
{
	struct map_request *req = list_first(&map->unvisited, struct map_request, by_age);

	if (!req || !may_step(map))
		return NULL;
	list_unlink(&req->by_age);
	list_add_tail(req->op == MAP_PUT ? &map->puts : &map->reads, &req->by_age);
	return req;
}

static inline void run_parked(struct map *map)
{
	if (map->counts.parked_puts || unlikely(map_finished(map) || map->extras & EXTRA_BATCHES))
		run_parked_slowly(map);
}

static inline void request_complete(struct map *map, struct map_request *req, int res)
{
	map->counts.done[req->op] += !res;
	map->env->ops->complete(map->owner, req, res);
}

static inline int deliver(struct map *map, struct map_request *read, const struct map_entry *entry)
{
	return map->env->ops->deliver(map->owner, read, entry);
}

static inline void value_drop(struct map *map, struct map_value *value)
{
	map->env->ops->drop(map->owner, value);
}

static inline struct map_request *read_at(struct rank_node *node)
{
	return node ? container_of(node, struct map_request, by_rank) : NULL;
}

static inline bool entry_is_complete(const struct map_entry *entry)
{
	return entry->state >= ENTRY_ARRIVING;
}

/* The key that a read of the next key would get. */
static inline struct map_entry *next_ready(const struct map *map, unsigned int group,
					   uint64_t fields)
{
	const struct rank_queue *queue =
		group ? &map_group(map, group)->ready : &map->ready.whole.queue;

	if (!group && unlikely(map->ready.others.count))
		return entry_at(map, group, mask_queue_first_covering(&map->ready, fields));
	return entry_at(map, group, rank_queue_first(queue));
}

/* Whether a parked reader of the key is waiting for puts. @entry may be NULL. */
static inline bool key_in_demand(const struct map *map, const struct map_entry *entry)
{
	if (!entry || entry_is_complete(entry))
		return false;
	if (unlikely(map->groups))
		for_each_group_in(id, entry->awaited)
			if (state_for(map, id, entry) <= ENTRY_INCOMPLETE)
				return true;
	return !list_empty(&entry->readers);
}

/* Brings the index and the overflow's queue up to date with the key. */
static inline void entry_track(struct map *map, struct map_entry *entry)
{
	if (likely(!(map->extras & (EXTRA_OVERFLOW | EXTRA_INDEX))))
		return;
	if (map->extras & EXTRA_OVERFLOW)
		overflow_track(map, entry);
	if (map->extras & EXTRA_INDEX)
		index_track(map, entry);
}

static inline bool entry_is_unused(const struct map_entry *entry)
{
	return entry->state == ENTRY_ABSENT && list_empty(&entry->readers) &&
	       list_empty(&entry->puts) && !entry->awaited && !entry->unfinished;
}

/* The last step of each change to a key. It frees an entry that nothing needs. */
static inline void entry_settle(struct map *map, struct map_entry *entry)
{
	entry_track(map, entry);
	if (entry_is_unused(entry))
		entry_free(map, entry);
}

/* It may free @entry. */
static __hot_inline void run_parked_for_key(struct map *map, struct map_entry *entry)
{
	if (map->counts.parked_reads || unlikely(map->extras || map->busy))
		run_parked_for_key_slowly(map, entry);
	else if (entry_is_unused(entry))
		entry_free(map, entry);
}

static inline uint64_t map_now(struct map *map)
{
	return map->env->now(map->owner);
}

/* Call before entry_stamp(). That adds 1, so the first key at this time is born exactly now. */
static inline void entry_sync_clock(struct map *map)
{
	map_env_tick(map->env, map_now(map) - 1);
}

/* Times are ranks in queues, so one that is too far off for that becomes the largest rank. */
static inline uint64_t time_after(uint64_t time, uint64_t span)
{
	return span > INT64_MAX - time ? INT64_MAX : time + span;
}

/* Makes sure of a call of timers_run() by @due. */
static inline void timer_at(struct map *map, uint64_t due)
{
	if (likely(due >= map->owner->timer_due))
		return;
	map->owner->timer_due = due;
	map->env->set_timer(map->owner, due);
}

/* Starts the ttl of a key that has just begun. */
static inline void expiry_start(struct map *map, struct map_entry *entry)
{
	uint64_t due = time_after(entry->born, map->config.ttl);

	rank_queue_add(&map->expiries, entry_part(entry, map->expiry_at), (int64_t)due);
	entry->queues |= IN_EXPIRIES;
	timer_at(map, due);
}

static inline void expiry_stop(struct map *map, struct map_entry *entry)
{
	rank_queue_del(&map->expiries, entry_part(entry, map->expiry_at));
	entry->queues &= ~IN_EXPIRIES;
}
