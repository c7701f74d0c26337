/* Fetching statistics into records that may be older or newer than the server's. */
#include <string.h>

#include "client/call.h"

#define MAX_STATS_SIZE 4096

/* Every record starts with a __u32 size. Returns 1 if there was one to fetch. */
static int fetch(struct stage_ctx *ctx, enum stage_stat_kind kind, uint32_t map, uint64_t *cursor,
		 void *record)
{
	uint32_t size = record ? *(uint32_t *)record : 0;
	struct call call;
	int ret;

	if (size < 2 * sizeof(size) || size > MAX_STATS_SIZE)
		return fail(-EINVAL, "the record's size is %u: set it to its sizeof", size);
	ret = call_begin(&call, ctx, &no_wait);
	if (ret)
		return ret;
	call.sqe->map = map;
	call.sqe->key = kind;
	call.sqe->value = *cursor;
	prep_finish(call.sqe, STAGE_OP_STAT, NULL);
	ret = call_run(&call);
	if (!ret && call.cqe->arg_len) {
		memset(record, 0, size);
		memcpy(record, cqe_args(call.ring, call.cqe), min_u64(size, call.cqe->arg_len));
		*(uint32_t *)record = size;
		*cursor = call.cqe->value;
		ret = 1;
	}
	call_end(&call);
	return ret;
}

static int fetch_one(struct stage_ctx *ctx, enum stage_stat_kind kind, uint32_t map,
		     uint64_t cursor, void *record)
{
	int ret = fetch(ctx, kind, map, &cursor, record);

	return ret > 0 ? 0 : ret ?: fail(-ENOENT, "the server has no such statistics");
}

int stage_server_stat(struct stage_ctx *ctx, struct stage_server_stats *stats)
{
	return fetch_one(ctx, STAGE_STAT_SERVER, 0, 0, stats);
}

int stage_map_stat(struct stage_map *map, struct stage_map_stats *stats)
{
	int ret = map ? map_catch_up(map, &no_wait) : fail(-EINVAL, "the map is NULL");

	return ret ?: fetch_one(map->ctx, STAGE_STAT_MAP, map->id, 0, stats);
}

int stage_ring_stat(struct stage_ring *ring, struct stage_ring_stats *stats)
{
	return fetch_one(ring->ctx, STAGE_STAT_RING, 0, ring->layout.id - 1, stats);
}

int stage_next_map(struct stage_ctx *ctx, uint64_t *cursor, struct stage_map_stats *stats)
{
	return fetch(ctx, STAGE_STAT_MAP, 0, cursor, stats);
}

/* An older server has neither groups nor quotas. */
static int fetch_if_known(struct stage_ctx *ctx, enum stage_stat_kind kind, uint64_t *cursor,
			  void *record)
{
	int ret = ctx_check(ctx);

	if (ret || !(ctx->features & STAGE_FEAT_PIPELINES))
		return ret;
	return fetch(ctx, kind, 0, cursor, record);
}

int stage_next_group(struct stage_ctx *ctx, uint64_t *cursor, struct stage_group_stats *stats)
{
	return fetch_if_known(ctx, STAGE_STAT_GROUP, cursor, stats);
}

int stage_next_quota(struct stage_ctx *ctx, uint64_t *cursor, struct stage_quota_stats *stats)
{
	return fetch_if_known(ctx, STAGE_STAT_QUOTA, cursor, stats);
}

int stage_next_ring(struct stage_ctx *ctx, uint64_t *cursor, struct stage_ring_stats *stats)
{
	return fetch(ctx, STAGE_STAT_RING, 0, cursor, stats);
}

int stage_next_pool(struct stage_ctx *ctx, uint64_t *cursor, struct stage_pool_stats *stats)
{
	return fetch(ctx, STAGE_STAT_POOL, 0, cursor, stats);
}

int stage_next_holder(struct stage_ctx *ctx, uint64_t *cursor, struct stage_holder_stats *stats)
{
	return fetch(ctx, STAGE_STAT_HOLDER, 0, cursor, stats);
}

int stage_next_wait(struct stage_ctx *ctx, uint64_t *cursor, struct stage_wait_stats *stats)
{
	return fetch(ctx, STAGE_STAT_WAIT, 0, cursor, stats);
}

int stage_next_device(struct stage_ctx *ctx, uint64_t *cursor, struct stage_device_stats *stats)
{
	return fetch(ctx, STAGE_STAT_DEVICE, 0, cursor, stats);
}

int64_t stage_size(struct stage_map *map)
{
	struct stage_map_stats stats = { sizeof(stats) };

	if (map && (map->group || map->desc.nr_groups))
		return view_size(map);
	return stage_map_stat(map, &stats) ?: (int64_t)stats.keys;
}

int64_t stage_incomplete_size(struct stage_map *map)
{
	struct stage_map_stats stats = { sizeof(stats) };

	return stage_map_stat(map, &stats) ?: (int64_t)stats.incomplete_keys;
}
