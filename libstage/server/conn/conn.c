/* A connection's life. */
#include "server/conn/conn.h"
#include "io/barrier.h"
#include "io/fd.h"
#include "server/conn/close.h"
#include "server/conn/heirs.h"
#include "server/conn/last_requests.h"
#include "server/conn/memory.h"
#include "server/conn/refs.h"
#include "server/gpu/segments.h"
#include "server/sched/lock.h"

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
	chore_init(&conn->closing);
	chore_init(&conn->releasing);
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
	/* An embedded client uses this mapping. For others, refs_reserve() extends it as needed. */
	size_t mapped = ctx_mem_size(conn_is_embedded(conn) ? STAGE_MAX_REFS : 0);
	int fd = shm_create_partly_mapped(&conn->shm, "libstage-context", sizeof(*conn->mem),
					  mapped);

	if (fd < 0)
		return fd;
	server_lock(conn->server);
	conn->mem = (void *)conn->shm.base;
	conn->greeted = true;
	conn->mem->header.memory_reserved = conn->server->turn.reserving;
	memory_watch_releases(conn);
	server_unlock(conn->server);
	return fd;
}

/* The server's thread frees those a few at a time, as their doorbells hang up. */
static bool has_large_rings(const struct conn *conn)
{
	const struct server_ring *ring;
	uint64_t entries = 0;

	list_for_each(ring, &conn->rings, conn_link)
		entries += ring->entries;
	return entries > ENTRIES_PER_TURN && !conn_is_embedded(conn) && !conn->server->stopping;
}

bool conn_try_free(struct conn *conn)
{
	struct server *server = conn->server;
	struct server_ring *ring, *next;

	server_lock(server);
	if (last_requests_serve(conn))
		conn_close(conn, conn->said_goodbye);
	if (!conn->closed || chore_is_due(&conn->closing) || has_large_rings(conn)) {
		server_unlock(server);
		return false;
	}
	heirs_bequeath(conn);
	refs_drop_all(conn);
	segments_forget(conn);
	list_del(&conn->link);
	list_del(&conn->broken_link);
	store_relaxed(&server->nr_conns, server->nr_conns - 1);
	server_unlock(server);

	list_for_each_safe(ring, next, &conn->rings, conn_link)
		server_close_ring(ring);
	loop_del(server->loop, &conn->messages);
	loop_del(server->loop, &conn->death);
	socket_close(conn->messages.fd);
	fd_close(conn->peer.pidfd);
	shm_unmap(&conn->shm);
	id_table_destroy(&conn->refs);
	id_table_destroy(&conn->handles);
	free(conn);
	return true;
}

void conn_free(struct conn *conn)
{
	struct server *server = conn->server;

	while (!conn_try_free(conn))
		server_help(server);
}
