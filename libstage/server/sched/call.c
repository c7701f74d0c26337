/* Running an embedded client's requests on its own thread. */
#include "server/sched/call.h"
#include "server/ring/submit.h"
#include "server/sched/chore.h"
#include "server/sched/lock.h"
#include "server/sched/offer.h"
#include "server/sched/poll.h"

static inline void end_call(struct server *server, bool polled, bool satisfied)
{
	store_relaxed(&server->embedded_calls, server->embedded_calls + 1);
	if (unlikely(load_relaxed(&server->offered)))
		offer_take(server);
	if (!polled && server->polling.nr_rings)
		poll_after_call(server, satisfied);
	server_unlock(server);
}

void server_end_call(struct server *server, bool satisfied)
{
	end_call(server, false, satisfied);
}

static inline void serve_all(struct server_ring *ring)
{
	struct server *server = ring->server;

	while (unlikely(ring_serve(ring, UINT32_MAX, false))) {
		/* The next request may be waiting for a busy map. */
		chores_run(server);
		server_end_call(server, false);
		server_lock(server);
	}
}

/* Whether the ring has nothing left to wait for, and its last request was a pop. Only a hint. */
static bool has_just_popped(const struct server_ring *ring)
{
	const struct stage_cqe *last = &ring->mem.cqes[(ring->cq_tail - 1) & ring->mem.mask];

	return ring->cq_tail == ring->sq_head && !last->res &&
	       (last->opcode == STAGE_OP_POP || last->opcode == STAGE_OP_POP_BATCH);
}

void server_submit(struct server_ring *ring)
{
	bool polled;

	server_lock(ring->server);
	offer_note_runner(ring);
	polled = poll_for_batch(ring);
	serve_all(ring);
	end_call(ring->server, polled, has_just_popped(ring));
}

/* Not counted as a call, since this thread would not be back to poll during a standby. */
void server_submit_polled(struct server_ring *ring, uint32_t sleeper)
{
	/* The sleeping poller will take all that has gathered by the time that it runs. */
	if (sleeper == STAGE_HOST_ASLEEP && doorbell_try(ring->server->poller_bell[1]))
		return;
	server_lock(ring->server);
	serve_all(ring);
	poll_ring_served(ring);
	server_unlock(ring->server);
}
