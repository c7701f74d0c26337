#pragma once

#include "server/ring/ring.h"

/* Stops its rings and gives back its leases. Unless @orderly, its watched writers have died. */
void conn_close(struct conn *conn, bool orderly);
/* Offers a slice of its leases again. True if that was all. */
bool conn_nack_slice(struct conn *conn);
/* Checks for a death that the server's thread has not handled yet, unless just seen alive. */
bool conn_died(struct conn *conn, bool asleep);

/* A pop should not go to a process that is already dead: not every client lets it be undone. */
static inline bool popper_is_gone(struct server_ring *ring)
{
	struct conn *conn = ring->conn;

	return !conn_is_embedded(conn) &&
	       (ring->server->now_is_stale || conn->seen_alive != server_now(ring->server)) &&
	       conn_died(conn, load_relaxed(&ring->mem.header->client_asleep));
}
