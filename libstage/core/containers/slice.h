/*
 * A budget for work that could otherwise go on for long under a lock.
 *
 * It counts steps, each of about a microsecond at most: a request started or ended, a value freed.
 * Page faults can make steps far longer, so a thread that has waited long can cut the slice short.
 */
#pragma once

#include "core/util.h"

/* The size of a slice that is cut short. */
#define SLICE_SHORT 128

struct slice {
	uint32_t size; /* at least 2 */
	uint32_t spent;
	bool cut_short; /* set without the lock */
};

static inline void slice_begin(struct slice *slice)
{
	slice->spent = 0;
}

static inline void slice_spend(struct slice *slice, uint32_t steps)
{
	slice->spent += steps;
}

static inline bool slice_would_end(const struct slice *slice, uint32_t spent)
{
	return spent >= slice->size ||
	       (spent >= SLICE_SHORT && __atomic_load_n(&slice->cut_short, __ATOMIC_RELAXED));
}

static inline bool slice_is_over(const struct slice *slice)
{
	return slice_would_end(slice, slice->spent);
}

/* Spends one step, if one is left. */
static inline bool slice_step(struct slice *slice)
{
	if (unlikely(slice_is_over(slice)))
		return false;
	slice->spent++;
	return true;
}

/* Requests start only in the first half, so that the last can usually finish in the second. */
static inline bool slice_admits_requests(const struct slice *slice)
{
	return !slice_would_end(slice, 2 * slice->spent);
}
