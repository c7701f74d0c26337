/* The server's side of a remote context's rings, played in the client's process. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "client/interrupt.h"
#include "net/remote/remote.h"

static struct remote_ring *remote_ring_of(const struct stage_ring *ring)
{
	return container_of(ring->shm.base, struct remote_ring, memory);
}

static void mark_dirty(struct remote *remote, struct remote_ring *ring)
{
	if (list_empty(&ring->dirty))
		list_add_tail(&remote->dirty, &ring->dirty);
}

void remote_complete(struct remote *remote, struct remote_ring *ring, struct message *result)
{
	if (result)
		list_add_tail(&ring->backlog, &result->link);
	else
		remote_queue(remote, NULL);
	mark_dirty(remote, ring);
}

/* Completes a request here, without sending it to the server. */
static void answer(struct remote *remote, struct remote_ring *ring, const struct stage_sqe *sqe,
		   int res)
{
	const struct stage_cqe cqe = { sqe->user_data, res, sqe->opcode };

	remote_complete(remote, ring, message_answer(ENTRY_RESULT, ring->id, cqe));
}

/* False if the argument area is full. The CQ itself has a slot for every request in flight. */
static bool post(struct remote_ring *ring, struct message *result)
{
	struct stage_cqe *cqe = &result->entry.cqe;
	uint32_t off = arg_fifo_find(&ring->cq_args, cqe->arg_len);

	if (off == ARG_FIFO_FULL)
		return false;
	ring->origins[ring->cq_tail & ring->mem.mask] = result->origin;
	cqe->arg_off = off;
	memcpy(ring->mem.cq_args + cqe->arg_off, message_args(result), cqe->arg_len);
	arg_fifo_commit(&ring->cq_args, ring->cq_tail, cqe->arg_off, cqe->arg_len);
	ring->mem.cqes[ring->cq_tail++ & ring->mem.mask] = *cqe;
	return true;
}

static void publish(struct remote_ring *ring)
{
	struct stage_ring_header *header = ring->mem.header;
	struct message *result;
	uint32_t head;

	do {
		/* Pairs with the client's release: it is done with what lies before the head. */
		head = load_acquire(&header->cq_head);
		arg_fifo_reclaim(&ring->cq_args, head, ring->cq_tail);
		while ((result = list_first(&ring->backlog, struct message, link)) &&
		       post(ring, result))
			free(message_pop(&ring->backlog));
		store_relaxed(&header->cq_backlog, !!result);
		store_release(&header->cq_tail, ring->cq_tail);
		/* Store the flag and the tail before loading cq_head and client_asleep. */
		full_barrier();
	} while (result && load_relaxed(&header->cq_head) != head);
	if (claim_wakeup(&header->client_asleep))
		doorbell_ring(ring->doorbell, NULL);
}

void remote_publish(struct remote *remote)
{
	struct remote_ring *ring;

	while ((ring = list_first(&remote->dirty, struct remote_ring, dirty))) {
		list_del(&ring->dirty);
		publish(ring);
	}
}

static void ring_free(struct remote_ring *ring)
{
	socket_close(ring->doorbell);
	arg_fifo_destroy(&ring->cq_args);
	messages_free(&ring->give_ups);
	messages_free(&ring->undoing);
	free(ring->origins);
	free(ring->opened);
	free(ring);
}

/* While the server owes it answers, a ring is only abandoned, and they are still undone. */
static void close_ring(struct remote *remote, struct remote_ring *ring)
{
	list_del(&ring->waits_for_memory);
	ring->abandoned = (ring->opening || ring->awaited) && !remote->ended;
	if (ring->abandoned)
		return;
	if (ring->opened && ring->opened->entry.cqe.res >= 0)
		remote_queue(remote,
			     message_plain(&(struct entry){ ENTRY_CLOSE_RING, ring->id }, NULL));
	id_table_del(&remote->rings, ring->id);
	list_del(&ring->dirty);
	list_del(&ring->owes_ack);
	remote_free_results(remote, &ring->backlog);
	ring_free(ring);
}

static void close_if_abandoned(struct remote *remote, struct remote_ring *ring)
{
	if (ring->abandoned && !ring->awaited)
		close_ring(remote, ring);
}

int remote_answer(struct remote *remote, struct remote_ring *ring, struct message *result)
{
	int ret = 0;

	ring->awaited--;
	debts_note_answer(remote, ring, result ? result->entry.cqe.opcode : STAGE_OP_NOP);
	if (result)
		ret = remote_sift(remote, ring, result);
	close_if_abandoned(remote, ring);
	return ret;
}

