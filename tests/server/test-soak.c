/* One server outlives crew after crew for STAGE_SOAK_SECONDS, and must not grow. */
#include <inttypes.h>

#include "core/util.h"
#include "support/crew.h"

#define POOL_LIMIT	(64 << 20)
#define KILLS_PER_ROUND 8
/* The server's cache of records is 1 MiB. A leak of 16 bytes a tuple fills the rest in 65,536. */
#define RSS_ALLOWANCE (2 << 20)

struct footprint {
	uint64_t rss, resident;
	unsigned int fds, mappings;
};

/* Between crews, once only the host and the test are connected. */
static struct footprint measure(TH_CASE, struct rig *rig)
{
	WAIT_UNTIL(server_stats(_metadata, rig->ctx).clients == 2);
	return (struct footprint){
		.rss = private_rss(_metadata, rig->server),
		.resident = pool_stats(_metadata, rig->ctx).resident,
		.fds = count_fds(_metadata, rig->server),
		.mappings = count_mappings(_metadata, rig->server, "libstage-"),
	};
}

static void report(const char *when, const struct footprint *footprint)
{
	TH_LOG("%s: server RSS %" PRIu64 " KiB, pool resident %" PRIu64
	       " KiB, %u descriptors, %u shared mappings",
	       when, footprint->rss >> 10, footprint->resident >> 10, footprint->fds,
	       footprint->mappings);
}

TEST_TIMEOUT(server_stays_flat, 60)
{
	uint64_t seconds = number_from_env("STAGE_SOAK_SECONDS", 0), seed = 1;
	uint64_t end = stage_deadline(seconds * STAGE_SEC);
	struct footprint first, now, most = { 0 };
	struct crew_totals totals = { 0 };
	struct rig rig;

	rig_open(_metadata, &rig, true, STAGE_OPTS(stage_open_opts, .pool_limit = POOL_LIMIT));
	first = measure(_metadata, &rig);
	do {
		crew_run(_metadata, &rig, false, KILLS_PER_ROUND, &seed, &totals);
		now = measure(_metadata, &rig);
		ASSERT_GE(first.fds, now.fds);
		ASSERT_GE(first.mappings, now.mappings);
		ASSERT_GE(POOL_LIMIT + POOL_LIMIT / 4, now.resident);
		/* A sanitizer holds on to freed memory, and has its own check for leaks. */
		if (!under_sanitizer())
			ASSERT_GE(first.rss + RSS_ALLOWANCE, now.rss);
		most = (struct footprint){ max_u64(most.rss, now.rss),
					   max_u64(most.resident, now.resident),
					   max_u64(most.fds, now.fds),
					   max_u64(most.mappings, now.mappings) };
	} while (stage_deadline(0) < end);

	TH_LOG("%" PRIu64 " s: %" PRIu64 " tuples, %" PRIu64 " MiB, %" PRIu64 " clients killed",
	       seconds, totals.delivered, totals.bytes >> 20, totals.kills);
	report("at the start", &first);
	report("at most", &most);
	report("at the end", &now);
	rig_close(_metadata, &rig);
}

TEST_HARNESS_MAIN
