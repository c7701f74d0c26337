/* The server's side of a ring, and the requests that it has taken from it. */
#ifndef SERVER_RING_RING_H
#define SERVER_RING_RING_H

#include "io/ring_mem.h"
#include "server/conn/conn.h"

struct handle;

#define SERVER_ASLEEP 1

/* Fewer requests are not worth scheduling: their cost is in their latency. */
#define MIN_BATCH 32

enum request_state {
	REQUEST_FREE,
	REQUEST_STARTING,
	REQUEST_PARKED,
	REQUEST_BACKLOGGED, /* complete, and waiting for room in the CQ's argument area */
	REQUEST_OFFLOADED,  /* to another thread, and beyond the reach of cancels and deadlines */
	REQUEST_UNFILLED,   /* backlogged, until another thread has filled its buffers */
};

/* Laid out by cache lines: a crowd of parked requests is visited at random. */
struct request {
	_Alignas(64) struct stage_cqe cqe; /* as it will be posted */
	struct server_ring *ring;
	struct handle *handle;
	uint64_t parked_at;
	uint8_t state;
	bool indexed;
	uint16_t read_flags;	    /* from its SQE */
	int16_t instead_of_waiting; /* the error of a request that may not wait */

	uint64_t max_bytes;    /* of a read */
	void *spilled_args;    /* the CQE's arguments, if they found no room in the ring */
	struct timer deadline; /* due at 0 if it has none */

	/* Together, since unparking a request writes to all these in its neighbours. */
	_Alignas(64) union {
		struct list link; /* in its ring's parked, offloaded or backlog list */
		struct request *next_free;
	};
	struct list by_handle;
	union {
		struct map_request map;
		struct {
			uint64_t size;
			struct list link;
		} alloc;
		struct {
			struct description *desc; /* while it waits for a GPU */
			char *name;
			bool watched;
			struct hash_node by_name;
		} open;
	};
	struct hash_node by_user_data; /* if @indexed */
	union {
		struct list by_devices;	   /* while it waits for a GPU */
		struct download *download; /* from its delivery to its completion */
		struct request *
			*job_slot; /* if offloaded or held; cleared if its ring ends first */
	};
};

/* The requests that one look left in a ring, until the last of them has been started. */
struct deferral {
	uint32_t left;
	uint64_t began, moved;
};

struct server_ring {
	struct ring_mem mem;
	struct conn *conn;
	struct server *server;
	uint32_t offers_to_skip; /* its owner's, outside the lock */

	/*
	 * The true indices. Those in shared memory are only ever written, or checked against these.
	 * They stand apart from the constants above, which a waiting thread of the host reads.
	 */
	_Alignas(128) uint32_t sq_head, sq_tail, cq_tail, cq_head;
	uint32_t sq_prefetched;	 /* the requests before it have been through prefetch_keys() */
	uint32_t announced_tail; /* the last that a sleeping client would have been woken for */
	bool stopped;		 /* its completions are discarded */
	uint8_t armed;		 /* as server_asleep, unless a doorbell is on its way */
	struct arg_fifo cq_args;

	struct request *requests; /* one for each slot, so starting a request cannot fail */
	uint32_t nr_touched, nr_parked;
	struct request *free; /* a stack, through @next_free */
	struct list parked, offloaded, backlog;
	struct hash by_user_data;

	struct list unpublished_link, polled_link, conn_link;
	uint64_t submitted, completed, errors, wakeups, doorbells;
	uint64_t submitted_at_tick;
	uint64_t drained_at; /* all that was submitted before this time has been started */
	struct deferral deferral;
	uint32_t id, entries;

	uint32_t refs; /* atomic: a doorbell is rung after the lock is given up */
	struct watch doorbell;
	struct shm shm;
};

/* ring.c. These three are called without the lock. *@mem_fd is for the caller to close. */
int ring_open(struct conn *conn, uint32_t entries, struct server_ring **ringp,
	      struct ring_grant *grant, int *mem_fd);
void ring_close(struct server_ring *ring);
void ring_unref(struct server_ring *ring);

/* Ends its requests in silence, and hangs up on its client. */
void ring_stop(struct server_ring *ring);

/* submit.c */
bool ring_has_work(const struct server_ring *ring);
/*
 * Starts up to @limit requests, and returns how many it left. With @until_full it leaves a batch at
 * the first put that would only be parked.
 */
uint32_t ring_serve(struct server_ring *ring, uint32_t limit, bool until_full);

/* park.c */
void request_cancel(struct request *req, int res);
/* Returns how many there were. */
int ring_cancel_all(struct server_ring *ring);
/* Ends the requests that are overdue, and returns the next deadline. */
uint64_t deadlines_expire(struct server *server);

/*
 * complete.c. reply_reserve() gives room for the CQE's arguments, or NULL without memory. No other
 * request may complete between it and request_finish(), which for an error sends this thread's
 * message instead.
 */
void *reply_reserve(struct request *req, uint32_t len);
void request_finish(struct request *req, int res);
/* As reply_reserve(), but outside the ring, where it can be taken back. */
void *reply_reserve_aside(struct request *req, uint32_t len);
/* For work on another thread, which finds the request in *@job_slot unless its ring has ended. */
void request_offload(struct request *req, struct request **job_slot);
void request_finish_offloaded(struct request *req, int res);
/* Gives a request with its reply aside its place among the completions, but does not post it. */
void request_finish_unfilled(struct request *req, struct request **job_slot);
/* Lets it be posted, with an error in place of its reply if @res says so. */
void request_filled(struct request *req, int res);
/* Learns how far the client has read. True if that has changed. */
bool cq_refresh(struct server_ring *ring);
void cq_publish(struct server_ring *ring);
/* Discards the offloaded requests too. */
void cq_discard_backlog(struct server_ring *ring);

static inline void ring_mark_unpublished(struct server_ring *ring)
{
	if (list_empty(&ring->unpublished_link))
		list_add_tail(&ring->server->unpublished, &ring->unpublished_link);
}

#endif
