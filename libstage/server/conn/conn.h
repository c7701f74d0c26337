/* A client's connection, and all that the server holds on its behalf. */
#pragma once

#include "io/socket.h"
#include "server/sched/chore.h"

/* The server's own record of a struct stage_shelf, which the client could overwrite. */
struct shelf {
	uint64_t size;
	uint32_t tail;
	uint32_t depth;	    /* how many buffers to keep there */
	uint32_t idle_head; /* at the last tick */
	uint64_t last_miss;
	uint32_t refs[STAGE_SHELF_SLOTS];
};

struct conn {
	struct server *server;
	struct list link, broken_link;
	uint64_t serial;
	struct peer peer;
	struct watch messages, death; /* an embedded client has neither */
	uint64_t seen_alive;
	/* A closed connection serves nothing, but its references last until it hangs up. */
	bool closed;
	bool greeted; /* it has @mem; for the server's thread to read without the lock */
	bool broken;  /* it is cut off, and its client may still be running */

	struct shm shm;
	struct ctx_mem *mem; /* NULL until the handshake. Moves with refs_reserve(). */
	struct id_table refs;
	uint64_t ref_bytes;  /* in CPU memory */
	struct hash exports; /* segments of device memory */

	uint64_t refused_in_turn, least_refused; /* see turn_refuses() */

	struct list rings;
	unsigned int nr_rings;
	struct id_table handles;
	uint32_t handle_serial;
	struct list leases;
	bool said_goodbye;
	bool orderly; /* how it was closed */
	struct chore closing, releasing;
	uint64_t next_closed;	/* where @closing goes on in @handles */
	uint32_t next_released; /* where @releasing goes on in the list of released references */

	bool reads_late_put; /* the records in hand name no buffers yet */
	struct waker *waker; /* of the network gateway's proxy */

	uint64_t stocked; /* a bit for each shelf with a depth */
	uint64_t misses;
	struct shelf shelves[STAGE_NR_SHELVES];
};

static inline bool conn_is_embedded(const struct conn *conn)
{
	return conn->messages.fd < 0;
}

/* These four take the lock themselves. The connection owns the socket and the pidfd. */
int conn_new(struct server *server, int sock, const struct peer *peer, struct conn **connp);
/* Returns the descriptor of the connection's shared memory, for the caller to close. */
int conn_share_memory(struct conn *conn);
void conn_free(struct conn *conn);
/* Frees it only if that takes no time. Its descriptors stay hung up, so the loop calls again. */
bool conn_try_free(struct conn *conn);

/* Marks a client that broke the protocol. It is closed when the lock is given up. */
static inline void conn_break(struct conn *conn)
{
	server_assert_locked(conn->server);
	conn->broken = true;
	if (!conn->closed && list_empty(&conn->broken_link))
		list_add_tail(&conn->server->broken, &conn->broken_link);
}
