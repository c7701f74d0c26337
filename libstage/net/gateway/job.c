/* A request's way through the gateway. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "net/gateway/relay.h"

/* A put of at least this size that may not wait is refused by a full map before its bytes move. */
#define LARGE_PUT (1 << 20)

/* Moves the job to @table, or out of any if that is NULL. */
static void index_job(struct job *job, struct hash *table)
{
	if (job->table)
		hash_del(job->table, &job->by_user_data);
	job->table = table;
	if (table)
		hash_add(table, &job->by_user_data, job_sqe(job)->user_data);
}

static void release_payloads(struct relay *relay, struct message *message)
{
	for_each_payload(payload, message) {
		if (payload->holder)
			library->ref_release(relay->ctx, (uintptr_t)payload->holder);
		payload->holder = NULL;
		payload->data = NULL;
	}
}

/* Leaves only what its result needs. */
static void strip(struct job *job)
{
	list_del(&job->link);
	line_leave(job);
	index_job(job, NULL);
	if (job->throttle) {
		job->throttle->bytes -= job->bytes;
		throttle_unref(job->throttle);
	}
	job->throttle = NULL;
	release_payloads(job->ring->relay, job->message);
}

void job_free(struct job *job)
{
	strip(job);
	job->ring->in_flight--;
	if (job->has_serial)
		hash_del(&job->ring->relay->by_serial, &job->by_serial);
	free(job->message);
	free(job->answer);
	free(job);
}

static struct message *answer_to(const struct job *job, int res)
{
	const struct stage_sqe *sqe = job_sqe(job);

	return message_answer(
		ENTRY_RESULT, job->ring->id,
		(struct stage_cqe){ sqe->user_data, res, sqe->opcode, .key = sqe->key });
}

static void move_to_receiving(struct relay *relay, struct job *job)
{
	list_del(&job->link);
	list_add_tail(job->passing ? &relay->passing : &relay->receiving, &job->link);
	if (job->passing)
		line_leave(job);
	else
		line_join(relay, job);
	relay->receiving_bytes += job->bytes;
}

static void set_answer(struct relay *relay, struct job *job, int err)
{
	job->answer = answer_to(job, err);
	if (!job->answer)
		link_fail(relay->link, fail_nomem());
	index_job(job, NULL);
	move_to_receiving(relay, job);
}

void job_refuse(struct relay *relay, struct job *job, int err)
{
	set_answer(relay, job, err);
	link_receive_payloads(relay->link, job->message, true);
}

/* Ends a put whose payloads have not arrived. False if they have, or cannot be stopped. */
static bool abandon(struct relay *relay, struct job *job, int err)
{
	struct message *message = job->message;
	bool asked = message->transfer.link;

	if (!message->nr_separate ||
	    (asked && (!message->transfer.pending || !link_abandon_payloads(relay->link, message))))
		return false;
	job->passing = true;
	if (!asked) {
		job_refuse(relay, job, err);
		return true;
	}
	if (job->throttle) {
		job->throttle->bytes -= job->bytes;
		job->throttle->nr_receiving--;
		job->throttle->may_be_demanded = true;
	}
	relay->receiving_bytes -= job->bytes;
	job->bytes = 0;
	set_answer(relay, job, err);
	return true;
}

/* A cancel of all does not, since a program may submit its puts and then close at once. */
static void cancel_puts_on_their_way(struct relay *relay, struct job *cancel)
{
	struct hash_node *node = hash_find(&cancel->ring->unstarted_puts, job_sqe(cancel)->value);

	while (node) {
		struct job *put = container_of(node, struct job, by_user_data);

		node = hash_match(node->next, node->key);
		cancel->nr_cancelled += !put->throttled && abandon(relay, put, -ECANCELED);
	}
}

