/*
 * The transport to a server on another host. It plays the server's part for the client's rings and
 * for a pool, all of which are in this process.
 *
 * A submitting thread turns its own SQEs into messages, and answers allocations itself. One thread
 * for each context does the rest: only that thread uses the link, and it posts the results. The
 * lock is never held across a call to the link's carrier.
 */
#pragma once

#include "net/remote/local_pool.h"
#include "net/wire/link.h"

struct remote_ring {
	uint32_t id; /* on the wire */
	struct ring_mem mem;
	struct arg_fifo cq_args;
	uint32_t sq_head, cq_tail;
	uint32_t awaited;    /* requests sent and not yet answered */
	struct list backlog; /* results that wait for room */
	struct list dirty;   /* on the remote's list while there is anything to publish */
	int doorbell;
	struct message *opened; /* the server's answer, until the opener takes it */
	bool opening;
	bool abandoned; /* by the client, so it closes with the server's last answer */

	/* See give_up.c. */
	uint32_t *origins; /* for each slot of the CQ, the index of that completion on the server */
	struct list give_ups, undoing;

	/* The allocation that waits for memory. Only blocking calls allocate, so one is enough. */
	struct stage_sqe alloc;
	struct list waits_for_memory;

	_Alignas(16) char memory[];
};

struct remote {
	struct stage_ctx *ctx;
	pthread_t thread;
	struct watch wakeup;

	/* Used only by the context's thread. */
	struct link link;
	struct list receiving; /* results, in order, until their payloads have arrived */
	uint64_t next_aging;

	pthread_mutex_t lock;
	struct local_pool pool;
	struct id_table rings;
	struct list outbox, dirty, memory_waiters;
	bool asleep; /* the thread must be woken to see a change */
	bool closing, ended;
	uint64_t close_by;   /* when to hang up on a server that has not answered the goodbye */
	bool lost_a_message; /* for lack of memory, which ends the link */
};

/* remote.c. Unlocks, and wakes the context's thread if @wake is set or messages are queued. */
void remote_unlock(struct remote *remote, bool wake);
/* Queues @message for sending. NULL stands for a failed allocation, and ends the link. */
void remote_queue(struct remote *remote, struct message *message);
/* Frees a request, and drops its references to buffers. */
void remote_free_request(struct message *message);

/* ring.c: members of struct transport. */
int remote_open_ring(struct stage_ring *client, uint32_t entries, struct patience patience);
void remote_close_ring(struct stage_ring *client);
void remote_kick(struct stage_ring *client);

/* The rest need the lock. remote_deliver() takes over a result or an ENTRY_RING_OPENED. */
int remote_deliver(struct remote *remote, struct message *message);
void remote_publish(struct remote *remote);
/* Queues a result for the client. NULL stands for a failed allocation, and ends the link. */
void remote_complete(struct remote *remote, struct remote_ring *ring, struct message *result);
/* Queues a request for the server. */
int remote_forward(struct remote *remote, struct remote_ring *ring, const struct stage_sqe *sqe,
		   const void *args);
/* give_up.c. Undoes what @cancel names, now and until it is answered. */
int remote_give_up(struct remote *remote, struct remote_ring *ring, const struct stage_sqe *cancel);
/* True if it has taken over a result that the client must not see. */
bool remote_intercept(struct remote *remote, struct remote_ring *ring, struct message *result);
/* Retries the allocations that wait for memory. Returns the earliest deadline that is left. */
uint64_t remote_serve_memory_waiters(struct remote *remote);
/* Wakes all waiters for good. Results that were delivered can still be read. */
void remote_hang_up_rings(struct remote *remote);
