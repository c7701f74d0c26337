/* stagectl waits: each parked request, and what they add up to for each map. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "../client.h"
#include "../describe.h"
#include "../monitor/sample.h"
#include "../units.h"

#define MAX_LISTED 6

/* The requests that are parked on one map, oldest first. */
struct group {
	const struct stage_wait_stats *waits;
	size_t nr;
	const struct stage_map_stats *map; /* NULL if there is none */
};

static bool is_put(const struct stage_wait_stats *wait)
{
	return wait->opcode == STAGE_OP_PUT;
}

static bool is_read(const struct stage_wait_stats *wait)
{
	return wait->opcode == STAGE_OP_GET || wait->opcode == STAGE_OP_POP ||
	       wait->opcode == STAGE_OP_LEASE;
}

/* Whether @wait is a read that only a put can serve. */
static bool needs_put(const struct stage_wait_stats *wait)
{
	return wait->reason == STAGE_WAIT_ABSENT || wait->reason == STAGE_WAIT_INCOMPLETE ||
	       wait->reason == STAGE_WAIT_EMPTY;
}

static const char *op_name(const struct stage_wait_stats *wait)
{
	static const char *const names[] = {
		[STAGE_OP_PUT] = "put",	    [STAGE_OP_GET] = "get",   [STAGE_OP_POP] = "pop",
		[STAGE_OP_LEASE] = "lease", [STAGE_OP_OPEN] = "open", [STAGE_OP_ALLOC] = "alloc",
	};

	return wait->opcode < ARRAY_SIZE(names) && names[wait->opcode] ? names[wait->opcode] : "?";
}

static char *key_text(const struct stage_wait_stats *wait)
{
	if (!is_put(wait) && !is_read(wait))
		return format("-");
	return wait->flags & STAGE_SQE_ANY_KEY ? format("next") :
						 format("%" PRId64, (int64_t)wait->key);
}

static char *missing_text(const struct stage_wait_stats *wait)
{
	struct stage_map *map = NULL;
	char *fields;

	/* Open the map for its fields' names. If it has gone, show their indices. */
	stage_map_open(client_ctx(), wait->map, NULL, NULL, &map);
	fields = fields_text(map ? stage_map_describe(map) : NULL, wait->missing);
	stage_map_close(map);
	return join(format("incomplete: missing"), " ", fields);
}

static char *reason_text(const struct stage_wait_stats *wait)
{
	switch (wait->reason) {
	case STAGE_WAIT_ABSENT:
		return format("absent: nothing of the key has been put");
	case STAGE_WAIT_INCOMPLETE:
		return missing_text(wait);
	case STAGE_WAIT_LEASED:
		return format("leased to another reader");
	case STAGE_WAIT_COPYING:
		return format("copying to the device");
	case STAGE_WAIT_EMPTY:
		return format("empty: no key is ready");
	case STAGE_WAIT_CAPACITY:
		return format("full: no slot is free");
	case STAGE_WAIT_MEMORY_LIMIT:
		return format("full: no room for %s", size_text(wait->bytes).text);
	case STAGE_WAIT_QUEUED:
		return format("queued behind an older put");
	case STAGE_WAIT_MAP:
		return format("the map does not exist");
	case STAGE_WAIT_POOL:
		return format("the pool cannot supply %s", size_text(wait->bytes).text);
	case STAGE_WAIT_DEVICE:
		return format("the server is opening a GPU");
	default:
		return format("reason %u", wait->reason);
	}
}

static void print_table(const struct sample *sample)
{
	struct table table;

	table_init(&table, ">PID MAP OP >KEY >AGE >LEFT REASON");
	for (size_t i = 0; i < sample->nr_waits; i++) {
		const struct stage_wait_stats *wait = &sample->waits[i];

		table_add_count(&table, wait->pid);
		table_add(&table, "%s", wait->map[0] ? wait->map : "-");
		table_add(&table, "%s", op_name(wait));
		table_give(&table, key_text(wait));
		table_add_time(&table, wait->age);
		table_add(&table, "%s", wait->time_left ? time_text(wait->time_left).text : "-");
		table_give(&table, reason_text(wait));
	}
	table_finish(&table, stdout);
}

static size_t count_where(const struct group *group, bool (*test)(const struct stage_wait_stats *))
{
	size_t nr = 0;

	for (size_t i = 0; i < group->nr; i++)
		nr += test(&group->waits[i]);
	return nr;
}

static void print_keys(const struct group *group, const char *lead,
		       bool (*test)(const struct stage_wait_stats *))
{
	char *list = NULL;
	size_t nr = 0;

	for (size_t i = 0; i < group->nr; i++)
		if (test(&group->waits[i]) && nr++ < MAX_LISTED)
			list = join(list, ", ", key_text(&group->waits[i]));
	if (nr > MAX_LISTED)
		list = join(list, " ", format("and %zu more", nr - MAX_LISTED));
	printf("  %s %s\n", lead, list ?: "none");
	free(list);
}

/* Looks for a deadlock. No reader wants a parked put, or that put would have been admitted. */
static void diagnose(const struct group *group)
{
	size_t nr_reads = count_where(group, is_read);
	const struct stage_map_stats *map = group->map;

	/* Go on only if puts are parked, and no read just waits for a lease or a copy to end. */
	if (!map || !count_where(group, is_put) || count_where(group, needs_put) < nr_reads)
		return;
	putchar('\n');
	if (!nr_reads) {
		print_line(stdout, "Map \"%s\" is full, and no reader waits on it.", map->name);
		puts("  Its consumers are slow, or have gone, or wait for something else.");
		return;
	}
	print_line(stdout, "Map \"%s\" is %s: every parked put is of a key that nobody wants yet.",
		   map->name, map->leased_keys ? "held up" : "stalled");
	print_keys(group, "Readers wait for:      ", is_read);
	print_keys(group, "Writers are parked on: ", is_put);
	if (map->leased_keys)
		puts("  An ack of a leased key will make room.");
	else
		puts("  If these are all its producers, none will ever reach a wanted key.\n"
		     "  Put keys nearer the order of reading, or give the map larger bounds.");
}

static int compare_waits(const void *first, const void *second)
{
	const struct stage_wait_stats *a = first, *b = second;

	return strcmp(a->map, b->map) ?: (a->age < b->age) - (a->age > b->age);
}

static int show(const struct sample *sample)
{
	const struct stage_wait_stats *end;
	struct group group = { sample->waits };

	if (!sample->nr_waits) {
		puts("No request is parked.");
		return STATUS_DONE;
	}
	qsort(sample->waits, sample->nr_waits, sizeof(*sample->waits), compare_waits);
	print_table(sample);
	for (end = group.waits + sample->nr_waits; group.waits < end; group.waits += group.nr) {
		group.map = sample_find_map(sample, group.waits->map);
		group.nr = 1;
		while (group.waits + group.nr < end &&
		       strcmp(group.waits[group.nr].map, group.waits->map) == 0)
			group.nr++;
		diagnose(&group);
	}
	return STATUS_DONE;
}

static int waits(char **operands)
{
	return sample_show(SAMPLE_MAPS | SAMPLE_WAITS, show);
}

const struct command waits_command = {
	.name = "waits",
	.summary = "list the parked requests, and why each waits",
	.details = "LEFT is the time until a request's deadline. A stalled map is explained.\n",
	.options = { client_options },
	.run = waits,
};