static int take_opening(struct remote *remote, struct remote_ring *ring, struct message *message)
{
	const struct stage_cqe *cqe = &message->entry.cqe;
	int ret = 0;

	/* The client has been using this ring, so the whole connection has to be tried again. */
	if (cqe->res < 0 && !ring->asked && (!ring->abandoned || ring->awaited))
		ret = fail(-ECONNRESET, "%.*s", (int)cqe->arg_len, message_args(message));
	free(ring->opened);
	ring->opening = false;
	ring->opened = message;
	if (ring->asked)
		doorbell_ring(ring->doorbell, NULL);
	close_if_abandoned(remote, ring);
	return ret;
}

void remote_owe_ack(struct remote *remote, struct remote_ring *ring)
{
	if (list_empty(&ring->owes_ack))
		list_add_tail(&remote->owing_acks, &ring->owes_ack);
}

int remote_deliver(struct remote *remote, struct message *message)
{
	struct remote_ring *ring = id_table_get(&remote->rings, message->entry.ring);
	bool is_result = message->entry.type == ENTRY_RESULT;
	int ret = 0;

	if (!ring || (is_result ? !ring->awaited : !ring->opening))
		ret = fail(-EPROTO, "the server answered what was not asked");
	else if (!is_result)
		return take_opening(remote, ring, message);
	message->origin.index = message->entry.cqe.arg_off;
	if (!ret && remote->reconnects)
		ret = journal_note_result(remote, message);
	if (ret < 0) {
		free(message);
		return ret;
	}
	remote->made_progress = true;
	ring->arrived += remote->acks;
	if (remote->acks && (remote->reconnects || result_needs_ack(&message->entry.cqe)))
		remote_owe_ack(remote, ring);
	if (ret)
		free(message);
	return remote_answer(remote, ring, ret ? NULL : message);
}

/* False if the ring's allocation has to wait for memory. */
static bool try_alloc(struct remote *remote, struct remote_ring *ring)
{
	const struct stage_sqe *sqe = &ring->alloc;
	const struct pool *pool = &remote->pool.pool;
	struct stage_buffer_record record;
	struct entry entry = { ENTRY_RESULT, ring->id };
	int ret = local_pool_alloc(&remote->pool, sqe->value, &record);

	if (ret == -ENOSPC && sqe->flags & STAGE_SQE_WAIT &&
	    pool_rounded_size(pool, sqe->value) <= pool->limit) {
		if (!deadline_passed(sqe->deadline))
			return false;
		ret = -ETIMEDOUT;
	}
	entry.cqe = (struct stage_cqe){ sqe->user_data, 0, sqe->opcode, .value = sqe->value,
					.arg_len = sizeof(record) };
	if (ret)
		answer(remote, ring, sqe, ret == -ENOSPC ? -ENOMEM : ret);
	else
		remote_complete(remote, ring, message_plain(&entry, &record));
	return true;
}

uint64_t remote_serve_memory_waiters(struct remote *remote)
{
	struct remote_ring *ring, *next;
	uint64_t deadline = 0;

	if (list_empty(&remote->memory_waiters))
		return 0;
	announce_sleep(&local_pool_mem(&remote->pool)->header.server_asleep);
	list_for_each_safe(ring, next, &remote->memory_waiters, waits_for_memory) {
		if (try_alloc(remote, ring))
			list_del(&ring->waits_for_memory);
		else
			deadline = earlier_deadline(deadline, ring->alloc.deadline);
	}
	return deadline;
}

static bool ref_payloads(struct remote *remote, struct message *message)
{
	for_each_payload(payload, message) {
		payload->holder = local_pool_get(&remote->pool, payload->record);
		if (!payload->holder)
			return false;
		payload->data = remote->pool.pool.shm.base + payload->record->offset;
	}
	return true;
}

int remote_forward(struct remote *remote, struct remote_ring *ring, struct entry entry,
		   const void *args, const struct origin *origin)
{
	struct entry_shape shape;
	struct message *message;

	entry.type = ENTRY_REQUEST;
	entry.ring = ring->id;
	entry.sqe.arg_off = ring->arrived;
	if (entry_measure(&entry, args, &shape))
		return -EINVAL;
	message = message_new(&entry, args, &shape, 0);
	if (!message)
		return fail_nomem();
	if (!ref_payloads(remote, message)) {
		remote_free_request(message);
		return fail(-EINVAL, "a tensor does not lie within a buffer of this context");
	}
	ring->awaited++;
	debts_note_request(remote, ring, &entry.sqe);
	if (origin)
		message->origin = *origin;
	if (remote->reconnects && !remote->ended)
		journal_add(&remote->journal, message);
	else
		remote_queue(remote, message);
	return 0;
}

