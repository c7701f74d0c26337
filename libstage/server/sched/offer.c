/*
 * Keeping the engine on one processor while several embedded threads submit batches.
 *
 * A batch is a few cache lines for each request, and the part of the map that it touches is several
 * times that. So a thread that is going to wait anyway offers its batch to the last runner, the
 * thread that ran the previous batch, if that is likely to be back at once. An offer that nobody
 * takes in time is withdrawn, so no request depends on this.
 */
#include "server/sched/offer.h"
#include "server/ring/submit.h"

/* For how long after its batch the last runner may still be spinning for the next. */
#define RUNNER_LINGERS (300 * USEC)
/* How long an offer stands: longer than the last runner takes over a batch. */
#define OFFER_TIME (80 * USEC)
/* How many offers are skipped after one was withdrawn, since that wait was wasted. */
#define SKIPPED_OFFERS 16

static uint32_t in_flight(const struct server_ring *ring)
{
	const struct stage_ring_header *header = ring->mem.header;

	return load_relaxed(&header->sq_tail) - load_relaxed(&header->cq_head);
}

/* Counts the requests in flight and not the batch, which can be small in a busy stream too. */
static bool is_streaming(const struct server_ring *ring)
{
	return in_flight(ring) >= MIN_BATCH;
}

void offer_note_runner(struct server_ring *ring)
{
	if (!is_streaming(ring))
		return;
	store_relaxed(&ring->server->last_runner, pthread_self());
	store_relaxed(&ring->server->last_runner_seen, server_now(ring->server));
}

/* The owner of an offered batch has gone on to wait, and will not start what is left of it. */
static void serve_offered(struct chore *chore)
{
	struct server_ring *ring = container_of(chore, struct server_ring, chore);

	if (ring_serve(ring, UINT32_MAX, false))
		chore_add(ring->server, chore, serve_offered);
}

void offer_take(struct server *server)
{
	/* Acquires the batch. Its owner needs the lock for whatever it does next. */
	struct server_ring *ring = exchange(&server->offered, NULL);

	server_assert_locked(server);
	if (!ring)
		return;
	slice_begin(&server->slice);
	serve_offered(&ring->chore);
	store_relaxed(&server->last_runner_seen, clock_now());
}

bool server_offer(struct server_ring *ring)
{
	struct server *server = ring->server;
	struct server_ring *expected = NULL;
	uint64_t now;

	if (!is_streaming(ring) || in_flight(ring) > SLICE_STEPS / 2 || server->spin.disabled ||
	    pthread_equal(load_relaxed(&server->last_runner), pthread_self()))
		return false;
	if (ring->offers_to_skip) {
		ring->offers_to_skip--;
		return false;
	}
	now = clock_now();
	if (now > load_relaxed(&server->last_runner_seen) + RUNNER_LINGERS ||
	    !compare_exchange(&server->offered, &expected, ring))
		return false;
	while (load_relaxed(&server->offered) == ring && !deadline_passed(now + OFFER_TIME))
		cpu_relax();
	expected = ring;
	if (!compare_exchange(&server->offered, &expected, NULL))
		return true;
	ring->offers_to_skip = SKIPPED_OFFERS;
	return false;
}
