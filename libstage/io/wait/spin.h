/*
 * Whether, and for how long, to spin before sleeping.
 *
 * A spin pays if it takes less time than the sleep and the wake-up that it saves. So each waiter
 * keeps an account: a spin that finds work earns that saving, and every spin is charged the time
 * that it burnt. While the account is in debt, waits go straight to sleep, and each pays a little
 * of it off.
 *
 * A long spin calls sched_yield(), since the peer may need this CPU. If another thread then ran,
 * the next few spins yield at once, which costs less than sleeping and waking. If an unrelated
 * thread took a whole time slice, which a sleeper could have cut short, the spin ends. If that
 * happens again soon, the account goes into debt.
 */
#pragma once

#include "core/clock.h"
#include "io/barrier.h"

/* These four are nanoseconds. A spin earns the first, and the second for each further item. */
#define SPIN_SAVING	 25000
#define SPIN_ITEM_SAVING 1000
/* What a wait that does not spin pays off, and the most that can be saved up. */
#define SPIN_REPAYMENT	1000
#define SPIN_MAX_CREDIT 1000000

struct spin {
	bool disabled;
	unsigned int crowded; /* how many more spins begin with a yield */
	unsigned int warned;  /* for how many more spins a lost time slice means debt */
	unsigned int rounds;
	int64_t credit;
	uint64_t since; /* 0 until the clock has been read */
	uint64_t charged_to, yield_at;
};

/* False if this wait should not spin. */
static inline bool spin_begin(struct spin *spin)
{
	if (spin->disabled)
		return false;
	if (spin->credit < 0) {
		spin->credit += SPIN_REPAYMENT;
		return false;
	}
	spin->crowded -= !!spin->crowded;
	spin->warned -= !!spin->warned;
	spin->rounds = 0;
	spin->since = 0;
	return true;
}

/* Call after a spin has failed, if a time slice that it may have lost did no harm. */
static inline void spin_forgive(struct spin *spin)
{
	spin->warned = 0;
}

bool spin_on_clock(struct spin *spin);

/* Pauses after a poll that found nothing. False once the time is up. */
static inline bool spin_again(struct spin *spin)
{
	cpu_relax();
	/* Read the clock only every 16 rounds, since most spins end sooner. */
	return (++spin->rounds % 16 && !spin->crowded) || spin_on_clock(spin);
}

/*
 * Call when the spin has found @nr items of work, at least one. True if it may go on, and it then
 * gets the whole time again.
 */
static inline bool spin_succeeded(struct spin *spin, uint32_t nr)
{
	if (spin->rounds && spin->credit < SPIN_MAX_CREDIT)
		spin->credit += SPIN_SAVING + (int64_t)(nr - 1) * SPIN_ITEM_SAVING;
	spin->rounds = 0;
	spin->since = 0;
	return spin->credit >= 0;
}
