/* stagectl keys and drop: looking at a map's keys, and removing some unread. */
#include <inttypes.h>
#include <stdlib.h>

#include "../client.h"
#include "../describe.h"
#include "../files/binding.h"
#include "../units.h"

static uint64_t count = NOT_GIVEN;
static bool below;

static const struct option_def keys_options[] = {
	{ "count", OPTION_COUNT, &count, "N", "stop after N keys", 'c' },
	{ NULL },
};

static const struct option_def drop_options[] = {
	{ "below", OPTION_FLAG, &below, NULL, "drop all lower keys instead, and refuse new ones" },
	{ NULL },
};

static const char *state_name(uint32_t state)
{
	static const char *const names[] = {
		[STAGE_KEY_INCOMPLETE] = "incomplete", [STAGE_KEY_COPYING] = "copying",
		[STAGE_KEY_READY] = "ready",	       [STAGE_KEY_LEASED] = "leased",
		[STAGE_KEY_DELAYED] = "delayed",       [STAGE_KEY_DEAD] = "dead",
		[STAGE_KEY_TAKEN] = "taken",
	};

	return state && state < ARRAY_SIZE(names) ? names[state] : "?";
}

static char *groups_text(const struct stage_map_desc *desc, uint32_t mask)
{
	char *text = NULL;

	for (unsigned int i = 0; i < desc->nr_groups; i++)
		if (mask & 1U << i)
			text = join(text, ", ", format("%s", desc->groups[i].name));
	return text ?: format("-");
}

static void add_row(struct table *table, const struct stage_map_desc *desc,
		    const struct stage_key_info *info)
{
	table_add(table, "%" PRId64, (int64_t)info->key);
	table_add(table, "%s", state_name(info->state));
	table_give(table, fields_text(desc, info->fields));
	table_add_size(table, info->bytes);
	table_add_time(table, info->age);
	table_add_count(table, info->deliveries);
	if (desc->nr_groups)
		table_give(table, groups_text(desc, info->groups));
	if (info->pid || info->state == STAGE_KEY_LEASED)
		table_give(table, join(process_text(info->pid, info->host), " for ",
				       format("%s", time_text(info->held_for).text)));
	else
		table_add(table, "-");
}

static int add_rows(struct stage_map *map, struct table *table)
{
	struct stage_key_info page[STAGE_KEYS_PER_PAGE];
	uint64_t cursor = 0, left = count;

	do {
		int nr = stage_list_keys(map, &cursor, page);

		if (nr < 0)
			return check(nr);
		for (int i = 0; i < nr && left; i++, left--)
			add_row(table, stage_map_describe(map), &page[i]);
	} while (cursor && left);
	return STATUS_DONE;
}

static int keys(char **operands)
{
	struct stage_map *map = NULL;
	int status = client_open_reader(operands[0], &map);
	struct table table;

	if (status)
		return status;
	table_init(&table, stage_map_describe(map)->nr_groups ?
				   ">KEY STATE FIELDS >BYTES >AGE >DELIVERIES AWAITS HOLDER" :
				   ">KEY STATE FIELDS >BYTES >AGE >DELIVERIES HOLDER");
	status = add_rows(map, &table);
	table_finish(&table, stdout);
	return status;
}

static int drop(char **operands)
{
	struct stage_map *map = NULL;
	int64_t key;
	int nr, status = parse_key(operands[1], &key);

	status = status ?: client_open_reader(operands[0], &map);
	if (status)
		return status;
	nr = below ? stage_drop_below(map, key) : stage_drop(map, key);
	if (nr >= 0)
		printf("%d\n", nr);
	return check(nr);
}

const struct command keys_command = {
	.name = "keys",
	.operands = "MAP",
	.summary = "list a map's keys, with their states and their holders",
	.details =
		"FIELDS are those that a key has, and AWAITS the groups that have yet to take it.\n",
	.options = { client_options, reader_options, keys_options },
	.min_operands = 1,
	.max_operands = 1,
	.run = keys,
};

const struct command drop_command = {
	.name = "drop",
	.operands = "MAP KEY",
	.summary = "remove a key in any state, and print how many went",
	.details = "Its leases become void. The floor that --below sets lasts until a reset.\n",
	.options = { client_options, dead_options, drop_options },
	.min_operands = 2,
	.max_operands = 2,
	.run = drop,
};
