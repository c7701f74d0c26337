/* A remote context's life, and its thread. */
#include "net/remote/remote.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "threads/thread.h"

/* Memory that goes unused for this long returns to the system. */
#define AGING_PERIOD (2 * STAGE_SEC)
/* Between tries to reconnect. */
#define FIRST_PAUSE   (1 * STAGE_MSEC)
#define LONGEST_PAUSE (100 * STAGE_MSEC)

void remote_unlock(struct remote *remote, bool wake)
{
	wake = remote->asleep && (wake || remote->lost_a_message || !list_empty(&remote->outbox) ||
				  journal_has_news(&remote->journal));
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

void remote_free_requests(struct list *requests)
{
	struct message *message;

	while ((message = message_pop(requests)))
		remote_free_request(message);
}

void remote_free_results(struct remote *remote, struct list *results)
{
	struct message *result;

	while ((result = message_pop(results))) {
		for_each_payload(payload, result)
			local_pool_drop(&remote->pool, payload->record->ref);
		free(result);
	}
}

static void on_wakeup(struct watch *watch)
{
	eventfd_t count;

	eventfd_read(watch->fd, &count);
}

/* A failure ends the context, and leaves its buffers to be freed with the pool. */
int remote_alloc_payloads(struct remote *remote, struct message *result)
{
	for_each_payload(payload, result) {
		struct stage_buffer_record buffer;
		int ret = local_pool_alloc_anyway(&remote->pool, payload->record->nbytes, &buffer);

		remote->lost_a_message |= ret;
		if (ret)
			return ret;
		payload->record->ref = buffer.ref;
		payload->record->offset = buffer.offset;
		payload->data = remote->pool.pool.shm.base + buffer.offset;
	}
	if (result->entry.type == ENTRY_RESULT)
		result->entry.cqe.flags =
			(result->entry.cqe.flags &
			 (STAGE_CQE_UNDONE | STAGE_CQE_OVERDRAWN | STAGE_CQE_RECEIPT)) |
			(result->nr_payloads ? STAGE_CQE_REFS : 0);
	return 0;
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

static void add_word(struct remote *remote, struct list *out, const struct entry *entry)
{
	struct message *message = message_plain(entry, NULL);

	if (message)
		list_add_tail(out, &message->link);
	else
		remote->lost_a_message = true;
}

/* An ack follows the requests, since one of those may reject a result that it counts. */
static void take_outgoing(struct remote *remote, struct list *out)
{
	struct remote_ring *ring;

	list_splice_tail(out, &remote->outbox);
	if (remote->reconnects)
		journal_take(remote, out);
	while ((ring = list_first(&remote->owing_acks, struct remote_ring, owes_ack))) {
		list_del(&ring->owes_ack);
		add_word(remote, out,
			 &(struct entry){ ENTRY_ACK, ring->id, .sqe.arg_off = ring->arrived });
	}
	if (remote->journal.resuming)
		add_word(remote, out, &(struct entry){ ENTRY_RESUMED });
	remote->journal.resuming = false;
	if (remote->leaving && !remote->said_goodbye)
		add_word(remote, out, &(struct entry){ ENTRY_GOODBYE });
	remote->said_goodbye = remote->leaving;
}

static void begin_leaving(struct remote *remote, uint64_t by)
{
	const struct itimerspec timer = { .it_value = { by / STAGE_SEC, by % STAGE_SEC } };

	store_relaxed(&remote->ctx->close_by, by);
	remote->leaving = true;
	if (remote->reconnects)
		timerfd_settime(remote->close_timer, TFD_TIMER_ABSTIME, &timer, NULL);
}

/* Returns when a context that has been closed takes its next step, or 0. */
static uint64_t tend_close(struct remote *remote)
{
	if (remote->debts.lingers && !remote->leaving) {
		if (!debts_are_over(remote))
			return remote->debts.until;
		begin_leaving(remote, stage_deadline(remote->ctx->grace));
	}
	return remote->leaving ? load_relaxed(&remote->ctx->close_by) : 0;
}

int remote_tend(struct remote *remote, struct list *out, uint64_t *deadline)
{
	bool is_down = remote->reconnects && remote->journal.state == JOURNAL_DOWN, is_late;
	uint64_t close_at;

	*deadline = give_back_pages(remote) ? LOOP_NO_SLEEP : remote->next_aging;
	*deadline = earlier_deadline(*deadline, remote_serve_memory_waiters(remote));
	close_at = tend_close(remote);
	*deadline = earlier_deadline(*deadline, close_at);
	/* Not on the round that sends the goodbye, which may be late already. */
	is_late = (is_down || remote->said_goodbye) && remote->leaving && deadline_passed(close_at);
	if (is_down)
		*deadline = earlier_deadline(*deadline, journal_expire(remote));
	else
		take_outgoing(remote, out);
	if (remote->lost_a_message)
		return fail_nomem();
	return is_late ? fail(-ETIMEDOUT, "the goodbye was not answered") : 0;
}

/* Keeps the client's deadlines and allocations going meanwhile. An error ends the context. */
static int rest_until(struct remote *remote, uint64_t until)
{
	for (;;) {
		uint64_t deadline;
		int ret;

		pthread_mutex_lock(&remote->lock);
		ret = remote_tend(remote, NULL, &deadline);
		remote_publish(remote);
		remote->asleep = true;
		pthread_mutex_unlock(&remote->lock);
		if (ret || deadline_passed(until))
			return ret;
		loop_wait(remote->loop, earlier_deadline(deadline, until));
	}
}

static bool is_leaving(struct remote *remote)
{
	bool leaving;

	pthread_mutex_lock(&remote->lock);
	leaving = remote->leaving;
	pthread_mutex_unlock(&remote->lock);
	return leaving;
}

/* Trying again would not mend these. */
static bool is_final(int err)
{
	return err == -EACCES || err == -EPROTO || err == -EPROTONOSUPPORT;
}

/* A context that is leaving has one try, to deliver its last acknowledgements. */
static int reconnect(struct remote *remote, uint64_t *pause)
{
	int ret;

	remote->route->hang_up(remote);
	if (remote->made_progress)
		*pause = FIRST_PAUSE;
	remote->made_progress = remote->said_goodbye = remote->heard_goodbye = false;
	do {
		ret = rest_until(remote, stage_deadline(*pause));
		if (ret)
			return ret;
		*pause = min_u64(2 * *pause, LONGEST_PAUSE);
		ret = remote->route->connect(
			remote, (struct wait_limits){ .stop_fd = remote->close_timer });
	} while (ret && !is_final(ret) && !is_leaving(remote));
	return ret;
}

static void end(struct remote *remote)
{
	snprintf(remote->reason, sizeof(remote->reason), "%s", stage_last_error());
	pthread_mutex_lock(&remote->lock);
	remote->ended = true;
	remote->asleep = false;
	store_release(&remote->ctx->why_lost, remote->reason);
	remote_hang_up_rings(remote);
	remote_free_requests(&remote->outbox);
	journal_destroy(&remote->journal);
	debts_update_hold(remote);
	pthread_mutex_unlock(&remote->lock);
	while (remote->debts.lingers && !library->exit_begin_teardown())
		usleep(LONGEST_PAUSE / USEC);
	remote->route->hang_up(remote);
	loop_del(remote->loop, &remote->wakeup);
	loop_free(remote->loop);
	remote->loop = NULL;
}

static void empty_pool(struct remote *remote)
{
	local_pool_collect(&remote->pool);
	pool_trim(&remote->pool.pool);
}

/* Does what the close has left to this thread, which may free @remote. */
static void finish_lingering(struct remote *remote)
{
	int holds = remote->debts.holds_exit;

	if (remote->debts.nr_returns)
		library->exit_note_loss();
	empty_pool(remote);
	library->ctx_finish_close(remote->ctx);
	library->exit_end_teardown();
	library->exit_hold(-holds, 0);
}

static void *run(void *arg)
{
	struct remote *remote = arg;
	uint64_t pause = FIRST_PAUSE;

	do
		remote->route->serve(remote);
	while (remote->reconnects && !(remote->said_goodbye && remote->heard_goodbye) &&
	       !reconnect(remote, &pause));
	end(remote);
	if (remote->debts.lingers)
		finish_lingering(remote);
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
	bool lingers;

	pthread_mutex_lock(&remote->lock);
	lingers = debts_begin_lingering(remote);
	if (lingers) {
		add_fetch(&ctx->nr_closers, 1);
		store_relaxed(&ctx->close_by, 0);
	} else {
		begin_leaving(remote, ctx->close_by);
	}
	remote_unlock(remote, true);
	if (lingers) {
		pthread_detach(remote->thread);
	} else {
		pthread_join(remote->thread, NULL);
		empty_pool(remote);
	}
}

static void remote_free(struct stage_ctx *ctx)
{
	struct remote *remote = ctx->link;

	remote->route->free(remote);
	loop_del(remote->loop, &remote->wakeup);
	loop_free(remote->loop);
	fd_close(remote->close_timer);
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

static struct remote *remote_new(struct stage_ctx *ctx)
{
	struct remote *remote = calloc(1, sizeof(*remote));

	if (!remote)
		return NULL;
	remote->ctx = ctx;
	remote->wakeup = (struct watch){ -1, on_wakeup };
	remote->reconnects = ctx->flags & STAGE_OPEN_RECONNECT;
	remote->close_timer = -1;
	remote->route = ctx->endpoint.kind == ENDPOINT_LOCAL ? &by_socket : &by_link;
	remote->next_aging = stage_deadline(AGING_PERIOD);
	pthread_mutex_init(&remote->lock, NULL);
	list_init(&remote->outbox);
	list_init(&remote->dirty);
	list_init(&remote->memory_waiters);
	list_init(&remote->owing_acks);
	journal_init(&remote->journal);
	return remote;
}

static int make_loop(struct remote *remote)
{
	int ret;

	remote->wakeup.fd = fd_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (remote->wakeup.fd < 0)
		return fail_errno("cannot create an eventfd");
	if (remote->reconnects) {
		remote->close_timer = fd_own(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
		if (remote->close_timer < 0)
			return fail_errno("cannot create a timerfd");
	}
	ret = loop_new(remote->ctx->io, &remote->loop);
	return ret ? ret : loop_add(remote->loop, &remote->wakeup);
}

static int start_thread(struct remote *remote, const struct stage_open_opts *opts)
{
	struct stage_ctx *ctx = remote->ctx;
	int ret = local_pool_init(&remote->pool, opts->pool_limit);

	if (ret)
		return ret;
	ctx->transport = &remote_transport;
	ctx->features = remote->features;
	ctx->flat_batches = true;
	ctx->pool = remote->pool.pool.shm.base;
	ctx->hand.pool = &remote->pool.pool.shm;
	ctx->hand.pool_is_private = true;
	ctx->mem = local_pool_mem(&remote->pool);
	return thread_start(&remote->thread, "stage-remote", run, remote);
}

int remote_connect(struct stage_ctx *ctx, const char *url, const struct stage_open_opts *opts)
{
	const struct wait_limits limits = { opts->deadline, !(opts->flags & STAGE_OPEN_RESTART),
					    -1 };
	struct remote *remote = remote_new(ctx);
	int ret;

	if (!remote)
		return fail_nomem();
	ctx->link = remote;
	ret = remote->route->prepare(remote, url, opts);
	if (!ret)
		ret = read_peer_timeout(&remote->peer_timeout,
					ctx->peer_timeout ?: opts->peer_timeout);
	if (!ret)
		ret = make_loop(remote);
	if (!ret)
		ret = remote->route->connect(remote, limits);
	if (!ret)
		ret = start_thread(remote, opts);
	if (!ret)
		return 0;
	if (remote->way)
		remote->route->hang_up(remote);
	remote_free(ctx);
	if (ret == -EMFILE && !strstr(stage_last_error(), "ulimit"))
		return fail(ret, "%s: raise ulimit -n", stage_last_error());
	return ret;
}
