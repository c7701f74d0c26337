/* Drops, the terms of a lease and looking inside a map, each as a blocking call and as a prep. */
#include <string.h>

#include "client/batch/result.h"
#include "client/call.h"
#include "client/prep/put.h"

static int prep_keyed(struct stage_sqe *sqe, struct stage_map *map, enum stage_op opcode,
		      int64_t key, uint64_t value)
{
	int ret = prep_begin_pipeline(sqe, map, NULL);

	if (ret)
		return ret;
	sqe->key = key;
	sqe->value = value;
	if (opcode != STAGE_OP_ACK && opcode != STAGE_OP_NACK && opcode != STAGE_OP_RENEW)
		sqe->group = map->group;
	prep_finish(sqe, opcode, NULL);
	return 0;
}

static int call_keyed(struct stage_map *map, enum stage_op opcode, int64_t key, uint64_t value)
{
	struct call call;
	int ret = call_begin_on(&call, map, &no_wait);

	if (ret)
		return ret;
	return call_finish(&call, prep_keyed(call.sqe, map, opcode, key, value));
}

int stage_drop(struct stage_map *map, int64_t key)
{
	return call_keyed(map, STAGE_OP_DROP, key, 0);
}

int stage_prep_drop(struct stage_sqe *sqe, struct stage_map *map, int64_t key)
{
	return prep_keyed(sqe, map, STAGE_OP_DROP, key, 0);
}

int stage_drop_below(struct stage_map *map, int64_t floor)
{
	return call_keyed(map, STAGE_OP_DROP_BELOW, floor, 0);
}

int stage_prep_drop_below(struct stage_sqe *sqe, struct stage_map *map, int64_t floor)
{
	return prep_keyed(sqe, map, STAGE_OP_DROP_BELOW, floor, 0);
}

int stage_renew(struct stage_map *map, uint64_t token)
{
	return call_keyed(map, STAGE_OP_RENEW, 0, token);
}

int stage_prep_renew(struct stage_sqe *sqe, struct stage_map *map, uint64_t token)
{
	return prep_keyed(sqe, map, STAGE_OP_RENEW, 0, token);
}

int stage_nack_delayed(struct stage_map *map, uint64_t token, uint64_t delay)
{
	return call_keyed(map, STAGE_OP_NACK, (int64_t)min_u64(delay, INT64_MAX), token);
}

int stage_prep_nack_delayed(struct stage_sqe *sqe, struct stage_map *map, uint64_t token,
			    uint64_t delay)
{
	return prep_keyed(sqe, map, STAGE_OP_NACK, (int64_t)min_u64(delay, INT64_MAX), token);
}

int stage_ack_batch(struct stage_map *map, const struct stage_batch *batch)
{
	struct call call;
	int ret = call_begin_on(&call, map, &no_wait);

	if (ret)
		return ret;
	return call_finish(&call, stage_prep_ack_batch(call.sqe, map, batch));
}

int stage_prep_ack_batch(struct stage_sqe *sqe, struct stage_map *map,
			 const struct stage_batch *batch)
{
	uint64_t token = batch ? batch_first_token(batch) : 0;

	if (!token)
		return fail(-EINVAL, "the batch is NULL, or was not leased");
	return prep_keyed(sqe, map, STAGE_OP_ACK, batch->nr_keys, token);
}

int stage_prep_ack_with(struct stage_sqe *sqe, struct stage_map *map, uint64_t token,
			const struct stage_tensor *tensors, unsigned int nr,
			const struct stage_opts *given)
{
	const int64_t key = 0;
	struct stage_opts opts;
	int ret = opts_read(&opts, given, STAGE_NO_ASK, true);

	if (!ret)
		ret = prep_begin_pipeline(sqe, map, NULL);
	if (!ret)
		ret = prep_put(sqe, map, &key, tensors, nr, &opts);
	if (ret)
		return ret;
	/* It has the arguments of a put, and the server sees nothing until it is submitted. */
	sqe->opcode = STAGE_OP_ACK;
	sqe->value = token;
	return 0;
}

int stage_ack_with(struct stage_map *map, uint64_t token, const struct stage_tensor *tensors,
		   unsigned int nr, const struct stage_opts *opts)
{
	struct call call;
	int ret = call_begin_on(&call, map, &no_wait);

	if (ret)
		return ret;
	return call_finish(&call, stage_prep_ack_with(call.sqe, map, token, tensors, nr, opts));
}

int stage_prep_contains(struct stage_sqe *sqe, struct stage_map *map, int64_t key)
{
	int ret = prep_begin(sqe, map, NULL);

	if (ret)
		return ret;
	if (!(map->ctx->features & STAGE_FEAT_CONTAINS))
		return fail(-EOPNOTSUPP, "the server is too old to say whether it has a key");
	sqe->key = key;
	sqe->group = map->group;
	prep_finish(sqe, STAGE_OP_CONTAINS, NULL);
	return 0;
}

int stage_contains(struct stage_map *map, int64_t key)
{
	struct call call;
	int ret = call_begin_on(&call, map, &no_wait);

	if (ret)
		return ret;
	return call_finish(&call, stage_prep_contains(call.sqe, map, key));
}

int64_t view_size(struct stage_map *view)
{
	struct call call;
	int64_t ret = call_begin_on(&call, view, &no_wait);

	if (ret)
		return ret;
	call.sqe->map = view->id;
	call.sqe->group = view->group;
	call.sqe->flags = STAGE_SQE_ALL;
	prep_finish(call.sqe, STAGE_OP_CONTAINS, NULL);
	ret = call_run(&call);
	if (!ret)
		ret = (int64_t)call.cqe->value;
	call_end(&call);
	return ret;
}

int stage_prep_list_keys(struct stage_sqe *sqe, struct stage_map *map, uint64_t cursor)
{
	return prep_keyed(sqe, map, STAGE_OP_KEYS, 0, cursor);
}

int stage_list_keys(struct stage_map *map, uint64_t *cursor, struct stage_key_info *keys)
{
	struct call call;
	int ret = cursor && keys ? call_begin_on(&call, map, &no_wait) :
				   fail(-EINVAL, "the result has nowhere to go");

	if (ret)
		return ret;
	ret = stage_prep_list_keys(call.sqe, map, *cursor);
	if (!ret)
		ret = call_run(&call);
	if (ret > STAGE_KEYS_PER_PAGE || (ret >= 0 && call.cqe->arg_len != ret * sizeof(*keys)))
		ret = fail(-EPROTO, "the server's page of keys is malformed");
	if (ret >= 0) {
		memcpy(keys, cqe_args(call.ring, call.cqe), ret * sizeof(*keys));
		*cursor = call.cqe->value;
	}
	call_end(&call);
	return ret;
}