/* Checks the SQE, since the application can write to it. */
static int forward(struct remote *remote, struct remote_ring *ring, const struct stage_sqe *sqe)
{
	const struct origin *origin = NULL;
	struct entry entry = { .sqe = *sqe };

	if (opcode_returns(sqe->opcode) && !sqe->map) {
		origin = &ring->origins[sqe->value & ring->mem.mask];
		entry.sqe.value = sqe->opcode == STAGE_OP_RETURN ? origin->index : 0;
	}
	if (sqe->flags & STAGE_SQE_WITHDRAWN)
		return -ECANCELED;
	if (sqe->opcode == STAGE_OP_CANCEL && sqe->flags & STAGE_SQE_GIVE_UP)
		return remote_give_up(remote, ring, sqe);
	if (sqe->arg_off % STAGE_ARG_ALIGN ||
	    (uint64_t)sqe->arg_off + sqe->arg_len > ring->mem.arg_size)
		return fail(-EINVAL, "the request's arguments are misaligned or outside the ring");
	return remote_forward(remote, ring, entry, ring->mem.sq_args + sqe->arg_off, origin);
}

static void start(struct remote *remote, struct remote_ring *ring, const struct stage_sqe *sqe)
{
	bool allocating = !list_empty(&ring->waits_for_memory);
	int ret;

	if (sqe->opcode == STAGE_OP_ALLOC && !allocating) {
		ring->alloc = *sqe;
		if (!try_alloc(remote, ring))
			list_add_tail(&remote->memory_waiters, &ring->waits_for_memory);
	} else if (sqe->opcode == STAGE_OP_CANCEL && allocating) {
		list_del(&ring->waits_for_memory);
		answer(remote, ring, &ring->alloc, -ECANCELED);
		answer(remote, ring, sqe, 1);
	} else if ((ret = forward(remote, ring, sqe))) {
		answer(remote, ring, sqe, ret);
	} else if (sqe->opcode == STAGE_OP_CANCEL && remote->reconnects) {
		journal_try_cancel(remote);
	}
}

void remote_kick(struct stage_ring *client)
{
	struct remote *remote = client->ctx->link;
	struct remote_ring *ring = remote_ring_of(client);
	uint32_t tail = load_relaxed(&ring->mem.header->sq_tail);

	pthread_mutex_lock(&remote->lock);
	while (ring->sq_head != tail && !remote->ended)
		start(remote, ring, &ring->mem.sqes[ring->sq_head++ & ring->mem.mask]);
	/* The id changes with the server. */
	if (ring->opened)
		client->layout.id = ring->opened->entry.cqe.value;
	store_relaxed(&ring->mem.claims->sq_claimed, ring->sq_head);
	store_release(&ring->mem.header->sq_head, ring->sq_head);
	if (!list_empty(&ring->backlog))
		mark_dirty(remote, ring);
	remote_publish(remote);
	remote_unlock(remote, !list_empty(&ring->waits_for_memory));
}

void remote_hang_up_rings(struct remote *remote)
{
	struct remote_ring *ring;

	remote_publish(remote);
	for (uint64_t id = 0; (ring = id_table_next(&remote->rings, &id));) {
		shutdown(ring->doorbell, SHUT_RDWR);
		if (ring->abandoned)
			close_ring(remote, ring);
	}
}

/* Also sets up @client, whose doorbell the caller must close. */
static int make_ring(struct stage_ring *client, uint32_t entries)
{
	struct remote_ring *ring;
	int socks[2], ret;

	/* Clamp @entries here. The server refuses a number that is out of range. */
	ring_layout_init(&client->layout, min_u64(entries ?: 1, STAGE_MAX_ENTRIES));
	ring = calloc(1, sizeof(*ring) + client->layout.size);
	if (!ring)
		return fail_nomem();
	ring->doorbell = -1;
	list_init(&ring->backlog);
	list_init(&ring->dirty);
	list_init(&ring->owes_ack);
	list_init(&ring->give_ups);
	list_init(&ring->undoing);
	list_init(&ring->waits_for_memory);
	ring_mem_init(&ring->mem, ring->memory, &client->layout);
	ring->origins = calloc(client->layout.slots, sizeof(*ring->origins));
	ret = ring->origins ? arg_fifo_init(&ring->cq_args, &ring->mem) : fail_nomem();
	ret = ret ?: doorbell_pair(socks);
	if (ret) {
		ring_free(ring);
		return ret;
	}
	ring->doorbell = socks[0];
	client->doorbell = socks[1];
	client->shm.base = ring->memory;
	return 0;
}

