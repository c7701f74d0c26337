/* Puts, reads and leases: the requests that go to the engine, and its answers. */
#include <inttypes.h>
#include <string.h>

#include "core/record.h"
#include "io/undo.h"
#include "server/conn/close.h"
#include "server/gpu/upload.h"
#include "server/op/explain.h"
#include "server/op/opdef.h"
#include "server/ring/complete.h"
#include "server/ring/undo.h"
#include "server/value.h"

#define MIN_OVERDRAFT (2 << 20)

static void drop_value(struct map *map, struct map_value *head)
{
	value_free(to_named(map)->server, to_value(head));
}

static void drop_values(struct map *map, struct map_request *put)
{
	while (put->values) {
		struct map_value *head = put->values;

		put->values = head->next;
		drop_value(map, head);
	}
}

static inline bool reader_is_gone(struct request *req)
{
	return unlikely(req->ring->stopped) ||
	       (req->map.op == MAP_POP && popper_is_gone(req->ring));
}

/* Looks ahead in the SQ, since a key that is delivered and then put back lets others pass it. */
static __cold bool reader_has_given_up(const struct request *req)
{
	const struct server_ring *ring = req->ring;
	uint32_t nr = load_acquire(&ring->mem.header->sq_tail) - ring->sq_head;

	for (uint32_t i = 0; i < nr && i <= ring->mem.mask; i++) {
		const struct stage_sqe *sqe = &ring->mem.sqes[(ring->sq_head + i) & ring->mem.mask];

		if (sqe->opcode == STAGE_OP_CANCEL && sqe->flags & STAGE_SQE_GIVE_UP &&
		    cancel_names(sqe, req->cqe.user_data))
			return true;
	}
	return false;
}

static __cold int check_max_bytes(const struct request *req, const struct map_entry *entry)
{
	uint64_t bytes = 0;

	for_each_bit(field, req->map.fields)
		bytes += entry->values[field]->nbytes;
	if (bytes <= req->max_bytes)
		return 0;
	return fail(-E2BIG,
		    "key %" PRId64 " has %" PRIu64 " bytes, and the reader takes at most %" PRIu64,
		    req->map.key, bytes, req->max_bytes);
}

static __hot_inline int write_reply(struct request *req, const struct map_entry *entry, bool aside)
{
	const struct map_request *read = &req->map;
	uint32_t len = read->op == MAP_LEASE ? sizeof(struct stage_lease_record) : 0;
	bool popped = read->op == MAP_POP || req->read_flags & STAGE_SQE_AS_POP;
	struct reply_size size = values_measure(entry->values, read->fields);
	char *dst;
	int ret;

	if (unlikely(reader_is_gone(req)))
		return fail(-ECONNRESET, "the reader is gone");
	if (unlikely(give_up_is_pending(req->ring)) && reader_has_given_up(req))
		return -ECANCELED;
	if (unlikely(req->max_bytes) && check_max_bytes(req, entry))
		return -E2BIG;
	len += size.len;
	ret = size.nr_refs ? refs_reserve(req->ring->conn, size.nr_refs) : 0;
	if (unlikely(ret))
		return ret;
	dst = aside ? reply_reserve_aside(req, len) : reply_reserve(req, len);
	if (unlikely(!dst))
		return -ENOMEM;

	if (read->op == MAP_LEASE) {
		*(struct stage_lease_record *)dst =
			(struct stage_lease_record){ read->token, entry->deliveries + 1 };
		dst += sizeof(struct stage_lease_record);
	}
	if (read->op != MAP_GET)
		keep_receipt(req->ring,
			     receipt_of(req->handle->named, read->key, entry->by_rank.rank));
	values_write(entry->values, read->fields, popped, req->ring->conn, &req->cqe, dst);
	return 0;
}

static int deliver(struct map *map, struct map_request *read, const struct map_entry *entry)
{
	return write_reply(to_request(read), entry, false);
}

int tuple_deliver_aside(struct request *req, const struct map_entry *entry)
{
	return write_reply(req, entry, true);
}

static __cold int fail_request(struct map *map, struct request *req, int res)
{
	const struct peer *dead = NULL;

	res = res == -EAGAIN ? req->instead_of_waiting : res;
	if (res == -EOWNERDEAD) {
		dead = handle_take_death(req->handle);
		req->cqe.value = dead->pid;
	}
	explain_failure(req, res, dead);
	if (req->map.op == MAP_PUT)
		drop_values(map, &req->map);
	return res;
}

static void complete(struct map *map, struct map_request *map_req, int res)
{
	struct request *req = to_request(map_req);

	req->cqe.key = map_req->key;
	request_finish(req, unlikely(res) ? fail_request(map, req, res) : 0);
}

const struct map_ops tuple_ops = { deliver, complete, drop_value };

static inline void prepare(struct request *req, const struct stage_sqe *sqe, enum map_op op)
{
	if (unlikely(op != MAP_PUT && handle_has_unreported_deaths(req->handle)))
		req->instead_of_waiting = -EOWNERDEAD;
	else if (sqe->flags & STAGE_SQE_NOWAIT)
		req->instead_of_waiting = -EAGAIN;
	else if (sqe->deadline && sqe->deadline <= server_now(req->ring->server))
		req->instead_of_waiting = -ETIMEDOUT;
	else
		req->instead_of_waiting = 0;

	req->map.op = op;
	req->map.any_key = sqe->flags & STAGE_SQE_ANY_KEY;
	req->map.nowait = req->instead_of_waiting;
	req->map.key = sqe->key;
	req->map.fields = sqe->fields;
}

