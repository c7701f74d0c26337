/* Shorthand for examples on maps of numbers. Cases name their map `map` and their ring `ring`. */
#pragma once

#include "core/util.h"
#include "support/rig.h"

#define MAP(...) NUMBERS(self->rig.ctx, "m", __VA_ARGS__)
#define RING()	 ring_new(_metadata, self->rig.ctx, 16)
#define STATS()	 map_stats(_metadata, map)
#define SQE(tag) ring_sqe(_metadata, ring, tag)
#define PARKED() ring_expect_parked(_metadata, ring)

#define FIELD(index)	 OPTS(STAGE_FIELDS(index))
#define FIELD_NOW(index) OPTS(STAGE_FIELDS(index), .flags = STAGE_NOWAIT)
#define SOON		 OPTS(.deadline = stage_deadline(2 * STAGE_MSEC))
/* Both the tensors and their count. */
#define TENSORS(...) \
	(struct stage_tensor[]){ __VA_ARGS__ }, ARRAY_SIZE(((struct stage_tensor[]){ __VA_ARGS__ }))

/* A put of all fields that must go in at once. */
#define PUT(key, ...)		      ASSERT_OK(stage_put(map, key, TENSORS(__VA_ARGS__), NOWAIT))
#define PUT_FIELD(key, index, tensor) ASSERT_OK(stage_put(map, key, &(tensor), 1, FIELD_NOW(index)))
#define POP(key)		      number_pop(_metadata, map, key, NOWAIT)
#define POP_NEXT()		      next_key(_metadata, map)

static inline int64_t next_key(TH_CASE, struct stage_map *map)
{
	struct stage_tuple *tuple;
	int64_t key;

	ASSERT_OK(stage_popitem(map, NOWAIT, &tuple));
	key = tuple->key;
	stage_tuple_release(tuple);
	return key;
}
