/* What pipelines add: batches between processes, and the cost of groups and of a ttl. */
#include <errno.h>
#include <unistd.h>

#include "ours.h"

#define BATCHES_IN_FLIGHT (DEPTH / BATCH / 2)

struct batch_room {
	int64_t keys[BATCH];
	char items[BATCH][ITEM_BYTES];
};

/* False at the end of the run. */
static bool make_batch(struct batch_room *room, int64_t *key)
{
	for (int i = 0; i < BATCH; i++)
		room->keys[i] = *key + i;
	return items_make(room->items, BATCH, key);
}

static void put_batches(struct stage_ctx *ctx, struct stage_map *map, bool blocking)
{
	struct batch_room room;
	const struct stage_column column = { { room.items, STAGE_SHAPE(BATCH, ITEM_BYTES),
					       .dtype = STAGE_UINT8 } };
	const struct stage_cqe *cqe;
	struct stage_ring *ring;

	must(stage_ring_new(ctx, BATCHES_IN_FLIGHT, &ring));
	for (int64_t key = 0; make_batch(&room, &key);) {
		if (blocking) {
			must(stage_put_batch(map, room.keys, BATCH, &column, 1, NULL, NULL));
			continue;
		}
		must(stage_prep_put_batch(stage_ring_get_sqe(ring), map, NULL, BATCH, &column, 1,
					  NULL, NULL));
		must(stage_ring_submit_and_wait(
			ring, stage_ring_in_flight(ring) == BATCHES_IN_FLIGHT, 0));
		for (; (cqe = stage_ring_peek_cqe(ring)); stage_ring_cqe_seen(ring))
			must(stage_cqe_result(ring, cqe));
	}
	must(stage_finish(map));
}

static void pop_batches(struct stage_map *map)
{
	const struct stage_batch_terms terms = { BATCH, BATCH };
	struct meter meter = meter_start();
	struct stage_batch *batch;
	int ret;

	while (!(ret = stage_pop_batch(map, &terms, NULL, &batch))) {
		require(batch->nr_keys == BATCH && batch->keys[0] == meter.items &&
				batch->keys[BATCH - 1] == meter.items + BATCH - 1,
			"a batch arrived with the wrong keys");
		items_take(batch->columns[0].values.data, BATCH, &meter);
		stage_batch_release(batch);
	}
	require(ret == -EPIPE, stage_last_error());
	meter_report(&meter, ITEM_BYTES);
}

void run_batches(const void *blocking)
{
	struct stage_ctx *ctx;
	struct stage_map *map;
	pid_t producer;

	run_endpoint();
	producer = child_start();
	ctx = context_open(producer ? STAGE_OPEN_LISTEN : 0);
	map = items_open(ctx, "items", (struct stage_map_desc){ .capacity = DEPTH });
	if (producer) {
		pop_batches(map);
		child_wait(producer);
	} else {
		put_batches(ctx, map, *(const bool *)blocking);
	}
	stage_close(ctx);
	if (!producer)
		_exit(0);
}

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
