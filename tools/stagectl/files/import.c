#include "import.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

int importer_bind(struct importer *importer, const struct stage_map *map, const char *operand)
{
	const struct stage_map_desc *desc = stage_map_describe(map);
	struct bindings *bindings = &importer->bindings;
	bool takes_bytes =
		bindings->nr < desc->nr_fields && desc->fields[bindings->nr].dtype == STAGE_UINT8;
	struct archive *archive;
	int status;

	if (all_files_are_raw() || !archive_format_of(operand) || operand_names_field(map, operand))
		return bindings_add_operand(bindings, map, operand);
	archive = &importer->archives[importer->nr_archives++];
	status = archive_open(archive, operand);
	/* A map of one field of bytes takes any file, as it did before archives were understood. */
	if (status && takes_bytes && desc->nr_fields == 1 && !access(operand, R_OK))
		return bindings_add_operand(bindings, map, operand);
	if (status && takes_bytes)
		notice("%s: with --raw, a uint8 field takes the file's bytes unread", operand);
	if (status)
		return status;
	/* An archive that has nothing to do with the map's fields is a file like any other. */
	if (takes_bytes && !archive_names_a_field(archive, map))
		return bindings_add_operand(bindings, map, operand);
	return archive_bind(archive, bindings, map);
}

static int load(const struct binding *binding, struct loaded *loaded)
{
	if (binding->archive)
		return archive_load(binding, loaded);
	if (binding->raw && !all_files_are_raw() && archive_format_of(binding->path))
		notice("%s: field \"%s\" takes the file's bytes, not its arrays; "
		       "for those, give the file alone, and name them as the fields",
		       binding->path, binding->label);
	return load_tensor(binding, loaded);
}

int importer_load(struct importer *importer, struct stage_tensor *tensors)
{
	const struct bindings *bindings = &importer->bindings;
	int status = STATUS_DONE;

	for (unsigned int i = 0; i < bindings->nr && !status; i++)
		status = load(&bindings->items[i], &importer->values[bindings->items[i].index]);
	for (unsigned int i = 0; i < bindings->nr; i++)
		tensors[i] = importer->values[bindings->indices[i]].tensor;
	return status;
}

/* Loads as for a field whose first dimension, which is new unless it is ragged, counts the rows. */
static int load_column(const struct binding *row, struct loaded *loaded)
{
	int64_t shape[STAGE_MAX_DIMS + 1] = { 0 };
	struct stage_field field = *row->field;
	struct binding column = *row;
	uint32_t added = !row->offsets_path;
	int status;

	if (field.shape) {
		memcpy(shape + added, field.shape, field.ndim * sizeof(*shape));
		shape[0] = STAGE_ANY_DIM;
		field.shape = shape;
		field.ndim += added;
	}
	if (field.ndim > STAGE_MAX_DIMS)
		return failure("field \"%s\" has too many dimensions for a batch", row->label);
	column.field = &field;
	status = load(&column, loaded);
	if (!status && !loaded->tensor.ndim)
		return failure("%s: it is a scalar, and so has no rows", row->path);
	return status;
}

/* Loads a column, and its offsets if it has any, and counts its rows. */
static int load_rows(struct importer *importer, const struct binding *binding, int64_t *nr_rows)
{
	struct loaded *values = &importer->values[binding->index];
	struct loaded *offsets = &importer->offsets[binding->index];
	struct binding of_offsets = binding_of_offsets(binding);
	int status = load_column(binding, values);

	if (!status && binding->offsets_path)
		status = load_tensor(&of_offsets, offsets);
	*nr_rows = binding->offsets_path ? offsets->shape[0] - 1 : values->shape[0];
	if (!status && (*nr_rows < 1 || *nr_rows > UINT32_MAX))
		return failure("%s: a batch has from 1 to %u rows",
			       binding->offsets_path ?: binding->path, UINT32_MAX);
	return status;
}

int importer_load_columns(struct importer *importer, struct stage_column *columns,
			  uint32_t *nr_rows)
{
	const struct bindings *bindings = &importer->bindings;

	for (unsigned int i = 0; i < bindings->nr; i++) {
		int64_t nr;
		int status = load_rows(importer, &bindings->items[i], &nr);

		if (status)
			return status;
		if (i && nr != *nr_rows)
			return failure("field \"%s\" has %" PRId64 " rows, but field \"%s\" has %u",
				       bindings->items[i].label, nr, bindings->items[0].label,
				       *nr_rows);
		*nr_rows = nr;
	}
	for (unsigned int i = 0; i < bindings->nr; i++) {
		int field = bindings->indices[i];

		columns[i] = (struct stage_column){ importer->values[field].tensor,
						    importer->offsets[field].tensor.data };
	}
	return STATUS_DONE;
}

void importer_close(struct importer *importer)
{
	for (unsigned int i = 0; i < STAGE_MAX_FIELDS; i++) {
		stage_buf_release(importer->values[i].tensor.buf);
		stage_buf_release(importer->offsets[i].tensor.buf);
	}
	for (unsigned int i = 0; i < importer->nr_archives; i++)
		archive_close(&importer->archives[i]);
}
