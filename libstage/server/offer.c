/*
 * Keeping the engine on one processor while several of the host's threads submit batches.
 *
 * A batch is a few cache lines for each request, and the part of the map that it touches is several
 * times that. So a thread that is going to wait anyway offers its batch to the resident, the thread
 * that ran the last one, if that is likely to be back at once. An offer that nobody takes in time
 * is withdrawn, so no request depends on this.
 */
#include "server/ring.h"

/* For how long after its last batch the resident is expected back. */
#define ABSENCE (50 * USEC)

static bool is_batch(const struct server_ring *ring)
{
	const struct stage_ring_header *header = ring->mem.header;

	return load_relaxed(&header->sq_tail) - load_relaxed(&header->sq_head) >= MIN_BATCH;
}

void offer_note_resident(struct server_ring *ring)
{
	if (!is_batch(ring))
		return;
	store_relaxed(&ring->server->resident, pthread_self());
	store_relaxed(&ring->server->resident_seen, server_now(ring->server));
}

void offer_take(struct server *server)
{
	/* Acquires the batch. Its owner needs the lock for whatever it does next. */
	struct server_ring *ring = exchange(&server->offered, NULL);

	if (!ring)
		return;
	ring_serve(ring, UINT32_MAX, false);
	store_relaxed(&server->resident_seen, clock_now());
}

bool server_offer(struct server_ring *ring)
{
	struct server *server = ring->server;
	struct server_ring *expected = NULL;
	uint64_t until;

	if (!is_batch(ring) || server->spin.disabled ||
	    pthread_equal(load_relaxed(&server->resident), pthread_self()))
		return false;
	until = load_relaxed(&server->resident_seen) + ABSENCE;
	if (deadline_passed(until) || !compare_exchange(&server->offered, &expected, ring))
		return false;
	while (load_relaxed(&server->offered) == ring && !deadline_passed(until))
		cpu_relax();
	expected = ring;
	return !compare_exchange(&server->offered, &expected, NULL);
}
