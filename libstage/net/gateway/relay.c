/* One link's life in the gateway, and its rings. */
#include "net/gateway/relay.h"

#include <stdlib.h>

static void on_doorbell(struct watch *watch)
{
	container_of(watch, struct relay_ring, doorbell)->armed = false;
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
	ring->id = id;
	list_init(&ring->started);
	hash_init(&ring->by_user_data);
	list_add_tail(&relay->rings, &ring->link);
	relay->rings_by_id[id] = ring;
	ret = library->ring_new(relay->ctx, entries, &ring->ring);
	if (!ret) {
		ring->doorbell = (struct watch){ ring->ring->doorbell, on_doorbell };
		ret = loop_add(relay->link.loop, &ring->doorbell);
	}
	if (ret)
		ring_free(relay, ring);
	return ret;
}

static void open_ring(struct relay *relay, const struct entry *entry)
{
	struct stage_cqe cqe = { .res = descriptors_check() };

	if (!cqe.res)
		cqe.res = ring_new(relay, entry->ring, entry->sqe.value);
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
		loop_del(relay->link.loop, &ring->doorbell);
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
		int ret = ring->armed ? 0 : library->ring_arm(ring->ring);

		link_fail(&relay->link, ret < 0 ? ret : 0);
		if (ret)
			return false;
		ring->armed = true;
	}
	return true;
}

static void serve(struct relay *relay)
{
	struct link *link = &relay->link;

	while (!link->error && !relay->said_goodbye && !relay->stopping) {
		link_receive(link);
		process_inbox(relay);
		throttles_poll(relay);
		jobs_advance(relay);
		link_flush(link);
		release_sent(relay);
		link_wait(link, link->busy || arm_rings(relay) ? relay->next_poll : LOOP_NO_SLEEP);
	}
}

/* Sends the remaining results before the server ends, since their keys have left the maps. */
static void linger(struct relay *relay)
{
	struct link *link = &relay->link;
	uint64_t deadline = 0, sent = 0;
	struct relay_ring *ring;

	loop_del(link->loop, &relay->stop);
	list_for_each(ring, &relay->rings, link)
		loop_del(link->loop, &ring->doorbell);
	jobs_reap(relay);
	link_send(link, message_plain(&(struct entry){ ENTRY_GOODBYE }, NULL));
	link_flush(link);
	while (!link->error) {
		link_receive(link);
		if (!sent++ || !list_empty(&link->sent))
			deadline = stage_deadline(link->peer_timeout);
		release_sent(relay);
		if (deadline_passed(deadline))
			return;
		link_wait(link, deadline);
	}
}

static void on_stop(struct watch *watch)
{
	container_of(watch, struct relay, stop)->stopping = true;
}

static int relay_start(struct relay *relay, struct stage_ctx *owner, const struct peer *peer,
		       int stop_fd)
{
	struct stage_pool_stats pool = { sizeof(pool) };
	int ret;

	list_init(&relay->rings);
	list_init(&relay->incoming);
	list_init(&relay->receiving);
	list_init(&relay->active_throttles);
	hash_init(&relay->throttles);
	relay->stop = (struct watch){ stop_fd, on_stop };
	relay->rings_by_id = calloc(STAGE_MAX_RINGS + 1, sizeof(struct relay_ring *));
	ret = relay->rings_by_id ? library->proxy_open(owner, peer, &relay->ctx) : fail_nomem();
	ret = ret ?: library->next_pool(relay->ctx, &(uint64_t){ 0 }, &pool);
	relay->pool_limit = pool.limit;
	return ret < 0 ? ret : loop_add(relay->link.loop, &relay->stop);
}

/*
 * Hang up on the server first, so that leases go back at once and, after a goodbye, before the
 * client's close returns. Release buffers last, when UCX can no longer write to them.
 */
static void relay_end(struct relay *relay)
{
	struct relay_ring *ring, *next;

	if (relay->ctx)
		library->proxy_hang_up(relay->ctx, relay->said_goodbye || relay->stopping);
	link_close(&relay->link);
	release_sent(relay);
	free_jobs(&relay->incoming);
	free_jobs(&relay->receiving);
	throttles_destroy(relay);
	list_for_each_safe(ring, next, &relay->rings, link)
		ring_free(relay, ring);
	free(relay->rings_by_id);
	library->close(relay->ctx);
}

void relay_run(struct relay *relay, struct stage_ctx *owner, const struct peer *peer, int stop_fd)
{
	link_fail(&relay->link, relay_start(relay, owner, peer, stop_fd));
	serve(relay);
	if (relay->stopping && !relay->link.error && !relay->said_goodbye)
		linger(relay);
	if (relay->link.error == -EPROTO)
		library->count_refusal(owner, true);
	relay_end(relay);
}
