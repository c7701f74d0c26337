/* From a tuple to files, all of which are written before any replaces an old one. */
#ifndef STAGECTL_FILES_SAVE_H
#define STAGECTL_FILES_SAVE_H

#include "binding.h"
#include "output.h"

struct saver {
	const struct bindings *bindings;
	struct output outputs[STAGE_MAX_FIELDS]; /* one for each binding */
	unsigned int nr;
};

/*
 * Those that return an int return an enum status. Opening finds the faults that can be found before
 * anything is read from the map. Close it even if that fails.
 */
int saver_open(struct saver *saver, const struct bindings *bindings);
int saver_write(struct saver *saver, const struct stage_tuple *tuple);
int saver_await_readers(struct saver *saver);
bool saver_uses_stdout(const struct saver *saver);
void saver_close(struct saver *saver);

/* NULL if the tuple lacks that field. */
const struct stage_tensor *tuple_field(const struct stage_tuple *tuple, int index);

#endif
