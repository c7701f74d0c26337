/* Waiting for posted puts: for room in the window, for their start, and for their end. */
#include "client/call.h"
#include "client/interrupt.h"
#include "client/posted/window.h"
#include "server/server.h"

static int ask_to_catch_up(struct stage_map *map, uint16_t flags, const struct stage_opts *opts)
{
	struct call call;
	int ret = call_begin(&call, map->ctx, opts);

	if (ret)
		return ret;
	call.sqe->map = map->id;
	call.sqe->flags = flags;
	prep_finish(call.sqe, STAGE_OP_CATCH_UP, NULL);
	ret = call_finish(&call, 0);
	if (!ret && unlikely(load_relaxed(&map->ctx->silent_until)))
		store_relaxed(&map->ctx->silent_until, 0);
	return ret;
}

/* These two need no lock. */
static bool all_have_started(const struct stage_ring *ring)
{
	return load_relaxed(&ring->mem.header->sq_tail) == load_acquire(&ring->mem.header->sq_head);
}

static bool all_have_ended(const struct stage_ring *ring)
{
	return load_relaxed(&ring->mem.header->sq_tail) == load_acquire(&ring->mem.header->cq_tail);
}

int posted_catch_up(struct posted *posted, const struct stage_opts *opts)
{
	struct stage_ring *ring = posted->ring;

	if (!ring || ctx_inherited(ring->ctx) || all_have_started(ring))
		return 0;
	if (!ring->polled_ring)
		return ask_to_catch_up(posted->map, 0, opts);
	server_submit(ring->polled_ring);
	return 0;
}

int window_admit_all(struct posted *posted, const struct stage_opts *opts)
{
	if (!posted->ring || all_have_ended(posted->ring))
		return 0;
	return ask_to_catch_up(posted->map, STAGE_SQE_ALL, opts);
}

static bool may_wait(const struct stage_opts *opts)
{
	return !(opts->flags & STAGE_NOWAIT) && !deadline_passed(opts->deadline);
}

int window_would_wait(const struct posted *posted, const struct stage_opts *opts)
{
	if (opts->flags & (STAGE_NOWAIT | STAGE_NO_ASK))
		return fail(-EAGAIN, "the request would have to wait");
	return fail(-ETIMEDOUT, "map \"%s\": timed out: earlier posted puts have not ended",
		    map_name(posted->map));
}

/* A call that may not wait still outlasts a holder that is only queueing its put. */
static __noinline int wait_for_lock(struct posted *posted, const struct stage_opts *opts)
{
	const struct stage_ctx *ctx = posted->map->ctx;
	uint64_t give_up = stage_give_up_time(ctx, opts);

	while (!(opts->flags & STAGE_NO_ASK)) {
		bool patient = may_wait(opts);
		int ret;

		if (!patient && (load_relaxed(&posted->stalled) || deadline_passed(give_up)))
			break;
		ret = mutex_lock(&posted->lock,
				 patient ? opts->deadline : stage_deadline(STAGE_MSEC));
		if (!ret)
			return 0;
		if (ret == -EINTR && patient && !(ctx->flags & STAGE_OPEN_RESTART))
			return fail(ret, "a signal ended the wait");
	}
	return window_would_wait(posted, opts);
}

/* Whether no more than @nr puts are in flight, and the window has room for @bytes. */
static bool has_room(const struct posted *posted, unsigned int nr, uint64_t bytes)
{
	const struct stage_ring *ring = posted->ring;
	uint64_t held = posted->bytes - posted->bytes_before[ring->cq_head % STAGE_MAX_POSTED];

	return ring->sq_tail == ring->cq_head || (ring->sq_tail - ring->cq_head <= nr &&
						  (!bytes || held + bytes <= posted->window_bytes));
}

static int await_completion(struct posted *posted, uint64_t deadline)
{
	const struct stage_cqe *cqe;
	int ret;

	if (ring_submit_and_spin(posted->ring))
		return 0;
	store_relaxed(&posted->stalled, true);
	ret = ring_await(posted->ring, ctx_patience(posted->map->ctx, deadline), &cqe);
	store_relaxed(&posted->stalled, false);
	return ret == -ETIMEDOUT ? 0 : ret;
}

/*
 * A call that may not wait fails for a full map, and not for a server that has yet to look. It asks
 * twice: the first answer leaves the server together with those of the puts, and may pass them.
 */
int window_wait_for_room(struct posted *posted, unsigned int nr, uint64_t bytes,
			 const struct stage_opts *opts)
{
	bool patient = may_wait(opts);
	int ret, rounds = 0;

	while (!(ret = window_reap(posted)) && !has_room(posted, nr, bytes)) {
		if (opts->flags & STAGE_NO_ASK || (patient ? !may_wait(opts) : rounds == 2))
			return window_would_wait(posted, opts);
		ret = patient ? await_completion(posted, opts->deadline) :
				ask_to_catch_up(posted->map, 0, opts);
		rounds += !patient;
		if (ret)
			return window_blame_unanswered(posted, ret);
	}
	return ret;
}

void window_note_silence(struct posted *posted)
{
	struct stage_ctx *ctx = posted->map->ctx;

	store_relaxed(&ctx->silent_until, stage_give_up_time(ctx, &no_wait));
}

