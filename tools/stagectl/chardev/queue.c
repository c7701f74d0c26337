/*
 * The ring's user_data is the request's address. A request that the device answers itself goes
 * through the ring as a nop, so that its completion passes no earlier one.
 */
#include "queue.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "ops.h"

/* Room for all requests and cancels, and for the cancel that each of those may be sent. */
#define RING_ENTRIES (4 * QUEUE_ENTRIES)

int queue_init(struct queue *queue, struct stage_ctx *ctx)
{
	*queue = (struct queue){ .ctx = ctx };
	TAILQ_INIT(&queue->started);
	TAILQ_INIT(&queue->completed);
	return stage_ring_new(ctx, RING_ENTRIES, &queue->ring);
}

static void request_free(struct request *req)
{
	stage_tuple_release(req->tuple);
	free(req->lease);
	free(req->args);
	free(req);
}

static void free_all(struct request_list *list)
{
	for (struct request *req = TAILQ_FIRST(list), *next; req; req = next) {
		next = TAILQ_NEXT(req, link);
		request_free(req);
	}
}

void queue_destroy(struct queue *queue)
{
	/* Cancels come first, or a key that is offered again could go to this file's own pop. */
	stage_ring_cancel_all(queue->ring, 0);
	queue_reap(queue);
	stage_ring_free(queue->ring);
	free_all(&queue->started);
	free_all(&queue->completed);
	handles_release_all(&queue->handles);
}

struct stage_sqe *request_sqe(struct request *req)
{
	struct stage_sqe *sqe = stage_ring_get_sqe(req->queue->ring);

	if (sqe)
		sqe->user_data = (uintptr_t)req;
	return sqe;
}

int request_reply(struct request *req, const void *args, size_t len)
{
	free(req->args);
	req->args = len ? malloc(len) : NULL;
	req->cqe.arg_len = req->args ? len : 0;
	if (req->args)
		memcpy(req->args, args, len);
	return req->cqe.arg_len == len ? 0 : -ENOMEM;
}

int request_fail(struct request *req, int res, const char *message)
{
	/* Without memory the error still arrives, only without its text. */
	request_reply(req, message, message ? strlen(message) + 1 : 0);
	return res;
}

int request_result(struct request *req, int res)
{
	return res < 0 ? request_fail(req, res, stage_last_error()) : res;
}

void request_withdraw(struct request *target, struct request *cancel)
{
	/* One cancel settles a request, and the ring has room for one each. */
	if (!target->awaited || target->cancelled)
		return;
	target->cancelled =
		!stage_ring_cancel(target->queue->ring, (uintptr_t)target, (uintptr_t)cancel);
	if (cancel && target->cancelled)
		cancel->awaited++;
}

static bool ends_handle(const struct request *req)
{
	if (req->cqe.opcode == STAGE_OP_OPEN)
		return req->handle && req->cqe.res;
	return req->cqe.opcode == STAGE_OP_CLOSE && !req->cqe.res;
}

static void complete(struct request *req)
{
	struct queue *queue = req->queue;

	if (ends_handle(req))
		handle_release(&queue->handles, req->handle);
	req->handle = NULL;
	TAILQ_REMOVE(&queue->started, req, link);
	TAILQ_INSERT_TAIL(&queue->completed, req, link);
	queue->changed = true;
}

bool queue_reap(struct queue *queue)
{
	const struct stage_cqe *cqe;

	do {
		stage_ring_submit(queue->ring);
		while ((cqe = stage_ring_peek_cqe(queue->ring))) {
			struct request *req = (void *)(uintptr_t)cqe->user_data;

			if (req && !op_collect(req, cqe))
				return false;
			stage_ring_cqe_seen(queue->ring);
			if (req && !--req->awaited)
				complete(req);
		}
		/* This also fetches the completions whose arguments had no room in the ring. */
	} while (stage_ring_arm(queue->ring) > 0);
	return true;
}

int queue_submit(struct queue *queue, const struct entry *entry)
{
	unsigned int limit = QUEUE_ENTRIES * (entry->sqe.opcode == STAGE_OP_CANCEL ? 2 : 1);
	struct request *req;

	if (queue->in_flight >= limit)
		return -EAGAIN;
	req = calloc(1, sizeof(*req));
	if (!req)
		return -ENOMEM;
	req->queue = queue;
	req->cqe.user_data = entry->sqe.user_data;
	req->cqe.opcode = entry->sqe.opcode;
	TAILQ_INSERT_TAIL(&queue->started, req, link);
	queue->in_flight++;

	req->cqe.res = op_issue(req, entry);
	if (!req->awaited)
		req->awaited = !stage_prep_nop(request_sqe(req));
	if (!req->awaited)
		complete(req);
	/* The context hosts the server, so this runs the request before the next one starts. */
	queue_reap(queue);
	return 0;
}

static size_t args_size(const struct request *req)
{
	return req->cqe.arg_len + (req->tuple ? wire_tuple_size(req->tuple) : 0);
}

static size_t completion_size(const struct request *req)
{
	return sizeof(req->cqe) + wire_pad(args_size(req));
}

static void write_completion(char *dst, const struct request *req)
{
	struct stage_cqe cqe = req->cqe;

	cqe.arg_len = args_size(req);
	memset(dst, 0, completion_size(req));
	memcpy(dst, &cqe, sizeof(cqe));
	if (req->cqe.arg_len)
		memcpy(dst + sizeof(cqe), req->args, req->cqe.arg_len);
	if (req->tuple)
		wire_write_tuple(dst + sizeof(cqe) + req->cqe.arg_len, req->tuple);
}

ssize_t queue_peek(const struct queue *queue, char *dst, size_t size)
{
	const struct request *req = TAILQ_FIRST(&queue->completed);
	size_t len = 0;

	if (!req)
		return -EAGAIN;
	for (; req && completion_size(req) <= size - len; req = TAILQ_NEXT(req, link)) {
		write_completion(dst + len, req);
		len += completion_size(req);
	}
	return len ? (ssize_t)len : -EMSGSIZE;
}

void queue_advance(struct queue *queue, size_t len)
{
	for (struct request *req = TAILQ_FIRST(&queue->completed), *next; len; req = next) {
		next = TAILQ_NEXT(req, link);
		len -= completion_size(req);
		TAILQ_REMOVE(&queue->completed, req, link);
		request_free(req);
		queue->in_flight--;
	}
	queue->changed = true;
}
