/* The route to another host: a link to its gateway. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include "net/remote/remote.h"
#include "net/wire/link.h"

/* A result passes at most this many others, which bounds the search for it. */
#define MAX_PASSED 256

struct way {
	char url[STAGE_MAX_ENDPOINT + 1];
	const struct carrier *carrier;
	struct credentials credentials; /* kept only for reconnecting */
	bool has_credentials, connected;
	struct link link;
	struct list receiving;	  /* results, in order, until their payloads have arrived */
	struct stage_sqe session; /* as the gateway last named it */
};

static int prepare(struct remote *remote, const char *url, const struct stage_open_opts *opts)
{
	struct way *way = remote->way = calloc(1, sizeof(*way));
	int ret;

	if (!way)
		return fail_nomem();
	snprintf(way->url, sizeof(way->url), "%s", url);
	list_init(&way->receiving);
	ret = carrier_prepare(url, opts, false, &way->carrier, &way->credentials);
	way->has_credentials = !ret;
	way->credentials.features = remote->reconnects ? HELLO_SESSION : 0;
	return ret;
}

static void drop_credentials(struct way *way)
{
	if (way->has_credentials)
		carrier_release(way->carrier, &way->credentials);
	way->has_credentials = false;
}

static void free_way(struct remote *remote)
{
	if (remote->way)
		drop_credentials(remote->way);
	free(remote->way);
}

static void hang_up(struct remote *remote)
{
	struct way *way = remote->way;

	if (!way->connected)
		return;
	way->connected = false;
	link_close(&way->link);
	pthread_mutex_lock(&remote->lock);
	remote_free_requests(&way->link.sent);
	remote_free_results(remote, &way->receiving);
	pthread_mutex_unlock(&remote->lock);
}

static int start_link(struct remote *remote, struct wait_limits limits, uint64_t deadline)
{
	struct way *way = remote->way;
	struct link *link = &way->link;
	int ret;

	while ((ret = link_authenticate(link, &way->credentials, &limits)) == -EAGAIN)
		if ((ret = socket_await(link->control.sock, POLLIN, -1, &limits)))
			break;
	if (!ret && remote->reconnects && !(link->peer_abilities & ABLE_ACK))
		ret = fail(-EPROTO, "the server is too old for a context that reconnects");
	if (!ret)
		ret = link_watch(link, remote->loop);
	limits.deadline = deadline;
	return ret ? ret : link_start(link, remote->ctx->flags, limits);
}

static int connect_once(struct remote *remote, struct wait_limits limits, bool tcp_only)
{
	struct way *way = remote->way;
	uint64_t deadline = limits.deadline;
	int sock, ret;

	way->link.rdma_failed = false;
	limits.deadline = earlier_deadline(deadline, stage_deadline(way->credentials.peer_timeout));
	sock = address_connect(way->url, &limits);
	if (sock < 0)
		return sock;
	link_init(&way->link, way->carrier, sock, false);
	way->link.tcp_only = tcp_only;
	way->connected = true;
	ret = start_link(remote, limits, deadline);
	if (!ret)
		return 0;
	hang_up(remote);
	return fail(ret, "cannot connect to \"%s\": %s", way->url, stage_last_error());
}

static int connect_link(struct remote *remote, struct wait_limits limits)
{
	struct way *way = remote->way;
	int ret = connect_once(remote, limits, false);

	if (ret && way->link.rdma_failed && !deadline_passed(limits.deadline))
		ret = connect_once(remote, limits, true);
	if (way->carrier->leave)
		way->carrier->leave();
	if (!remote->reconnects)
		drop_credentials(way);
	remote->features = way->link.peer.features;
	return ret;
}

/* Under the lock. */
static void join_session(struct remote *remote, const struct stage_sqe *named)
{
	struct way *way = remote->way;
	bool same_gateway = named->key == way->session.key;

	if (same_gateway && named->value == way->session.value) {
		journal_resume(remote);
		return;
	}
	way->session = *named;
	journal_learn_fate(remote, same_gateway || named->fields ? FATE_UNKNOWN : FATE_REPLACED);
	journal_restart(remote);
}

static int accept_message(struct remote *remote, struct message *message)
{
	struct way *way = remote->way;
	uint32_t type = message->entry.type;
	int ret;

	pthread_mutex_lock(&remote->lock);
	if (remote->reconnects && remote->journal.state == JOURNAL_DOWN && type == ENTRY_SESSION) {
		join_session(remote, &message->entry.sqe);
		pthread_mutex_unlock(&remote->lock);
		free(message);
		return 0;
	}
	if (entry_has_cqe(&message->entry) || type == ENTRY_GOODBYE)
		ret = remote_alloc_payloads(remote, message);
	else
		ret = fail(-EPROTO, "the server sent what only a client may");
	pthread_mutex_unlock(&remote->lock);
	if (ret)
		return ret;
	link_receive_payloads(&way->link, message, false);
	list_add_tail(&way->receiving, &message->link);
	return 0;
}

