/*
 * What the engine's files share.
 *
 * Between calls, no parked request could go ahead. To keep that true, each operation makes its one
 * change, calls run_parked_for_key() on the key that it touched, and then run_parked().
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
/* The parked put that is due next, or NULL. */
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

/* lease.c */
int lease_grant(struct map *map, struct map_entry *entry, struct map_request *read);
void leases_void(struct map *map);

/* map.c: running the parked requests that can now go ahead. The first may free @entry. */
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
