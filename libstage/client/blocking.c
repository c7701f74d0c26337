/* The blocking puts, reads and ends of leases. */
#include "client/call.h"
#include "client/prep/small_put.h"
#include "client/ring/result.h"
#include "server/server.h"

/* More than the server's record of any one tensor, with its share of a key's entry. */
#define RECORD_BOUND 2048
/* The most fields of a direct put, whose records are built on the stack. */
#define MAX_DIRECT_FIELDS 8

/* Where a put ran out of pool memory, which it can wait for. A GPU's memory does not count. */
enum shortage {
	NO_SHORTAGE,
	SHORT_IN_CLIENT,
	SHORT_IN_SERVER,
};

static int put_once(struct stage_map *map, const int64_t *key, const struct stage_tensor *tensors,
		    unsigned int nr, const struct stage_opts *opts, int64_t *keyp,
		    enum shortage *shortage)
{
	struct call call;
	int ret = call_begin_on(&call, map, opts);

	*shortage = NO_SHORTAGE;
	if (unlikely(ret))
		return ret;
	ret = prep_put(call.sqe, map, key, tensors, nr, opts) ?: call_run(&call);
	if (!ret && keyp)
		*keyp = call.cqe->key;
	if (unlikely(ret == -ENOMEM) && !(call.cqe && call.cqe->flags & STAGE_CQE_UNDONE))
		*shortage = call.cqe ? SHORT_IN_SERVER : SHORT_IN_CLIENT;
	call_end(&call);
	return ret;
}

/*
 * Waits once, for one buffer that takes all the copies. Waiting for a second while holding the
 * first could deadlock with another put that does the same.
 */
static __cold int put_when_memory_allows(struct stage_map *map, const int64_t *key,
					 const struct stage_tensor *tensors, unsigned int nr,
					 const struct stage_opts *opts, int64_t *keyp)
{
	uint64_t size = put_gather(map, tensors, nr, NULL, NULL) ?: nr * RECORD_BOUND;
	struct stage_tensor gathered[STAGE_MAX_FIELDS];
	enum shortage shortage = SHORT_IN_SERVER;
	int ret = 0;

	while (shortage == SHORT_IN_SERVER) {
		struct stage_buf *room;

		ret = buf_alloc_for_put(map, size, opts, &room);
		if (ret)
			break;
		put_gather(map, tensors, nr, room, gathered);
		ret = put_once(map, key, gathered, nr, opts, keyp, &shortage);
		stage_buf_release(room);
		if (shortage == SHORT_IN_SERVER && deadline_passed(opts->deadline))
			return fail(-ETIMEDOUT, "timed out: %s", stage_last_error());
	}
	return ret;
}

/* Whether a put that can wait must do so at once, since the server keeps memory for another. */
static inline bool must_queue(const struct stage_map *map, const struct stage_opts *opts)
{
	return opts && unlikely(opts->flags & STAGE_WAIT) && map && !ctx_inherited(map->ctx) &&
	       load_relaxed(&map->ctx->mem->header.memory_reserved);
}

/* A put of buffers takes little, and holds memory for as long as it waits. */
static bool copies_all(const struct stage_tensor *tensors, unsigned int nr)
{
	if (!tensors || nr > STAGE_MAX_FIELDS)
		return false;
	for (unsigned int i = 0; i < nr; i++)
		if (tensors[i].buf || tensor_names_device(&tensors[i]))
			return false;
	return true;
}

static __noinline int put_on_ring(struct stage_map *map, const int64_t *key,
				  const struct stage_tensor *tensors, unsigned int nr,
				  const struct stage_opts *given, int64_t *keyp)
{
	struct stage_opts opts;
	int ret = opts_read(&opts, given, STAGE_NOWAIT | STAGE_WAIT, true);
	uint32_t flags = opts.flags;
	enum shortage shortage = NO_SHORTAGE;

	if (!ret && must_queue(map, &opts) && copies_all(tensors, nr))
		return put_when_memory_allows(map, key, tensors, nr, &opts, keyp);
	opts.flags &= ~STAGE_WAIT;
	ret = ret ?: put_once(map, key, tensors, nr, &opts, keyp, &shortage);
	if (likely(!shortage) || !(flags & STAGE_WAIT))
		return ret;
	opts.flags = flags;
	return put_when_memory_allows(map, key, tensors, nr, &opts, keyp);
}

static inline bool may_call_directly(const struct stage_map *map)
{
	return likely(map) && map->conn && !ctx_inherited(map->ctx);
}

static int put(struct stage_map *map, const int64_t *key, const struct stage_tensor *tensors,
	       unsigned int nr, const struct stage_opts *opts, int64_t *keyp)
{
	_Alignas(STAGE_ARG_ALIGN) char records[MAX_DIRECT_FIELDS * MAX_RECORD_SIZE];
	int64_t chosen = key ? *key : 0;
	struct stage_opts copy;
	uint32_t len = 0;

	opts = opts_resize(opts, &copy);
	if (map && map->posted) {
		int ret = posted_put(map, key, tensors, nr, opts, keyp);

		if (likely(ret != PUT_NOT_POSTED))
			return ret;
	}
	if (may_call_directly(map) && nr <= MAX_DIRECT_FIELDS &&
	    put_is_plain(map, tensors, nr, opts, STAGE_NOWAIT | STAGE_WAIT) &&
	    !must_queue(map, opts))
		len = write_small_records(records, tensors, nr);
	if (!len || !server_put_now(map->conn, map->id, !key, &chosen, records, len))
		return put_on_ring(map, key, tensors, nr, opts, keyp);
	if (keyp)
		*keyp = chosen;
	return 0;
}

