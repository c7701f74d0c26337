#pragma once

#include "client/prep/prep.h"

/* @opts have been read. With STAGE_WAIT, tensors in host memory have been through put_gather(). */
int prep_put(struct stage_sqe *sqe, struct stage_map *map, const int64_t *key,
	     const struct stage_tensor *tensors, unsigned int nr, const struct stage_opts *opts);

/* Queues the return of @tuple, or a put for an old server. The caller has set the map. */
int prep_popped_tuple(struct stage_sqe *sqe, const struct stage_tuple *tuple);

static inline bool tensor_names_device(const struct stage_tensor *tensor)
{
	return tensor->device_type || tensor->device_id || tensor->stream ||
	       (tensor->buf && tensor->buf->on_device);
}

/* In gpu/put.c: prep_put() for tensors of which some are in device memory. */
int prep_device_put(struct stage_sqe *sqe, struct stage_map *map, const int64_t *key,
		    const struct stage_tensor *tensors, unsigned int nr,
		    const struct stage_opts *opts);

/* Checks one tensor by itself, and finds its payload's size. */
int put_check_tensor(const struct stage_tensor *tensor, uint64_t *nbytes);
/* The steps of prep_put(), for tensors in device memory. The first finds the payloads' sizes. */
int put_check(const struct stage_map *map, uint64_t fields, const struct stage_tensor *tensors,
	      uint64_t *sizes);
/* Any tensor that is still in device memory has a buffer of this context on the map's card. */
int prep_put_records(struct stage_sqe *sqe, struct stage_map *map, const int64_t *key,
		     const struct stage_tensor *tensors, const struct stage_opts *opts);

/*
 * Returns the size of one buffer for all the tensors that a put would copy. Given such a @room, it
 * copies them there and fills @gathered with tensors that need no further copy.
 */
uint64_t put_gather(const struct stage_map *map, const struct stage_tensor *tensors,
		    unsigned int nr, struct stage_buf *room, struct stage_tensor *gathered);
