/*
 * What the network gateway asks of the server directly, for one of its proxies. Each function takes
 * the server's lock.
 */
#pragma once

#include <stage/uapi.h>

#include "map/request.h"

struct conn;

/* Stands in for the doorbells of a proxy's rings, which then cost no descriptors. */
struct waker {
	void (*wake)(struct waker *waker); /* on any thread, under the server's lock */
	bool lost;			   /* atomic: the server has closed the connection */
	bool any_admitted;		   /* atomic: see server_next_admitted() */
	struct list admitted;		   /* the server's own */

	/*
	 * Atomic: how many reasons there are to expect that unacknowledged pops go back. One is
	 * that the client is away, and each of its give-ups is another.
	 */
	uint32_t doubts;
	bool rejecting; /* atomic: a result that was just marked seen is yet to be returned */
};

/* Before the proxy has a ring. NULL, before it hangs up, ends all waking. */
void server_set_waker(struct conn *conn, struct waker *waker);

/* Offers the proxy's leases again and reports its watched writers, as a death would. */
void server_report_missing(struct conn *conn);

/*
 * Gives the proxy a reference to a new buffer, and never waits. @flags are those of
 * STAGE_OP_ALLOC. With STAGE_SQE_WAIT, it leaves the memory to a request that is waiting.
 */
int server_alloc_now(struct conn *conn, uint64_t size, uint16_t flags,
		     struct stage_buffer_record *record);
/* Counts the gateway's own memory against the pool's limit, or takes it off. 0 or -ENOMEM. */
int server_charge(struct conn *conn, int64_t bytes);

/*
 * A late put is one whose payloads are still on another host. It parks and is admitted like any
 * other, but its key is not ready, and its request does not complete, until it has been filled.
 *
 * Its SQE is that of a put, with this opcode, and with a struct late_put's address for its value.
 */
#define OP_LATE_PUT UINT8_MAX

/* All zeros but for @owner, at first. It must last until its request completes or its ring ends. */
struct late_put {
	void *owner;

	/* The server's own. */
	enum {
		LATE_UNSTARTED,
		LATE_PARKED,
		LATE_ADMITTED,
		LATE_OVER
	} state;
	const struct stage_tensor_record *records; /* once it has been filled */
	int error;				   /* once it has been aborted */
	struct request *req;			   /* NULL if its ring has ended */
	struct named_map *named;
	int64_t key;
	struct map_copy *copy, own_copy;
	struct list link;
};

/* The next that has been admitted and not yet filled, or NULL. */
struct late_put *server_next_admitted(struct conn *conn);
/* @records are those of its SQE, with their buffers. They last as long as @late. */
void server_fill(struct conn *conn, struct late_put *late,
		 const struct stage_tensor_record *records);
/*
 * Undoes it, and completes it with @err, @cqe_flags and this thread's message. False if it has
 * ended already. Each late put needs one call of either.
 */
bool server_abort(struct conn *conn, struct late_put *late, int err, uint8_t cqe_flags);

/* Whether a put of @nr_tensors is sure to have to wait. A NULL @key lets the map pick. */
bool server_put_must_wait(struct conn *conn, uint32_t id, const int64_t *key,
			  unsigned int nr_tensors);
