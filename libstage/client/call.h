/*
 * A blocking call: borrow an idle ring, prepare one request on it, wait for that, give it back.
 *
 * The ring is empty, so there is always room for the request and for any arguments.
 */
#pragma once

#include "client/prep/prep.h"

struct call {
	struct stage_ring *ring;
	struct stage_sqe *sqe;
	const struct stage_cqe *cqe; /* from call_run() until call_end() */
};

int calls_add_ring(struct stage_ctx *ctx);

int call_begin(struct call *call, struct stage_ctx *ctx);
/* Cuts @text at STAGE_MAX_MESSAGE. */
void call_set_text(struct call *call, const char *text);
/* Returns the request's result, with the message set. */
int call_run(struct call *call);
void call_end(struct call *call);

static inline int call_begin_on(struct call *call, const struct stage_map *map)
{
	return likely(map) ? call_begin(call, map->ctx) : fail(-EINVAL, "the map is NULL");
}

/* A whole call that returns nothing but its result. @text may be NULL. */
int call_on_map(struct stage_map *map, enum stage_op opcode, uint64_t value, const char *text);
