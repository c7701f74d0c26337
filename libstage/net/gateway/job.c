/* A request's way through the gateway. */
#include <stdlib.h>

#include "net/gateway/relay.h"

/* Moves the job to @table, or out of any if that is NULL. */
static void index_job(struct job *job, struct hash *table)
{
	if (job->table)
		hash_del(job->table, &job->by_user_data);
	job->table = table;
	if (table)
		hash_add(table, &job->by_user_data, job_sqe(job)->user_data);
}

/* Leaves only what its result needs. */
static void strip(struct job *job)
{
	struct relay *relay = job->ring->relay;

	list_del(&job->link);
	line_leave(job);
	index_job(job, NULL);
	room_give_up(job);
	payloads_settle(relay, job);
	throttle_release(job);
	if (job->throttle) {
		job->throttle->bytes -= job->bytes;
		throttle_unref(job->throttle);
	}
	job->throttle = NULL;
	payloads_drop(relay, job->message);
	payloads_release(relay, job->message);
}

static void forget_serial(struct job *job)
{
	if (job->has_serial)
		hash_del(&job->ring->relay->by_serial, &job->by_serial);
	job->has_serial = false;
}

/* Its job outlasts the results that came before it, which the client is going to reject. */
static bool is_give_up(const struct stage_sqe *sqe)
{
	return sqe->opcode == STAGE_OP_CANCEL && sqe->flags & STAGE_SQE_GIVE_UP;
}

void job_free(struct job *job)
{
	if (is_give_up(job_sqe(job)))
		relay_doubt(job->ring->relay, -1);
	strip(job);
	forget_serial(job);
	job->ring->in_flight--;
	payloads_free(job->ring->relay, job->message);
	free(job->late);
	free(job->answer);
	free(job);
}

void job_enter_line(struct relay *relay, struct job *job)
{
	list_del(&job->link);
	list_add_tail(job->passing ? &relay->passing : &relay->receiving, &job->link);
	if (job->passing)
		line_leave(job);
	else
		line_join(relay, job);
}

static void list_as_started(struct job *job)
{
	line_leave(job);
	list_del(&job->link);
	list_add_tail(&job->ring->started, &job->link);
	job->started = true;
	index_job(job, job_sqe(job)->opcode == STAGE_OP_CANCEL ? NULL : &job->ring->by_user_data);
}

/* Whether the server has the job as a late put, and waits for its payloads. */
static bool is_late(const struct job *job)
{
	return job->held && job->awaited;
}

/* False if the server had just ended it. */
bool job_refuse(struct relay *relay, struct job *job, int err, uint8_t cqe_flags)
{
	bool refused = true;

	if (is_late(job)) {
		refused = library->abort(relay->ctx->conn, job->late, err, cqe_flags);
		list_as_started(job);
	} else {
		job->answer = message_answer_to(job->message, err, cqe_flags);
		if (!job->answer)
			link_fail(relay->link, fail_nomem());
		index_job(job, NULL);
		job_enter_line(relay, job);
	}
	room_give_up(job);
	payloads_settle(relay, job);
	throttle_release(job);
	payloads_drop(relay, job->message);
	return refused;
}

/* Ends a put whose payloads have not arrived. Its answer need not wait for anybody else's. */
static bool abandon(struct relay *relay, struct job *job, int err)
{
	const struct message *message = job->message;
	bool to_come = message->transfer.link ? message->transfer.pending : message->nr_separate;

	if (!to_come && !job->held && !job->wait)
		return false;
	job->passing = true;
	return job_refuse(relay, job, err, 0);
}

/* A cancel of all does not, since a program may submit its puts and then close at once. */
static void cancel_puts_on_their_way(struct relay *relay, struct job *cancel)
{
	struct hash_node *node = hash_find(&cancel->ring->unstarted_puts, job_sqe(cancel)->value);

	while (node) {
		struct job *put = container_of(node, struct job, by_user_data);

		node = hash_match(node->next, node->key);
		cancel->nr_cancelled += abandon(relay, put, -ECANCELED);
	}
}

