/*
 * The gateway's side of one remote context. It runs in the task of its link, and has a proxy
 * context on the server with a ring for each of the client's. Requests pass through as they are,
 * but for their payloads, deadlines and user_data. The engine runs on the task's thread when it
 * submits.
 *
 * A request becomes a job, and moves through these lists in the order that it came:
 *
 *	incoming --> receiving --> started --> answered, both on its ring
 *	              |     ^
 *	              +-held+
 *
 * Only puts are held: see throttle.c. A job that need not wait for those ahead of it goes from
 * incoming to passing instead of receiving: see order.c.
 */
#pragma once

#include "core/containers/hash.h"
#include "net/gateway/runner.h"
#include "net/wire/link.h"

/* Bounds the payload bytes being received on a link, and those parked through one handle. */
#define WINDOW (8 << 20)
/* A put of at least this size that may not wait is refused by a full map before its bytes move. */
#define LARGE_PUT (1 << 20)
/* Maps whose names hash alike share a line, and so keep their requests in one order. */
#define NR_LINES 256

struct relay_ring {
	struct list link;
	struct relay *relay;
	uint32_t id;
	struct stage_ring *ring;
	uint32_t in_flight;  /* jobs, on any list */
	struct list started; /* jobs */
	struct hash by_user_data;
	struct hash unstarted_puts; /* by user_data, while a cancel can end them here */
	struct list room_waits;
	uint32_t nr_in_line;
	uint32_t serial; /* of its opening */
	bool forgotten;	 /* the client, back after a cut, has not yet named it */

	/* See result.c. */
	struct list answered; /* jobs */
	uint32_t reaped;      /* the CQ index of the next completion to look at */
	uint32_t retired;     /* how many of its results */
};

/* Limits the parked puts of one map handle. */
struct put_throttle {
	struct hash_node by_handle;
	struct list active;	      /* on the relay's list while any job is held */
	struct list admitted, parked; /* held jobs whose payloads have not been asked for */
	unsigned int nr_held;
	bool flushing;	/* a request waits until none is held */
	uint64_t bytes; /* of the puts that are being received or have started */
	unsigned int nr_receiving, refs;
	unsigned int line;
	bool on_gpu;
	char map[STAGE_MAX_NAME + 1];
};

struct job {
	struct list link;
	struct hash_node by_user_data; /* in one of its ring's two tables, or in none */
	struct hash *table;
	uint32_t *line; /* the count of its line, while it waits there */
	bool passing;
	bool overdue; /* its deadline has passed on its way, and the map had room */

	bool receiving; /* its @bytes count as on their way */

	bool held;		/* its payloads are not with the server, which has or gets @late */
	struct late_put *late;	/* from when it is first held */
	struct room_wait *wait; /* while it waits for pool memory */
	struct stage_buffer_record room; /* what that brought, until the payloads take it */

	struct message *message;
	struct relay_ring *ring;
	struct put_throttle *throttle; /* of a put */
	uint64_t bytes;		       /* the job's part of throttle->bytes */
	struct message *answer;	       /* if the gateway answers in place of the server */
	/* A client's cancel becomes one SQE for each job that has the user_data to cancel. */
	unsigned int awaited, nr_cancelled;
	bool cancelled, started;
	bool unwanted;	/* a held put that the client will repeat, and so gets no result */
	bool withdrawn; /* the gateway has cancelled it, which the client must not learn */

	struct hash_node by_serial;
	bool has_serial;
	uint32_t cq_index; /* once it is answered, unless by @answer */
};

struct relay {
	struct link *link;
	bool attached;	      /* the link has not been closed */
	bool acks;	      /* the client acknowledges results */
	pthread_mutex_t lock; /* guards @task against the waker */
	struct task *task;
	struct waker waker;
	struct stage_ctx *owner;
	struct stage_ctx *ctx;
	bool said_goodbye, told_goodbye;
	uint64_t linger_until; /* 0 unless the server is ending */

	/* See session.c. */
	uint64_t session; /* its number, or 0 if the relay ends with its link */
	struct hash_node by_session;
	struct caller *successor; /* atomic */
	struct hash by_serial;	  /* jobs */
	bool resuming;
	bool missed; /* the server has been told that the client is missing */
	uint64_t missed_at, expires_at;

	struct list rings;
	struct relay_ring **rings_by_id;
	struct list incoming, receiving, passing;
	uint32_t nr_in_line[NR_LINES], nr_without_map, nr_cancels; /* jobs in line */
	uint64_t receiving_bytes;
	struct list draining; /* messages whose unwanted payloads are still on their way */

	struct hash throttles;
	struct list active_throttles; /* those with held jobs */
	uint64_t held_bytes;	      /* what those take in this process */
	uint64_t charged;	      /* the part of that which counts against the pool's limit */
};

