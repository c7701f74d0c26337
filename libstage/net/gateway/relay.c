/* A relay's life, and its rings. */
#include "net/gateway/relay.h"

#include <stdlib.h>

/* The most that a turn receives after a pause. */
#define CATCH_UP_ROUNDS 64

static void wake_relay(struct waker *waker)
{
	struct relay *relay = container_of(waker, struct relay, waker);

	pthread_mutex_lock(&relay->lock);
	task_post(relay->task);
	pthread_mutex_unlock(&relay->lock);
}

static void free_jobs(struct list *jobs)
{
	struct job *job, *next;

	list_for_each_safe(job, next, jobs, link)
		job_free(job);
}

static void ring_free(struct relay *relay, struct relay_ring *ring)
{
	library->ring_free(ring->ring);
	free_jobs(&ring->started);
	free_jobs(&ring->answered);
	room_waits_free(ring);
	hash_destroy(&ring->by_user_data);
	hash_destroy(&ring->unstarted_puts);
	relay->rings_by_id[ring->id] = NULL;
	list_del(&ring->link);
	free(ring);
}

static int ring_new(struct relay *relay, uint32_t id, uint32_t entries)
{
	struct relay_ring *ring = calloc(1, sizeof(*ring));
	int ret;

	if (!ring)
		return fail_nomem();
	ring->relay = relay;
	ring->id = id;
	list_init(&ring->started);
	list_init(&ring->answered);
	list_init(&ring->room_waits);
	hash_init(&ring->by_user_data);
	hash_init(&ring->unstarted_puts);
	list_add_tail(&relay->rings, &ring->link);
	relay->rings_by_id[id] = ring;
	ret = library->ring_new(relay->ctx, entries, &ring->ring);
	if (ret)
		ring_free(relay, ring);
	return ret;
}

/* The client has had all its results, though it may not have said so. */
static void close_ring(struct relay *relay, struct relay_ring *ring)
{
	results_acknowledge_all(ring);
	ring_free(relay, ring);
}

/* After a cut, the client opens all its rings again. An id may have passed to a new one. */
static void open_ring(struct relay *relay, const struct entry *entry)
{
	struct relay_ring **ringp = &relay->rings_by_id[entry->ring];
	struct stage_cqe cqe = { 0 };

	if (*ringp && (*ringp)->serial != entry->serial)
		close_ring(relay, *ringp);
	if (!*ringp)
		cqe.res = ring_new(relay, entry->ring, entry->sqe.value);
	if (!cqe.res) {
		(*ringp)->serial = entry->serial;
		(*ringp)->forgotten = false;
		cqe.value = (*ringp)->ring->layout.id;
	}
	link_send(relay->link, message_answer(ENTRY_RING_OPENED, entry->ring, cqe));
}

static void finish_resuming(struct relay *relay)
{
	struct relay_ring *ring, *next;

	relay->resuming = false;
	list_for_each_safe(ring, next, &relay->rings, link) {
		if (ring->forgotten)
			close_ring(relay, ring);
		else
			results_send_again(ring);
	}
}

static bool is_idle(const struct relay_ring *ring)
{
	const struct job *job;
	uint32_t nr_answered = 0;

	list_for_each(job, &ring->answered, link)
		nr_answered++;
	return ring->in_flight == nr_answered;
}

static int run_command(struct relay *relay, struct relay_ring *ring, const struct entry *entry)
{
	if (entry->type == ENTRY_OPEN_RING && (!ring || ring->forgotten)) {
		open_ring(relay, entry);
	} else if (entry->type == ENTRY_CLOSE_RING && ring && is_idle(ring)) {
		close_ring(relay, ring);
	} else if (entry->type == ENTRY_RESUMED && relay->resuming) {
		finish_resuming(relay);
	} else if (entry->type != ENTRY_ACK || !ring) {
		return fail(-EPROTO, "an entry of type %u for ring %u is out of turn", entry->type,
			    entry->ring);
	}
	return 0;
}

