/* What the prep helpers share. */
#ifndef CLIENT_PREP_H
#define CLIENT_PREP_H

#include "client/buf.h"
#include "client/map.h"
#include "client/ring.h"

int opts_read_given(struct stage_opts *opts, const struct stage_opts *given, uint32_t flags,
		    bool has_fields);

/* Reads a request's options, which may set @flags and, if @has_fields, choose fields. */
static inline int opts_read(struct stage_opts *opts, const struct stage_opts *given, uint32_t flags,
			    bool has_fields)
{
	*opts = (struct stage_opts){ 0 };
	return given ? opts_read_given(opts, given, flags, has_fields) : 0;
}

int prep_choose_fields(const struct stage_map *map, const struct stage_opts *opts, __u64 *mask);
/* Says why @sqe cannot be prepared, or cannot be for its map. */
__cold int prep_refuse(struct stage_sqe *sqe);

/* Wipes what a failed prep may have left. */
static inline bool claim_draft(struct stage_sqe *sqe)
{
	if (unlikely(!sqe || draft_ring(sqe)->draft_state != DRAFT_BLANK))
		return false;
	*sqe = (struct stage_sqe){ .user_data = sqe->user_data };
	return true;
}

/* Checks that @sqe may be prepared for @map, and sets that and, from @opts, its fields. */
static inline int prep_begin(struct stage_sqe *sqe, const struct stage_map *map,
			     const struct stage_opts *opts)
{
	if (unlikely(!claim_draft(sqe) || !map || map->ctx != draft_ring(sqe)->ctx))
		return prep_refuse(sqe);
	sqe->map = map->id;
	if (!opts)
		return 0;
	sqe->fields = map->all_fields;
	return opts->fields || opts->nr_fields ? prep_choose_fields(map, opts, &sqe->fields) : 0;
}

static inline void prep_finish(struct stage_sqe *sqe, enum stage_op opcode,
			       const struct stage_opts *opts)
{
	sqe->opcode = opcode;
	if (opts) {
		sqe->flags |= opts->flags;
		sqe->deadline = opts->deadline;
	}
	draft_ring(sqe)->draft_state = DRAFT_PREPARED;
}

static inline bool map_needs_imports(const struct stage_map *map)
{
	return map->on_gpu && !ctx_hosts(map->ctx);
}

/* A NULL @key lets the map pick. */
int prep_read(struct stage_sqe *sqe, struct stage_map *map, enum stage_op opcode,
	      const int64_t *key, const struct stage_opts *given);
int prep_on_map(struct stage_sqe *sqe, struct stage_map *map, enum stage_op opcode, uint64_t value);
/* @opts have been read. With STAGE_WAIT among them, this waits for the memory to copy into. */
int prep_put(struct stage_sqe *sqe, struct stage_map *map, const int64_t *key,
	     const struct stage_tensor *tensors, unsigned int nr, const struct stage_opts *opts);

static inline bool tensor_names_device(const struct stage_tensor *tensor)
{
	return tensor->device_type || tensor->device_id || tensor->stream ||
	       (tensor->buf && tensor->buf->on_device);
}

/* The steps of prep_put(), for tensors in device memory. The first finds the payloads' sizes. */
int put_check(const struct stage_map *map, uint64_t fields, const struct stage_tensor *tensors,
	      uint64_t *sizes);
int put_alloc(struct stage_ctx *ctx, uint64_t size, const struct stage_opts *opts,
	      struct stage_buf **bufp);
/* Any tensor that is still in device memory has a buffer of this context on the map's card. */
int prep_settled_put(struct stage_sqe *sqe, struct stage_map *map, const int64_t *key,
		     const struct stage_tensor *tensors, const struct stage_opts *opts);

/*
 * Returns the size of one buffer for all the tensors that a put would copy. Given such a @room, it
 * copies them there and fills @gathered with tensors that need no further copy.
 */
uint64_t put_gather(const struct stage_map *map, const struct stage_tensor *tensors,
		    unsigned int nr, struct stage_buf *room, struct stage_tensor *gathered);

#endif
