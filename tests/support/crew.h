/* Four producers and four leasing consumers, each a process, that are killed and replaced. */
#pragma once

#include "support/parcel.h"

struct crew_totals {
	uint64_t kills;
	uint64_t acknowledged; /* puts that returned 0 */
	uint64_t delivered;    /* distinct keys */
	uint64_t redelivered;  /* leases of a key after its first */
	uint64_t bytes;
};

/*
 * Runs them through @kills kills, drains the map, and checks that nothing was lost, damaged or left
 * in the pool. Adds to @totals. With @busy_host it starts the server itself, in a process that also
 * consumes, and @rig need only name an endpoint.
 */
void crew_run(TH_CASE, const struct rig *rig, bool busy_host, unsigned int kills, uint64_t *seed,
	      struct crew_totals *totals);
