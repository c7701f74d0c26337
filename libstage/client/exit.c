#include "client/exit.h"

#include <pthread.h>
#include <stage.h>
#include <stdlib.h>
#include <time.h>

#include "core/clock.h"
#include "io/barrier.h"

#define PAUSE STAGE_MSEC

/* Atomics and no lock, since a forked child must start afresh whoever was inside. */
static int nr_holds;
static uint64_t wait_until;
static bool hooked;

void stage_await_returns(void)
{
	while (load_acquire(&nr_holds) && !deadline_passed(load_relaxed(&wait_until)))
		nanosleep(&(struct timespec){ .tv_nsec = PAUSE }, NULL);
}

/* An exit handler that runs later may close a context, and this one is then installed again. */
static void await_at_exit(void)
{
	store_relaxed(&hooked, false);
	stage_await_returns();
}

static void forget_inherited(void)
{
	nr_holds = 0;
	wait_until = 0;
}

static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, forget_inherited);
}

void exit_hold(int change, uint64_t until)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	uint64_t old = load_relaxed(&wait_until);

	pthread_once(&once, watch_forks);
	if (change > 0 && !exchange(&hooked, true))
		atexit(await_at_exit);
	while (old < until && !compare_exchange(&wait_until, &old, until))
		;
	add_fetch(&nr_holds, change);
}
