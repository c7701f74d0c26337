#include "load.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "../client.h"
#include "../describe.h"

#define CHUNK_SIZE (1 << 20)

static int allocate(struct stage_tensor *tensor, const struct input *input, size_t nbytes)
{
	if (stage_buf_alloc(client_ctx(), nbytes ?: 1, NULL, &tensor->buf))
		return failure("%s: %s", input->name, stage_last_error());
	tensor->data = stage_buf_data(tensor->buf);
	tensor->nbytes = nbytes;
	return STATUS_DONE;
}

/* Checks the shape early. The server would only after the data are read, and names no file. */
static int check_shape(const struct binding *binding, const struct input *input,
		       const struct stage_tensor *tensor)
{
	const struct stage_field *field = binding->field;
	bool fits = field->ndim == tensor->ndim;
	char *has, *wanted;

	for (uint32_t i = 0; fits && i < field->ndim; i++)
		fits = field->shape[i] == STAGE_ANY_DIM || field->shape[i] == tensor->shape[i];
	if (fits || !field->shape)
		return STATUS_DONE;
	has = shape_text(tensor->shape, tensor->ndim);
	wanted = shape_text(field->shape, field->ndim);
	notice("%s: its shape is (%s), but field \"%s\" takes (%s)", input->name, has,
	       binding->label, wanted);
	free(has);
	free(wanted);
	return STATUS_FAILED;
}

static int read_header(struct input *input, struct npy_header *header)
{
	char *bytes = must(calloc(1, 1)), why[NPY_WHY_SIZE];
	int wanted, status = STATUS_DONE;
	size_t len = 0, got = 1;

	while (!status && (wanted = npy_header_parse(bytes, len, header, why))) {
		if (wanted < 0) {
			status = failure("%s: %s", input->name, why);
		} else if (!got) {
			status = failure("%s: it is %s", input->name,
					 len ? "cut off inside its header" : "empty");
		} else {
			bytes = must(realloc(bytes, wanted));
			status = input_read(input, bytes + len, wanted - len, &got);
			len += got;
		}
	}
	free(bytes);
	return status;
}

/* Steps @index to the next element in column-major order, and returns its row-major position. */
static size_t next_position(const struct npy_header *header, const size_t *strides, int64_t *index,
			    size_t position)
{
	for (uint32_t dim = 0; dim < header->ndim; dim++) {
		if (++index[dim] < header->shape[dim])
			return position + strides[dim];
		position -= (index[dim] - 1) * strides[dim];
		index[dim] = 0;
	}
	return position;
}

/* Only a chunk of the file is in ordinary memory at a time. */
static int read_transposing(struct input *input, const struct npy_header *header, char *dst)
{
	size_t size = header->item_size, per_chunk = CHUNK_SIZE / size ?: 1;
	size_t strides[STAGE_MAX_DIMS], position = 0;
	char *chunk = must(malloc(per_chunk * size));
	int64_t index[STAGE_MAX_DIMS] = { 0 };
	int status = STATUS_DONE;

	for (size_t dim = header->ndim, stride = size; dim--; stride *= header->shape[dim])
		strides[dim] = stride;
	for (size_t left = header->nr_items, nr; left && !status; left -= nr) {
		nr = left < per_chunk ? left : per_chunk;
		status = input_read_exactly(input, chunk, nr * size);
		for (size_t i = 0; i < nr && !status; i++) {
			memcpy(dst + position, chunk + i * size, size);
			position = next_position(header, strides, index, position);
		}
	}
	free(chunk);
	return status;
}

static void swap_bytes(const struct npy_header *header, unsigned char *data)
{
	bool is_pair = header->dtype == STAGE_COMPLEX64 || header->dtype == STAGE_COMPLEX128;
	size_t size = header->item_size / (is_pair ? 2 : 1);

	for (unsigned char *number = data; number < data + header->nbytes; number += size) {
		for (size_t i = 0; i < size / 2; i++) {
			unsigned char low = number[i];

			number[i] = number[size - 1 - i];
			number[size - 1 - i] = low;
		}
	}
}

static int read_elements(struct input *input, const struct npy_header *header, void *dst)
{
	int status;

	if (header->column_major && header->nbytes)
		status = read_transposing(input, header, dst);
	else
		status = input_read_exactly(input, dst, header->nbytes);
	if (!status && header->foreign_order)
		swap_bytes(header, dst);
	return status;
}

/* Reads NumPy's NUL-padded strings into the buffer's end, then packs them in place. */
static int read_strings(struct input *input, const struct npy_header *header,
			struct stage_tensor *tensor)
{
	size_t offsets_size = (header->nr_items + 1) * sizeof(uint64_t), used = 0;
	int status = allocate(tensor, input, offsets_size + header->nbytes);
	uint64_t *offsets = tensor->data;
	char *bytes;

