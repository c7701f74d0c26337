/* Ending a connection's service, and noticing that its client has died. */
#include "server/conn/close.h"
#include "map/image/image.h"
#include "server/conn/shelf.h"
#include "server/ring/park.h"
#include "server/ring/undo.h"
#include "server/snapshot/snapshots.h"

/* A client counts as alive for this long after it submitted: no death is noticed sooner. */
#define SURELY_ALIVE (100 * USEC)

static bool rings_have_chores(const struct conn *conn)
{
	const struct server_ring *ring;

	list_for_each(ring, &conn->rings, conn_link)
		if (ring_is_ending(ring))
			return true;
	return false;
}

bool conn_nack_slice(struct conn *conn)
{
	struct map_lease *lease;

	while ((lease = list_first(&conn->leases, struct map_lease, by_holder)) &&
	       slice_step(&conn->server->slice))
		(conn->server->snapshots->saves_soon ? map_release_lease : map_nack)(lease);
	return !lease;
}

static void finish_closing(struct chore *chore)
{
	struct conn *conn = container_of(chore, struct conn, closing);

	if (rings_have_chores(conn) || !conn_nack_slice(conn) || !handles_close_slice(conn)) {
		chore_add(conn->server, chore, finish_closing);
		return;
	}
	shelves_take_back(conn);
}

void conn_close(struct conn *conn, bool orderly)
{
	struct server_ring *ring;

	server_assert_locked(conn->server);
	if (conn->closed)
		return;
	conn->closed = true;
	/* Stop all its rings first, so that no key that is freed below goes to this client. */
	list_for_each(ring, &conn->rings, conn_link)
		ring->stopped = true;
	list_for_each(ring, &conn->rings, conn_link) {
		/* A client that is cut off, or outlives the server, may yet take its results. */
		if (!conn->broken && !conn->server->stopping)
			undo_at_end(ring);
		ring_stop(ring);
	}
	conn->orderly = orderly;
	finish_closing(&conn->closing);
}

bool conn_died(struct conn *conn, bool asleep)
{
	struct server *server = conn->server;
	uint64_t now;

	/* The lock's holder may have lost its CPU since, for long enough that the client died. */
	if (server->now_is_stale)
		server->now = max_u64(server->now, clock_now());
	server->now_is_stale = false;
	now = server_now(server);
	if (now == conn->seen_alive || (!asleep && now - conn->seen_alive < SURELY_ALIVE))
		return false;
	if (peer_gone(&conn->peer, conn->messages.fd))
		return true;
	conn->seen_alive = now;
	return false;
}
