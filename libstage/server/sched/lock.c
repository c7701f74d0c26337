/* The server's lock, and the work that is saved up for the moment when it is given up. */
#include <sys/eventfd.h>

#include "server/ring/ring.h"

/*
 * Moving a map to another processor's cache costs more than a request does. So a contender stays
 * away while another thread makes call after call, for up to MAX_BACKOFF, and then takes its own
 * turn.
 */
#define FIRST_LOOK  250 /* nanoseconds: longer than the gap between such calls */
#define LAST_LOOK   (2 * USEC)
#define MAX_BACKOFF (25 * USEC)
/* Longer than a batch holds the lock. Past it, the holder has probably lost its CPU. */
#define LONGEST_SPIN (60 * USEC)

struct doorbells {
	unsigned int nr;
	struct server_ring *rings[16];
};

bool server_trylock(struct server *server)
{
	if (pthread_mutex_trylock(&server->lock))
		return false;
	server->now = 0;
	return true;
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

static __noinline void wait_for_lock(struct server *server)
{
	if (!server->spin.disabled && spin_for_lock(server))
		return;
	pthread_mutex_lock(&server->lock);
	server->now = 0;
}

void server_lock(struct server *server)
{
	if (unlikely(!server_trylock(server)))
		wait_for_lock(server);
}

/* Either step can give the other more to do, and publishing can find a client broken. */
static __cold void finish_deferred_work(struct server *server)
{
	struct conn *conn;

	do {
		while ((conn = list_first(&server->broken, struct conn, broken_link))) {
			list_del(&conn->broken_link);
			server->evicted += !conn->closed;
			conn_close(conn, false);
		}
		memory_serve_waiters(server);
	} while (!list_empty(&server->broken));
}

static void wake_client(struct server_ring *ring, struct doorbells *later)
{
	ring->wakeups++;
	if (conn_is_embedded(ring->conn))
		ring->server->polling.woke_embedded = true;
	if (later->nr == ARRAY_SIZE(later->rings)) {
		doorbell_ring(ring->doorbell.fd);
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
		if (unlikely(!list_empty(&server->broken) || !list_empty(&server->memory_waiters)))
			finish_deferred_work(server);
		if (!list_empty(&server->unpublished))
			publish(server, &later);
	} while (unlikely(!list_empty(&server->broken)));
	wake_thread = server->wake_thread;
	if (unlikely(wake_thread))
		server->wake_thread = false;
	pthread_mutex_unlock(&server->lock);

	/* Waking takes microseconds, and the woken thread would only block on the lock. */
	for (unsigned int i = 0; i < later.nr; i++) {
		doorbell_ring(later.rings[i]->doorbell.fd);
		ring_unref(later.rings[i]);
	}
	if (unlikely(wake_thread))
		eventfd_write(server->wakeup.fd, 1);
}

void server_unlock(struct server *server)
{
	if (list_empty(&server->unpublished) && list_empty(&server->broken) &&
	    list_empty(&server->memory_waiters) && !server->wake_thread)
		pthread_mutex_unlock(&server->lock);
	else
		finish_and_unlock(server);
}
