/* Taking requests off a ring. The client can change its memory at any moment. */
#include "server/ring/submit.h"
#include "server/conn/shelf.h"
#include "server/fastpath/fastpath.h"
#include "server/gateway.h"
#include "server/op/opdef.h"
#include "server/ring/park.h"

static int check_sqe(const struct server_ring *ring, const struct stage_sqe *sqe,
		     const struct op_def *def)
{
	if (unlikely(sqe->flags & ~def->flags))
		return fail(-EINVAL, "%s does not take flags %#x", def->name,
			    sqe->flags & ~def->flags);
	if (unlikely((sqe->group && !(def->uses & USES_GROUP)) ||
		     (sqe->map && !(def->uses & USES_MAP)) ||
		     sqe_sets_unused(sqe, sqe->flags & STAGE_SQE_ANY_KEY, def->uses)))
		return fail(-EINVAL, "a member of the SQE that %s does not use is not zero",
			    def->name);
	if (unlikely(!args_lie_in_ring(ring, sqe->arg_off, sqe->arg_len)))
		return fail(-EINVAL, "the arguments of %s are misaligned or outside the ring",
			    def->name);
	return 0;
}

/*
 * Whether the context's other rings have started all that they held when this request was first
 * tried. One that is held up in the same way does not count, or both would wait for ever.
 */
static __cold bool other_rings_have_started(struct server_ring *ring)
{
	bool first_try = ring->barrier_end != ring->sq_head, started = true;
	struct server_ring *other;

	ring->barrier_end = ring->sq_head;
	list_for_each(other, &ring->conn->rings, conn_link) {
		if (other == ring || other->stopped)
			continue;
		if (first_try)
			other->sq_awaited = load_relaxed(&other->mem.header->sq_tail);
		if (other->barrier_end != other->sq_head + 1)
			started &= (int32_t)(other->sq_awaited - other->sq_head) <= 0;
	}
	return started;
}

static int issue(struct request *req, const struct stage_sqe *sqe)
{
	const struct op_def *def;
	int ret;

	if (unlikely(sqe->flags & STAGE_SQE_WITHDRAWN))
		return -ECANCELED;
	if (likely(sqe->opcode < nr_op_defs && op_defs[sqe->opcode].issue))
		def = &op_defs[sqe->opcode];
	else if (sqe->opcode == OP_LATE_PUT && req->ring->conn->waker)
		def = &late_put_def;
	else
		return fail(-EINVAL, "%u is not an opcode", sqe->opcode);
	ret = check_sqe(req->ring, sqe, def);
	if (unlikely(ret))
		return ret;
	if (unlikely(def->after_other_rings) && !other_rings_have_started(req->ring))
		return OP_AGAIN;
	if (def->uses & USES_MAP && (sqe->map || !def->map_optional)) {
		req->handle = handle_find(req->ring->conn, sqe->map);
		if (unlikely(!req->handle))
			return fail(-EINVAL, "%#x is not an open map handle", sqe->map);
		if (unlikely(req->handle->named->map.busy) || named_map_is_held(req->handle->named))
			return OP_AGAIN;
	}
	return def->issue(req, sqe);
}

/* False if the request has to stay in the ring. */
static __noinline bool start_next(struct server_ring *ring)
{
	struct stage_sqe sqe = *sq_peek(ring);
	struct request *req;
	int ret;

	compiler_barrier();
	ring->sq_head++;
	req = request_new(ring, sqe.opcode, sqe.user_data, sqe.deadline);
	ret = issue(req, &sqe);
	/* A chore may be freeing what a clear has dropped, or what a client has left. */
	if (unlikely(ret == OP_AGAIN || (ret == -ENOMEM && !list_empty(&ring->server->chores)))) {
		request_free(ring, req);
		ring->sq_head--;
		return false;
	}
	if (ret != OP_HANDLED)
		request_finish(req, ret);
	else if (req->state == REQUEST_STARTING)
		request_park(req);
	if (unlikely(!list_empty(&ring->server->urgent_chores)))
		chores_run_urgent(ring->server);
	return true;
}

bool ring_has_work(const struct server_ring *ring)
{
	const struct stage_ring_header *header = ring->mem.header;

	return load_relaxed(&header->sq_tail) != ring->sq_head ||
	       (!list_empty(&ring->backlog) && load_relaxed(&header->cq_head) != ring->cq_head);
}

/* Checks the bound on requests in flight, which gives each a record and a slot in the CQ. */
static bool tail_is_sane(struct server_ring *ring, uint32_t tail)
{
	uint32_t slots = ring->mem.mask + 1;

	if (tail - ring->cq_head > slots || arg_fifo_should_rewind(&ring->cq_args))
		cq_refresh(ring);
	return tail - ring->cq_head <= slots && tail - ring->sq_head <= slots;
}

