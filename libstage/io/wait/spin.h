/*
 * Whether, and for how long, to spin before sleeping.
 *
 * Waking a sleeper costs about a hundred spinning hand-offs, so a wait spins first. But a spin that
 * runs out is pure loss. Each such failure in a row doubles the number of waits that go straight to
 * sleep.
 *
 * A long spin calls sched_yield(), since the peer may need this CPU. If another thread then ran,
 * the next few spins yield at once, which costs less than sleeping and waking. If an unrelated
 * thread took a whole time slice, which a sleeper could have cut short, many waits skip spinning.
 */
#pragma once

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

/* Pauses after a poll that found nothing. False once the time is up. */
static inline bool spin_again(struct spin *spin)
{
	cpu_relax();
	/* Read the clock only every 16 rounds, since most spins end sooner. */
	return (++spin->rounds % 16 && !spin->crowded) || spin_on_clock(spin);
}

/* Call when the spin has found work. Any further spinning gets the whole time again. */
static inline void spin_succeeded(struct spin *spin)
{
	if (spin->rounds)
		spin->failures = 0;
	spin->rounds = 0;
	spin->since = 0;
}
