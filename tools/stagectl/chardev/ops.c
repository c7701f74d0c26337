#include "ops.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* The members of an SQE that an opcode reads. */
enum {
	USES_MAP = 1 << 0,
	USES_KEY = 1 << 1,
	USES_FIELDS = 1 << 2,
	USES_VALUE = 1 << 3,
	USES_ARGS = 1 << 4,
};

#define READ_FLAGS (STAGE_SQE_NOWAIT | STAGE_SQE_TO_HOST)

struct op {
	int (*issue)(struct request *req, const struct entry *entry);
	uint16_t flags;
	uint8_t uses;
};

/* Takes what a prep returned. */
static int prepared(struct request *req, int ret)
{
	req->awaited = !ret;
	return request_result(req, ret);
}

/* @indices has room for STAGE_MAX_FIELDS. */
static struct stage_opts tuple_opts(const struct stage_sqe *sqe, int *indices)
{
	struct stage_opts opts = {
		.size = sizeof(opts),
		.flags = sqe->flags & STAGE_SQE_NOWAIT,
		.fields = sqe->opcode == STAGE_OP_LEASE ? NULL : indices,
		.deadline = sqe->deadline,
	};

	for (uint64_t fields = sqe->fields; fields; fields &= fields - 1)
		indices[opts.nr_fields++] = __builtin_ctzll(fields);
	return opts;
}

static int op_nop(struct request *req, const struct entry *entry)
{
	return 0;
}

static int op_put(struct request *req, const struct entry *entry)
{
	struct stage_tensor tensors[STAGE_MAX_FIELDS];
	int indices[STAGE_MAX_FIELDS];
	const struct stage_opts opts = tuple_opts(&entry->sqe, indices);
	const char *fault = wire_read_tensors(entry, tensors);
	struct stage_map *map = req->handle->map;
	unsigned int nr = opts.nr_fields;
	size_t payload = 0;

	req->cqe.key = entry->sqe.key;
	if (fault)
		return request_fail(req, -EINVAL, fault);
	for (unsigned int i = 0; i < nr; i++)
		payload += tensors[i].nbytes;
	if (payload > WIRE_MAX_PAYLOAD)
		return request_fail(req, -E2BIG,
				    "the payload is past the character device's max_payload");
	if (entry->sqe.flags & STAGE_SQE_ANY_KEY)
		return prepared(req, stage_prep_append(request_sqe(req), map, tensors, nr, &opts));
	return prepared(req,
			stage_prep_put(request_sqe(req), map, entry->sqe.key, tensors, nr, &opts));
}

static int prep_read(struct stage_sqe *to, struct stage_map *map, const struct stage_sqe *from,
		     const struct stage_opts *opts)
{
	bool any_key = from->flags & STAGE_SQE_ANY_KEY;

	if (from->opcode == STAGE_OP_GET)
		return stage_prep_get(to, map, from->key, opts);
	if (from->opcode == STAGE_OP_POP)
		return any_key ? stage_prep_popitem(to, map, opts) :
				 stage_prep_pop(to, map, from->key, opts);
	return any_key ? stage_prep_leaseitem(to, map, opts) :
			 stage_prep_lease(to, map, from->key, opts);
}

static int op_read(struct request *req, const struct entry *entry)
{
	const struct stage_sqe *sqe = &entry->sqe;
	int indices[STAGE_MAX_FIELDS];
	struct stage_opts opts = tuple_opts(sqe, indices);

	opts.flags |= STAGE_TO_HOST;
	/* The server checks this before it takes anything out of the map. */
	opts.max_bytes =
		sqe->value && sqe->value < WIRE_MAX_PAYLOAD ? sqe->value : WIRE_MAX_PAYLOAD;
	if (sqe->opcode == STAGE_OP_LEASE) {
		req->lease = malloc(sizeof(*req->lease));
		req->args = malloc(sizeof(struct stage_lease_record));
		if (!req->lease || !req->args)
			return -ENOMEM;
	}
	return prepared(req, prep_read(request_sqe(req), req->handle->map, sqe, &opts));
}

static int op_end_lease(struct request *req, const struct entry *entry)
{
	struct lease *lease = lease_find(req->handle, entry->sqe.value);
	struct stage_map *map = req->handle->map;
	int ret;

	if (!lease)
		return request_fail(req, -ESTALE, "this handle holds no such lease");
	ret = entry->sqe.opcode == STAGE_OP_ACK ?
		      stage_prep_ack(request_sqe(req), map, lease->token) :
		      stage_prep_nack(request_sqe(req), map, lease->token);
	if (!ret)
		lease_forget(req->handle, lease);
	return prepared(req, ret);
}

static int op_cancel(struct request *req, const struct entry *entry)
{
	bool all = entry->sqe.flags & STAGE_SQE_ALL;
	struct request *target;

	/* Newest first, or ending a put could admit one that was queued behind it. */
	for (target = TAILQ_PREV(req, request_list, link); target;
	     target = TAILQ_PREV(target, request_list, link))
		if (all || target->cqe.user_data == entry->sqe.value)
			request_withdraw(target, req);
	return request_fail(req, -ENOENT, "no such request is parked");
}

