#include "core/clock.h"

#include <stdlib.h>
#include <string.h>

#include "core/error.h"

#define MIN_PEER_TIMEOUT (100 * STAGE_MSEC)
#define MAX_PEER_TIMEOUT (86400 * STAGE_SEC)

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

/* Whole seconds or milliseconds, since a fraction's spelling would depend on the locale. */
static uint64_t parse_time(const char *text)
{
	char *unit;
	uint64_t count = min_u64(strtoull(text, &unit, 10), UINT32_MAX);

	if (strcmp(unit, "ms") == 0)
		return count * STAGE_MSEC;
	return !*unit || strcmp(unit, "s") == 0 ? count * STAGE_SEC : 0;
}

bool is_peer_timeout(uint64_t timeout)
{
	return timeout >= MIN_PEER_TIMEOUT && timeout <= MAX_PEER_TIMEOUT;
}

int read_peer_timeout(uint64_t *timeout, uint64_t given)
{
	const char *text = given ? NULL : secure_getenv("STAGE_PEER_TIMEOUT");

	*timeout = text && *text ? parse_time(text) : given ?: DEFAULT_PEER_TIMEOUT;
	if (is_peer_timeout(*timeout))
		return 0;
	if (given)
		return fail(-EINVAL, "the peer timeout must be from 100 ms to a day");
	return fail(
		-EINVAL,
		"STAGE_PEER_TIMEOUT is \"%s\", and must be a whole number of s or ms, from 100ms to 86400s",
		text);
}
