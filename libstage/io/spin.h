/*
 * Whether, and for how long, to spin before sleeping.
 *
 * Waking a sleeper costs about a hundred spinning hand-offs, so a wait spins first. But a spin
 * that runs out is pure loss, as every one is when the peer needs this very CPU. Each such failure
 * in a row doubles the number of waits that go straight to sleep.
 */
#ifndef IO_SPIN_H
#define IO_SPIN_H

#include "core/clock.h"
#include "io/barrier.h"

/*
 * Longer than the peer takes over a batch, and than a wake-up, so that two sides that have both
 * slept can get back to spinning.
 */
#define SPIN_TIME	  (250 * USEC)
#define SPIN_MAX_FAILURES 8

struct spin {
	bool disabled;
	unsigned int failures, skips;
	unsigned int rounds;
	uint64_t end;
};

/* False if this wait should not spin. */
static inline bool spin_begin(struct spin *spin)
{
	if (spin->disabled)
		return false;
	if (spin->skips) {
		spin->skips--;
		return false;
	}
	spin->rounds = 0;
	spin->end = 0;
	return true;
}

/* Pauses after a look that found nothing. False once the time is up. */
static inline bool spin_again(struct spin *spin)
{
	cpu_relax();
	/* Most spins end before the clock is worth reading. */
	if (++spin->rounds % 16)
		return true;
	if (!spin->end)
		spin->end = clock_now() + SPIN_TIME;
	if (!deadline_passed(spin->end))
		return true;
	if (spin->failures < SPIN_MAX_FAILURES)
		spin->failures++;
	spin->skips = (1U << (spin->failures - 1)) - 1;
	return false;
}

/* Something came. A caller that spins on for more gets the whole time again. */
static inline void spin_succeeded(struct spin *spin)
{
	if (spin->rounds)
		spin->failures = 0;
	spin->rounds = 0;
	spin->end = 0;
}

#endif
