/* The header of NumPy's .npy format. These functions do no I/O and allocate nothing. */
#pragma once

#include <stage.h>

#define NPY_MAGIC	"\x93NUMPY"
#define NPY_MAGIC_LEN	6
#define NPY_MAX_HEADER	(1 << 20) /* the longest that is read */
#define NPY_HEADER_ROOM 1024	  /* enough for any that is written */
#define NPY_WHY_SIZE	160

struct npy_header {
	uint32_t dtype; /* STAGE_STRING stands for NumPy's bytes of a fixed length */
	uint32_t ndim;
	int64_t shape[STAGE_MAX_DIMS];
	size_t item_size;
	size_t nr_items;
	size_t nbytes;
	bool foreign_order; /* of the bytes of each number */
	bool column_major;
};

/*
 * Parses the first @len bytes of a file. Returns 0 if they hold the whole header, a larger length
 * with which to try again, or -1 with the cause in @why. It never asks for any of the data.
 */
int npy_header_parse(const void *bytes, size_t len, struct npy_header *header,
		     char why[NPY_WHY_SIZE]);

bool npy_can_express(uint32_t dtype);

/* Formats the header of a row-major, native-order array of a NumPy dtype. Returns the length. */
size_t npy_header_format(char text[NPY_HEADER_ROOM], uint32_t dtype, size_t item_size,
			 const int64_t *shape, uint32_t ndim);
