/* The client's side of a ring. */
#pragma once

#include "client/context.h"
#include "io/ring_mem.h"
#include "io/shm.h"
#include "io/wait/loop.h"
#include "io/wait/spin.h"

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
	uint32_t next_cq_args;	   /* a guess at where the next result's arguments begin */
	bool head_taken;	   /* the result at @cq_head */
	uint32_t withdraw_from;	   /* the SQ index after that of the last request given up */
	bool giving_up;		   /* until the server has started the last give-up */
	bool room_made;		   /* since the server was last told */
	struct arg_fifo sq_args;
	struct {
		struct hold *slots;
		uint32_t head, tail, size;
	} holds;

	struct spin spin;
	int doorbell;
	bool rang, hung_up;
	bool drops_pops; /* that are ready and unseen when it is freed */
	bool keeps_puts; /* its end withdraws and cancels none */
	int poll_fd;

	void *reserve;	   /* of a blocking read, for its tuple if malloc() fails */
	uint32_t last_map; /* of a blocking pop, for an old server, which keeps no receipt */
	struct list link, spare_link;
	struct stage_ring_layout layout;
	struct shm shm;
	struct server_ring *server_ring; /* if the server is in this process */
	struct server_ring *polled_ring; /* in its place, if it is left to the server's pollers */
	struct stage_ring_claims unshared_claims; /* for a server without STAGE_FEAT_GIVE_UP */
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

/* No more requests are in flight than there are slots, so this slot's last SQE has been read. */
static inline struct stage_sqe *ring_new_sqe(struct stage_ring *ring, uint32_t limit)
{
	struct stage_sqe *sqe = ring_pending_sqe(ring);

	if (unlikely(ctx_inherited(ring->ctx) || ring->sq_tail - ring->cq_head >= limit))
		return NULL;
	fetch_to_write(&ring->mem.sqes[(ring->sq_tail + AHEAD_ENTRIES) & ring->mem.mask]);
	*sqe = (struct stage_sqe){ .resv2 = (uintptr_t)ring };
	return sqe;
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

/* Has the server start what is left in the ring, even if this process has ended by then. */
static inline void ring_outlast_process(struct stage_ring *ring)
{
	store_relaxed(&ring->mem.claims->serve_at_end, 1);
}

/* Whether the server may still rewrite completions, which must stay out of sight meanwhile. */
static inline bool ring_is_giving_up(struct stage_ring *ring)
{
	/* Pairs with the server's release, which follows the rewriting. */
	if (unlikely(ring->giving_up))
		ring->giving_up =
			!ring->hung_up && (int32_t)(ring->mem.claims->give_up_end -
						    load_acquire(&ring->mem.header->sq_head)) > 0;
	return ring->giving_up;
}

static inline uint32_t ring_ready(struct stage_ring *ring)
{
	/* Pairs with the server's release, which follows its CQEs and their arguments. */
	if (likely(!ring_is_giving_up(ring)))
		ring->cq_tail = load_acquire(&ring->mem.header->cq_tail);
	order_for_sanitizer(ring);
	return ring->cq_tail - ring->cq_head;
}

static inline const void *cqe_args(const struct stage_ring *ring, const struct stage_cqe *cqe)
{
	return ring->mem.cq_args + cqe->arg_off;
}

/* The result at the head has reached the caller, so the server must never undo it. */
static inline void ring_mark_delivered(struct stage_ring *ring)
{
	store_relaxed(&ring->mem.claims->cq_taken, ring->cq_head + 1);
}

static inline void ring_mark_taken(struct stage_ring *ring)
{
	ring->head_taken = true;
	ring_mark_delivered(ring);
}

/* ring.c */
int ring_make(struct stage_ctx *ctx, unsigned int entries, struct patience patience,
	      struct stage_ring **ringp);
/* A context's close calls these in turn. They wait no longer than until its @close_by. */
void rings_give_up_all(struct stage_ctx *ctx);
void rings_free_all(struct stage_ctx *ctx);
/* Frees it once a silent server has answered all its requests, of which none is given up. */
void ring_abandon(struct stage_ring *ring);

/* give_up.c */
/* As ring_queue_cancel(), but what it names is undone, and stays out of sight until then. */
int ring_queue_give_up(struct stage_ring *ring, uint16_t flags, uint64_t target,
		       uint64_t user_data);
/* Gives up all reads, opens and allocations, and cancels all else that is parked. */
int ring_give_up_all(struct stage_ring *ring);
/* Withdraws the puts that the server has not begun. */
void ring_withdraw_puts(struct stage_ring *ring);
/* Marks the oldest completion seen, and undoes its result if nobody has taken that. */
void ring_discard_head(struct stage_ring *ring, const struct stage_cqe *cqe);
/* Discards completions until nothing is in flight. */
int ring_drain(struct stage_ring *ring, struct patience patience);

/* wait.c. Submits and spins for a completion. Unless one came, the caller must ring_await(). */
bool ring_submit_and_spin(struct stage_ring *ring);
/* Submits, and sleeps until there is a completion. */
int ring_await(struct stage_ring *ring, struct patience patience, const struct stage_cqe **cqep);

/* queue.c */
int ring_submit(struct stage_ring *ring, bool to_wait);
uint32_t ring_reclaim_args(struct stage_ring *ring, uint32_t len);
/* Room for the pending SQE's arguments, or NULL if the area is full. */
void *ring_reserve_args(struct stage_ring *ring, uint32_t len);
/* The pending SQE, in the room kept for cancels too. NULL if that is full. */
struct stage_sqe *ring_get_any_sqe(struct stage_ring *ring);
int ring_queue_cancel(struct stage_ring *ring, uint16_t flags, uint64_t target, uint64_t user_data);
/* Queues an SQE as it is, in the room kept for cancels too. False if it is full. */
bool ring_queue_raw(struct stage_ring *ring, const struct stage_sqe *sqe, const void *args);
/* Marks seen, all at once, the oldest completions that say nothing but that they succeeded. */
void ring_skip_successes(struct stage_ring *ring);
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
