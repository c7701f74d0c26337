#include "export.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "npy_header.h"

#define CHUNK_SIZE (1 << 16)

/* NULL if the tuple lacks that field. */
static const struct stage_tensor *tuple_field(const struct stage_tuple *tuple, int index)
{
	for (uint32_t i = 0; i < tuple->nr_tensors; i++)
		if (tuple->tensors[i].field == (uint32_t)index)
			return &tuple->tensors[i];
	return NULL;
}

static int open_next(struct exporter *exporter)
{
	const struct binding *binding = &exporter->bindings->items[exporter->nr];
	struct output *output = &exporter->outputs[exporter->nr];
	int status;

	if (!binding->raw && !npy_can_express(binding->field->dtype))
		return failure("%s: field \"%s\" is %s, which .npy cannot express; "
			       "--raw writes its bytes",
			       binding->path, binding->label,
			       stage_dtype_name(binding->field->dtype));
	exporter->nr++;
	status = output_open(output, binding->path);
	for (const struct output *other = exporter->outputs; other < output && !status; other++)
		if (output_collides(other, output))
			status = misuse("%s: two fields cannot go to one file", binding->path);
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
	while (exporter->nr < bindings->nr && !status)
		status = open_next(exporter);
	return status;
}

static size_t count_items(const struct stage_tensor *tensor)
{
	size_t nr = 1;

	for (uint32_t i = 0; i < tensor->ndim; i++)
		nr *= tensor->shape[i];
	return nr;
}

/* NumPy pads strings to one width with NULs, and so cannot keep a NUL at the end of one. */
static int measure_strings(const struct output *output, const struct stage_tensor *tensor,
			   size_t *width)
{
	size_t nr = count_items(tensor);
	struct stage_string string;

	*width = 1;
	for (size_t i = 0; i < nr; i++) {
		if (stage_string_at(tensor, i, &string))
			return failure("%s: %s", output->name, stage_last_error());
		if (string.len && !((const char *)string.data)[string.len - 1])
			return failure("%s: string %zu ends with a NUL, which .npy cannot express",
				       output->name, i);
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

static int write_tensor(struct output *output, const struct stage_tensor *tensor, bool raw,
			size_t item_size)
{
	char header[NPY_HEADER_ROOM];
	size_t len = 0;
	int status;

	if (!raw)
		len = npy_header_format(header, tensor->dtype, item_size, tensor->shape,
					tensor->ndim);
	status = output_write(output, header, len);
	if (!status && tensor->dtype == STAGE_STRING)
		return write_strings(output, tensor, item_size);
	return status ?: output_write(output, tensor->data, tensor->nbytes);
}

static int inspect(const struct binding *binding, const struct output *output,
		   const struct stage_tuple *tuple, size_t *item_size)
{
	const struct stage_tensor *tensor = tuple_field(tuple, binding->index);

	if (!tensor)
		return failure("field \"%s\" of key %" PRId64 " was already popped", binding->label,
			       tuple->key);
	*item_size = stage_dtype_size(tensor->dtype);
	return *item_size ? STATUS_DONE : measure_strings(output, tensor, item_size);
}

static int each_output(struct exporter *exporter, int (*step)(struct output *output))
{
	int status = STATUS_DONE;

	for (unsigned int i = 0; i < exporter->nr && !status; i++)
		status = step(&exporter->outputs[i]);
	return status;
}

int exporter_write(struct exporter *exporter, const struct stage_tuple *tuple)
{
	const struct binding *items = exporter->bindings->items;
	size_t item_sizes[STAGE_MAX_FIELDS];
	unsigned int nr = exporter->nr;
	int status = STATUS_DONE;

	for (unsigned int i = 0; i < nr && !status; i++)
		status = inspect(&items[i], &exporter->outputs[i], tuple, &item_sizes[i]);
	for (unsigned int i = 0; i < nr && !status; i++)
		status = write_tensor(&exporter->outputs[i], tuple_field(tuple, items[i].index),
				      items[i].raw, item_sizes[i]);
	status = status ?: each_output(exporter, output_flush);
	return status ?: each_output(exporter, output_publish);
}

int exporter_await_readers(struct exporter *exporter)
{
	return each_output(exporter, output_await_reader);
}

bool exporter_uses_stdout(const struct exporter *exporter)
{
	for (unsigned int i = 0; i < exporter->nr; i++)
		if (output_is_stdout(&exporter->outputs[i]))
			return true;
	return false;
}

void exporter_close(struct exporter *exporter)
{
	while (exporter->nr)
		output_close(&exporter->outputs[--exporter->nr]);
}
