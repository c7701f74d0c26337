/*
 * From a tuple, or a batch of them, to files, all of which are written before any replaces an old
 * one.
 */
#pragma once

#include "binding.h"
#include "output.h"

struct exporter {
	const struct bindings *bindings;
	/* One for each binding, and after that of a ragged column one for its offsets. */
	struct output outputs[2 * STAGE_MAX_FIELDS];
	unsigned int nr;
};

/* Parses the FIELD=FILE operands of a read through client_open_reader(). Returns an enum status. */
int exporter_bind(struct bindings *bindings, const struct stage_map *map, char **operands);

/*
 * Those that return an int return an enum status. exporter_open() finds what faults it can before
 * anything is read from the map. Call exporter_close() even if it fails.
 */
int exporter_open(struct exporter *exporter, const struct bindings *bindings);
int exporter_write(struct exporter *exporter, const struct stage_tuple *tuple);
/* Writes each field as a column, with a row for each of the @nr tuples. */
int exporter_write_rows(struct exporter *exporter, const struct stage_tuple *const *tuples,
			size_t nr);
int exporter_await_readers(struct exporter *exporter);
/* Prints on standard output or, if an array goes there, on standard error. */
int exporter_print_keys(const struct exporter *exporter, const int64_t *keys, size_t nr);
void exporter_close(struct exporter *exporter);
