/* A request, from when its SQE is read until its CQE is posted. */
#pragma once

#include "server/ring/ring.h"
#include <string.h>

/* From an opcode's handler: the request has been finished already, or else is to be parked. */
#define OP_HANDLED INT32_MIN
/* The request stays in its ring, to be issued again in a later slice. Those behind it wait. */
#define OP_AGAIN (INT32_MIN + 1)

struct named_map;

enum request_state {
	REQUEST_FREE,
	REQUEST_STARTING,
	REQUEST_PARKED,
	REQUEST_BACKLOGGED, /* complete, and waiting for room in the CQ's argument area */
	REQUEST_OFFLOADED,  /* to a GPU worker or a chore, and beyond cancels and deadlines */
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
	bool is_late;		    /* a late put that is starting or parked */
	uint16_t read_flags;	    /* from its SQE */
	int16_t instead_of_waiting; /* the error of a request that may not wait */

	union {
		uint64_t max_bytes; /* of a read */
		struct late_put *late;
	};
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
			struct named_map *named; /* of its put, or NULL; a wait has a reference */
		} alloc;
		struct {
			struct description *desc; /* while it waits for a GPU */
			char *name;
			bool watched;
			uint32_t features; /* that the client knows */
			struct hash_node by_name;
		} open;
	};
	struct hash_node by_user_data; /* if @indexed */
	union {
		struct list by_devices;	   /* while it waits for a GPU */
		struct download *download; /* from its delivery to its completion */
		struct put_batch *put_batch;
		struct request *
			*job_slot; /* if offloaded or held; cleared if its ring ends first */
	};
};

static inline struct request *request_new(struct server_ring *ring, uint8_t opcode,
					  uint64_t user_data, uint64_t deadline)
{
	struct request *req = ring->free;

	if (likely(req))
		ring->free = req->next_free;
	else
		req = memset(&ring->requests[ring->nr_touched++], 0, sizeof(*req));
	req->cqe = (struct stage_cqe){ .user_data = user_data, .opcode = opcode };
	req->ring = ring;
	req->handle = NULL;
	req->state = REQUEST_STARTING;
	req->deadline.due = deadline;
	return req;
}

static inline void request_free(struct server_ring *ring, struct request *req)
{
	req->state = REQUEST_FREE;
	req->next_free = ring->free;
	ring->free = req;
}

static inline struct request *to_request(struct map_request *map_req)
{
	return container_of(map_req, struct request, map);
}
