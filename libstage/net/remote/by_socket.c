/*
 * The route to a server on this host, for a context that reconnects. It opens an ordinary inner
 * context on each server in turn, with a ring for each of the client's, and copies the payloads.
 * So nothing that the client holds lies in the memory of a server that may end.
 *
 * Messages start in the order that they came. A put first needs room in the server's pool. While
 * it waits for that, only the requests that need not follow it go on.
 */
#include <stdlib.h>

#include "net/remote/remote.h"

struct inner_ring {
	struct list link;
	struct stage_ring *ring;
	struct watch doorbell;
	bool rang;
	bool posts;	     /* it has carried a posted put */
	bool blocked;	     /* it has a flight that is waiting */
	struct list started; /* flights */
	struct hash by_user_data;
};

/* A message on its way. The server sees its address as the user_data. */
struct flight {
	struct list link;
	struct message *message;
	struct hash_node by_user_data;
	bool indexed;
	bool allocating, cancelled;
	bool short_of_room;		 /* the pool was full, and it may wait */
	struct stage_buffer_record room; /* for all its payloads */
	/* A cancel becomes one SQE for each flight that has the user_data to cancel. */
	unsigned int awaited, nr_cancelled;
	bool started;
};

struct way {
	struct stage_open_opts opts;
	struct stage_ctx *inner;
	struct watch death;
	struct list queue;   /* flights */
	struct list waiting; /* those that are short of room, and those behind them */
	struct list spent;   /* requests, to be freed under the lock */
	struct list rings;
	uint32_t last_ring; /* of the last request that started */
	struct inner_ring *rings_by_id[STAGE_MAX_RINGS + 1];
};

static struct stage_sqe *sqe_of(const struct flight *flight)
{
	return &flight->message->entry.sqe;
}

static struct inner_ring *ring_of(const struct way *way, const struct flight *flight)
{
	return way->rings_by_id[flight->message->entry.ring];
}

static void flight_free(struct way *way, struct flight *flight)
{
	list_del(&flight->link);
	if (flight->indexed)
		hash_del(&ring_of(way, flight)->by_user_data, &flight->by_user_data);
	if (flight->room.ref)
		library->ref_release(way->inner, flight->room.ref);
	list_add_tail(&way->spent, &flight->message->link);
	free(flight);
}

static void free_flights(struct way *way, struct list *flights)
{
	struct flight *flight, *next;

	list_for_each_safe(flight, next, flights, link)
		flight_free(way, flight);
}

/* Leaves the inner ring itself to the caller. */
static void ring_forget(struct remote *remote, uint32_t id)
{
	struct way *way = remote->way;
	struct inner_ring *ring = way->rings_by_id[id];

	loop_del(remote->loop, &ring->doorbell);
	free_flights(way, &ring->started);
	hash_destroy(&ring->by_user_data);
	list_del(&ring->link);
	way->rings_by_id[id] = NULL;
	free(ring);
}

static int deliver(struct remote *remote, struct message *message)
{
	int ret;

	pthread_mutex_lock(&remote->lock);
	remote->lost_a_message |= !message;
	ret = message ? remote_deliver(remote, message) : fail_nomem();
	pthread_mutex_unlock(&remote->lock);
	return ret;
}

/* Ends a flight with a result of this route's own. */
static int answer(struct remote *remote, struct flight *flight, int res, uint8_t flags)
{
	const struct entry *request = &flight->message->entry;
	const struct stage_sqe *sqe = &request->sqe;
	struct message *result = message_answer(
		ENTRY_RESULT, request->ring,
		(struct stage_cqe){ sqe->user_data, res, sqe->opcode, flags, .key = sqe->key });

	if (result)
		result->entry.serial = request->serial;
	flight_free(remote->way, flight);
	return deliver(remote, result);
}

static int answer_cancel(struct remote *remote, struct flight *cancel)
{
	return answer(remote, cancel,
		      (int)cancel->nr_cancelled ?: fail(-ENOENT, "no such request is parked"), 0);
}

static void on_doorbell(struct watch *watch)
{
	container_of(watch, struct inner_ring, doorbell)->rang = true;
}