/* Takes over @message. Once the relay is ending, only what it acknowledges matters. */
static int process(struct relay *relay, struct message *message)
{
	const struct entry *entry = &message->entry;
	struct relay_ring *ring = relay->rings_by_id[entry->ring];
	bool is_request, ending = relay->link->error || relay->linger_until;
	int ret = 0;

	if (ring && ring->forgotten && entry->type != ENTRY_OPEN_RING)
		ring = NULL;
	is_request = ring && entry->type == ENTRY_REQUEST;
	if (is_request || (ring && entry->type == ENTRY_ACK))
		ret = results_acknowledge(ring, entry);
	relay->said_goodbye = entry->type == ENTRY_GOODBYE;
	if (!ret && !ending && !relay->said_goodbye) {
		ret = is_request ? job_add(relay, ring, message) : run_command(relay, ring, entry);
		if (!ret && is_request)
			return 0;
	}
	free(message);
	return ret;
}

static void process_inbox(struct relay *relay)
{
	struct message *message;

	while (!relay->said_goodbye && (message = message_pop(&relay->link->inbox)))
		link_fail(relay->link, process(relay, message));
}

static void receive(struct relay *relay, int rounds)
{
	struct link *link = relay->link;
	uint64_t frames;

	do {
		frames = link->frames_in;
		link_receive(link);
		process_inbox(relay);
	} while (--rounds && link->frames_in != frames && !relay->said_goodbye);
}

static void release_sent(struct relay *relay)
{
	struct message *message;

	while ((message = message_pop(&relay->link->sent))) {
		for_each_payload(payload, message)
			if (payload->holder)
				library->ref_release(relay->ctx, (uintptr_t)payload->holder);
		free(message);
	}
}

/* Returns @due, unless there are completions to reap first. */
static uint64_t arm_rings(struct relay *relay, uint64_t due)
{
	struct relay_ring *ring;

	list_for_each(ring, &relay->rings, link)
		if (!load_relaxed(&ring->ring->mem.header->client_asleep) &&
		    !library->ring_arm_at(ring->ring, ring->reaped))
			return LOOP_NO_SLEEP;
	return due;
}

static uint64_t end_turn(struct relay *relay, uint64_t due)
{
	link_flush(relay->link);
	release_sent(relay);
	payloads_drain(relay);
	return link_rest(relay->link, relay->link->busy ? due : arm_rings(relay, due));
}

static void say_goodbye(struct relay *relay)
{
	link_send(relay->link, message_plain(&(struct entry){ ENTRY_GOODBYE }, NULL));
	relay->told_goodbye = true;
}

static uint64_t serve(struct relay *relay)
{
	struct link *link = relay->link;

	/*
	 * After a pause, as when this process was stopped, a read and its give-up may both be
	 * waiting, so all are taken in before any starts.
	 */
	receive(relay, link_has_paused(link) && !link_is_ending(link) ? CATCH_UP_ROUNDS : 1);
	jobs_advance(relay);
	/* Otherwise the client could not tell that its last acknowledgements have arrived. */
	if (relay->said_goodbye && relay->session)
		say_goodbye(relay);
	return end_turn(relay, jobs_deadline(relay));
}

static bool any_is_started(const struct relay *relay)
{
	const struct relay_ring *ring;

	list_for_each(ring, &relay->rings, link)
		if (!list_empty(&ring->started))
			return true;
	return false;
}

/*
 * Before the server ends, answers all that has taken effect, and lets nothing else do so. The
 * goodbye then tells the client that what is unanswered can be repeated to another server.
 */
static uint64_t linger(struct relay *relay)
{
	struct link *link = relay->link;

	if (!relay->linger_until) {
		relay->linger_until = stage_deadline(link->peer_timeout);
		jobs_drop_unstarted(relay);
		jobs_withdraw(relay, true);
	}
	receive(relay, 1);
	while (jobs_reap(relay))
		;
	if (!relay->told_goodbye && !any_is_started(relay))
		say_goodbye(relay);
	if (!list_empty(&link->sent))
		relay->linger_until = stage_deadline(link->peer_timeout);
	return end_turn(relay, relay->linger_until);
}

