/* A client's connection, and all that the server holds on its behalf. */
#ifndef SERVER_CONN_CONN_H
#define SERVER_CONN_CONN_H

#include "io/socket.h"
#include "server/state.h"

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
	struct watch messages, death; /* the host has neither */
	uint64_t seen_alive;
	/* A closed connection serves nothing, but its references last until it hangs up. */
	bool closed;

	struct shm shm;
	struct ctx_mem *mem; /* NULL until the handshake */
	struct id_table refs;
	uint64_t ref_bytes;  /* of the host's pool */
	struct hash exports; /* segments of device memory */

	struct list rings;
	unsigned int nr_rings;
	struct id_table handles;
	uint32_t handle_serial;
	struct list leases;

	uint64_t stocked; /* a bit for each shelf with a depth */
	uint64_t misses;
	struct shelf shelves[STAGE_NR_SHELVES];
};

/* Its guests count as the host, since they call in too. */
static inline bool conn_is_embedded(const struct conn *conn)
{
	return conn->messages.fd < 0;
}

/* conn.c. These three take the lock themselves. The connection owns the socket and the pidfd. */
int conn_new(struct server *server, int sock, const struct peer *peer, struct conn **connp);
/* Returns the descriptor of the connection's shared memory, for the caller to close. */
int conn_share_memory(struct conn *conn);
void conn_free(struct conn *conn);

/* Stops its rings and gives back its leases. Unless @orderly, its watched writers have died. */
void conn_close(struct conn *conn, bool orderly);
/* For a client that broke the protocol. It is closed when the lock is given up. */
void conn_break(struct conn *conn);
/* Looks, if there is cause to, for a death that the server's thread has not handled yet. */
bool conn_died(struct conn *conn, bool asleep);

/* control.c: the messages on the socket. For the server's thread, without the lock. */
int control_start(struct conn *conn);
/* Answers with @res and, if that is an error, with this thread's message. */
int control_reply(int sock, int res, struct stage_reply *reply, const int *fds);

/* refs.c */
int refs_reserve(struct conn *conn, unsigned int nr);
/* Needs a reservation, and takes over a reference of the caller's. */
uint32_t ref_grant(struct conn *conn, struct buffer *buffer);
/* False if the client holds no such reference. */
bool ref_drop(struct conn *conn, uint32_t ref);
void refs_collect_released(struct conn *conn);
void refs_drop_all(struct conn *conn);

/* shelf.c */
void shelves_note_miss(struct conn *conn, uint64_t size);
void shelves_restock(struct conn *conn);
void shelves_take_back(struct conn *conn);
void shelves_take_back_idle(struct conn *conn);

struct shelved {
	uint64_t bytes, buffers;
};
struct shelved shelves_count(const struct conn *conn);

/* memory.c: the pool, with all that is tried before memory is refused. */
/* Gives one reference. 0 or -ENOMEM. */
int memory_alloc(struct server *server, uint64_t size, struct buffer **bufferp);
int memory_charge_slowly(struct server *server, uint64_t size);
void memory_serve_waiters(struct server *server);
/* Collects a client's releases and, while anyone waits for memory, asks to hear of its next. */
void memory_watch_releases(struct conn *conn);

static inline int memory_charge(struct server *server, uint64_t size)
{
	return likely(pool_charge(&server->pool, size)) ? 0 : memory_charge_slowly(server, size);
}

#endif