	if (status)
		return status;
	bytes = (char *)tensor->data + offsets_size;
	status = read_elements(input, header, bytes);
	offsets[0] = 0;
	for (size_t i = 0; i < header->nr_items && !status; i++) {
		const char *string = bytes + i * header->item_size;
		size_t len = header->item_size;

		while (len && !string[len - 1])
			len--;
		memmove(bytes + used, string, len);
		used += len;
		offsets[i + 1] = used;
	}
	tensor->nbytes = offsets_size + used;
	return status;
}

static int check_header(const struct binding *binding, const struct input *input,
			const struct npy_header *header)
{
	uint32_t dtype = binding->field->dtype;

	if (header->dtype != dtype)
		return failure(
			"%s: its dtype is %s, but field \"%s\" takes %s%s", input->name,
			stage_dtype_name(header->dtype), binding->label, stage_dtype_name(dtype),
			npy_can_express(dtype) || binding->archive ? "" : ", which needs --raw");
	if (input->left >= 0 && (uint64_t)input->left != header->nbytes)
		return failure("%s: it %s: the header calls for %zu bytes of data, and %" PRId64
			       " follow",
			       input->name,
			       (uint64_t)input->left < header->nbytes ? "is cut off" :
									"holds more than one array",
			       header->nbytes, input->left);
	return STATUS_DONE;
}

int load_array(const struct binding *binding, struct input *input, const struct npy_header *header,
	       struct loaded *loaded)
{
	struct stage_tensor *tensor = &loaded->tensor;
	int status = check_header(binding, input, header);

	if (status)
		return status;
	memcpy(loaded->shape, header->shape, sizeof(loaded->shape));
	*tensor = (struct stage_tensor){ .shape = loaded->shape,
					 .ndim = header->ndim,
					 .dtype = header->dtype };
	status = check_shape(binding, input, tensor);
	if (!status && header->dtype == STAGE_STRING)
		return read_strings(input, header, tensor);
	status = status ?: allocate(tensor, input, header->nbytes);
	return status ?: read_elements(input, header, tensor->data);
}

int load_npy(const struct binding *binding, struct input *input, struct loaded *loaded)
{
	struct npy_header header;

	return read_header(input, &header) ?: load_array(binding, input, &header, loaded);
}

/* Raw bytes take the field's shape, with its one wildcard worked out, or else make a vector. */
static int shape_raw(const struct binding *binding, const struct input *input, size_t nbytes,
		     struct loaded *loaded)
{
	const struct stage_field *field = binding->field;
	size_t unit = stage_dtype_size(field->dtype);
	int64_t *wildcard = NULL;
	bool overflow = false;

	loaded->tensor.ndim = field->shape ? field->ndim : 1;
	for (uint32_t i = 0; i < loaded->tensor.ndim; i++) {
		loaded->shape[i] = field->shape ? field->shape[i] : STAGE_ANY_DIM;
		if (loaded->shape[i] != STAGE_ANY_DIM)
			overflow |= __builtin_mul_overflow(unit, loaded->shape[i], &unit);
		else if (!wildcard)
			wildcard = &loaded->shape[i];
		else
			return failure("%s: raw bytes cannot settle the wildcards of field \"%s\"",
				       input->name, binding->label);
	}
	if (overflow || (wildcard && unit ? nbytes % unit : nbytes != unit))
		return failure("%s: it has %zu bytes, but field \"%s\" takes %s%zu", input->name,
			       nbytes, binding->label, wildcard ? "a multiple of " : "", unit);
	if (wildcard)
		*wildcard = unit ? (int64_t)(nbytes / unit) : 0;
	return STATUS_DONE;
}

static int load_raw(const struct binding *binding, struct input *input, struct loaded *loaded)
{
	struct stage_tensor *tensor = &loaded->tensor;
	size_t nbytes = input->left;
	char *slurped = NULL;
	/* Read all of a pipe first, since its length is known only at its end. */
	int status = input->left < 0 ? input_slurp(input, &slurped, &nbytes) : STATUS_DONE;

	status = status ?: shape_raw(binding, input, nbytes, loaded);
	status = status ?: allocate(tensor, input, nbytes);
	if (!status && slurped)
		memcpy(tensor->data, slurped, nbytes);
	else if (!status)
		status = input_read_exactly(input, tensor->data, nbytes);
	free(slurped);
	return status;
}

int load_tensor(const struct binding *binding, struct loaded *loaded)
{
	bool is_npy = !binding->raw;
	struct input input;
	int status = input_open(&input, binding->path);

	loaded->tensor =
		(struct stage_tensor){ .shape = loaded->shape, .dtype = binding->field->dtype };
	if (!status && is_npy && binding_is_pipe(binding) && binding->field->dtype == STAGE_UINT8)
		status = input_sniff(&input, &is_npy);
	if (!status)
		status = is_npy ? load_npy(binding, &input, loaded) :
				  load_raw(binding, &input, loaded);
	input_close(&input);
	return status;
}
