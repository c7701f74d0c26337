#include "client/call.h"

#include <string.h>

#include "io/undo.h"

/* After a signal, how long a call that may wait gives the server to answer its cancel. */
#define MOMENT (20 * STAGE_MSEC)

/* Only one request is ever in flight, but with more slots the server checks the head less often. */
#define CALL_RING_ENTRIES 4

enum {
	TAG_REQUEST,
	TAG_OTHER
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

static struct patience patience_of(struct call *call, const struct stage_ctx *ctx)
{
	if (!call->give_up_time && call->opts)
		call->give_up_time = stage_give_up_time(ctx, call->opts);
	return ctx_patience(ctx, call->give_up_time);
}

static bool never_waits(const struct call *call)
{
	return call->opts && call->opts->size >= offsetof(struct stage_opts, nr_fields) &&
	       call->opts->flags & STAGE_NOWAIT;
}

/* How long to carry on after a signal, so that one ends no call that would not have waited. */
static struct patience last_chance(const struct call *call, const struct stage_ctx *ctx)
{
	uint64_t time = never_waits(call) ? ctx->grace : min_u64(ctx->grace, MOMENT);

	return (struct patience){ earlier_deadline(stage_deadline(time), call->give_up_time) };
}

static int interrupted(int cause)
{
	errno = -cause;
	return fail_errno("the wait was given up");
}

/* A ring costs descriptors, so there are only as many as there have been calls at once. */
static struct stage_ring *borrow_any(struct stage_ctx *ctx)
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
	return ring;
}

int calls_add_ring(struct stage_ctx *ctx, const struct stage_opts *opts)
{
	struct call call;
	int ret = call_begin(&call, ctx, opts);

	if (!ret)
		give_back(call.ring);
	return ret;
}

/* Gets an empty ring. One that is not stays in @call. */
static int try_empty_ring(struct call *call, struct stage_ctx *ctx, struct patience patience)
{
	if (call->ring)
		return ring_drain(call->ring, patience);
	return ring_make(ctx, CALL_RING_ENTRIES, patience, &call->ring);
}

static __noinline int find_empty_ring(struct call *call, struct stage_ctx *ctx)
{
	int ret;

	call->ring = call->ring ?: borrow_any(ctx);
	ret = try_empty_ring(call, ctx, patience_of(call, ctx));
	if (ret == -EINTR) {
		call->signalled = true;
		ret = try_empty_ring(call, ctx, last_chance(call, ctx));
		ret = ret == -ETIMEDOUT ? interrupted(-EINTR) : ret;
	}
	if (ret && call->ring)
		give_back(call->ring);
	return ret;
}

int call_begin(struct call *call, struct stage_ctx *ctx, const struct stage_opts *opts)
{
	int ret = ctx_check(ctx);

	if (unlikely(ret))
		return ret;
	*call = (struct call){ exchange(own_slot(ctx), NULL), .opts = opts };
	if (unlikely(!call->ring || call->ring->cq_head != call->ring->sq_tail))
		ret = find_empty_ring(call, ctx);
	if (likely(!ret))
		call->sqe = stage_ring_get_sqe(call->ring);
	return ret;
}

int call_begin_posted(struct call *call, struct stage_ctx *ctx)
{
	struct patience patience = { stage_deadline(ctx->grace) };
	int ret = ctx_check(ctx);

	if (ret)
		return ret;
	*call = (struct call){ exchange(own_slot(ctx), NULL) ?: borrow_any(ctx),
			       .give_up_time = patience.until };
	ret = try_empty_ring(call, ctx, patience);
	if (!call->ring)
		return ret;
	/* If the server is silent, the request queues behind those that it has yet to answer. */
	call->sqe = ring_get_any_sqe(call->ring);
	if (call->sqe)
		return 0;
	give_back(call->ring);
	return ret;
}

int calls_await_ring(struct stage_ctx *ctx)
{
	struct call call = { borrow_any(ctx) };
	int ret = try_empty_ring(&call, ctx, (struct patience){ .interruptible = true });

	if (call.ring)
		give_back(call.ring);
	return ret;
}