static int op_open(struct request *req, const struct entry *entry)
{
	const struct stage_opts *opts =
		STAGE_OPTS(stage_opts, .flags = entry->sqe.flags, .deadline = entry->sqe.deadline);
	struct wire_map map;
	const char *fault = wire_read_map(entry, &map);
	int ret;

	if (fault)
		return request_fail(req, -EINVAL, fault);
	ret = handle_new(&req->queue->handles, &req->handle);
	if (ret)
		return request_fail(req, ret, "this file has no room for another map handle");
	/* The reply's room too, so that a map is never created for a request that then fails. */
	req->args =
		calloc(1, wire_map_size(&(struct stage_map_desc){ .nr_fields = STAGE_MAX_FIELDS }));
	if (!req->args)
		return -ENOMEM;
	memcpy(req->args, map.name, STAGE_MAX_NAME + 1);
	return prepared(req, stage_prep_map_open(request_sqe(req), map.name,
						 map.desc.nr_fields ? &map.desc : NULL, opts));
}

/* The handle goes when this completes, after any read that is still being copied. */
static int op_close(struct request *req, const struct entry *entry)
{
	struct request *target;

	for (target = TAILQ_PREV(req, request_list, link); target;
	     target = TAILQ_PREV(target, request_list, link))
		if (target->handle == req->handle)
			request_withdraw(target, NULL);
	req->handle->closing = true;
	return 0;
}

static int op_clear(struct request *req, const struct entry *entry)
{
	return prepared(req, stage_prep_clear(request_sqe(req), req->handle->map));
}

static int op_finish(struct request *req, const struct entry *entry)
{
	return prepared(req, stage_prep_finish(request_sqe(req), req->handle->map));
}

static int op_reset(struct request *req, const struct entry *entry)
{
	return prepared(req, stage_prep_reset(request_sqe(req), req->handle->map));
}

/* @text has room for @limit bytes and a NUL. */
static int read_text(struct request *req, const struct entry *entry, char *text, size_t limit)
{
	size_t len = entry->sqe.arg_len;

	if (len > limit)
		return request_fail(req, -E2BIG, "the name or message is too long");
	memcpy(text, entry->args, len);
	text[len] = '\0';
	return strlen(text) == len ? 0 : request_fail(req, -EINVAL, "the text holds a NUL");
}

static int op_abort(struct request *req, const struct entry *entry)
{
	char message[STAGE_MAX_MESSAGE + 1];

	return read_text(req, entry, message, STAGE_MAX_MESSAGE) ?:
		       request_result(req, stage_abort(req->handle->map, message));
}

static int op_remove(struct request *req, const struct entry *entry)
{
	struct stage_ctx *ctx = req->queue->ctx;
	char name[STAGE_MAX_NAME + 1];
	int ret = read_text(req, entry, name, STAGE_MAX_NAME);

	if (ret)
		return ret;
	if (entry->sqe.flags & STAGE_SQE_CONTAINER)
		return request_result(req, stage_container_remove(ctx, name));
	return request_result(req, stage_map_remove(ctx, name)) ?: 1;
}

static int stat_handle(struct request *req, const struct stage_sqe *sqe)
{
	struct stage_map_stats stats = { .size = sizeof(stats) };

	if (sqe->key != STAGE_STAT_MAP || sqe->value)
		return request_fail(req, -EINVAL,
				    "a map handle goes with STAGE_STAT_MAP and no cursor");
	return request_result(req, stage_map_stat(req->handle->map, &stats)) ?:
		       request_reply(req, &stats, sizeof(stats));
}

static int op_stat(struct request *req, const struct entry *entry)
{
	struct stage_chardev_stat stat = { .kind = entry->sqe.key, .cursor = entry->sqe.value };
	int ret;

	if (req->handle)
		return stat_handle(req, &entry->sqe);
	ret = stat.kind == entry->sqe.key ? stat_fetch(req->queue->ctx, &stat) : -EINVAL;
	if (ret == -EINVAL)
		return request_fail(req, ret, "that is no kind of statistics");
	req->cqe.value = stat.cursor;
	return request_result(req, ret) ?: request_reply(req, stat.record, stat.len);
}

/*
 * STAGE_OP_ALLOC needs shared memory. STAGE_SQE_WATCHED would watch the device's process, since
 * that is the one that the server sees.
 */
