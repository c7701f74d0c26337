/* What a map's options cost: groups, and a ttl. */
#include "ours.h"

/* One thread puts a window of keys, and has each reader pop the oldest ones. */
void run_options(const void *arg)
{
	static const struct stage_group groups[] = { { "a" }, { "b" }, { "c" } };
	const struct options *options = arg;
	const unsigned int nr_readers = options->nr_groups ?: 1, step = WINDOW / 4;
	struct stage_ctx *ctx = context_open(STAGE_OPEN_LISTEN);
	struct stage_map *map = items_open(
		ctx, "items",
		(struct stage_map_desc){
			.ttl = options->ttl, .groups = groups, .nr_groups = options->nr_groups });
	struct stage_map *readers[3] = { map };
	struct stage_ring *ring;
	struct meter meter;
	int64_t next = 0;

	for (unsigned int i = 0; i < options->nr_groups; i++)
		must(stage_map_group(map, groups[i].name, &readers[i]));
	must(stage_ring_new(ctx, WINDOW, &ring));
	for (; next < options->standing; reap_small(ring, 1))
		queue_small_put(ring, map, next++);
	for (meter = meter_start(); meter_running(); meter_add(&meter, step)) {
		for (unsigned int i = 0; i < step; i++)
			queue_small_put(ring, map, next++);
		for (unsigned int reader = 0; reader < nr_readers; reader++)
			for (unsigned int i = 0; i < step; i++)
				queue_small_pop(ring, readers[reader], meter.items + i, NULL);
		reap_small(ring, (1 + nr_readers) * step);
	}
	require(stage_size(map) == options->standing, "keys were lost, or left behind");
	meter_report(&meter, ITEM_BYTES);
	stage_close(ctx);
}
