/*
 * SQEs pass through to the server, which checks them. It sees the request's address as the
 * user_data, since the caller's need not be unique.
 */
#include "queue.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Room for all requests and cancels, and for the SQE that a cancel takes for each target. */
#define RING_ENTRIES (4 * QUEUE_ENTRIES)

_Static_assert(sizeof(struct stage_sqe) + MAX_PAYLOAD +
			       STAGE_MAX_FIELDS *
				       (sizeof(struct stage_tensor_record) +
					STAGE_MAX_DIMS * sizeof(int64_t) + STAGE_ARG_ALIGN) <=
		       MAX_TRANSFER,
	       "the largest payload fits, however many fields and dimensions it has");

struct request {
	TAILQ_ENTRY(request) link;
	struct stage_sqe sqe;
	struct stage_cqe cqe;
	void *args;	      /* of the completion */
	unsigned int awaited; /* CQEs of the ring: one, but for a cancel */
};

int queue_init(struct queue *queue, struct stage_ctx *host)
{
	*queue = (struct queue){ 0 };
	TAILQ_INIT(&queue->started);
	TAILQ_INIT(&queue->completed);
	TAILQ_INIT(&queue->handles.leases);
	TAILQ_INIT(&queue->handles.orphans);
	return stage_open_proxy(host, &queue->ctx) ?:
		       stage_ring_new(queue->ctx, RING_ENTRIES, &queue->ring);
}

static void request_free(struct request *req)
{
	free(req->args);
	free(req);
}

void queue_destroy(struct queue *queue)
{
	stage_close(queue->ctx);
	handles_destroy(&queue->handles);
	TAILQ_CONCAT(&queue->completed, &queue->started, link);
	for (struct request *req = TAILQ_FIRST(&queue->completed), *next; req; req = next) {
		next = TAILQ_NEXT(req, link);
		request_free(req);
	}
}

/* The ring fills up only while its completions wait behind a copy from a GPU. */
static bool ring_has_room(const struct queue *queue)
{
	return stage_ring_in_flight(queue->ring) + QUEUE_ENTRIES <= RING_ENTRIES;
}

bool queue_has_room(const struct queue *queue, enum stage_op opcode)
{
	return queue->in_flight < QUEUE_ENTRIES * (opcode == STAGE_OP_CANCEL ? 2U : 1U) &&
	       ring_has_room(queue);
}

/* Returns @res. Without memory the error still arrives, only without its text. */
static int set_result(struct request *req, int res, const char *message)
{
	char *text = message ? strdup(message) : NULL;

	free(req->args);
	req->args = text;
	req->cqe.arg_len = text ? strlen(text) + 1 : 0;
	req->cqe.res = res;
	return res;
}

static int queue_sqe(struct queue *queue, struct request *req, const struct stage_sqe *raw,
		     const void *args)
{
	struct stage_sqe *sqe = stage_ring_get_sqe(queue->ring);
	int ret = stage_prep_raw(sqe, raw, args, MAX_PAYLOAD);

	if (ret)
		return set_result(req, ret, stage_last_error());
	sqe->user_data = (uintptr_t)req;
	req->awaited++;
	return 0;
}

/* Newest first, or ending a put could admit one that was queued behind it. */
static void forward_cancel(struct queue *queue, struct request *req, const void *args)
{
	struct stage_sqe sqe = req->sqe;

	set_result(req, -ENOENT, "no such request is parked");
	for (struct request *target = req; (target = TAILQ_PREV(target, request_list, link));) {
		sqe.value = (uintptr_t)target;
		if (target->sqe.user_data == req->sqe.value &&
		    target->sqe.opcode != STAGE_OP_CANCEL && queue_sqe(queue, req, &sqe, args))
			return;
	}
	/* Without a target it matches nothing, but the server still checks it. */
	sqe.value = 0;
	if (!req->awaited)
		queue_sqe(queue, req, &sqe, args);
}

