/*
 * A budget for work that could otherwise go on for long under a lock.
 *
 * It counts steps, each of about a microsecond at most: a request started or ended, a value freed.
 */
#pragma once

#include "core/util.h"

struct slice {
	uint32_t size; /* at least 2 */
	uint32_t spent;
};

static inline void slice_begin(struct slice *slice)
{
	slice->spent = 0;
}

static inline void slice_spend(struct slice *slice, uint32_t steps)
{
	slice->spent += steps;
}

static inline bool slice_is_over(const struct slice *slice)
{
	return slice->spent >= slice->size;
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
	return slice->spent < slice->size / 2;
}
