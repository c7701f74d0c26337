/* stagectl waits: each parked request, and what they add up to for each map. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "../client.h"
#include "../describe.h"
#include "../monitor/culprit.h"
#include "../units.h"

#define MAX_LISTED 6
/* A younger lease is probably just work in progress, and is named only if nothing else is. */
#define SUSPECT_LEASE STAGE_SEC

/* The requests that are parked on one map, oldest first. */
struct parked {
	const struct stage_wait_stats *waits;
	size_t nr;
	const struct stage_map_stats *map; /* NULL if there is none */
};

static bool is_put(const struct stage_wait_stats *wait)
{
	return wait->opcode == STAGE_OP_PUT || wait->opcode == STAGE_OP_PUT_BATCH;
}

static bool is_read(const struct stage_wait_stats *wait)
{
	return wait->opcode == STAGE_OP_GET || wait->opcode == STAGE_OP_POP ||
	       wait->opcode == STAGE_OP_LEASE || wait->min_count;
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
		[STAGE_OP_PUT] = "put",
		[STAGE_OP_GET] = "get",
		[STAGE_OP_POP] = "pop",
		[STAGE_OP_LEASE] = "lease",
		[STAGE_OP_OPEN] = "open",
		[STAGE_OP_ALLOC] = "alloc",
		[STAGE_OP_PUT_BATCH] = "put-batch",
		[STAGE_OP_POP_BATCH] = "pop-batch",
		[STAGE_OP_LEASE_BATCH] = "lease-batch",
	};

	if (wait->flags & STAGE_SQE_LATEST)
		return "latest";
	return wait->opcode < ARRAY_SIZE(names) && names[wait->opcode] ? names[wait->opcode] : "?";
}

static char *key_text(const struct stage_wait_stats *wait)
{
	if (!is_put(wait) && !is_read(wait))
		return format("-");
	if (wait->flags & STAGE_SQE_LATEST)
		return wait->key == INT64_MIN ? format("any") :
						format(">%" PRId64, (int64_t)wait->key - 1);
	return wait->flags & STAGE_SQE_ANY_KEY ? format("next") :
						 format("%" PRId64, (int64_t)wait->key);
}

static char *leased_text(const struct stage_lease_stats *lease)
{
	if (!lease->age)
		return format("leased to another reader, or held back by a nack");
	return join(join(format("leased to"), " ", process_text(lease->pid, lease->host)), " for ",
		    format("%s", time_text(lease->age).text));
}