int stage_put(struct stage_map *map, int64_t key, const struct stage_tensor *tensors,
	      unsigned int nr, const struct stage_opts *opts)
{
	return put(map, &key, tensors, nr, opts, NULL);
}

int stage_append(struct stage_map *map, const struct stage_tensor *tensors, unsigned int nr,
		 const struct stage_opts *opts, int64_t *keyp)
{
	return put(map, NULL, tensors, nr, opts, keyp);
}

/* Stands for a get with STAGE_SQE_LATEST. */
#define OP_LATEST STAGE_OP_NOP

static int read_once(struct stage_map *map, enum stage_op opcode, const int64_t *key,
		     const struct stage_opts *opts, struct stage_tuple **tuplep)
{
	struct call call;
	int ret = likely(tuplep) ? call_begin_on(&call, map, opts) :
				   fail(-EINVAL, "the result has nowhere to go");

	if (unlikely(ret))
		return ret;
	/* Get memory and imports first: once the tuple has left the map, a failure loses it. */
	ret = ring_reserve_tuple(call.ring);
	if (likely(!ret))
		ret = opcode == OP_LATEST ? stage_prep_latest(call.sqe, map, *key, opts) :
					    prep_read(call.sqe, map, opcode, key, opts);
	if (unlikely(map_needs_imports(map)))
		call.sqe->flags |= STAGE_SQE_IMPORT_FIRST;
	call.ring->last_map = map->id;
	ret = ret ?: call_run(&call);
	if (likely(!ret) || (ret == -EREMOTE && call.cqe))
		ret = stage_cqe_take(call.ring, call.cqe, tuplep);
	call_end(&call);
	return ret;
}

static int read_tuple(struct stage_map *map, enum stage_op opcode, const int64_t *key,
		      const struct stage_opts *opts, struct stage_tuple **tuplep)
{
	int ret;

	do
		ret = read_once(map, opcode, key, opts, tuplep);
	while (unlikely(ret == -EREMOTE));
	return ret;
}

/* A group's handle makes no other direct call, and so has no @conn of its own. */
static __noinline int pop_otherwise(struct stage_map *map, const int64_t *key,
				    const struct stage_opts *opts, struct stage_tuple **tuplep)
{
	struct stage_tuple *tuple = NULL;

	if (map && map->group && map->ctx->conn && !ctx_inherited(map->ctx) && tuplep &&
	    opts_are_plain(opts, STAGE_NOWAIT) && !map_catch_up(map, opts))
		tuple = server_pop_for_group_now(map->ctx->conn, map->id, map->group, key,
						 tuple_from_small_records);
	if (!tuple)
		return read_tuple(map, STAGE_OP_POP, key, opts, tuplep);
	*tuplep = tuple;
	return 0;
}

static inline int pop(struct stage_map *map, const int64_t *key, const struct stage_opts *opts,
		      struct stage_tuple **tuplep)
{
	struct stage_tuple *tuple = NULL;
	struct stage_opts copy;

	opts = opts_resize(opts, &copy);
	if (may_call_directly(map) && tuplep && opts_are_plain(opts, STAGE_NOWAIT | STAGE_NO_ASK) &&
	    !map_catch_up(map, opts))
		tuple = server_pop_now(map->conn, map->id, key, tuple_from_small_records);
	if (unlikely(!tuple) && opts && opts_are_plain(opts, STAGE_NO_ASK) && opts->flags)
		return fail(-EAGAIN, "the server would have to be asked");
	if (!tuple)
		return pop_otherwise(map, key, opts, tuplep);
	*tuplep = tuple;
	return 0;
}

int stage_get(struct stage_map *map, int64_t key, const struct stage_opts *opts,
	      struct stage_tuple **tuplep)
{
	return read_tuple(map, STAGE_OP_GET, &key, opts, tuplep);
}

int stage_latest(struct stage_map *map, int64_t min_key, const struct stage_opts *opts,
		 struct stage_tuple **tuplep)
{
	return read_tuple(map, OP_LATEST, &min_key, opts, tuplep);
}

int stage_pop(struct stage_map *map, int64_t key, const struct stage_opts *opts,
	      struct stage_tuple **tuplep)
{
	return pop(map, &key, opts, tuplep);
}

int stage_popitem(struct stage_map *map, const struct stage_opts *opts, struct stage_tuple **tuplep)
{
	return pop(map, NULL, opts, tuplep);
}

int stage_lease(struct stage_map *map, int64_t key, const struct stage_opts *opts,
		struct stage_tuple **tuplep)
{
	return read_tuple(map, STAGE_OP_LEASE, &key, opts, tuplep);
}

int stage_leaseitem(struct stage_map *map, const struct stage_opts *opts,
		    struct stage_tuple **tuplep)
{
	return read_tuple(map, STAGE_OP_LEASE, NULL, opts, tuplep);
}

int stage_return(struct stage_map *map, const struct stage_tuple *tuple)
{
	struct call call;
	int ret = map ? call_begin_posted(&call, map->ctx) : fail(-EINVAL, "the map is NULL");

	if (ret)
		return ret;
	ret = stage_prep_return(call.sqe, map, tuple);
	call_end_posted(&call);
	return ret;
}

int stage_ack(struct stage_map *map, uint64_t token)
{
	return call_on_map(map, STAGE_OP_ACK, token, NULL);
}

int stage_nack(struct stage_map *map, uint64_t token)
{
	return call_on_map(map, STAGE_OP_NACK, token, NULL);
}
