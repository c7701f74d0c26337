/* The transport of a context that hosts its server: function calls. */
#include "client/ring.h"
#include "server/server.h"

static int host_open_ring(struct stage_ring *ring, uint32_t entries)
{
	struct server_ring *server_ring;
	struct ring_grant grant;
	int ret = server_open_ring(ring->ctx->server, entries, &server_ring, &grant);

	if (ret)
		return ret;
	ring->server_ring = server_ring;
	ring->layout = grant.layout;
	ring->shm.base = grant.base;
	ring->doorbell.fd = grant.doorbell;
	return 0;
}

static void host_close_ring(struct stage_ring *ring)
{
	server_close_ring(ring->server_ring);
}

static void host_kick(struct stage_ring *ring)
{
	server_submit(ring->server_ring);
}

static void host_assist(struct stage_ring *ring)
{
	server_assist(ring->server_ring);
}

static void host_leave(struct stage_ring *ring, bool to_sleep)
{
	server_leave(ring->server_ring, to_sleep);
}

static void host_released(struct stage_ctx *ctx)
{
	server_wake_for_release(ctx->server);
}

static void host_close(struct stage_ctx *ctx)
{
	server_stop(ctx->server);
}

static void host_free(struct stage_ctx *ctx)
{
	server_free(ctx->server);
}

static const struct transport host_transport = {
	.open_ring = host_open_ring,
	.close_ring = host_close_ring,
	.kick = host_kick,
	.assist = host_assist,
	.leave = host_leave,
	.released = host_released,
	.close = host_close,
	.free = host_free,
};

int stage_adopt(struct stage_ctx *ctx, int sock)
{
	int ret = ctx_check(ctx);

	if (!ret && !ctx_hosts(ctx))
		ret = fail(-EINVAL, "only the context that hosts a server can give it a client");
	return ret ?: server_adopt(ctx->server, sock);
}

int transport_host(struct stage_ctx *ctx, const struct stage_open_opts *opts)
{
	const struct server_config config = { &ctx->endpoint, opts, ctx->io };
	struct host_memory memory;
	struct server *server;
	int ret = server_start(&config, &server, &memory);

	if (ret)
		return ret;
	ctx->transport = &host_transport;
	ctx->server = server;
	ctx->pool = memory.pool;
	ctx->mem = memory.ctx;
	ctx->features = SERVER_FEATURES;
	return 0;
}
