/* DLPack's description of a tensor, as in version 1 of its specification. */
#pragma once

#include "arrays.h"

#define DL_MAJOR   1
#define DL_MINOR   1
#define DL_CPU	   1
#define DL_COMPLEX 5

struct dl_tensor {
	void *data;
	int32_t device_type;
	int32_t device_id;
	int32_t ndim;
	uint8_t code;
	uint8_t bits;
	uint16_t lanes;
	int64_t *shape;
	int64_t *strides; /* in elements; NULL for row-major */
	uint64_t byte_offset;
};
