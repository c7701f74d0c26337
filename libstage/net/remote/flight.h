/* A request on its way to a server on this host and back. See by_socket.c. */
#pragma once

#include "net/remote/remote.h"

struct inner_ring {
	struct list link;
	struct stage_ring *ring;
	struct watch doorbell;
	bool rang;
	bool posts;	     /* it has carried a posted put */
	bool blocked;	     /* by a flight that is waiting */
	struct list started; /* flights */
	struct hash by_user_data;
};

/* A message on its way. The server sees its address as the user_data. */
struct flight {
	struct list link;
	struct message *message;
	struct hash_node by_user_data;
	bool indexed;
	bool allocating, cancelled;
	bool short_of_room;		 /* the pool was full, and it may wait */
	struct stage_buffer_record room; /* for all its payloads */
	/* A cancel becomes one SQE for each flight that has the user_data to cancel. */
	unsigned int awaited, nr_cancelled;
	bool started;
};

struct way {
	struct stage_open_opts opts;
	struct stage_ctx *inner;
	uint64_t grace; /* its own, before any close */
	struct watch death;
	struct list queue;   /* flights */
	struct list waiting; /* those that are short of room, and those behind them */
	struct list spent;   /* requests, to be freed under the lock */
	struct list rings;
	uint32_t last_ring; /* of the last request that started */
	struct inner_ring *rings_by_id[STAGE_MAX_RINGS + 1];
};

/* flight_start.c */
void flight_ask_for_room(struct way *way, struct flight *flight);
int flight_take_room(struct remote *remote, struct flight *flight, const struct stage_cqe *cqe);
/* -EAGAIN if it must stay in the queue. */
int flight_start(struct remote *remote, struct flight *flight);

/* flight_end.c */
void flight_free(struct way *way, struct flight *flight);
void flights_free(struct way *way, struct list *flights);
int flight_deliver(struct remote *remote, struct message *message);
/* Ends a flight with a result of this route's own. */
int flight_answer(struct remote *remote, struct flight *flight, int res, uint8_t flags);
/* Goes on until none is left, so the client sees no result without those that came before it. */
int flights_reap(struct remote *remote);

static inline struct stage_sqe *sqe_of(const struct flight *flight)
{
	return &flight->message->entry.sqe;
}

static inline struct inner_ring *ring_of(const struct way *way, const struct flight *flight)
{
	return way->rings_by_id[flight->message->entry.ring];
}

/* These start after all that the context has submitted on its other rings. */
static inline bool follows_all(const struct stage_sqe *sqe)
{
	return sqe->opcode == STAGE_OP_FINISH || sqe->opcode == STAGE_OP_CATCH_UP ||
	       sqe->opcode == STAGE_OP_DROP;
}
