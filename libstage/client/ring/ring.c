/* A ring's life, and its two queues. */
#include "client/ring/ring.h"

#include <stdlib.h>
#include <string.h>

#include "io/socket.h"

static void ring_destroy(struct stage_ring *ring)
{
	ring_unwatch(ring);
	ring->ctx->transport->close_ring(ring);
	socket_close(ring->doorbell.fd);
	for (; ring->holds.head != ring->holds.tail; ring->holds.head++)
		stage_buf_release(ring->holds.slots[ring->holds.head & (ring->holds.size - 1)].buf);
	free(ring->holds.slots);
	arg_fifo_destroy(&ring->sq_args);
	free(ring->reserve);
	free(ring);
}

int stage_ring_new(struct stage_ctx *ctx, unsigned int entries, struct stage_ring **ringp)
{
	struct stage_ring *ring;
	int ret = ctx_check(ctx);

	if (ret)
		return ret;
	/* Aligned, so that the rings of two threads share no cache line. */
	ring = aligned_alloc(64, align_up(sizeof(*ring), 64));
	if (!ring)
		return fail_nomem();
	*ring = (struct stage_ring){ .ctx = ctx, .entries = entries, .poll_fd = -1 };
	ring->spin.disabled = ctx->flags & STAGE_OPEN_NO_SPIN;
	ret = ctx->transport->open_ring(ring, entries);
	if (ret) {
		free(ring);
		return ret;
	}
	ring_mem_init(&ring->mem, ring->shm.base, &ring->layout);
	ret = arg_fifo_init(&ring->sq_args, &ring->mem) ?: ring_watch(ring);
	if (ret) {
		ring_destroy(ring);
		return ret;
	}

	pthread_mutex_lock(&ctx->lock);
	list_add_tail(&ctx->rings, &ring->link);
	pthread_mutex_unlock(&ctx->lock);
	*ringp = ring;
	return 0;
}

static __noinline void holds_drop_started(struct stage_ring *ring)
{
	/* Pairs with the server's release: by then it has its own references. */
	uint32_t started = load_acquire(&ring->mem.header->sq_head);

	for (; ring->holds.head != ring->holds.tail; ring->holds.head++) {
		struct hold *hold = &ring->holds.slots[ring->holds.head & (ring->holds.size - 1)];

		if ((int32_t)(started - hold->sq_index) <= 0)
			break;
		stage_buf_release(hold->buf);
	}
}

int holds_reserve(struct stage_ring *ring, unsigned int nr)
{
	uint32_t count = ring->holds.tail - ring->holds.head, size;
	struct hold *slots;

	if (likely(count + nr <= ring->holds.size))
		return 0;
	size = round_up_pow2(count + nr);
	slots = malloc(size * sizeof(*slots));
	if (!slots)
		return fail_nomem();
	for (uint32_t i = ring->holds.head; i != ring->holds.tail; i++)
		slots[i & (size - 1)] = ring->holds.slots[i & (ring->holds.size - 1)];
	free(ring->holds.slots);
	ring->holds.slots = slots;
	ring->holds.size = size;
	return 0;
}

void holds_add(struct stage_ring *ring, struct stage_buf *buf)
{
	ring->holds.slots[ring->holds.tail++ & (ring->holds.size - 1)] =
		(struct hold){ buf, ring->sq_tail };
}

void holds_undo(struct stage_ring *ring)
{
	for (; ring->holds.tail != ring->holds.head; ring->holds.tail--) {
		struct hold *hold =
			&ring->holds.slots[(ring->holds.tail - 1) & (ring->holds.size - 1)];

		if (hold->sq_index != ring->sq_tail)
			break;
		stage_buf_release(hold->buf);
	}
}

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

/* No more requests are in flight than there are slots, so this slot's last SQE has been read. */
static inline struct stage_sqe *new_pending_sqe(struct stage_ring *ring, uint32_t limit)
{
	struct stage_sqe *sqe = ring_pending_sqe(ring);

	if (unlikely(ctx_inherited(ring->ctx) || ring->sq_tail - ring->cq_head >= limit))
		return NULL;
	fetch_to_write(&ring->mem.sqes[(ring->sq_tail + AHEAD_ENTRIES) & ring->mem.mask]);
	*sqe = (struct stage_sqe){ .resv2 = (uintptr_t)ring };
	return sqe;
}

struct stage_sqe *stage_ring_get_sqe(struct stage_ring *ring)
{
	return new_pending_sqe(ring, ring->entries);
}

unsigned int stage_ring_in_flight(const struct stage_ring *ring)
{
	return ring->sq_tail - ring->cq_head;
}

static int queue_cancel(struct stage_ring *ring, uint16_t flags, uint64_t target,
			uint64_t user_data)
{
	struct stage_sqe *sqe = new_pending_sqe(ring, 2 * ring->entries);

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
	return queue_cancel(ring, 0, target, user_data);
}

int stage_ring_cancel_all(struct stage_ring *ring, uint64_t user_data)
{
	return queue_cancel(ring, STAGE_SQE_ALL, 0, user_data);
}

bool ring_queue_raw(struct stage_ring *ring, const struct stage_sqe *sqe, const void *args)
{
	struct stage_sqe *draft = new_pending_sqe(ring, 2 * ring->entries);

	if (!draft)
		return false;
	*draft = *sqe;
	if (sqe->arg_len) {
		void *room = ring_reserve_args(ring, sqe->arg_len);

		if (!room)
			return false;
		memcpy(room, args, sqe->arg_len);
	}
	queue_pending_sqe(ring, draft);
	return true;
}

int ring_submit(struct stage_ring *ring, bool to_wait)
{
	const struct transport *transport = ring->ctx->transport;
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
	if (to_wait && transport->kick_to_wait)
		transport->kick_to_wait(ring);
	else
		transport->kick(ring);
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

/* Nobody has seen the token of such a lease, so nobody else would ever end it. */
static void return_unseen_lease(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	const struct stage_lease_record *lease = cqe_args(ring, cqe);
	struct stage_sqe nack = { STAGE_OP_NACK, .value = lease->token };
	struct stage_sqe *sqe;

	stage_ring_cqe_seen(ring);
	sqe = new_pending_sqe(ring, 2 * ring->entries);
	if (sqe) {
		*sqe = nack;
		queue_pending_sqe(ring, sqe);
	}
}

/* Drops what was never submitted. Completions can hold references, so it waits for the rest. */
static void wind_down(struct stage_ring *ring)
{
	const struct stage_cqe *cqe;
	bool cancelled = false;

	ring->sq_tail = ring->sq_published;
	while (stage_ring_in_flight(ring)) {
		int ret;

		cancelled = cancelled || !stage_ring_cancel_all(ring, 0);
		stage_ring_submit(ring);
		ret = stage_ring_wait_cqe(ring, 0, &cqe);
		if (ret == -ECONNRESET)
			return;
		if (ret)
			continue;
		/* A closing context's go back later, when no other ring of it could pop them. */
		if (cqe->opcode == STAGE_OP_LEASE && !cqe->res && !ring->head_taken &&
		    !ring->ctx->closing)
			return_unseen_lease(ring, cqe);
		else
			stage_ring_cqe_seen(ring);
	}
}

void stage_ring_free(struct stage_ring *ring)
{
	if (!ring || ctx_inherited(ring->ctx))
		return;
	wind_down(ring);
	pthread_mutex_lock(&ring->ctx->lock);
	list_del(&ring->link);
	pthread_mutex_unlock(&ring->ctx->lock);
	ring_destroy(ring);
}