static const struct op ops[] = {
	[STAGE_OP_NOP] = { op_nop },
	[STAGE_OP_PUT] = { op_put, STAGE_SQE_NOWAIT | STAGE_SQE_ANY_KEY,
			   USES_MAP | USES_KEY | USES_FIELDS | USES_ARGS },
	[STAGE_OP_GET] = { op_read, READ_FLAGS, USES_MAP | USES_KEY | USES_FIELDS | USES_VALUE },
	[STAGE_OP_POP] = { op_read, READ_FLAGS | STAGE_SQE_ANY_KEY,
			   USES_MAP | USES_KEY | USES_FIELDS | USES_VALUE },
	[STAGE_OP_LEASE] = { op_read, READ_FLAGS | STAGE_SQE_ANY_KEY,
			     USES_MAP | USES_KEY | USES_VALUE },
	[STAGE_OP_ACK] = { op_end_lease, 0, USES_MAP | USES_VALUE },
	[STAGE_OP_NACK] = { op_end_lease, 0, USES_MAP | USES_VALUE },
	[STAGE_OP_CANCEL] = { op_cancel, STAGE_SQE_ALL, USES_VALUE },
	[STAGE_OP_OPEN] = { op_open, STAGE_SQE_WAIT, USES_ARGS },
	[STAGE_OP_CLOSE] = { op_close, 0, USES_MAP },
	[STAGE_OP_CLEAR] = { op_clear, 0, USES_MAP },
	[STAGE_OP_FINISH] = { op_finish, 0, USES_MAP },
	[STAGE_OP_RESET] = { op_reset, 0, USES_MAP },
	[STAGE_OP_ABORT] = { op_abort, 0, USES_MAP | USES_ARGS },
	[STAGE_OP_REMOVE] = { op_remove, STAGE_SQE_CONTAINER, USES_ARGS },
	[STAGE_OP_STAT] = { op_stat, 0, USES_MAP | USES_KEY | USES_VALUE },
};

static unsigned int members_set(const struct stage_sqe *sqe)
{
	return (sqe->map ? USES_MAP : 0) | (sqe->key ? USES_KEY : 0) |
	       (sqe->fields ? USES_FIELDS : 0) | (sqe->value ? USES_VALUE : 0) |
	       (sqe->arg_len ? USES_ARGS : 0);
}

int op_issue(struct request *req, const struct entry *entry)
{
	const struct stage_sqe *sqe = &entry->sqe;
	const struct op *op = sqe->opcode < sizeof(ops) / sizeof(*ops) ? &ops[sqe->opcode] : NULL;

	if (!op || !op->issue)
		return request_fail(req, -EINVAL, "the character device has no such opcode");
	if (sqe->flags & ~op->flags)
		return request_fail(req, -EINVAL, "the opcode does not take these flags");
	if (sqe->resv1 || sqe->resv2 || sqe->arg_off || members_set(sqe) & ~op->uses ||
	    (sqe->key && sqe->flags & STAGE_SQE_ANY_KEY))
		return request_fail(req, -EINVAL,
				    "a member of the SQE that the opcode does not use is not zero");
	if (op->uses & USES_MAP && (sqe->map || sqe->opcode != STAGE_OP_STAT)) {
		req->handle = handle_by_id(&req->queue->handles, sqe->map);
		if (!req->handle)
			return request_fail(req, -EINVAL, "that is not a map handle of this file");
	}
	return op->issue(req, entry);
}

static void collect_cancel(struct request *req, const struct stage_cqe *cqe)
{
	if (cqe->res < 0)
		return;
	req->cqe.res = cqe->res + (req->cqe.res < 0 ? 0 : req->cqe.res);
	request_reply(req, NULL, 0);
}

static bool collect_map(struct request *req, const struct stage_cqe *cqe)
{
	const struct stage_map_desc *desc;

	if (stage_cqe_take_map(req->queue->ring, cqe, &req->handle->map))
		return false;
	desc = stage_map_describe(req->handle->map);
	wire_write_map(req->args, desc);
	req->cqe.arg_len = wire_map_size(desc);
	req->cqe.value = req->handle->id;
	return true;
}

static bool collect_tuple(struct request *req, const struct stage_cqe *cqe)
{
	struct stage_lease_record *record = req->args;

	if (stage_cqe_take(req->queue->ring, cqe, &req->tuple))
		return false;
	req->cqe.nr_tensors = cqe->nr_tensors;
	if (!req->lease)
		return true;
	*record = (struct stage_lease_record){ req->tuple->token, req->tuple->deliveries };
	req->cqe.arg_len = sizeof(*record);
	req->lease->token = record->token;
	TAILQ_INSERT_TAIL(&req->handle->leases, req->lease, link);
	req->lease = NULL;
	return true;
}

bool op_collect(struct request *req, const struct stage_cqe *cqe)
{
	if (cqe->opcode == STAGE_OP_NOP)
		return true;
	if (cqe->opcode == STAGE_OP_CANCEL) {
		collect_cancel(req, cqe);
		return true;
	}
	req->cqe.res = stage_cqe_result(req->queue->ring, cqe);
	req->cqe.value = cqe->value;
	if (cqe->res < 0) {
		request_fail(req, cqe->res, cqe->arg_len ? stage_last_error() : NULL);
		return true;
	}
	if (cqe->opcode == STAGE_OP_OPEN)
		return collect_map(req, cqe);
	return !cqe->nr_tensors || collect_tuple(req, cqe);
}
