/* A handle's posted puts, as the other calls on it see them. */
#pragma once

#include <stage/posted.h>

#include "client/map.h"

struct batch_put;

/* From posted_put(): earlier puts have ended, and this one must wait for its own answer. */
#define PUT_NOT_POSTED 1

/* @opts have been resized. A NULL @key lets the map pick. */
int posted_put(struct stage_map *map, const int64_t *key, const struct stage_tensor *tensors,
	       unsigned int nr, const struct stage_opts *opts, bool wants_key);
/* The same for a batch, whose @opts have been read. */
int posted_put_batch(struct stage_map *map, const struct batch_put *put,
		     const struct stage_opts *opts, bool wants_answer);
/* Waits until the server has started the puts. @opts are those of the call that comes next. */
int posted_catch_up(struct posted *posted, const struct stage_opts *opts);
/* What has to happen before a request with that @opcode acts on the whole map. */
int posted_before_control(struct stage_map *map, enum stage_op opcode);
/*
 * Flushes and frees. False if the server is silent: @close, which may be NULL, has then been queued
 * behind the puts.
 */
bool posted_close(struct posted *posted, const struct stage_sqe *close);
/* For the process's exit. Later puts wait for their answers. */
void posted_flush_all(void);

static inline int map_catch_up(const struct stage_map *map, const struct stage_opts *opts)
{
	return unlikely(map->posted) ? posted_catch_up(map->posted, opts) : 0;
}
