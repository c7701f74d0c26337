/*
 * Scale: a crowd of stored keys, or of parked pops, stays the same size while random members are
 * replaced. Each step is one put and one pop. Building the crowd shows what a member costs.
 */
#include <stdlib.h>

#include "ours.h"

#define STEPS	 (WINDOW / 2) /* in one batch */
#define PATIENCE (3600 * STAGE_SEC)

struct churn {
	struct crowd crowd;
	struct stage_map *map;
	struct stage_ring *ring;
	uint16_t *generations; /* how often each seat has changed hands */
	uint64_t deadline;
};

static int64_t seat_key(const struct churn *churn, uint32_t seat)
{
	return scatter((uint64_t)churn->generations[seat] << 32 | seat);
}

/* Deadlines come in no order, spread over a minute, and none is reached. */
static void join(const struct churn *churn, uint32_t seat)
{
	int64_t key = seat_key(churn, seat);

	if (churn->crowd.of_pops)
		queue_small_pop(churn->ring, churn->map, key,
				STAGE_OPTS(stage_opts,
					   .deadline = churn->deadline + key % (60 * STAGE_SEC)));
	else
		queue_small_put(churn->ring, churn->map, key);
}

static void leave(const struct churn *churn, uint32_t seat)
{
	if (churn->crowd.of_pops)
		queue_small_put(churn->ring, churn->map, seat_key(churn, seat));
	else
		queue_small_pop(churn->ring, churn->map, seat_key(churn, seat), NULL);
	churn->generations[seat]++;
}

/* The completion of a nop shows that the requests before it have completed or are parked. */
static void settle(const struct churn *churn, unsigned int completions)
{
	must(stage_prep_nop(stage_ring_get_sqe(churn->ring)));
	reap_small(churn->ring, completions + 1);
}

static void gather(const struct churn *churn)
{
	for (uint32_t seat = 0; seat < churn->crowd.size;) {
		unsigned int nr = 0;

		for (; nr < STEPS && seat < churn->crowd.size; nr++)
			join(churn, seat++);
		settle(churn, churn->crowd.of_pops ? 0 : nr);
	}
}

static void check_size(const struct churn *churn)
{
	struct stage_map_stats stats = { .size = sizeof(stats) };

	settle(churn, 0);
	must(stage_map_stat(churn->map, &stats));
	require((churn->crowd.of_pops ? stats.parked_reads : stats.keys) == churn->crowd.size,
		"the crowd has changed its size");
}

static void replace_members(const struct churn *churn)
{
	struct meter meter = meter_start();

	for (uint64_t step = 0; meter_running();) {
		for (int i = 0; i < STEPS; i++) {
			uint32_t seat =
				(uint64_t)(uint32_t)scatter(step++) * churn->crowd.size >> 32;

			leave(churn, seat);
			join(churn, seat);
		}
		require(reap_small(churn->ring, 2 * STEPS) == STEPS, "a pop did not complete");
		meter_add(&meter, churn->crowd.of_pops ? STEPS : 2 * STEPS);
	}
	meter_report(&meter, ITEM_BYTES);
}

void run_crowd(const void *arg)
{
	const struct crowd *crowd = arg;
	const struct stage_map_desc desc = { .flags = crowd->of_pops ? 0 : STAGE_MAP_ORDERED };
	struct stage_ctx *ctx = context_open(STAGE_OPEN_LISTEN);
	struct churn churn = {
		.crowd = *crowd,
		.map = items_open(ctx, "items", desc),
		.generations = warm_alloc(crowd->size * sizeof(*churn.generations)),
		.deadline = stage_deadline(PATIENCE),
	};
	double before = own_memory();

	must(stage_ring_new(ctx, WINDOW + (crowd->of_pops ? crowd->size : 0), &churn.ring));
	gather(&churn);
	report("bytes_each",
	       (own_memory() - before) / crowd->size - (crowd->of_pops ? 0 : ITEM_BYTES));
	replace_members(&churn);
	check_size(&churn);
	stage_close(ctx);
	free(churn.generations);
}
