/* Puts and reads: the requests that wait in the engine, and its answers. */
#include "server/op/tuple.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/record.h"
#include "io/undo.h"
#include "server/batch/put.h"
#include "server/batch/read.h"
#include "server/conn/close.h"
#include "server/gpu/upload.h"
#include "server/op/explain.h"
#include "server/op/late_put.h"
#include "server/ring/complete.h"
#include "server/ring/undo.h"
#include "server/value.h"

#define MIN_OVERDRAFT (2 << 20)

static void drop_value(struct map *map, struct map_value *head)
{
	value_free(to_named(map)->server, to_value(head));
}

static inline bool reader_is_gone(struct request *req)
{
	return unlikely(req->ring->stopped) ||
	       ((req->map.op == MAP_POP || req->map.op == MAP_POP_MANY) &&
		popper_is_gone(req->ring));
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

int tuple_check_reader(struct request *req)
{
	if (unlikely(reader_is_gone(req)))
		return fail(-ECONNRESET, "the reader is gone");
	if (unlikely(give_up_is_pending(req->ring)) && reader_has_given_up(req))
		return -ECANCELED;
	return 0;
}

int tuple_too_large(const struct request *req, uint64_t bytes)
{
	return fail(-E2BIG,
		    "key %" PRId64 " has %" PRIu64 " bytes, and the reader takes at most %" PRIu64,
		    req->map.key, bytes, req->max_bytes);
}

static __cold int check_max_bytes(const struct request *req, struct map_value *const *values)
{
	uint64_t bytes = 0;

	for_each_bit(field, req->map.fields)
		bytes += values[field]->nbytes;
	return bytes <= req->max_bytes ? 0 : tuple_too_large(req, bytes);
}

static __hot_inline int write_reply(struct request *req, const struct map_entry *entry,
				    struct map_value *const *values, bool aside)
{
	const struct map_request *read = &req->map;
	uint32_t lead = read->op == MAP_LEASE ? sizeof(struct stage_lease_record) : 0;
	uint32_t trailer =
		req->read_flags & STAGE_SQE_RECEIPT ? sizeof(struct stage_receipt_record) : 0;
	struct reply_size size = values_measure(values, read->fields);
	int ret = tuple_check_reader(req);
	char *dst;

	if (unlikely(ret))
		return ret;
	if (unlikely(req->max_bytes) && check_max_bytes(req, values))
		return -E2BIG;
	size.len += lead + trailer;
	ret = size.nr_refs ? refs_reserve(req->ring->conn, size.nr_refs) : 0;
	if (unlikely(ret))
		return ret;
	dst = aside ? reply_reserve_aside(req, size.len) : reply_reserve(req, size.len);
	if (unlikely(!dst))
		return -ENOMEM;

	values_write(values, read->fields, tuple_is_popped(req), req->ring->conn, &req->cqe,
		     dst + lead);
	req->cqe.arg_len -= trailer;
	if (read->op == MAP_POP) {
		sign_pop(req->ring, req->handle->named, receipt_for(req, entry), trailer, &req->cqe,
			 dst);
	} else if (read->op == MAP_LEASE) {
		struct receipt receipt = receipt_for(req, entry);

		keep_receipt(req->ring, receipt);
		*(struct stage_lease_record *)dst =
			(struct stage_lease_record){ read->token, receipt.deliveries + 1 };
	}
	return 0;
}

static int deliver(struct map *map, struct map_request *read, const struct map_entry *entry)
{
	struct request *req = to_request(read);
	struct stand_ins stand_ins;
	struct map_value *const *values = values_of(req, entry, &stand_ins);

	if (is_batch_read(read))
		return batch_deliver(req, entry, values);
	return write_reply(req, entry, values, false);
}

int tuple_deliver_aside(struct request *req, const struct map_entry *entry,
			struct map_value *const *values)
{
	if (is_batch_read(&req->map))
		return batch_deliver(req, entry, values);
	return write_reply(req, entry, values, true);
}

int tuple_fail(struct request *req, int res)
{
	const struct peer *dead = NULL;

	res = res == -EAGAIN ? req->instead_of_waiting : res;
	if (is_batch_read(&req->map))
		res = batch_tell_count(req, res);
	if (res == -EOWNERDEAD) {
		dead = handle_take_death(req->handle);
		req->cqe.value = dead->pid;
	}
	explain_failure(req, res, dead);
	if (is_batch_read(&req->map))
		batch_abandon(req);
	if (req->map.op != MAP_PUT)
		return res;
	if (req->map.copy)
		upload_abandon(&req->map);
	put_drop_values(req->ring->server, &req->map);
	return res;
}

static __noinline void complete_batch_read(struct request *req)
{
	batch_reply(req);
	/* Its ring ended between two slices of the delivery, and posts nothing more. */
	if (unlikely(req->ring->stopped))
		return_batch_later(req->ring->conn, req->spilled_args, req->cqe.arg_len);
	request_finish(req, 0);
}

static void complete(struct map *map, struct map_request *map_req, int res)
{
	struct request *req = to_request(map_req);

	if (req->cqe.opcode == STAGE_OP_PUT_BATCH) {
		put_batch_row_ended(req, res);
	} else if (unlikely(req->is_late) && late_put_ends_wait(req, res)) {
		return;
	} else if (is_batch_read(map_req) && !res) {
		complete_batch_read(req);
	} else {
		req->cqe.key = map_req->key;
		request_finish(req, unlikely(res) ? tuple_fail(req, res) : 0);
	}
}

const struct map_ops tuple_ops = { deliver, complete, drop_value, batch_gather,
				   batch_take_at_once };

void tuple_prepare(struct request *req, const struct stage_sqe *sqe, enum map_op op)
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
	req->map.group = MAP_PLAIN;
	req->map.key = sqe->key;
	req->map.fields = sqe->fields;
}

