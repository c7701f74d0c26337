/* What the prep helpers share. */
#pragma once

#include "client/buf.h"
#include "client/map.h"
#include "client/ring/ring.h"
#include "core/opts.h"

int opts_read_given(struct stage_opts *opts, const struct stage_opts *given, uint32_t flags,
		    bool has_fields);

/* Reads a request's options, which may set @flags and, if @has_fields, choose fields. */
static inline int opts_read(struct stage_opts *opts, const struct stage_opts *given, uint32_t flags,
			    bool has_fields)
{
	*opts = (struct stage_opts){ sizeof(*opts) };
	return given ? opts_read_given(opts, given, flags, has_fields) : 0;
}

/*
 * Returns @given, or a @copy of them if they come from a program built with another size. Options
 * that cannot be read keep their size, and set the message.
 */
static inline const struct stage_opts *opts_resize(const struct stage_opts *given,
						   struct stage_opts *copy)
{
	if (likely(!given || given->size == sizeof(*copy)) || opts_copy(copy, sizeof(*copy), given))
		return given;
	copy->size = sizeof(*copy);
	return copy;
}

/* Whether resized options, which may be NULL, set nothing but a deadline and some of @flags. */
static inline bool opts_are_plain(const struct stage_opts *opts, uint32_t flags)
{
	typedef uint32_t __attribute__((may_alias)) word;
	word others = 0;

	if (!opts)
		return true;
	if (unlikely(opts->size != sizeof(*opts) || opts->flags & ~flags))
		return false;
		/*
		 * By offset and not by name, so that a member that is added later closes the fast
		 * path.
		 */
#pragma GCC unroll 32
	for (size_t off = offsetof(struct stage_opts, nr_fields); off < sizeof(*opts);
	     off += sizeof(word))
		if (off - offsetof(struct stage_opts, deadline) >= sizeof(opts->deadline))
			others |= ((const word *)opts)[off / sizeof(word)];
	return !others;
}

/* Queues a request for all fields with plain options. A NULL @key lets the map pick. */
static inline void prep_plain(struct stage_ring *ring, struct stage_sqe *sqe, enum stage_op opcode,
			      const struct stage_map *map, const int64_t *key,
			      const struct stage_opts *opts)
{
	sqe->opcode = opcode;
	sqe->flags = (key ? 0 : STAGE_SQE_ANY_KEY) | (opts ? opts->flags : 0);
	sqe->map = map->id;
	sqe->deadline = opts ? opts->deadline : 0;
	sqe->key = key ? *key : 0;
	sqe->fields = opcode == STAGE_OP_LEASE ? 0 : map->all_fields;
	sqe->value = 0;
	queue_pending_sqe(ring, sqe);
}

int prep_choose_fields(const struct stage_map *map, const struct stage_opts *opts, __u64 *mask);
/* Says why @sqe cannot be prepared, or cannot be for its map. */
__cold int prep_refuse(struct stage_sqe *sqe);

/* Wipes what a failed prep may have left. */
static inline bool claim_pending_sqe(struct stage_sqe *sqe)
{
	if (unlikely(!sqe || !pending_sqe_ring(sqe)))
		return false;
	*sqe = (struct stage_sqe){ .user_data = sqe->user_data, .resv2 = sqe->resv2 };
	return true;
}

/* The ring of @sqe, if that can be prepared for @map. */
static inline struct stage_ring *ring_for(const struct stage_sqe *sqe, const struct stage_map *map)
{
	struct stage_ring *ring = likely(sqe && map) ? pending_sqe_ring(sqe) : NULL;

	return likely(ring && ring->ctx == map->ctx) ? ring : NULL;
}

/* Checks that @sqe may be prepared for @map, and sets that and, from @opts, its fields. */
static inline int prep_begin(struct stage_sqe *sqe, const struct stage_map *map,
			     const struct stage_opts *opts)
{
	if (unlikely(!ring_for(sqe, map) || !claim_pending_sqe(sqe)))
		return prep_refuse(sqe);
	sqe->map = map->id;
	if (!opts)
		return 0;
	sqe->fields = map->all_fields;
	return opts->fields || opts->nr_fields ? prep_choose_fields(map, opts, &sqe->fields) : 0;
}

#define fail_args_full() \
	fail(-ENOBUFS, "the ring's argument area is full: submit what is queued first")

int check_pipelines(const struct stage_ctx *ctx);
/* As prep_begin(), for a request that needs STAGE_FEAT_PIPELINES. */
int prep_begin_pipeline(struct stage_sqe *sqe, const struct stage_map *map,
			const struct stage_opts *opts);

static inline void prep_finish(struct stage_sqe *sqe, enum stage_op opcode,
			       const struct stage_opts *opts)
{
	sqe->opcode = opcode;
	if (opts) {
		sqe->flags |= opts->flags;
		sqe->deadline = opts->deadline;
	}
	queue_pending_sqe(pending_sqe_ring(sqe), sqe);
}

static inline bool map_needs_imports(const struct stage_map *map)
{
	return map->on_gpu && !ctx_is_embedded(map->ctx);
}

/* Sets all that a read has in common with any other. @allowed are its own flags of @given. */
int prep_begin_read(struct stage_sqe *sqe, struct stage_map *map, bool lease, uint32_t allowed,
		    const struct stage_opts *given);
int prep_any_read(struct stage_sqe *sqe, struct stage_map *map, enum stage_op opcode, int64_t key,
		  uint16_t flags, const struct stage_opts *given);

/* A NULL @key lets the map pick. */
static __hot_inline int prep_read(struct stage_sqe *sqe, struct stage_map *map,
				  enum stage_op opcode, const int64_t *key,
				  const struct stage_opts *given)
{
	struct stage_ring *ring = ring_for(sqe, map);

	if (unlikely(!ring || map->on_gpu || !opts_are_plain(given, STAGE_NOWAIT)))
		return prep_any_read(sqe, map, opcode, key ? *key : 0, key ? 0 : STAGE_SQE_ANY_KEY,
				     given);
	sqe->arg_off = 0;
	sqe->arg_len = 0;
	prep_plain(ring, sqe, opcode, map, key, given);
	/* The server sees nothing until it is submitted. */
	if (unlikely(map->needs_receipts)) {
		sqe->flags |= opcode == STAGE_OP_POP ? STAGE_SQE_RECEIPT : 0;
		sqe->group = map->group;
		sqe->fields = map->group ? 0 : sqe->fields;
	}
	return 0;
}

int prep_on_map(struct stage_sqe *sqe, struct stage_map *map, enum stage_op opcode, uint64_t value);
