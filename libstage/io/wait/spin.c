#include "io/wait/spin.h"

#include <sched.h>

/*
 * The longest spin. It outlasts a batch and a wake-up of the peer, so that two sides that have both
 * slept can get back to spinning.
 */
#define SPIN_TIME (250 * USEC)
/* The same for a spin that mostly lets others run, and may have to wait for each of them. */
#define CROWDED_SPIN_TIME (1000 * USEC)

/* How often a spin yields. Most waits for a running peer end sooner, with no system call. */
#define YIELD_INTERVAL (40 * USEC)
/* A yield that takes longer has let another thread run. */
#define IDLE_YIELD (2 * USEC)
/* How many spins then yield at once, before one checks whether the CPU is still shared. */
#define CROWDED_SPINS 32
/* A yield that takes this long has lost the CPU to a thread that does not yield. */
#define TIME_SLICE (1000 * USEC)
/* One lost slice may be chance. A second within this many spins shows a crowded machine. */
#define WARNED_SPINS 8

bool spin_on_clock(struct spin *spin)
{
	uint64_t now = clock_now(), away;

	if (!spin->since) {
		spin->since = now;
		spin->charged_to = now;
		spin->yield_at = now + YIELD_INTERVAL;
	}
	/* Time without the CPU burns nothing. */
	spin->credit -= (int64_t)min_u64(now - spin->charged_to, YIELD_INTERVAL);
	spin->charged_to = now;
	if (now - spin->since >= (spin->crowded ? CROWDED_SPIN_TIME : SPIN_TIME))
		return false;
	if (!spin->crowded && now < spin->yield_at)
		return true;

	sched_yield();
	away = clock_now() - now;
	spin->yield_at = now + away + YIELD_INTERVAL;
	if (away > IDLE_YIELD)
		spin->charged_to += away - IDLE_YIELD;
	if (away <= IDLE_YIELD || away >= TIME_SLICE)
		spin->crowded = 0;
	else if (!spin->crowded)
		spin->crowded = CROWDED_SPINS;
	if (away < TIME_SLICE)
		return true;
	if (spin->warned)
		spin->credit = -(int64_t)TIME_SLICE;
	spin->warned = WARNED_SPINS;
	return false;
}
