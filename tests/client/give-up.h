/* What the tests of requests that are given up share. Each key holds its own number. */
#pragma once

#include "support/process.h"

static inline void put_keys(TH_CASE, struct stage_map *map, const int64_t *keys, size_t nr)
{
	for (size_t i = 0; i < nr; i++)
		ASSERT_OK(stage_put(map, keys[i], &NUMBER(keys[i]), 1, NULL));
}

/* Takes all that is in the map. */
static inline void expect_keys(TH_CASE, struct stage_map *map, const int64_t *keys, size_t nr)
{
	struct stage_tuple *tuple;

	for (size_t i = 0; i < nr; i++) {
		ASSERT_OK(stage_popitem(map, NULL, &tuple));
		EXPECT_EQ(keys[i], tuple->key);
		EXPECT_EQ(keys[i], number_at(tuple, 0));
		stage_tuple_release(tuple);
	}
	EXPECT_EQ(0, stage_size(map));
}

#define KEYS(...)	      (const int64_t[]){ __VA_ARGS__ }, sizeof((int64_t[]){ __VA_ARGS__ }) / 8
#define PUT_KEYS(map, ...)    put_keys(_metadata, map, KEYS(__VA_ARGS__))
#define EXPECT_KEYS(map, ...) expect_keys(_metadata, map, KEYS(__VA_ARGS__))

static inline struct stage_ring *ring_open(TH_CASE, struct stage_ctx *ctx, unsigned int entries)
{
	struct stage_ring *ring = NULL;

	ASSERT_OK(stage_ring_new_opts(ctx, entries, OPTS(.deadline = UINT64_MAX), &ring));
	return ring;
}
