/* Parked requests, and the ways to end one early: a cancel, a deadline, or the end of its ring. */
#include "server/ring/park.h"
#include "server/gateway.h"
#include "server/op/opdef.h"
#include "server/ring/complete.h"

/* A stopped ring cancels this many at once. A client may have a thousand rings. */
#define FEW_PARKED 256

void request_cancel(struct request *req, int res)
{
	server_assert_locked(req->ring->server);
	req->ring->server->op_defs[req->cqe.opcode].cancel(req, res);
}

/* Newest first, or ending a put could admit one that was queued behind it. */
bool cancel_slice(struct server *server, struct list *requests, size_t link_offset)
{
	struct request *req;

	while ((req = list_owner(requests, requests->prev, link_offset)) &&
	       slice_step(&server->slice))
		request_cancel(req, -ECANCELED);
	return !req;
}

static void cancel_slowly(struct chore *chore)
{
	struct server_ring *ring = container_of(chore, struct server_ring, chore);

	if (!cancel_slice(ring->server, &ring->parked, offsetof(struct request, link)))
		chore_add(ring->server, chore, cancel_slowly);
}

void ring_stop(struct server_ring *ring)
{
	server_assert_locked(ring->server);
	if (!ring->id)
		return;
	ring->stopped = true;
	chore_del(&ring->chore);
	if (ring->nr_parked > FEW_PARKED)
		chore_add(ring->server, &ring->chore, cancel_slowly);
	else
		cancel_slowly(&ring->chore);
	if (!chore_is_due(&ring->undoing))
		cq_discard_backlog(ring);
	ring_stop_polling(ring);
	id_table_del(&ring->server->rings, ring->id);
	ring->id = 0;
	/* What was posted before now still counts, and must be there when the client wakes. */
	cq_publish(ring);
	if (!ring->conn->waker) {
		shutdown(ring->doorbell.fd, SHUT_RDWR);
	} else if (ring->conn->closed) {
		store_relaxed(&ring->conn->waker->lost, true);
		ring->conn->waker->wake(ring->conn->waker);
	}
}

/* @expire takes the timer out. False if the slice was too short to put all in order. */
static bool run_timers(struct server *server, struct timers *timers,
		       void (*expire)(struct timer *timer))
{
	uint64_t now = server_now(server);
	struct timer *first;
	bool sorted;

	slice_begin(&server->slice);
	sorted = timers_sort(timers, now, &server->slice);
	slice_begin(&server->slice);
	while ((first = timers_first(timers)) && first->due <= now && slice_step(&server->slice))
		expire(first);
	return sorted;
}

static void time_out(struct timer *deadline)
{
	request_cancel(container_of(deadline, struct request, deadline), -ETIMEDOUT);
}

static uint64_t first_due(const struct timers *timers)
{
	const struct timer *first = timers_first(timers);

	return first ? first->due : 0;
}

uint64_t deadlines_expire(struct server *server)
{
	/* The maps first, so that a key that is due goes to a reader that is about to give up. */
	bool sorted = run_timers(server, &server->map_timers, maps_expire);

	sorted &= run_timers(server, &server->deadlines, time_out);
	if (!sorted)
		return server_now(server);
	return earlier_deadline(first_due(&server->map_timers), first_due(&server->deadlines));
}
