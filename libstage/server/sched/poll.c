/*
 * Who serves the rings of other processes. docs/internals.md has the table of states.
 *
 * A ring is armed or polled. The client of an armed ring sends a doorbell when it submits. A thread
 * may disarm a ring only if it will look at it again, and it arms the ring and looks once more
 * before it stops. That thread is the server's or, to save the trip through a third thread, an
 * embedded client's that is waiting for a completion: the spinning poller.
 *
 * During standby the embedded clients leave the rings disarmed between their calls, and the
 * server's thread checks on a short timer that the calls go on. A busy client is back within
 * microseconds, and arming for each such gap would cost its producers a system call per batch.
 *
 * One embedded thread that is about to sleep, the sleeping poller, arms the rings with its own
 * bell. Waking the server's thread, so that it wakes this one, would double the latency.
 *
 * A signal handler can hold up either poller. The server's thread notices a ring that has waited
 * for a whole tick, and takes over.
 */
#include "server/sched/poll.h"
#include "server/ring/submit.h"
#include "server/sched/lock.h"
#include "server/sched/offer.h"
#include "server/sched/pairing.h"

/* How many of one ring's requests are started before the other rings have their turn. */
#define FAIR_SHARE 256

#define STANDBY_PERIOD (1000 * USEC)
/* Standby lasts while embedded clients call at least this often, on average. */
#define BUSY_INTERVAL (250 * USEC)
/* It begins after this many such calls, even in mid-period. */
#define EARLY_REVIEW 32
/*
 * During standby, a batch of puts for a full map stays in its ring for up to this long without
 * progress. A pop is likely to come, and parking a put costs three times what storing it does.
 */
#define MAX_DEFERRAL_STALL (2000 * USEC)
/* The limit even with progress, so that cancels and deadlines behind those puts are seen. */
#define MAX_DEFERRAL (10000 * USEC)
/*
 * During standby, posted puts gather in their rings for this many pops that find their keys, or
 * until the period ends. Each look takes the ring's tail out of its producer's cache.
 */
#define GATHERING_CALLS 256
/* How long the server's thread polls before it looks at its sockets and deadlines. */
#define POLL_SLICE (200 * USEC)

static void start_polling(struct server_ring *ring)
{
	struct polling *polling = &ring->server->polling;

	server_assert_locked(ring->server);
	ring->armed = 0;
	if (!list_empty(&ring->polled_link))
		return;
	list_add_tail(&polling->rings, &ring->polled_link);
	store_relaxed(&polling->nr_rings, polling->nr_rings + 1);
}

void poll_ring_rang(struct server_ring *ring)
{
	start_polling(ring);
	ring->server->polling.wanted = true;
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
	uint32_t share = slice_admits_requests(&ring->server->slice) ? FAIR_SHARE : 0;

	if (ring_has_work(ring)) {
		/* New work shows that its client was alive at the last look, but not since. */
		ring->conn->seen_alive = max_u64(ring->conn->seen_alive, ring->drained_at);
		left = ring_serve(ring, share,
				  may_defer && !deferral_is_overdue(&ring->deferral, now));
		advance_deferral(&ring->deferral, ring->sq_head - head, left, now);
	}
	if (!left)
		ring->drained_at = now;
	return left;
}

struct round {
	uint32_t started;
	bool left_over;
};

/* Gives each ring a turn, within one slice. Those that were served go last next time. */
static __hot_inline struct round serve_rings(struct server *server, bool disarm, bool may_defer)
{
	struct polling *polling = &server->polling;
	struct server_ring *ring,
		*next = list_first(&polling->rings, struct server_ring, polled_link);
	struct round round = { 0 };

	server_assert_locked(server);
	slice_begin(&server->slice);
	polling->calls_unpolled = 0;
	for (unsigned int nr = polling->nr_rings; nr; nr--) {
		uint32_t head;

		ring = next;
		next = list_next(&polling->rings, ring, polled_link);
		if (disarm && ring->armed) {
			store_relaxed(&ring->mem.header->server_asleep, 0);
			ring->armed = 0;
		}
		head = ring->sq_head;
		round.left_over |= serve_remote(ring, may_defer);
		if (ring->sq_head == head)
			continue;
		round.started += ring->sq_head - head;
		list_del(&ring->polled_link);
		list_add_tail(&polling->rings, &ring->polled_link);
	}
	return round;
}

/* Returns how many requests it started. */
static uint32_t poll_rings(struct server *server, bool may_defer)
{
	return serve_rings(server, true, may_defer).started;
}

