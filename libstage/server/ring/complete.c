/* Posting completions in the order that they happen, however slowly the client reads them. */
#include "server/ring/complete.h"
#include "server/ring/park.h"
#include <string.h>

bool cq_refresh(struct server_ring *ring)
{
	/* Pairs with the client's release: it has finished reading what lies before the head. */
	uint32_t head = load_acquire(&ring->mem.header->cq_head);

	if (head == ring->cq_head)
		return false;
	if (unlikely(head - ring->cq_head > ring->cq_tail - ring->cq_head)) {
		conn_break(ring->conn);
		return false;
	}
	ring->cq_head = head;
	arg_fifo_reclaim(&ring->cq_args, head, ring->cq_tail);
	return true;
}

/* Sets the CQE's offset, and returns its place in the ring; NULL if there is no room. */
static void *find_room(struct server_ring *ring, struct stage_cqe *cqe)
{
	uint32_t off = cq_find_args(ring, cqe->arg_len);

	if (unlikely(off == ARG_FIFO_FULL))
		return NULL;
	cqe->arg_off = off;
	return ring->mem.cq_args + off;
}

void *reply_reserve_aside(struct request *req, uint32_t len)
{
	req->spilled_args = malloc(len);
	req->cqe.arg_len = req->spilled_args ? len : 0;
	return req->spilled_args;
}

void *reply_reserve(struct request *req, uint32_t len)
{
	void *room;

	server_assert_locked(req->ring->server);
	req->cqe.arg_len = len;
	room = likely(list_empty(&req->ring->backlog)) ? find_room(req->ring, &req->cqe) : NULL;
	return likely(room) ? room : reply_reserve_aside(req, len);
}

static void drop_reply(struct request *req)
{
	free(req->spilled_args);
	req->spilled_args = NULL;
}

static inline void post(struct server_ring *ring, struct request *req)
{
	cq_post(ring, &req->cqe);
	request_free(ring, req);
}

/* Without memory the error still arrives, only without its text. */
static __cold void attach_message(struct request *req, int res)
{
	const char *message = stage_last_error();
	size_t size = strlen(message) + 1;
	char *room;

	drop_reply(req);
	req->cqe.arg_len = 0;
	req->ring->errors++;
	/* These two errors are routine, and get no message. */
	if (res == -EAGAIN || res == -ECANCELED)
		return;
	room = reply_reserve(req, size);
	if (room)
		memcpy(room, message, size);
}

static __cold void finish_slowly(struct server_ring *ring, struct request *req)
{
	if (ring->stopped) {
		drop_reply(req);
		request_free(ring, req);
		return;
	}
	if (req->cqe.res < 0)
		attach_message(req, req->cqe.res);
	/* Nothing passes the backlog, or a reader could see the stream's end before its data. */
	if (!req->spilled_args && list_empty(&ring->backlog)) {
		post(ring, req);
		return;
	}
	req->state = REQUEST_BACKLOGGED;
	list_add_tail(&ring->backlog, &req->link);
}

void request_finish(struct request *req, int res)
{
	struct server_ring *ring = req->ring;

	server_assert_locked(ring->server);
	if (req->state == REQUEST_PARKED)
		request_unpark(req);
	req->cqe.res = res;
	ring->completed++;
	ring_mark_unpublished(ring);
	if (unlikely(res < 0 || ring->stopped || req->spilled_args || !list_empty(&ring->backlog)))
		finish_slowly(ring, req);
	else
		post(ring, req);
}

void request_offload(struct request *req, struct request **job_slot)
{
	server_assert_locked(req->ring->server);
	if (req->state == REQUEST_PARKED)
		request_unpark(req);
	req->state = REQUEST_OFFLOADED;
	req->handle = NULL;
	req->job_slot = job_slot;
	*job_slot = req;
	list_add_tail(&req->ring->offloaded, &req->link);
}

void request_finish_offloaded(struct request *req, int res)
{
	list_del(&req->link);
	request_finish(req, res);
}

void request_finish_unfilled(struct request *req, struct request **job_slot)
{
	request_finish(req, 0);
	req->state = REQUEST_UNFILLED;
	req->job_slot = job_slot;
	*job_slot = req;
}

void request_filled(struct request *req, int res)
{
	server_assert_locked(req->ring->server);
	req->state = REQUEST_BACKLOGGED;
	ring_mark_unpublished(req->ring);
	if (!res)
		return;
	req->cqe.res = res;
	req->cqe.flags = 0;
	req->cqe.nr_tensors = 0;
	attach_message(req, res);
}

/* The oldest in the backlog, if it lacks nothing but room. */
static struct request *next_to_post(const struct server_ring *ring)
{
	struct request *req = list_first(&ring->backlog, struct request, link);

	return req && req->state != REQUEST_UNFILLED ? req : NULL;
}

static void post_backlog(struct server_ring *ring)
{
	struct request *req;

	while ((req = next_to_post(ring))) {
		if (req->spilled_args) {
			void *room = find_room(ring, &req->cqe);

			if (!room)
				return;
			memcpy(room, req->spilled_args, req->cqe.arg_len);
			drop_reply(req);
		}
		list_del(&req->link);
		post(ring, req);
	}
}

static __cold void work_off_backlog(struct server_ring *ring)
{
	do {
		post_backlog(ring);
		store_relaxed(&ring->mem.header->cq_backlog, !!next_to_post(ring));
		/* Either the client sees the flag after making room, or this sees the room. */
		full_barrier();
	} while (!list_empty(&ring->backlog) && cq_refresh(ring));
}

void cq_publish(struct server_ring *ring)
{
	struct stage_ring_header *header = ring->mem.header;

	server_assert_locked(ring->server);
	if (unlikely(!list_empty(&ring->backlog)))
		work_off_backlog(ring);
	/* Lets the client reuse the arguments, and drop the buffers, of what has been started. */
	store_release(&header->sq_head, ring->sq_head);
	/* Pairs with the client's acquire, which precedes its reads of CQEs and their arguments. */
	store_release(&header->cq_tail, ring->cq_tail);
}

void cq_discard_backlog(struct server_ring *ring)
{
	struct request *req, *next;

	list_for_each_safe(req, next, &ring->offloaded, link) {
		*req->job_slot = NULL;
		list_del(&req->link);
		request_free(ring, req);
	}
	list_for_each_safe(req, next, &ring->backlog, link) {
		if (req->state == REQUEST_UNFILLED)
			*req->job_slot = NULL;
		drop_reply(req);
		list_del(&req->link);
		request_free(ring, req);
	}
}