/* relay.c. A relay for a started link, which @task serves. */
int relay_new(struct stage_ctx *owner, struct link *link, struct task *task, struct relay **relayp);
/* Serves the link, and returns as a task's turn. */
uint64_t relay_turn(struct relay *relay);
/* Closes the link, and drops the requests that the client will repeat. */
void relay_detach(struct relay *relay);
/* A turn without a link. Returns @due, unless another turn is needed at once. */
uint64_t relay_idle(struct relay *relay, uint64_t due);
/* Goes on with a new link. The client begins by repeating itself. */
void relay_attach(struct relay *relay, struct link *link);
/* Closes the link too. */
void relay_free(struct relay *relay);

/* result.c. Sends the job's @answer or, if it has none, the completion at its @cq_index. */
void result_add(struct relay *relay, struct job *job);
/* Frees the answered jobs that need not be kept, and their completions. */
void results_retire(struct relay_ring *ring);
/* Acts on what a request or an ENTRY_ACK acknowledges. */
int results_acknowledge(struct relay_ring *ring, const struct entry *entry);
void results_acknowledge_all(struct relay_ring *ring);
void results_send_again(struct relay_ring *ring);

/* job.c */
/* Takes over @message, unless it fails. */
int job_add(struct relay *relay, struct relay_ring *ring, struct message *message);
void job_free(struct job *job);
void jobs_submit(struct relay_ring *ring);
/* Drops the jobs that have not started, and the held ones, without a result. */
void jobs_drop_unstarted(struct relay *relay);
/* Cancels the parked reads, or all that is parked, and sends no result for those. */
void jobs_withdraw(struct relay *relay, bool all);
/* Moves all jobs on as far as they can go, and sends the results. */
void jobs_advance(struct relay *relay);
/* Only sends the results. Returns whether there were any. */
bool jobs_reap(struct relay *relay);
/* Whether the put is sure to have to wait for room. */
bool job_finds_map_full(const struct relay *relay, const struct job *job);
/* Gives the job its place among those that start in order. */
void job_enter_line(struct relay *relay, struct job *job);
/* Starts to receive the job's payloads, or refuses it. False if it must wait for pool memory. */
bool job_receive(struct relay *relay, struct job *job);
/* Discards the job's payloads, and answers with @err, @cqe_flags and this thread's message. */
bool job_refuse(struct relay *relay, struct job *job, int err, uint8_t cqe_flags);
/* When a deadline next calls for jobs_advance(), or 0. */
uint64_t jobs_deadline(const struct relay *relay);

/* order.c. A job is in line while it is on incoming or receiving. */
void line_join(struct relay *relay, struct job *job);
/* Harmless for a job that is not in line. */
void line_leave(struct job *job);
/* Whether a new job may start before those in line. */
bool line_may_pass(const struct relay *relay, const struct job *job);

/* throttle.c */
int throttle_open(struct relay *relay, uint32_t handle, const struct stage_map_record *map);
void throttle_close(struct relay *relay, uint32_t handle);
struct put_throttle *throttle_find(const struct relay *relay, uint32_t handle);
void throttle_unref(struct put_throttle *throttle);
void throttles_destroy(struct relay *relay);
/* Receives or holds the first incoming job. False if the job must stay on that list. */
bool throttles_admit(struct relay *relay, struct job *job);
/* Starts to receive the held puts that are admitted or have room. Returns whether any was. */
bool throttles_refill(struct relay *relay);
/* Once the server has the job's payloads, or never will. Harmless if it is not held. */
void throttle_release(struct job *job);
/* Some held job that is not being received: the newest of the parked ones first. Or NULL. */
struct job *throttles_any_held(const struct relay *relay);

/* payloads.c. Gives each a buffer, and asks the client for those that it has withheld. */
int payloads_fetch(struct relay *relay, struct job *job);
/* The job's payloads have arrived, or no longer count as on their way. */
void payloads_settle(struct relay *relay, struct job *job);
/* Discards those that are still to come. Until that is done, the message is on relay->draining. */
void payloads_drop(struct relay *relay, struct message *message);
/* Drops the gateway's references to their buffers, unless they are draining. */
void payloads_release(struct relay *relay, struct message *message);
/* Frees a request, now or once it has drained. */
void payloads_free(struct relay *relay, struct message *message);
/* Frees what has drained, which is all once the link is closed. */
void payloads_drain(struct relay *relay);
bool payloads_may_wait(const struct job *job);

/* room.c. Queues the job for pool memory, in turn with all clients. False if its ring is full. */
bool room_wait(struct job *job);
/* How many returns through the handle have yet to start, as when they had to wait here. */
uint64_t room_returns_due(const struct relay *relay, uint32_t handle);
/* False if @cqe is not the end of such a wait. */
bool room_collect(struct relay_ring *ring, const struct stage_cqe *cqe);
/* Harmless if the job is not waiting. */
void room_give_up(struct job *job);
/* Some job that waits, or NULL. */
struct job *room_any_waiter(const struct relay_ring *ring);
void room_waits_free(struct relay_ring *ring);

/* See struct waker. */
static inline void relay_doubt(struct relay *relay, int step)
{
	store_release(&relay->waker.doubts, relay->waker.doubts + step);
}

static inline struct stage_sqe *job_sqe(const struct job *job)
{
	return &job->message->entry.sqe;
}