/* False if the session has the request already. Then it only waits for its payloads to go. */
static bool index_by_serial(struct relay *relay, struct job *job)
{
	uint32_t serial = job->message->entry.serial;

	job->repeated = hash_find(&relay->by_serial, serial);
	job->has_serial = !job->repeated;
	if (job->has_serial) {
		hash_add(&relay->by_serial, &job->by_serial, serial);
		return true;
	}
	list_add_tail(&relay->passing, &job->link);
	link_receive_payloads(relay->link, job->message, true);
	return false;
}

int job_add(struct relay *relay, struct relay_ring *ring, struct message *message)
{
	struct stage_sqe *sqe = &message->entry.sqe;
	struct job *job;

	/* After a cut, a request may be here twice, beside a result whose ack is yet to come. */
	if (ring->in_flight >= (relay->session ? 6 : 2) * ring->ring->entries)
		return fail(-EPROTO, "more requests are in flight than the ring admits");
	job = calloc(1, sizeof(*job));
	if (!job)
		return fail_nomem();
	job->message = message;
	job->ring = ring;
	ring->in_flight++;
	sqe->arg_off = 0;
	if (relay->session && !index_by_serial(relay, job))
		return 0;
	if (sqe->deadline)
		sqe->deadline = stage_deadline(sqe->deadline);
	if (sqe->opcode == STAGE_OP_PUT)
		index_job(job, &ring->unstarted_puts);
	if (sqe->opcode == STAGE_OP_CANCEL && !(sqe->flags & STAGE_SQE_ALL))
		cancel_puts_on_their_way(relay, job);
	job->passing = (!list_empty(&relay->incoming) || !list_empty(&relay->receiving)) &&
		       line_may_pass(relay, job);
	list_add_tail(&relay->incoming, &job->link);
	if (job->passing && throttles_admit(relay, job))
		return 0;
	job->passing = false;
	line_join(relay, job);
	return 0;
}

/* With @watch, the relay is woken when a failure may have passed. */
static int alloc_payloads(struct relay *relay, struct message *message, bool watch)
{
	uint64_t wanted = 0;

	for_each_payload(payload, message)
		wanted += watch ? payload->record->nbytes : 0;
	for_each_payload(payload, message) {
		struct stage_buffer_record buffer;
		int ret = library->alloc_now(relay->ctx->conn, payload->record->nbytes, wanted,
					     &buffer);

		if (ret) {
			release_payloads(relay, message);
			return ret;
		}
		payload->holder = (void *)(uintptr_t)buffer.ref;
		payload->data = relay->ctx->pool + buffer.offset;
		payload->record->ref = buffer.ref;
		payload->record->offset = buffer.offset;
		payload->record->flags = STAGE_TENSOR_COPY;
	}
	return 0;
}

static bool could_ever_fit(const struct relay *relay, const struct message *message)
{
	uint64_t size = 0;

	for_each_payload(payload, message)
		size += align_up(payload->record->nbytes, getpagesize());
	return size <= relay->pool_limit;
}

static int check_supported(const struct relay *relay, const struct stage_sqe *sqe)
{
	const struct put_throttle *throttle =
		opcode_is_read(sqe->opcode) ? throttle_find(relay, sqe->map) : NULL;

	if (!relay->acks && sqe->opcode > STAGE_OP_RETURN)
		return fail(-EINVAL, "%u is not an opcode of this client's version", sqe->opcode);
	if (sqe->opcode == STAGE_OP_ALLOC)
		return fail(-EINVAL, "another host cannot allocate the server's memory");
	if (throttle && throttle->on_gpu && !(sqe->flags & STAGE_SQE_TO_HOST))
		return fail(-ENODEV,
			    "map \"%s\" is on a GPU of another host: read it with STAGE_TO_HOST",
			    throttle->map);
	return 0;
}

