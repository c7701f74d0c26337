#include "npy_header.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "../util.h"

#define HOST_ORDER    (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '<' : '>')
#define FOREIGN_ORDER (HOST_ORDER == '<' ? '>' : '<')
#define VERSION_END   (NPY_MAGIC_LEN + 2)
#define DATA_ALIGN    64
#define QUOTED_MAX    32 /* of the header's own text in a message */

/* NumPy's letter for each dtype that it has. */
static const char kinds[] = {
	[STAGE_BOOL] = 'b',	 [STAGE_INT8] = 'i',	   [STAGE_INT16] = 'i',
	[STAGE_INT32] = 'i',	 [STAGE_INT64] = 'i',	   [STAGE_UINT8] = 'u',
	[STAGE_UINT16] = 'u',	 [STAGE_UINT32] = 'u',	   [STAGE_UINT64] = 'u',
	[STAGE_FLOAT16] = 'f',	 [STAGE_FLOAT32] = 'f',	   [STAGE_FLOAT64] = 'f',
	[STAGE_COMPLEX64] = 'c', [STAGE_COMPLEX128] = 'c', [STAGE_STRING] = 'S',
};

/* What is left of the text, which is a Python dict. Parsing returns false once @why is set. */
struct scanner {
	const char *at, *end;
	char *why;
};

static __printf(2, 3) bool refuse(char *why, const char *fmt, ...)
{
	va_list args;

	va_start(args, fmt);
	vsnprintf(why, NPY_WHY_SIZE, fmt, args);
	va_end(args);
	return false;
}

static bool damaged(const struct scanner *scan, const char *expected)
{
	return refuse(scan->why, "its .npy header is damaged: expected %s", expected);
}

static void skip_spaces(struct scanner *scan)
{
	while (scan->at < scan->end && *scan->at && strchr(" \t\r\n", *scan->at))
		scan->at++;
}

static bool take(struct scanner *scan, const char *token)
{
	size_t len = strlen(token);

	skip_spaces(scan);
	if ((size_t)(scan->end - scan->at) < len || memcmp(scan->at, token, len) != 0)
		return false;
	scan->at += len;
	return true;
}

/* @string becomes a scanner of what is between the quotes. */
static bool take_string(struct scanner *scan, struct scanner *string)
{
	if (!take(scan, "'") && !take(scan, "\""))
		return false;
	*string = *scan;
	string->end = memchr(scan->at, scan->at[-1], scan->end - scan->at);
	if (!string->end)
		return false;
	scan->at = string->end + 1;
	return true;
}

static bool take_number(struct scanner *scan, int64_t *value)
{
	const char *start;

	skip_spaces(scan);
	start = scan->at;
	for (*value = 0; scan->at < scan->end && *scan->at >= '0' && *scan->at <= '9'; scan->at++)
		if (__builtin_mul_overflow(*value, 10, value) ||
		    __builtin_add_overflow(*value, *scan->at - '0', value))
			return false;
	return scan->at > start;
}

static bool string_is(const struct scanner *string, const char *text)
{
	size_t len = strlen(text);

	return (size_t)(string->end - string->at) == len && memcmp(string->at, text, len) == 0;
}

static uint32_t find_dtype(char kind, int64_t size)
{
	for (uint32_t dtype = 0; kind && dtype < ARRAY_SIZE(kinds); dtype++)
		if (kinds[dtype] == kind &&
		    (dtype == STAGE_STRING || stage_dtype_size(dtype) == (uint64_t)size))
			return dtype;
	return 0;
}

static bool refuse_dtype(const struct scanner *descr, char kind)
{
	int len = descr->end - descr->at < QUOTED_MAX ? (int)(descr->end - descr->at) : QUOTED_MAX;

	if (kind == 'O')
		return refuse(descr->why, "it is an object array, which holds pickles and no data");
	return refuse(descr->why, "its dtype '%.*s' is none of libstage's%s", len, descr->at,
		      kind == 'U' ? "; encode the text as bytes (dtype S)" : "");
}

/* A byte order, a kind and a size, as in '<f4'. */
static bool parse_descr(struct scanner *scan, struct npy_header *header)
{
	struct scanner descr, rest;
	char order = '=', kind = '\0';
	int64_t size;

	if (take(scan, "[") || take(scan, "("))
		return refuse(scan->why, "its dtype is structured; save each member by itself");
	if (!take_string(scan, &descr))
		return damaged(scan, "a dtype");
	rest = descr;
	if (take(&rest, "<") || take(&rest, ">") || take(&rest, "|") || take(&rest, "="))
		order = rest.at[-1];
	if (rest.at < rest.end)
		kind = *rest.at++;
	if (!take_number(&rest, &size) || rest.at < rest.end)
		return refuse_dtype(&descr, kind);
	header->dtype = find_dtype(kind, size);
	header->item_size = size;
	header->foreign_order = order == FOREIGN_ORDER && size > 1 && kind != 'S';
	return header->dtype || refuse_dtype(&descr, kind);
}

static bool parse_order(struct scanner *scan, struct npy_header *header)
{
	header->column_major = take(scan, "True");
	return header->column_major || take(scan, "False") || damaged(scan, "True or False");
}

