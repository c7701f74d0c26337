#include "culprit.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "../describe.h"
#include "../units.h"

#define NAMED_HOLDERS 3

void note(struct notes *notes, char *sentence)
{
	if (!notes->nr++)
		fputc('\n', notes->out);
	print_line(notes->out, "%s.", sentence);
	free(sentence);
}

/* Keys that are ready while the group's reads wait are not its fault: it wants more, or others. */
static uint64_t backlog(const struct stage_group_stats *group)
{
	return group->leased_keys + group->delayed_keys +
	       (group->parked_reads ? 0 : group->ready_keys);
}

const struct stage_group_stats *slowest_group(const struct sample *sample,
					      const struct stage_map_stats *map)
{
	size_t nr;
	const struct stage_group_stats *groups = sample_groups_of(sample, map->name, &nr);
	const struct stage_group_stats *slowest = NULL;

	for (size_t i = 0; i < nr; i++)
		if (backlog(&groups[i]) > (slowest ? backlog(slowest) : 0))
			slowest = &groups[i];
	return slowest;
}

/* Adds that there are @nr such keys in all, if there is more than the one that @clause names. */
static char *among(char *clause, uint64_t nr, const char *state)
{
	return nr > 1 ? join(clause, "; ", format("%" PRIu64 " keys are %s", nr, state)) : clause;
}

char *blame_holder(const struct sample *sample, const struct stage_map_stats *map)
{
	const struct stage_lease_stats *lease = &map->oldest_lease;
	const char *group = sample_group_name(sample, map->name, lease->group);
	char *who = process_text(lease->pid, lease->host);

	if (group)
		who = join(who, " ", format("of group \"%s\"", group));
	return among(join(who, " ",
			  format("has held key %" PRId64 " for %s", (int64_t)lease->key,
				 time_text(lease->age).text)),
		     map->leased_keys, "leased");
}

char *blame_group(const struct stage_group_stats *group)
{
	uint64_t nr = group->ready_keys + group->leased_keys + group->delayed_keys;

	return format("group \"%s\" is the slowest, with %" PRIu64 " key%s to take", group->name,
		      nr, nr == 1 ? "" : "s");
}

char *blame_join(const struct sample *sample, const struct stage_map_stats *map)
{
	const struct stage_join_stats *oldest = &map->oldest_incomplete;

	return among(format("key %" PRId64 " has lacked %s for %s", (int64_t)oldest->key,
			    sample->missing[map - sample->maps], time_text(oldest->age).text),
		     map->incomplete_keys, "incomplete");
}

static enum shortage shortage(bool acute, uint64_t in_use, uint64_t limit)
{
	return acute			    ? SHORTAGE_ACUTE :
	       in_use >= limit - limit / 10 ? SHORTAGE_NEAR :
					      SHORTAGE_NONE;
}

static enum shortage shortage_of_pool(const struct sample *before,
				      const struct stage_pool_stats *pool)
{
	bool acute = pool->parked;

	for (size_t i = 0; before && i < before->nr_pools; i++)
		acute |= before->pools[i].id == pool->id &&
			 before->pools[i].refusals < pool->refusals;
	return shortage(acute, pool->in_use, pool->limit);
}

/* A server's quotas never change, so they have the same index in every sample. */
static enum shortage shortage_of_quota(const struct sample *before, const struct sample *after,
				       size_t index)
{
	const struct stage_quota_stats *quota = &after->quotas[index];

	return shortage(before && before->quotas[index].refusals < quota->refusals, quota->in_use,
			quota->limit);
}

static bool is_in_container(const char *map, const char *container)
{
	size_t len = strlen(container);

	return strncmp(map, container, len) == 0 && map[len] == '/';
}

static enum shortage worse(enum shortage a, enum shortage b)
{
	return a > b ? a : b;
}

enum shortage shortage_of_map(const struct sample *before, const struct sample *after,
			      const struct stage_map_stats *map)
{
	enum shortage worst = SHORTAGE_NONE;

	/* The puts of a GPU map go through the host's pool too. */
	for (size_t i = 0; i < after->nr_pools; i++)
		if (!after->pools[i].id || strcmp(after->pools[i].device, map->device) == 0)
			worst = worse(worst, shortage_of_pool(before, &after->pools[i]));
	for (size_t i = 0; i < after->nr_quotas; i++)
		if (is_in_container(map->name, after->quotas[i].container))
			worst = worse(worst, shortage_of_quota(before, after, i));
	return worst;
}

static int compare_holders(const void *first, const void *second)
{
	const struct stage_holder_stats *a = first, *b = second;

	return (a->bytes < b->bytes) - (a->bytes > b->bytes);
}

/* Adds to @text who holds most of a pool or, if @container is not NULL, which of its maps do. */
static char *add_holders(char *text, const struct sample *sample, uint32_t pool,
			 const char *container)
{
	struct stage_holder_stats *holders = must(calloc(sample->nr_holders + 1, sizeof(*holders)));
	size_t nr = 0;

	for (size_t i = 0; i < sample->nr_holders; i++)
		if (sample->holders[i].pool == pool &&
		    (!container || is_in_container(sample->holders[i].map, container)))
			holders[nr++] = sample->holders[i];
	qsort(holders, nr, sizeof(*holders), compare_holders);
	for (size_t i = 0; i < nr && i < NAMED_HOLDERS; i++)
		text = join(text, i ? ", " : ": ",
			    join(holder_text(&holders[i]), i ? " " : " holds ",
				 format("%s", size_text(holders[i].bytes).text)));
	free(holders);
	return text;
}

void blame_memory(struct notes *notes, const struct sample *before, const struct sample *after)
{
	for (size_t i = 0; i < after->nr_pools; i++) {
		const struct stage_pool_stats *pool = &after->pools[i];
		const char *device = device_short_name(pool->device);

		if (shortage_of_pool(before, pool))
			note(notes,
			     add_holders(format("Pool %s is full", device), after, pool->id, NULL));
	}
	for (size_t i = 0; i < after->nr_quotas; i++) {
		const char *name = after->quotas[i].container;

		if (shortage_of_quota(before, after, i))
			note(notes, add_holders(format("Container \"%s\" is at its quota", name),
						after, 0, name));
	}
}
