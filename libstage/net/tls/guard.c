#include "net/tls/guard.h"

#include <openssl/ssl.h>
#include <unistd.h>

#include "net/module.h"

#define PAUSE_US 100

/* Atomic counters and not a lock, since a child must start afresh whoever was inside. */
static unsigned int nr_inside, nr_forking;
static bool exiting, started;

static void await_leavers(void)
{
	/* Pairs with the barrier in guard_enter(): one of the two sees the other. */
	full_barrier();
	while (load_acquire(&nr_inside))
		usleep(PAUSE_US);
}

static void before_fork(void)
{
	add_fetch(&nr_forking, 1);
	await_leavers();
}

static void in_parent(void)
{
	add_fetch(&nr_forking, -1);
}

static void in_child(void)
{
	store_relaxed(&nr_forking, 0);
	store_relaxed(&nr_inside, 0);
}

int guard_enter(void)
{
	for (;;) {
		add_fetch(&nr_inside, 1);
		full_barrier();
		if (likely(!load_relaxed(&nr_forking) && !load_relaxed(&exiting)))
			return 0;
		guard_leave();
		if (load_relaxed(&exiting))
			return fail(-ECONNRESET, "this process is exiting");
		usleep(PAUSE_US);
	}
}

void guard_leave(void)
{
	add_fetch(&nr_inside, -1);
}

/* From version 4, OpenSSL frees nothing at exit. */
#if OPENSSL_VERSION_MAJOR < 4
static void before_cleanup(void)
{
	store_relaxed(&exiting, true);
	await_leavers();
}

static bool watch_exit(void)
{
	return OPENSSL_atexit(before_cleanup);
}
#else
static bool watch_exit(void)
{
	return true;
}
#endif

static void start_once(void)
{
	if (pthread_atfork(before_fork, in_parent, in_child) || guard_enter())
		return;
	started = OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL) && watch_exit();
	guard_leave();
}

int guard_start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, start_once);
	return started ? 0 : fail(-EIO, "OpenSSL cannot start");
}