/* Returns why the device refuses what shared memory allows, or NULL. */
static const char *find_unsupported(const struct stage_sqe *sqe, const void *args)
{
	static const uint8_t no_uuid[sizeof(((struct stage_map_record *)0)->uuid)];
	const struct stage_map_record *map = args;

	if ((sqe->opcode == STAGE_OP_PUT || sqe->opcode == STAGE_OP_PUT_BATCH ||
	     sqe->opcode == STAGE_OP_ACK) &&
	    sqe->flags & STAGE_SQE_WAIT)
		return "a put through the character device cannot wait for memory";
	if (sqe->flags & STAGE_SQE_WATCHED)
		return "a writer cannot be watched through the character device";
	if (sqe->opcode == STAGE_OP_OPEN && sqe->arg_len >= sizeof(*map) &&
	    (map->ordinal_tag || memcmp(map->uuid, no_uuid, sizeof(no_uuid)) != 0))
		return "the character device takes no ordinal_tag or uuid";
	if (sqe->opcode == STAGE_OP_ACK && sqe->key)
		return "the character device takes acks one by one";
	if (sqe->opcode == STAGE_OP_RETURN_BATCH && batch_has_leases(args, sqe->arg_len))
		return "the character device takes leases back one by one, with a nack";
	return NULL;
}

static bool reads_batch(const struct stage_sqe *sqe)
{
	return (sqe->opcode == STAGE_OP_POP_BATCH || sqe->opcode == STAGE_OP_LEASE_BATCH) &&
	       sqe->arg_len == sizeof(struct stage_batch_terms);
}

/* The records of many small keys could make a completion that no read has room for. */
static void forward_batch_read(struct queue *queue, struct request *req,
			       const struct stage_batch_terms *given)
{
	struct stage_batch_terms terms = *given;

	if (!terms.max_size || terms.max_size > MAX_PAYLOAD)
		terms.max_size = MAX_PAYLOAD;
	queue_sqe(queue, req, &req->sqe, &terms);
}

/* Queues SQEs for @req, or else sets its result. */
static void forward(struct queue *queue, struct request *req, const void *args)
{
	struct stage_sqe *sqe = &req->sqe;
	const char *unsupported = find_unsupported(sqe, args);

	if (sqe->opcode == STAGE_OP_OPEN && ++queue->handles.count > MAX_HANDLES) {
		set_result(req, -E2BIG, "this file has no room for another map handle");
	} else if (unsupported) {
		set_result(req, -EINVAL, unsupported);
	} else if (sqe->opcode == STAGE_OP_CANCEL && !(sqe->flags & STAGE_SQE_ALL)) {
		forward_cancel(queue, req, args);
	} else if (reads_batch(sqe)) {
		forward_batch_read(queue, req, args);
	} else {
		/* The server lets any handle of a map end its leases. No lease has the token 0. */
		if (names_lease(sqe) && !lease_find(&queue->handles, sqe)) {
			set_result(req, -ESTALE, "this handle holds no such lease");
			sqe->value = 0;
		}
		queue_sqe(queue, req, sqe, args);
	}
}

ssize_t queue_submit(struct queue *queue, const char *data, size_t len)
{
	const struct stage_sqe *sqe = (const void *)data;
	struct request *req;

	if (len < sizeof(*sqe))
		return -EINVAL;
	if (sqe->arg_len > MAX_TRANSFER - sizeof(*sqe))
		return -E2BIG;
	if (sizeof(*sqe) + pad_args(sqe->arg_len) > len)
		return -EINVAL;
	if (!queue_has_room(queue, sqe->opcode))
		return -EAGAIN;
	req = malloc(sizeof(*req));
	if (!req)
		return -ENOMEM;
	*req = (struct request){ .sqe = *sqe, .cqe = { sqe->user_data, .opcode = sqe->opcode } };
	req->cqe.key = sqe->opcode == STAGE_OP_PUT ? sqe->key : 0;
	TAILQ_INSERT_TAIL(&queue->started, req, link);
	queue->in_flight++;

	forward(queue, req, sqe + 1);
	/* A refused request goes through the ring as a nop, so that it passes no earlier one. */
	if (!req->awaited)
		queue_sqe(queue, req, &(struct stage_sqe){ STAGE_OP_NOP }, NULL);
	/* The server is in this process, so this runs the request before the next one starts. */
	queue_reap(queue);
	return (ssize_t)(sizeof(*sqe) + pad_args(sqe->arg_len));
}

