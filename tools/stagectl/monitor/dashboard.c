#include "dashboard.h"

#include <stdlib.h>
#include <string.h>

#include "../describe.h"
#include "../units.h"
#include "verdict.h"

#define BAR_CELLS 8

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
	table_add(table, "%s", verdict->bottleneck);
	if (width >= WITH_WHY)
		table_add(table, "%s", verdict->why);
}

void dashboard_print(FILE *out, const struct sample *before, const struct sample *after,
		     size_t width)
{
	bool stalled = false;
	struct table table;

	width = width ?: SIZE_MAX;
	print_server_line(out, &after->server);
	for (size_t i = 0; i < after->nr_pools; i++)
		print_pool(out, &after->pools[i]);
	fputc('\n', out);
	begin_table(&table, width);
	for (size_t i = 0; i < after->nr_maps; i++) {
		const struct stage_map_stats *map = &after->maps[i];
		struct verdict verdict = verdict_between(sample_find_map(before, map->name), map);

		add_row(&table, map, &verdict, width);
		stalled |= verdict.stalled;
	}
	table_finish(&table, out);
	if (stalled)
		fputs("\nBoth sides of a stalled map wait: 'stagectl waits' shows for what.\n",
		      out);
}

int dashboard_check_interval(uint64_t interval)
{
	return interval < STAGE_MSEC ? misuse("--interval must be at least 1ms") : STATUS_DONE;
}
