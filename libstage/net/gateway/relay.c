/* One link's life in the gateway, and its rings. */
#include "net/gateway/relay.h"

#include <stdlib.h>

/* The most that a turn receives after a pause. */
#define CATCH_UP_ROUNDS 64

static void wake_relay(struct waker *waker)
{
	task_post(&container_of(waker, struct relay, waker)->task);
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
	hash_init(&ring->by_user_data);
	hash_init(&ring->unstarted_puts);
	list_add_tail(&relay->rings, &ring->link);
	relay->rings_by_id[id] = ring;
	ret = library->ring_new(relay->ctx, entries, &ring->ring);
	if (ret)
		ring_free(relay, ring);
	return ret;
}

static void open_ring(struct relay *relay, const struct entry *entry)
{
	struct stage_cqe cqe = { .res = ring_new(relay, entry->ring, entry->sqe.value) };

	if (!cqe.res)
		cqe.value = relay->rings_by_id[entry->ring]->ring->layout.id;
	link_send(&relay->link, message_answer(ENTRY_RING_OPENED, entry->ring, cqe));
}

static int run_command(struct relay *relay, const struct entry *entry)
{
	struct relay_ring *ring = relay->rings_by_id[entry->ring];

	if (entry->type == ENTRY_OPEN_RING && !ring) {
		open_ring(relay, entry);
	} else if (entry->type == ENTRY_CLOSE_RING && ring && !ring->in_flight) {
		ring_free(relay, ring);
	} else if (entry->type == ENTRY_GOODBYE) {
		relay->said_goodbye = true;
	} else {
		return fail(-EPROTO, "an entry of type %u for ring %u is out of turn", entry->type,
			    entry->ring);
	}
	return 0;
}

static void process_inbox(struct relay *relay)
{
	struct message *message;

	while (!relay->link.error && !relay->said_goodbye &&
	       (message = message_pop(&relay->link.inbox))) {
		struct relay_ring *ring = relay->rings_by_id[message->entry.ring];
		bool is_request = ring && message->entry.type == ENTRY_REQUEST;
		int ret = is_request ? job_add(relay, ring, message) :
				       run_command(relay, &message->entry);

		if (ret || !is_request)
			free(message);
		link_fail(&relay->link, ret);
	}
}

/*
 * After a pause, as when this process was stopped, a read and its give-up may both be waiting, so
 * all are taken in before any starts. But reading up to a hang-up would end the link before that.
 */
static void receive(struct relay *relay)
{
	struct link *link = &relay->link;
	int rounds = link_has_paused(link) && !link_is_ending(link) ? CATCH_UP_ROUNDS : 1;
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

	while ((message = message_pop(&relay->link.sent))) {
		for_each_payload(payload, message)
			library->ref_release(relay->ctx, (uintptr_t)payload->holder);
		free(message);
	}
}

/* False if there are completions to reap first. */
static bool arm_rings(struct relay *relay)
{
	struct relay_ring *ring;

	list_for_each(ring, &relay->rings, link) {
		bool armed = load_relaxed(&ring->ring->mem.header->client_asleep);
		int ret = armed ? 0 : library->ring_arm(ring->ring);

		link_fail(&relay->link, ret < 0 ? ret : 0);
		if (ret)
			return false;
	}
	return true;
}

static uint64_t serve(struct relay *relay)
{
	struct link *link = &relay->link;

	if (load_relaxed(&relay->waker.lost))
		link_fail(link, library->ctx_lost(relay->ctx));
	receive(relay);
	jobs_advance(relay);
	link_flush(link);
	release_sent(relay);
	return link_rest(link,
			 link->busy || arm_rings(relay) ? jobs_deadline(relay) : LOOP_NO_SLEEP);
}

/* Sends the remaining results before the server ends, since their keys have left the maps. */
static uint64_t linger(struct relay *relay)
{
	struct link *link = &relay->link;

	if (!relay->linger_until) {
		jobs_reap(relay);
		link_send(link, message_plain(&(struct entry){ ENTRY_GOODBYE }, NULL));
		link_flush(link);
	}
	link_receive(link);
	if (!relay->linger_until || !list_empty(&link->sent))
		relay->linger_until = stage_deadline(link->peer_timeout);
	release_sent(relay);
	return link_rest(link, relay->linger_until);
}

void relay_start(struct relay *relay, struct stage_ctx *owner)
{
	struct peer peer = { (pid_t)relay->link.peer.pid, -1, -1 };
	int ret;

	relay->owner = owner;
	list_init(&relay->rings);
	list_init(&relay->incoming);
	list_init(&relay->receiving);
	list_init(&relay->passing);
	list_init(&relay->active_throttles);
	hash_init(&relay->throttles);
	socket_peer_node(relay->link.control.sock, peer.host, sizeof(peer.host));
	relay->rings_by_id = calloc(STAGE_MAX_RINGS + 1, sizeof(struct relay_ring *));
	ret = relay->rings_by_id ? library->proxy_open(owner, &peer, &relay->ctx) : fail_nomem();
	relay->waker.wake = wake_relay;
	if (!ret)
		library->set_waker(relay->ctx->conn, &relay->waker);
	link_fail(&relay->link, ret);
	relay->pool_limit = library->pool_limit(owner->conn);
}

/*
 * Hang up on the server first, so that leases go back at once and, after a goodbye, before the
 * client's close returns. Release buffers last, when the carrier can no longer write to them.
 */
static void relay_end(struct relay *relay)
{
	struct relay_ring *ring, *next;

	if (relay->link.error == -EPROTO)
		library->count_refusal(relay->owner, true);
	if (relay->ctx)
		library->proxy_hang_up(relay->ctx,
				       relay->said_goodbye || relay->task.runner->stopping);
	link_close(&relay->link);
	release_sent(relay);
	free_jobs(&relay->incoming);
	free_jobs(&relay->receiving);
	free_jobs(&relay->passing);
	throttles_destroy(relay);
	list_for_each_safe(ring, next, &relay->rings, link)
		ring_free(relay, ring);
	free(relay->rings_by_id);
	library->close(relay->ctx);
}

static bool is_over(const struct relay *relay)
{
	return relay->link.error || relay->said_goodbye || deadline_passed(relay->linger_until);
}

uint64_t relay_turn(struct relay *relay)
{
	uint64_t due = TASK_OVER;

	if (!relay->link.error)
		due = relay->task.runner->stopping ? linger(relay) : serve(relay);
	if (!is_over(relay))
		return due;
	relay_end(relay);
	return TASK_OVER;
}
