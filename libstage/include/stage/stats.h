/**
 * DOC: Statistics
 *
 * Set a record's size to its sizeof before each call. The library fills what both sides know,
 * zeroes the rest and leaves the size alone.
 */
#ifndef STAGE_STATS_H
#define STAGE_STATS_H

#include <stage/ring.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * DOC: Common errors
 *
 * Each call can give -EINVAL if the record's size is not set, -ECONNRESET if the server is gone,
 * -EBADF in a forked child, and -ENOMEM or -EMFILE.
 */

/**
 * stage_server_stat() - Get the server's counters.
 * @ctx: The context.
 * @stats: Receives the record. Set its size to its sizeof first.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_server_stat(struct stage_ctx *ctx, struct stage_server_stats *stats);

/**
 * stage_map_stat() - Get a map's state and counters.
 * @map: The handle.
 * @stats: Receives the record. Set its size to its sizeof first.
 *
 * Return: 0, -EIDRM if the map was removed, or a common error.
 */
STAGE_API int stage_map_stat(struct stage_map *map, struct stage_map_stats *stats);

/**
 * stage_ring_stat() - Get a ring's counters.
 * @ring: The ring.
 * @stats: Receives the record. Set its size to its sizeof first.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_ring_stat(struct stage_ring *ring, struct stage_ring_stats *stats);

/**
 * stage_next_map() - Walk a server's maps.
 * @ctx: The context.
 * @cursor: 0 at first. Each call advances it.
 * @stats: Receives the record. Set its size to its sizeof first.
 *
 * What exists throughout a walk is seen exactly once.
 *
 * Return: 1 for a record, 0 past the last, or a common error.
 */
STAGE_API int stage_next_map(struct stage_ctx *ctx, uint64_t *cursor,
			     struct stage_map_stats *stats);

/**
 * stage_next_group() - Walk the groups of all of a server's maps.
 * @ctx: The context.
 * @cursor: 0 at first. Each call advances it.
 * @stats: Receives the record. Set its size to its sizeof first.
 *
 * What exists throughout a walk is seen exactly once.
 *
 * Return: 1 for a record, 0 past the last, or a common error.
 */
STAGE_API int stage_next_group(struct stage_ctx *ctx, uint64_t *cursor,
			       struct stage_group_stats *stats);

/**
 * stage_next_ring() - Walk the rings of all of a server's clients.
 * @ctx: The context.
 * @cursor: 0 at first. Each call advances it.
 * @stats: Receives the record. Set its size to its sizeof first.
 *
 * What exists throughout a walk is seen exactly once.
 *
 * Return: 1 for a record, 0 past the last, or a common error.
 */
STAGE_API int stage_next_ring(struct stage_ctx *ctx, uint64_t *cursor,
			      struct stage_ring_stats *stats);

/**
 * stage_next_pool() - Walk a server's memory pools.
 * @ctx: The context.
 * @cursor: 0 at first. Each call advances it.
 * @stats: Receives the record. Set its size to its sizeof first.
 *
 * What exists throughout a walk is seen exactly once. The host's pool comes first, and a GPU has
 * one once it has had a map.
 *
 * Return: 1 for a record, 0 past the last, or a common error.
 */
STAGE_API int stage_next_pool(struct stage_ctx *ctx, uint64_t *cursor,
			      struct stage_pool_stats *stats);

/**
 * stage_next_quota() - Walk a server's quotas.
 * @ctx: The context.
 * @cursor: 0 at first. Each call advances it.
 * @stats: Receives the record. Set its size to its sizeof first.
 *
 * What exists throughout a walk is seen exactly once.
 *
 * Return: 1 for a record, 0 past the last, or a common error.
 */
STAGE_API int stage_next_quota(struct stage_ctx *ctx, uint64_t *cursor,
			       struct stage_quota_stats *stats);

/**
 * stage_next_holder() - Walk what each map and each context holds of the pools.
 * @ctx: The context.
 * @cursor: 0 at first. Each call advances it.
 * @stats: Receives the record. Set its size to its sizeof first.
 *
 * What exists throughout a walk is seen exactly once.
 *
 * Return: 1 for a record, 0 past the last, or a common error.
 */
STAGE_API int stage_next_holder(struct stage_ctx *ctx, uint64_t *cursor,
				struct stage_holder_stats *stats);

/**
 * stage_next_wait() - Walk a server's parked requests, with why each waits.
 * @ctx: The context.
 * @cursor: 0 at first. Each call advances it.
 * @stats: Receives the record. Set its size to its sizeof first.
 *
 * What exists throughout a walk is seen exactly once.
 *
 * Return: 1 for a record, 0 past the last, or a common error.
 */
STAGE_API int stage_next_wait(struct stage_ctx *ctx, uint64_t *cursor,
			      struct stage_wait_stats *stats);

/**
 * stage_next_device() - Walk a server's devices.
 * @ctx: The context.
 * @cursor: 0 at first. Each call advances it.
 * @stats: Receives the record. Set its size to its sizeof first.
 *
 * What exists throughout a walk is seen exactly once. The CPU comes first, and to go past it makes
 * the server look for GPUs.
 *
 * Return: 1 for a record, 0 past the last, or a common error.
 */
STAGE_API int stage_next_device(struct stage_ctx *ctx, uint64_t *cursor,
				struct stage_device_stats *stats);

#ifdef __cplusplus
}
#endif

#endif
