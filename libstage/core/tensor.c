#include "core/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"

const struct dtype_info dtype_infos[NR_DTYPES] = {
	[STAGE_BOOL] = { "bool", 1, 1 },
	[STAGE_INT8] = { "int8", 1, 1 },
	[STAGE_INT16] = { "int16", 2, 2 },
	[STAGE_INT32] = { "int32", 4, 4 },
	[STAGE_INT64] = { "int64", 8, 8 },
	[STAGE_UINT8] = { "uint8", 1, 1 },
	[STAGE_UINT16] = { "uint16", 2, 2 },
	[STAGE_UINT32] = { "uint32", 4, 4 },
	[STAGE_UINT64] = { "uint64", 8, 8 },
	[STAGE_FLOAT16] = { "float16", 2, 2 },
	[STAGE_BFLOAT16] = { "bfloat16", 2, 2 },
	[STAGE_FLOAT32] = { "float32", 4, 4 },
	[STAGE_FLOAT64] = { "float64", 8, 8 },
	[STAGE_COMPLEX32] = { "complex32", 4, 2 },
	[STAGE_COMPLEX64] = { "complex64", 8, 4 },
	[STAGE_COMPLEX128] = { "complex128", 16, 8 },
	[STAGE_FLOAT8_E3M4] = { "float8_e3m4", 1, 1 },
	[STAGE_FLOAT8_E4M3] = { "float8_e4m3", 1, 1 },
	[STAGE_FLOAT8_E4M3B11FNUZ] = { "float8_e4m3b11fnuz", 1, 1 },
	[STAGE_FLOAT8_E4M3FN] = { "float8_e4m3fn", 1, 1 },
	[STAGE_FLOAT8_E4M3FNUZ] = { "float8_e4m3fnuz", 1, 1 },
	[STAGE_FLOAT8_E5M2] = { "float8_e5m2", 1, 1 },
	[STAGE_FLOAT8_E5M2FNUZ] = { "float8_e5m2fnuz", 1, 1 },
	[STAGE_FLOAT8_E8M0FNU] = { "float8_e8m0fnu", 1, 1 },
	[STAGE_STRING] = { "string", 8, 8 },
};

const char *stage_dtype_name(uint32_t dtype)
{
	return dtype_valid(dtype) ? dtype_infos[dtype].name : NULL;
}

int stage_dtype_parse(const char *name)
{
	for (int dtype = 1; name && dtype < NR_DTYPES; dtype++)
		if (strcmp(name, dtype_infos[dtype].name) == 0)
			return dtype;
	return fail(-EINVAL, "\"%s\" is not a dtype", name ?: "");
}

size_t stage_dtype_size(uint32_t dtype)
{
	return dtype_valid(dtype) && dtype != STAGE_STRING ? dtype_infos[dtype].size : 0;
}

const char *shape_format(char text[SHAPE_TEXT_SIZE], const int64_t *shape, uint32_t ndim)
{
	char *pos = text, *end = text + SHAPE_TEXT_SIZE;

	*pos++ = '[';
	for (uint32_t i = 0; i < ndim; i++)
		pos += snprintf(pos, end - pos, "%s%" PRId64, i ? ", " : "", shape[i]);
	snprintf(pos, end - pos, "]");
	return text;
}

static __cold int bad_shape(int err, const int64_t *shape, uint32_t ndim, const char *why)
{
	char text[SHAPE_TEXT_SIZE];

	return fail(err, "the shape %s %s", shape_format(text, shape, ndim), why);
}

static __cold int bad_size(uint32_t dtype, const int64_t *shape, uint32_t ndim, uint64_t needed,
			   uint64_t given)
{
	char text[SHAPE_TEXT_SIZE];

	return fail(-EINVAL, "%s%s needs %s%" PRIu64 " bytes, not %" PRIu64,
		    dtype_infos[dtype].name, shape_format(text, shape, ndim),
		    dtype == STAGE_STRING ? "at least " : "", needed, given);
}