static void on_death(struct watch *watch)
{
	struct inner_ring *ring;

	list_for_each(ring, &container_of(watch, struct way, death)->rings, link)
		ring->rang = true;
}

/* -EAGAIN if the server is silent. It waits only for the grace, so that a close is not held up. */
static int open_ring(struct remote *remote, const struct entry *entry)
{
	const struct stage_opts briefly = { sizeof(briefly), .deadline = clock_now() };
	struct inner_ring *ring = calloc(1, sizeof(*ring));
	struct way *way = remote->way;
	struct stage_cqe cqe = { 0 };

	cqe.res =
		ring ? library->ring_new_opts(way->inner, entry->sqe.value, &briefly, &ring->ring) :
		       fail_nomem();
	if (cqe.res)
		free(ring);
	if (cqe.res == -ETIMEDOUT || cqe.res == -ECONNRESET)
		return cqe.res == -ETIMEDOUT ? -EAGAIN : cqe.res;
	if (!cqe.res) {
		ring->doorbell = (struct watch){ ring->ring->doorbell, on_doorbell };
		list_init(&ring->started);
		hash_init(&ring->by_user_data);
		list_add_tail(&way->rings, &ring->link);
		way->rings_by_id[entry->ring] = ring;
		cqe.value = ring->ring->layout.id;
		if (loop_add(remote->loop, &ring->doorbell))
			return -ENOMEM;
	}
	return deliver(remote, message_answer(ENTRY_RING_OPENED, entry->ring, cqe));
}

static void close_ring(struct remote *remote, uint32_t id)
{
	struct stage_ring *ring = ((struct way *)remote->way)->rings_by_id[id]->ring;

	ring_forget(remote, id);
	library->ring_free(ring);
}

static bool queue(struct way *way, struct flight *flight, struct stage_sqe sqe)
{
	bool queued;

	sqe.user_data = (uintptr_t)flight;
	sqe.arg_off = 0;
	queued = library->ring_queue_raw(ring_of(way, flight)->ring, &sqe,
					 message_args(flight->message));
	flight->awaited += queued;
	return queued;
}

static bool lacks_room(const struct flight *flight)
{
	return !flight->room.ref && message_room(flight->message);
}

static void ask_for_room(struct way *way, struct flight *flight)
{
	struct stage_sqe alloc = { STAGE_OP_ALLOC };

	if (flight->allocating || !lacks_room(flight) || !ring_of(way, flight))
		return;
	if (flight->short_of_room) {
		alloc.flags = STAGE_SQE_WAIT;
		alloc.deadline = sqe_of(flight)->deadline;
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

static int take_room(struct remote *remote, struct flight *flight, const struct stage_cqe *cqe)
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
		return answer(remote, flight, -ECANCELED, 0);
	if (!cqe->res || flight->short_of_room)
		return 0;
	error_set("%.*s", (int)cqe->arg_len, (const char *)args);
	/* The flag stops the client from waiting for local memory and trying again. */
	return answer(remote, flight, cqe->res, had_waited ? STAGE_CQE_UNDONE : 0);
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

/* A late result is rejected instead of being given up. False if the ring is full. */
static bool queue_cancels(struct way *way, struct flight *cancel)
{
	struct stage_sqe sqe = *sqe_of(cancel);
	struct hash_node *node;

	sqe.flags &= ~STAGE_SQE_GIVE_UP;
	if (sqe.flags & STAGE_SQE_ALL)
		return queue(way, cancel, sqe);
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
			answer(remote, flight, -ECANCELED, 0);
		} else if (queue(way, cancel, sqe)) {
			flight->cancelled = true;
		} else {
			return false;
		}
	}
	return true;
}

/* These start after all that the context has submitted on its other rings. */
static bool follows_all(const struct stage_sqe *sqe)
{
	return sqe->opcode == STAGE_OP_FINISH || sqe->opcode == STAGE_OP_CATCH_UP ||
	       sqe->opcode == STAGE_OP_DROP;
}

