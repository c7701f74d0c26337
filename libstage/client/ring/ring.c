/* Making a ring, and freeing it without losing what is in flight. */
#include "client/ring/ring.h"

#include <stdlib.h>

#include "client/ring/holds.h"
#include "io/sleep.h"
#include "io/socket.h"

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

/* Nacks a lease whose token nobody has seen, since nothing else would end it. */
static void return_unseen_lease(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	const struct stage_lease_record *lease = cqe_args(ring, cqe);
	struct stage_sqe nack = { STAGE_OP_NACK, .value = lease->token };

	stage_ring_cqe_seen(ring);
	ring_queue_raw(ring, &nack, NULL);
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
		/* The server returns a closing context's leases, once all its rings are shut. */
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