static int count_elements(const int64_t *shape, uint32_t ndim, uint64_t *count)
{
	bool empty = false, huge = false;

	*count = 1;
	for (uint32_t i = 0; i < ndim; i++) {
		if (unlikely(shape[i] < 0))
			return bad_shape(-EINVAL, shape, ndim, "has a negative dimension");
		empty |= !shape[i];
		huge |= __builtin_mul_overflow(*count, (uint64_t)shape[i], count);
	}
	if (unlikely(!empty && (huge || *count > STAGE_MAX_POOL)))
		return bad_shape(-E2BIG, shape, ndim, "is past the limit of STAGE_MAX_POOL bytes");
	return 0;
}

int tensor_check_slowly(uint32_t dtype, const int64_t *shape, uint32_t ndim, uint64_t *nbytes)
{
	uint64_t count, needed;
	int ret;

	if (unlikely(!dtype_valid(dtype)))
		return fail(-EINVAL, "%u is not a dtype", dtype);
	if (unlikely(ndim > STAGE_MAX_DIMS))
		return fail(-E2BIG, "%u dimensions are past the limit of %d (STAGE_MAX_DIMS)", ndim,
			    STAGE_MAX_DIMS);
	if (unlikely(ndim && !shape))
		return fail(-EINVAL, "a tensor has %u dimensions but no shape", ndim);
	ret = count_elements(shape, ndim, &count);
	if (unlikely(ret))
		return ret;

	if (dtype == STAGE_STRING) {
		needed = (count + 1) * sizeof(uint64_t);
		return *nbytes >= needed ? 0 : bad_size(dtype, shape, ndim, needed, *nbytes);
	}
	needed = count * dtype_infos[dtype].size;
	if (unlikely(*nbytes && *nbytes != needed))
		return bad_size(dtype, shape, ndim, needed, *nbytes);
	*nbytes = needed;
	return 0;
}

/* Reads one offset. @data need not be aligned. */
static uint64_t string_offset(const void *data, uint64_t index)
{
	uint64_t offset;

	memcpy(&offset, (const char *)data + index * sizeof(offset), sizeof(offset));
	return offset;
}

int tensor_check_strings(const void *data, uint64_t nbytes, const int64_t *shape, uint32_t ndim)
{
	uint64_t count;
	int ret = count_elements(shape, ndim, &count);

	if (ret)
		return ret;
	for (uint64_t i = 0; i < count; i++)
		if (string_offset(data, i) > string_offset(data, i + 1))
			return fail(-EINVAL, "string %" PRIu64 " ends before it starts", i);
	if (string_offset(data, 0) ||
	    string_offset(data, count) != nbytes - (count + 1) * sizeof(uint64_t))
		return fail(-EINVAL, "the strings' offsets do not run from 0 to the payload's end");
	return 0;
}

size_t stage_strings_pack(const struct stage_string *strings, size_t nr, void *dst, size_t size)
{
	size_t needed = (nr + 1) * sizeof(uint64_t);
	uint64_t *offsets = dst;

	for (size_t i = 0; i < nr; i++)
		if (__builtin_add_overflow(needed, strings[i].len, &needed))
			return SIZE_MAX;
	if (needed > size)
		return needed;
	offsets[0] = 0;
	for (size_t i = 0; i < nr; i++) {
		if (strings[i].len)
			memcpy((char *)&offsets[nr + 1] + offsets[i], strings[i].data,
			       strings[i].len);
		offsets[i + 1] = offsets[i] + strings[i].len;
	}
	return needed;
}

int stage_string_at(const struct stage_tensor *tensor, size_t index, struct stage_string *string)
{
	uint64_t nbytes = tensor->nbytes, count, table, start, end;

	if (tensor->dtype != STAGE_STRING)
		return fail(-EINVAL, "the tensor does not hold strings");
	if (tensor_check(tensor->dtype, tensor->shape, tensor->ndim, &nbytes) ||
	    count_elements(tensor->shape, tensor->ndim, &count))
		return -EINVAL;
	if (index >= count)
		return fail(-EINVAL, "there is no string %zu among %" PRIu64, index, count);

	/* Another process can write to the pool, so the offsets are checked on each use. */
	table = (count + 1) * sizeof(uint64_t);
	start = string_offset(tensor->data, index);
	end = string_offset(tensor->data, index + 1);
	if (start > end || end > nbytes - table)
		return fail(-EINVAL, "the offsets of string %zu are damaged", index);
	*string = (struct stage_string){ (const char *)tensor->data + table + start, end - start };
	return 0;
}