static bool parse_shape(struct scanner *scan, struct npy_header *header)
{
	if (!take(scan, "("))
		return damaged(scan, "a shape");
	while (!take(scan, ")")) {
		if (header->ndim == STAGE_MAX_DIMS)
			return refuse(scan->why, "it has more than %d dimensions", STAGE_MAX_DIMS);
		if (!take_number(scan, &header->shape[header->ndim++]))
			return damaged(scan, "a dimension from 0 to 2^63 - 1");
		take(scan, "L"); /* Python 2's suffix for a long */
		if (!take(scan, ","))
			return take(scan, ")") || damaged(scan, "the end of the shape");
	}
	return true;
}

static const struct {
	const char *name;
	bool (*parse)(struct scanner *scan, struct npy_header *header);
} keys[] = {
	{ "descr", parse_descr },
	{ "fortran_order", parse_order },
	{ "shape", parse_shape },
};

static bool parse_entry(struct scanner *scan, struct npy_header *header, bool *seen)
{
	struct scanner key;

	if (!take_string(scan, &key) || !take(scan, ":"))
		return damaged(scan, "a key");
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
		if (seen[i] || !string_is(&key, keys[i].name))
			continue;
		seen[i] = true;
		return keys[i].parse(scan, header);
	}
	return damaged(scan, "descr, fortran_order and shape, once each");
}

static bool parse_dict(struct scanner *scan, struct npy_header *header)
{
	bool seen[ARRAY_SIZE(keys)] = { false };

	if (!take(scan, "{"))
		return damaged(scan, "a dict");
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
		if (i && !take(scan, ","))
			return damaged(scan, "descr, fortran_order and shape");
		if (!parse_entry(scan, header, seen))
			return false;
	}
	take(scan, ",");
	if (!take(scan, "}"))
		return damaged(scan, "the end of the dict");
	skip_spaces(scan);
	return scan->at == scan->end || damaged(scan, "only spaces after the dict");
}

static bool measure(struct npy_header *header, char *why)
{
	bool overflow = false;

	header->nr_items = 1;
	for (uint32_t i = 0; i < header->ndim; i++) {
		if (!header->shape[i]) {
			header->nr_items = 0;
			return true;
		}
		overflow |= __builtin_mul_overflow(header->nr_items, header->shape[i],
						   &header->nr_items);
	}
	if (overflow || header->nr_items > STAGE_MAX_POOL ||
	    __builtin_mul_overflow(header->nr_items, header->item_size, &header->nbytes) ||
	    header->nbytes > STAGE_MAX_POOL)
		return refuse(why, "its shape is larger than any pool");
	return true;
}

/* Checks as much of the magic and the version as @len covers. */
static bool check_preamble(const unsigned char *bytes, size_t len, char *why)
{
	const unsigned char *version = bytes + NPY_MAGIC_LEN;

	if (len >= 4 && memcmp(bytes, "PK\3\4", 4) == 0)
		return refuse(why, "it is an .npz archive: give it as NAME.npz, without a field");
	if (memcmp(bytes, NPY_MAGIC, len < NPY_MAGIC_LEN ? len : NPY_MAGIC_LEN) != 0)
		return refuse(why, "it is not a .npy file");
	if (len >= VERSION_END && (version[0] < 1 || version[0] > 3 || version[1]))
		return refuse(why, "it is of .npy version %d.%d; 1.0, 2.0 and 3.0 are known",
			      version[0], version[1]);
	return true;
}

int npy_header_parse(const void *bytes, size_t len, struct npy_header *header,
		     char why[NPY_WHY_SIZE])
{
	const unsigned char *file = bytes;
	size_t start, text_len = 0;
	struct scanner scan;

	if (!check_preamble(file, len, why))
		return -1;
	if (len < VERSION_END)
		return VERSION_END;
	start = VERSION_END + (file[NPY_MAGIC_LEN] == 1 ? 2 : 4);
	if (len < start)
		return start;
	for (size_t i = start; i > VERSION_END; i--)
		text_len = text_len << 8 | file[i - 1];
	if (text_len > NPY_MAX_HEADER - start) {
		refuse(why, "its .npy header claims %zu bytes, which is too long", text_len);
		return -1;
	}
	if (len < start + text_len)
		return start + text_len;
	scan = (struct scanner){ (const char *)file + start, (const char *)file + start + text_len,
				 why };
	*header = (struct npy_header){ 0 };
	return parse_dict(&scan, header) && measure(header, why) ? 0 : -1;
}

bool npy_can_express(uint32_t dtype)
{
	return dtype < ARRAY_SIZE(kinds) && kinds[dtype];
}

size_t npy_header_format(char text[NPY_HEADER_ROOM], uint32_t dtype, size_t item_size,
			 const int64_t *shape, uint32_t ndim)
{
	const size_t start = VERSION_END + 2;
	int order = item_size == 1 || dtype == STAGE_STRING ? '|' : HOST_ORDER;
	size_t len = start;

	len += sprintf(text + len, "{'descr': '%c%c%zu', 'fortran_order': False, 'shape': (", order,
		       kinds[dtype], item_size);
	for (uint32_t i = 0; i < ndim; i++)
		len += sprintf(text + len, "%s%" PRId64, i ? ", " : "", shape[i]);
	len += sprintf(text + len, "%s), }", ndim == 1 ? "," : "");
	while ((len + 1) % DATA_ALIGN)
		text[len++] = ' ';
	text[len++] = '\n';

	for (size_t i = 0; i < VERSION_END; i++)
		text[i] = (NPY_MAGIC "\1\0")[i];
	text[VERSION_END] = (char)((len - start) & 0xff);
	text[VERSION_END + 1] = (char)((len - start) >> 8);
	return len;
}
