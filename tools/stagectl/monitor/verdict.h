/* What holds a map back, judged from two samples of its counters. */
#pragma once

#include <stage.h>

enum bottleneck {
	BOTTLENECK_IDLE,
	BOTTLENECK_BALANCED,
	BOTTLENECK_PRODUCERS,
	BOTTLENECK_CONSUMERS,
	BOTTLENECK_BOTH,
	BOTTLENECK_STALLED,
	BOTTLENECK_HOLDER, /* of its oldest lease */
	BOTTLENECK_GROUP,  /* its slowest */
	BOTTLENECK_JOIN,   /* its oldest incomplete key */
	BOTTLENECK_MEMORY, /* its pool, or its container's quota */
	BOTTLENECK_FINISHED,
	BOTTLENECK_ABORTED,
};

struct verdict {
	enum bottleneck bottleneck;
	const char *why;
	/* Rates per second. A take is a pop or an ack. */
	double puts, takes, bytes_put;
	/* Shares of the time during which a put, or a read, was parked. */
	double blocked, starved;
};

enum shortage {
	SHORTAGE_NONE,
	SHORTAGE_NEAR,	/* little is left */
	SHORTAGE_ACUTE, /* requests wait for memory, or have just been refused it */
};

/* What other records than a map's own say about it. */
struct surroundings {
	bool group_lags;
	enum shortage shortage;
};

/* If @before is NULL, or is of an earlier map of that name, it judges the map's whole life. */
struct verdict verdict_between(const struct stage_map_stats *before,
			       const struct stage_map_stats *after, struct surroundings around);

const char *bottleneck_name(enum bottleneck bottleneck);

/* The keys that count against its capacity. A server of 0.1.0 tells only the complete ones. */
static inline uint64_t map_level(const struct stage_map_stats *map)
{
	return map->slots ?: map->keys;
}

/* The map's fill as a share of its nearer bound; negative if it has no bound. */
double map_fill(const struct stage_map_stats *map);
