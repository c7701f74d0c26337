/* The client's side of a ring. */
#ifndef CLIENT_RING_H
#define CLIENT_RING_H

#include "client/context.h"
#include "io/loop.h"
#include "io/ring_mem.h"
#include "io/shm.h"
#include "io/spin.h"

enum draft_state {
	DRAFT_NONE,
	DRAFT_BLANK,
	DRAFT_PREPARED,
};

/* A buffer that a put names, kept until the server has started that put and so holds it too. */
struct hold {
	struct stage_buf *buf;
	uint32_t sq_index;
};

struct stage_ring {
	/*
	 * The SQE that the caller is filling. Building it here lets a failed prep leave no trace,
	 * and touches the shared cache line once.
	 */
	struct stage_sqe draft;
	enum draft_state draft_state;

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
	struct loop *loop;
	struct watch doorbell, death;
	bool rang, hung_up;
	int poll_fd;

	void *reserve; /* of a blocking read, for its tuple if malloc() fails */
	struct list link, spare_link;
	struct stage_ring_layout layout;
	struct shm shm;
	struct server_ring *server_ring; /* if the server is in this process */
};

static inline struct stage_ring *draft_ring(struct stage_sqe *sqe)
{
	return container_of(sqe, struct stage_ring, draft);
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

/* ring.c */
/* Room for the draft's arguments, or NULL if the area is full. */
void *ring_draft_args(struct stage_ring *ring, uint32_t len);
/* After holds_reserve(), holds_add() takes over a reference until the draft has been started. */
int holds_reserve(struct stage_ring *ring, unsigned int nr);
void holds_add(struct stage_ring *ring, struct stage_buf *buf);
/* Undoes those of a draft that failed. */
void holds_undo(struct stage_ring *ring);
/* Whether completions wait for room. Tells the server if some has been made. */
bool ring_backlogged(struct stage_ring *ring);

static inline const struct stage_cqe *ring_peek(struct stage_ring *ring)
{
	if (ctx_inherited(ring->ctx))
		return NULL;
	if (unlikely(ring->cq_head == ring->cq_tail) && !ring_ready(ring) &&
	    !(ring_backlogged(ring) && ring_ready(ring)))
		return NULL;
	return &ring->mem.cqes[ring->cq_head & ring->mem.mask];
}

/* Checks that @cqe is the oldest unseen one, that it succeeded, and that its result is there. */
static inline int cqe_check(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	if (unlikely(!cqe || cqe != ring_peek(ring)))
		return ctx_check_owner(ring->ctx) ?:
			       fail(-EINVAL, "that is not the ring's oldest unseen completion");
	if (unlikely(cqe->res < 0))
		return stage_cqe_result(ring, cqe);
	return unlikely(ring->head_taken) ? fail(-EINVAL, "the result has been taken already") : 0;
}

/* wait.c */
int ring_watch(struct stage_ring *ring);
void ring_unwatch(struct stage_ring *ring);

/* result.c */
/* Gives back the references of a result that nobody took. */
void cqe_drop_refs(struct stage_ring *ring, const struct stage_cqe *cqe);
/* Makes sure that the ring's next stage_cqe_take() cannot run out of memory. */
int ring_reserve_tuple(struct stage_ring *ring);

#endif
