/* Ending a flight: its result is copied out of the server's memory, and goes to the client. */
#include <stdlib.h>

#include "net/remote/flight.h"

void flight_free(struct way *way, struct flight *flight)
{
	list_del(&flight->link);
	if (flight->indexed)
		hash_del(&ring_of(way, flight)->by_user_data, &flight->by_user_data);
	if (flight->room.ref)
		library->ref_release(way->inner, flight->room.ref);
	list_add_tail(&way->spent, &flight->message->link);
	free(flight);
}

void flights_free(struct way *way, struct list *flights)
{
	struct flight *flight, *next;

	list_for_each_safe(flight, next, flights, link)
		flight_free(way, flight);
}

int flight_deliver(struct remote *remote, struct message *message)
{
	int ret;

	pthread_mutex_lock(&remote->lock);
	remote->lost_a_message |= !message;
	ret = message ? remote_deliver(remote, message) : fail_nomem();
	pthread_mutex_unlock(&remote->lock);
	return ret;
}

int flight_answer(struct remote *remote, struct flight *flight, int res, uint8_t flags)
{
	struct message *result = message_answer_to(flight->message, res, flags);

	flight_free(remote->way, flight);
	return flight_deliver(remote, result);
}

/* Returns the copy, or NULL. */
static struct message *copy_result(struct remote *remote, const struct flight *flight,
				   const struct stage_cqe *cqe)
{
	struct way *way = remote->way;
	const struct stage_ring *ring = ring_of(way, flight)->ring;
	const struct entry *request = &flight->message->entry;
	struct entry entry = { ENTRY_RESULT, request->ring, .serial = request->serial,
			       .cqe = *cqe };
	const char *sources[STAGE_MAX_FIELDS] = { NULL };
	struct message *result;
	uint32_t nr;
	int ret;

	entry.cqe.user_data = request->sqe.user_data;
	entry.cqe.arg_off = ring->cq_head;
	result = message_of_result(&entry, cqe_args(ring, cqe), way->inner->pool);
	if (!result || !result->nr_payloads)
		return result;
	nr = result->nr_payloads;
	for (uint32_t i = 0; i < nr; i++)
		sources[i] = result->payloads[i].data;
	pthread_mutex_lock(&remote->lock);
	ret = remote_alloc_payloads(remote, result);
	pthread_mutex_unlock(&remote->lock);
	if (ret) {
		free(result);
		return NULL;
	}
	for (uint32_t i = 0; i < nr; i++)
		memcpy(result->payloads[i].data, sources[i], result->payloads[i].record->nbytes);
	return result;
}

static int collect(struct remote *remote, struct flight *flight, const struct stage_cqe *cqe)
{
	struct message *result;

	flight->awaited--;
	if (flight->allocating)
		return flight_take_room(remote, flight, cqe);
	if (cqe->opcode == STAGE_OP_CANCEL) {
		flight->nr_cancelled += cqe->res > 0 ? cqe->res : 0;
		return flight->started && !flight->awaited ?
			       flight_answer(remote, flight, cancel_result(flight->nr_cancelled),
					     0) :
			       0;
	}
	result = copy_result(remote, flight, cqe);
	flight_free(remote->way, flight);
	return flight_deliver(remote, result);
}

/* Only the client's own requests have user_data. Returns whether there was any, or an error. */
static int reap_ring(struct remote *remote, struct stage_ring *ring)
{
	const struct stage_cqe *cqe;
	bool any = false;

	for (; (cqe = library->ring_peek_at(ring, ring->cq_head)); any = true) {
		struct flight *flight = (void *)(uintptr_t)cqe->user_data;
		int ret = flight ? collect(remote, flight, cqe) : 0;

		if (ret) {
			library->ring_discard_head(ring, cqe);
			return ret;
		}
		library->ring_cqe_seen(ring);
	}
	return any;
}

int flights_reap(struct remote *remote)
{
	const struct way *way = remote->way;
	const struct inner_ring *ring;

	for (bool any = true; any;) {
		any = false;
		list_for_each(ring, &way->rings, link) {
			int ret = reap_ring(remote, ring->ring);

			if (ret < 0)
				return ret;
			any |= ret;
		}
	}
	return 0;
}
