/*
 * The server's own thread: sockets, deadlines, chores and housekeeping, and rings if none else
 * will.
 */
#include <sys/eventfd.h>

#include "io/fd.h"
#include "server/conn/accept.h"
#include "server/conn/heirs.h"
#include "server/conn/memory.h"
#include "server/conn/refs.h"
#include "server/conn/shelf.h"
#include "server/gpu/job.h"
#include "server/ring/park.h"
#include "server/sched/chore.h"
#include "server/sched/lock.h"
#include "server/sched/poll.h"
#include "server/sched/thread.h"
#include "threads/thread.h"

#define TICK STAGE_SEC
_Static_assert(TICK < TIMERS_PERIOD, "deadlines are looked at often enough");
/* Memory that goes unused for this many ticks returns to the system. */
#define IDLE_TICKS 2

static void on_wakeup(struct watch *watch)
{
	eventfd_t count;

	eventfd_read(watch->fd, &count);
	accept_adopted(container_of(watch, struct server, wakeup));
}

static void tick(struct server *server)
{
	bool aged = ++server->ticks % IDLE_TICKS == 0;
	struct conn *conn;

	list_for_each(conn, &server->conns, link) {
		refs_collect_released(conn);
		if (aged)
			shelves_take_back_idle(conn);
	}
	heirs_collect(server);
	if (aged)
		pool_age(&server->pool);
	gpus_tick(server->gpus);
	poll_tick(server);
	accept_resume(server);
	server->next_tick = server_now(server) + TICK;
}

/* Under the lock, which it drops. One piece at a time, so that requests are served in between. */
static bool give_back_pages(struct server *server)
{
	struct pool_piece piece;

	if (!pool_take_surplus(&server->pool, &piece))
		return false;
	server_unlock(server);
	pool_discard(&server->pool, &piece);
	server_lock(server);
	pool_return_cold(&piece);
	return true;
}

/* Sets *@deadline to when the thread must run again. False once it is to stop. */
static bool do_due_work(struct server *server, uint64_t *deadline)
{
	bool running;

	server_lock(server);
	if (server_now(server) >= server->next_tick)
		tick(server);
	if (give_back_pages(server))
		*deadline = LOOP_NO_SLEEP;
	server->wake_at = earlier_deadline(deadlines_expire(server), server->next_tick);
	memory_serve_waiters(server);
	server->wake_at = earlier_deadline(server->wake_at, turn_deadline(&server->turn));
	*deadline = earlier_deadline(*deadline, server->wake_at);
	if (chores_run(server)) {
		*deadline = LOOP_NO_SLEEP;
		server->wake_thread = false;
	}
	server->sleeps += *deadline != LOOP_NO_SLEEP;
	running = !server->stopping;
	server_unlock(server);
	return running;
}

static void *run(void *arg)
{
	struct server *server = arg;
	uint64_t deadline = 0;

	while (do_due_work(server, &deadline)) {
		server->entries_unmapped = 0;
		/* It fails only while the kernel is short of memory, and loses no event then. */
		loop_wait(server->loop, deadline);
		deadline = poll_on_thread(server);
	}
	return NULL;
}

int server_thread_start(struct server *server)
{
	int ret;

	server->wakeup.ready = on_wakeup;
	server->wakeup.fd = fd_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (server->wakeup.fd < 0)
		return fail_errno("cannot create an eventfd");
	ret = loop_add(server->loop, &server->wakeup);
	if (ret)
		return ret;
	ret = thread_start(&server->thread, "stage-server", run, server);
	server->has_thread = !ret;
	return ret;
}

void server_thread_stop(struct server *server)
{
	if (server->has_thread) {
		server_lock(server);
		server->stopping = true;
		server->wake_thread = true;
		server_unlock(server);
		pthread_join(server->thread, NULL);
	}
	server->has_thread = false;
}
