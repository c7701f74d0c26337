/*
 * A fixture whose cases see self->rig.ctx. They run on a hosted and on a connected context or,
 * built with OVER_NETWORK, over each carrier.
 */
#pragma once

#ifdef OVER_NETWORK
#include "net/pair.h"

#define FIXTURE_ANYWHERE(name)                                               \
	FIXTURE(name)                                                        \
	{                                                                    \
		struct pair pair;                                            \
		struct rig rig;                                              \
	};                                                                   \
	ON_EACH_CARRIER(name);                                               \
	FIXTURE_SETUP(name)                                                  \
	{                                                                    \
		pair_begin(_metadata, &self->pair, variant->scheme);         \
		pair_host(_metadata, &self->pair, NULL);                     \
		self->pair.ctx = pair_connect(_metadata, &self->pair, NULL); \
		self->rig.ctx = self->pair.ctx;                              \
	}                                                                    \
	FIXTURE_TEARDOWN(name)                                               \
	{                                                                    \
		pair_end(_metadata, &self->pair);                            \
	}                                                                    \
	FIXTURE_VARIANT(name)
#define SHARES_MEMORY false
#else
#include "core/util.h"
#include "support/rig.h"

#define FIXTURE_ANYWHERE(name) RIG_FIXTURE(name)
#define SHARES_MEMORY	       true
#endif

#define TERMS(...)   (&(struct stage_batch_terms){ __VA_ARGS__ })
#define WITHIN(time) OPTS(.deadline = stage_deadline(time))
#define GROUPS(...)                                            \
	.groups = (const struct stage_group[]){ __VA_ARGS__ }, \
	.nr_groups = ARRAY_SIZE(((const struct stage_group[]){ __VA_ARGS__ }))

static inline struct stage_map *group_open(TH_CASE, struct stage_map *map, const char *name)
{
	struct stage_map *group = NULL;

	ASSERT_OK(name ? stage_map_group(map, name, &group) : stage_map_dead(map, &group));
	return group;
}

#define GROUP(map, name) group_open(_metadata, map, name)
#define DEAD(map)	 group_open(_metadata, map, NULL)

/* Pops the next key, and returns it. */
static inline int64_t next_key(TH_CASE, struct stage_map *map)
{
	struct stage_tuple *tuple = NULL;
	int64_t key;

	ASSERT_OK(stage_popitem(map, NULL, &tuple));
	key = tuple->key;
	stage_tuple_release(tuple);
	return key;
}

#define NEXT_KEY(map) next_key(_metadata, map)

/* Gives up the ring's only request, which is tagged 1, once it has completed. */
static inline void give_up_completed(TH_CASE, struct stage_ring *ring)
{
	int ended = 0;

	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	ASSERT_EQ(0, stage_ring_give_up(ring, 1, 2));
	for (int i = 0; i < 2; i++) {
		struct stage_cqe cqe = ring_reap(_metadata, ring);

		ended += cqe.user_data == 1 && cqe.res == -ECANCELED;
	}
	EXPECT_EQ(1, ended);
}
