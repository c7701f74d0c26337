/*
 * Statistics. The records are in <stage/uapi.h>.
 *
 * Set a record's size to its sizeof before each call. The library fills what both sides know,
 * zeroes the rest and leaves the size alone. Each call can give -EINVAL for a size that is too
 * small, and the errors of any blocking call.
 */
#ifndef STAGE_STATS_H
#define STAGE_STATS_H

#include <stage/ring.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One record each. They return 0 or a negative errno. */
STAGE_API int stage_server_stat(struct stage_ctx *ctx, struct stage_server_stats *stats);
STAGE_API int stage_map_stat(struct stage_map *map, struct stage_map_stats *stats);
STAGE_API int stage_ring_stat(struct stage_ring *ring, struct stage_ring_stats *stats);

/*
 * Walk all of a server's records of one kind, whoever owns them. Start with *@cursor at 0. They
 * return 1 for a record, 0 past the last, or a negative errno. What exists throughout a walk is
 * seen exactly once. The host's pool comes first, and a GPU has one once it has had a map. The CPU
 * is the first device, and to go past it makes the server look for GPUs.
 */
STAGE_API int stage_next_map(struct stage_ctx *ctx, uint64_t *cursor,
			     struct stage_map_stats *stats);
STAGE_API int stage_next_ring(struct stage_ctx *ctx, uint64_t *cursor,
			      struct stage_ring_stats *stats);
STAGE_API int stage_next_pool(struct stage_ctx *ctx, uint64_t *cursor,
			      struct stage_pool_stats *stats);
STAGE_API int stage_next_holder(struct stage_ctx *ctx, uint64_t *cursor,
				struct stage_holder_stats *stats);
STAGE_API int stage_next_wait(struct stage_ctx *ctx, uint64_t *cursor,
			      struct stage_wait_stats *stats);
STAGE_API int stage_next_device(struct stage_ctx *ctx, uint64_t *cursor,
				struct stage_device_stats *stats);

#ifdef __cplusplus
}
#endif

#endif
