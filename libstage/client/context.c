#include "client/context.h"

#include <stdlib.h>
#include <string.h>

#include "client/call.h"
#include "client/gpu.h"
#include "core/clock.h"
#include "core/opts.h"
#include "server/server.h"

/* Between tries to reach a server that is not there yet. */
#define FIRST_PAUSE   (1 * STAGE_MSEC)
#define LONGEST_PAUSE (50 * STAGE_MSEC)

#define OPEN_FLAGS (STAGE_OPEN_LISTEN | STAGE_OPEN_WAIT | STAGE_OPEN_NO_SPIN | STAGE_OPEN_RESTART)

static int check_opts(const struct stage_open_opts *opts, const struct endpoint *endpoint,
		      bool host)
{
	if (opts->flags & ~OPEN_FLAGS)
		return fail(-EINVAL, "%#x are not flags of stage_open()",
			    opts->flags & ~OPEN_FLAGS);
	if (opts->mode && (!host || !endpoint->is_file || opts->mode & ~0777U))
		return fail(-EINVAL,
			    "a mode is the permission bits of a socket file that is hosted");
	if (!host &&
	    (opts->pool_limit || opts->job || opts->replica || opts->task || opts->visible_devices))
		return fail(-EINVAL, "a server's options need STAGE_OPEN_LISTEN");
	return 0;
}

static void ctx_free(struct stage_ctx *ctx)
{
	stage_thread_pool_free(ctx->threads);
	pthread_mutex_destroy(&ctx->lock);
	free(ctx);
}

static int ctx_new(const char *endpoint, uint32_t flags, struct stage_ctx **ctxp)
{
	int io = loop_wanted_io(), ret;
	struct stage_ctx *ctx;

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
	list_init(&ctx->spare_rings);
	ret = endpoint_parse(&ctx->endpoint, endpoint) ?: stage_thread_pool_new(0, &ctx->threads);
	if (ret) {
		ctx_free(ctx);
		return ret;
	}
	*ctxp = ctx;
	return 0;
}

static int connect_patiently(struct stage_ctx *ctx, const struct stage_open_opts *opts)
{
	bool wait = opts->flags & STAGE_OPEN_WAIT;

	for (uint64_t pause = FIRST_PAUSE;; pause = min_u64(2 * pause, LONGEST_PAUSE)) {
		int ret = transport_connect(ctx, opts);
		struct timespec left;

		if (ret != -EAGAIN && !(wait && (ret == -ECONNREFUSED || ret == -ECONNRESET)))
			return ret;
		if (deadline_passed(opts->deadline))
			return fail(-ETIMEDOUT, "timed out: %s", stage_last_error());
		left = time_until(earlier_deadline(opts->deadline, stage_deadline(pause)));
		if (nanosleep(&left, NULL) && !(opts->flags & STAGE_OPEN_RESTART))
			return fail_errno("cannot wait for \"%s\"", ctx->endpoint.text);
	}
}

int stage_open(const char *endpoint, const struct stage_open_opts *given, struct stage_ctx **ctxp)
{
	struct stage_open_opts opts;
	struct stage_ctx *ctx;
	bool host;
	int ret;

	ret = opts_copy(&opts, sizeof(opts), given) ?: ctx_new(endpoint, opts.flags, &ctx);
	if (ret)
		return ret;
	host = !endpoint || opts.flags & STAGE_OPEN_LISTEN;
	ret = check_opts(&opts, &ctx->endpoint, host);
	if (!ret && host)
		ret = transport_host(ctx,
				     &(struct server_config){ &ctx->endpoint, &opts, ctx->io });
	else if (!ret)
		ret = connect_patiently(ctx, &opts);
	if (ret) {
		ctx_free(ctx);
		return ret;
	}
	/* Every use needs one, and this is the place to hear that descriptors have run out. */
	ret = calls_add_ring(ctx);
	if (ret) {
		stage_close(ctx);
		return ret;
	}
	*ctxp = ctx;
	return 0;
}

void ctx_put(struct stage_ctx *ctx)
{
	if (add_fetch(&ctx->refs, -1))
		return;
	ctx_free_gpus(ctx);
	ctx->transport->free(ctx);
	ctx_free(ctx);
}

void stage_close(struct stage_ctx *ctx)
{
	struct stage_ring *ring, *next_ring;
	struct stage_map *map, *next_map;

	if (!ctx || ctx_inherited(ctx))
		return;
	ctx->closing = true;
	list_for_each_safe(ring, next_ring, &ctx->rings, link)
		stage_ring_free(ring);
	list_for_each_safe(map, next_map, &ctx->maps, link)
		free(map);
	ctx->transport->close(ctx);
	stage_thread_pool_free(ctx->threads);
	ctx->threads = NULL;
	ctx_put(ctx);
}

int ctx_lost(struct stage_ctx *ctx)
{
	store_relaxed(&ctx->gone, true);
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
