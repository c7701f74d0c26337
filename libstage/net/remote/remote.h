/*
 * The transport to a server on another host. It stands where the server would: at the far side of
 * rings and of a pool, both in this process.
 *
 * A thread that submits turns its SQEs into messages there and then, and allocations are answered
 * on the spot. One thread for each context does the rest: it alone uses the link, and it posts the
 * results. The lock is never held across a call to UCX.
 */
#ifndef NET_REMOTE_REMOTE_H
#define NET_REMOTE_REMOTE_H

#include "net/remote/local_pool.h"
#include "net/wire/link.h"

struct remote_ring {
	uint32_t id; /* on the wire */
	struct ring_mem mem;
	struct arg_fifo cq_args;
	uint32_t sq_head, cq_tail;
	uint32_t awaited;    /* results that the server owes */
	struct list backlog; /* results that wait for room */
	struct list dirty;   /* on the remote's list, until it is published */
	int doorbell;
	struct message *opened; /* the server's answer, until the opener takes it */
	bool opening;

	/* Only a blocking call allocates, so a ring has one such request at most. */
	struct stage_sqe alloc;
	struct list waits_for_memory;

	_Alignas(16) char memory[];
};

struct remote {
	struct stage_ctx *ctx;
	pthread_t thread;
	struct watch wakeup;

	/* The thread's own. */
	struct link link;
	struct list receiving; /* messages whose payloads are arriving, and all behind them */
	uint64_t next_aging;

	pthread_mutex_t lock;
	pthread_cond_t answered;
	struct local_pool pool;
	struct id_table rings;
	struct list outbox, dirty, memory_waiters;
	bool asleep; /* the thread must be woken to see a change */
	bool closing, ended;
	bool lost_a_message; /* for lack of memory, which ends the link */
};

/* remote.c. The first gives up the lock, and wakes the thread if it has something to do. */
void remote_unlock(struct remote *remote, bool wake);
/* A NULL @message means that there was no memory for it. */
void remote_queue(struct remote *remote, struct message *message);
/* Releases the buffers of a request. */
void remote_free_request(struct message *message);

/* remote_ring.c: members of struct transport. */
int remote_open_ring(struct stage_ring *client, uint32_t entries);
void remote_close_ring(struct stage_ring *client);
void remote_kick(struct stage_ring *client);

/* The rest are called with the lock. This one takes over a result, or ENTRY_RING_OPENED. */
int remote_deliver(struct remote *remote, struct message *message);
void remote_publish(struct remote *remote);
/* Returns the next deadline among them. */
uint64_t remote_serve_memory_waiters(struct remote *remote);
/* Ends every wait. What has been delivered can still be read. */
void remote_hang_up_rings(struct remote *remote);

#endif