static char *reason_text(const struct stage_wait_stats *wait)
{
	switch (wait->reason) {
	case STAGE_WAIT_ABSENT:
		return format("absent: nothing of the key has been put");
	case STAGE_WAIT_INCOMPLETE:
		return join(format("incomplete: missing"), " ",
			    fetch_fields_text(client_ctx(), wait->map, wait->missing));
	case STAGE_WAIT_LEASED:
		return leased_text(&wait->lease);
	case STAGE_WAIT_COPYING:
		return format("copying to the device");
	case STAGE_WAIT_EMPTY:
		if (wait->min_count > 1)
			return format("too few: it takes at least %u keys", wait->min_count);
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

static const char *group_text(const struct sample *sample, const struct stage_wait_stats *wait)
{
	if (wait->group == STAGE_GROUP_DEAD)
		return "(dead)";
	return sample_group_name(sample, wait->map, wait->group) ?: "-";
}

static void print_table(const struct sample *sample)
{
	bool with_hosts = false, with_groups = false;
	struct table table;
	char *headings;

	for (size_t i = 0; i < sample->nr_waits; i++) {
		with_hosts |= sample->waits[i].host[0];
		with_groups |= sample->waits[i].group;
	}
	headings = format(">PID%s MAP%s OP >KEY >AGE >LEFT REASON", with_hosts ? " HOST" : "",
			  with_groups ? " GROUP" : "");
	table_init(&table, headings);
	free(headings);
	for (size_t i = 0; i < sample->nr_waits; i++) {
		const struct stage_wait_stats *wait = &sample->waits[i];

		table_add_count(&table, wait->pid);
		if (with_hosts)
			table_add(&table, "%s", wait->host[0] ? wait->host : "-");
		table_add(&table, "%s", wait->map[0] ? wait->map : "-");
		if (with_groups)
			table_add(&table, "%s", group_text(sample, wait));
		table_add(&table, "%s", op_name(wait));
		table_give(&table, key_text(wait));
		table_add_time(&table, wait->age);
		table_add(&table, "%s", wait->time_left ? time_text(wait->time_left).text : "-");
		table_give(&table, reason_text(wait));
	}
	table_finish(&table, stdout);
}

static size_t count_where(const struct parked *parked,
			  bool (*test)(const struct stage_wait_stats *))
{
	size_t nr = 0;

	for (size_t i = 0; i < parked->nr; i++)
		nr += test(&parked->waits[i]);
	return nr;
}

static void print_keys(const struct parked *parked, const char *lead,
		       bool (*test)(const struct stage_wait_stats *))
{
	char *list = NULL;
	size_t nr = 0;

	for (size_t i = 0; i < parked->nr; i++)
		if (test(&parked->waits[i]) && nr++ < MAX_LISTED)
			list = join(list, ", ", key_text(&parked->waits[i]));
	if (nr > MAX_LISTED)
		list = join(list, " ", format("and %zu more", nr - MAX_LISTED));
	printf("  %s %s\n", lead, list ?: "none");
	free(list);
}

/* Looks for a deadlock. No reader wants a parked put, or that put would have been admitted. */
static void explain_bounds(const struct parked *parked)
{
	size_t nr_reads = count_where(parked, is_read);
	const struct stage_map_stats *map = parked->map;

	/* Go on only if puts are parked, and no read just waits for a lease or a copy to end. */
	if (!count_where(parked, is_put) || count_where(parked, needs_put) < nr_reads)
		return;
	putchar('\n');
	if (!nr_reads) {
		print_line(stdout, "Map \"%s\" is full, and no reader waits on it.", map->name);
		puts("  Its consumers are slow, or have gone, or wait for something else.");
		return;
	}
	print_line(stdout,
		   "Map \"%s\" is stalled: every parked put is of a key that nobody wants yet.",
		   map->name);
	print_keys(parked, "Readers wait for:      ", is_read);
	print_keys(parked, "Writers are parked on: ", is_put);
	puts("  If these are all its producers, none will ever reach a wanted key.\n"
	     "  Put keys nearer the order of reading, or give the map larger bounds.");
}

static void say_held_up(const struct stage_map_stats *map, char *culprit, const char *advice)
{
	putchar('\n');
	print_line(stdout, "Map \"%s\" is held up: %s.", map->name, culprit);
	printf("  %s\n", advice);
	free(culprit);
}

/* Whether @wait is a read that one more field could serve. */
static bool may_need_field(const struct stage_wait_stats *wait)
{
	return wait->reason == STAGE_WAIT_INCOMPLETE ||
	       (wait->reason == STAGE_WAIT_EMPTY && wait->group != STAGE_GROUP_DEAD);
}

static void diagnose(const struct sample *sample, const struct parked *parked)
{
	const struct stage_map_stats *map = parked->map;
	const struct stage_group_stats *slowest = slowest_group(sample, map);
	bool wedged = !slowest && map->oldest_incomplete.age &&
		      (count_where(parked, may_need_field) || (map->parked_puts && !map->keys));

	if (map->oldest_lease.age > (slowest || wedged ? SUSPECT_LEASE : 0))
		say_held_up(map, blame_holder(sample, map),
			    "If that process hangs, end it, or give the map a lease_timeout.");
	if (slowest)
		say_held_up(map, blame_group(slowest),
			    "A key leaves only when every group has taken it.");
	if (wedged)
		say_held_up(
			map, blame_join(sample, map),
			"If that will never come, drop the key, or give the map a join_timeout.");
	if (!map->leased_keys && !slowest && !wedged)
		explain_bounds(parked);
}

static int compare_waits(const void *first, const void *second)
{
	const struct stage_wait_stats *a = first, *b = second;

	return strcmp(a->map, b->map) ?: (a->age < b->age) - (a->age > b->age);
}

static void show_waits(const struct sample *sample)
{
	const struct stage_wait_stats *end;
	struct parked parked = { sample->waits };

	qsort(sample->waits, sample->nr_waits, sizeof(*sample->waits), compare_waits);
	print_table(sample);
	for (end = parked.waits + sample->nr_waits; parked.waits < end; parked.waits += parked.nr) {
		parked.map = sample_find_map(sample, parked.waits->map);
		parked.nr = 1;
		while (parked.waits + parked.nr < end &&
		       strcmp(parked.waits[parked.nr].map, parked.waits->map) == 0)
			parked.nr++;
		if (parked.map)
			diagnose(sample, &parked);
	}
}

static int show(const struct sample *sample)
{
	if (sample->nr_waits)
		show_waits(sample);
	else
		puts("No request is parked.");
	blame_memory(&(struct notes){ stdout }, NULL, sample);
	return STATUS_DONE;
}

static int waits(char **operands)
{
	return sample_show(CULPRIT_PARTS | SAMPLE_WAITS, show);
}

const struct command waits_command = {
	.name = "waits",
	.summary = "list the parked requests, and why each waits",
	.details =
		"LEFT is the time until a request's deadline. Culprits are named below the list.\n",
	.options = { client_options },
	.run = waits,
};