/* Under the lock, which it drops meanwhile. Sleeps on the doorbell, so that a signal ends it. */
static int await_opening(struct remote *remote, struct stage_ring *client, struct patience patience)
{
	const struct remote_ring *ring = remote_ring_of(client);
	struct pollfd doorbell = { client->doorbell, POLLIN };
	const struct stage_cqe *cqe;
	int nr = 1;

	while (!ring->opened && !remote->ended) {
		/* The ring will open along with the others, and its requests wait until then. */
		if (remote->journal.was_lost && ring->entries - 1 < STAGE_MAX_ENTRIES &&
		    (!nr || remote->journal.state == JOURNAL_DOWN))
			return 0;
		if (!nr)
			return fail(-ETIMEDOUT, "timed out: the server at \"%s\" does not answer",
				    remote->ctx->endpoint.text);
		if (nr < 0 && patience.interruptible)
			return fail_errno("cannot wait for the server");
		remote_unlock(remote, true);
		nr = poll_patiently(&doorbell, 1, patience);
		pthread_mutex_lock(&remote->lock);
	}
	if (remote->ended || !ring->opened)
		return library->ctx_lost(remote->ctx);
	cqe = &ring->opened->entry.cqe;
	if (cqe->res < 0)
		return fail(cqe->res, "%.*s", (int)cqe->arg_len, message_args(ring->opened));
	client->layout.id = cqe->value;
	return 0;
}

void remote_ask_for_ring(struct remote *remote, struct remote_ring *ring)
{
	const struct entry entry = { ENTRY_OPEN_RING, ring->id, .serial = ring->serial,
				     .sqe.value = ring->entries };

	ring->opening = true;
	remote_queue(remote, message_plain(&entry, NULL));
}

/*
 * Exchanges the new ring of @client for one that an earlier opener gave up on, if there is one.
 * Otherwise such rings would pile up for as long as the server is silent.
 */
static bool claim_ring(struct remote *remote, struct stage_ring *client, uint32_t entries)
{
	struct remote_ring *fresh = remote_ring_of(client), *ring;
	int doorbell = fresh->doorbell;

	for (uint64_t id = 0; (ring = id_table_next(&remote->rings, &id));) {
		if (!ring->unclaimed || ring->entries != entries)
			continue;
		ring->unclaimed = ring->abandoned = false;
		fresh->doorbell = ring->doorbell;
		ring->doorbell = doorbell;
		client->shm.base = ring->memory;
		ring_free(fresh);
		return true;
	}
	return false;
}

/* A failure frees the ring. */
static int add_ring(struct remote *remote, struct stage_ring *client, uint32_t entries)
{
	struct remote_ring *ring = remote_ring_of(client);
	int ret;

	if (remote->rings.count == STAGE_MAX_RINGS)
		ret = fail(-E2BIG, "a context is limited to %d rings (STAGE_MAX_RINGS)",
			   STAGE_MAX_RINGS);
	else
		ret = id_table_reserve(&remote->rings, 1);
	if (ret) {
		ring_free(ring);
		return ret;
	}
	ring->id = id_table_add(&remote->rings, ring);
	ring->entries = entries;
	ring->serial = remote->reconnects ? journal_new_serial(&remote->journal) : 0;
	remote_ask_for_ring(remote, ring);
	return 0;
}

/* Under the lock. A failure frees the ring, or leaves that to the server's answer. */
static int open_ring(struct remote *remote, struct stage_ring *client, uint32_t entries,
		     struct patience patience)
{
	int ret = claim_ring(remote, client, entries) ? 0 : add_ring(remote, client, entries);
	struct remote_ring *ring;

	if (ret)
		return ret;
	ring = remote_ring_of(client);
	ring->asked = true;
	ret = await_opening(remote, client, patience);
	ring->asked = false;
	ring->unclaimed = ret;
	if (ret)
		close_ring(remote, ring);
	return ret;
}

int remote_open_ring(struct stage_ring *client, uint32_t entries, struct patience patience)
{
	struct remote *remote = client->ctx->link;
	int ret = make_ring(client, entries);

	if (ret)
		return ret;
	pthread_mutex_lock(&remote->lock);
	ret = open_ring(remote, client, entries, patience);
	remote_unlock(remote, false);
	if (ret)
		socket_close(client->doorbell);
	return ret;
}

void remote_close_ring(struct stage_ring *client)
{
	struct remote *remote = client->ctx->link;

	pthread_mutex_lock(&remote->lock);
	close_ring(remote, remote_ring_of(client));
	remote_unlock(remote, false);
}