/* Spares a slow link the payloads of a put that would only be turned away. */
static int check_room(const struct relay *relay, const struct job *job)
{
	const struct stage_sqe *sqe = job_sqe(job);
	const struct job *first = list_first(&relay->receiving, struct job, link);
	const char *args = message_args(job->message);
	bool nowait = sqe->flags & STAGE_SQE_NOWAIT;
	unsigned int nr = 0;

	if (!job->throttle || job->message->separate_bytes < LARGE_PUT ||
	    !(nowait || deadline_passed(sqe->deadline)) || (first && first != job) ||
	    !list_empty(&relay->passing))
		return 0;
	for (uint32_t at = 0; at < sqe->arg_len; nr++)
		at += record_size((const void *)(args + at));
	if (!library->put_must_wait(
		    relay->ctx->conn, sqe->map,
		    sqe->flags & STAGE_SQE_ANY_KEY ? NULL : (const int64_t *)&sqe->key, nr))
		return 0;
	if (nowait)
		return fail(-EAGAIN, "the request would have to wait");
	return fail(-ETIMEDOUT, "put in map \"%s\": timed out: the map is full",
		    job->throttle->map);
}

bool job_receive(struct relay *relay, struct job *job)
{
	const struct stage_sqe *sqe = job_sqe(job);
	bool may_wait = job->throttle && sqe->flags & STAGE_SQE_WAIT;
	int ret = check_supported(relay, sqe);

	if (!ret)
		ret = check_room(relay, job);
	if (!ret)
		ret = alloc_payloads(relay, job->message, may_wait);
	may_wait &= ret == -ENOMEM;
	if (may_wait && could_ever_fit(relay, job->message))
		return false;
	if (ret) {
		job_refuse(relay, job, ret);
		/* The flag stops the client from waiting for local memory and trying again. */
		if (may_wait && job->answer)
			job->answer->entry.cqe.flags = STAGE_CQE_UNDONE;
		return true;
	}
	job->bytes = job->throttle ? job->message->separate_bytes : 0;
	if (job->throttle) {
		job->throttle->bytes += job->bytes;
		job->throttle->nr_receiving++;
	}
	link_receive_payloads(relay->link, job->message, false);
	move_to_receiving(relay, job);
	return true;
}

/* The server sees the job's address as the user_data, since the client's need not be unique. */
static bool queue(struct job *job, struct stage_sqe sqe)
{
	struct stage_ring *ring = job->ring->ring;
	bool queued;

	sqe.user_data = (uintptr_t)job;
	/* It would also undo the results that have been sent, which is for the client to ask. */
	if (sqe.opcode == STAGE_OP_CANCEL && sqe.flags & STAGE_SQE_ALL &&
	    !list_empty(&job->ring->answered))
		sqe.flags &= ~STAGE_SQE_GIVE_UP;
	if (sqe.opcode == STAGE_OP_CANCEL && sqe.flags & STAGE_SQE_GIVE_UP)
		queued = !library->ring_queue_give_up(ring, sqe.flags, sqe.value, sqe.user_data);
	else
		queued = library->ring_queue_raw(ring, &sqe, message_args(job->message));
	job->awaited += queued;
	return queued;
}

/* Returns the newest match first: cancelling an older put could admit one queued behind it. */
static struct job *next_to_cancel(const struct job *cancel)
{
	struct hash_node *node;

	hash_for_each_match(node, &cancel->ring->by_user_data, job_sqe(cancel)->value) {
		struct job *target = container_of(node, struct job, by_user_data);

		if (!target->cancelled)
			return target;
	}
	return NULL;
}

/* False if the ring is full. The next call continues with the remaining targets. */
static bool queue_cancels(struct job *job)
{
	struct stage_sqe sqe = *job_sqe(job);
	struct job *target;

	if (sqe.flags & STAGE_SQE_ALL) {
		list_for_each(target, &job->ring->started, link)
			target->cancelled = true;
		return queue(job, sqe);
	}
	while ((target = next_to_cancel(job))) {
		sqe.value = (uintptr_t)target;
		if (!queue(job, sqe))
			return false;
		target->cancelled = true;
	}
	return true;
}

static void finish(struct relay *relay, struct job *job)
{
	strip(job);
	result_add(relay, job);
}

