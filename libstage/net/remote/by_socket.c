/*
 * The route to a server on this host, for a context that reconnects. It opens an ordinary inner
 * context on each server in turn, with a ring for each of the client's, and copies the payloads.
 * So nothing that the client holds lies in the memory of a server that may end. That goes for a
 * result that it has given up too: its return is in the journal, and so outlasts the server.
 */
#include <stdlib.h>

#include "net/remote/flight.h"

/* Leaves the inner ring itself to the caller. */
static void ring_forget(struct remote *remote, uint32_t id)
{
	struct way *way = remote->way;
	struct inner_ring *ring = way->rings_by_id[id];

	loop_del(remote->loop, &ring->doorbell);
	flights_free(way, &ring->started);
	hash_destroy(&ring->by_user_data);
	list_del(&ring->link);
	way->rings_by_id[id] = NULL;
	free(ring);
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

/* A close has one grace in all, however many waits of this thread fall into it. */
static void set_grace(struct remote *remote)
{
	uint64_t close_by = load_relaxed(&remote->ctx->close_by);
	struct way *way = remote->way;

	way->inner->grace = close_by ? close_by - min_u64(close_by, clock_now()) : way->grace;
}

/* -EAGAIN if the server is silent. It waits only for the grace, so that a close is not held up. */
static int open_ring(struct remote *remote, const struct entry *entry)
{
	const struct stage_opts briefly = { sizeof(briefly), .deadline = clock_now() };
	struct inner_ring *ring = calloc(1, sizeof(*ring));
	struct way *way = remote->way;
	struct stage_cqe cqe = { 0 };

	set_grace(remote);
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
	return flight_deliver(remote, message_answer(ENTRY_RING_OPENED, entry->ring, cqe));
}

static void close_ring(struct remote *remote, uint32_t id)
{
	struct stage_ring *ring = ((struct way *)remote->way)->rings_by_id[id]->ring;

	ring_forget(remote, id);
	library->ring_free(ring);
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

static int start(struct remote *remote, struct flight *flight)
{
	const struct entry *entry = &flight->message->entry;
	struct way *way = remote->way;
	int ret = 0;

	/* A close follows only what is queued, since it ends its handle's waits for memory. */
	if (follows_all(&entry->sqe) || entry->sqe.opcode == STAGE_OP_CLOSE ||
	    entry->type == ENTRY_GOODBYE)
		ret = submit_all(way);
	if (ret)
		return ret;
	if (entry->type == ENTRY_REQUEST)
		return flight_start(remote, flight);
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
			flight_ask_for_room(way, flight);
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
	int ret = flights_reap(remote);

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

static enum fate fate_after(const struct way *way, int err)
{
	if (err != -ECONNRESET)
		return FATE_UNKNOWN;
	return load_acquire(&way->inner->mem->header.answered_all) ? FATE_UNDONE : FATE_REPLACED;
}

/* One ring has told of the server's end. The others may still hide results behind a give-up. */
static void reap_last_results(struct remote *remote)
{
	const struct way *way = remote->way;
	const struct inner_ring *ring;

	list_for_each(ring, &way->rings, link)
		ring->ring->hung_up = true;
	flights_reap(remote);
}

static void serve(struct remote *remote)
{
	int ret;

	pthread_mutex_lock(&remote->lock);
	journal_restart(remote);
	pthread_mutex_unlock(&remote->lock);
	while (!(ret = run_round(remote)))
		;
	if (ret == -ECONNRESET && !remote->said_goodbye)
		reap_last_results(remote);

	pthread_mutex_lock(&remote->lock);
	remote->said_goodbye = remote->heard_goodbye = remote->leaving;
	journal_lose(&remote->journal);
	journal_learn_fate(remote, fate_after(remote->way, ret));
	pthread_mutex_unlock(&remote->lock);
}

static void hang_up(struct remote *remote)
{
	struct way *way = remote->way;

	if (!way->inner)
		return;
	flights_free(way, &way->queue);
	flights_free(way, &way->waiting);
	for (uint32_t id = 1; id <= STAGE_MAX_RINGS; id++)
		if (way->rings_by_id[id])
			ring_forget(remote, id);
	loop_del(remote->loop, &way->death);
	pthread_mutex_lock(&remote->lock);
	remote_free_requests(&way->spent);
	pthread_mutex_unlock(&remote->lock);
	set_grace(remote);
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
	way->grace = way->inner->grace;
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
