/*
 * The .safetensors format: the length of a header, the header, and the data. The header is a JSON
 * object that gives each array's dtype, shape and range in the data. All is little-endian.
 */
#include "archive.h"

#ifdef HAVE_JANSSON
#include <endian.h>
#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_HEADER (16 << 20)
#define METADATA   "__metadata__"

struct reader {
	struct input input;
	json_t *header;
	int64_t data_at, data_len;
};

static uint32_t find_dtype(const char *name)
{
	static const char *const names[] = {
		[STAGE_BOOL] = "BOOL",
		[STAGE_INT8] = "I8",
		[STAGE_INT16] = "I16",
		[STAGE_INT32] = "I32",
		[STAGE_INT64] = "I64",
		[STAGE_UINT8] = "U8",
		[STAGE_UINT16] = "U16",
		[STAGE_UINT32] = "U32",
		[STAGE_UINT64] = "U64",
		[STAGE_FLOAT16] = "F16",
		[STAGE_BFLOAT16] = "BF16",
		[STAGE_FLOAT32] = "F32",
		[STAGE_FLOAT64] = "F64",
		[STAGE_COMPLEX64] = "C64",
		[STAGE_FLOAT8_E4M3FN] = "F8_E4M3",
		[STAGE_FLOAT8_E4M3FNUZ] = "F8_E4M3FNUZ",
		[STAGE_FLOAT8_E5M2] = "F8_E5M2",
		[STAGE_FLOAT8_E5M2FNUZ] = "F8_E5M2FNUZ",
		[STAGE_FLOAT8_E8M0FNU] = "F8_E8M0",
	};

	for (uint32_t dtype = 0; dtype < ARRAY_SIZE(names); dtype++)
		if (names[dtype] && strcmp(name, names[dtype]) == 0)
			return dtype;
	return 0;
}

static int read_header(struct reader *reader)
{
	struct input *input = &reader->input;
	json_error_t error;
	uint64_t len;
	char *text;
	int status = input_read_exactly(input, &len, sizeof(len));

	if (status)
		return status;
	len = le64toh(len);
	if (len > MAX_HEADER)
		return failure("%s: it is not a .safetensors file, or its header is past %d bytes",
			       input->name, MAX_HEADER);
	text = must(malloc(len + 1));
	status = input_read_exactly(input, text, len);
	if (!status)
		reader->header =
			json_loadb(text, len, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error);
	free(text);
	if (!status && !json_is_object(reader->header))
		return failure("%s: its header is damaged: %s", input->name,
			       reader->header ? "it is not an object" : error.text);
	reader->data_at = (int64_t)(sizeof(len) + len);
	reader->data_len = lseek(input->fd, 0, SEEK_END) - reader->data_at;
	if (!status && reader->data_len < 0)
		return failure("%s: it is not a regular file", input->name);
	return status;
}

static int safetensors_open(struct archive *archive)
{
	struct reader *reader = must(calloc(1, sizeof(*reader)));
	int status = input_open(&reader->input, archive->path) ?: read_header(reader);

	archive->reader = reader;
	for (void *at = json_object_iter(reader->header); at;
	     at = json_object_iter_next(reader->header, at)) {
		const char *name = json_object_iter_key(at);

		if (strcmp(name, METADATA) != 0)
			archive_add(archive, name, strlen(name));
	}
	return status;
}

/* Fills in the rest of @header from its dtype. False if @shape is not one, or is too large. */
static bool take_shape(struct npy_header *header, const json_t *shape)
{
	bool valid = json_is_array(shape) && json_array_size(shape) <= STAGE_MAX_DIMS;

	header->item_size = stage_dtype_size(header->dtype);
	header->foreign_order = __BYTE_ORDER == __BIG_ENDIAN;
	header->nr_items = 1;
	for (; valid && header->ndim < json_array_size(shape); header->ndim++) {
		const json_t *dim = json_array_get(shape, header->ndim);
		int64_t len = json_is_integer(dim) ? json_integer_value(dim) : -1;

		header->shape[header->ndim] = len;
		valid = len >= 0 &&
			!__builtin_mul_overflow(header->nr_items, len, &header->nr_items);
	}
	return valid &&
	       !__builtin_mul_overflow(header->nr_items, header->item_size, &header->nbytes);
}

static int safetensors_load(struct archive *archive, const struct binding *binding,
			    const char *name, struct loaded *loaded)
{
	struct reader *reader = archive->reader;
	struct input input = reader->input;
	struct npy_header header = { 0 };
	json_int_t begin, end;
	const char *dtype;
	json_t *shape;

	if (json_unpack(json_object_get(reader->header, archive->names[binding->member]),
			"{s:s s:o s:[II!]}", "dtype", &dtype, "shape", &shape, "data_offsets",
			&begin, &end))
		return failure("%s: it lacks a dtype, a shape or its two data_offsets", name);
	header.dtype = find_dtype(dtype);
	if (!header.dtype)
		return failure("%s: its dtype, %.40s, is none of libstage's", name, dtype);
	if (!take_shape(&header, shape) || begin < 0 || end < begin ||
	    (uint64_t)(end - begin) != header.nbytes)
		return failure("%s: its shape does not fit its data_offsets", name);
	if (end > reader->data_len)
		return failure("%s: it is cut off: the data end too soon", name);
	if (lseek(input.fd, reader->data_at + begin, SEEK_SET) < 0)
		return failure("%s: %s", name, strerror(errno));
	input.name = name;
	input.left = end - begin;
	return load_array(binding, &input, &header, loaded);
}

static void safetensors_close(void *arg)
{
	struct reader *reader = arg;

	json_decref(reader->header);
	input_close(&reader->input);
	free(reader);
}

const struct archive_format safetensors_format = { ".safetensors", safetensors_open,
						   safetensors_load, safetensors_close };
#else
static int safetensors_open(struct archive *archive)
{
	return built_without("a .safetensors file", "Jansson", "libjansson-dev");
}

const struct archive_format safetensors_format = { ".safetensors", safetensors_open };
#endif
