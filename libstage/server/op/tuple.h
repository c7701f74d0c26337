/* What puts and reads of one key share with acks that add fields, batches and GPU maps. */
#pragma once

#include "server/op/opdef.h"
#include "server/value.h"

/* The engine's callbacks for a map on the CPU. */
extern const struct map_ops tuple_ops;

int check_fields(const struct named_map *named, uint64_t fields);
void tuple_prepare(struct request *req, const struct stage_sqe *sqe, enum map_op op);
/* These two also check what they set. The first keeps no value if it fails. */
int tuple_prepare_put(struct request *req, const struct stage_sqe *sqe);
int tuple_prepare_read(struct request *req, const struct stage_sqe *sqe, enum map_op op);

/* Refuses a delivery to a reader that has gone or given up. */
int tuple_check_reader(struct request *req);
/* Refuses one of @bytes to a reader that takes fewer. */
int tuple_too_large(const struct request *req, uint64_t bytes);
/* Delivers @values in place of those of @entry, with the reply set aside. */
int tuple_deliver_aside(struct request *req, const struct map_entry *entry,
			struct map_value *const *values);
/* Words the engine's verdict, drops a put's values, and returns the request's result. */
__cold int tuple_fail(struct request *req, int res);

/* What a handler does after the engine has been asked to put the keys in order. */
static inline int once_in_order(int prepared)
{
	if (prepared == -EBUSY)
		return OP_AGAIN;
	return prepared ? fail_nomem() : 0;
}

static inline bool is_batch_read(const struct map_request *req)
{
	return req->op == MAP_POP_MANY || req->op == MAP_LEASE_MANY;
}

/* Whether the map keeps nothing of what the read gives. With groups, others read the same bytes. */
static inline bool tuple_is_popped(const struct request *req)
{
	return (req->map.op == MAP_POP || req->map.op == MAP_POP_MANY ||
		req->read_flags & STAGE_SQE_AS_POP) &&
	       (req->map.group == MAP_PLAIN || req->map.group == MAP_DEAD);
}

/* The values that a read is to deliver, with empty ones from @room for those that are missing. */
static inline struct map_value *const *
values_of(const struct request *req, const struct map_entry *entry, struct stand_ins *room)
{
	uint64_t missing =
		unlikely(req->handle->named->may_miss) ? map_missing(entry, req->map.fields) : 0;

	return missing ? values_stand_in(room, entry->values, req->map.fields, missing) :
			 entry->values;
}
