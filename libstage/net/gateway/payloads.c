/* A request's payloads: their buffers in the server's pool, and discarding the unwanted ones. */
#include <stdlib.h>

#include "net/gateway/relay.h"

bool payloads_may_wait(const struct job *job)
{
	return request_waits_for_room(job_sqe(job)) && message_room(job->message);
}

void payloads_release(struct relay *relay, struct message *message)
{
	if (!list_empty(&message->link))
		return;
	for_each_payload(payload, message) {
		if (payload->holder)
			library->ref_release(relay->ctx, (uintptr_t)payload->holder);
		payload->holder = NULL;
		payload->data = NULL;
	}
}

static int alloc_each(struct relay *relay, struct job *job)
{
	const struct stage_sqe *sqe = job_sqe(job);
	uint16_t flags =
		opcode_returns(sqe->opcode) ? STAGE_SQE_UNDELIVERED : sqe->flags & STAGE_SQE_WAIT;

	for_each_payload(payload, job->message) {
		struct stage_buffer_record buffer;
		int ret = library->alloc_now(relay->ctx->conn, payload->record->nbytes, flags,
					     &buffer);

		if (ret) {
			payloads_release(relay, job->message);
			return ret;
		}
		payload->holder = (void *)(uintptr_t)buffer.ref;
		payload->record->ref = buffer.ref;
		payload->record->offset = buffer.offset;
	}
	return 0;
}

/* A put that has no payloads may still need to see that there is room: see message_room(). */
static int find_room(struct relay *relay, struct job *job)
{
	struct message *message = job->message;
	int ret = 0;

	if (!message->nr_payloads) {
		if (!job->room.ref && payloads_may_wait(job))
			ret = library->alloc_now(relay->ctx->conn, message_room(message),
						 STAGE_SQE_WAIT, &job->room);
		room_give_up(job);
		return ret;
	}
	if (!job->room.ref)
		return alloc_each(relay, job);
	message_place_payloads(message, &job->room);
	message->payloads[0].holder = (void *)(uintptr_t)job->room.ref;
	job->room.ref = 0;
	return 0;
}

int payloads_fetch(struct relay *relay, struct job *job)
{
	struct message *message = job->message;
	int ret = find_room(relay, job);

	if (ret)
		return ret;
	for_each_payload(payload, message) {
		payload->data = relay->ctx->pool + payload->record->offset;
		payload->record->flags = STAGE_TENSOR_COPY;
	}
	job->receiving = true;
	job->bytes = message->separate_bytes;
	relay->receiving_bytes += job->bytes;
	if (job->throttle) {
		job->throttle->bytes += job->bytes;
		job->throttle->nr_receiving++;
	}
	link_receive_payloads(relay->link, message, false);
	return 0;
}

void payloads_settle(struct relay *relay, struct job *job)
{
	if (!job->receiving)
		return;
	job->receiving = false;
	relay->receiving_bytes -= job->bytes;
	if (job->throttle)
		job->throttle->nr_receiving--;
}

/* UCX cannot stop a payload that has begun to move, so that still arrives in its buffer. */
void payloads_drop(struct relay *relay, struct message *message)
{
	struct transfer *transfer = &message->transfer;

	if (!message->nr_separate || transfer->discard)
		return;
	if (relay->attached && !transfer->link)
		link_receive_payloads(relay->link, message, true);
	else if (relay->attached && transfer->pending)
		link_abandon_payloads(relay->link, message);
	transfer->discard = true;
	if (relay->attached && transfer->pending)
		list_add_tail(&relay->draining, &message->link);
}

void payloads_free(struct relay *relay, struct message *message)
{
	message->unowned = true;
	if (list_empty(&message->link))
		free(message);
}

void payloads_drain(struct relay *relay)
{
	struct message *message, *next;

	list_for_each_safe(message, next, &relay->draining, link) {
		if (relay->attached && message->transfer.pending)
			continue;
		list_del(&message->link);
		payloads_release(relay, message);
		if (message->unowned)
			free(message);
	}
}
