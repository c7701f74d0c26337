/* Opening and closing a context. */
#include <stdlib.h>
#include <string.h>

#include "client/call.h"
#include "client/interrupt.h"
#include "client/transport/net.h"
#include "core/clock.h"
#include "core/opts.h"
#include "server/snapshot/snapshots.h"

/* Between tries to reach a server that is not there yet. */
#define FIRST_PAUSE   (1 * STAGE_MSEC)
#define LONGEST_PAUSE (50 * STAGE_MSEC)

#define LONGEST_GRACE (UINT64_MAX / 2)

#define OPEN_FLAGS                                                                       \
	(STAGE_OPEN_LISTEN | STAGE_OPEN_WAIT | STAGE_OPEN_NO_SPIN | STAGE_OPEN_RESTART | \
	 STAGE_OPEN_RECONNECT)

/* Whether a client shares the server's memory, and so has no pool or thread of its own. */
static bool shares_memory(const struct endpoint *endpoint, uint32_t flags)
{
	return endpoint->kind == ENDPOINT_LOCAL && !(flags & STAGE_OPEN_RECONNECT);
}

static int check_opts(const struct stage_open_opts *opts, const struct endpoint *endpoint,
		      bool host)
{
	if (opts->flags & ~OPEN_FLAGS)
		return fail(-EINVAL, "%#x are not flags of stage_open()",
			    opts->flags & ~OPEN_FLAGS);
	if (opts->mode && (!host || !endpoint->is_file || opts->mode & ~0777U))
		return fail(-EINVAL,
			    "a mode is the permission bits of a socket file that is hosted");
	if (!host && (opts->job || opts->replica || opts->task || opts->visible_devices ||
		      opts->listen || opts->nr_quotas || opts->state ||
		      (opts->pool_limit && shares_memory(endpoint, opts->flags))))
		return fail(-EINVAL, "a server's options need STAGE_OPEN_LISTEN");
	if (opts->listen && endpoint->kind != ENDPOINT_LOCAL)
		return fail(-EINVAL, "a server cannot listen on both \"%s\" and \"%s\"",
			    endpoint->text, opts->listen);
	return 0;
}

static int connect_with_retries(struct stage_ctx *ctx, const struct stage_open_opts *opts)
{
	bool wait = opts->flags & STAGE_OPEN_WAIT,
	     local = shares_memory(&ctx->endpoint, opts->flags);

	for (uint64_t pause = FIRST_PAUSE;; pause = min_u64(2 * pause, LONGEST_PAUSE)) {
		int ret = local ? transport_connect(ctx, opts) : net_connect(ctx, opts);

		if (ret != -EAGAIN && !(wait && (ret == -ECONNREFUSED || ret == -ECONNRESET)))
			return ret;
		if (deadline_passed(opts->deadline))
			return fail(-ETIMEDOUT, "timed out: %s", stage_last_error());
		if (poll_patiently(NULL, 0,
				   ctx_patience(ctx, earlier_deadline(opts->deadline,
								      stage_deadline(pause)))))
			return fail_errno("cannot wait for \"%s\"", ctx->endpoint.text);
		/* A pause is shorter than a slice. */
		ret = -ETIMEDOUT;
		if (!patience_goes_on(ctx_patience(ctx, 0), &ret) && ret == -EINTR)
			return ret;
	}
}

/* Makes the first ring at once, so that a shortage of descriptors fails the open. */
static int finish_opening(struct stage_ctx *ctx, int ret, const struct stage_opts *opts,
			  struct stage_ctx **ctxp)
{
	uint64_t began = clock_now();

	if (ret) {
		ctx_free(ctx);
		return ret;
	}
	hand_open(ctx);
	ret = calls_add_ring(ctx, opts);
	if (ret) {
		stage_close(ctx);
		return ret;
	}
	/* That took one round trip. */
	if (!ctx_is_embedded(ctx) && ctx->endpoint.kind != ENDPOINT_LOCAL)
		ctx->grace += clock_now() - began;
	*ctxp = ctx;
	return 0;
}

int proxy_open(struct stage_ctx *host, const struct peer *peer, struct stage_ctx **ctxp)
{
	struct stage_ctx *ctx;

	return ctx_new(NULL, host->io, STAGE_OPEN_NO_SPIN, &ctx) ?:
		       finish_opening(ctx, transport_proxy(ctx, host, peer), NULL, ctxp);
}

static int start_server(struct stage_ctx *ctx, const struct stage_open_opts *opts)
{
	if (net_is_wanted(ctx, opts))
		return net_start_server(ctx, opts);
	return transport_embed(ctx, &(struct server_config){ &ctx->endpoint, opts, ctx->io });
}

static void set_patience(struct stage_ctx *ctx, const struct stage_open_opts *opts, bool host)
{
	if (opts->grace)
		ctx->grace = min_u64(opts->grace, LONGEST_GRACE);
	/* A bad peer timeout is an error only for a link to another host. */
	if (!host && (ctx->endpoint.kind == ENDPOINT_LOCAL || opts->flags & STAGE_OPEN_RECONNECT) &&
	    read_peer_timeout(&ctx->peer_timeout, opts->peer_timeout))
		ctx->peer_timeout = DEFAULT_PEER_TIMEOUT;
}

int stage_open(const char *endpoint, const struct stage_open_opts *given, struct stage_ctx **ctxp)
{
	struct stage_opts limits = { sizeof(limits) };
	struct stage_open_opts opts;
	struct stage_ctx *ctx;
	bool host;
	int ret;

	ret = opts_copy(&opts, sizeof(opts), given) ?:
		      ctx_new(endpoint, loop_wanted_io(), opts.flags, &ctx);
	if (ret)
		return ret;
	pages_shrink_inherited();
	host = !endpoint || opts.flags & STAGE_OPEN_LISTEN;
	ret = check_opts(&opts, &ctx->endpoint, host);
	set_patience(ctx, &opts, host);
	ret = ret ?: host ? start_server(ctx, &opts) : connect_with_retries(ctx, &opts);
	limits.deadline = opts.deadline;
	if (!opts.deadline && !(opts.flags & STAGE_OPEN_WAIT))
		limits.flags = STAGE_NOWAIT;
	return finish_opening(ctx, ret, &limits, ctxp);
}

void stage_close(struct stage_ctx *ctx)
{
	struct stage_map *map, *next_map;
	uint64_t close_by;

	if (!ctx || ctx_inherited(ctx))
		return;
	list_for_each(map, &ctx->maps, link)
		posted_close(map->posted, NULL);
	close_by = stage_deadline(ctx->grace);
	closer_stop(ctx);
	store_relaxed(&ctx->close_by, close_by);
	rings_give_up_all(ctx);
	closer_finish(ctx);
	rings_free_all(ctx);
	list_for_each_safe(map, next_map, &ctx->maps, link)
		free(map);
	if (ctx_is_embedded(ctx))
		state_expect_end(ctx->conn);
	net_stop(ctx);
	ctx->transport->close(ctx);
	stage_thread_pool_free(ctx->threads);
	ctx->threads = NULL;
	ctx_finish_close(ctx);
}
