/* Preparing requests, other than puts. */
#include "client/prep/prep.h"

#include "client/gpu/import.h"
#include "core/opts.h"

int opts_read_given(struct stage_opts *opts, const struct stage_opts *given, uint32_t flags,
		    bool has_fields)
{
	given = opts_resize(given, opts);
	if (unlikely(given->size != sizeof(*opts)))
		return -EINVAL;
	*opts = *given;
	if (unlikely(opts->flags & ~flags))
		return fail(-EINVAL, "this call does not take flags %#x", opts->flags & ~flags);
	if (unlikely(!has_fields && (opts->fields || opts->nr_fields)))
		return fail(-EINVAL, "this call does not take a list of fields");
	return 0;
}

int prep_choose_fields(const struct stage_map *map, const struct stage_opts *opts, __u64 *mask)
{
	int last = -1;

	if (unlikely(!opts->fields || !opts->nr_fields))
		return fail(-EINVAL, "the list of fields is empty");
	*mask = 0;
	for (uint32_t i = 0; i < opts->nr_fields; last = opts->fields[i++]) {
		int field = opts->fields[i];

		if (unlikely(field < 0 || (uint32_t)field >= map->desc.nr_fields))
			return fail(-EINVAL, "map \"%s\" has %u fields, and no field %d",
				    map_name(map), map->desc.nr_fields, field);
		if (unlikely(field <= last))
			return fail(-EINVAL,
				    "fields must be strictly increasing, but %d follows %d", field,
				    last);
		*mask |= BIT(field);
	}
	return 0;
}

int prep_refuse(struct stage_sqe *sqe)
{
	if (!sqe)
		return fail(-EBUSY,
			    "there is no SQE: the ring is full, or belongs to the parent process");
	if (!pending_sqe_ring(sqe))
		return fail(-EINVAL, "this SQE is used up: get a new one for each request");
	return fail(-EINVAL, "the map is not a handle of the ring's context");
}

int check_pipelines(const struct stage_ctx *ctx)
{
	if (ctx->features & STAGE_FEAT_PIPELINES)
		return 0;
	return fail(
		-EOPNOTSUPP,
		"the server is too old for batches, drops, latest, lease terms and listing keys");
}

int prep_begin_pipeline(struct stage_sqe *sqe, const struct stage_map *map,
			const struct stage_opts *opts)
{
	int ret = prep_begin(sqe, map, opts);

	return ret ?: check_pipelines(map->ctx);
}

int prep_begin_read(struct stage_sqe *sqe, struct stage_map *map, bool lease, uint32_t allowed,
		    const struct stage_opts *given)
{
	struct stage_opts opts;
	int ret = opts_read(&opts, given,
			    allowed | STAGE_NOWAIT | STAGE_TO_HOST | STAGE_IMPORT_FIRST, true);
	bool has_fields = !lease || opts.flags & STAGE_AS_POP;

	if (!ret && !has_fields && (opts.fields || opts.nr_fields))
		ret = fail(-EINVAL, "this call does not take a list of fields");
	ret = ret ?: prep_begin(sqe, map, has_fields ? &opts : NULL);
	if (!ret && unlikely(map->on_gpu) && !(opts.flags & STAGE_TO_HOST))
		ret = map_check_reachable(map);
	if (unlikely(ret))
		return ret;
	if (likely(!map_needs_imports(map)))
		opts.flags &= ~STAGE_IMPORT_FIRST;
	/* The server knows a group's fields, and what a key that was set aside still holds. */
	if (map->group && !opts.fields)
		sqe->fields = 0;
	sqe->value = opts.max_bytes;
	sqe->flags = opts.flags;
	sqe->deadline = opts.deadline;
	return 0;
}

int prep_any_read(struct stage_sqe *sqe, struct stage_map *map, enum stage_op opcode, int64_t key,
		  uint16_t flags, const struct stage_opts *given)
{
	bool lease = opcode == STAGE_OP_LEASE;
	int ret = prep_begin_read(sqe, map, lease, lease ? STAGE_AS_POP : 0, given);

	if (!ret && flags & STAGE_SQE_LATEST)
		ret = check_pipelines(map->ctx);
	if (unlikely(ret))
		return ret;
	sqe->key = key;
	sqe->flags |= flags;
	if (opcode == STAGE_OP_POP && map->ctx->features & STAGE_FEAT_PIPELINES &&
	    (map->needs_receipts || sqe->fields != map->all_fields))
		sqe->flags |= STAGE_SQE_RECEIPT;
	sqe->group = map->group;
	prep_finish(sqe, opcode, NULL);
	return 0;
}

int prep_on_map(struct stage_sqe *sqe, struct stage_map *map, enum stage_op opcode, uint64_t value)
{
	int ret = prep_begin(sqe, map, NULL);

	if (unlikely(ret))
		return ret;
	sqe->value = value;
	prep_finish(sqe, opcode, NULL);
	return 0;
}

int stage_prep_nop(struct stage_sqe *sqe)
{
	if (!claim_pending_sqe(sqe))
		return prep_refuse(sqe);
	prep_finish(sqe, STAGE_OP_NOP, NULL);
	return 0;
}

int stage_prep_get(struct stage_sqe *sqe, struct stage_map *map, int64_t key,
		   const struct stage_opts *opts)
{
	return prep_read(sqe, map, STAGE_OP_GET, &key, opts);
}

int stage_prep_latest(struct stage_sqe *sqe, struct stage_map *map, int64_t min_key,
		      const struct stage_opts *opts)
{
	return prep_any_read(sqe, map, STAGE_OP_GET, min_key, STAGE_SQE_LATEST, opts);
}

int stage_prep_pop(struct stage_sqe *sqe, struct stage_map *map, int64_t key,
		   const struct stage_opts *opts)
{
	return prep_read(sqe, map, STAGE_OP_POP, &key, opts);
}

int stage_prep_popitem(struct stage_sqe *sqe, struct stage_map *map, const struct stage_opts *opts)
{
	return prep_read(sqe, map, STAGE_OP_POP, NULL, opts);
}

int stage_prep_lease(struct stage_sqe *sqe, struct stage_map *map, int64_t key,
		     const struct stage_opts *opts)
{
	return prep_read(sqe, map, STAGE_OP_LEASE, &key, opts);
}

int stage_prep_leaseitem(struct stage_sqe *sqe, struct stage_map *map,
			 const struct stage_opts *opts)
{
	return prep_read(sqe, map, STAGE_OP_LEASE, NULL, opts);
}

int stage_prep_ack(struct stage_sqe *sqe, struct stage_map *map, uint64_t token)
{
	return prep_on_map(sqe, map, STAGE_OP_ACK, token);
}

int stage_prep_nack(struct stage_sqe *sqe, struct stage_map *map, uint64_t token)
{
	return prep_on_map(sqe, map, STAGE_OP_NACK, token);
}
