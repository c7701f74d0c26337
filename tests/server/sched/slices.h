/*
 * A server whose thread is stopped. Each case does that thread's job by hand, and counts what every
 * slice achieves.
 */
#pragma once

#include "client/ring/ring.h"
#include "map/staging.h"
#include "server/maps.h"
#include "server/ring/ring.h"
#include "server/sched/lock.h"
#include "server/sched/thread.h"

#define CROWD (10 * SLICE_STEPS)
/* A step may take a few keys or requests with it. */
#define MOST (SLICE_STEPS + 128)

FIXTURE(slices)
{
	struct rig rig;
	struct server *server;
	struct stage_ring *crowd, *ring;
};

FIXTURE_SETUP(slices)
{
	rig_open(_metadata, &self->rig, false, NULL);
	self->server = self->rig.ctx->conn->server;
	self->crowd = ring_new(_metadata, self->rig.ctx, CROWD + 1);
	self->ring = RING();
	server_thread_stop(self->server);
}

FIXTURE_TEARDOWN(slices)
{
	rig_close(_metadata, &self->rig);
}

#define SLICES	    FIXTURE_DATA(slices) *self
#define MEMBER(tag) ring_sqe(_metadata, self->crowd, tag)
#define NEXT(tag)   ring_sqe(_metadata, self->ring, tag)
#define ENDED	    (self->crowd->server_ring->completed)

static inline void expect_crowd(TH_CASE, SLICES, int res)
{
	for (int i = 0; i < CROWD; i++)
		ASSERT_EQ(res, ring_reap(_metadata, self->crowd).res);
}

static inline void fill(TH_CASE, struct stage_map *map)
{
	for (int key = 0; key < CROWD; key++)
		PUT(key, NUMBER(key));
}

static inline bool run_slice(SLICES)
{
	bool more;

	server_lock(self->server);
	more = chores_run(self->server);
	server_unlock(self->server);
	return more;
}

static inline void park_pops(TH_CASE, SLICES, struct stage_map *map, const struct stage_opts *opts)
{
	for (int i = 0; i < CROWD; i++)
		ASSERT_OK(i % 2 ? stage_prep_popitem(MEMBER(i), map, opts) :
				  stage_prep_pop(MEMBER(i), map, i, opts));
}
