/*
 * Waiting for pool memory. The gateway asks for one buffer for all of a job's payloads, with a
 * request on the job's ring, so it takes its turn as a local client does.
 */
#include <stdlib.h>

#include "net/gateway/relay.h"

/* Its address is the allocation's user_data. It may outlast its job. */
struct room_wait {
	struct list link;
	struct job *job;
};

bool room_wait(struct job *job)
{
	struct room_wait *wait = malloc(sizeof(*wait));
	const struct stage_sqe alloc = { STAGE_OP_ALLOC, .flags = STAGE_SQE_WAIT,
					 .user_data = (uintptr_t)wait,
					 .deadline = job_sqe(job)->deadline,
					 .value = message_room(job->message) };

	if (!wait) {
		job_refuse(job->ring->relay, job, fail_nomem(), STAGE_CQE_UNDONE);
		return true;
	}
	if (!library->ring_queue_raw(job->ring->ring, &alloc, NULL)) {
		free(wait);
		return false;
	}
	wait->job = job;
	job->wait = wait;
	list_add_tail(&job->ring->room_waits, &wait->link);
	if (!job->held) {
		line_leave(job);
		list_del(&job->link);
	}
	jobs_submit(job->ring);
	return true;
}

/* If the ring is too full for the cancel, the buffer is released when it comes. */
void room_give_up(struct job *job)
{
	const struct stage_sqe cancel = { STAGE_OP_CANCEL, .value = (uintptr_t)job->wait };

	if (job->room.ref)
		library->ref_release(job->ring->relay->ctx, job->room.ref);
	job->room.ref = 0;
	if (!job->wait)
		return;
	job->wait->job = NULL;
	job->wait = NULL;
	if (library->ring_queue_raw(job->ring->ring, &cancel, NULL))
		jobs_submit(job->ring);
}

static bool is_due(const struct job *job, uint32_t handle)
{
	return job && !job->answer && request_returns_through(job_sqe(job), handle);
}

uint64_t room_returns_due(const struct relay *relay, uint32_t handle)
{
	const struct relay_ring *ring;
	const struct room_wait *wait;
	const struct job *job;
	uint64_t nr = 0;

	list_for_each(ring, &relay->rings, link)
		list_for_each(wait, &ring->room_waits, link)
			nr += is_due(wait->job, handle);
	list_for_each(job, &relay->incoming, link)
		nr += is_due(job, handle);
	list_for_each(job, &relay->receiving, link)
		nr += is_due(job, handle);
	return nr;
}

/* Takes the buffer out of the completion, or the server would release it again at a hang-up. */
static struct stage_buffer_record take_buffer(struct relay_ring *ring)
{
	struct stage_cqe *cqe = &ring->ring->mem.cqes[ring->reaped & ring->ring->mem.mask];

	cqe->res = -ECANCELED;
	return *(const struct stage_buffer_record *)cqe_args(ring->ring, cqe);
}

bool room_collect(struct relay_ring *ring, const struct stage_cqe *cqe)
{
	struct room_wait *wait = (void *)(uintptr_t)cqe->user_data;
	struct relay *relay = ring->relay;
	struct job *job;

	if (cqe->opcode != STAGE_OP_ALLOC)
		return false;
	job = wait->job;
	list_del(&wait->link);
	free(wait);
	if (!job) {
		if (!cqe->res)
			library->ref_release(relay->ctx, take_buffer(ring).ref);
		return true;
	}
	job->wait = NULL;
	/* A cancel of all has ended the wait, but the tuple must still go back. */
	if (cqe->res == -ECANCELED && opcode_returns(job_sqe(job)->opcode)) {
		job->passing = false;
		list_add_head(&relay->incoming, &job->link);
		line_join(relay, job);
		return true;
	}
	job->passing = cqe->res;
	if (cqe->res) {
		error_set("%.*s", (int)cqe->arg_len, (const char *)cqe_args(ring->ring, cqe));
		/* The flag stops the client from waiting for local memory and trying again. */
		job_refuse(relay, job, cqe->res, STAGE_CQE_UNDONE);
		return true;
	}
	job->room = take_buffer(ring);
	if (!job->held)
		job_receive(relay, job);
	return true;
}

struct job *room_any_waiter(const struct relay_ring *ring)
{
	const struct room_wait *wait;

	list_for_each(wait, &ring->room_waits, link)
		if (wait->job)
			return wait->job;
	return NULL;
}

void room_waits_free(struct relay_ring *ring)
{
	struct room_wait *wait, *next;

	list_for_each_safe(wait, next, &ring->room_waits, link)
		free(wait);
}
