/* The requests that a client left in its rings, because it could not wait for a silent server. */
#include "server/conn/last_requests.h"

#include "server/handle.h"
#include "server/op/opdef.h"
#include "server/ring/submit.h"

static bool serve(struct server_ring *ring)
{
	const struct request *put;

	if (ring_serve(ring, ring->mem.mask + 1, false))
		return false;
	put = oldest_posted(ring);
	return !put || (!named_map_is_held(put->handle->named) && admit_posted(put->handle));
}

bool last_requests_serve(struct conn *conn)
{
	struct server_ring *ring;
	bool done = true;

	server_assert_locked(conn->server);
	list_for_each(ring, &conn->rings, conn_link)
		if (!ring->stopped && !conn->broken &&
		    load_relaxed(&ring->mem.claims->serve_at_end))
			done &= serve(ring);
	return done;
}
