/* A sample of a server's statistics, leaving out this program's own connection. */
#pragma once

#include "../util.h"

#define SAMPLE_MAPS    (1U << STAGE_STAT_MAP)
#define SAMPLE_RINGS   (1U << STAGE_STAT_RING)
#define SAMPLE_POOLS   (1U << STAGE_STAT_POOL)
#define SAMPLE_HOLDERS (1U << STAGE_STAT_HOLDER)
#define SAMPLE_WAITS   (1U << STAGE_STAT_WAIT)
#define SAMPLE_DEVICES (1U << STAGE_STAT_DEVICE) /* makes the server start CUDA */
#define SAMPLE_CPU     (1U << 31)		 /* the first device alone, which does not */

/* The records are read one by one, so a busy server's need not add up. */
struct sample {
	struct stage_server_stats server;
	struct stage_map_stats *maps; /* by name */
	struct stage_ring_stats *rings;
	struct stage_pool_stats *pools;
	struct stage_holder_stats *holders;
	struct stage_wait_stats *waits;
	struct stage_device_stats *devices;
	size_t nr_maps, nr_rings, nr_pools, nr_holders, nr_waits, nr_devices;
};

/* Returns 0, or the library's error and nothing to free. @parts are SAMPLE_* bits. */
int sample_take(struct sample *sample, struct stage_ctx *ctx, unsigned int parts);
void sample_free(struct sample *sample);

/* Connects, takes a sample and passes it to @show. Returns an enum status, as @show does. */
int sample_show(unsigned int parts, int (*show)(const struct sample *sample));

const struct stage_map_stats *sample_find_map(const struct sample *sample, const char *name);
