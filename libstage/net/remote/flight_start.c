/*
 * Starting a flight on the inner context.
 *
 * Messages start in the order that they came. A put first needs room in the server's pool. While
 * it waits for that, only the requests that need not follow it go on. A return may pass the pool's
 * limit, so it seldom waits.
 */
#include "net/remote/flight.h"

static uint64_t returns_due(const struct way *way, uint32_t handle)
{
	const struct flight *flight;
	uint64_t nr = 0;

	list_for_each(flight, &way->waiting, link)
		nr += request_returns_through(sqe_of(flight), handle);
	return nr;
}

static bool queue(struct way *way, struct flight *flight, struct stage_sqe sqe)
{
	struct stage_ring *ring = ring_of(way, flight)->ring;
	bool queued;

	sqe.user_data = (uintptr_t)flight;
	sqe.arg_off = 0;
	if (sqe.opcode == STAGE_OP_CLOSE)
		sqe.value += returns_due(way, sqe.map);
	if (sqe.opcode == STAGE_OP_CANCEL && sqe.flags & STAGE_SQE_GIVE_UP)
		queued = !library->ring_queue_give_up(ring, sqe.flags, sqe.value, sqe.user_data);
	else
		queued = library->ring_queue_raw(ring, &sqe, message_args(flight->message));
	flight->awaited += queued;
	return queued;
}

static bool lacks_room(const struct flight *flight)
{
	return !flight->room.ref && message_room(flight->message);
}

void flight_ask_for_room(struct way *way, struct flight *flight)
{
	struct stage_sqe alloc = { STAGE_OP_ALLOC };

	if (flight->allocating || !lacks_room(flight) || !ring_of(way, flight))
		return;
	if (flight->short_of_room) {
		alloc.flags = STAGE_SQE_WAIT;
		alloc.deadline = sqe_of(flight)->deadline;
	} else if (opcode_returns(sqe_of(flight)->opcode)) {
		alloc.flags = STAGE_SQE_UNDELIVERED;
	}
	alloc.value = message_room(flight->message);
	flight->allocating = queue(way, flight, alloc);
}

static void end_waiting(struct way *way)
{
	struct inner_ring *ring;

	list_for_each(ring, &way->rings, link)
		ring->blocked = false;
	list_splice_tail(&way->waiting, &way->queue);
	list_splice_tail(&way->queue, &way->waiting);
}

int flight_take_room(struct remote *remote, struct flight *flight, const struct stage_cqe *cqe)
{
	struct way *way = remote->way;
	const void *args = cqe_args(ring_of(way, flight)->ring, cqe);
	bool had_waited = flight->short_of_room;

	flight->allocating = false;
	end_waiting(way);
	/* A cancel of all has ended the wait, but the tuple must still go back. */
	if (cqe->res == -ECANCELED && opcode_returns(sqe_of(flight)->opcode))
		return 0;
	flight->short_of_room =
		cqe->res == -ENOMEM && !had_waited && request_waits_for_room(sqe_of(flight));
	if (!cqe->res)
		flight->room = *(const struct stage_buffer_record *)args;
	if (flight->cancelled)
		return flight_answer(remote, flight, -ECANCELED, 0);
	if (!cqe->res || flight->short_of_room)
		return 0;
	error_set("%.*s", (int)cqe->arg_len, (const char *)args);
	/* The flag stops the client from waiting for local memory and trying again. */
	return flight_answer(remote, flight, cqe->res, had_waited ? STAGE_CQE_UNDONE : 0);
}

static void fill_room(const struct way *way, const struct flight *flight)
{
	message_place_payloads(flight->message, &flight->room);
	for_each_payload(payload, flight->message) {
		struct stage_tensor_record *record = payload->record;

		record->flags = way->inner->features & STAGE_FEAT_COPIES ? STAGE_TENSOR_COPY : 0;
		memcpy(way->inner->pool + record->offset, payload->data, record->nbytes);
	}
}

/* False if the ring is full. */
static bool queue_cancels(struct way *way, struct flight *cancel)
{
	struct stage_sqe sqe = *sqe_of(cancel);
	struct hash_node *node;

	/* Giving all up would take the flights' rooms too, so those results are sent back. */
	if (sqe.flags & STAGE_SQE_ALL) {
		sqe.flags &= ~STAGE_SQE_GIVE_UP;
		return queue(way, cancel, sqe);
	}
	hash_for_each_match(node, &ring_of(way, cancel)->by_user_data, sqe_of(cancel)->value) {
		struct flight *target = container_of(node, struct flight, by_user_data);

		sqe.value = (uintptr_t)target;
		if (!target->cancelled && !queue(way, cancel, sqe))
			return false;
		target->cancelled = true;
	}
	return true;
}

