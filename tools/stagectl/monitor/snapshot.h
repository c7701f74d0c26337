/* A server's statistics, fetched together, without the traces of this program's own visit. */
#ifndef STAGECTL_MONITOR_SNAPSHOT_H
#define STAGECTL_MONITOR_SNAPSHOT_H

#include "../util.h"

#define SNAPSHOT_MAPS	 (1U << STAGE_STAT_MAP)
#define SNAPSHOT_RINGS	 (1U << STAGE_STAT_RING)
#define SNAPSHOT_POOLS	 (1U << STAGE_STAT_POOL)
#define SNAPSHOT_HOLDERS (1U << STAGE_STAT_HOLDER)
#define SNAPSHOT_WAITS	 (1U << STAGE_STAT_WAIT)
#define SNAPSHOT_DEVICES (1U << STAGE_STAT_DEVICE) /* makes the server start CUDA */
#define SNAPSHOT_CPU	 (1U << 31)		   /* the first device alone, which does not */

/* The records are read one by one, so a busy server's need not add up. */
struct snapshot {
	struct stage_server_stats server;
	struct stage_map_stats *maps; /* by name */
	struct stage_ring_stats *rings;
	struct stage_pool_stats *pools;
	struct stage_holder_stats *holders;
	struct stage_wait_stats *waits;
	struct stage_device_stats *devices;
	size_t nr_maps, nr_rings, nr_pools, nr_holders, nr_waits, nr_devices;
};

/* Returns 0, or the library's error and nothing to free. @parts are SNAPSHOT_* bits. */
int snapshot_take(struct snapshot *snapshot, struct stage_ctx *ctx, unsigned int parts);
void snapshot_free(struct snapshot *snapshot);

/* Connects, takes one and hands it to @show. Returns an enum status, as @show does. */
int snapshot_show(unsigned int parts, int (*show)(const struct snapshot *snapshot));

const struct stage_map_stats *snapshot_find_map(const struct snapshot *snapshot, const char *name);

#endif
