#pragma once

#include "server/ring/request.h"

/*
 * Gives room for the CQE's arguments, or NULL without memory. No other request may complete between
 * this and request_finish(), which for an error sends this thread's message instead.
 */
void *reply_reserve(struct request *req, uint32_t len);
/* As reply_reserve(), but outside the ring, where it can be taken back. */
void *reply_reserve_aside(struct request *req, uint32_t len);
void request_finish(struct request *req, int res);
/* Passes it to a job on another thread, which finds it in *@job_slot unless its ring has ended. */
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

/* Where @len bytes of a completion's arguments could go, or ARG_FIFO_FULL. */
static inline uint32_t cq_find_args(struct server_ring *ring, uint32_t len)
{
	uint32_t off = arg_fifo_find(&ring->cq_args, len);

	if (unlikely(off == ARG_FIFO_FULL))
		return cq_refresh(ring) ? arg_fifo_find(&ring->cq_args, len) : ARG_FIFO_FULL;
	fetch_args_to_write(ring->mem.cq_args + off);
	return off;
}

/* Writes a CQE, which cq_publish() makes visible. The ring's backlog is empty. */
static inline void cq_post(struct server_ring *ring, const struct stage_cqe *cqe)
{
	uint32_t tail = ring->cq_tail++;
	struct stage_cqe *slot = &ring->mem.cqes[tail & ring->mem.mask];

	arg_fifo_commit(&ring->cq_args, tail, cqe->arg_off, cqe->arg_len);
	fetch_to_write(&ring->mem.cqes[(tail + 2 * AHEAD_ENTRIES) & ring->mem.mask]);
	/*
	 * Copy member by member, as they were stored. A wider load across those stores would stall
	 * until every earlier one had reached the cache.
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
