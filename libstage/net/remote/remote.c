/* A remote context's life, and its thread. */
#include "net/remote/remote.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "threads/thread.h"

/* Memory that goes unused for this long returns to the system. */
#define AGING_PERIOD (2 * STAGE_SEC)
/* A result passes at most this many others, which bounds the search for it. */
#define MAX_PASSED 256

void remote_unlock(struct remote *remote, bool wake)
{
	wake = remote->asleep && (wake || remote->lost_a_message || !list_empty(&remote->outbox));
	if (wake)
		remote->asleep = false;
	pthread_mutex_unlock(&remote->lock);
	if (wake)
		eventfd_write(remote->wakeup.fd, 1);
}

void remote_free_request(struct message *message)
{
	for_each_payload(payload, message)
		if (payload->holder)
			buffer_unref(payload->holder);
	free(message);
}

void remote_queue(struct remote *remote, struct message *message)
{
	if (!message)
		remote->lost_a_message = true;
	else if (remote->ended)
		remote_free_request(message);
	else
		list_add_tail(&remote->outbox, &message->link);
}

static void free_requests(struct list *list)
{
	struct message *message;

	while ((message = message_pop(list)))
		remote_free_request(message);
}

static void on_wakeup(struct watch *watch)
{
	eventfd_t count;

	eventfd_read(watch->fd, &count);
}

/* Under the lock. A failure ends the link, and leaves its buffers to be freed with the pool. */
static int alloc_payloads(struct remote *remote, struct message *result)
{
	for_each_payload(payload, result) {
		struct stage_buffer_record buffer;
		int ret = local_pool_alloc_anyway(&remote->pool, payload->record->nbytes, &buffer);

		if (ret)
			return ret;
		payload->record->ref = buffer.ref;
		payload->record->offset = buffer.offset;
		payload->data = remote->pool.pool.shm.base + buffer.offset;
	}
	if (result->entry.type == ENTRY_RESULT)
		result->entry.cqe.flags = (result->entry.cqe.flags & STAGE_CQE_UNDONE) |
					  (result->nr_payloads ? STAGE_CQE_REFS : 0);
	return 0;
}

static int accept_message(struct remote *remote, struct message *message)
{
	int ret;

	if (!entry_has_cqe(&message->entry) && message->entry.type != ENTRY_GOODBYE)
		return fail(-EPROTO, "the server sent what only a client may");
	pthread_mutex_lock(&remote->lock);
	ret = alloc_payloads(remote, message);
	pthread_mutex_unlock(&remote->lock);
	if (ret)
		return ret;
	link_receive_payloads(&remote->link, message, false);
	list_add_tail(&remote->receiving, &message->link);
	return 0;
}

