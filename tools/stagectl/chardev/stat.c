/* Statistics by kind and cursor, as both STAGE_OP_STAT and STAGE_IOC_STAT ask for them. */
#include <errno.h>
#include <string.h>

#include "ops.h"

union record {
	uint32_t size;
	struct stage_server_stats server;
	struct stage_ring_stats ring;
	struct stage_map_stats map;
	struct stage_pool_stats pool;
	struct stage_holder_stats holder;
	struct stage_wait_stats wait;
	struct stage_device_stats device;
};

_Static_assert(sizeof(union record) <= sizeof(((struct stage_chardev_stat *)0)->record),
	       "every record fits in the ioctl's argument");

static int next_server(struct stage_ctx *ctx, uint64_t *cursor, struct stage_server_stats *stats)
{
	return (*cursor)++ ? 0 : stage_server_stat(ctx, stats) ?: 1;
}

static int next_record(struct stage_ctx *ctx, uint32_t kind, uint64_t *cursor, union record *record)
{
#define NEXT(walk, member) \
	(record->size = sizeof(record->member), walk(ctx, cursor, &record->member))
	switch (kind) {
	case STAGE_STAT_SERVER:
		return NEXT(next_server, server);
	case STAGE_STAT_RING:
		return NEXT(stage_next_ring, ring);
	case STAGE_STAT_MAP:
		return NEXT(stage_next_map, map);
	case STAGE_STAT_POOL:
		return NEXT(stage_next_pool, pool);
	case STAGE_STAT_HOLDER:
		return NEXT(stage_next_holder, holder);
	case STAGE_STAT_WAIT:
		return NEXT(stage_next_wait, wait);
	case STAGE_STAT_DEVICE:
		return NEXT(stage_next_device, device);
	default:
		return -EINVAL;
	}
#undef NEXT
}

int stat_fetch(struct stage_ctx *ctx, struct stage_chardev_stat *stat)
{
	uint64_t cursor = stat->cursor;
	union record record;
	int ret = next_record(ctx, stat->kind, &cursor, &record);

	if (ret < 0)
		return ret;
	stat->len = ret ? record.size : 0;
	stat->cursor = ret ? cursor : stat->cursor;
	memset(stat->record, 0, sizeof(stat->record));
	memcpy(stat->record, &record, stat->len);
	return 0;
}
