#include "io/wait/spin.h"

#include <sched.h>

/*
 * The longest spin. It outlasts a batch and a wake-up of the peer, so that two sides that have both
 * slept can get back to spinning.
 */
#define SPIN_TIME    (250 * USEC)
#define MAX_FAILURES 8

/* How often a spin yields. Most waits for a running peer end sooner, with no system call. */
#define YIELD_INTERVAL (40 * USEC)
/* A yield that takes longer has let another thread run. */
#define IDLE_YIELD (2 * USEC)
/* How many spins then yield at once, before one checks whether the CPU is still shared. */
#define CROWDED_SPINS 32
/* A yield that takes this long has lost the CPU to a thread that does not yield. */
#define TIME_SLICE	  (1000 * USEC)
#define SKIPS_AFTER_SLICE 1024

static bool give_up(struct spin *spin)
{
	if (spin->failures < MAX_FAILURES)
		spin->failures++;
	spin->skips = (1U << (spin->failures - 1)) - 1;
	return false;
}

bool spin_on_clock(struct spin *spin)
{
	uint64_t now = clock_now(), away;

	if (!spin->since) {
		spin->since = now;
		spin->yield_at = now + YIELD_INTERVAL;
	}
	if (now - spin->since >= SPIN_TIME)
		return give_up(spin);
	if (!spin->crowded && now < spin->yield_at)
		return true;

	sched_yield();
	away = clock_now() - now;
	spin->yield_at = now + away + YIELD_INTERVAL;
	if (away <= IDLE_YIELD || away >= TIME_SLICE)
		spin->crowded = 0;
	else if (!spin->crowded)
		spin->crowded = CROWDED_SPINS;
	if (away < TIME_SLICE)
		return true;
	spin->skips = SKIPS_AFTER_SLICE;
	return false;
}