int job_add(struct relay *relay, struct relay_ring *ring, struct message *message)
{
	struct stage_sqe *sqe = &message->entry.sqe;
	struct job *job;

	/* After a cut, the client repeats requests that are here already. */
	if (relay->session && hash_find(&relay->by_serial, message->entry.serial)) {
		payloads_drop(relay, message);
		payloads_free(relay, message);
		return 0;
	}
	/* Its acks then come last, and what the gateway has withdrawn may not have ended yet. */
	if (ring->in_flight >= (relay->session ? 6 : 2) * ring->ring->entries)
		return fail(-EPROTO, "more requests are in flight than the ring admits");
	job = calloc(1, sizeof(*job));
	if (!job)
		return fail_nomem();
	job->message = message;
	job->ring = ring;
	ring->in_flight++;
	if (is_give_up(sqe))
		relay_doubt(relay, 1);
	sqe->arg_off = 0;
	job->has_serial = relay->session;
	if (job->has_serial)
		hash_add(&relay->by_serial, &job->by_serial, message->entry.serial);
	if (sqe->deadline)
		sqe->deadline = stage_deadline(sqe->deadline);
	if (opcode_puts(sqe->opcode))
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

static int check_supported(const struct relay *relay, const struct stage_sqe *sqe)
{
	const struct put_throttle *throttle =
		opcode_is_read(sqe->opcode) ? throttle_find(relay, sqe->map) : NULL;

	if (sqe->opcode == OP_LATE_PUT || (!relay->acks && sqe->opcode > STAGE_OP_RETURN))
		return fail(-EINVAL, "%u is not an opcode", sqe->opcode);
	if (sqe->opcode == STAGE_OP_ALLOC)
		return fail(-EINVAL, "another host cannot allocate the server's memory");
	if (throttle && throttle->on_gpu && !(sqe->flags & STAGE_SQE_TO_HOST))
		return fail(-ENODEV,
			    "map \"%s\" is on a GPU of another host: read it with STAGE_TO_HOST",
			    throttle->map);
	return 0;
}

bool job_finds_map_full(const struct relay *relay, const struct job *job)
{
	const struct stage_sqe *sqe = job_sqe(job);
	const char *args = message_args(job->message);
	unsigned int nr = 0;

	for (uint32_t at = 0; at < sqe->arg_len; nr++)
		at += record_size((const void *)(args + at));
	return library->put_must_wait(
		relay->ctx->conn, sqe->map,
		sqe->flags & STAGE_SQE_ANY_KEY ? NULL : (const int64_t *)&sqe->key, nr);
}

/* Spares a slow link the payloads of a put that would only be turned away. */
static int check_room(const struct relay *relay, const struct job *job)
{
	const struct stage_sqe *sqe = job_sqe(job);
	const struct job *first = list_first(&relay->receiving, struct job, link);
	bool nowait = sqe->flags & STAGE_SQE_NOWAIT;

	if (!job->throttle || job->held || job->message->separate_bytes < LARGE_PUT ||
	    !(nowait || deadline_passed(sqe->deadline)) || (first && first != job) ||
	    !list_empty(&relay->passing) || !job_finds_map_full(relay, job))
		return 0;
	if (nowait)
		return fail(-EAGAIN, "the request would have to wait");
	return fail(-ETIMEDOUT, "put in map \"%s\": timed out: the map is full",
		    job->throttle->map);
}

bool job_receive(struct relay *relay, struct job *job)
{
	int ret = check_supported(relay, job_sqe(job));

	if (!ret)
		ret = check_room(relay, job);
	if (!ret)
		ret = payloads_fetch(relay, job);
	if (ret == -ENOMEM && payloads_may_wait(job))
		return false;
	if (ret)
		job_refuse(relay, job, ret, 0);
	else
		job_enter_line(relay, job);
	return true;
}

/* The server sees the job's address as the user_data, since the client's need not be unique. */
static bool queue(struct job *job, struct stage_sqe sqe)
{
	struct stage_ring *ring = job->ring->ring;
	bool queued;

	sqe.user_data = (uintptr_t)job;
	if (sqe.opcode == STAGE_OP_CLOSE)
		sqe.value += room_returns_due(job->ring->relay, sqe.map);
	/* It would also undo the results that have been sent, which is for the client to ask. */
	if (sqe.opcode == STAGE_OP_CANCEL && sqe.flags & STAGE_SQE_ALL &&
	    !list_empty(&job->ring->answered))
		sqe.flags &= ~STAGE_SQE_GIVE_UP;
	if (is_give_up(&sqe))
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
	job->answer = message_answer_to(job->message, cancel_result(job->nr_cancelled), 0);
	if (job->answer) {
		finish(relay, job);
		return;
	}
	link_fail(relay->link, fail_nomem());
	job_free(job);
}

/* A cancel still finds it among the unstarted puts. */
static bool start_late(struct job *job)
{
	struct stage_sqe sqe = *job_sqe(job);

	sqe.opcode = OP_LATE_PUT;
	sqe.value = (uintptr_t)job->late;
	if (!queue(job, sqe))
		return false;
	line_leave(job);
	list_del(&job->link);
	list_add_tail(&job->throttle->parked, &job->link);
	job->passing = false;
	return true;
}

static bool start(struct relay *relay, struct job *job)
{
	bool is_cancel = job_sqe(job)->opcode == STAGE_OP_CANCEL;

	if (job->answer) {
		finish(relay, job);
		return true;
	}
	if (is_late(job))
		library->fill(relay->ctx->conn, job->late,
			      (const void *)message_args(job->message));
	else if (job->held)
		return start_late(job);
	else if (!(is_cancel ? queue_cancels(job) : queue(job, *job_sqe(job))))
		return false;
	payloads_settle(relay, job);
	throttle_release(job);
	list_as_started(job);
	if (is_cancel && !job->awaited)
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
	       (!job->receiving || link_payloads_arrived(relay->link, job->message))) {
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

/* A job that has SQEs on the ring, as a cancel may, lasts until their completions. */
static void drop(struct relay *relay, struct job *job)
{
	if (is_late(job)) {
		job->unwanted = true;
		job_refuse(relay, job, -ECANCELED, 0);
		index_job(job, NULL);
		forget_serial(job);
	} else if (job->awaited) {
		list_as_started(job);
	} else {
		job_free(job);
	}
}

static void drop_all(struct relay *relay, struct list *jobs)
{
	struct job *job, *next;

	list_for_each_safe(job, next, jobs, link)
		drop(relay, job);
}

void jobs_drop_unstarted(struct relay *relay)
{
	struct relay_ring *ring;
	struct job *job;

	while ((job = throttles_any_held(relay)))
		drop(relay, job);
	drop_all(relay, &relay->passing);
	drop_all(relay, &relay->receiving);
	drop_all(relay, &relay->incoming);
	list_for_each(ring, &relay->rings, link)
		while ((job = room_any_waiter(ring)))
			drop(relay, job);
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

/* A batch that an ending server has cut short was not cancelled by its client. */
static void report_as_cut_short(const struct job *job)
{
	const struct ring_mem *mem = &job->ring->ring->mem;

	mem->cqes[job->cq_index & mem->mask].res = -EINPROGRESS;
}

static void collect(struct relay *relay, struct job *job, const struct stage_cqe *cqe)
{
	job->awaited--;
	if (cqe->opcode == STAGE_OP_CANCEL) {
		job->nr_cancelled += cqe->res > 0 ? cqe->res : 0;
		if (job->started && !job->awaited)
			finish_cancel(relay, job);
	} else if (job->unwanted) {
		job_free(job);
	} else if (job->withdrawn && !job->cancelled && did_nothing(cqe)) {
		end_withdrawn(relay, job);
	} else {
		job->cq_index = job->ring->reaped;
		if (job->withdrawn && !job->cancelled && cqe->res == -ECANCELED)
			report_as_cut_short(job);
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
			if (cqe->user_data && !room_collect(ring, cqe))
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

	if (!job || !job->receiving || job->held || job->overdue || !job->message->transfer.pending)
		return NULL;
	return job_sqe(job)->deadline ? job : NULL;
}

uint64_t jobs_deadline(const struct relay *relay)
{
	const struct job *job = timed_arrival(relay);

	return job ? job_sqe(job)->deadline : 0;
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
		moved |= throttles_refill(relay);
		moved |= admit_incoming(relay);
	} while (moved && !relay->link->error);
}
