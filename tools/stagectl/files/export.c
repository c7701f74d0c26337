#include "export.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "../client.h"
#include "../describe.h"
#include "archive.h"
#include "npy_header.h"

#define CHUNK_SIZE (1 << 16)

/* The tuples to write: a single one as it is, or a batch as columns. */
struct rows {
	const struct stage_tuple *const *tuples;
	size_t nr;
	bool batch;
};

/* The array that one field's tensors make. */
struct layout {
	size_t item_size;
	uint32_t ndim;
	int64_t shape[STAGE_MAX_DIMS];
};

/* NULL if the tuple lacks that field. */
static const struct stage_tensor *tuple_field(const struct stage_tuple *tuple, int index)
{
	for (uint32_t i = 0; i < tuple->nr_tensors; i++)
		if (tuple->tensors[i].field == (uint32_t)index)
			return &tuple->tensors[i];
	return NULL;
}

int exporter_bind(struct bindings *bindings, const struct stage_map *map, char **operands)
{
	uint64_t readable = client_readable_fields(map);

	*bindings = (struct bindings){ 0 };
	for (; *operands; operands++) {
		int status = bindings_add_operand(bindings, map, *operands);

		if (status)
			return status;
		if (bindings->mask & ~readable)
			return failure("field \"%s\" is not one of the group's",
				       bindings->items[bindings->nr - 1].label);
	}
	return STATUS_DONE;
}

static int open_next(struct exporter *exporter, const char *path)
{
	struct output *output = &exporter->outputs[exporter->nr++];
	int status = output_open(output, path);

	for (const struct output *other = exporter->outputs; other < output && !status; other++)
		if (output_collides(other, output))
			status = misuse("%s: two fields cannot go to one file", path);
	return status;
}

static int open_binding(struct exporter *exporter, const struct binding *binding)
{
	int status;

	if (!binding->raw && !npy_can_express(binding->field->dtype))
		return failure("%s: field \"%s\" is %s, which .npy cannot express; "
			       "--raw writes its bytes",
			       binding->path, binding->label,
			       stage_dtype_name(binding->field->dtype));
	if (!binding->raw && archive_format_of(binding->path))
		notice("%s: it gets field \"%s\" in the .npy format, whatever its name",
		       binding->path, binding->label);
	status = open_next(exporter, binding->path);
	if (!status && binding->offsets_path)
		return open_next(exporter, binding->offsets_path);
	return status;
}

int exporter_open(struct exporter *exporter, const struct bindings *bindings)
{
	int status = STATUS_DONE;

	/* Turn a closed pipe and a limit on file size into errors, like a full disk. */
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	exporter->bindings = bindings;
	exporter->nr = 0;
	for (unsigned int i = 0; i < bindings->nr && !status; i++)
		status = open_binding(exporter, &bindings->items[i]);
	return status;
}

static size_t count_items(const struct stage_tensor *tensor)
{
	size_t nr = 1;

	for (uint32_t i = 0; i < tensor->ndim; i++)
		nr *= tensor->shape[i];
	return nr;
}

/*
 * Raises *@width. NumPy pads strings to it with NULs, and so cannot keep a NUL at the end of one.
 */
static int measure_strings(const char *path, const struct stage_tensor *tensor, size_t *width)
{
	size_t nr = count_items(tensor);
	struct stage_string string;

	for (size_t i = 0; i < nr; i++) {
		if (stage_string_at(tensor, i, &string))
			return failure("%s: %s", path, stage_last_error());
		if (string.len && !((const char *)string.data)[string.len - 1])
			return failure("%s: string %zu ends with a NUL, which .npy cannot express",
				       path, i);
		if (string.len > *width)
			*width = string.len;
	}
	return STATUS_DONE;
}

static int write_strings(struct output *output, const struct stage_tensor *tensor, size_t width)
{
	size_t nr = count_items(tensor), per_chunk = CHUNK_SIZE / width ?: 1;
	char *chunk = must(malloc(per_chunk * width));
	struct stage_string string;
	int status = STATUS_DONE;

	for (size_t i = 0; i < nr && !status; i++) {
		size_t slot = i % per_chunk;

		/* Check again, since another process may have written to the pool. */
		if (stage_string_at(tensor, i, &string) || string.len > width) {
			status = failure("%s: string %zu changed meanwhile", output->name, i);
			break;
		}
		memset(mempcpy(chunk + slot * width, string.data, string.len), 0,
		       width - string.len);
		if (slot + 1 == per_chunk || i + 1 == nr)
			status = output_write(output, chunk, (slot + 1) * width);
	}
	free(chunk);
	return status;
}

static int write_header(struct output *output, const struct binding *binding,
			const struct layout *layout)
{
	char header[NPY_HEADER_ROOM];

	if (binding->raw)
		return STATUS_DONE;
	return output_write(output, header,
			    npy_header_format(header, binding->field->dtype, layout->item_size,
					      layout->shape, layout->ndim));
}

static int write_values(struct output *output, const struct binding *binding,
			const struct rows *rows, const struct layout *layout)
{
	int status = write_header(output, binding, layout);

	for (size_t i = 0; i < rows->nr && !status; i++) {
		const struct stage_tensor *tensor = tuple_field(rows->tuples[i], binding->index);

		if (tensor->dtype == STAGE_STRING)
			status = write_strings(output, tensor, layout->item_size);
		else
			status = output_write(output, tensor->data, tensor->nbytes);
	}
	return status;
}

