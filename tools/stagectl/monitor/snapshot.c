#include "snapshot.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../client.h"

/* Appends every record of one kind to snapshot->ARRAY, and gives 0 or a negative errno. */
#define COLLECT(array, next)                                                                  \
	({                                                                                    \
		typeof(*snapshot->array) record_ = { sizeof(record_) };                       \
		uint64_t cursor_ = 0;                                                         \
		int ret_;                                                                     \
                                                                                              \
		while ((ret_ = next(ctx, &cursor_, &record_)) > 0) {                          \
			snapshot->array =                                                     \
				grow(snapshot->array, snapshot->nr_##array, sizeof(record_)); \
			snapshot->array[snapshot->nr_##array++] = record_;                    \
		}                                                                             \
		ret_;                                                                         \
	})

static int next_foreign_ring(struct stage_ctx *ctx, uint64_t *cursor, struct stage_ring_stats *ring)
{
	int ret;

	while ((ret = stage_next_ring(ctx, cursor, ring)) > 0 && ring->pid == (uint32_t)getpid())
		;
	return ret;
}

static int first_device(struct stage_ctx *ctx, uint64_t *cursor, struct stage_device_stats *device)
{
	return *cursor ? 0 : stage_next_device(ctx, cursor, device);
}

static bool same_process(const struct stage_holder_stats *a, const struct stage_holder_stats *b)
{
	return !a->map[0] && !b->map[0] && a->pool == b->pool && a->pid == b->pid;
}

/* The server counts by context, and only a process has a name to show. */
static void merge_holders(struct snapshot *snapshot)
{
	struct stage_holder_stats *holders = snapshot->holders;
	size_t nr = 0;

	for (size_t i = 0; i < snapshot->nr_holders; i++) {
		size_t first = holders[i].map[0] ? nr : 0;

		while (first < nr && !same_process(&holders[first], &holders[i]))
			first++;
		if (first < nr)
			holders[first].bytes += holders[i].bytes;
		else
			holders[nr++] = holders[i];
	}
	snapshot->nr_holders = nr;
}

static int compare_maps(const void *a, const void *b)
{
	return strcmp(((const struct stage_map_stats *)a)->name,
		      ((const struct stage_map_stats *)b)->name);
}

static int collect(struct snapshot *snapshot, struct stage_ctx *ctx, unsigned int parts)
{
	int ret = stage_server_stat(ctx, &snapshot->server);

	if (!ret && parts & SNAPSHOT_MAPS)
		ret = COLLECT(maps, stage_next_map);
	if (!ret && parts & SNAPSHOT_RINGS)
		ret = COLLECT(rings, next_foreign_ring);
	if (!ret && parts & SNAPSHOT_POOLS)
		ret = COLLECT(pools, stage_next_pool);
	if (!ret && parts & SNAPSHOT_HOLDERS)
		ret = COLLECT(holders, stage_next_holder);
	if (!ret && parts & SNAPSHOT_WAITS)
		ret = COLLECT(waits, stage_next_wait);
	if (!ret && parts & SNAPSHOT_DEVICES)
		ret = COLLECT(devices, stage_next_device);
	else if (!ret && parts & SNAPSHOT_CPU)
		ret = COLLECT(devices, first_device);
	return ret;
}

int snapshot_take(struct snapshot *snapshot, struct stage_ctx *ctx, unsigned int parts)
{
	int ret;

	*snapshot = (struct snapshot){ .server.size = sizeof(snapshot->server) };
	ret = collect(snapshot, ctx, parts);
	if (ret) {
		snapshot_free(snapshot);
		return ret;
	}
	/* This program is a client with one ring, and a gateway keeps another for it. */
	snapshot->server.clients--;
	snapshot->server.rings -= 1 + is_remote(stage_endpoint(ctx));
	merge_holders(snapshot);
	if (snapshot->maps)
		qsort(snapshot->maps, snapshot->nr_maps, sizeof(*snapshot->maps), compare_maps);
	return 0;
}

void snapshot_free(struct snapshot *snapshot)
{
	free(snapshot->maps);
	free(snapshot->rings);
	free(snapshot->pools);
	free(snapshot->holders);
	free(snapshot->waits);
	free(snapshot->devices);
	*snapshot = (struct snapshot){ 0 };
}

int snapshot_show(unsigned int parts, int (*show)(const struct snapshot *snapshot))
{
	struct snapshot snapshot = { 0 };
	struct stage_ctx *ctx;
	int status = client_connect(&ctx) ?: check(ASK(snapshot_take(&snapshot, ctx, parts)));

	status = status ?: show(&snapshot);
	snapshot_free(&snapshot);
	return status;
}

static int compare_name_to_map(const void *name, const void *map)
{
	return strcmp(name, ((const struct stage_map_stats *)map)->name);
}

const struct stage_map_stats *snapshot_find_map(const struct snapshot *snapshot, const char *name)
{
	if (!snapshot->maps)
		return NULL;
	return bsearch(name, snapshot->maps, snapshot->nr_maps, sizeof(*snapshot->maps),
		       compare_name_to_map);
}
