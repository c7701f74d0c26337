/* The transport of a context in the server's own process: function calls. */
#include "client/ring/ring.h"
#include "core/per_thread.h"
#include "server/server.h"

static int embedded_open_ring(struct stage_ring *ring, uint32_t entries, struct patience patience)
{
	struct server_ring *server_ring;
	struct ring_grant grant;
	int fd = server_open_ring(ring->ctx->conn, entries, &server_ring, &grant);

	if (fd < 0)
		return fd;
	fd_close(fd);
	ring->server_ring = server_ring;
	ring->layout = grant.layout;
	ring->shm.base = grant.base;
	ring->doorbell = grant.doorbell;
	return 0;
}

static void embedded_close_ring(struct stage_ring *ring)
{
	server_close_ring(ring->server_ring ?: ring->polled_ring);
}

static void embedded_kick(struct stage_ring *ring)
{
	uint32_t sleeper;

	if (ring->server_ring) {
		server_submit(ring->server_ring);
		return;
	}
	/* A put that follows a wait is likely to be an answer, and to have none after it. */
	if (per_thread()->has_waited) {
		per_thread()->has_waited = false;
		server_submit(ring->polled_ring);
		return;
	}
	/* The waker's half of announce_sleep(). */
	full_barrier();
	sleeper = claim_wakeup(&ring->mem.header->server_asleep);
	if (sleeper)
		server_submit_polled(ring->polled_ring, sleeper);
}

static void embedded_released(struct stage_ctx *ctx)
{
	server_wake_for_release(ctx->conn);
}

static void embedded_close(struct stage_ctx *ctx)
{
	server_hang_up(ctx->conn, true);
	ctx->hand.pool_is_private = ctx->hand.pool && !server_left_buffers(server_of(ctx->conn));
}

static void embedded_free(struct stage_ctx *ctx)
{
	server_free_conn(ctx->conn);
	/* A proxy keeps its owner, and so the server's memory, until now. */
	if (ctx->link)
		ctx_unref(ctx->link);
}

static const struct transport embedded_transport = {
	.open_ring = embedded_open_ring,
	.close_ring = embedded_close_ring,
	.kick = embedded_kick,
	.released = embedded_released,
	.close = embedded_close,
	.free = embedded_free,
};

int stage_adopt(struct stage_ctx *ctx, int sock)
{
	int ret = ctx_check(ctx);

	if (!ret && !ctx_is_embedded(ctx))
		ret = fail(-EINVAL, "only the context that hosts a server can give it a client");
	return ret ?: server_adopt(server_of(ctx->conn), sock);
}

static int adopt_memory(struct stage_ctx *ctx, const struct embedded_memory *memory)
{
	ctx->transport = &embedded_transport;
	ctx->conn = memory->conn;
	ctx->pool = memory->pool->base;
	ctx->mem = memory->ctx;
	ctx->features = server_features();
	return 0;
}

int transport_embed(struct stage_ctx *ctx, const struct server_config *config)
{
	struct embedded_memory memory;
	int ret = server_start(config, &memory);

	if (ret)
		return ret;
	ctx->hand.pool = memory.pool;
	ctx->hand.pool_fd = memory.pool_fd;
	return adopt_memory(ctx, &memory);
}

int transport_proxy(struct stage_ctx *ctx, struct stage_ctx *host, const struct peer *peer)
{
	struct embedded_memory memory;
	int ret = server_connect_embedded(server_of(host->conn), peer, &memory);

	if (ret)
		return ret;
	add_fetch(&host->refs, 1);
	ctx->link = host;
	ctx->endpoint = host->endpoint;
	return adopt_memory(ctx, &memory);
}
