#include "client/exit.h"

#include <pthread.h>
#include <stage.h>
#include <stdlib.h>
#include <time.h>

#include "client/posted.h"
#include "core/clock.h"
#include "core/error.h"
#include "io/barrier.h"

#define PAUSE STAGE_MSEC

/* Atomics and no lock, since a forked child must start afresh whoever was inside. */
static int nr_holds, nr_teardowns;
static uint64_t wait_until;
static bool hooked, past, lost;

static void pause_briefly(void)
{
	nanosleep(&(struct timespec){ .tv_nsec = PAUSE }, NULL);
}

int stage_prepare_exit(void)
{
	posted_flush_all();
	while (load_acquire(&nr_holds) && !deadline_passed(load_relaxed(&wait_until)))
		pause_briefly();
	if (load_acquire(&nr_holds) || load_relaxed(&lost))
		return fail(-ETIMEDOUT,
			    "some tuples that were to go back to their map may be lost: "
			    "their server has not taken them");
	return 0;
}

/* An exit handler that runs later may close a context, and this one is then installed again. */
static void at_exit(void)
{
	store_relaxed(&hooked, false);
	stage_prepare_exit();
	store_relaxed(&past, true);
	/* Pairs with the barrier in exit_begin_teardown(): one of the two sees the other. */
	full_barrier();
	while (load_acquire(&nr_teardowns))
		pause_briefly();
}

static void forget_inherited(void)
{
	nr_holds = 0;
	nr_teardowns = 0;
	wait_until = 0;
	lost = false;
}

static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, forget_inherited);
}

void exit_watch(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, watch_forks);
	if (!exchange(&hooked, true) && !atexit(at_exit))
		store_relaxed(&past, false);
}

void exit_note_loss(void)
{
	store_relaxed(&lost, true);
}

void exit_hold(int change, uint64_t until)
{
	uint64_t old = load_relaxed(&wait_until);

	if (change > 0)
		exit_watch();
	while (old < until && !compare_exchange(&wait_until, &old, until))
		;
	add_fetch(&nr_holds, change);
}

bool exit_begin_teardown(void)
{
	add_fetch(&nr_teardowns, 1);
	full_barrier();
	if (!load_relaxed(&past))
		return true;
	exit_end_teardown();
	return false;
}

void exit_end_teardown(void)
{
	add_fetch(&nr_teardowns, -1);
}