/* True if more was submitted than one turn serves. No doorbell will come for that. */
static bool arm_rings(struct server *server)
{
	struct server_ring *ring;
	uint8_t sleeper = server->polling.sleeping_poller ? STAGE_HOST_ASLEEP : SERVER_ASLEEP;

	list_for_each(ring, &server->polling.rings, polled_link) {
		if (ring->armed != sleeper)
			store_relaxed(&ring->mem.header->server_asleep, sleeper);
		ring->armed = sleeper;
	}
	/* As announce_sleep(), with one barrier for all the rings. */
	full_barrier();
	return serve_rings(server, false, false).left_over;
}

static void take_over(struct server *server)
{
	struct polling *polling = &server->polling;

	polling->sleeping_poller = NULL;
	store_relaxed(&polling->spinning_poller, NULL);
	/* Disarm now, or the next sleeping poller would think that rings which rang are armed. */
	poll_rings(server, false);
	polling->wanted = true;
	server->wake_thread = true;
}

void poll_tick(struct server *server)
{
	struct server_ring *ring, *next;
	bool neglected = false;

	server_assert_locked(server);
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

static void review_standby(struct server *server)
{
	struct polling *polling = &server->polling;
	uint64_t elapsed = server_now(server) - polling->calls_since;
	bool busy = polling->calls * BUSY_INTERVAL >= elapsed && !server->spin.disabled;

	if (elapsed < STANDBY_PERIOD && (polling->standing_by || polling->calls < EARLY_REVIEW))
		return;
	polling->wanted |= polling->standing_by && !busy;
	polling->standing_by = busy;
	polling->calls = 0;
	polling->calls_since = server_now(server);
	polling->calls_unpolled = GATHERING_CALLS;
}

/* The server's thread reviews only when something wakes it, and it has to time a standby. */
static __noinline void consider_standby(struct server *server)
{
	review_standby(server);
	server->wake_thread |= server->polling.standing_by;
}

/* Whether a ring has to be disarmed, or has requests that somebody is waiting for. */
static bool any_ring_is_urgent(const struct polling *polling)
{
	const struct server_ring *ring;

	list_for_each(ring, &polling->rings, polled_link)
		if (ring->armed || (!ring->posts && ring_has_work(ring)))
			return true;
	return false;
}

void poll_after_call(struct server *server, bool satisfied)
{
	struct polling *polling = &server->polling;

	note_call(polling);
	if (!polling->standing_by && polling->calls % EARLY_REVIEW == 0)
		consider_standby(server);
	if (polling->standing_by && (!satisfied || ++polling->calls_unpolled > GATHERING_CALLS ||
				     any_ring_is_urgent(polling)))
		poll_rings(server, true);
}

bool poll_for_batch(struct server_ring *ring)
{
	struct polling *polling = &ring->server->polling;
	struct pairing pairing;
	uint32_t head;

	if (!polling->standing_by || !polling->nr_rings || !pairing_begin(&pairing, ring))
		return false;
	note_call(polling);
	ring->holds_pops = true;
	ring_serve(ring, UINT32_MAX, false);
	ring->holds_pops = false;

	head = ring->sq_head;
	polling->pairing = pairing;
	poll_rings(ring->server, true);
	polling->pairing.named = NULL;
	ring->submitted += ring->sq_head - head;
	store_relaxed(&ring->mem.claims->sq_claimed, ring->sq_head);
	return true;
}

bool poll_for_pop(struct server *server)
{
	return server->polling.standing_by && poll_rings(server, true);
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
	/* One spinning poller is enough: more would only fight over the lock. */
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

	/* Read without the lock. If embedded_awake is stale, the standby timer makes up for it. */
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
		/* Drain before arming the rings, or this could swallow a byte sent for new work. */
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
	/* If the work was not for this thread, wake the server's thread to poll for more. */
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

void poll_ring_served(struct server_ring *ring)
{
	if (ring->stopped)
		return;
	start_polling(ring);
	if (embedded_is_polling(&ring->server->polling))
		return;
	ring->armed = SERVER_ASLEEP;
	store_relaxed(&ring->mem.header->server_asleep, SERVER_ASLEEP);
}

/* Under the lock, which it drops between looks. True if it stopped only for lack of time. */
static bool spin_on_rings(struct server *server)
{
	struct polling *polling = &server->polling;
	uint64_t end = server_now(server) + POLL_SLICE;

	if (!list_empty(&server->chores) || !spin_begin(&server->spin))
		return false;
	/* Stop once an embedded thread has been woken: it takes over, and may need this CPU. */
	while (!embedded_is_polling(polling) && !polling->woke_embedded &&
	       list_empty(&server->chores)) {
		uint32_t started = poll_rings(server, false);
		bool again;

		if (started && server_now(server) >= end)
			return true;
		/* A spin seldom reads the clock, and each look may have waited out a long hold. */
		if (server_now(server) >= end + 2 * POLL_SLICE)
			break;
		server_unlock(server);
		again = started ? spin_succeeded(&server->spin, started) :
				  spin_again(&server->spin);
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
