/*
 * What the engine's files share.
 *
 * Between calls, no parked request could go ahead unless the map is busy. To keep that true, each
 * operation makes its one change, calls run_parked_for_key() on the key that it touched, and then
 * run_parked(). Each loop on the way asks may_step(), and map_resume() takes up whichever stopped.
 */
#pragma once

#include <errno.h>

#include "map/steps.h"

/* entry.c: keys and their counts. */
void entry_set_state(struct map *map, struct map_entry *entry, enum entry_state state);
/* Takes over a put's values. */
void entry_store(struct map *map, struct map_entry *entry, struct map_request *put);
/* Sets the key's state from its fields and its copies in flight. */
void entry_update(struct map *map, struct map_entry *entry);
void entry_drop_fields(struct map *map, struct map_entry *entry, uint64_t fields);
/* Drops all that the key holds, in whatever state it is. Its parked requests stay. */
void entry_empty(struct map *map, struct map_entry *entry);

/* put.c: admission. */
void put_unpark(struct map *map, struct map_request *put);
/* Admits a parked put despite the bounds. Returns its entry, for run_parked_for_key(), or NULL. */
struct map_entry *put_force(struct map *map, struct map_request *put);
/* The parked put that is due next, or NULL. It may also make the map busy. */
struct map_request *put_next_due(struct map *map);
/* Call when the key's fields change, since that may change the put_kind of its parked puts. */
void puts_requeue(struct map *map, struct map_entry *entry);
/* Finds a parked put whose admission is sure to serve @read, which is not parked yet. */
struct map_request *put_sure_to_serve(struct map *map, const struct map_request *read,
				      const struct map_entry *entry);

/* read.c */
void reads_serve(struct map *map, struct map_entry *entry);
/* On a finished map, these fail the readers that nothing can serve any more. */
void reads_end_key(struct map *map, struct map_entry *entry);
void reads_end_any(struct map *map);
/* Fails a read that may not wait, if the puts that it was parked for have not served it. */
void end_polling_read(struct map *map);

/* lease.c */
int lease_grant(struct map *map, struct map_entry *entry, struct map_request *read);
/* For hash_walk_some(). The lease's key stays hidden. */
hash_visitor lease_void;

/* clear.c */
void clear_begin(struct map *map);
/* Goes through the phases before PHASE_ADMIT. */
void clear_continue(struct map *map);
/* During PHASE_KEEP_PARKED, empties @entry and moves it to the new table, unless it is there. */
void clear_keep(struct map *map, struct map_entry *entry);
/* True once all that was dropped has been freed. */
bool clear_free_dropped(struct map *map);

/* map.c: running the parked requests that can now go ahead. The first may free @entry. */
void run_parked_for_key(struct map *map, struct map_entry *entry);
void run_parked_slowly(struct map *map);

static inline void become_busy(struct map *map)
{
	map->busy = true;
	map->env->postpone(map);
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
	if (map->counts.parked_puts || unlikely(map_finished(map)))
		run_parked_slowly(map);
}

static inline void request_complete(struct map *map, struct map_request *req, int res)
{
	map->counts.done[req->op] += !res;
	map->env->ops->complete(map, req, res);
}