/* Makes @cqe the request's result. False if memory is short. */
static bool copy_result(struct queue *queue, struct request *req, const struct stage_cqe *cqe)
{
	int64_t len = stage_cqe_copy_args(queue->ring, cqe, NULL, 0);
	struct stage_map_record *args = len < 0 ? NULL : malloc(len ?: 1);

	if (!args)
		return false;
	stage_cqe_copy_args(queue->ring, cqe, args, len);
	if (cqe->opcode == STAGE_OP_OPEN && !cqe->res)
		memset(args->uuid, 0, sizeof(args->uuid));
	free(req->args);
	req->args = args;
	req->cqe.res = cqe->res;
	req->cqe.nr_tensors = cqe->nr_tensors;
	req->cqe.value = cqe->value;
	req->cqe.arg_len = len;
	/* The keys that a map picked can be too scattered to list. */
	if (cqe->opcode == STAGE_OP_PUT_BATCH && sizeof(*cqe) + len > MAX_TRANSFER)
		req->cqe.arg_len = req->cqe.nr_tensors = 0;
	return true;
}

/* False if memory is short. The CQE then stays in the ring, to be collected again. */
static bool collect(struct queue *queue, struct request *req, const struct stage_cqe *cqe)
{
	/* An error that forward() has set keeps its message, which speaks of the caller's SQE. */
	bool worded = req->cqe.res < 0 && (cqe->opcode == STAGE_OP_NOP || cqe->res == req->cqe.res);

	if (cqe->opcode == STAGE_OP_CANCEL && req->cqe.res > 0)
		req->cqe.res += cqe->res > 0 ? cqe->res : 0;
	else if (!worded && !copy_result(queue, req, cqe))
		return false;
	if (!handles_update(&queue->handles, &req->sqe, req->cqe.res, req->args))
		return false;
	if (!--req->awaited) {
		TAILQ_REMOVE(&queue->started, req, link);
		TAILQ_INSERT_TAIL(&queue->completed, req, link);
	}
	return true;
}

/* These nacks have a user_data of 0, and nobody waits for them. */
static void nack_orphans(struct queue *queue)
{
	struct lease *lease = TAILQ_FIRST(&queue->handles.orphans), *next;

	for (; lease && ring_has_room(queue); lease = next) {
		next = TAILQ_NEXT(lease, link);
		stage_prep_raw(stage_ring_get_sqe(queue->ring),
			       &(struct stage_sqe){ STAGE_OP_NACK, .value = lease->token }, NULL,
			       MAX_PAYLOAD);
		TAILQ_REMOVE(&queue->handles.orphans, lease, link);
		free(lease);
	}
}

void queue_reap(struct queue *queue)
{
	const struct stage_cqe *cqe;

	do {
		stage_ring_submit(queue->ring);
		while ((cqe = stage_ring_peek_cqe(queue->ring))) {
			struct request *req = (void *)(uintptr_t)cqe->user_data;

			if (req && !collect(queue, req, cqe))
				return;
			stage_ring_cqe_seen(queue->ring);
			queue->changed = true;
		}
		nack_orphans(queue);
		/* This also fetches the completions whose arguments had no room in the ring. */
	} while (stage_ring_arm(queue->ring) > 0);
}

static size_t completion_size(const struct request *req)
{
	return sizeof(req->cqe) + pad_args(req->cqe.arg_len);
}

ssize_t queue_peek(const struct queue *queue, char *dst, size_t size)
{
	const struct request *req = TAILQ_FIRST(&queue->completed);
	size_t len = 0;

	if (!req)
		return -EAGAIN;
	for (; req && completion_size(req) <= size - len; req = TAILQ_NEXT(req, link)) {
		memset(dst + len, 0, completion_size(req));
		memcpy(dst + len, &req->cqe, sizeof(req->cqe));
		if (req->cqe.arg_len)
			memcpy(dst + len + sizeof(req->cqe), req->args, req->cqe.arg_len);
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