void call_end_posted(struct call *call)
{
	if (stage_ring_in_flight(call->ring))
		ring_submit_and_spin(call->ring);
	ring_drain(call->ring, (struct patience){ call->give_up_time });
	give_back(call->ring);
}

void call_set_text(struct call *call, const char *text)
{
	size_t len = strnlen(text, STAGE_MAX_MESSAGE);

	memcpy(ring_reserve_args(call->ring, len), text, len);
}

/* Waits for the request's own completion. */
static int await_answer(struct call *call, struct patience patience)
{
	int ret;

	while (!(ret = ring_await(call->ring, patience, &call->cqe)) &&
	       call->cqe->user_data != TAG_REQUEST)
		stage_ring_cqe_seen(call->ring);
	return ret;
}

/* Whether the server is at work on the request, as when it opens a GPU, and not silent. */
static bool server_is_busy(struct call *call)
{
	struct stage_ring *ring = call->ring;
	const struct stage_cqe *cqe;

	if (load_acquire(&ring->mem.header->sq_head) != ring->sq_tail ||
	    !ring_queue_raw(ring, &(struct stage_sqe){ STAGE_OP_NOP, .user_data = TAG_OTHER },
			    NULL))
		return false;
	return !ring_await(ring, (struct patience){ stage_deadline(ring->ctx->grace) }, &cqe);
}

static int why_given_up(const struct call *call, int cause)
{
	return cause == -ETIMEDOUT ? ctx_silent(call->ring->ctx) : interrupted(cause);
}

/* The request may win the race with its cancel. Then the call succeeds, and nothing is lost. */
static int result_after_cancel(struct call *call, int cause)
{
	if (call->cqe->res == -ECANCELED)
		return why_given_up(call, cause);
	return stage_cqe_result(call->ring, call->cqe);
}

static __cold int give_up(struct call *call, unsigned int opcode, int cause)
{
	struct stage_ring *ring = call->ring;
	struct stage_ctx *ctx = ring->ctx;
	struct patience for_fate = { earlier_deadline(stage_deadline(ctx->grace),
						      call->give_up_time) };
	int ret;

	if (cause != -ETIMEDOUT) {
		if (!never_waits(call))
			stage_ring_cancel(ring, TAG_REQUEST, TAG_OTHER);
		ret = await_answer(call, last_chance(call, ctx));
		if (ret != -ETIMEDOUT)
			return ret ?: result_after_cancel(call, cause);
	}
	ret = stage_ring_give_up(ring, TAG_REQUEST, TAG_OTHER);
	if (ret < 0)
		return ret;
	if (ret || opcode_only_takes(opcode) || opcode == STAGE_OP_STAT ||
	    opcode == STAGE_OP_CONTAINS || opcode == STAGE_OP_KEYS || opcode == STAGE_OP_CATCH_UP)
		return why_given_up(call, cause);
	ret = await_answer(call, for_fate);
	if (ret != -ETIMEDOUT)
		return ret ?: result_after_cancel(call, cause);
	return fail(
		-EINPROGRESS,
		"the server at \"%s\" does not answer: the request takes effect whole, or not at all",
		ctx->endpoint.text);
}

static __noinline int sleep_for_answer(struct call *call)
{
	/* Read now, since later requests may reuse the slot. */
	bool may_be_slow = never_waits(call) && !call->sqe->deadline;
	unsigned int opcode = call->sqe->opcode;
	int ret;

	if (call->signalled)
		return give_up(call, opcode, -EINTR);
	while ((ret = await_answer(call, patience_of(call, call->ring->ctx))) == -ETIMEDOUT &&
	       may_be_slow && server_is_busy(call))
		call->give_up_time = 0;
	if (!ret)
		return stage_cqe_result(call->ring, call->cqe);
	return ret == -ECONNRESET ? ret : give_up(call, opcode, ret);
}

int call_run(struct call *call)
{
	if (!ring_submit_and_spin(call->ring))
		return sleep_for_answer(call);
	call->cqe = ring_head(call->ring);
	return stage_cqe_result(call->ring, call->cqe);
}

void call_end(struct call *call)
{
	if (likely(call->cqe))
		stage_ring_cqe_seen(call->ring);
	give_back(call->ring);
}
