/*
 * A result's way back to the client.
 *
 * One that took something stays unseen on the proxy's ring until the client acknowledges it. So if
 * the client goes first, the server undoes it as it would for a local process. In a session every
 * result is kept like that, to be sent again after a cut.
 */
#include <string.h>

#include "net/gateway/relay.h"

static const struct stage_cqe *cqe_of(const struct job *job)
{
	const struct ring_mem *mem = &job->ring->ring->mem;

	return &mem->cqes[job->cq_index & mem->mask];
}

/* For a client that acknowledges nothing, the message takes over the references to its buffers. */
static struct message *message_of(struct relay *relay, const struct job *job)
{
	const void *args = cqe_args(job->ring->ring, cqe_of(job));
	struct entry entry = { ENTRY_RESULT, job->ring->id, .cqe = *cqe_of(job) };
	struct message *result;

	entry.cqe.user_data = job_sqe(job)->user_data;
	entry.cqe.opcode = job_sqe(job)->opcode;
	entry.cqe.arg_off = job->cq_index;
	result = message_of_result(&entry, args, relay->ctx->pool);
	if (!result)
		return NULL;
	if (!relay->acks)
		for_each_payload(payload, result)
			payload->holder = (void *)(uintptr_t)payload->record->ref;
	if (!entry.cqe.res && entry.cqe.opcode == STAGE_OP_OPEN)
		hide_card((void *)message_args(result));
	return result;
}

static void send_result(struct relay *relay, const struct job *job)
{
	struct message *result = job->answer ? message_copy(job->answer) : message_of(relay, job);

	if (result)
		result->entry.serial = job->message->entry.serial;
	link_send(relay->link, result);
}

void result_add(struct relay *relay, struct job *job)
{
	list_add_tail(&job->ring->answered, &job->link);
	if (relay->attached && !relay->resuming)
		send_result(relay, job);
}

void results_send_again(struct relay_ring *ring)
{
	const struct job *job;

	list_for_each(job, &ring->answered, link)
		send_result(ring->relay, job);
}

/* What lies before @index belongs to no answered job, but to cancels and undoings. */
static void skip_to(struct relay_ring *ring, uint32_t index)
{
	while (ring->ring->cq_head != index)
		library->ring_cqe_seen(ring->ring);
}

static void retire(struct job *job, bool rejected)
{
	struct relay_ring *ring = job->ring;
	const struct stage_cqe *cqe = job->answer ? NULL : cqe_of(job);

	if (cqe)
		skip_to(ring, job->cq_index);
	if (cqe && rejected) {
		if (!cqe->res && cqe->opcode == STAGE_OP_OPEN)
			throttle_close(ring->relay, cqe->value);
		store_relaxed(&ring->relay->waker.rejecting, true);
		library->ring_discard_head(ring->ring, cqe);
		jobs_submit(ring);
		store_release(&ring->relay->waker.rejecting, false);
	} else if (cqe) {
		(ring->relay->acks ? library->ring_cqe_seen : library->ring_seen_raw)(ring->ring);
	}
	ring->retired++;
	job_free(job);
}

static bool needs_ack(const struct relay *relay, const struct job *job)
{
	return relay->session || (relay->acks && !job->answer && result_needs_ack(cqe_of(job)));
}

void results_retire(struct relay_ring *ring)
{
	struct job *job;

	while ((job = list_first(&ring->answered, struct job, link)) &&
	       !needs_ack(ring->relay, job))
		retire(job, false);
	if (!job)
		skip_to(ring, ring->reaped);
}

int results_acknowledge(struct relay_ring *ring, const struct entry *entry)
{
	uint32_t count = entry->sqe.arg_off;

	while (ring->relay->acks && (int32_t)(count - ring->retired) > 0) {
		struct job *job = list_first(&ring->answered, struct job, link);

		if (!job)
			return fail(-EPROTO, "a result is acknowledged that was not sent");
		retire(job, entry->flags & ENTRY_REJECTS && ring->retired + 1 == count);
	}
	results_retire(ring);
	return 0;
}

void results_acknowledge_all(struct relay_ring *ring)
{
	struct job *job;

	while ((job = list_first(&ring->answered, struct job, link)))
		retire(job, false);
	results_retire(ring);
}
