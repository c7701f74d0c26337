/*
 * Who serves the other processes' rings.
 *
 * A ring is armed or polled. The client of an armed ring sends a doorbell, which wakes the server's
 * thread. A ring is disarmed only by a thread that will look at it again, and that arms it and
 * looks once more before it stops. That is the server's thread or, saving the trip through a third
 * thread, one of the host's that is spinning for a completion.
 *
 * A busy host is back within microseconds, and arming the rings for each such absence would cost
 * its producers a system call for each batch. So while the host's visits are frequent the server's
 * thread stands by: the host leaves the rings disarmed, and the thread checks on a short timer
 * that the visits go on. A host that is about to sleep arms them regardless.
 *
 * Waking the server's thread so that it wakes the host would double the latency. So one sleeping
 * thread of the host, the listener, arms the rings with the host's bell, and wakes in its place.
 *
 * A signal handler can hold a thread of the host up at any of this. The server's thread notices a
 * ring that has waited for a whole tick, and takes over.
 */
#include "server/ring/ring.h"

/* Of one ring's requests, before the others have their turn. */
#define FAIR_SHARE 256

#define STANDBY_PERIOD (1000 * USEC)
/* The host counts as busy if on average it visits at least this often. */
#define BUSY_INTERVAL (250 * USEC)
/*
 * Parking a put and admitting it later costs three times what storing it does. So a busy host
 * leaves a batch for a full map in its ring, for up to this long, since it may be about to pop.
 */
#define LONGEST_DEFERRAL (2000 * USEC)
/* And however steadily the host pops, the cancels and deadlines behind those puts must be seen. */
#define LONGEST_LAP (10000 * USEC)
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

void poll_forget_ring(struct server_ring *ring)
{
	struct polling *polling = &ring->server->polling;

	if (list_empty(&ring->polled_link))
		return;
	list_del(&ring->polled_link);
	store_relaxed(&polling->nr_rings, polling->nr_rings - 1);
}

static bool is_overdue(const struct lap *lap, uint64_t now)
{
	return lap->left &&
	       (now - lap->moved >= LONGEST_DEFERRAL || now - lap->began >= LONGEST_LAP);
}

static void advance_lap(struct lap *lap, uint32_t started, uint32_t left, uint64_t now)
{
	if (started >= lap->left)
		*lap = (struct lap){ left, now, now };
	else if (started)
		*lap = (struct lap){ lap->left - started, lap->began, now };
}

/* True if it left requests behind. */
static bool serve_remote(struct server_ring *ring, bool may_defer)
{
	uint64_t now = server_now(ring->server);
	uint32_t head = ring->sq_head, left = 0;

	if (ring_has_work(ring)) {
		/* New work shows that its client was alive at the last look, but not since. */
		ring->conn->seen_alive = max_u64(ring->conn->seen_alive, ring->drained_at);
		left = ring_serve(ring, FAIR_SHARE, may_defer && !is_overdue(&ring->lap, now));
		advance_lap(&ring->lap, ring->sq_head - head, left, now);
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
	uint8_t sleeper = server->polling.listener ? STAGE_HOST_ASLEEP : SERVER_ASLEEP;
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

	polling->listener = NULL;
	store_relaxed(&polling->assistant, NULL);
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
			poll_forget_ring(ring);
	}
	if (neglected)
		take_over(server);
}

static void note_visit(struct polling *polling)
{
	polling->visits++;
	store_relaxed(&polling->host_awake, true);
}

void server_end_visit(struct server *server)
{
	store_relaxed(&server->host_calls, server->host_calls + 1);
	if (unlikely(load_relaxed(&server->offered)))
		offer_take(server);
	if (server->polling.nr_rings) {
		note_visit(&server->polling);
		if (server->polling.standing_by)
			poll_rings(server, true);
	}
	server_unlock(server);
}

void server_submit(struct server_ring *ring)
{
	server_lock(ring->server);
	offer_note_resident(ring);
	ring_serve(ring, UINT32_MAX, false);
	server_end_visit(ring->server);
}