static void finish_cancel(struct relay *relay, struct job *job)
{
	int res = (int)job->nr_cancelled ?: fail(-ENOENT, "no such request is parked");

	job->answer = answer_to(job, res);
	if (job->answer) {
		finish(relay, job);
		return;
	}
	link_fail(relay->link, fail_nomem());
	job_free(job);
}

static void stop_receiving(struct relay *relay, struct job *job)
{
	relay->receiving_bytes -= job->bytes;
	if (job->throttle && !job->answer) {
		job->throttle->nr_receiving--;
		job->throttle->may_be_demanded = true;
	}
}

static void list_as_started(struct job *job)
{
	line_leave(job);
	list_del(&job->link);
	list_add_tail(&job->ring->started, &job->link);
	job->started = true;
}

static bool start(struct relay *relay, struct job *job)
{
	bool is_cancel = job_sqe(job)->opcode == STAGE_OP_CANCEL;

	if (job->repeated) {
		job_free(job);
		return true;
	}
	if (job->answer) {
		finish(relay, job);
		return true;
	}
	if (!(is_cancel ? queue_cancels(job) : queue(job, *job_sqe(job))))
		return false;
	stop_receiving(relay, job);
	list_as_started(job);
	if (!is_cancel)
		index_job(job, &job->ring->by_user_data);
	else if (!job->awaited)
		finish_cancel(relay, job);
	return true;
}

void jobs_submit(struct relay_ring *ring)
{
	int ret;

	/* Clear the flag, so that this call's own completions ring no doorbell. */
	store_relaxed(&ring->ring->mem.header->client_asleep, 0);
	ret = library->ring_submit(ring->ring);
	link_fail(ring->relay->link, ret < 0 ? ret : 0);
}

static struct job *next_to_start(struct relay *relay)
{
	return list_first(list_empty(&relay->passing) ? &relay->receiving : &relay->passing,
			  struct job, link);
}

/* Submits whenever the ring changes, which keeps the requests of all rings in order. */
static bool start_received(struct relay *relay)
{
	struct relay_ring *ring = NULL;
	bool any = false;
	struct job *job;

	while (!relay->link->error && (job = next_to_start(relay)) &&
	       link_payloads_arrived(relay->link, job->message)) {
		if (ring && ring != job->ring)
			jobs_submit(ring);
		ring = job->ring;
		if (!start(relay, job))
			break;
		any = true;
	}
	if (ring)
		jobs_submit(ring);
	return any;
}

void jobs_drop_unstarted(struct relay *relay)
{
	struct job *job;

	while ((job = next_to_start(relay))) {
		stop_receiving(relay, job);
		/* A cancel that has some of its SQEs on the ring must wait for their completions.
		 */
		if (job->awaited)
			list_as_started(job);
		else
			job_free(job);
	}
	while ((job = list_first(&relay->incoming, struct job, link)))
		job_free(job);
	throttles_drop_jobs(relay);
}

/* The cancel has no user_data, so its completion is skipped. False if the ring is full. */
static bool queue_own_cancel(struct relay_ring *ring, uint16_t flags, const struct job *target)
{
	const struct stage_sqe sqe = { STAGE_OP_CANCEL, .flags = flags,
				       .value = (uintptr_t)target };

	return library->ring_queue_raw(ring->ring, &sqe, NULL);
}

void jobs_withdraw(struct relay *relay, bool all)
{
	struct relay_ring *ring;
	struct job *job;

	list_for_each(ring, &relay->rings, link) {
		if (all)
			queue_own_cancel(ring, STAGE_SQE_ALL, NULL);
		list_for_each(job, &ring->started, link)
			job->withdrawn |= all || (opcode_is_read(job_sqe(job)->opcode) &&
						  queue_own_cancel(ring, 0, job));
		jobs_submit(ring);
	}
}