/* The map that the next request is a put for, if that may wait. A hint: it may be changing. */
static struct named_map *next_put_map(const struct server_ring *ring)
{
	const struct stage_sqe *sqe = &ring->mem.sqes[ring->sq_head & ring->mem.mask];
	const struct handle *handle = handle_find(ring->conn, load_relaxed(&sqe->map));

	if (!handle || load_relaxed(&sqe->opcode) != STAGE_OP_PUT ||
	    load_relaxed(&sqe->flags) & STAGE_SQE_NOWAIT)
		return NULL;
	return handle->named;
}

/* True if the next request is a put that would only be parked. */
static bool defer_next(const struct server_ring *ring)
{
	struct named_map *named = next_put_map(ring);

	if (!named || !map_is_backed_up(&named->map))
		return false;
	wait_deferred(&named->put_waits, server_now(ring->server));
	return true;
}

/*
 * How many requests of a batch to start while a reader is being paired with several rings. Puts
 * beyond its pops would be stored, and the map would never be empty enough to pair again.
 */
static uint32_t share_of_pops(const struct server_ring *ring)
{
	struct polling *polling = &ring->server->polling;
	const struct pairing *pairing = &polling->pairing;
	uint32_t before = polling->last_feeder;

	if (!pairing->named || next_put_map(ring) != pairing->named)
		return UINT32_MAX;
	polling->last_feeder = ring->id;
	/* A lone ring is better off with the map as a buffer. */
	if (!before || before == ring->id)
		return UINT32_MAX;
	return pairing->reader->sq_tail - pairing->reader->sq_head;
}

/* False if it stopped at a request that has to wait in the ring. */
static bool start_until(struct server_ring *ring, uint32_t stop, bool until_full)
{
	while (ring->sq_head != stop) {
		fastpath_serve(ring, stop);
		if (ring->sq_head == stop)
			break;
		if (ring->holds_pops || (until_full && defer_next(ring)) || !start_next(ring))
			return false;
	}
	return true;
}

static void start_requests(struct server_ring *ring, uint32_t end, bool until_full)
{
	/* Publish after each quarter of the ring, so that the client can refill it meanwhile. */
	uint32_t step = min_u64(max_u64(ring->entries / 4, 8), 64);
	struct slice *slice = &ring->server->slice;

	while (end - ring->sq_head > step) {
		if (!start_until(ring, ring->sq_head + step, until_full))
			return;
		cq_publish(ring);
		slice_spend(slice, step);
		if (!slice_admits_requests(slice))
			return;
	}
	step = end - ring->sq_head;
	start_until(ring, end, until_full);
	slice_spend(slice, step);
}

/* A client that had nothing in flight has written its arguments at the start of their area. */
static __hot_inline void fetch_for_few(const struct server_ring *ring, uint32_t tail)
{
	const struct ring_mem *mem = &ring->mem;

	__builtin_prefetch(&mem->sqes[ring->sq_head & mem->mask]);
	__builtin_prefetch(&mem->sqes[(tail - 1) & mem->mask]);
	fetch_record_to_read(mem->sq_args);
	fetch_to_write(&mem->cqes[ring->cq_tail & mem->mask]);
	fetch_record_to_write(mem->cq_args + ring->cq_args.tail);
}

uint32_t ring_serve(struct server_ring *ring, uint32_t limit, bool until_full)
{
	struct conn *conn = ring->conn;
	uint32_t tail, end, head = ring->sq_head;

	server_assert_locked(ring->server);
	if (ring->stopped || !ring_has_work(ring))
		return 0;
	/* Pairs with the client's release, which follows its SQEs, arguments and CQ head. */
	tail = load_acquire(&ring->mem.header->sq_tail);
	if (tail - head < FEW_ENTRIES && !conn_is_embedded(conn))
		fetch_for_few(ring, tail);
	if (unlikely(!tail_is_sane(ring, tail))) {
		conn_break(conn);
		return 0;
	}

	refs_collect_released(conn);
	ring->sq_tail = tail;
	until_full = until_full && (ring->posts || tail - head >= MIN_BATCH);
	if (until_full)
		limit = min_u64(limit, share_of_pops(ring));
	end = head + min_u64(tail - head, limit);
	/* From here on the client cannot withdraw these. See struct stage_ring_claims. */
	store_relaxed(&ring->mem.claims->sq_claimed, end);
	if (!conn_is_embedded(conn)) {
		full_barrier();
		ring->server->now_is_stale = true;
	}
	start_requests(ring, end, until_full);
	store_relaxed(&ring->mem.claims->sq_claimed, ring->sq_head);
	ring->submitted += ring->sq_head - head;
	ring_mark_unpublished(ring);
	if (conn->stocked)
		shelves_restock(conn);
	return tail - ring->sq_head;
}
