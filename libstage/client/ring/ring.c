/* Making a ring, and freeing it without losing what is in flight. */
#include "client/ring/ring.h"

#include <stdlib.h>

#include "client/prep/prep.h"
#include "client/ring/holds.h"
#include "io/socket.h"
#include "io/wait/sleep.h"

static void ring_destroy(struct stage_ring *ring)
{
	fd_close(ring->poll_fd);
	ring->ctx->transport->close_ring(ring);
	socket_close(ring->doorbell);
	holds_destroy(ring);
	arg_fifo_destroy(&ring->sq_args);
	free(ring->reserve);
	free(ring);
}

static void unlist_and_destroy(struct stage_ring *ring)
{
	pthread_mutex_lock(&ring->ctx->lock);
	list_del(&ring->link);
	pthread_mutex_unlock(&ring->ctx->lock);
	ring_destroy(ring);
}

/* Frees the ring once nothing is in flight. Until then it is an orphan, and its puts may start. */
static bool free_when_drained(struct stage_ring *ring, uint64_t deadline)
{
	struct stage_ctx *ctx = ring->ctx;

	if (ring_drain(ring, (struct patience){ deadline }) != -ETIMEDOUT) {
		unlist_and_destroy(ring);
		return true;
	}
	pthread_mutex_lock(&ctx->lock);
	list_add_tail(&ctx->orphans, &ring->spare_link);
	pthread_mutex_unlock(&ctx->lock);
	return false;
}

static void free_orphans(struct stage_ctx *ctx)
{
	struct stage_ring *ring;

	do {
		pthread_mutex_lock(&ctx->lock);
		ring = list_first(&ctx->orphans, struct stage_ring, spare_link);
		if (ring)
			list_del(&ring->spare_link);
		pthread_mutex_unlock(&ctx->lock);
	} while (ring && free_when_drained(ring, LOOP_NO_SLEEP));
}

int ring_make(struct stage_ctx *ctx, unsigned int entries, struct patience patience,
	      struct stage_ring **ringp)
{
	struct stage_ring *ring;
	int ret;

	free_orphans(ctx);
	/* Aligned, so that the rings of two threads share no cache line. */
	ring = aligned_alloc(64, align_up(sizeof(*ring), 64));
	if (!ring)
		return fail_nomem();
	*ring = (struct stage_ring){ .ctx = ctx, .entries = entries, .poll_fd = -1 };
	ring->spin.disabled = ctx->flags & STAGE_OPEN_NO_SPIN;
	ret = ctx->transport->open_ring(ring, entries, patience);
	if (ret) {
		free(ring);
		return ret;
	}
	ring_mem_init(&ring->mem, ring->shm.base, &ring->layout);
	if (!(ctx->features & STAGE_FEAT_GIVE_UP))
		ring->mem.claims = &ring->unshared_claims;
	store_relaxed(&ring->mem.claims->undo_at_end, 1);
	ret = arg_fifo_init(&ring->sq_args, &ring->mem);
	if (!ret && ctx->io == STAGE_IO_URING)
		ret = sleep_check_uring();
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

int stage_ring_new(struct stage_ctx *ctx, unsigned int entries, struct stage_ring **ringp)
{
	int ret = ctx_check(ctx);

	if (ret)
		return ret;
	ret = ring_make(ctx, entries, (struct patience){ stage_give_up_time(ctx, &no_wait) },
			ringp);
	if (!ret)
		(*ringp)->drops_pops = true;
	return ret;
}

int stage_ring_new_opts(struct stage_ctx *ctx, unsigned int entries, const struct stage_opts *given,
			struct stage_ring **ringp)
{
	struct stage_opts opts;
	int ret = ctx_check(ctx) ?: opts_read(&opts, given, 0, false);

	if (ret)
		return ret;
	return ring_make(
		ctx, entries,
		ctx_patience(ctx, stage_give_up_time(ctx, opts.deadline ? &opts : &no_wait)),
		ringp);
}

static void drop_unwanted(struct stage_ring *ring)
{
	const struct stage_cqe *cqe;

	ring->sq_tail = ring->sq_published;
	/* Or a pop of this ring could get a lease's key, and an old server cannot undo the pop. */
	if (!(ring->ctx->features & STAGE_FEAT_GIVE_UP) && !ring->ctx->close_by &&
	    stage_ring_in_flight(ring))
		ring_give_up_all(ring);
	while (ring->drops_pops && (cqe = stage_ring_peek_cqe(ring))) {
		if (cqe->opcode == STAGE_OP_POP)
			ring_mark_delivered(ring);
		ring_discard_head(ring, cqe);
	}
}

static void give_up_rest(struct stage_ring *ring, uint64_t deadline)
{
	const struct stage_cqe *cqe;

	/* The caller's own cancels may have taken all the room. */
	while (stage_ring_in_flight(ring) && ring_give_up_all(ring) == -EBUSY &&
	       !ring_await(ring, (struct patience){ deadline }, &cqe))
		ring_discard_head(ring, cqe);
}

void stage_ring_free(struct stage_ring *ring)
{
	struct stage_ctx *ctx;
	uint64_t deadline;

	if (!ring || ctx_inherited(ring->ctx))
		return;
	ctx = ring->ctx;
	deadline = stage_deadline(ctx->grace);
	drop_unwanted(ring);
	give_up_rest(ring, deadline);
	if (free_when_drained(ring, deadline))
		free_orphans(ctx);
}

/* Acks, returns and closes still take effect if a silent server runs again. So do posted puts. */
static void leave_to_server(struct stage_ring *ring)
{
	if (!ring->keeps_puts)
		ring_withdraw_puts(ring);
	store_relaxed(&ring->ctx->keeps_refs, true);
	ring_outlast_process(ring);
}

void ring_abandon(struct stage_ring *ring)
{
	ring->keeps_puts = true;
	stage_ring_submit(ring);
	free_when_drained(ring, LOOP_NO_SLEEP);
}

void rings_give_up_all(struct stage_ctx *ctx)
{
	struct stage_ring *ring;

	/* In this order, so that a key that one ring gives back is not dropped by the next. */
	list_for_each(ring, &ctx->rings, link)
		drop_unwanted(ring);
	list_for_each(ring, &ctx->rings, link)
		if (!ring->keeps_puts)
			give_up_rest(ring, ctx->close_by);
}

void rings_free_all(struct stage_ctx *ctx)
{
	struct stage_ring *ring, *next;

	list_for_each(ring, &ctx->rings, link)
		if (ring_drain(ring, (struct patience){ ctx->close_by }) == -ETIMEDOUT)
			leave_to_server(ring);
	list_for_each_safe(ring, next, &ctx->rings, link)
		unlist_and_destroy(ring);
}
