/*
 * A blocking call: borrow an idle ring, prepare one request on it, wait for that, give it back.
 *
 * The ring is empty, so there is always room for the request and for any arguments. A call that
 * gives up leaves its requests there, and the next call first waits for those.
 */
#pragma once

#include "client/posted.h"
#include "client/prep/prep.h"

struct call {
	struct stage_ring *ring;
	struct stage_sqe *sqe;
	const struct stage_cqe *cqe;   /* from call_run() until call_end() */
	const struct stage_opts *opts; /* which say when to give up */
	uint64_t give_up_time;	       /* 0 until it is needed, since that reads the clock */
	bool signalled;		       /* while it waited for a ring */
};

int calls_add_ring(struct stage_ctx *ctx, const struct stage_opts *opts);

/* @opts may be NULL, and last until call_end(). */
int call_begin(struct call *call, struct stage_ctx *ctx, const struct stage_opts *opts);
/* Cuts @text at STAGE_MAX_MESSAGE. */
void call_set_text(struct call *call, const char *text);
/* Returns the request's result, with the message set. */
int call_run(struct call *call);
void call_end(struct call *call);

/*
 * These two are for a request that is never given up, and whose result nobody needs. Together they
 * wait for the grace at most, and then leave it queued.
 */
int call_begin_posted(struct call *call, struct stage_ctx *ctx);
void call_end_posted(struct call *call);
/* Waits until an idle ring is empty, or until a signal or the thread's interrupt check ends it. */
int calls_await_ring(struct stage_ctx *ctx);

static inline int call_begin_on(struct call *call, const struct stage_map *map,
				const struct stage_opts *opts)
{
	int ret = likely(map) ? map_catch_up(map, opts) : fail(-EINVAL, "the map is NULL");

	return ret ?: call_begin(call, map->ctx, opts);
}

/* For call_begin(), from the options of an open or an allocation. */
static inline uint32_t nowait_unless_told(const struct stage_opts *opts)
{
	return opts->deadline || opts->flags & STAGE_WAIT ? 0 : STAGE_NOWAIT;
}

/* Runs the request unless its prep has failed with @prepared, and ends the call. */
static inline int call_finish(struct call *call, int prepared)
{
	int ret = prepared ?: call_run(call);

	call_end(call);
	return ret;
}

/* In whole_map.c: a call that returns nothing but its result. @text may be NULL. */
int call_on_map(struct stage_map *map, enum stage_op opcode, uint64_t value, const char *text);
