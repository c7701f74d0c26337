/* From a file to a tensor in pool memory. */
#pragma once

#include "binding.h"
#include "input.h"

struct loaded {
	struct stage_tensor
		tensor; /* its buffer is the caller's to release, even after a failure */
	int64_t shape[STAGE_MAX_DIMS];
};

/* These return an enum status. The first reads the binding's file. */
int load_tensor(const struct binding *binding, struct loaded *loaded);
/* Reads a .npy file from @input, or just the elements that @header describes. */
int load_npy(const struct binding *binding, struct input *input, struct loaded *loaded);
int load_array(const struct binding *binding, struct input *input, const struct npy_header *header,
	       struct loaded *loaded);
