/* Adding a ring to a connection, hearing its doorbell, and closing it. */
#include "io/fd.h"
#include "server/conn/last_requests.h"
#include "server/ring/complete.h"
#include "server/ring/park.h"
#include "server/ring/undo.h"
#include "server/sched/lock.h"
#include "server/sched/poll.h"

static bool try_close(struct server_ring *ring);

/* The doorbell stays hung up, so this is called in each turn of the loop until the ring is gone. */
static void on_hang_up(struct server_ring *ring)
{
	struct server *server = ring->server;
	uint32_t entries = ring->entries;

	if (server->entries_unmapped < ENTRIES_PER_TURN && try_close(ring))
		server->entries_unmapped += entries;
}

static void on_doorbell(struct watch *watch)
{
	struct server_ring *ring = container_of(watch, struct server_ring, doorbell);
	int rings = doorbell_drain(watch->fd);

	if (rings < 0) {
		on_hang_up(ring);
		return;
	}
	server_lock(ring->server);
	ring->doorbells += rings;
	if (!ring->stopped)
		poll_ring_rang(ring);
	server_unlock(ring->server);
}

static int ring_register(struct server_ring *ring)
{
	struct server *server = ring->server;
	struct conn *conn = ring->conn;
	int ret;

	server_lock(server);
	if (conn->closed)
		ret = fail(-ECONNRESET, "the server has closed this connection");
	else if (conn->nr_rings == STAGE_MAX_RINGS)
		ret = fail(-E2BIG, "a context is limited to %d rings (STAGE_MAX_RINGS)",
			   STAGE_MAX_RINGS);
	else
		ret = id_table_reserve(&server->rings, 1);
	if (!ret) {
		ring->id = id_table_add(&server->rings, ring);
		list_add_tail(&conn->rings, &ring->conn_link);
		conn->nr_rings++;
	}
	server_unlock(server);
	return ret;
}

int server_open_ring(struct conn *conn, uint32_t entries, struct server_ring **ringp,
		     struct ring_grant *grant)
{
	struct server_ring *ring;
	int fd = ring_create(conn, entries, &ring, grant), ret = 0;

	if (fd < 0)
		return fd;
	ring->doorbell.ready = on_doorbell;
	/* An embedded client calls the server directly, and rings no doorbell. */
	if (!conn_is_embedded(conn))
		ret = loop_add(conn->server->loop, &ring->doorbell);
	ret = ret ?: ring_register(ring);
	if (ret) {
		loop_del(conn->server->loop, &ring->doorbell);
		fd_close(grant->doorbell);
		fd_close(fd);
		ring_unref(ring);
		return ret;
	}
	grant->layout.id = ring->id;
	*ringp = ring;
	return fd;
}

/* False until its last requests and its chores are done. */
static bool try_close(struct server_ring *ring)
{
	struct server *server = ring->server;

	server_lock(server);
	if (!ring->stopped && load_relaxed(&ring->mem.claims->serve_at_end) &&
	    !last_requests_serve(ring->conn)) {
		server_unlock(server);
		return false;
	}
	if (!ring->stopped)
		undo_at_end(ring);
	ring_stop(ring);
	if (ring_is_ending(ring)) {
		server_unlock(server);
		return false;
	}
	chore_del(&ring->chore);
	/* A put may have been admitted, and offloaded, since the ring stopped. */
	cq_discard_backlog(ring);
	list_del(&ring->conn_link);
	ring->conn->nr_rings--;
	server_unlock(server);
	loop_del(server->loop, &ring->doorbell);
	ring_unref(ring);
	return true;
}

void server_close_ring(struct server_ring *ring)
{
	struct server *server = ring->server;

	while (!try_close(ring))
		server_help(server);
}
