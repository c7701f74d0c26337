/* Running an embedded client's requests on its own thread. */
#include "server/sched/call.h"
#include "server/ring/submit.h"
#include "server/sched/chore.h"
#include "server/sched/lock.h"
#include "server/sched/offer.h"
#include "server/sched/poll.h"

void server_end_call(struct server *server)
{
	store_relaxed(&server->embedded_calls, server->embedded_calls + 1);
	if (unlikely(load_relaxed(&server->offered)))
		offer_take(server);
	if (server->polling.nr_rings)
		poll_after_call(server);
	server_unlock(server);
}

void server_submit(struct server_ring *ring)
{
	struct server *server = ring->server;

	server_lock(server);
	offer_note_runner(ring);
	while (unlikely(ring_serve(ring, UINT32_MAX, false))) {
		/* The next request may be waiting for a busy map. */
		chores_run(server);
		server_end_call(server);
		server_lock(server);
	}
	server_end_call(server);
}
