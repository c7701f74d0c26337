/* A sample of a server's statistics, leaving out this program's own connection. */
#pragma once

#include "../util.h"

#define SAMPLE_MAPS    (1U << STAGE_STAT_MAP)
#define SAMPLE_RINGS   (1U << STAGE_STAT_RING)
#define SAMPLE_POOLS   (1U << STAGE_STAT_POOL)
#define SAMPLE_HOLDERS (1U << STAGE_STAT_HOLDER)
#define SAMPLE_WAITS   (1U << STAGE_STAT_WAIT)
#define SAMPLE_DEVICES (1U << STAGE_STAT_DEVICE) /* makes the server start CUDA */
#define SAMPLE_GROUPS  (1U << STAGE_STAT_GROUP)
#define SAMPLE_QUOTAS  (1U << STAGE_STAT_QUOTA)
#define SAMPLE_MISSING (1U << 30) /* with SAMPLE_MAPS */
#define SAMPLE_CPU     (1U << 31) /* the first device alone, which does not */

/* The records are read one by one, so a busy server's need not add up. */
struct sample {
	struct stage_server_stats server;
	struct stage_map_stats *maps; /* by name */
	char **missing; /* for each map, what its oldest incomplete key lacks, in words */
	struct stage_group_stats *groups; /* by their maps' names */
	struct stage_ring_stats *rings;
	struct stage_pool_stats *pools;
	struct stage_quota_stats *quotas;
	struct stage_holder_stats *holders;
	struct stage_wait_stats *waits;
	struct stage_device_stats *devices;
	size_t nr_maps, nr_groups, nr_rings, nr_pools, nr_quotas, nr_holders, nr_waits, nr_devices;
};

/* Returns 0, or the library's error and nothing to free. @parts are SAMPLE_* bits. */
int sample_take(struct sample *sample, struct stage_ctx *ctx, unsigned int parts);
void sample_free(struct sample *sample);

/* Connects, takes a sample and passes it to @show. Returns an enum status, as @show does. */
int sample_show(unsigned int parts, int (*show)(const struct sample *sample));

const struct stage_map_stats *sample_find_map(const struct sample *sample, const char *name);
/* Returns the map's first group, and in *@nr how many it has. */
const struct stage_group_stats *sample_groups_of(const struct sample *sample, const char *map,
						 size_t *nr);
/* @group is as in an SQE. NULL unless it is one of the map's groups. */
const char *sample_group_name(const struct sample *sample, const char *map, uint32_t group);

/* As fields_text(). It opens the map for its fields' names, and gives indices if that has gone. */
char *fetch_fields_text(struct stage_ctx *ctx, const char *map, uint64_t fields);