int check_fields(const struct named_map *named, uint64_t fields)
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

int tuple_prepare_put(struct request *req, const struct stage_sqe *sqe)
{
	struct named_map *named = req->handle->named;
	struct pool *pool = &named->server->pool;
	int ret = check_fields(named, sqe->fields);

	tuple_prepare(req, sqe, MAP_PUT);
	req->map.bytes = 0;
	req->map.values = NULL;
	req->map.copy = NULL;
	req->map.in_order = sqe->flags & STAGE_SQE_POSTED;
	req->cqe.key = sqe->key;
	if (unlikely(sqe->flags & STAGE_SQE_WAIT))
		pool->grace = grace_of_put(pool, req->map.in_order);
	if (likely(!ret))
		ret = read_values(req, sqe);
	if (unlikely(pool->grace) && req->map.in_order && pool->used > pool->limit)
		req->cqe.flags |= STAGE_CQE_OVERDRAWN;
	pool->grace = 0;
	if (likely(!ret) && sqe->opcode != STAGE_OP_ACK)
		ret = quota_check(named);
	if (unlikely(named->gpu) && !ret)
		ret = upload_prepare(named, &req->map);
	if (unlikely(ret))
		put_drop_values(named->server, &req->map);
	return ret;
}

int op_put(struct request *req, const struct stage_sqe *sqe)
{
	struct map *map = &req->handle->named->map;
	int ret;

	if (sqe->flags & STAGE_SQE_ANY_KEY && unlikely(!map_prepare_append(map)))
		return OP_AGAIN;
	ret = tuple_prepare_put(req, sqe);
	if (unlikely(ret))
		return ret;
	map_put(map, &req->map);
	return OP_HANDLED;
}

static __cold int refuse_plain_handle(const struct named_map *named)
{
	char list[STAGE_MAX_GROUPS * (STAGE_MAX_GROUP_NAME + 4) + 1];
	const struct stage_map_desc *config = &named->map.config;
	size_t len = 0;

	for (uint64_t i = 0; i < config->nr_groups; i++)
		len += snprintf(list + len, sizeof(list) - len, "%s\"%s\"", i ? ", " : "",
				config->groups[i].name);
	return fail(-EINVAL, "map \"%s\" has groups, so pop or lease through one of them: %s",
		    named->desc->map.name, list);
}

/* Through a group's or the dead handle, a read that chooses no fields gets all that are its. */
static __noinline int choose_group(struct request *req, const struct stage_sqe *sqe, bool chooses)
{
	const struct named_map *named = req->handle->named;
	struct map_request *read = &req->map;
	bool takes = read->op != MAP_GET && read->op != MAP_LATEST;
	int ret = check_group(named, sqe->group, &read->group);
	uint64_t own;

	if (ret)
		return ret;
	if (read->group == MAP_PLAIN)
		return takes ? refuse_plain_handle(named) : 0;
	own = read->group == MAP_DEAD ? named->map.all_fields :
					map_group(&named->map, read->group)->fields;
	if (chooses && !read->fields)
		read->fields = own;
	if (!chooses || read->group == MAP_DEAD || read->fields == own ||
	    (!takes && !(read->fields & ~own)))
		return 0;
	return fail(-EINVAL, "group \"%s\" of map \"%s\" %s",
		    named->map.config.groups[read->group - 1].name, named->desc->map.name,
		    takes ? "takes all its fields at once, and no others" :
			    "reads only its own fields");
}

int tuple_prepare_read(struct request *req, const struct stage_sqe *sqe, enum map_op op)
{
	const struct named_map *named = req->handle->named;
	bool chooses = (op != MAP_LEASE && op != MAP_LEASE_MANY) || sqe->flags & STAGE_SQE_AS_POP;
	int ret = 0;

	tuple_prepare(req, sqe, op);
	req->max_bytes = sqe->value;
	req->read_flags = sqe->flags;
	req->download = NULL;
	req->map.holder = &req->ring->conn->leases;
	if (unlikely(sqe->group || named->map.config.nr_groups))
		ret = choose_group(req, sqe, chooses);
	if (unlikely(ret))
		return ret;
	if (chooses)
		return check_fields(named, req->map.fields);
	return sqe->fields ? fail(-EINVAL, "a lease chooses no fields without STAGE_AS_POP") : 0;
}

int op_read(struct request *req, const struct stage_sqe *sqe)
{
	struct map *map = &req->handle->named->map;
	enum map_op op = sqe->opcode == STAGE_OP_POP   ? MAP_POP :
			 sqe->opcode == STAGE_OP_LEASE ? MAP_LEASE :
			 sqe->flags & STAGE_SQE_LATEST ? MAP_LATEST :
							 MAP_GET;
	int ret = tuple_prepare_read(req, sqe, op);

	if (unlikely(op == MAP_LATEST) && !ret) {
		req->map.any_key = true;
		ret = once_in_order(map_prepare_order(map, req->map.group));
	}
	if (unlikely(ret))
		return ret;
	map_read(map, &req->map);
	return OP_HANDLED;
}

void op_tuple_cancel(struct request *req, int res)
{
	map_cancel(&req->handle->named->map, &req->map, res);
}
