/* What a gateway needs of its contexts beyond the public interface. */
#include "client/map.h"
#include "client/transport/net.h"

void proxy_hang_up(struct stage_ctx *ctx, bool orderly)
{
	server_hang_up(ctx->conn, orderly);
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

int handle_stat(struct stage_ctx *ctx, uint32_t handle, struct stage_map_stats *stats)
{
	return stage_map_stat(&(struct stage_map){ .ctx = ctx, .id = handle }, stats);
}
