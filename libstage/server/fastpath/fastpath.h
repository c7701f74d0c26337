/*
 * The fast path: whole puts and whole pops on an open map where no put waits.
 *
 * That is nearly all that a pipeline sends. What holds for a run of them is checked once, a request
 * that ends at once gets no record, and a small tuple whose pop is waiting goes from ring to ring.
 *
 * It takes only what three lists allow: the map's options, in their table; the opcodes and their
 * flags, in op_defs; and the SQE's members, in the calls of serve_run(). Whatever else it meets,
 * mistakes included, it leaves untouched for the general path, which gives the same results.
 */
#pragma once

#include "map/fastpath.h"
#include "server/op/opdef.h"
#include "server/ring/complete.h"
#include "server/ring/submit.h"
#include "server/ring/undo.h"
#include "server/value.h"

/* The requests of a run agree in their first eight bytes: the opcode, the flags and the map. */
typedef uint64_t __attribute__((may_alias)) sqe_lead;

struct run {
	struct server_ring *ring; /* NULL for a direct call, which takes no ring */
	struct handle *handle;
	struct named_map *named;
	sqe_lead lead;
	uint16_t flags;
	bool any_key;
	uint8_t group;
	/*
	 * The map has one field. Where this is a constant, the compiler drops all loops over
	 * fields.
	 */
	bool one_field;
	const struct pairing *pairing; /* if a batch of pops is on show for these puts */
};

static __hot_inline unsigned int run_nr_fields(const struct run *run)
{
	return run->one_field ? 1 : run->named->map.config.nr_fields;
}

static __hot_inline uint64_t run_all_fields(const struct run *run)
{
	return run->one_field ? 1 : run->named->map.all_fields;
}

/* Each starts the ring's next requests, before @end, for as long as it can. */
void fastpath_puts(const struct run *run, uint32_t end);
void fastpath_pops(const struct run *run, uint32_t end);
void fastpath_puts_with_extras(const struct run *run, uint32_t end);
void fastpath_pops_with_extras(const struct run *run, uint32_t end);

/* In prefetch.c. A map with more keys than this no longer fits in the processor's own cache. */
#define LARGE_MAP 4096
void prefetch_keys(struct server_ring *ring, const struct map *map);
/* For a direct pop of @entry, which is whole and ready: fetches what the next two will take. */
void prefetch_successors(const struct map_entry *entry);

/* False if the fast path cannot serve that handle's map now. */
static inline bool run_begin(struct run *run, struct conn *conn, uint32_t handle)
{
	run->handle = handle_find(conn, handle);
	if (unlikely(!run->handle))
		return false;
	run->named = run->handle->named;
	return run->named->fastpath && map_allows_fastpath(&run->named->map) &&
	       !named_map_is_held(run->named);
}

/* After run_begin() has failed: whether the map can be served as one with extras. */
static inline bool run_has_extras(const struct run *run)
{
	return run->handle && run->named->fastpath &&
	       map_allows_fastpath_with_extras(&run->named->map) && !named_map_is_held(run->named);
}

/* Starts the ring's next requests, run after run, until @end or one that it cannot serve. */
static inline void fastpath_serve(struct server_ring *ring, uint32_t end)
{
	struct run run = { ring };
	/* A handle that has passed run_begin(). A plain run changes nothing that this checks. */
	uint64_t plain = UINT64_MAX;
	uint32_t head;

	if (unlikely(!list_empty(&ring->backlog)))
		return;
	do {
		const struct op_def *def;
		struct stage_sqe sqe;

		head = ring->sq_head;
		run.lead = load_relaxed((const sqe_lead *)&ring->mem.sqes[head & ring->mem.mask]);
		memcpy(&sqe, &run.lead, sizeof(run.lead));
		ring->posts = sqe.flags & STAGE_SQE_POSTED;
		if (unlikely(sqe.opcode >= nr_op_defs))
			return;
		def = &op_defs[sqe.opcode];
		if (!def->fastpath || sqe.flags & ~def->fastpath_flags)
			return;
		run.flags = sqe.flags;
		run.any_key = sqe.flags & STAGE_SQE_ANY_KEY;
		run.group = sqe.group;
		if (sqe.map == plain || likely(run_begin(&run, ring->conn, sqe.map))) {
			plain = sqe.map;
			if (likely(!run.group))
				def->fastpath(&run, end);
		} else if (def->fastpath_with_extras && run_has_extras(&run)) {
			plain = UINT64_MAX;
			def->fastpath_with_extras(&run, end);
		}
	} while (ring->sq_head != head && ring->sq_head != end);
}

/*
 * @uses are the members that @serve reads. A request that sets any other ends the run, and so does
 * one that does not choose all fields, or none with USES_GROUP.
 */
static __hot_inline void serve_each(const struct run run, uint32_t end, unsigned int uses,
				    bool (*serve)(const struct run *, const struct stage_sqe *))
{
	struct server_ring *ring = run.ring;

	for (; ring->sq_head != end; ring->sq_head++) {
		const struct stage_sqe *sqe = sq_peek(ring);

		if (unlikely(run.named->map.entries.count > LARGE_MAP) && !run.any_key)
			prefetch_keys(ring, &run.named->map);
		if (load_relaxed((const sqe_lead *)sqe) != run.lead ||
		    sqe->fields != (uses & USES_GROUP ? 0 : run_all_fields(&run)) ||
		    sqe_sets_unused(sqe, run.any_key, uses) || !serve(&run, sqe))
			break;
	}
}

/* As serve_each(), with code of its own for a map of one field. */
static __hot_inline void serve_run(struct run run, uint32_t end, unsigned int uses,
				   bool (*serve)(const struct run *, const struct stage_sqe *))
{
	if (run.named->map.config.nr_fields == 1) {
		run.one_field = true;
		serve_each(run, end, uses, serve);
	} else {
		run.one_field = false;
		serve_each(run, end, uses, serve);
	}
}

static inline void answer(struct server_ring *ring, const struct stage_cqe *cqe)
{
	cq_post(ring, cqe);
	ring->completed++;
}

/*
 * Writes the records of @fields to @ring's CQ, and fills in @cqe. False without @spare bytes more.
 */
static __hot_inline bool copy_values(struct server_ring *ring, uint64_t fields,
				     struct map_value *const *values, bool popped, uint32_t spare,
				     struct stage_cqe *cqe)
{
	struct reply_size size = values_measure(values, fields);
	uint32_t off = cq_find_args(ring, size.len + spare);

	if (unlikely(off == ARG_FIFO_FULL) ||
	    (size.nr_refs && refs_reserve(ring->conn, size.nr_refs)))
		return false;
	cqe->arg_off = off;
	cqe->arg_len = size.len;
	values_write(values, fields, popped, ring->conn, cqe, ring->mem.cq_args + off);
	return true;
}

/* Likewise for a whole tuple, whose values it then frees. */
static __hot_inline bool pop_values(struct server_ring *ring, uint64_t fields,
				    struct map_value *const *values, struct stage_cqe *cqe)
{
	if (unlikely(!copy_values(ring, fields, values, true, 0, cqe)))
		return false;
	values_free(ring->server, values, cqe->nr_tensors);
	return true;
}
