/* From a file to a tensor in pool memory. */
#pragma once

#include "binding.h"

struct loaded {
	struct stage_tensor
		tensor; /* its buffer is the caller's to release, even after a failure */
	int64_t shape[STAGE_MAX_DIMS];
};

/* Returns an enum status. */
int load_tensor(const struct binding *binding, struct loaded *loaded);
