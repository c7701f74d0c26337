/* The server's side of a ring. */
#pragma once

#include "io/ring_mem.h"
#include "server/conn/conn.h"
#include "server/sched/chore.h"

#define SERVER_ASLEEP 1

/* How many entries of closed rings a turn of the loop unmaps, which takes about a millisecond. */
#define ENTRIES_PER_TURN 8192

/* The requests that were left in a ring for a full map, until the last has been started. */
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
	 * They stand apart from the constants above, which a waiting embedded thread reads.
	 */
	_Alignas(128) uint32_t sq_head, sq_tail, cq_tail, cq_head;
	uint32_t sq_prefetched;	 /* the requests before it have been through prefetch_keys() */
	uint32_t announced_tail; /* the last that a sleeping client would have been woken for */
	bool stopped;		 /* its completions are discarded */
	bool posts;		 /* its last request was a posted put */
	bool holds_pops;	 /* it stops at the first pop that does not find its key */
	uint8_t armed;		 /* as server_asleep, unless a doorbell is on its way */
	struct arg_fifo cq_args;

	struct request *requests; /* one for each slot, so starting a request cannot fail */
	struct receipt *receipts; /* for each slot of the CQ, of the last pop that it held */
	uint32_t nr_touched, nr_parked;
	struct request *free; /* a stack, through @next_free */
	struct list parked, offloaded, backlog;
	struct hash by_user_data;
	int nr_cancelled; /* so far, by a cancel that takes several slices */

	struct list unpublished_link, polled_link, conn_link;
	uint64_t submitted, completed, errors, wakeups, doorbells;
	uint64_t submitted_at_tick;
	uint64_t drained_at; /* all that was submitted before this time has been started */
	struct deferral deferral;
	struct chore chore;   /* the rest of an offered batch or, once stopped, of its cancelling */
	struct chore undoing; /* of its untaken results, if they are many */
	struct stage_sqe undone_by; /* the give-up that names them */
	uint32_t next_undone;	    /* the CQ index where @undoing goes on */
	bool undo_postponed;	    /* the give-up at the head of the SQ has started @undoing */
	uint32_t id, entries;
	uint32_t barrier_end; /* the SQ index after its last finish, which may still be waiting */
	uint32_t sq_awaited;  /* how far a finish on another ring waits for this one */

	uint32_t refs; /* atomic: a doorbell is rung after the lock is given up */
	struct watch doorbell;
	struct shm shm;
};

/* Needs no lock. Returns the descriptor of the ring's memory, for the caller to close. */
int ring_create(struct conn *conn, uint32_t entries, struct server_ring **ringp,
		struct ring_grant *grant);
void ring_unref(struct server_ring *ring);

/* Whether a stopped ring still has requests to cancel or results to undo. */
static inline bool ring_is_ending(const struct server_ring *ring)
{
	return ring->nr_parked || chore_is_due(&ring->undoing);
}

static inline void ring_stop_polling(struct server_ring *ring)
{
	struct polling *polling = &ring->server->polling;

	if (list_empty(&ring->polled_link))
		return;
	list_del(&ring->polled_link);
	store_relaxed(&polling->nr_rings, polling->nr_rings - 1);
}

static inline void ring_mark_unpublished(struct server_ring *ring)
{
	if (list_empty(&ring->unpublished_link))
		list_add_tail(&ring->server->unpublished, &ring->unpublished_link);
}
