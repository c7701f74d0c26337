/* A connection's life. */
#include "server/conn/conn.h"

#include "io/barrier.h"
#include "io/fd.h"
#include "server/gpu/gpu.h"

/* No process ends, and is seen to have ended, this soon after it last submitted. */
#define SURELY_ALIVE (100 * USEC)

int conn_new(struct server *server, int sock, const struct peer *peer, struct conn **connp)
{
	struct conn *conn = calloc(1, sizeof(*conn));

	if (!conn)
		return fail_nomem();
	conn->server = server;
	conn->peer = *peer;
	conn->messages.fd = sock;
	list_init(&conn->broken_link);
	list_init(&conn->rings);
	list_init(&conn->leases);
	hash_init(&conn->exports);

	server_lock(server);
	list_add_tail(&server->conns, &conn->link);
	store_relaxed(&server->nr_conns, server->nr_conns + 1);
	conn->serial = ++server->last_conn_serial;
	server_unlock(server);
	*connp = conn;
	return 0;
}

int conn_share_memory(struct conn *conn)
{
	int fd = shm_create(&conn->shm, "libstage-context", sizeof(*conn->mem));

	if (fd < 0)
		return fd;
	server_lock(conn->server);
	conn->mem = (void *)conn->shm.base;
	memory_watch_releases(conn);
	server_unlock(conn->server);
	return fd;
}

void conn_close(struct conn *conn, bool orderly)
{
	struct server_ring *ring;
	struct map_lease *lease;

	if (conn->closed)
		return;
	conn->closed = true;
	/* All at once, so that nothing set free by what follows is delivered to this client. */
	list_for_each(ring, &conn->rings, conn_link)
		ring->stopped = true;
	list_for_each(ring, &conn->rings, conn_link)
		ring_stop(ring);
	while ((lease = list_first(&conn->leases, struct map_lease, by_holder)))
		map_nack(lease);
	handles_close_all(conn, orderly);
	shelves_take_back(conn);
}

void conn_break(struct conn *conn)
{
	if (!conn->closed && list_empty(&conn->broken_link))
		list_add_tail(&conn->server->broken, &conn->broken_link);
}

bool conn_died(struct conn *conn, bool asleep)
{
	uint64_t now = server_now(conn->server);

	if (now == conn->seen_alive || (!asleep && now - conn->seen_alive < SURELY_ALIVE))
		return false;
	if (peer_gone(&conn->peer, conn->messages.fd))
		return true;
	conn->seen_alive = now;
	return false;
}

void conn_free(struct conn *conn)
{
	struct server *server = conn->server;
	struct server_ring *ring, *next;

	server_lock(server);
	conn_close(conn, false);
	refs_drop_all(conn);
	segments_forget(conn);
	list_del(&conn->link);
	list_del(&conn->broken_link);
	store_relaxed(&server->nr_conns, server->nr_conns - 1);
	server_unlock(server);

	list_for_each_safe(ring, next, &conn->rings, conn_link)
		ring_close(ring);
	loop_del(server->loop, &conn->messages);
	loop_del(server->loop, &conn->death);
	socket_close(conn->messages.fd);
	fd_close(conn->peer.pidfd);
	shm_unmap(&conn->shm);
	id_table_destroy(&conn->refs);
	id_table_destroy(&conn->handles);
	free(conn);
}
