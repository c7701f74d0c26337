#include "sample.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../client.h"
#include "../describe.h"

/* Appends every record of one kind to sample->ARRAY, and gives 0 or a negative errno. */
#define COLLECT(array, next)                                                                      \
	({                                                                                        \
		typeof(*sample->array) record_ = { sizeof(record_) };                             \
		uint64_t cursor_ = 0;                                                             \
		int ret_;                                                                         \
                                                                                                  \
		while ((ret_ = next(ctx, &cursor_, &record_)) > 0) {                              \
			sample->array = grow(sample->array, sample->nr_##array, sizeof(record_)); \
			sample->array[sample->nr_##array++] = record_;                            \
		}                                                                                 \
		ret_;                                                                             \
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
	return !a->map[0] && !b->map[0] && a->pool == b->pool && a->pid == b->pid &&
	       strcmp(a->host, b->host) == 0;
}

/* Merges the holders of each process: the server counts by context, which has no name. */
static void merge_holders(struct sample *sample)
{
	struct stage_holder_stats *holders = sample->holders;
	size_t nr = 0;

	for (size_t i = 0; i < sample->nr_holders; i++) {
		size_t first = holders[i].map[0] ? nr : 0;

		while (first < nr && !same_process(&holders[first], &holders[i]))
			first++;
		if (first < nr)
			holders[first].bytes += holders[i].bytes;
		else
			holders[nr++] = holders[i];
	}
	sample->nr_holders = nr;
}

static int compare_maps(const void *a, const void *b)
{
	return strcmp(((const struct stage_map_stats *)a)->name,
		      ((const struct stage_map_stats *)b)->name);
}

static int compare_groups(const void *first, const void *second)
{
	const struct stage_group_stats *a = first, *b = second;

	return strcmp(a->map, b->map) ?: (int)a->group - (int)b->group;
}

char *fetch_fields_text(struct stage_ctx *ctx, const char *map, uint64_t fields)
{
	struct stage_map *handle = NULL;
	char *text;

	if (fields)
		stage_map_open(ctx, map, NULL, NULL, &handle);
	text = fields_text(handle ? stage_map_describe(handle) : NULL, fields);
	stage_map_close(handle);
	return text;
}

static void name_missing_fields(struct sample *sample, struct stage_ctx *ctx)
{
	sample->missing = must(calloc(sample->nr_maps, sizeof(*sample->missing)));
	for (size_t i = 0; i < sample->nr_maps; i++)
		sample->missing[i] = fetch_fields_text(ctx, sample->maps[i].name,
						       sample->maps[i].oldest_incomplete.missing);
}

static int collect(struct sample *sample, struct stage_ctx *ctx, unsigned int parts)
{
	int ret = stage_server_stat(ctx, &sample->server);

	if (!ret && parts & SAMPLE_MAPS)
		ret = COLLECT(maps, stage_next_map);
	if (!ret && parts & SAMPLE_GROUPS)
		ret = COLLECT(groups, stage_next_group);
	if (!ret && parts & SAMPLE_RINGS)
		ret = COLLECT(rings, next_foreign_ring);
	if (!ret && parts & SAMPLE_POOLS)
		ret = COLLECT(pools, stage_next_pool);
	if (!ret && parts & SAMPLE_QUOTAS)
		ret = COLLECT(quotas, stage_next_quota);
	if (!ret && parts & SAMPLE_HOLDERS)
		ret = COLLECT(holders, stage_next_holder);
	if (!ret && parts & SAMPLE_WAITS)
		ret = COLLECT(waits, stage_next_wait);
	if (!ret && parts & SAMPLE_DEVICES)
		ret = COLLECT(devices, stage_next_device);
	else if (!ret && parts & SAMPLE_CPU)
		ret = COLLECT(devices, first_device);
	return ret;
}

int sample_take(struct sample *sample, struct stage_ctx *ctx, unsigned int parts)
{
	int ret;

	*sample = (struct sample){ .server.size = sizeof(sample->server) };
	ret = collect(sample, ctx, parts);
	if (ret) {
		sample_free(sample);
		return ret;
	}
	/* Leave out this program's own client and ring. */
	sample->server.clients--;
	sample->server.rings--;
	merge_holders(sample);
	if (sample->maps)
		qsort(sample->maps, sample->nr_maps, sizeof(*sample->maps), compare_maps);
	if (sample->groups)
		qsort(sample->groups, sample->nr_groups, sizeof(*sample->groups), compare_groups);
	if (sample->maps && parts & SAMPLE_MISSING)
		name_missing_fields(sample, ctx);
	return 0;
}

void sample_free(struct sample *sample)
{
	for (size_t i = 0; sample->missing && i < sample->nr_maps; i++)
		free(sample->missing[i]);
	free(sample->missing);
	free(sample->maps);
	free(sample->groups);
	free(sample->quotas);
	free(sample->rings);
	free(sample->pools);
	free(sample->holders);
	free(sample->waits);
	free(sample->devices);
	*sample = (struct sample){ 0 };
}

int sample_show(unsigned int parts, int (*show)(const struct sample *sample))
{
	struct sample sample = { 0 };
	struct stage_ctx *ctx;
	int status = client_connect(&ctx) ?: check(sample_take(&sample, ctx, parts));

	status = status ?: show(&sample);
	sample_free(&sample);
	return status;
}

static int compare_name_to_map(const void *name, const void *map)
{
	return strcmp(name, ((const struct stage_map_stats *)map)->name);
}

const struct stage_map_stats *sample_find_map(const struct sample *sample, const char *name)
{
	if (!sample->maps)
		return NULL;
	return bsearch(name, sample->maps, sample->nr_maps, sizeof(*sample->maps),
		       compare_name_to_map);
}

const struct stage_group_stats *sample_groups_of(const struct sample *sample, const char *map,
						 size_t *nr)
{
	struct stage_group_stats wanted = { .group = 1 };
	const struct stage_group_stats *first = NULL;

	snprintf(wanted.map, sizeof(wanted.map), "%s", map);
	if (sample->groups)
		first = bsearch(&wanted, sample->groups, sample->nr_groups, sizeof(wanted),
				compare_groups);
	*nr = 0;
	while (first && first + *nr < sample->groups + sample->nr_groups &&
	       strcmp(first[*nr].map, map) == 0)
		++*nr;
	return first;
}

const char *sample_group_name(const struct sample *sample, const char *map, uint32_t group)
{
	size_t nr;
	const struct stage_group_stats *groups = sample_groups_of(sample, map, &nr);

	return group && group <= nr ? groups[group - 1].name : NULL;
}
