#include "client/context.h"

#include <stdlib.h>
#include <string.h>

#include "client/gpu/cards.h"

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
	ctx->refs = 1;
	pthread_mutex_init(&ctx->lock, NULL);
	list_init(&ctx->rings);
	list_init(&ctx->maps);
	list_init(&ctx->hand.heirs);
	list_init(&ctx->spare_rings);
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

int ctx_lost(struct stage_ctx *ctx)
{
	const char *why = load_acquire(&ctx->why_lost);

	store_relaxed(&ctx->gone, true);
	if (why)
		return fail(-ECONNRESET, "the link to \"%s\" is lost: %s", ctx->endpoint.text, why);
	return fail(-ECONNRESET, "the server at \"%s\" has ended, or has closed this connection",
		    ctx->endpoint.text);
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
