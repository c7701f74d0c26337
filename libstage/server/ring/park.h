#pragma once

#include "server/handle.h"
#include "server/ring/request.h"

/* Finishes a parked request with @res, as its opcode says. */
void request_cancel(struct request *req, int res);
/*
 * Cancels a slice of those listed by the member at @link_offset, newest first. True if that is all.
 */
bool cancel_slice(struct server *server, struct list *requests, size_t link_offset);
/* Hangs up on its client, and ends its requests without completions: in a chore, if many. */
void ring_stop(struct server_ring *ring);
/* Runs a slice of the deadlines and the maps' timers that are due. Returns when to call again. */
uint64_t deadlines_expire(struct server *server);

/* Only puts and reads park with a handle. */
static inline struct waits *waits_of(const struct request *req)
{
	struct named_map *named = req->handle->named;

	return req->map.op == MAP_PUT ? &named->put_waits : &named->read_waits;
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
		server_add_timer(ring->server, &ring->server->deadlines, &req->deadline);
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

/* For a request that goes on past its deadline, since it no longer waits. */
static inline void request_drop_deadline(struct request *req)
{
	timer_del(&req->ring->server->deadlines, &req->deadline);
	req->deadline.due = 0;
}
