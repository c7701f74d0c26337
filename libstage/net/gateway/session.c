/*
 * A session is a relay that outlasts its link, for a client that reconnects.
 *
 *	client					gateway
 *	SESSION, the one that it had	   -->
 *					   <--	SESSION: the same, or a new one
 *	if it is the same:
 *	OPEN_RING, for each of its rings   -->
 *	its unanswered requests, in order  -->	drops those whose serials it has
 *	ACK for each ring, then RESUMED	   -->
 *					   <--	the results that are still unacknowledged
 *
 * A relay belongs to one caller's task at a time. That task stays after its link has closed, until
 * the session expires or a successor asks for it.
 */
#include "net/gateway/session.h"

#include <stdlib.h>
#include <unistd.h>

/* How long a session waits for a client that has gone silent, since an outage may be long. */
#define KEPT_AFTER_SILENCE (300 * STAGE_SEC)
/* The least for one that has hung up. The network works, so it has died unless it is back soon. */
#define KEPT_AFTER_HANG_UP (10 * STAGE_SEC)

void sessions_init(struct sessions *sessions, struct stage_ctx *owner)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	*sessions = (struct sessions){ owner, now.tv_sec * (int64_t)STAGE_SEC + now.tv_nsec };
	pthread_mutex_init(&sessions->lock, NULL);
	hash_init(&sessions->relays);
}

void sessions_destroy(struct sessions *sessions)
{
	hash_destroy(&sessions->relays);
	pthread_mutex_destroy(&sessions->lock);
}

static void tell_session(struct caller *caller)
{
	const struct entry entry = { ENTRY_SESSION,
				     .sqe = { .key = caller->sessions->gateway_id,
					      .fields = caller->sessions->owner->restored,
					      .value = caller->relay->session } };

	link_send(&caller->link, message_plain(&entry, NULL));
}

static int begin_session(struct caller *caller)
{
	struct sessions *sessions = caller->sessions;
	int ret = relay_new(sessions->owner, &caller->link, &caller->task, &caller->relay);

	if (ret)
		return ret;
	pthread_mutex_lock(&sessions->lock);
	caller->relay->session = ++sessions->last_number;
	hash_add(&sessions->relays, &caller->relay->by_session, caller->relay->session);
	pthread_mutex_unlock(&sessions->lock);
	tell_session(caller);
	return 0;
}

static int ask_for_session(struct caller *caller, const struct entry *entry)
{
	struct sessions *sessions = caller->sessions;
	struct hash_node *node = NULL;
	struct relay *relay;

	if (entry->type != ENTRY_SESSION)
		return fail(-EPROTO, "the first entry names no session");
	pthread_mutex_lock(&sessions->lock);
	if (entry->sqe.key == sessions->gateway_id)
		node = hash_find(&sessions->relays, entry->sqe.value);
	relay = node ? container_of(node, struct relay, by_session) : NULL;
	if (relay && !relay->successor) {
		store_relaxed(&relay->successor, caller);
		caller->awaited = relay;
		task_post(relay->task);
	}
	pthread_mutex_unlock(&sessions->lock);
	if (!relay)
		return begin_session(caller);
	return caller->awaited ? 0 : fail(-ECONNRESET, "an earlier link is resuming the session");
}

/* Takes the relay even if the link has failed meanwhile, since its last caller has ended. */
static void inherit(struct caller *caller)
{
	struct relay *relay = caller->awaited;
	bool inherits;

	pthread_mutex_lock(&caller->sessions->lock);
	inherits = caller->inherits;
	if (!inherits && caller->link.error)
		store_relaxed(&relay->successor, NULL);
	pthread_mutex_unlock(&caller->sessions->lock);
	if (!inherits)
		return;
	caller->relay = relay;
	relay->missed = false;
	relay_attach(relay, &caller->link);
	tell_session(caller);
}

static void find_relay(struct caller *caller)
{
	struct link *link = &caller->link;
	struct message *first;

	if (!(link->peer.features & HELLO_SESSION)) {
		link_fail(link,
			  relay_new(caller->sessions->owner, link, &caller->task, &caller->relay));
		return;
	}
	link_receive(link);
	messages_free(&link->sent);
	first = caller->awaited ? NULL : message_pop(&link->inbox);
	if (first)
		link_fail(link, ask_for_session(caller, &first->entry));
	free(first);
	if (!caller->relay && !caller->awaited && caller->task.runner->stopping)
		link_fail(link, fail(-ECONNRESET, "the server is ending"));
	if (caller->awaited)
		inherit(caller);
}

static void detach(struct relay *relay)
{
	const struct link *link = relay->link;

	relay->missed_at = link->last_heard + link->peer_timeout;
	relay->expires_at = stage_deadline(max_u64(link->peer_timeout, link->error == -ETIMEDOUT ?
									       KEPT_AFTER_SILENCE :
									       KEPT_AFTER_HANG_UP));
	relay_detach(relay);
}

static bool may_go_on(const struct relay *relay)
{
	return relay->session && !relay->said_goodbye && !relay->task->runner->stopping &&
	       !load_relaxed(&relay->waker.lost);
}

static uint64_t await_client(struct relay *relay)
{
	if (!may_go_on(relay) || load_relaxed(&relay->successor) ||
	    deadline_passed(relay->expires_at))
		return TASK_OVER;
	if (!relay->missed && deadline_passed(relay->missed_at)) {
		library->report_missing(relay->ctx->conn);
		relay->missed = true;
	}
	return relay_idle(relay, relay->missed ? relay->expires_at : relay->missed_at);
}

/* Gives a detached relay to its successor, or else ends the session. False in that case. */
static bool pass_on(struct sessions *sessions, struct relay *relay)
{
	struct caller *successor;

	pthread_mutex_lock(&sessions->lock);
	successor = relay->successor;
	if (successor) {
		pthread_mutex_lock(&relay->lock);
		relay->task = &successor->task;
		pthread_mutex_unlock(&relay->lock);
		store_relaxed(&relay->successor, NULL);
		successor->inherits = true;
		task_post(&successor->task);
	} else {
		hash_del(&sessions->relays, &relay->by_session);
	}
	pthread_mutex_unlock(&sessions->lock);
	return successor;
}

/* The successor may have lost its link since it asked. Then the session waits for another. */
static uint64_t session_turn(struct caller *caller, struct relay *relay)
{
	uint64_t due;

	if (relay->attached) {
		if (load_relaxed(&relay->successor))
			link_fail(relay->link, fail(-ECONNRESET, "the client has called anew"));
		due = relay_turn(relay);
		if (due != TASK_OVER)
			return due;
		/* After a goodbye, hanging up is the answer, and must come after the undoing. */
		if (relay->said_goodbye)
			library->proxy_hang_up(relay->ctx, true);
		detach(relay);
	}
	due = await_client(relay);
	if (due == TASK_OVER && !pass_on(caller->sessions, relay))
		relay_free(relay);
	return due;
}

uint64_t caller_turn(struct caller *caller)
{
	struct link *link = &caller->link;
	uint64_t due;

	if (!caller->relay)
		find_relay(caller);
	if (!caller->relay && !link->error)
		return link_rest(link, 0);
	if (!caller->relay) {
		link_close(link);
		messages_free(&link->sent);
		return TASK_OVER;
	}
	if (caller->relay->session)
		return session_turn(caller, caller->relay);
	due = relay_turn(caller->relay);
	if (due == TASK_OVER)
		relay_free(caller->relay);
	return due;
}
