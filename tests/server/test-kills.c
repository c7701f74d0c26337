/* Producers and consumers are killed at random. STAGE_TEST_KILLS says how often. */
#include <inttypes.h>

#include "support/crew.h"

static void run_kills(TH_CASE, const struct rig *rig, bool busy_host)
{
	uint64_t seed = number_from_env("STAGE_TEST_SEED", 1);
	struct crew_totals totals = { 0 };

	crew_run(_metadata, rig, busy_host, number_from_env("STAGE_TEST_KILLS", 24), &seed,
		 &totals);
	TH_LOG("%" PRIu64 " kills, %" PRIu64 " puts acknowledged, %" PRIu64
	       " keys delivered, %" PRIu64 " redeliveries, %" PRIu64 " MiB checked",
	       totals.kills, totals.acknowledged, totals.delivered, totals.redelivered,
	       totals.bytes >> 20);
}

TEST_TIMEOUT(nothing_is_lost_by_a_server_of_its_own, 120)
{
	struct rig rig;

	rig_open(_metadata, &rig, true, NULL);
	run_kills(_metadata, &rig, false);
	rig_close(_metadata, &rig);
}

/* Here the host's thread serves the other processes' rings whenever it waits. */
TEST_TIMEOUT(nothing_is_lost_by_a_host_that_consumes, 120)
{
	struct rig rig = { 0 };

	endpoint_make_up(rig.endpoint, sizeof(rig.endpoint));
	run_kills(_metadata, &rig, true);
}

TEST_HARNESS_MAIN
