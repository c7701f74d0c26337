/*
 * Filling new buffers of the pool.
 *
 * Most of that time goes to the kernel's work on each new page of 4 KiB, so huge pages are used
 * where the kernel has them. A huge page is made only where the buffers cover all of it, so the
 * pool takes no more memory than it has counted.
 */
#pragma once

#include "mem/pool.h"

/* Begins with all zeros but for @pool. The other numbers are offsets in the pool. */
struct filler {
	const struct pool *pool;
	uint64_t start, end; /* of the run */
	uint64_t tried;	     /* up to here, it has got what huge pages it can */
	uint64_t mapped;     /* up to here, the rest of the run can be written without a fault */
	bool refused;	     /* the kernel has no huge pages to give */
	bool slow;	     /* it has been slow to give one */
};

/* Begins a run: buffers that lie side by side from @start to @end, and that nobody else uses. */
void filler_begin_run(struct filler *filler, uint64_t start, uint64_t end);
/* Copies into the run, past what was copied before. -ENOMEM if the kernel has no pages for it. */
int filler_copy(struct filler *filler, uint64_t offset, const void *bytes, size_t len);