/* False if the ring is full. A flight that is allocating ends with that allocation. */
static bool cancel_waiting(struct remote *remote, struct flight *cancel)
{
	struct way *way = remote->way;
	struct flight *flight, *next;

	list_for_each_safe(flight, next, &way->waiting, link) {
		const struct stage_sqe sqe = { STAGE_OP_CANCEL, .value = (uintptr_t)flight };

		if (ring_of(way, flight) != ring_of(way, cancel) || flight->cancelled ||
		    opcode_returns(sqe_of(flight)->opcode) ||
		    !cancel_names(sqe_of(cancel), sqe_of(flight)->user_data))
			continue;
		if (!flight->allocating) {
			cancel->nr_cancelled++;
			flight_answer(remote, flight, -ECANCELED, 0);
		} else if (queue(way, cancel, sqe)) {
			flight->cancelled = true;
		} else {
			return false;
		}
	}
	return true;
}

/* Returns, acks and nacks wait for no other flight: they may free memory, or precede a close. */
static bool follows_a_waiter(const struct way *way, const struct flight *flight)
{
	const struct stage_sqe *sqe = sqe_of(flight);

	if (opcode_returns(sqe->opcode) || sqe->opcode == STAGE_OP_ACK ||
	    sqe->opcode == STAGE_OP_NACK)
		return false;
	return ring_of(way, flight)->blocked || (follows_all(sqe) && !list_empty(&way->waiting));
}

/* A return does only if it has no map: later pops would overwrite the ring's record of its pop. */
static bool blocks_its_ring(const struct stage_sqe *sqe)
{
	return !opcode_returns(sqe->opcode) || !sqe->map;
}

/* One that is behind another gives up its room, which that one may be waiting for. */
static bool must_wait(struct way *way, struct flight *flight)
{
	bool is_behind = follows_a_waiter(way, flight);

	if (!is_behind)
		flight_ask_for_room(way, flight);
	if (!is_behind && !(flight->short_of_room && flight->allocating))
		return false;
	if (flight->room.ref)
		library->ref_release(way->inner, flight->room.ref);
	flight->room.ref = 0;
	ring_of(way, flight)->blocked |= blocks_its_ring(sqe_of(flight));
	list_del(&flight->link);
	list_add_tail(&way->waiting, &flight->link);
	return true;
}

/*
 * A posted put must start before the handle's next call, which comes on another ring. The client
 * takes that for granted once this context has taken the put.
 */
static bool keep_behind_posted(struct way *way, const struct flight *flight)
{
	const struct stage_sqe catch_up = { STAGE_OP_CATCH_UP, .map = sqe_of(flight)->map };
	struct inner_ring *own = ring_of(way, flight), *ring;
	bool behind = false;

	own->posts |= sqe_of(flight)->flags & STAGE_SQE_POSTED;
	if (!catch_up.map || way->last_ring == flight->message->entry.ring)
		return true;
	list_for_each(ring, &way->rings, link) {
		if (ring == own || !ring->posts ||
		    load_acquire(&ring->ring->mem.header->sq_head) == ring->ring->sq_tail)
			continue;
		library->ring_submit(ring->ring);
		behind = true;
	}
	if (behind && !library->ring_queue_raw(own->ring, &catch_up, NULL))
		return false;
	way->last_ring = flight->message->entry.ring;
	return true;
}

int flight_start(struct remote *remote, struct flight *flight)
{
	struct way *way = remote->way;
	struct inner_ring *ring = ring_of(way, flight);
	const struct stage_sqe *sqe = sqe_of(flight);

	if (sqe->opcode == STAGE_OP_CANCEL) {
		if (!cancel_waiting(remote, flight) || !queue_cancels(way, flight))
			return -EAGAIN;
	} else {
		if (must_wait(way, flight))
			return 0;
		if (lacks_room(flight))
			return -EAGAIN;
		if (!keep_behind_posted(way, flight))
			return -EAGAIN;
		fill_room(way, flight);
		if (!queue(way, flight, *sqe)) {
			/* Its completion tells when the server has emptied the argument area. */
			library->ring_queue_raw(ring->ring, &(struct stage_sqe){ STAGE_OP_NOP },
						NULL);
			return -EAGAIN;
		}
		hash_add(&ring->by_user_data, &flight->by_user_data, sqe->user_data);
		flight->indexed = true;
	}
	list_del(&flight->link);
	list_add_tail(&ring->started, &flight->link);
	flight->started = true;
	return flight->awaited ?
		       0 :
		       flight_answer(remote, flight, cancel_result(flight->nr_cancelled), 0);
}
