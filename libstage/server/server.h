/*
 * The server, as its embedded clients see it: the contexts in its own process.
 *
 * An embedded client is like any other, with one difference: where another would send a message or
 * ring a doorbell, it calls the server and does the work on its own thread. The owner is the one
 * that started the server. A proxy is one that acts for a process elsewhere.
 */
#pragma once

#include <stage/device.h>
#include <stage/tensor.h>

#include "io/ctx_mem.h"
#include "io/endpoint.h"

struct conn;
struct peer;
struct server;
struct server_ring;
struct shm;

/* Another task of the server's cluster. */
struct cluster_task {
	struct stage_device_name name; /* sets the job, the replica and the task */
	char endpoint[STAGE_MAX_ENDPOINT + 1];
};

struct server_config {
	const struct endpoint *endpoint;
	const struct stage_open_opts *opts;
	int io; /* for loop_new() */
	const struct cluster_task *tasks;
	size_t nr_tasks;
};

/* The memory that an embedded client shares with the server. It lasts until server_free_conn(). */
struct embedded_memory {
	struct shm *pool;
	int pool_fd;
	struct ctx_mem *ctx;
	struct conn *conn;
};

/* In op/opdef.c: the STAGE_FEAT_* bits, and whether stage_map_control() takes @opcode. */
uint32_t server_features(void);
bool op_is_control(unsigned int opcode);

int server_start(const struct server_config *config, struct embedded_memory *memory);
/*
 * Ends a connection: unless @orderly, its watched writers have died. The owner's, once it has
 * closed its rings, takes the whole server with it. For a proxy's, only the first call counts.
 */
void server_hang_up(struct conn *conn, bool orderly);
/* Whether another process had a buffer when the owner hung up. */
bool server_left_buffers(const struct server *server);
void server_free_conn(struct conn *conn);
/* Waits until the results that have left their maps are in their rings, or no longer move. */
void server_deliver_backlog(struct server *server);
/* Takes a duplicate of @sock, as a connection that needs no vetting. */
int server_adopt(struct server *server, int sock);

/* Queues a STAGE_MSG_SAVE or a STAGE_MSG_RESTORE on a duplicate of @file. Returns the channel. */
int server_begin_snapshot(struct server *server, enum stage_msg_type type, int file);

/* What a new ring's client needs. It owns @doorbell; the memory lasts until the ring closes. */
struct ring_grant {
	struct stage_ring_layout layout;
	char *base;
	int doorbell;
};

/* Returns the descriptor of the ring's memory, for the caller to close. */
int server_open_ring(struct conn *conn, uint32_t entries, struct server_ring **ringp,
		     struct ring_grant *grant);
void server_close_ring(struct server_ring *ring);
/* Starts all that the ring has submitted. */
void server_submit(struct server_ring *ring);
/* The doorbell of an embedded ring that is polled like another process's, for its @sleeper. */
void server_submit_polled(struct server_ring *ring, uint32_t sleeper);
/* For a caller that is about to wait: true if another thread has run server_submit() for it. */
bool server_offer(struct server_ring *ring);

/*
 * A blocking put or pop of a whole, small tuple needs no ring if it can end at once. These return
 * false or NULL, with nothing changed, for any other. A NULL key, or @any_key, lets the map pick.
 */
bool server_put_now(struct conn *conn, uint32_t handle, bool any_key, int64_t *key,
		    const void *records, uint32_t len);
/* Copies records that carry their payloads, @len bytes in all. NULL without memory. */
typedef struct stage_tuple *tuple_maker(int64_t key,
					const struct stage_tensor_record *const *records,
					unsigned int nr, uint32_t len,
					const struct stage_receipt_record *receipt);
struct stage_tuple *server_pop_now(struct conn *conn, uint32_t handle, const int64_t *key,
				   tuple_maker *make);
struct stage_tuple *server_pop_for_group_now(struct conn *conn, uint32_t handle, uint8_t group,
					     const int64_t *key, tuple_maker *make);

/*
 * While a thread spins for a completion on @ring, it calls server_poll_others() to serve the other
 * processes, and server_stop_polling() when it stops.
 */
void server_poll_others(struct server_ring *ring);
void server_stop_polling(struct server_ring *ring, bool to_sleep);
/*
 * Makes a thread that is about to sleep the sleeping poller. Returns -1, or a doorbell that the
 * sleep must watch too. Then the thread calls server_end_poll_asleep() as soon as it wakes, for
 * whatever reason.
 */
int server_poll_asleep(struct server_ring *ring);
void server_end_poll_asleep(struct server_ring *ring);

/* What STAGE_MSG_WAKE does, for an embedded client. */
void server_wake_for_release(struct conn *conn);
struct server *server_of(const struct conn *conn);

/* Connects the owner or a proxy. All proxies are freed before the owner is. */
int server_connect_embedded(struct server *server, const struct peer *peer,
			    struct embedded_memory *memory);
/* Counts a client that a gateway turned away or, if it had been @admitted, cut off. */
void server_count_refusal(struct server *server, bool admitted);
