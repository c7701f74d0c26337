/*
 * The gateway's side of one link. It has a thread, and a context that is the server's guest, with
 * a ring for each of the client's. Requests pass through as they are, but for their payloads,
 * deadlines and user_data. The engine runs on this thread when it submits.
 *
 * A request becomes a job, and moves through these lists in the order that it came:
 *
 *	incoming --> landing --> started, on its ring
 *	    |           ^
 *	    +-> held ---+
 *
 * Only a put is ever held: see lane.c.
 */
#ifndef NET_GATEWAY_RELAY_H
#define NET_GATEWAY_RELAY_H

#include "core/containers/hash.h"
#include "net/wire/link.h"

/* Payload bytes that are on their way at once, and that one handle may have parked. */
#define WINDOW (8 << 20)

struct relay_ring {
	struct list link;
	uint32_t id;
	struct stage_ring *ring;
	struct watch doorbell;
	bool armed;
	uint32_t in_flight;  /* jobs, wherever they are */
	struct list started; /* jobs */
	struct hash by_user_data;
};

/* The puts through one map handle. */
struct put_throttle {
	struct hash_node by_handle;
	struct list active;    /* on the relay's list, while it holds any */
	struct list throttled; /* jobs */
	uint64_t bytes;	       /* of those that are landing or started */
	unsigned int nr_receiving, refs;
	bool on_gpu;
	bool pool_full; /* the first that it holds waits for the pool */
	char map[STAGE_MAX_NAME + 1];
};

struct job {
	struct list link;
	struct hash_node by_user_data; /* once started, unless it is a cancel */
	struct message *message;
	struct relay_ring *ring;
	struct put_throttle *throttle; /* of a put */
	uint64_t bytes;		       /* that it adds to the lane's */
	struct message *answer;	       /* if the gateway has settled it */
	/* Of a cancel, which becomes one for each request that it names. */
	unsigned int awaited, nr_cancelled;
	bool cancelled, started;
};

struct relay {
	struct link link;
	struct stage_ctx *ctx;
	uint64_t pool_limit;
	struct watch stop;
	bool stopping, said_goodbye;

	struct list rings;
	struct relay_ring **rings_by_id;
	struct list incoming, receiving;
	uint64_t receiving_bytes;

	struct hash throttles;
	struct list active_throttles; /* lanes */
	uint64_t next_poll, poll_pause;
};

/* relay.c. Serves the link, which has started, until it ends or @stop_fd is readable; then closes
 * it. */
void relay_run(struct relay *relay, struct stage_ctx *owner, const struct peer *peer, int stop_fd);

/* job.c */
/* Takes over @message, unless it fails. */
int job_add(struct relay *relay, struct relay_ring *ring, struct message *message);
void job_free(struct job *job);
/* Moves all jobs on as far as they can go, and sends the results. */
void jobs_advance(struct relay *relay);
/* Sends the results alone. Returns whether there were any. */
bool jobs_reap(struct relay *relay);
/* Both move it to the landing list, but the first returns false if it is to wait for memory. */
bool job_receive(struct relay *relay, struct job *job);
/* With this thread's message. */
void job_refuse(struct relay *relay, struct job *job, int err);

/* lane.c */
int throttle_open(struct relay *relay, uint32_t handle, const struct stage_map_record *map);
void throttle_close(struct relay *relay, uint32_t handle);
struct put_throttle *throttle_find(const struct relay *relay, uint32_t handle);
void throttle_unref(struct put_throttle *throttle);
void throttles_destroy(struct relay *relay);
/* Lands or holds a job that is first in the incoming list. False if it has to stay there. */
bool throttles_admit(struct relay *relay, struct job *job);
/* Lands the held puts that have room now. Returns whether there were any. */
bool throttles_refill(struct relay *relay);
/* Looks after the held puts, if @next_review has come. */
void throttles_poll(struct relay *relay);

static inline struct stage_sqe *job_sqe(const struct job *job)
{
	return &job->message->entry.sqe;
}

#endif
