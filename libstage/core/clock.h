/* Monotonic time in nanoseconds. A deadline of 0 is none. */
#pragma once

#include <stage/base.h>
#include <stdbool.h>
#include <time.h>

#define USEC 1000ULL

#define DEFAULT_PEER_TIMEOUT (10 * STAGE_SEC)

static inline uint64_t clock_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * STAGE_SEC + now.tv_nsec;
}

static inline uint64_t earlier_deadline(uint64_t a, uint64_t b)
{
	return a && (!b || a < b) ? a : b;
}

static inline bool deadline_passed(uint64_t deadline)
{
	return deadline && clock_now() >= deadline;
}

/* The time left, or zero once @deadline has passed. */
struct timespec time_until(uint64_t deadline);

bool is_peer_timeout(uint64_t timeout);
/* Finds @given, or else STAGE_PEER_TIMEOUT or the default. 0 or -EINVAL. */
int read_peer_timeout(uint64_t *timeout, uint64_t given);
