/* What the three files that decide on puts share: put.c, demand.c and overflow.c. */
#pragma once

#include "map/internal.h"

/* Sets of enum put_kind. */
#define KIND(kind)     (1U << (kind))
#define ALL_KINDS      (KIND(NR_PUT_KINDS) - 1)
#define KINDS_BEGIN    (KIND(PUT_BEGINS) | KIND(PUT_WHOLE))
#define KINDS_COMPLETE (KIND(PUT_COMPLETES) | KIND(PUT_WHOLE))

/* @entry is that of the put's key or NULL, here and below. */
enum put_kind kind_of(const struct map *map, const struct map_request *put,
		      const struct map_entry *entry);
/* -EEXIST, -E2BIG or 0. */
int check_put(const struct map *map, const struct map_request *put, const struct map_entry *entry);
/* Whether @put would fit once all the keys were gone that an overflow may drop for it. */
bool overflow_makes_room(const struct map *map, const struct map_request *put,
			 const struct map_entry *entry);

unsigned int kinds_that_take_a_slot(const struct map *map);
unsigned int kinds_that_may_pass(const struct map *map);
/* The kinds that readers of the next key and batches let past the bounds. */
unsigned int kinds_in_demand(const struct map *map);

/* The oldest queued put of one of @kinds that has at most @space bytes. */
struct map_request *find_queued(struct map *map, unsigned int kinds, uint64_t space);
struct map_entry *find_auto_key(const struct map *map, int64_t *key);

static inline struct map_request *first_auto_put(const struct map *map)
{
	return list_first(&map->auto_puts, struct map_request, by_key);
}