uint64_t relay_turn(struct relay *relay)
{
	struct link *link = relay->link;
	uint64_t due = TASK_OVER;

	if (load_relaxed(&relay->waker.lost))
		link_fail(link, library->ctx_lost(relay->ctx));
	/* Without the results that come after ENTRY_RESUMED, a goodbye would mislead the client. */
	if (!link->error)
		due = relay->task->runner->stopping && !relay->resuming ? linger(relay) :
									  serve(relay);
	if (!link->error && !relay->said_goodbye && !deadline_passed(relay->linger_until))
		return due;
	/* News of a death can overtake the client's last acknowledgements. */
	if (link->error && link->error != -EPROTO)
		receive(relay, CATCH_UP_ROUNDS);
	if (link->error == -EPROTO)
		library->count_refusal(relay->owner, true);
	return TASK_OVER;
}

int relay_new(struct stage_ctx *owner, struct link *link, struct task *task, struct relay **relayp)
{
	struct peer peer = { (pid_t)link->peer.pid, -1, -1 };
	struct relay *relay = malloc(sizeof(*relay));
	int ret;

	if (!relay)
		return fail_nomem();
	*relay = (struct relay){ link,
				 true,
				 link->peer_abilities & ABLE_ACK,
				 .task = task,
				 .waker.wake = wake_relay,
				 .owner = owner };
	socket_peer_node(link->control.sock, peer.host, sizeof(peer.host));
	relay->rings_by_id = calloc(STAGE_MAX_RINGS + 1, sizeof(struct relay_ring *));
	ret = relay->rings_by_id ? library->proxy_open(owner, &peer, &relay->ctx) : fail_nomem();
	if (ret) {
		free(relay->rings_by_id);
		free(relay);
		return ret;
	}
	pthread_mutex_init(&relay->lock, NULL);
	list_init(&relay->rings);
	list_init(&relay->incoming);
	list_init(&relay->receiving);
	list_init(&relay->passing);
	list_init(&relay->draining);
	list_init(&relay->active_throttles);
	hash_init(&relay->throttles);
	hash_init(&relay->by_serial);
	library->set_waker(relay->ctx->conn, &relay->waker);
	*relayp = relay;
	return 0;
}

/* Releases buffers last, when the carrier can no longer write to them. */
static void close_link(struct relay *relay)
{
	relay->attached = false;
	link_close(relay->link);
	release_sent(relay);
	jobs_drop_unstarted(relay);
	payloads_drain(relay);
}

void relay_detach(struct relay *relay)
{
	relay_doubt(relay, 1);
	close_link(relay);
	/* Other readers should get the keys that come meanwhile. */
	jobs_withdraw(relay, false);
}

uint64_t relay_idle(struct relay *relay, uint64_t due)
{
	while (jobs_reap(relay))
		;
	return arm_rings(relay, due);
}

void relay_attach(struct relay *relay, struct link *link)
{
	struct relay_ring *ring;

	relay->link = link;
	relay->attached = relay->resuming = true;
	relay_doubt(relay, -1);
	list_for_each(ring, &relay->rings, link)
		ring->forgotten = true;
}

/*
 * Hangs up on the server first, so that leases and unacknowledged pops go back at once and, after a
 * goodbye, before the client's close returns.
 */
void relay_free(struct relay *relay)
{
	struct relay_ring *ring, *next;

	library->proxy_hang_up(relay->ctx, relay->said_goodbye || relay->missed ||
						   relay->task->runner->stopping);
	if (relay->attached)
		close_link(relay);
	list_for_each_safe(ring, next, &relay->rings, link)
		ring_free(relay, ring);
	throttles_destroy(relay);
	hash_destroy(&relay->by_serial);
	free(relay->rings_by_id);
	library->close(relay->ctx);
	pthread_mutex_destroy(&relay->lock);
	free(relay);
}
