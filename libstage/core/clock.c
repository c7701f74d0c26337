#include "core/clock.h"

#include "core/util.h"

uint64_t stage_deadline(uint64_t timeout)
{
	uint64_t now = clock_now();

	return now + min_u64(timeout, UINT64_MAX - now);
}

struct timespec time_until(uint64_t deadline)
{
	uint64_t now = clock_now();
	uint64_t left = deadline > now ? deadline - now : 0;

	/* The kernel adds this to the present time, and the sum must not overflow. */
	left = min_u64(left, INT32_MAX * STAGE_SEC);
	return (struct timespec){ (time_t)(left / STAGE_SEC), (long)(left % STAGE_SEC) };
}
