/*
 * Taking the server's lock.
 *
 * A mutex is not fair: a thread that works slice after slice has it back before a sleeper wakes. So
 * a thread that has slept for long closes the gate, and all who come later wait there until it has
 * the lock. It also cuts the holder's slice short. Doing so at once would cost a context switch for
 * every contended call.
 */
#include "server/sched/lock.h"

/*
 * A contender backs off for up to MAX_BACKOFF while another thread makes call after call, since
 * moving a map to another processor's cache costs more than a request does.
 */
#define FIRST_LOOK  250 /* nanoseconds: longer than the gap between such calls */
#define LAST_LOOK   (2 * USEC)
#define MAX_BACKOFF (25 * USEC)
/* A contender sleeps after this long, which no batch takes: the holder has lost its CPU. */
#define LONGEST_SPIN (60 * USEC)
/* How long a contender sleeps before it closes the gate. */
#define PATIENCE (500 * USEC)

static inline void begin_hold(struct server *server)
{
	server->now = 0;
	/* Direct calls spend nothing, and so need not move this cache line. */
	if (server->slice.spent)
		slice_begin(&server->slice);
	if (CHECK_LOCKING)
		store_relaxed(&server->holder, pthread_self());
}

static __hot_inline bool try_lock(struct server *server)
{
	if (unlikely(load_relaxed(&server->lock_promised)) || !mutex_trylock(&server->lock))
		return false;
	begin_hold(server);
	return true;
}

bool server_trylock(struct server *server)
{
	return try_lock(server);
}

static bool spin_for_lock(struct server *server)
{
	uint64_t start = clock_now(), now = start, look = FIRST_LOOK;

	while (now - start < LONGEST_SPIN) {
		uint32_t calls = load_relaxed(&server->embedded_calls);
		bool busy;

		for (uint64_t until = now + look; now < until; now = clock_now())
			cpu_relax();
		busy = load_relaxed(&server->embedded_calls) - calls > 1 &&
		       now - start < MAX_BACKOFF;
		if (!busy && server_trylock(server))
			return true;
		look = busy ? min_u64(2 * look, LAST_LOOK) : FIRST_LOOK;
	}
	return false;
}

static bool sleep_for_lock(struct server *server)
{
	if (load_relaxed(&server->lock_promised)) {
		pthread_mutex_lock(&server->gate);
		pthread_mutex_unlock(&server->gate);
	}
	return !mutex_lock(&server->lock, stage_deadline(PATIENCE));
}

static void insist_on_lock(struct server *server)
{
	pthread_mutex_lock(&server->gate);
	store_relaxed(&server->lock_promised, true);
	store_relaxed(&server->slice.cut_short, true);
	while (mutex_lock(&server->lock, 0))
		;
	store_relaxed(&server->slice.cut_short, false);
	store_relaxed(&server->lock_promised, false);
	pthread_mutex_unlock(&server->gate);
}

static __noinline void wait_for_lock(struct server *server)
{
	if (!server->spin.disabled && spin_for_lock(server))
		return;
	if (!sleep_for_lock(server))
		insist_on_lock(server);
	begin_hold(server);
}

void server_lock(struct server *server)
{
	if (unlikely(!try_lock(server)))
		wait_for_lock(server);
}
