/*
 * Giving up the server's lock, after the work that was saved for that moment: evicting clients,
 * serving those that wait for memory, and publishing completions.
 */
#include "server/conn/close.h"
#include "server/conn/memory.h"
#include "server/gateway.h"
#include "server/ring/complete.h"
#include "server/sched/lock.h"
#include <sys/eventfd.h>

struct doorbells {
	unsigned int nr;
	struct server_ring *rings[16];
};

static inline void end_hold(struct server *server)
{
	server_assert_locked(server);
	if (CHECK_LOCKING)
		store_relaxed(&server->holder, (pthread_t)0);
	mutex_unlock(&server->lock);
}

/* Loops, since an eviction frees memory, and serving a waiter can find a client broken. */
static __cold void finish_deferred_work(struct server *server)
{
	struct conn *conn;

	do {
		while ((conn = list_first(&server->broken, struct conn, broken_link))) {
			list_del(&conn->broken_link);
			server->evicted += !conn->closed;
			conn_close(conn, false);
		}
		chores_run_urgent(server);
		memory_serve_waiters(server);
	} while (!list_empty(&server->broken));
}

static void ring_bell(const struct server_ring *ring)
{
	doorbell_ring(ring->doorbell.fd, &ring->mem.claims->undo_at_end);
}

static void wake_client(struct server_ring *ring, struct doorbells *later)
{
	ring->wakeups++;
	if (conn_is_embedded(ring->conn))
		ring->server->polling.woke_embedded = true;
	if (ring->conn->waker) {
		ring->conn->waker->wake(ring->conn->waker);
		return;
	}
	if (later->nr == ARRAY_SIZE(later->rings)) {
		ring_bell(ring);
		return;
	}
	add_fetch(&ring->refs, 1);
	later->rings[later->nr++] = ring;
}

static void publish(struct server *server, struct doorbells *later)
{
	struct server_ring *ring;

	list_for_each(ring, &server->unpublished, unpublished_link)
		cq_publish(ring);
	/* The waker's half of announce_sleep(). One barrier does for all the rings. */
	full_barrier();
	while ((ring = list_first(&server->unpublished, struct server_ring, unpublished_link))) {
		list_del(&ring->unpublished_link);
		if (ring->cq_tail == ring->announced_tail && list_empty(&ring->backlog))
			continue;
		ring->announced_tail = ring->cq_tail;
		if (claim_wakeup(&ring->mem.header->client_asleep))
			wake_client(ring, later);
	}
}

static __noinline void finish_and_unlock(struct server *server)
{
	struct doorbells later;
	bool wake_thread;

	later.nr = 0;
	do {
		if (unlikely(!list_empty(&server->broken) || !list_empty(&server->memory_waiters) ||
			     !list_empty(&server->urgent_chores)))
			finish_deferred_work(server);
		if (!list_empty(&server->unpublished))
			publish(server, &later);
	} while (unlikely(!list_empty(&server->broken)));
	wake_thread = server->wake_thread;
	if (unlikely(wake_thread))
		server->wake_thread = false;
	end_hold(server);

	/* Ring after unlocking: it takes microseconds, and the woken thread needs the lock. */
	for (unsigned int i = 0; i < later.nr; i++) {
		ring_bell(later.rings[i]);
		ring_unref(later.rings[i]);
	}
	if (unlikely(wake_thread))
		eventfd_write(server->wakeup.fd, 1);
}

void server_unlock(struct server *server)
{
	if (list_empty(&server->unpublished) && list_empty(&server->broken) &&
	    list_empty(&server->memory_waiters) && !server->wake_thread)
		end_hold(server);
	else
		finish_and_unlock(server);
}