void server_assist(struct server_ring *ring)
{
	struct server *server = ring->server;
	struct polling *polling = &server->polling;
	struct server_ring *assistant = load_relaxed(&polling->assistant);

	if (load_relaxed(&server->offered) && server_trylock(server)) {
		offer_take(server);
		server_unlock(server);
	}
	/* One assistant is enough, and more would only fight over the lock. */
	if (!load_relaxed(&polling->nr_rings) || (assistant && assistant != ring) ||
	    !server_trylock(server))
		return;
	if (!polling->assistant) {
		store_relaxed(&polling->assistant, ring);
		note_visit(polling);
	}
	if (polling->assistant == ring)
		poll_rings(server, false);
	server_unlock(server);
}

static void hand_back(struct server *server, bool to_sleep)
{
	struct polling *polling = &server->polling;

	if (to_sleep)
		store_relaxed(&polling->host_awake, false);
	if (!polling->assistant && (to_sleep || !polling->standing_by) && arm_rings(server)) {
		polling->wanted = true;
		server->wake_thread = true;
	}
}

static void stop_assisting(struct server_ring *ring)
{
	if (ring->server->polling.assistant == ring)
		store_relaxed(&ring->server->polling.assistant, NULL);
}

void server_leave(struct server_ring *ring, bool to_sleep)
{
	struct server *server = ring->server;
	struct polling *polling = &server->polling;

	/* Only the standby timer would make up for a stale host_awake, and it always does. */
	if (load_relaxed(&polling->assistant) != ring &&
	    !(to_sleep && load_relaxed(&polling->host_awake)))
		return;
	server_lock(server);
	stop_assisting(ring);
	hand_back(server, to_sleep);
	server_unlock(server);
}

int server_listen(struct server_ring *ring)
{
	struct server *server = ring->server;
	struct polling *polling = &server->polling;
	bool listens;

	if (!load_relaxed(&polling->nr_rings))
		return -1;
	server_lock(server);
	stop_assisting(ring);
	listens = !polling->listener && !polling->assistant;
	if (listens) {
		polling->listener = ring;
		/* Before the rings are armed, or this could swallow the byte that they ask for. */
		doorbell_drain(server->host_bell[0]);
	}
	hand_back(server, true);
	server_unlock(server);
	return listens ? server->host_bell[0] : -1;
}

void server_end_listening(struct server_ring *ring)
{
	struct server *server = ring->server;
	struct polling *polling = &server->polling;
	uint32_t tail;

	server_lock(server);
	tail = ring->cq_tail;
	if (polling->listener == ring)
		polling->listener = NULL;
	note_visit(polling);
	/* Traffic that is not for this thread is the server's thread's, which will spin on it. */
	if (poll_rings(server, false) && ring->cq_tail == tail) {
		polling->wanted = true;
		server->wake_thread = true;
	}
	hand_back(server, false);
	server_unlock(server);
}

static bool host_is_polling(const struct polling *polling)
{
	return polling->assistant || (polling->standing_by && polling->host_awake);
}

static void review_standby(struct server *server)
{
	struct polling *polling = &server->polling;
	uint64_t elapsed = server_now(server) - polling->visits_since;
	bool busy = polling->visits * BUSY_INTERVAL >= elapsed && !server->spin.disabled;

	if (elapsed < STANDBY_PERIOD)
		return;
	polling->wanted |= polling->standing_by && !busy;
	polling->standing_by = busy;
	polling->visits = 0;
	polling->visits_since = server_now(server);
}

/* Under the lock, which it drops between looks. True if it stopped only for lack of time. */
static bool spin_on_rings(struct server *server)
{
	struct polling *polling = &server->polling;
	uint64_t end = server_now(server) + POLL_SLICE;

	if (!spin_begin(&server->spin))
		return false;
	/* A host that has been woken will take over, and may need this CPU to do so. */
	while (!host_is_polling(polling) && !polling->woke_host) {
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
		polling->woke_host = false;
		if (spin_on_rings(server))
			polling->wanted = true;
		else if (host_is_polling(polling))
			poll_rings(server, false);
		else
			polling->wanted |= arm_rings(server);
	}
	if (polling->wanted)
		deadline = LOOP_NO_SLEEP;
	else if (polling->standing_by)
		deadline = polling->visits_since + STANDBY_PERIOD;
	server_unlock(server);
	return deadline;
}
