/* The table of libstage's cases, and what they share. */
#include <stdio.h>
#include <unistd.h>

#include "ours.h"

#define STREAM(...)  run_stream, (&(const struct stream){ __VA_ARGS__ })
#define ECHO(...)    run_echo, (&(const struct echo){ __VA_ARGS__ })
#define CROWD(...)   run_crowd, (&(const struct crowd){ __VA_ARGS__ })
#define OPTIONS(...) run_options, (&(const struct options){ __VA_ARGS__ })

const struct bench_case bench_cases[] = {
	{ "rings", STREAM(PROCESSES, RINGS, ITEM_BYTES, DEPTH, WINDOW) },
	{ "rings_taking", STREAM(PROCESSES, RINGS_TAKING, ITEM_BYTES, DEPTH, WINDOW) },
	{ "standalone", STREAM(STANDALONE, RINGS, ITEM_BYTES, DEPTH, WINDOW) },
	{ "posted", STREAM(PROCESSES, POSTED, ITEM_BYTES, DEPTH - STAGE_MAX_POSTED) },
	{ "blocking", STREAM(PROCESSES, BLOCKING, ITEM_BYTES, DEPTH) },
	{ "batches", STREAM(PROCESSES, BATCHES, ITEM_BYTES, DEPTH, WINDOW / BATCH) },
	{ "threads_rings", STREAM(THREADS, RINGS, ITEM_BYTES, DEPTH, WINDOW) },
	{ "threads_posted", STREAM(THREADS, POSTED, ITEM_BYTES, DEPTH - STAGE_MAX_POSTED) },
	{ "threads_blocking", STREAM(THREADS, BLOCKING, ITEM_BYTES, DEPTH) },
	{ "one_producer", STREAM(PROCESSES, RINGS, ITEM_BYTES, DEPTH, WINDOW, 1) },
	{ "eight_producers", STREAM(PROCESSES, RINGS, ITEM_BYTES, DEPTH, WINDOW, 8) },
	{ "whole_64k", STREAM(PROCESSES, IN_PLACE, LARGE_BYTES, LARGE_DEPTH, LARGE_DEPTH) },
	{ "copied_64k", STREAM(PROCESSES, RINGS, LARGE_BYTES, LARGE_DEPTH, LARGE_DEPTH) },
	{ "copied_4m", STREAM(PROCESSES, BLOCKING, 4 * MiB, 8) },
	{ "whole_32m", STREAM(PROCESSES, IN_PLACE, 32 * MiB, 2, 2) },
	{ "copied_32m", STREAM(PROCESSES, RINGS, 32 * MiB, 2, 2) },
	{ "low_rate", STREAM(PROCESSES, BLOCKING, ITEM_BYTES, DEPTH, .rate = 10000) },
	{ "low_rate_no_spin", STREAM(PROCESSES, BLOCKING, ITEM_BYTES, DEPTH, .rate = 10000,
				     .open_flags = STAGE_OPEN_NO_SPIN) },
	{ "latency_busy", ECHO(0) },
	{ "latency_asleep", ECHO(STAGE_OPEN_NO_SPIN) },
	{ "latency_blocking", ECHO(.blocking = true) },
	{ "keys_100k", CROWD(100000) },
	{ "keys_1m", CROWD(1000000) },
	{ "waiters_5k", CROWD(5000, .of_pops = true) },
	{ "waiters_50k", CROWD(50000, .of_pops = true) },
	{ "no_groups", OPTIONS(0) },
	{ "three_groups", OPTIONS(3) },
	{ "no_ttl_1m", OPTIONS(.standing = 1000000) },
	{ "ttl_1m", OPTIONS(.ttl = 3600 * STAGE_SEC, .standing = 1000000) },
	{ "neighbour", run_neighbour, &(const uint32_t){ 0 } },
	{ "neighbour_ordered", run_neighbour, &(const uint32_t){ STAGE_MAP_ORDERED } },
	{ "idle", run_idle },
	{ "save", run_snapshot },
	{ "restore", run_snapshot, "" },
	{ "disk_write", run_disk },
	{ "disk_read", run_disk, "" },
	{ NULL },
};

const char *run_endpoint(void)
{
	static char name[32];

	if (!*name)
		snprintf(name, sizeof(name), "bench-%d", getpid());
	return name;
}

struct stage_ctx *context_open(uint32_t flags)
{
	struct stage_ctx *ctx;

	if (!(flags & STAGE_OPEN_LISTEN))
		flags |= STAGE_OPEN_WAIT;
	/* The end of a child is a signal. */
	flags |= STAGE_OPEN_RESTART;
	must(stage_open(run_endpoint(), STAGE_OPTS(stage_open_opts, .flags = flags), &ctx));
	return ctx;
}

struct stage_map *items_open(struct stage_ctx *ctx, const char *name, struct stage_map_desc desc)
{
	const struct stage_field field = { .dtype = STAGE_UINT8 };
	struct stage_map *map;

	desc.size = sizeof(desc);
	desc.fields = &field;
	desc.nr_fields = 1;
	must(stage_map_open(ctx, name, &desc, NULL, &map));
	return map;
}

void queue_small_put(struct stage_ring *ring, struct stage_map *map, int64_t key)
{
	static const int64_t bytes = ITEM_BYTES;
	char item[ITEM_BYTES];
	const struct stage_tensor tensor = item_tensor(item, &bytes);

	item_write(item, ITEM_BYTES, key);
	must(stage_prep_put(stage_ring_get_sqe(ring), map, key, &tensor, 1, NULL));
}

/* A pop's user_data is the complement of its key, which is never negative. Any other's is 0. */
void queue_small_pop(struct stage_ring *ring, struct stage_map *map, int64_t key,
		     const struct stage_opts *opts)
{
	struct stage_sqe *sqe = stage_ring_get_sqe(ring);

	must(stage_prep_pop(sqe, map, key, opts));
	sqe->user_data = ~key;
}

unsigned int reap_small(struct stage_ring *ring, unsigned int nr)
{
	unsigned int pops = 0;

	must(stage_ring_submit_and_wait(ring, nr, 0));
	while (nr--) {
		const struct stage_cqe *cqe;
		struct stage_tensor tensor;

		must(stage_ring_wait_cqe(ring, 0, &cqe));
		if (cqe->user_data) {
			must(stage_cqe_view(ring, cqe, &tensor, 1));
			tensor_check(&tensor, ITEM_BYTES, (int64_t)~cqe->user_data);
			pops++;
		} else {
			must(stage_cqe_result(ring, cqe));
		}
		stage_ring_cqe_seen(ring);
	}
	return pops;
}