static void receive(struct remote *remote)
{
	struct link *link = &remote->link;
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
static void deliver_received(struct remote *remote)
{
	uint64_t blocked[STAGE_MAX_RINGS / 64 + 1] = { 0 };
	struct link *link = &remote->link;
	struct message *message, *next;
	unsigned int nr_passed = 0;

	list_for_each_safe(message, next, &remote->receiving, link) {
		uint32_t ring = message->entry.ring;
		bool is_goodbye = message->entry.type == ENTRY_GOODBYE;

		if (blocked[ring / 64] & BIT(ring % 64) || (is_goodbye && nr_passed) ||
		    !link_payloads_arrived(link, message)) {
			blocked[ring / 64] |= BIT(ring % 64);
			if (++nr_passed > MAX_PASSED)
				return;
			continue;
		}
		list_del(&message->link);
		if (is_goodbye) {
			free(message);
			link_fail(link, fail(-ECONNRESET, "the server has ended"));
		} else {
			link_fail(link, remote_deliver(remote, message));
		}
	}
}

/* Drops the lock meanwhile. Frees one piece a call, so that the link is served in between. */
static bool give_back_pages(struct remote *remote)
{
	struct pool *pool = &remote->pool.pool;
	struct pool_piece piece;

	if (deadline_passed(remote->next_aging)) {
		local_pool_collect(&remote->pool);
		pool_age(pool);
		remote->next_aging = stage_deadline(AGING_PERIOD);
	}
	if (!pool_take_surplus(pool, &piece))
		return false;
	pthread_mutex_unlock(&remote->lock);
	pool_discard(pool, &piece);
	pthread_mutex_lock(&remote->lock);
	pool_return_cold(&piece);
	return true;
}

/* Moves the messages to send to @outbox, among other work. Returns when to run next. */
static uint64_t run_locked_work(struct remote *remote, struct list *outbox)
{
	struct message *message;
	uint64_t deadline;

	pthread_mutex_lock(&remote->lock);
	deliver_received(remote);
	free_requests(&remote->link.sent);
	deadline = give_back_pages(remote) ? LOOP_NO_SLEEP : remote->next_aging;
	deadline = earlier_deadline(deadline, remote_serve_memory_waiters(remote));
	remote_publish(remote);
	/* Not on the round that sends the goodbye, which may be late already. */
	if (!remote->closing && deadline_passed(remote->close_by))
		link_fail(&remote->link, fail(-ETIMEDOUT, "the goodbye was not answered"));
	deadline = earlier_deadline(deadline, remote->close_by);
	if (remote->closing)
		remote_queue(remote, message_plain(&(struct entry){ ENTRY_GOODBYE }, NULL));
	remote->closing = false;
	if (remote->lost_a_message)
		link_fail(&remote->link, fail_nomem());
	while ((message = message_pop(&remote->outbox)))
		list_add_tail(outbox, &message->link);
	remote->asleep = list_empty(outbox) && !remote->link.busy;
	deadline = remote->asleep ? deadline : LOOP_NO_SLEEP;
	pthread_mutex_unlock(&remote->lock);
	return deadline;
}

static void send_all(struct remote *remote, struct list *outbox)
{
	struct message *message;

	while ((message = message_pop(outbox))) {
		struct stage_sqe *sqe = &message->entry.sqe;

		/* Send the time remaining, since the two hosts' clocks differ. */
		if (sqe->deadline) {
			uint64_t now = clock_now();

			sqe->deadline = sqe->deadline > now ? sqe->deadline - now : 1;
		}
		link_send(&remote->link, message);
	}
	link_flush(&remote->link);
}

static void end(struct remote *remote)
{
	pthread_mutex_lock(&remote->lock);
	remote->ended = true;
	remote->asleep = false;
	store_release(&remote->ctx->why_lost, remote->link.reason);
	remote_hang_up_rings(remote);
	pthread_mutex_unlock(&remote->lock);

	link_close(&remote->link);
	loop_free(remote->link.loop);
	pthread_mutex_lock(&remote->lock);
	free_requests(&remote->link.sent);
	free_requests(&remote->outbox);
	pthread_mutex_unlock(&remote->lock);
	messages_free(&remote->receiving);
}

static void *run(void *arg)
{
	struct remote *remote = arg;
	struct list outbox;
	bool last;

	if (remote->link.carrier->enter)
		remote->link.carrier->enter(&remote->link);
	list_init(&outbox);
	/* Loop once more after a hang-up, to deliver the results that came just before it. */
	do {
		uint64_t deadline;

		last = remote->link.error;
		receive(remote);
		deadline = run_locked_work(remote, &outbox);
		send_all(remote, &outbox);
		link_wait(&remote->link, deadline);
	} while (!last);
	end(remote);
	return NULL;
}

static void remote_released(struct stage_ctx *ctx)
{
	struct remote *remote = ctx->link;

	eventfd_write(remote->wakeup.fd, 1);
}

/* Says goodbye. The gateway closes its connection and hangs up, which ends the thread. */
static void remote_close(struct stage_ctx *ctx)
{
	struct remote *remote = ctx->link;

	pthread_mutex_lock(&remote->lock);
	remote->closing = true;
	remote->close_by = ctx->close_by;
	remote_unlock(remote, true);
	pthread_join(remote->thread, NULL);
	local_pool_collect(&remote->pool);
	pool_trim(&remote->pool.pool);
}

static void remote_free(struct stage_ctx *ctx)
{
	struct remote *remote = ctx->link;

	local_pool_destroy(&remote->pool);
	id_table_destroy(&remote->rings);
	fd_close(remote->wakeup.fd);
	pthread_mutex_destroy(&remote->lock);
	free(remote);
}

/* There is no get_segment(), so the client takes cuda:N for the server's own ordinal. */
static const struct transport remote_transport = {
	.open_ring = remote_open_ring,
	.close_ring = remote_close_ring,
	.kick = remote_kick,
	.released = remote_released,
	.close = remote_close,
	.free = remote_free,
};

static struct remote *remote_new(struct stage_ctx *ctx, const struct carrier *carrier, int sock)
{
	struct remote *remote = calloc(1, sizeof(*remote));

	if (!remote)
		return NULL;
	remote->ctx = ctx;
	remote->wakeup = (struct watch){ -1, on_wakeup };
	remote->next_aging = stage_deadline(AGING_PERIOD);
	link_init(&remote->link, carrier, sock, false);
	pthread_mutex_init(&remote->lock, NULL);
	list_init(&remote->receiving);
	list_init(&remote->outbox);
	list_init(&remote->dirty);
	list_init(&remote->memory_waiters);
	return remote;
}

static int start_thread(struct remote *remote, const struct stage_open_opts *opts)
{
	struct stage_ctx *ctx = remote->ctx;
	int ret = local_pool_init(&remote->pool, opts->pool_limit);

	if (ret)
		return ret;
	remote->wakeup.fd = fd_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (remote->wakeup.fd < 0)
		return fail_errno("cannot create an eventfd");
	ctx->transport = &remote_transport;
	ctx->pool = remote->pool.pool.shm.base;
	ctx->hand.pool = &remote->pool.pool.shm;
	ctx->hand.pool_is_private = true;
	ctx->mem = local_pool_mem(&remote->pool);
	ret = loop_add(remote->link.loop, &remote->wakeup);
	if (ret)
		return ret;
	return thread_start(&remote->thread, "stage-remote", run, remote);
}

static int establish_link(struct remote *remote, const struct credentials *credentials,
			  struct wait_limits limits, uint64_t deadline)
{
	struct link *link = &remote->link;
	struct loop *loop;
	int ret;

	while ((ret = link_authenticate(link, credentials, &limits)) == -EAGAIN)
		if ((ret = socket_await(link->control.sock, POLLIN, -1, &limits)))
			break;
	if (!ret)
		ret = loop_new(remote->ctx->io, &loop);
	if (!ret)
		ret = link_watch(link, loop);
	if (ret)
		return ret;
	remote->ctx->features = link->peer.features;
	limits.deadline = deadline;
	return link_start(link, remote->ctx->flags, limits);
}

/* Sets *@tcp_only if an attempt without RDMA might do better. */
static int connect_with(struct stage_ctx *ctx, const char *url, const struct stage_open_opts *opts,
			const struct carrier *carrier, const struct credentials *credentials,
			bool *tcp_only)
{
	const struct wait_limits limits = {
		earlier_deadline(opts->deadline, stage_deadline(credentials->peer_timeout)),
		!(opts->flags & STAGE_OPEN_RESTART), -1
	};
	int sock = address_connect(url, &limits), ret;
	struct remote *remote;

	if (sock < 0)
		return sock;
	ctx->link = remote = remote_new(ctx, carrier, sock);
	if (!remote) {
		socket_close(sock);
		return fail_nomem();
	}
	remote->link.tcp_only = *tcp_only;
	ret = establish_link(remote, credentials, limits, opts->deadline);
	if (!ret)
		ret = start_thread(remote, opts);
	if (!ret)
		return 0;
	*tcp_only = remote->link.rdma_failed;
	link_close(&remote->link);
	loop_free(remote->link.loop);
	free_requests(&remote->link.sent);
	remote_free(ctx);
	return fail(ret, "cannot connect to \"%s\": %s", url, stage_last_error());
}

int remote_connect(struct stage_ctx *ctx, const char *url, const struct stage_open_opts *opts)
{
	const struct carrier *carrier;
	struct credentials credentials;
	bool tcp_only = false;
	int ret = carrier_prepare(url, opts, false, &carrier, &credentials);

	if (ret)
		return ret;
	ret = connect_with(ctx, url, opts, carrier, &credentials, &tcp_only);
	if (ret && tcp_only && !deadline_passed(opts->deadline))
		ret = connect_with(ctx, url, opts, carrier, &credentials, &tcp_only);
	if (carrier->leave)
		carrier->leave();
	carrier_release(carrier, &credentials);
	return ret;
}
