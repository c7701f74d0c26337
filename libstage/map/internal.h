/*
 * What the engine's files share.
 *
 * Between calls a map is settled: no parked request could go ahead. So each operation makes its
 * one change, settles the key that it touched, and then the map.
 */
#ifndef MAP_INTERNAL_H
#define MAP_INTERNAL_H

#include <errno.h>

#include "map/steps.h"

/* entry.c: keys and their counts. */
void entry_set_state(struct map *map, struct map_entry *entry, enum entry_state state);
/* Takes over a put's values. */
void entry_store(struct map *map, struct map_entry *entry, struct map_request *put);
/* Makes the key ready if it has all fields and no copy in flight, or says what it lacks. */
void entry_update(struct map *map, struct map_entry *entry);
void entry_drop_fields(struct map *map, struct map_entry *entry, uint64_t fields);
/* Drops all that the key holds, in whatever state it is. Its parked requests stay. */
void entry_empty(struct map *map, struct map_entry *entry);

/* put.c: admission. */
void put_unpark(struct map *map, struct map_request *put);
/* Admits a parked put whatever the bounds say. Returns its entry, to be settled, or NULL. */
struct map_entry *put_force(struct map *map, struct map_request *put);
/* The parked put that is due next, or NULL. */
struct map_request *put_next_due(struct map *map);
/* Call when what the key's parked puts would do to it has changed. */
void puts_requeue(struct map *map, struct map_entry *entry);
/* A parked put to admit, after which a reader that is not parked yet is sure to be served. */
struct map_request *put_sure_to_serve(struct map *map, const struct map_request *read,
				      const struct map_entry *entry);

/* read.c */
void reads_serve(struct map *map, struct map_entry *entry);
/* On a finished map, these fail the readers that nothing can serve any more. */
void reads_end_key(struct map *map, struct map_entry *entry);
void reads_end_any(struct map *map);

/* lease.c */
int lease_grant(struct map *map, struct map_entry *entry, struct map_request *read);
void leases_void(struct map *map);

/* map.c. Settling a key may free its entry. */
void run_parked_for_key(struct map *map, struct map_entry *entry);
void run_parked_slowly(struct map *map);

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

#endif
