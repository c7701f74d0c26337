/* The transport of a context that hosts its server, or is its guest: function calls. */
#include "client/ring/ring.h"
#include "server/server.h"

static int host_open_ring(struct stage_ring *ring, uint32_t entries)
{
	struct server_ring *server_ring;
	struct ring_grant grant;
	int ret = server_open_ring(ring->ctx->conn, entries, &server_ring, &grant);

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

static void host_kick_to_wait(struct stage_ring *ring)
{
	if (!server_offer(ring->server_ring))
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

static int host_listen(struct stage_ring *ring)
{
	return server_listen(ring->server_ring);
}

static void host_end_listening(struct stage_ring *ring)
{
	server_end_listening(ring->server_ring);
}

static void host_released(struct stage_ctx *ctx)
{
	server_wake_for_release(ctx->conn);
}

static void host_close(struct stage_ctx *ctx)
{
	server_hang_up(ctx->conn, true);
}

static void host_free(struct stage_ctx *ctx)
{
	server_free_conn(ctx->conn);
}

static const struct transport host_transport = {
	.open_ring = host_open_ring,
	.close_ring = host_close_ring,
	.kick = host_kick,
	.kick_to_wait = host_kick_to_wait,
	.assist = host_assist,
	.leave = host_leave,
	.listen = host_listen,
	.end_listening = host_end_listening,
	.released = host_released,
	.close = host_close,
	.free = host_free,
};

int stage_adopt(struct stage_ctx *ctx, int sock)
{
	int ret = ctx_check(ctx);

	if (!ret && !ctx_hosts(ctx))
		ret = fail(-EINVAL, "only the context that hosts a server can give it a client");
	return ret ?: server_adopt(server_of(ctx->conn), sock);
}

static int move_in(struct stage_ctx *ctx, const struct host_memory *memory)
{
	ctx->transport = &host_transport;
	ctx->conn = memory->conn;
	ctx->pool = memory->pool;
	ctx->mem = memory->ctx;
	ctx->features = SERVER_FEATURES;
	return 0;
}

int transport_host(struct stage_ctx *ctx, const struct server_config *config)
{
	struct host_memory memory;

	return server_start(config, &memory) ?: move_in(ctx, &memory);
}

int transport_guest(struct stage_ctx *ctx, struct stage_ctx *host, const struct peer *peer)
{
	struct host_memory memory;

	return server_add_guest(server_of(host->conn), peer, &memory) ?: move_in(ctx, &memory);
}
