/* From files to the tensors of a put, or to the columns of a batch. */
#pragma once

#include "archive.h"

/* It starts as zeros. */
struct importer {
	struct bindings bindings;
	/* Each operand takes a field at least, so one more than those is sure to fail. */
	struct archive archives[STAGE_MAX_FIELDS + 1];
	unsigned int nr_archives;
	struct loaded values[STAGE_MAX_FIELDS], offsets[STAGE_MAX_FIELDS]; /* by field */
};

/* These return an enum status. Call importer_close() whatever they do. */
int importer_bind(struct importer *importer, const struct stage_map *map, const char *operand);
/* These two read the files, and fill an array in the order of the fields. */
int importer_load(struct importer *importer, struct stage_tensor *tensors);
int importer_load_columns(struct importer *importer, struct stage_column *columns,
			  uint32_t *nr_rows);
void importer_close(struct importer *importer);
