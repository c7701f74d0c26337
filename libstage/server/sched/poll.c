/*
 * Who serves the other processes' rings.
 *
 * A ring is armed or polled. The client of an armed ring sends a doorbell, which wakes the server's
 * thread. A ring is disarmed only by a thread that will look at it again, and that arms it and
 * looks once more before it stops. That is the server's thread or, saving the trip through a third
 * thread, one of the host's that is spinning for a completion.
 *
 * A busy host is back within microseconds, and arming the rings for each such absence would cost
 * its producers a system call for each batch. So while the host's calls are frequent the server's
 * thread stands by: the host leaves the rings disarmed, and the thread checks on a short timer
 * that the calls go on. A host that is about to sleep arms them regardless.
 *
 * Waking the server's thread so that it wakes the host would double the latency. So one sleeping
 * thread of the host, the listener, arms the rings with the host's bell, and wakes in its place.
 *
 * A signal handler can hold a thread of the host up at any of this. The server's thread notices a
 * ring that has waited for a whole tick, and takes over.
 */
#include "server/sched/poll.h"
#include "server/ring/submit.h"
#include "server/sched/lock.h"
#include "server/sched/offer.h"

/* Of one ring's requests, before the others have their turn. */
#define FAIR_SHARE 256

#define STANDBY_PERIOD (1000 * USEC)
/* The host counts as busy if on average it calls at least this often. */
#define BUSY_INTERVAL (250 * USEC)
/*
 * Parking a put and admitting it later costs three times what storing it does. So a busy host
 * leaves a batch for a full map in its ring, for up to this long, since it may be about to pop.
 */
#define MAX_DEFERRAL_STALL (2000 * USEC)
/* And however steadily the host pops, the cancels and deadlines behind those puts must be seen. */
#define MAX_DEFERRAL (10000 * USEC)
/* How long the server's thread polls before it looks at its sockets and deadlines. */
#define POLL_SLICE (200 * USEC)

void poll_ring_rang(struct server_ring *ring)
{
	struct polling *polling = &ring->server->polling;

	ring->armed = 0;
	polling->wanted = true;
	if (!list_empty(&ring->polled_link))
		return;
	list_add_tail(&polling->rings, &ring->polled_link);
	store_relaxed(&polling->nr_rings, polling->nr_rings + 1);
}

static bool deferral_is_overdue(const struct deferral *deferral, uint64_t now)
{
	return deferral->left && (now - deferral->moved >= MAX_DEFERRAL_STALL ||
				  now - deferral->began >= MAX_DEFERRAL);
}

static void advance_deferral(struct deferral *deferral, uint32_t started, uint32_t left,
			     uint64_t now)
{
	if (started >= deferral->left)
		*deferral = (struct deferral){ left, now, now };
	else if (started)
		*deferral = (struct deferral){ deferral->left - started, deferral->began, now };
}

/* True if it left requests behind. */
static bool serve_remote(struct server_ring *ring, bool may_defer)
{
	uint64_t now = server_now(ring->server);
	uint32_t head = ring->sq_head, left = 0;

	if (ring_has_work(ring)) {
		/* New work shows that its client was alive at the last look, but not since. */
		ring->conn->seen_alive = max_u64(ring->conn->seen_alive, ring->drained_at);
		left = ring_serve(ring, FAIR_SHARE,
				  may_defer && !deferral_is_overdue(&ring->deferral, now));
		advance_deferral(&ring->deferral, ring->sq_head - head, left, now);
	}
	if (!left)
		ring->drained_at = now;
	return left;
}

/* True if any ring had work. Those that were served go last next time. */
static bool poll_rings(struct server *server, bool may_defer)
{
	struct polling *polling = &server->polling;
	struct server_ring *ring,
		*next = list_first(&polling->rings, struct server_ring, polled_link);
	bool worked = false;

	for (unsigned int nr = polling->nr_rings; nr; nr--) {
		uint32_t head;

		ring = next;
		next = list_next(&polling->rings, ring, polled_link);
		if (ring->armed)
			store_relaxed(&ring->mem.header->server_asleep, 0);
		ring->armed = 0;
		head = ring->sq_head;
		serve_remote(ring, may_defer);
		if (ring->sq_head == head)
			continue;
		worked = true;
		list_del(&ring->polled_link);
		list_add_tail(&polling->rings, &ring->polled_link);
	}
	return worked;
}

/* True if more was submitted than one turn serves. No doorbell will come for that. */
static bool arm_rings(struct server *server)
{
	struct server_ring *ring;
	uint8_t sleeper = server->polling.sleeping_poller ? STAGE_HOST_ASLEEP : SERVER_ASLEEP;
	bool left_over = false;

	list_for_each(ring, &server->polling.rings, polled_link) {
		if (ring->armed != sleeper)
			store_relaxed(&ring->mem.header->server_asleep, sleeper);
		ring->armed = sleeper;
	}
	/* As announce_sleep(), with one barrier for all the rings. */
	full_barrier();
	list_for_each(ring, &server->polling.rings, polled_link)
		left_over |= serve_remote(ring, false);
	return left_over;
}

static void take_over(struct server *server)
{
	struct polling *polling = &server->polling;

	polling->sleeping_poller = NULL;
	store_relaxed(&polling->spinning_poller, NULL);
	/* At once, or the next listener would take rings that have rung for armed. */
	poll_rings(server, false);
	polling->wanted = true;
	server->wake_thread = true;
}

