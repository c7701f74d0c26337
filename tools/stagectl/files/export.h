/* From a tuple to files, all of which are written before any replaces an old one. */
#pragma once

#include "binding.h"
#include "output.h"

struct exporter {
	const struct bindings *bindings;
	struct output outputs[STAGE_MAX_FIELDS]; /* one for each binding */
	unsigned int nr;
};

/*
 * Those that return an int return an enum status. exporter_open() finds what faults it can before
 * anything is read from the map. Call exporter_close() even if it fails.
 */
int exporter_open(struct exporter *exporter, const struct bindings *bindings);
int exporter_write(struct exporter *exporter, const struct stage_tuple *tuple);
int exporter_await_readers(struct exporter *exporter);
bool exporter_uses_stdout(const struct exporter *exporter);
void exporter_close(struct exporter *exporter);
