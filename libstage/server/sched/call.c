/* Running an embedded client's requests on its own thread. */
#include "server/sched/call.h"
#include "server/ring/submit.h"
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
	server_lock(ring->server);
	offer_note_runner(ring);
	ring_serve(ring, UINT32_MAX, false);
	server_end_call(ring->server);
}
