#include "client/context.h"

#include <stdlib.h>
#include <string.h>

#include "client/gpu/cards.h"
#include "core/clock.h"
#include "core/opts.h"
#include "core/per_thread.h"

#define DEFAULT_GRACE (250 * STAGE_MSEC)

const struct stage_opts no_wait = { sizeof(no_wait), STAGE_NOWAIT };

void ctx_free(struct stage_ctx *ctx)
{
	stage_thread_pool_free(ctx->threads);
	pthread_mutex_destroy(&ctx->lock);
	free(ctx);
}

int ctx_new(const char *endpoint, int io, uint32_t flags, struct stage_ctx **ctxp)
{
	struct stage_ctx *ctx;
	int ret;

	if (io < 0)
		return io;
	ctx = aligned_alloc(_Alignof(struct stage_ctx), sizeof(*ctx));
	if (!ctx)
		return fail_nomem();
	memset(ctx, 0, sizeof(*ctx));
	ctx->server_pidfd = -1;
	ctx->io = io;
	ctx->flags = flags;
	ctx->generation = fork_generation;
	ctx->grace = DEFAULT_GRACE;
	ctx->refs = 1;
	ctx->nr_closers = 1;
	pthread_mutex_init(&ctx->lock, NULL);
	list_init(&ctx->rings);
	list_init(&ctx->maps);
	list_init(&ctx->closer.maps);
	list_init(&ctx->hand.heirs);
	list_init(&ctx->spare_rings);
	list_init(&ctx->orphans);
	ret = endpoint_parse(&ctx->endpoint, endpoint) ?: stage_thread_pool_new(0, &ctx->threads);
	if (ret) {
		ctx_free(ctx);
		return ret;
	}
	*ctxp = ctx;
	return 0;
}

void ctx_unref(struct stage_ctx *ctx)
{
	if (add_fetch(&ctx->refs, -1))
		return;
	ctx_free_gpus(ctx);
	hand_destroy(ctx);
	ctx->transport->free(ctx);
	ctx_free(ctx);
}

void ctx_finish_close(struct stage_ctx *ctx)
{
	if (add_fetch(&ctx->nr_closers, -1))
		return;
	hand_close(ctx);
	ctx_unref(ctx);
}

int ctx_lost(struct stage_ctx *ctx)
{
	const char *why = load_acquire(&ctx->why_lost);

	store_relaxed(&ctx->gone, true);
	if (why)
		return fail(-ECONNRESET, "the link to \"%s\" is lost: %s", ctx->endpoint.text, why);
	return fail(-ECONNRESET, "the server at \"%s\" has ended, or has closed this connection",
		    ctx->endpoint.text);
}

int ctx_silent(const struct stage_ctx *ctx)
{
	return fail(-ETIMEDOUT, "timed out: the server at \"%s\" does not answer: is it %s?",
		    ctx->endpoint.text,
		    ctx->flags & STAGE_OPEN_RECONNECT ? "gone, cut off or stopped" : "stopped");
}

uint64_t stage_grace(const struct stage_ctx *ctx)
{
	return ctx->grace;
}

uint64_t stage_give_up_time(const struct stage_ctx *ctx, const struct stage_opts *given)
{
	uint64_t now = clock_now(), when = 0;
	struct stage_opts opts;

	if (opts_copy(&opts, sizeof(opts), given))
		return 0;
	if (opts.deadline) {
		when = max_u64(opts.deadline, now);
		/* The last tenth is for waking up and returning, so that the call ends in time. */
		when += min_u64(ctx->grace - ctx->grace / 10, UINT64_MAX - when);
	}
	if (opts.flags & STAGE_NOWAIT && ctx->peer_timeout)
		when = earlier_deadline(when, now + ctx->peer_timeout);
	return earlier_deadline(when, per_thread()->gives_up_by);
}

const char *stage_endpoint(const struct stage_ctx *ctx)
{
	return ctx->endpoint.text;
}

uint32_t stage_features(const struct stage_ctx *ctx)
{
	return ctx->features;
}

struct stage_thread_pool *stage_threads(const struct stage_ctx *ctx)
{
	return ctx->threads;
}

void stage_set_interrupt_check(stage_interrupt_fn *fn, void *arg)
{
	per_thread()->check = (struct interrupt_check){ fn, arg };
}
