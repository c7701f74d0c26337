/* stagectl's .npy header parser. What it accepts must add up, and print back to the same. */
#include <string.h>

#include "../../tools/stagectl/files/npy_header.h"
#include "fuzz/fuzz.h"

static void check_header(const struct npy_header *header)
{
	char text[NPY_HEADER_ROOM], why[NPY_WHY_SIZE];
	struct npy_header again;
	size_t len;

	REQUIRE(npy_can_express(header->dtype) && header->ndim <= STAGE_MAX_DIMS);
	REQUIRE(header->dtype == STAGE_STRING ||
		header->item_size == stage_dtype_size(header->dtype));
	REQUIRE(header->nbytes == header->nr_items * header->item_size);
	REQUIRE(header->nbytes <= STAGE_MAX_POOL);
	len = npy_header_format(text, header->dtype, header->item_size, header->shape,
				header->ndim);
	REQUIRE(!npy_header_parse(text, len, &again, why));
	REQUIRE(again.dtype == header->dtype && again.nbytes == header->nbytes);
	REQUIRE(again.ndim == header->ndim);
	REQUIRE(memcmp(again.shape, header->shape, sizeof(again.shape)) == 0);
}

static void parse(const uint8_t *data, size_t size)
{
	char why[NPY_WHY_SIZE] = "";
	struct npy_header header;
	int ret = npy_header_parse(data, size, &header, why);

	if (ret < 0)
		REQUIRE(why[0]);
	else if (ret)
		REQUIRE((size_t)ret > size && ret <= NPY_MAX_HEADER);
	else
		check_header(&header);
}

/* Puts the input between two texts, after a sound preamble, so that few runs end in those. */
static void parse_between(const char *before, const uint8_t *data, size_t size, const char *after)
{
	uint8_t file[1024] = NPY_MAGIC "\1", *dict = file + NPY_MAGIC_LEN + 4, *end;

	if (size > sizeof(file) / 2)
		return;
	end = mempcpy(dict, before, strlen(before));
	end = mempcpy(end, data, size);
	end = mempcpy(end, after, strlen(after));
	dict[-2] = (end - dict) & 0xff;
	dict[-1] = (end - dict) >> 8;
	parse(file, end - file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	parse(data, size);
	parse_between("", data, size, "");
	parse_between("{'fortran_order': True, 'shape': (3, 5), 'descr': '", data, size, "'}");
	parse_between("{'fortran_order': False, 'descr': '>c8', 'shape': (", data, size, ")}");
	return 0;
}
