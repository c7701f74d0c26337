/* Contexts that stand for other clients, and what the network gateway needs of them. */
#include <unistd.h>

#include "client/transport/net.h"

int stage_open_proxy(struct stage_ctx *host, struct stage_ctx **ctxp)
{
	int ret = ctx_check(host);

	if (ret)
		return ret;
	if (!ctxp)
		return fail(-EINVAL, "the context has nowhere to go");
	if (!ctx_is_embedded(host))
		return fail(-EINVAL, "only the context that hosts a server can open a proxy");
	return proxy_open(host, &(struct peer){ getpid(), geteuid(), -1 }, ctxp);
}

int proxy_open_bare(struct stage_ctx *host, const struct peer *peer, struct stage_ctx **ctxp)
{
	struct stage_ctx *ctx;
	int ret = ctx_new(NULL, host->io, STAGE_OPEN_NO_SPIN, &ctx);

	if (ret)
		return ret;
	ret = transport_proxy(ctx, host, peer);
	if (ret)
		ctx_free(ctx);
	else
		*ctxp = ctx;
	return ret;
}

void proxy_hang_up(struct stage_ctx *ctx, bool orderly)
{
	server_set_waker(ctx->conn, NULL);
	server_hang_up(ctx->conn, orderly);
	/* Its rings have no doorbells to tell them so. */
	store_relaxed(&ctx->gone, true);
}

void gateway_count_refusal(struct stage_ctx *host, bool admitted)
{
	server_count_refusal(server_of(host->conn), admitted);
}

void ring_seen_raw(struct stage_ring *ring)
{
	ring->head_taken = true;
	stage_ring_cqe_seen(ring);
}

const struct stage_cqe *ring_peek_at(struct stage_ring *ring, uint32_t index)
{
	if (index == ring->cq_tail && ring->cq_head + ring_ready(ring) == index &&
	    ring_backlogged(ring))
		ring_ready(ring);
	return index == ring->cq_tail ? NULL : &ring->mem.cqes[index & ring->mem.mask];
}

bool ring_arm_at(struct stage_ring *ring, uint32_t index)
{
	struct stage_ring_header *header = ring->mem.header;

	server_stop_polling(ring->server_ring, true);
	announce_sleep(&header->client_asleep);
	if (ring_peek_at(ring, index)) {
		store_relaxed(&header->client_asleep, 0);
		return false;
	}
	store_relaxed(&header->sleeps, load_relaxed(&header->sleeps) + 1);
	return true;
}