static int write_offsets(struct output *output, const struct binding *column,
			 const struct rows *rows)
{
	const struct layout layout = { sizeof(int64_t), 1, { (int64_t)rows->nr + 1 } };
	const struct binding binding = binding_of_offsets(column);
	int64_t *offsets = must(calloc(rows->nr + 1, sizeof(*offsets)));
	int status = write_header(output, &binding, &layout);

	for (size_t i = 0; i < rows->nr; i++)
		offsets[i + 1] = offsets[i] + tuple_field(rows->tuples[i], column->index)->shape[0];
	if (!status)
		status = output_write(output, offsets, (rows->nr + 1) * sizeof(*offsets));
	free(offsets);
	return status;
}

static int refuse_shape(const struct binding *binding, const struct stage_tuple *first,
			const struct stage_tuple *other)
{
	const struct stage_tensor *a = tuple_field(first, binding->index);
	const struct stage_tensor *b = tuple_field(other, binding->index);
	char *wanted = shape_text(a->shape, a->ndim), *has = shape_text(b->shape, b->ndim);

	notice("field \"%s\" is (%s) in key %" PRId64 " and (%s) in key %" PRId64
	       "; rows may differ only in their first dimension, with --ragged",
	       binding->label, wanted, first->key, has, other->key);
	free(wanted);
	free(has);
	return STATUS_FAILED;
}

/* Adds row @index to the column in @layout. */
static int stack_row(struct layout *layout, const struct binding *binding, const struct rows *rows,
		     size_t index)
{
	const struct stage_tensor *row = tuple_field(rows->tuples[index], binding->index);
	uint32_t ragged = !!binding->offsets_path;

	if (row->ndim < ragged || row->ndim - ragged >= STAGE_MAX_DIMS)
		return failure("field \"%s\" has too %s dimensions for such a batch",
			       binding->label, ragged ? "few" : "many");
	if (!index)
		layout->ndim = 1 + row->ndim - ragged;
	if (layout->ndim != 1 + row->ndim - ragged)
		return refuse_shape(binding, rows->tuples[0], rows->tuples[index]);
	for (uint32_t dim = 1; dim < layout->ndim; dim++) {
		if (index && layout->shape[dim] != row->shape[dim - 1 + ragged])
			return refuse_shape(binding, rows->tuples[0], rows->tuples[index]);
		layout->shape[dim] = row->shape[dim - 1 + ragged];
	}
	layout->shape[0] += ragged ? row->shape[0] : 1;
	return STATUS_DONE;
}

static int inspect_row(struct layout *layout, const struct binding *binding,
		       const struct rows *rows, size_t index)
{
	const struct stage_tuple *tuple = rows->tuples[index];
	const struct stage_tensor *tensor = tuple_field(tuple, binding->index);

	if (!tensor)
		return failure("field \"%s\" of key %" PRId64 " was already popped", binding->label,
			       tuple->key);
	if (tensor->flags & STAGE_TENSOR_MISSING) {
		notice("field \"%s\" of key %" PRId64 " never came, so %s", binding->label,
		       tuple->key, rows->batch ? "it can be in no batch" : "its array is empty");
		layout->ndim = 1;
		return rows->batch ? STATUS_FAILED : STATUS_DONE;
	}
	if (tensor->dtype == STAGE_STRING &&
	    measure_strings(binding->path, tensor, &layout->item_size))
		return STATUS_FAILED;
	if (rows->batch)
		return stack_row(layout, binding, rows, index);
	for (layout->ndim = 0; layout->ndim < tensor->ndim; layout->ndim++)
		layout->shape[layout->ndim] = tensor->shape[layout->ndim];
	return STATUS_DONE;
}

static int inspect(struct layout *layout, const struct binding *binding, const struct rows *rows)
{
	int status = STATUS_DONE;

	*layout = (struct layout){ stage_dtype_size(binding->field->dtype) ?: 1 };
	for (size_t i = 0; i < rows->nr && !status; i++)
		status = inspect_row(layout, binding, rows, i);
	return status;
}

static int each_output(struct exporter *exporter, int (*step)(struct output *output))
{
	int status = STATUS_DONE;

	for (unsigned int i = 0; i < exporter->nr && !status; i++)
		status = step(&exporter->outputs[i]);
	return status;
}

static int write_all(struct exporter *exporter, const struct rows *rows)
{
	const struct binding *items = exporter->bindings->items;
	struct output *output = exporter->outputs;
	struct layout layouts[STAGE_MAX_FIELDS];
	unsigned int nr = exporter->bindings->nr;
	int status = STATUS_DONE;

	for (unsigned int i = 0; i < nr && !status; i++)
		status = inspect(&layouts[i], &items[i], rows);
	for (unsigned int i = 0; i < nr && !status; i++) {
		status = write_values(output++, &items[i], rows, &layouts[i]);
		if (!status && items[i].offsets_path)
			status = write_offsets(output++, &items[i], rows);
	}
	status = status ?: each_output(exporter, output_flush);
	return status ?: each_output(exporter, output_publish);
}

int exporter_write(struct exporter *exporter, const struct stage_tuple *tuple)
{
	return write_all(exporter, &(struct rows){ &tuple, 1 });
}

int exporter_write_rows(struct exporter *exporter, const struct stage_tuple *const *tuples,
			size_t nr)
{
	return write_all(exporter, &(struct rows){ tuples, nr, true });
}

int exporter_await_readers(struct exporter *exporter)
{
	return each_output(exporter, output_await_reader);
}

int exporter_print_keys(const struct exporter *exporter, const int64_t *keys, size_t nr)
{
	FILE *out = stdout;

	for (unsigned int i = 0; i < exporter->nr; i++)
		if (output_is_stdout(&exporter->outputs[i]))
			out = stderr;
	for (size_t i = 0; i < nr; i++)
		fprintf(out, "%" PRId64 "\n", keys[i]);
	return flush_stdout();
}

void exporter_close(struct exporter *exporter)
{
	while (exporter->nr)
		output_close(&exporter->outputs[--exporter->nr]);
}