/* If the client is back already, it may have repeated the request in vain, so that starts anew. */
static void end_withdrawn(struct relay *relay, struct job *job)
{
	if (!relay->attached || relay->linger_until) {
		job_free(job);
		return;
	}
	strip(job);
	job->withdrawn = job->started = false;
	list_add_tail(&relay->passing, &job->link);
}

static void track_handles(struct relay *relay, const struct job *job, const struct stage_cqe *cqe)
{
	if (!cqe->res && cqe->opcode == STAGE_OP_CLOSE)
		throttle_close(relay, job_sqe(job)->map);
	if (!cqe->res && cqe->opcode == STAGE_OP_OPEN)
		link_fail(relay->link,
			  throttle_open(relay, cqe->value, cqe_args(job->ring->ring, cqe)));
}

static bool did_nothing(const struct stage_cqe *cqe)
{
	return cqe->res == -ECANCELED && !(cqe->opcode == STAGE_OP_PUT_BATCH && cqe->value);
}

static void collect(struct relay *relay, struct job *job, const struct stage_cqe *cqe)
{
	job->awaited--;
	if (cqe->opcode == STAGE_OP_CANCEL) {
		job->nr_cancelled += cqe->res > 0 ? cqe->res : 0;
		if (job->started && !job->awaited)
			finish_cancel(relay, job);
	} else if (job->withdrawn && !job->cancelled && did_nothing(cqe)) {
		end_withdrawn(relay, job);
	} else {
		job->cq_index = job->ring->reaped;
		track_handles(relay, job, cqe);
		finish(relay, job);
	}
}

/*
 * A client of 0.1.0 acknowledges nothing, so the best that can be done is to send it no key once it
 * has left. Asking the link costs a system call, so that is done once for a batch.
 */
bool jobs_reap(struct relay *relay)
{
	bool any = false, may_send = relay->acks;
	const struct stage_cqe *cqe;
	struct relay_ring *ring;

	list_for_each(ring, &relay->rings, link) {
		for (; (cqe = library->ring_peek_at(ring->ring, ring->reaped)); ring->reaped++) {
			if (!may_send && result_needs_ack(cqe)) {
				if (relay->said_goodbye || link_is_ending(relay->link))
					break;
				may_send = true;
			}
			if (cqe->user_data)
				collect(relay, (void *)(uintptr_t)cqe->user_data, cqe);
			any = true;
		}
		results_retire(ring);
	}
	return any;
}

/* The next put to start, while its payloads are on their way and its deadline is to come. */
static struct job *timed_arrival(const struct relay *relay)
{
	struct job *job = list_first(&relay->receiving, struct job, link);

	if (!job || job->answer || job->overdue || !job->message->transfer.pending)
		return NULL;
	return job_sqe(job)->deadline ? job : NULL;
}

uint64_t jobs_deadline(const struct relay *relay)
{
	const struct job *job = timed_arrival(relay);

	return earlier_deadline(throttles_deadline(relay), job ? job_sqe(job)->deadline : 0);
}

/* A deadline bounds the wait for room, so a put that has room goes on arriving. */
static bool expire_arrival(struct relay *relay)
{
	struct job *job = timed_arrival(relay);
	int ret;

	if (!job || !deadline_passed(job_sqe(job)->deadline))
		return false;
	job->overdue = true;
	ret = check_room(relay, job);
	return ret && abandon(relay, job, ret);
}

static bool admit_incoming(struct relay *relay)
{
	struct job *job;
	bool any = false;

	while ((job = list_first(&relay->incoming, struct job, link)) &&
	       throttles_admit(relay, job))
		any = true;
	return any;
}

void jobs_advance(struct relay *relay)
{
	bool moved;

	/* A give-up has to start before the result that it undoes is reaped. */
	if (relay->nr_cancels)
		admit_incoming(relay);
	do {
		moved = start_received(relay);
		moved |= jobs_reap(relay);
		moved |= expire_arrival(relay);
		moved |= throttles_attend(relay);
		moved |= throttles_refill(relay);
		moved |= admit_incoming(relay);
	} while (moved && !relay->link->error);
}