static int check_fields(const struct named_map *named, uint64_t fields)
{
	if (likely(fields && !(fields & ~named->map.all_fields)))
		return 0;
	return fail(-EINVAL, "%#" PRIx64 " is no choice among the %u fields of map \"%s\"", fields,
		    named->desc->map.nr_fields, named->desc->map.name);
}

static int read_values(struct request *req, const struct stage_sqe *sqe)
{
	struct map_value **last = &req->map.values;
	const char *args = request_args(req, sqe);
	uint32_t left = sqe->arg_len;

	for_each_bit(field, sqe->fields) {
		struct value *value;
		int ret = value_read(req->handle, field, args, left, &value);

		if (unlikely(ret))
			return ret;
		*last = &value->head;
		last = &value->head.next;
		req->map.bytes += value->head.nbytes;
		args += value->record_size;
		left -= value->record_size;
	}
	return left ? fail(-EINVAL, "the put has %u bytes of arguments too many", left) : 0;
}

/*
 * How far a put that waits for memory may take the pool past its limit. A posted one cannot be
 * tried again, and its client learns of the shortage only a window of puts later.
 */
static uint64_t grace_of_put(const struct pool *pool, bool posted)
{
	if (posted)
		return pool->limit / 8 + MIN_OVERDRAFT;
	return pool->used <= pool->limit ? MAX_RECORDS_SIZE : 0;
}

int op_put(struct request *req, const struct stage_sqe *sqe)
{
	struct map *map = &req->handle->named->map;
	struct pool *pool = &req->ring->server->pool;
	int ret;

	if (sqe->flags & STAGE_SQE_ANY_KEY && unlikely(!map_prepare_append(map)))
		return OP_AGAIN;
	prepare(req, sqe, MAP_PUT);
	req->map.bytes = 0;
	req->map.values = NULL;
	req->map.copy = NULL;
	req->map.in_order = sqe->flags & STAGE_SQE_POSTED;
	req->cqe.key = sqe->key;
	if (unlikely(sqe->flags & STAGE_SQE_WAIT))
		pool->grace = grace_of_put(pool, req->map.in_order);
	ret = check_fields(req->handle->named, sqe->fields) ?: read_values(req, sqe);
	if (unlikely(pool->grace) && req->map.in_order && pool->used > pool->limit)
		req->cqe.flags |= STAGE_CQE_OVERDRAWN;
	pool->grace = 0;
	if (likely(!ret))
		ret = quota_check(req->handle->named);
	if (unlikely(req->handle->named->gpu) && !ret)
		ret = upload_prepare(req);
	if (unlikely(ret)) {
		drop_values(map, &req->map);
		return ret;
	}
	map_put(map, &req->map);
	return OP_HANDLED;
}

int op_read(struct request *req, const struct stage_sqe *sqe)
{
	enum map_op op = sqe->opcode == STAGE_OP_POP ? MAP_POP :
			 sqe->opcode == STAGE_OP_GET ? MAP_GET :
						       MAP_LEASE;
	int ret = 0;

	if (op != MAP_LEASE || sqe->flags & STAGE_SQE_AS_POP)
		ret = check_fields(req->handle->named, sqe->fields);
	else if (sqe->fields)
		ret = fail(-EINVAL, "a lease chooses no fields without STAGE_AS_POP");
	if (unlikely(ret))
		return ret;
	if (unlikely(req->handle->named->nr_displaced)) {
		undo_retry_displaced(req->ring->server);
		if (req->handle->named->map.busy)
			return OP_AGAIN;
	}
	prepare(req, sqe, op);
	req->max_bytes = sqe->value;
	req->read_flags = sqe->flags;
	req->map.holder = &req->ring->conn->leases;
	map_read(&req->handle->named->map, &req->map);
	return OP_HANDLED;
}

void op_tuple_cancel(struct request *req, int res)
{
	map_cancel(&req->handle->named->map, &req->map, res);
}

/* Newest first, since a nack without a map is for a lease that has only just been granted. */
static struct map_lease *find_own_lease(const struct conn *conn, uint64_t token)
{
	for (struct list *link = conn->leases.prev; link != &conn->leases; link = link->prev) {
		struct map_lease *lease = container_of(link, struct map_lease, by_holder);

		if (lease->by_token.key == token)
			return lease;
	}
	return NULL;
}

int op_end_lease(struct request *req, const struct stage_sqe *sqe)
{
	struct map_lease *lease = req->handle ?
					  map_find_lease(&req->handle->named->map, sqe->value) :
					  find_own_lease(req->ring->conn, sqe->value);

	if (!lease)
		return fail(-ESTALE, "lease %" PRIu64 " has ended or was voided",
			    (uint64_t)sqe->value);
	if (sqe->opcode == STAGE_OP_ACK)
		map_ack(lease);
	else if (sqe->flags & STAGE_SQE_UNDELIVERED)
		map_undo_lease(lease);
	else
		map_nack(lease);
	return 0;
}