static void receive(struct remote *remote, struct link *link)
{
	struct message *message;

	link_receive(link);
	while ((message = message_pop(&link->inbox))) {
		int ret = accept_message(remote, message);

		if (ret) {
			/* Put the message back to keep the order. link_close() frees it. */
			list_add_head(&link->inbox, &message->link);
			link_fail(link, ret);
			return;
		}
	}
}

/* Under the lock. Results keep their order within a ring, and pass those of other rings. */
static void deliver_received(struct remote *remote, struct way *way)
{
	uint64_t blocked[STAGE_MAX_RINGS / 64 + 1] = { 0 };
	struct link *link = &way->link;
	struct message *message, *next;
	unsigned int nr_passed = 0;

	list_for_each_safe(message, next, &way->receiving, link) {
		uint32_t ring = message->entry.ring;
		bool is_goodbye = message->entry.type == ENTRY_GOODBYE;
		int ret = 0;

		if (blocked[ring / 64] & BIT(ring % 64) || (is_goodbye && nr_passed) ||
		    !link_payloads_arrived(link, message)) {
			blocked[ring / 64] |= BIT(ring % 64);
			if (++nr_passed > MAX_PASSED)
				return;
			continue;
		}
		list_del(&message->link);
		remote->heard_goodbye |= is_goodbye;
		if (is_goodbye)
			free(message);
		else
			ret = remote_deliver(remote, message);
		link_fail(link, ret < 0 ? ret : 0);
	}
}

static void send_all(struct link *link, struct list *out)
{
	struct message *message;

	while ((message = message_pop(out))) {
		struct stage_sqe *sqe = &message->entry.sqe;

		/* Send the time remaining, since the two hosts' clocks differ. */
		if (sqe->deadline) {
			uint64_t now = clock_now();

			sqe->deadline = sqe->deadline > now ? sqe->deadline - now : 1;
		}
		link_send(link, message);
	}
	link_flush(link);
}

/*
 * An ack leaves before the client sees the result. If the process then ends at once, the server
 * does not hand out again a tuple that it has had.
 */
static uint64_t run_round(struct remote *remote, struct way *way)
{
	struct link *link = &way->link;
	uint64_t deadline;
	struct list out;
	bool acks_first;

	list_init(&out);
	receive(remote, link);
	pthread_mutex_lock(&remote->lock);
	deliver_received(remote, way);
	remote_free_requests(&link->sent);
	acks_first = !list_empty(&remote->owing_acks);
	link_fail(link, remote_tend(remote, &out, &deadline));
	if (!acks_first)
		remote_publish(remote);
	remote->asleep = list_empty(&out) && !link->busy;
	deadline = remote->asleep ? deadline : LOOP_NO_SLEEP;
	pthread_mutex_unlock(&remote->lock);

	send_all(link, &out);
	if (acks_first) {
		pthread_mutex_lock(&remote->lock);
		remote_publish(remote);
		pthread_mutex_unlock(&remote->lock);
	}
	if (remote->heard_goodbye)
		link_fail(link, fail(-ECONNRESET, "the server has ended"));
	return deadline;
}

static void serve(struct remote *remote)
{
	struct way *way = remote->way;
	struct link *link = &way->link;
	bool last;

	if (link->carrier->enter)
		link->carrier->enter(link);
	pthread_mutex_lock(&remote->lock);
	remote->acks = link->peer_abilities & ABLE_ACK;
	pthread_mutex_unlock(&remote->lock);
	if (remote->reconnects)
		link_send(link, message_plain(&(struct entry){ ENTRY_SESSION, .sqe = way->session },
					      NULL));
	/* Loop once more after a hang-up, to deliver the results that came just before it. */
	do {
		last = link->error;
		link_wait(link, run_round(remote, way));
	} while (!last);

	pthread_mutex_lock(&remote->lock);
	if (remote->reconnects)
		journal_lose(&remote->journal);
	/* The answer to this context's own goodbye says nothing about its requests. */
	if (remote->reconnects && remote->heard_goodbye && !remote->said_goodbye)
		journal_learn_fate(remote, FATE_UNDONE);
	pthread_mutex_unlock(&remote->lock);
	error_set("%s", link->reason);
}

const struct route by_link = { prepare, connect_link, serve, hang_up, free_way };
