#include "dashboard.h"

#include <stdlib.h>
#include <string.h>

#include "../describe.h"
#include "../units.h"

#define BAR_CELLS 8
/* A lease or an incomplete key of this age is noted even while other keys flow. */
#define OLD (10 * STAGE_SEC)

/* The widths from which more columns are shown. */
enum {
	WITH_RATES = 56,
	WITH_SHARES = 76,
	WITH_BYTES = 100,
	WITH_WHY = 150,
};

/* Draws a bar that is empty only at 0 and full only at 1, and ends with '+' above 1. */
static char *bar(double fill)
{
	char cells[BAR_CELLS + 1] = "";
	int nr = fill >= 1 ? BAR_CELLS : fill > 0 ? 1 + (int)(fill * (BAR_CELLS - 1)) : 0;

	if (fill < 0)
		return format("no bound");
	memset(cells, '.', BAR_CELLS);
	memset(cells, '#', nr);
	if (fill > 1)
		cells[BAR_CELLS - 1] = '+';
	return format("[%s]", cells);
}

static void print_pool(FILE *out, const struct stage_pool_stats *pool)
{
	char *fill = bar(pool->limit ? (double)pool->in_use / (double)pool->limit : -1);

	print_line(out, "pool %s %s %s of %s in use, %s resident", device_short_name(pool->device),
		   fill, size_text(pool->in_use).text, size_text(pool->limit).text,
		   size_text(pool->resident).text);
	free(fill);
}

static void begin_table(struct table *table, size_t width)
{
	char *headings = format(
		"MAP FILL >KEYS%s%s%s BOTTLENECK%s", width >= WITH_BYTES ? " >BYTES >BYTES/s" : "",
		width >= WITH_RATES ? " >PUT/s >POP/s" : "",
		width >= WITH_SHARES ? " >BLOCKED >STARVED" : "", width >= WITH_WHY ? " WHY" : "");

	table_init(table, headings);
	table->max_width = width;
	free(headings);
}

static void add_row(struct table *table, const struct stage_map_stats *map,
		    const struct verdict *verdict, size_t width)
{
	table_add(table, "%s", map->name);
	table_give(table, bar(map_fill(map)));
	table_add_keys(table, map);
	if (width >= WITH_BYTES) {
		table_add_bytes(table, map->bytes, map->memory_limit);
		table_add_size(table, (uint64_t)verdict->bytes_put);
	}
	if (width >= WITH_RATES) {
		table_add(table, "%s", count_text(verdict->puts).text);
		table_add(table, "%s", count_text(verdict->takes).text);
	}
	if (width >= WITH_SHARES) {
		table_add(table, "%.0f%%", 100 * verdict->blocked);
		table_add(table, "%.0f%%", 100 * verdict->starved);
	}
	table_add(table, "%s", bottleneck_name(verdict->bottleneck));
	if (width >= WITH_WHY)
		table_add(table, "%s", verdict->why);
}

static void note_of_map(struct notes *notes, const struct stage_map_stats *map, char *clause)
{
	note(notes, join(format("%s", map->name), ": ", clause));
}

static void name_culprits(struct notes *notes, const struct sample *sample,
			  const struct stage_map_stats *map, enum bottleneck bottleneck)
{
	if (bottleneck == BOTTLENECK_HOLDER || map->oldest_lease.age >= OLD)
		note_of_map(notes, map, blame_holder(sample, map));
	if (bottleneck == BOTTLENECK_GROUP)
		note_of_map(notes, map, blame_group(slowest_group(sample, map)));
	/* A key may lack a field only because the group that adds it lags. */
	if (bottleneck == BOTTLENECK_JOIN ||
	    (map->oldest_incomplete.age >= OLD && !slowest_group(sample, map)))
		note_of_map(notes, map, blame_join(sample, map));
	if (bottleneck == BOTTLENECK_STALLED)
		note_of_map(notes, map, format("both sides wait; 'stagectl waits' shows for what"));
}

static struct verdict judge(const struct sample *before, const struct sample *after,
			    const struct stage_map_stats *map)
{
	struct surroundings around = { slowest_group(after, map),
				       shortage_of_map(before, after, map) };

	return verdict_between(sample_find_map(before, map->name), map, around);
}

void dashboard_print(FILE *out, const struct sample *before, const struct sample *after,
		     size_t width)
{
	struct notes notes = { out };
	struct table table;

	width = width ?: SIZE_MAX;
	print_server_line(out, &after->server);
	for (size_t i = 0; i < after->nr_pools; i++)
		print_pool(out, &after->pools[i]);
	fputc('\n', out);
	begin_table(&table, width);
	for (size_t i = 0; i < after->nr_maps; i++) {
		struct verdict verdict = judge(before, after, &after->maps[i]);

		add_row(&table, &after->maps[i], &verdict, width);
	}
	table_finish(&table, out);
	blame_memory(&notes, before, after);
	for (size_t i = 0; i < after->nr_maps; i++)
		name_culprits(&notes, after, &after->maps[i],
			      judge(before, after, &after->maps[i]).bottleneck);
}

int dashboard_check_interval(uint64_t interval)
{
	return interval < STAGE_MSEC ? misuse("--interval must be at least 1ms") : STATUS_DONE;
}