static int step_and_unlock(struct posted *posted, const struct stage_opts *opts,
			   window_step_fn *step, const void *arg)
{
	int ret = step(posted, opts, arg);

	mutex_unlock(&posted->lock);
	return ret;
}

/* @opts are those of a slice of the call, which has @whole. */
static int with_lock(struct posted *posted, const struct stage_opts *opts,
		     const struct stage_opts *whole, window_step_fn *step, const void *arg)
{
	struct per_thread *own;
	int ret;

	if (likely(!(opts->flags & STAGE_PAST_BOUNDS) && mutex_trylock(&posted->lock)))
		return step_and_unlock(posted, opts, step, arg);
	/* Several waits follow each other here, and have one grace between them. */
	own = per_thread();
	own->gives_up_by = stage_give_up_time(posted->map->ctx, whole);
	/* This frees a thread that waits for room with the lock. It may then post some more. */
	if (opts->flags & STAGE_PAST_BOUNDS && load_relaxed(&posted->stalled))
		window_admit_all(posted, opts->deadline ? opts : &no_wait);
	ret = mutex_trylock(&posted->lock) ? 0 : wait_for_lock(posted, opts);
	ret = ret ?: step_and_unlock(posted, opts, step, arg);
	own->gives_up_by = 0;
	return ret;
}

int window_in_slices(struct posted *posted, const struct stage_opts *opts, window_step_fn *step,
		     const void *arg)
{
	const struct stage_ctx *ctx = posted->map->ctx;
	struct patience patience = ctx_patience(ctx, opts->deadline);
	struct stage_opts slice = *opts;
	int ret;

	if (!patience.interruptible || !per_thread()->check.fn)
		return with_lock(posted, opts, opts, step, arg);
	/* These wait only for the server, which has the peer timeout for all the slices. */
	if (opts->flags & STAGE_NOWAIT || (opts->flags & STAGE_PAST_BOUNDS && !opts->deadline))
		patience.until =
			earlier_deadline(patience.until, stage_give_up_time(ctx, &no_wait));
	do {
		struct interrupt_check check;

		slice.deadline = patience_slice(patience).until;
		check = interrupt_suspend();
		ret = with_lock(posted, &slice, opts, step, arg);
		interrupt_resume(check);
	} while (patience_goes_on(patience, &ret));
	return ret;
}

static int flush(struct posted *posted, const struct stage_opts *opts, const void *unused)
{
	int ret = window_reap(posted);

	if (!ret && opts->flags & STAGE_PAST_BOUNDS)
		ret = window_blame_unanswered(
			posted, window_admit_all(posted, opts->deadline ? opts : &no_wait));
	return ret ?: window_wait_for_room(posted, 0, 0, opts);
}

int stage_flush(struct stage_map *map, const struct stage_opts *given)
{
	struct stage_opts opts;
	int ret = window_read_arguments(map, &opts, given,
					STAGE_NOWAIT | STAGE_NO_ASK | STAGE_PAST_BOUNDS);

	if (!ret && opts.flags & STAGE_NO_ASK && opts.flags & STAGE_PAST_BOUNDS)
		return fail(-EINVAL, "a flush past the bounds has to ask the server");
	if (ret || !map->posted || !map->posted->ring)
		return ret;
	ret = window_in_slices(map->posted, &opts, flush, NULL);
	if (ret == -ETIMEDOUT && opts.flags & STAGE_PAST_BOUNDS && !opts.deadline)
		window_note_silence(map->posted);
	return ret;
}

int stage_catch_up(struct stage_map *map, const struct stage_opts *given)
{
	struct stage_opts opts;
	int ret = window_read_arguments(map, &opts, given,
					STAGE_NOWAIT | STAGE_NO_ASK | STAGE_PAST_BOUNDS);
	struct posted *posted = ret ? NULL : map->posted;
	bool past_bounds;

	if (!posted || !posted->ring)
		return ret;
	past_bounds = opts.flags & STAGE_PAST_BOUNDS;
	if (opts.flags & STAGE_NO_ASK && !ctx_is_embedded(map->ctx) &&
	    !(past_bounds ? all_have_ended : all_have_started)(posted->ring))
		return window_would_wait(posted, &opts);
	return past_bounds ? window_admit_all(posted, &opts) : posted_catch_up(posted, &opts);
}

int stage_prep_catch_up(struct stage_sqe *sqe, struct stage_map *map)
{
	if (map && !(map->ctx->features & STAGE_FEAT_POSTED))
		return stage_prep_nop(sqe);
	return prep_on_map(sqe, map, STAGE_OP_CATCH_UP, 0);
}

int posted_before_control(struct stage_map *map, enum stage_op opcode)
{
	if (opcode == STAGE_OP_FINISH)
		return stage_flush(map, STAGE_OPTS(stage_opts, .flags = STAGE_PAST_BOUNDS));
	if (opcode == STAGE_OP_CLEAR || opcode == STAGE_OP_RESET)
		return stage_catch_up(
			map, STAGE_OPTS(stage_opts, .flags = STAGE_NOWAIT | STAGE_PAST_BOUNDS));
	return 0;
}
