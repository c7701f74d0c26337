/* A ring's two queues: adding and submitting SQEs, and stepping through CQEs. */
#include <string.h>

#include "client/ring/holds.h"
#include "client/ring/result.h"
#include "server/server.h"

uint32_t ring_reclaim_args(struct stage_ring *ring, uint32_t len)
{
	/* Pairs with the server's release: it has copied the arguments of what it started. */
	arg_fifo_reclaim(&ring->sq_args, load_acquire(&ring->mem.header->sq_head), ring->sq_tail);
	return arg_fifo_find(&ring->sq_args, len);
}

void *ring_reserve_args(struct stage_ring *ring, uint32_t len)
{
	uint32_t off = ring_find_args(ring, len);

	if (unlikely(off == ARG_FIFO_FULL))
		return NULL;
	ring_pending_sqe(ring)->arg_off = off;
	ring_pending_sqe(ring)->arg_len = len;
	return ring->mem.sq_args + off;
}

struct stage_sqe *stage_ring_get_sqe(struct stage_ring *ring)
{
	return ring_new_sqe(ring, ring->entries);
}

struct stage_sqe *ring_get_any_sqe(struct stage_ring *ring)
{
	return ring_new_sqe(ring, 2 * ring->entries);
}

unsigned int stage_ring_in_flight(const struct stage_ring *ring)
{
	return ring->sq_tail - ring->cq_head;
}

int ring_queue_cancel(struct stage_ring *ring, uint16_t flags, uint64_t target, uint64_t user_data)
{
	struct stage_sqe *sqe = ring_get_any_sqe(ring);

	if (!sqe)
		return ctx_check_owner(ring->ctx) ?:
						    fail(-EBUSY,
							 "the ring is full of cancels whose completions are not yet seen");
	*sqe = (struct stage_sqe){ STAGE_OP_CANCEL, .flags = flags, .user_data = user_data,
				   .value = target };
	queue_pending_sqe(ring, sqe);
	return 0;
}

int stage_ring_cancel(struct stage_ring *ring, uint64_t target, uint64_t user_data)
{
	return ring_queue_cancel(ring, 0, target, user_data);
}

int stage_ring_cancel_all(struct stage_ring *ring, uint64_t user_data)
{
	return ring_queue_cancel(ring, STAGE_SQE_ALL, 0, user_data);
}

bool ring_queue_raw(struct stage_ring *ring, const struct stage_sqe *sqe, const void *args)
{
	struct stage_sqe *pending = ring_get_any_sqe(ring);

	if (!pending)
		return false;
	*pending = *sqe;
	if (sqe->arg_len) {
		void *room = ring_reserve_args(ring, sqe->arg_len);

		if (!room)
			return false;
		memcpy(room, args, sqe->arg_len);
	}
	queue_pending_sqe(ring, pending);
	return true;
}

int ring_submit(struct stage_ring *ring, bool to_wait)
{
	int ret = ctx_check(ring->ctx);
	uint32_t nr;

	if (unlikely(ret))
		return ret;
	nr = ring->sq_tail - ring->sq_published;
	if (!nr)
		return 0;
	ring->sq_published = ring->sq_tail;
	order_for_sanitizer(ring);
	/* Pairs with the server's acquire, which precedes its reads of SQEs and their arguments. */
	store_release(&ring->mem.header->sq_tail, ring->sq_tail);
	if (!to_wait || !ring->server_ring || !server_offer(ring->server_ring))
		ring->ctx->transport->kick(ring);
	if (unlikely(arg_fifo_should_rewind(&ring->sq_args)))
		ring_reclaim_args(ring, 0);
	return (int)nr;
}

int stage_ring_submit(struct stage_ring *ring)
{
	return ring_submit(ring, false);
}

bool ring_backlogged(struct stage_ring *ring)
{
	if (likely(!load_relaxed(&ring->mem.header->cq_backlog)))
		return false;
	if (ring->room_made) {
		ring->room_made = false;
		ring->ctx->transport->kick(ring);
	}
	return true;
}

static __noinline const struct stage_cqe *look_for_more(struct stage_ring *ring)
{
	if (!ctx_inherited(ring->ctx) && !ring_ready(ring) && ring_backlogged(ring))
		ring_ready(ring);
	return ring_head(ring);
}

const struct stage_cqe *stage_ring_peek_cqe(struct stage_ring *ring)
{
	return ring_head(ring) ?: look_for_more(ring);
}

static inline void advance_head(struct stage_ring *ring)
{
	const struct ring_mem *mem = &ring->mem;
	uint32_t head = ring->cq_head + 1;

	if (ring->cq_tail - head > AHEAD_ENTRIES) {
		const struct stage_cqe *ahead = &mem->cqes[(head + AHEAD_ENTRIES) & mem->mask];

		__builtin_prefetch(ahead + AHEAD_ENTRIES);
		fetch_args_to_read(mem->cq_args, &ahead->arg_off);
	}
	ring->cq_head = head;
	ring->head_taken = false;
	ring->room_made = true;
	/* Pairs with the server's acquire, before it reuses the CQE and its arguments. */
	store_release(&mem->header->cq_head, head);
}

void ring_skip_successes(struct stage_ring *ring)
{
	const struct ring_mem *mem = &ring->mem;
	uint32_t head = ring->cq_head;

	for (; head != ring->cq_tail; head++) {
		const struct stage_cqe *cqe = &mem->cqes[head & mem->mask];

		if (unlikely(cqe->res | cqe->flags))
			break;
	}
	if (head == ring->cq_head)
		return;
	ring->cq_head = head - 1;
	advance_head(ring);
	if (ring->holds.head != ring->holds.tail)
		holds_drop_started(ring);
}

static __noinline void seen_with_buffers(struct stage_ring *ring)
{
	const struct stage_cqe *cqe = stage_ring_peek_cqe(ring);

	if (!cqe)
		return;
	if (cqe->flags & STAGE_CQE_REFS && !ring->head_taken)
		cqe_drop_refs(ring, cqe);
	advance_head(ring);
	if (ring->holds.head != ring->holds.tail)
		holds_drop_started(ring);
}

void stage_ring_cqe_seen(struct stage_ring *ring)
{
	const struct stage_cqe *cqe = ring_head(ring);

	if (likely(cqe && !(cqe->flags & STAGE_CQE_REFS) && ring->holds.head == ring->holds.tail))
		advance_head(ring);
	else
		seen_with_buffers(ring);
}
