/*
 * The transport to a server on another host, and to any server that is to be reconnected to. It
 * plays the server's part for the client's rings and for a pool, all of which are in this process.
 *
 * A submitting thread turns its own SQEs into messages, and answers allocations itself. One thread
 * for each context does the rest: only that thread uses the route to the server, and it posts the
 * results. The lock is never held across a call that could wait.
 */
#pragma once

#include "io/wait/loop.h"
#include "net/address.h"
#include "net/remote/journal.h"
#include "net/remote/local_pool.h"

/*
 * How messages reach the server. Only connect() is ever called by another thread, the first time.
 */
struct route {
	/* Sets the remote's @way, from the options of stage_open(). */
	int (*prepare)(struct remote *remote, const char *url, const struct stage_open_opts *opts);
	/* Also sets the remote's @features. */
	int (*connect)(struct remote *remote, struct wait_limits limits);
	/* Returns once the connection has ended, with the reason as this thread's message. */
	void (*serve)(struct remote *remote);
	/* Harmless if it is not connected. */
	void (*hang_up)(struct remote *remote);
	void (*free)(struct remote *remote);
};

extern const struct route by_link, by_socket;

struct remote_ring {
	uint32_t id; /* on the wire */
	struct ring_mem mem;
	struct arg_fifo cq_args;
	uint32_t sq_head, cq_tail;
	uint32_t awaited;    /* requests sent and not yet answered */
	struct list backlog; /* results that wait for room */
	struct list dirty;   /* on the remote's list while there is anything to publish */
	int doorbell;
	struct message *opened;	  /* the server's answer, until the opener takes it */
	uint32_t entries, serial; /* of its opening */
	bool opening;
	bool asked;	/* its opener is waiting for the answer */
	bool abandoned; /* by the client, so it closes with the server's last answer */
	bool unclaimed; /* its opener gave up, so it is abandoned and as good as new */
	bool has_debts; /* other than returns; stays set until nothing is awaited */

	uint32_t arrived;     /* results, if the server wants them acknowledged */
	struct list owes_ack; /* on the remote's list */

	/* See give_up.c. */
	struct origin *origins; /* for each slot of the CQ */
	struct list give_ups, undoing;

	/* The allocation that waits for memory. Only blocking calls allocate, so one is enough. */
	struct stage_sqe alloc;
	struct list waits_for_memory;

	_Alignas(16) char memory[];
};

/* See debts.c. */
struct debts {
	uint32_t nr_returns;
	uint64_t until; /* when to stop waiting for the server's next answer */
	bool holds_exit;
	bool lingers;
};

struct remote {
	struct stage_ctx *ctx;
	pthread_t thread;
	struct loop *loop;
	struct watch wakeup;
	bool reconnects;
	int close_timer; /* if so, becomes readable once it has no time left for leaving */
	uint64_t peer_timeout;

	/* Used only by the context's thread. */
	const struct route *route;
	void *way; /* the route's */
	uint32_t features;
	uint64_t next_aging;
	bool said_goodbye; /* on this connection */
	bool heard_goodbye;
	bool made_progress; /* a result has come on this connection */
	char reason[640];   /* why the context has ended */

	pthread_mutex_t lock;
	struct local_pool pool;
	struct id_table rings;
	struct list outbox, dirty, memory_waiters, owing_acks;
	struct journal journal; /* if it reconnects */
	bool acks;		/* the server keeps results until they are acknowledged */
	bool asleep;		/* the thread must be woken to see a change */
	bool ended;
	struct debts debts;
	bool leaving; /* it is to say goodbye, and to wait no longer than the context's @close_by */
	bool lost_a_message; /* for lack of memory, which ends the context */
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

/* The rest need the lock. */

/*
 * remote.c. The thread's work in each round but for publishing. It moves what is to be sent to
 * @out, and sets *@deadline to when to come again. An error is to end the connection.
 */
int remote_tend(struct remote *remote, struct list *out, uint64_t *deadline);
/* Gives each payload of a result a buffer, and its @data. */
int remote_alloc_payloads(struct remote *remote, struct message *result);
void remote_free_requests(struct list *requests);
/* Frees results that the client will never see, with their buffers. */
void remote_free_results(struct remote *remote, struct list *results);

/* ring.c. Takes over a result or an ENTRY_RING_OPENED. 1 if the server is to undo that result. */
int remote_deliver(struct remote *remote, struct message *message);
/* The same for a result that does not come from the server. */
int remote_answer(struct remote *remote, struct remote_ring *ring, struct message *result);
void remote_publish(struct remote *remote);
/* Queues a result for the client. NULL stands for a failed allocation, and ends the link. */
void remote_complete(struct remote *remote, struct remote_ring *ring, struct message *result);
/* Queues a request for the server. @origin is that of a result that it returns, or NULL. */
int remote_forward(struct remote *remote, struct remote_ring *ring, struct entry entry,
		   const void *args, const struct origin *origin);
/* Queues the ring's opening. */
void remote_ask_for_ring(struct remote *remote, struct remote_ring *ring);
void remote_owe_ack(struct remote *remote, struct remote_ring *ring);
/* Retries the allocations that wait for memory. Returns the earliest deadline that is left. */
uint64_t remote_serve_memory_waiters(struct remote *remote);
/* Wakes all waiters for good. Results that were delivered can still be read. */
void remote_hang_up_rings(struct remote *remote);

/* debts.c. These two follow each change of the ring's @awaited. */
void debts_note_request(struct remote *remote, struct remote_ring *ring,
			const struct stage_sqe *sqe);
void debts_note_answer(struct remote *remote, struct remote_ring *ring, unsigned int opcode);
/* At the close. False if there is no need. */
bool debts_begin_lingering(struct remote *remote);
/* Whether they are all answered, or are not worth waiting for any longer. */
bool debts_are_over(const struct remote *remote);
/* Makes the process's exit wait for as long as returns may yet be answered. */
void debts_update_hold(struct remote *remote);

/* give_up.c. Undoes what @cancel names, now and until it is answered. */
int remote_give_up(struct remote *remote, struct remote_ring *ring, const struct stage_sqe *cancel);
/* Takes over a result, and queues for the client what it is to see. Returns as remote_deliver(). */
int remote_sift(struct remote *remote, struct remote_ring *ring, struct message *result);
