#include "table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "text.h"
#include "units.h"

#define GAP	       2
#define NARROWEST_NAME 8

void table_init(struct table *table, const char *headings)
{
	*table = (struct table){ 0 };
	while (*headings) {
		bool right = *headings == '>';
		int len = strcspn(headings += right, " ");

		table->right[table->nr_columns++] = right;
		table_add(table, "%.*s", len, headings);
		headings += len + (headings[len] == ' ');
	}
}

void table_add(struct table *table, const char *fmt, ...)
{
	va_list args;

	table->cells = grow(table->cells, table->nr_cells, sizeof(*table->cells));
	va_start(args, fmt);
	table->cells[table->nr_cells++] = vformat_escaped(fmt, args);
	va_end(args);
}

void table_give(struct table *table, char *text)
{
	table_add(table, "%s", text);
	free(text);
}

void table_add_count(struct table *table, uint64_t count)
{
	table_add(table, "%" PRIu64, count);
}

void table_add_size(struct table *table, uint64_t bytes)
{
	table_add(table, "%s", size_text(bytes).text);
}

void table_add_time(struct table *table, uint64_t nanoseconds)
{
	table_add(table, "%s", time_text(nanoseconds).text);
}

static void measure(const struct table *table, size_t *widths)
{
	size_t others = 0;

	for (size_t i = 0; i < table->nr_cells; i++) {
		size_t width = text_width(table->cells[i]), column = i % table->nr_columns;

		if (width > widths[column])
			widths[column] = width;
	}
	for (size_t column = 1; column < table->nr_columns; column++)
		others += GAP + widths[column];
	while (table->max_width && widths[0] + others > table->max_width &&
	       widths[0] > NARROWEST_NAME)
		widths[0]--;
}

/* Drops the middle, since the names of one job's maps tend to differ at one end or the other. */
static void shorten(char *cell, size_t width)
{
	size_t full = text_width(cell), head = text_fit(cell, (width - 1) / 2);
	const char *tail;

	if (full <= width)
		return;
	/* A wide character may straddle the cut. */
	for (size_t skip = full - width / 2;; skip++) {
		tail = cell + text_fit(cell, skip);
		if (text_width(tail) <= width / 2)
			break;
	}
	cell[head] = '~';
	memmove(cell + head + 1, tail, strlen(tail) + 1);
}

void table_finish(struct table *table, FILE *out)
{
	size_t widths[TABLE_MAX_COLUMNS] = { 0 };

	measure(table, widths);
	for (size_t i = 0; i < table->nr_cells; i++) {
		size_t column = i % table->nr_columns;
		bool last = column == table->nr_columns - 1;
		char *cell = table->cells[i];
		int padding;

		shorten(cell, widths[column]);
		padding = widths[column] - text_width(cell);
		if (table->right[column])
			fprintf(out, "%*s%s", padding, "", cell);
		else
			fprintf(out, "%s%*s", cell, last ? 0 : padding, "");
		fprintf(out, "%*s", last ? 1 : GAP, last ? "\n" : "");
		free(cell);
	}
	free(table->cells);
}

void print_line(FILE *out, const char *fmt, ...)
{
	va_list args;
	char *line;

	va_start(args, fmt);
	line = vformat_escaped(fmt, args);
	va_end(args);
	fprintf(out, "%s\n", line);
	free(line);
}
