/* Tables for people: cells are escaped, and columns line up whatever script they are in. */
#pragma once

#include <stdio.h>

#include "util.h"

#define TABLE_MAX_COLUMNS 16

struct table {
	char **cells; /* row by row, the headings first */
	size_t nr_cells;
	size_t nr_columns;
	bool right[TABLE_MAX_COLUMNS];
	size_t max_width; /* if set, the first column is shortened to keep lines within it */
};

/* @headings are separated by spaces. A heading that starts with '>' is aligned to the right. */
void table_init(struct table *table, const char *headings);

/* Each adds the next cell. */
__printf(2, 3) void table_add(struct table *table, const char *fmt, ...);
void table_give(struct table *table, char *text); /* and frees @text */
void table_add_count(struct table *table, uint64_t count);
void table_add_size(struct table *table, uint64_t bytes);
void table_add_time(struct table *table, uint64_t nanoseconds);

/* Prints the table and frees it. */
void table_finish(struct table *table, FILE *out);

/* Prints a line, escaped as a cell is. */
__printf(2, 3) void print_line(FILE *out, const char *fmt, ...);
