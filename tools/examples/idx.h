/* Reads gzipped IDX files of bytes. Functions return NULL, or what is wrong with the file. */
#pragma once

#include <limits.h>
#include <stdint.h>
#include <zlib.h>

struct idx {
	char path[PATH_MAX];
	int64_t count;	    /* of items */
	int64_t rows, cols; /* of each item; both 1 in a file of one dimension */
	int fd;
	z_stream stream;
	uint8_t input[1 << 16];
};

/* Opens a file that must have @ndim dimensions, 1 or 3, and reads its header. */
const char *idx_open(struct idx *idx, const char *folder, const char *name, int ndim);

/* Decompresses the next @nr items, which must come to less than 4 GiB, into @dst. */
const char *idx_read(struct idx *idx, void *dst, int64_t nr);

/* Call after the last item. Only this verifies the checksum, and that nothing follows. */
const char *idx_close(struct idx *idx);
