/*
 * Whether, and for how long, to spin before sleeping.
 *
 * Waking a sleeper costs about a hundred spinning hand-offs, so a wait spins first. But a spin
 * that runs out is pure loss. Each such failure in a row doubles the number of waits that go
 * straight to sleep.
 *
 * The peer may need this very CPU, so a spin that lasts offers it with sched_yield(), and if that
 * was taken up the next few spins begin with it. That costs less than sleeping and waking.
 * But a stranger may take the CPU for a whole time slice, which a sleeper could have cut short.
 * That too counts as a failure, and of the worst kind.
 */
#ifndef IO_SPIN_H
#define IO_SPIN_H

#include "core/clock.h"
#include "io/barrier.h"

struct spin {
	bool disabled;
	unsigned int crowded; /* how many more spins begin with a yield */
	unsigned int failures, skips;
	unsigned int rounds;
	uint64_t since; /* 0 until the clock has been read */
	uint64_t yield_at;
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
	spin->crowded -= !!spin->crowded;
	spin->rounds = 0;
	spin->since = 0;
	return true;
}

bool spin_on_clock(struct spin *spin);

/* Pauses after a look that found nothing. False once the time is up. */
static inline bool spin_again(struct spin *spin)
{
	cpu_relax();
	/* Most spins end before the clock is worth reading. */
	return (++spin->rounds % 16 && !spin->crowded) || spin_on_clock(spin);
}

/* Something came. A caller that spins on for more gets the whole time again. */
static inline void spin_succeeded(struct spin *spin)
{
	if (spin->rounds)
		spin->failures = 0;
	spin->rounds = 0;
	spin->since = 0;
}

#endif
