#include "client/call.h"

#include <string.h>

/* Only one request is ever in flight, but with more slots the server checks the head less often. */
#define CALL_RING_ENTRIES 4

enum {
	TAG_REQUEST,
	TAG_CANCEL
};

/* A thread mostly gets back the ring that it used last, which is still in its cache. */
static struct stage_ring **own_slot(struct stage_ctx *ctx)
{
	uint64_t mixed = (uintptr_t)pthread_self() * UINT64_C(0x9e3779b97f4a7c15);

	return &ctx->spare_slots[(mixed >> 48) % NR_SPARE_SLOTS].ring;
}

static void give_back(struct stage_ring *ring)
{
	struct stage_ctx *ctx = ring->ctx;
	struct stage_ring *none = NULL;

	if (likely(compare_exchange(own_slot(ctx), &none, ring)))
		return;
	pthread_mutex_lock(&ctx->lock);
	list_add_head(&ctx->spare_rings, &ring->spare_link);
	pthread_mutex_unlock(&ctx->lock);
}

/* A ring costs descriptors, so there are only as many as there have been calls at once. */
static int borrow_any(struct stage_ctx *ctx, struct stage_ring **ringp)
{
	struct stage_ring *ring;

	pthread_mutex_lock(&ctx->lock);
	ring = list_first(&ctx->spare_rings, struct stage_ring, spare_link);
	if (ring)
		list_del(&ring->spare_link);
	pthread_mutex_unlock(&ctx->lock);
	for (int i = 0; !ring && i < NR_SPARE_SLOTS; i++)
		if (load_relaxed(&ctx->spare_slots[i].ring))
			ring = exchange(&ctx->spare_slots[i].ring, NULL);
	*ringp = ring;
	return ring ? 0 : stage_ring_new(ctx, CALL_RING_ENTRIES, ringp);
}

int calls_add_ring(struct stage_ctx *ctx)
{
	struct stage_ring *ring;
	int ret = stage_ring_new(ctx, CALL_RING_ENTRIES, &ring);

	if (!ret)
		give_back(ring);
	return ret;
}

int call_begin(struct call *call, struct stage_ctx *ctx)
{
	int ret = ctx_check(ctx);

	if (unlikely(ret))
		return ret;
	call->ring = exchange(own_slot(ctx), NULL);
	ret = likely(call->ring) ? 0 : borrow_any(ctx, &call->ring);
	if (unlikely(ret))
		return ret;
	call->sqe = stage_ring_get_sqe(call->ring);
	call->cqe = NULL;
	return 0;
}

void call_set_text(struct call *call, const char *text)
{
	size_t len = strnlen(text, STAGE_MAX_MESSAGE);

	memcpy(ring_reserve_args(call->ring, len), text, len);
}

/* Waits through signals, since a request must not outlive its call. */
static int wait_regardless(struct stage_ring *ring, const struct stage_cqe **cqep)
{
	int ret;

	while ((ret = stage_ring_wait_cqe(ring, 0, cqep)) && ret != -ECONNRESET)
		;
	return ret;
}

/* The request may win the race with its cancel. Then the call succeeds, and nothing is lost. */
static __cold int abandon(struct call *call, int cause)
{
	int ret;

	stage_ring_cancel(call->ring, TAG_REQUEST, TAG_CANCEL);
	while (!(ret = wait_regardless(call->ring, &call->cqe)) &&
	       call->cqe->user_data == TAG_CANCEL)
		stage_ring_cqe_seen(call->ring);
	if (ret)
		return ret;
	if (call->cqe->res != -ECANCELED)
		return stage_cqe_result(call->ring, call->cqe);
	errno = -cause;
	return fail_errno("the wait was given up");
}

int call_run(struct call *call)
{
	int ret = stage_ring_wait_cqe(call->ring, 0, &call->cqe);

	if (likely(!ret))
		return stage_cqe_result(call->ring, call->cqe);
	return ret == -ECONNRESET ? ret : abandon(call, ret);
}

void call_end(struct call *call)
{
	struct stage_ring *ring = call->ring;
	const struct stage_cqe *cqe;

	stage_ring_cqe_seen(ring);
	/* A cancel is still in flight. Wait for it, and keep the call's own message. */
	if (unlikely(stage_ring_in_flight(ring))) {
		char message[STAGE_MAX_MESSAGE + 1];

		memcpy(message, stage_last_error(), sizeof(message));
		while (stage_ring_in_flight(ring) && !wait_regardless(ring, &cqe))
			stage_ring_cqe_seen(ring);
		error_set("%s", message);
	}
	give_back(ring);
}

int call_on_map(struct stage_map *map, enum stage_op opcode, uint64_t value, const char *text)
{
	struct call call;
	int ret = call_begin_on(&call, map);

	if (unlikely(ret))
		return ret;
	call.sqe->map = map->id;
	call.sqe->value = value;
	if (text)
		call_set_text(&call, text);
	prep_finish(call.sqe, opcode, NULL);
	ret = call_run(&call);
	call_end(&call);
	return ret;
}
