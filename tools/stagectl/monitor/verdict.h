/* Which side holds a map back, judged from two samples of its counters. */
#pragma once

#include <stage.h>

struct verdict {
	const char *bottleneck; /* one word */
	const char *why;
	bool stalled;
	/* Rates per second. A take is a pop or an ack. */
	double puts, takes, bytes_put;
	/* Shares of the time during which a put, or a read, was parked. */
	double blocked, starved;
};

/* If @before is NULL, or is of an earlier map of that name, it judges the map's whole life. */
struct verdict verdict_between(const struct stage_map_stats *before,
			       const struct stage_map_stats *after);

/* The map's fill as a share of its nearer bound; negative if it has no bound. */
double map_fill(const struct stage_map_stats *map);