void poll_tick(struct server *server)
{
	struct server_ring *ring, *next;
	bool neglected = false;

	list_for_each_safe(ring, next, &server->polling.rings, polled_link) {
		if (ring->submitted != ring->submitted_at_tick) {
			ring->submitted_at_tick = ring->submitted;
			continue;
		}
		if (ring->armed != SERVER_ASLEEP)
			announce_sleep(&ring->mem.header->server_asleep);
		ring->armed = SERVER_ASLEEP;
		if (ring_has_work(ring))
			neglected = true;
		else
			ring_stop_polling(ring);
	}
	if (neglected)
		take_over(server);
}

static void note_call(struct polling *polling)
{
	polling->calls++;
	store_relaxed(&polling->embedded_awake, true);
}

void poll_after_call(struct server *server)
{
	note_call(&server->polling);
	if (server->polling.standing_by)
		poll_rings(server, true);
}

void server_poll_others(struct server_ring *ring)
{
	struct server *server = ring->server;
	struct polling *polling = &server->polling;
	struct server_ring *poller = load_relaxed(&polling->spinning_poller);

	if (load_relaxed(&server->offered) && server_trylock(server)) {
		offer_take(server);
		server_unlock(server);
	}
	/* One assistant is enough, and more would only fight over the lock. */
	if (!load_relaxed(&polling->nr_rings) || (poller && poller != ring) ||
	    !server_trylock(server))
		return;
	if (!polling->spinning_poller) {
		store_relaxed(&polling->spinning_poller, ring);
		note_call(polling);
	}
	if (polling->spinning_poller == ring)
		poll_rings(server, false);
	server_unlock(server);
}

static void hand_back(struct server *server, bool to_sleep)
{
	struct polling *polling = &server->polling;

	if (to_sleep)
		store_relaxed(&polling->embedded_awake, false);
	if (!polling->spinning_poller && (to_sleep || !polling->standing_by) && arm_rings(server)) {
		polling->wanted = true;
		server->wake_thread = true;
	}
}

static void clear_spinning_poller(struct server_ring *ring)
{
	if (ring->server->polling.spinning_poller == ring)
		store_relaxed(&ring->server->polling.spinning_poller, NULL);
}

void server_stop_polling(struct server_ring *ring, bool to_sleep)
{
	struct server *server = ring->server;
	struct polling *polling = &server->polling;

	/* Only the standby timer would make up for a stale embedded_awake, and it always does. */
	if (load_relaxed(&polling->spinning_poller) != ring &&
	    !(to_sleep && load_relaxed(&polling->embedded_awake)))
		return;
	server_lock(server);
	clear_spinning_poller(ring);
	hand_back(server, to_sleep);
	server_unlock(server);
}

int server_poll_asleep(struct server_ring *ring)
{
	struct server *server = ring->server;
	struct polling *polling = &server->polling;
	bool polls;

	if (!load_relaxed(&polling->nr_rings))
		return -1;
	server_lock(server);
	clear_spinning_poller(ring);
	polls = !polling->sleeping_poller && !polling->spinning_poller;
	if (polls) {
		polling->sleeping_poller = ring;
		/* Before the rings are armed, or this could swallow the byte that they ask for. */
		doorbell_drain(server->poller_bell[0]);
	}
	hand_back(server, true);
	server_unlock(server);
	return polls ? server->poller_bell[0] : -1;
}

void server_end_poll_asleep(struct server_ring *ring)
{
	struct server *server = ring->server;
	struct polling *polling = &server->polling;
	uint32_t tail;

	server_lock(server);
	tail = ring->cq_tail;
	if (polling->sleeping_poller == ring)
		polling->sleeping_poller = NULL;
	note_call(polling);
	/* Traffic that is not for this thread is the server's thread's, which will spin on it. */
	if (poll_rings(server, false) && ring->cq_tail == tail) {
		polling->wanted = true;
		server->wake_thread = true;
	}
	hand_back(server, false);
	server_unlock(server);
}

static bool embedded_is_polling(const struct polling *polling)
{
	return polling->spinning_poller || (polling->standing_by && polling->embedded_awake);
}

static void review_standby(struct server *server)
{
	struct polling *polling = &server->polling;
	uint64_t elapsed = server_now(server) - polling->calls_since;
	bool busy = polling->calls * BUSY_INTERVAL >= elapsed && !server->spin.disabled;

	if (elapsed < STANDBY_PERIOD)
		return;
	polling->wanted |= polling->standing_by && !busy;
	polling->standing_by = busy;
	polling->calls = 0;
	polling->calls_since = server_now(server);
}

/* Under the lock, which it drops between looks. True if it stopped only for lack of time. */
static bool spin_on_rings(struct server *server)
{
	struct polling *polling = &server->polling;
	uint64_t end = server_now(server) + POLL_SLICE;

	if (!spin_begin(&server->spin))
		return false;
	/* A host that has been woken will take over, and may need this CPU to do so. */
	while (!embedded_is_polling(polling) && !polling->woke_embedded) {
		bool worked = poll_rings(server, false), again = true;

		if (worked && server_now(server) >= end)
			return true;
		server_unlock(server);
		if (worked)
			spin_succeeded(&server->spin);
		else
			again = spin_again(&server->spin);
		server_lock(server);
		if (!again)
			break;
	}
	return false;
}

uint64_t poll_on_thread(struct server *server)
{
	struct polling *polling = &server->polling;
	uint64_t deadline = 0;

	server_lock(server);
	review_standby(server);
	if (polling->wanted) {
		polling->wanted = false;
		polling->woke_embedded = false;
		if (spin_on_rings(server))
			polling->wanted = true;
		else if (embedded_is_polling(polling))
			poll_rings(server, false);
		else
			polling->wanted |= arm_rings(server);
	}
	if (polling->wanted)
		deadline = LOOP_NO_SLEEP;
	else if (polling->standing_by)
		deadline = polling->calls_since + STANDBY_PERIOD;
	server_unlock(server);
	return deadline;
}
