/* The client's side of a ring. */
#pragma once

#include "client/context.h"
#include "io/loop.h"
#include "io/ring_mem.h"
#include "io/shm.h"
#include "io/spin.h"

/* See holds.c. */
struct hold {
	struct stage_buf *buf;
	uint32_t sq_index;
};

struct stage_ring {
	struct stage_ctx *ctx;
	struct ring_mem mem;
	uint32_t entries;
	uint32_t sq_tail, sq_published;
	uint32_t cq_head, cq_tail; /* the tail as last read */
	bool head_taken;	   /* the result at @cq_head */
	bool room_made;		   /* since the server was last told */
	struct arg_fifo sq_args;
	struct {
		struct hold *slots;
		uint32_t head, tail, size;
	} holds;

	struct spin spin;
	int doorbell;
	bool rang, hung_up;
	int poll_fd;

	void *reserve; /* of a blocking read, for its tuple if malloc() fails */
	struct list link, spare_link;
	struct stage_ring_layout layout;
	struct shm shm;
	struct server_ring *server_ring; /* if the server is in this process */
};

/*
 * The pending SQE is the one at the tail, which the caller fills in place. Until a prep queues it,
 * its reserved word names its ring.
 */
static inline struct stage_sqe *ring_pending_sqe(const struct stage_ring *ring)
{
	return &ring->mem.sqes[ring->sq_tail & ring->mem.mask];
}

/* NULL once @sqe has been queued. */
static inline struct stage_ring *pending_sqe_ring(const struct stage_sqe *sqe)
{
	return (struct stage_ring *)(uintptr_t)sqe->resv2;
}

static inline void queue_pending_sqe(struct stage_ring *ring, struct stage_sqe *sqe)
{
	arg_fifo_commit(&ring->sq_args, ring->sq_tail++, sqe->arg_off, sqe->arg_len);
	sqe->resv2 = 0;
}

/*
 * One thread's put comes before another's pop of it. If the server that orders them is another
 * process, ThreadSanitizer cannot see that, and has to be shown.
 */
static inline void order_for_sanitizer(struct stage_ring *ring)
{
	if (HAVE_THREAD_SANITIZER && !ring->server_ring)
		add_fetch(&ring->ctx->refs, 0);
}

static inline uint32_t ring_ready(struct stage_ring *ring)
{
	/* Pairs with the server's release, which follows its CQEs and their arguments. */
	ring->cq_tail = load_acquire(&ring->mem.header->cq_tail);
	order_for_sanitizer(ring);
	return ring->cq_tail - ring->cq_head;
}

static inline const void *cqe_args(const struct stage_ring *ring, const struct stage_cqe *cqe)
{
	return ring->mem.cq_args + cqe->arg_off;
}

/* queue.c */
int ring_submit(struct stage_ring *ring, bool to_wait);
uint32_t ring_reclaim_args(struct stage_ring *ring, uint32_t len);
/* Room for the pending SQE's arguments, or NULL if the area is full. */
void *ring_reserve_args(struct stage_ring *ring, uint32_t len);
/* Queues an SQE as it is, in the room kept for cancels too. False if it is full. */
bool ring_queue_raw(struct stage_ring *ring, const struct stage_sqe *sqe, const void *args);
/* Whether completions wait for room. Tells the server if some has been made. */
bool ring_backlogged(struct stage_ring *ring);

/* Where @len bytes of arguments could go, or ARG_FIFO_FULL. */
static inline uint32_t ring_find_args(struct stage_ring *ring, uint32_t len)
{
	uint32_t off;

	if (ring->cq_head == ring->sq_tail)
		arg_fifo_reclaim(&ring->sq_args, ring->sq_tail, ring->sq_tail);
	off = arg_fifo_find(&ring->sq_args, len);
	if (unlikely(off == ARG_FIFO_FULL))
		return ring_reclaim_args(ring, len);
	fetch_args_to_write(ring->mem.sq_args + off);
	return off;
}

/* The oldest unseen completion, if it has been noticed already. */
static inline const struct stage_cqe *ring_head(const struct stage_ring *ring)
{
	if (unlikely(ctx_inherited(ring->ctx) || ring->cq_head == ring->cq_tail))
		return NULL;
	return &ring->mem.cqes[ring->cq_head & ring->mem.mask];
}