/* One that is behind another gives up its room, which that one may be waiting for. */
static bool must_wait(struct way *way, struct flight *flight)
{
	struct inner_ring *ring = ring_of(way, flight);
	bool is_behind =
		ring->blocked || (follows_all(sqe_of(flight)) && !list_empty(&way->waiting));

	if (!is_behind)
		ask_for_room(way, flight);
	if (!is_behind && !(flight->short_of_room && flight->allocating))
		return false;
	if (flight->room.ref)
		library->ref_release(way->inner, flight->room.ref);
	flight->room.ref = 0;
	ring->blocked = true;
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

/* -EAGAIN if it must stay in the queue. */
static int start_request(struct remote *remote, struct flight *flight)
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
	return flight->awaited ? 0 : answer_cancel(remote, flight);
}

static int submit_all(struct way *way)
{
	struct inner_ring *ring;
	int ret = 0;

	list_for_each(ring, &way->rings, link)
		if (ret >= 0)
			ret = library->ring_submit(ring->ring);
	return ret < 0 ? ret : 0;
}

/* Results are acknowledged as they are delivered, so an ENTRY_ACK needs nothing. */
static int start(struct remote *remote, struct flight *flight)
{
	const struct entry *entry = &flight->message->entry;
	struct way *way = remote->way;
	int ret = 0;

	if (follows_all(&entry->sqe) || entry->type == ENTRY_GOODBYE)
		ret = submit_all(way);
	if (ret)
		return ret;
	if (entry->type == ENTRY_REQUEST)
		return start_request(remote, flight);
	if (entry->type == ENTRY_OPEN_RING)
		ret = open_ring(remote, entry);
	else if (entry->type == ENTRY_CLOSE_RING)
		close_ring(remote, entry->ring);
	else if (entry->type == ENTRY_GOODBYE)
		ret = fail(-ECONNRESET, "the context has been closed");
	if (ret != -EAGAIN)
		flight_free(way, flight);
	return ret;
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

/* Returns as remote_deliver(). */
static int collect(struct remote *remote, struct flight *flight, const struct stage_cqe *cqe)
{
	struct message *result;

	flight->awaited--;
	if (flight->allocating)
		return take_room(remote, flight, cqe);
	if (cqe->opcode == STAGE_OP_CANCEL) {
		flight->nr_cancelled += cqe->res > 0 ? cqe->res : 0;
		return flight->started && !flight->awaited ? answer_cancel(remote, flight) : 0;
	}
	result = copy_result(remote, flight, cqe);
	flight_free(remote->way, flight);
	return deliver(remote, result);
}

/* Only the client's own requests have user_data. Returns whether there was any, or an error. */
static int reap_ring(struct remote *remote, struct stage_ring *ring)
{
	const struct stage_cqe *cqe;
	bool any = false;

	for (; (cqe = library->ring_peek_at(ring, ring->cq_head)); any = true) {
		struct flight *flight = (void *)(uintptr_t)cqe->user_data;
		int ret = flight ? collect(remote, flight, cqe) : 0;

		if (ret)
			library->ring_discard_head(ring, cqe);
		else
			library->ring_cqe_seen(ring);
		if (ret < 0)
			return ret;
	}
	return any;
}

/* Goes on until none is left, so the client sees no result without those that came before it. */
static int reap(struct remote *remote)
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

static int take_messages(struct remote *remote, uint64_t *deadline)
{
	struct way *way = remote->way;
	struct message *message;
	struct list out;
	int ret;

	list_init(&out);
	pthread_mutex_lock(&remote->lock);
	remote_free_requests(&way->spent);
	ret = remote_tend(remote, &out, deadline);
	remote_publish(remote);
	remote->asleep = true;
	pthread_mutex_unlock(&remote->lock);
	while (!ret && (message = message_pop(&out))) {
		struct flight *flight = calloc(1, sizeof(*flight));

		if (!flight) {
			list_add_head(&out, &message->link);
			ret = fail_nomem();
			break;
		}
		flight->message = message;
		list_add_tail(&way->queue, &flight->link);
		if (list_empty(&way->waiting))
			ask_for_room(way, flight);
	}
	list_splice_tail(&way->spent, &out);
	return ret;
}

/* 0 if the thread may sleep. */
static int arm_rings(struct way *way)
{
	struct inner_ring *ring;
	int ret = 0;

	list_for_each(ring, &way->rings, link) {
		if (!ret && (ring->rang || !load_relaxed(&ring->ring->mem.header->client_asleep))) {
			ring->rang = false;
			ret = library->ring_arm(ring->ring);
		}
	}
	return ret;
}

static int run_round(struct remote *remote)
{
	struct way *way = remote->way;
	uint64_t deadline = 0;
	struct flight *flight;
	int ret = reap(remote);

	if (!ret)
		ret = take_messages(remote, &deadline);
	/* Openings and cancels may be answered here, and the next round publishes that. */
	while (!ret && (flight = list_first(&way->queue, struct flight, link))) {
		if (flight->message->entry.type == ENTRY_OPEN_RING ||
		    sqe_of(flight)->opcode == STAGE_OP_CANCEL)
			deadline = LOOP_NO_SLEEP;
		ret = start(remote, flight);
	}
	if (!ret || ret == -EAGAIN)
		ret = submit_all(way);
	if (!ret)
		ret = arm_rings(way);
	if (!ret)
		loop_wait(remote->loop, deadline);
	return ret < 0 ? ret : 0;
}

static void serve(struct remote *remote)
{
	int ret;

	pthread_mutex_lock(&remote->lock);
	remote->acks = true;
	journal_restart(remote);
	pthread_mutex_unlock(&remote->lock);
	while (!(ret = run_round(remote)))
		;
	if (ret == -ECONNRESET && !remote->said_goodbye)
		reap(remote);

	pthread_mutex_lock(&remote->lock);
	remote->said_goodbye = remote->heard_goodbye = remote->close_by;
	journal_lose(&remote->journal);
	journal_learn_fate(remote, ret == -ECONNRESET ? FATE_REPLACED : FATE_UNKNOWN);
	pthread_mutex_unlock(&remote->lock);
}

static void hang_up(struct remote *remote)
{
	struct way *way = remote->way;

	if (!way->inner)
		return;
	free_flights(way, &way->queue);
	free_flights(way, &way->waiting);
	for (uint32_t id = 1; id <= STAGE_MAX_RINGS; id++)
		if (way->rings_by_id[id])
			ring_forget(remote, id);
	loop_del(remote->loop, &way->death);
	pthread_mutex_lock(&remote->lock);
	remote_free_requests(&way->spent);
	if (remote->close_by)
		way->inner->grace = remote->close_by - min_u64(remote->close_by, clock_now());
	pthread_mutex_unlock(&remote->lock);
	library->close(way->inner);
	way->inner = NULL;
}

/* The context's own thread waits only for the grace, so that a close is not held up. */
static int connect_socket(struct remote *remote, struct wait_limits limits)
{
	struct way *way = remote->way;
	int ret;

	way->opts.flags = STAGE_OPEN_NO_SPIN | (limits.interruptible ? 0 : STAGE_OPEN_RESTART);
	way->opts.deadline = limits.stop_fd < 0 ? limits.deadline : clock_now();
	ret = library->open(remote->ctx->endpoint.text, &way->opts, &way->inner);
	if (ret)
		return ret;
	remote->features = way->inner->features;
	way->death = (struct watch){ way->inner->server_pidfd, on_death };
	ret = way->death.fd < 0 ? 0 : loop_add(remote->loop, &way->death);
	if (ret)
		hang_up(remote);
	return ret;
}

static int prepare(struct remote *remote, const char *url, const struct stage_open_opts *opts)
{
	struct way *way = remote->way = calloc(1, sizeof(*way));

	if (!way)
		return fail_nomem();
	way->opts =
		(struct stage_open_opts){ sizeof(way->opts), .peer_timeout = opts->peer_timeout };
	list_init(&way->queue);
	list_init(&way->waiting);
	list_init(&way->spent);
	list_init(&way->rings);
	return 0;
}

static void free_way(struct remote *remote)
{
	free(remote->way);
}

const struct route by_socket = { prepare, connect_socket, serve, hang_up, free_way };
