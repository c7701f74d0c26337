/* The steps that every request takes, from its SQE to its CQE. */
#ifndef SERVER_RING_REQUEST_H
#define SERVER_RING_REQUEST_H

#include <string.h>

#include "server/maps.h"

/* The next SQE, in shared memory: read each member once. */
static inline const struct stage_sqe *sq_peek(const struct server_ring *ring)
{
	const struct ring_mem *mem = &ring->mem;
	uint32_t head = ring->sq_head;

	if (ring->sq_tail - head > AHEAD_ENTRIES) {
		const struct stage_sqe *ahead = &mem->sqes[(head + AHEAD_ENTRIES) & mem->mask];

		__builtin_prefetch(ahead + AHEAD_ENTRIES);
		fetch_args_to_read(mem->sq_args, &ahead->arg_off);
	}
	return &mem->sqes[head & mem->mask];
}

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

/* Only puts and reads park with a handle. */
static inline struct waits *waits_of(const struct request *req)
{
	struct named_map *named = req->handle->named;

	return req->cqe.opcode == STAGE_OP_PUT ? &named->put_waits : &named->read_waits;
}

static inline void wait_begins(struct waits *waits, uint64_t now)
{
	if (!waits->nr_parked++)
		waits->since = now;
}

static inline void wait_ends(struct waits *waits, uint64_t began, uint64_t now)
{
	/* The 256 puts everything below 1024 ns in the first bucket. */
	unsigned int bucket = log2_u64((now - began) | 256) / 2 - 4;

	waits->times.buckets[min_u64(bucket, STAGE_WAIT_BUCKETS - 1)]++;
	waits->times.total += now - began;
	if (!--waits->nr_parked)
		waits->times.stalled += now - waits->since;
}

/* Writers whose puts are left in their rings are stalled too, for as long as that goes on. */
static inline void wait_deferred(struct waits *waits, uint64_t now)
{
	if (!waits->nr_parked && waits->since < waits->deferred_at &&
	    now - waits->deferred_at < STAGE_MSEC)
		waits->times.stalled += now - waits->deferred_at;
	waits->deferred_at = waits->nr_parked ? 0 : now;
}

static inline void deadline_add(struct server *server, struct timer *deadline)
{
	timer_add(&server->deadlines, deadline);
	if (deadline->due < server->wake_at) {
		server->wake_at = deadline->due;
		server->wake_thread = true;
	}
}

static __hot_inline void request_park(struct request *req)
{
	struct server_ring *ring = req->ring;

	req->state = REQUEST_PARKED;
	req->indexed = false;
	ring->nr_parked++;
	list_add_tail(&ring->parked, &req->link);
	req->parked_at = server_now(ring->server);
	if (req->handle) {
		list_add_tail(&req->handle->requests, &req->by_handle);
		wait_begins(waits_of(req), req->parked_at);
	}
	if (req->deadline.due)
		deadline_add(ring->server, &req->deadline);
}

static __hot_inline void request_unpark(struct request *req)
{
	struct server_ring *ring = req->ring;

	ring->nr_parked--;
	list_unlink(&req->link);
	if (req->handle) {
		list_unlink(&req->by_handle);
		wait_ends(waits_of(req), req->parked_at, server_now(ring->server));
	}
	if (unlikely(req->indexed))
		hash_del(&ring->by_user_data, &req->by_user_data);
	if (req->deadline.due)
		timer_del(&ring->server->deadlines, &req->deadline);
}

/* Where @len bytes of a completion's arguments could go, or ARG_FIFO_FULL. */
static inline uint32_t cq_find_args(struct server_ring *ring, uint32_t len)
{
	uint32_t off = arg_fifo_find(&ring->cq_args, len);

	if (unlikely(off == ARG_FIFO_FULL))
		return cq_refresh(ring) ? arg_fifo_find(&ring->cq_args, len) : ARG_FIFO_FULL;
	fetch_args_to_write(ring->mem.cq_args + off);
	return off;
}

/* Nothing is in the ring's backlog before it. */
static inline void cq_post(struct server_ring *ring, const struct stage_cqe *cqe)
{
	uint32_t tail = ring->cq_tail++;
	struct stage_cqe *slot = &ring->mem.cqes[tail & ring->mem.mask];

	arg_fifo_commit(&ring->cq_args, tail, cqe->arg_off, cqe->arg_len);
	fetch_to_write(&ring->mem.cqes[(tail + 2 * AHEAD_ENTRIES) & ring->mem.mask]);
	/*
	 * By members, as they were stored. A wider load across those stores would stall until every
	 * earlier one had reached the cache.
	 */
	slot->user_data = cqe->user_data;
	slot->res = cqe->res;
	slot->opcode = cqe->opcode;
	slot->flags = cqe->flags;
	slot->nr_tensors = cqe->nr_tensors;
	slot->key = cqe->key;
	slot->arg_off = cqe->arg_off;
	slot->arg_len = cqe->arg_len;
}

/* A pop cannot be taken back, so it should not go to a process that is already dead. */
static inline bool popper_is_gone(struct server_ring *ring)
{
	struct conn *conn = ring->conn;

	return !conn_is_embedded(conn) && conn->seen_alive != server_now(ring->server) &&
	       conn_died(conn, load_relaxed(&ring->mem.header->client_asleep));
}

#endif
