/* Requests for batches, each as a blocking call and as a prep. */
#include "client/batch/prep_put.h"
#include "client/batch/result.h"
#include "client/call.h"
#include "client/posted.h"
#include "client/ring/result.h"
#include "core/clock.h"
#include "core/record.h"
#include "io/undo.h"

/* What a put that finds the pool full waits for. The server's records may then pass its limit. */
#define SOME_MEMORY 4096

int stage_prep_put_batch(struct stage_sqe *sqe, struct stage_map *map, const int64_t *keys,
			 uint32_t nr_keys, const struct stage_column *columns, unsigned int nr,
			 struct stage_buf *room, const struct stage_opts *given)
{
	const struct batch_put put = { keys, nr_keys, columns, nr, room };
	struct stage_opts opts;
	int ret = opts_read(&opts, given, STAGE_NOWAIT | STAGE_NO_ASK, true);

	return ret ?: prep_put_batch(sqe, map, &put, &opts, NULL);
}

static int copy_keys(struct stage_ring *ring, const struct stage_cqe *cqe, int64_t *keys,
		     uint64_t nr)
{
	const struct stage_tensor_record *record = cqe_args(ring, cqe);
	const uint64_t *range, *end;

	if (cqe->opcode != STAGE_OP_PUT_BATCH || !cqe->nr_tensors || !keys)
		return fail(-EINVAL,
			    "the map picked no keys for this request, or they have nowhere to go");
	range = record->ref ? (void *)(ring->ctx->pool + record->offset) : record_payload(record);
	for (end = range + record->nbytes / sizeof(*range); end - range >= 2; range += 2)
		for (uint64_t i = 0; i < range[1] && nr; i++, nr--)
			*keys++ = (int64_t)(range[0] + i);
	return nr ? fail(-EPROTO, "the server has left out some of the batch's keys") : 0;
}

int stage_cqe_copy_keys(struct stage_ring *ring, const struct stage_cqe *cqe, int64_t *keys)
{
	int ret = cqe_check(ring, cqe);

	return ret ?: copy_keys(ring, cqe, keys, cqe->value);
}

/* Sets *@lacks_memory if the server found none for the first row. */
static int put_once(struct stage_map *map, const struct batch_put *put,
		    const struct stage_opts *opts, int64_t *picked, uint32_t *storedp,
		    bool *lacks_memory)
{
	struct call call;
	int ret = call_begin_on(&call, map, opts);

	*lacks_memory = false;
	if (ret)
		return ret;
	ret = prep_put_batch(call.sqe, map, put, opts, NULL);
	if (!ret)
		ret = call_run(&call);
	if (call.cqe && call.cqe->opcode == STAGE_OP_PUT_BATCH) {
		*storedp = min_u64(call.cqe->value, put->nr_keys);
		*lacks_memory =
			ret == -ENOMEM && !*storedp && !(call.cqe->flags & STAGE_CQE_UNDONE);
	}
	if (!ret && picked && call.cqe)
		ret = copy_keys(call.ring, call.cqe, picked, put->nr_keys);
	call_end(&call);
	return ret;
}

static int put_batch(struct stage_map *map, const struct batch_put *put,
		     const struct stage_opts *given, int64_t *picked, uint32_t *storedp)
{
	struct stage_opts opts;
	uint32_t stored = 0;
	int ret = opts_read(&opts, given, STAGE_NOWAIT | STAGE_WAIT, true);

	if (!ret && map && map->posted) {
		ret = posted_put_batch(map, put, &opts, picked || storedp);
		if (!ret)
			return 0;
		ret = ret == PUT_NOT_POSTED ? 0 : ret;
	}
	while (!ret) {
		struct stage_buf *buf;
		bool lacks_memory;

		ret = put_once(map, put, &opts, picked, &stored, &lacks_memory);
		if (!lacks_memory || !(opts.flags & STAGE_WAIT) || deadline_passed(opts.deadline))
			break;
		ret = buf_alloc_for_put(map, SOME_MEMORY, &opts, &buf);
		if (!ret)
			stage_buf_release(buf);
	}
	if (storedp)
		*storedp = stored;
	return ret;
}

int stage_put_batch(struct stage_map *map, const int64_t *keys, uint32_t nr_keys,
		    const struct stage_column *columns, unsigned int nr,
		    const struct stage_opts *opts, uint32_t *storedp)
{
	return put_batch(map, &(struct batch_put){ keys, nr_keys, columns, nr }, opts, NULL,
			 storedp);
}

int stage_append_batch(struct stage_map *map, uint32_t nr_keys, const struct stage_column *columns,
		       unsigned int nr, const struct stage_opts *opts, int64_t *keys,
		       uint32_t *storedp)
{
	return put_batch(map, &(struct batch_put){ NULL, nr_keys, columns, nr }, opts, keys,
			 storedp);
}

static int prep_read_batch(struct stage_sqe *sqe, struct stage_map *map, enum stage_op opcode,
			   uint16_t flags, const struct stage_batch_terms *terms,
			   const struct stage_opts *opts)
{
	struct stage_batch_terms *args;
	bool lease = opcode == STAGE_OP_LEASE_BATCH;
	int ret = terms ? prep_begin_read(sqe, map, lease, lease ? 0 : STAGE_AS_POP, opts) :
			  fail(-EINVAL, "the terms of the batch are NULL");

	if (!ret)
		ret = check_pipelines(map->ctx);
	if (ret)
		return ret;
	args = ring_reserve_args(pending_sqe_ring(sqe), sizeof(*terms));
	if (!args)
		return fail_args_full();
	*args = *terms;
	sqe->flags |= flags;
	sqe->group = map->group;
	prep_finish(sqe, sqe->flags & STAGE_SQE_AS_POP ? STAGE_OP_LEASE_BATCH : opcode, NULL);
	return 0;
}

static int read_once(struct stage_map *map, enum stage_op opcode, uint16_t flags,
		     const struct stage_batch_terms *terms, const struct stage_opts *opts,
		     struct stage_batch **batchp)
{
	struct call call;
	int ret = batchp ? call_begin_on(&call, map, opts) :
			   fail(-EINVAL, "the result has nowhere to go");

	if (ret)
		return ret;
	ret = prep_read_batch(call.sqe, map, opcode,
			      flags | (map_needs_imports(map) ? STAGE_SQE_IMPORT_FIRST : 0), terms,
			      opts);
	if (!ret)
		ret = call_run(&call);
	if (!ret || (ret == -EREMOTE && call.cqe))
		ret = stage_cqe_take_batch(call.ring, call.cqe, batchp);
	/* The keys have left the map, and there was no memory to take them. */
	if (ret && call.cqe && !call.cqe->res && opcode_reads_batch(call.cqe->opcode)) {
		stage_ring_give_up(call.ring, call.cqe->user_data, call.cqe->user_data + 1);
		call.cqe = NULL;
	}
	call_end(&call);
	return ret;
}

static int read_batch(struct stage_map *map, enum stage_op opcode, uint16_t flags,
		      const struct stage_batch_terms *terms, const struct stage_opts *opts,
		      struct stage_batch **batchp)
{
	int ret;

	do
		ret = read_once(map, opcode, flags, terms, opts, batchp);
	while (unlikely(ret == -EREMOTE));
	return ret;
}

int stage_pop_many(struct stage_map *map, const struct stage_batch_terms *terms,
		   const struct stage_opts *opts, struct stage_batch **batchp)
{
	return read_batch(map, STAGE_OP_POP_BATCH, 0, terms, opts, batchp);
}

int stage_prep_pop_many(struct stage_sqe *sqe, struct stage_map *map,
			const struct stage_batch_terms *terms, const struct stage_opts *opts)
{
	return prep_read_batch(sqe, map, STAGE_OP_POP_BATCH, 0, terms, opts);
}

int stage_pop_batch(struct stage_map *map, const struct stage_batch_terms *terms,
		    const struct stage_opts *opts, struct stage_batch **batchp)
{
	return read_batch(map, STAGE_OP_POP_BATCH, STAGE_SQE_COLUMNS, terms, opts, batchp);
}

int stage_prep_pop_batch(struct stage_sqe *sqe, struct stage_map *map,
			 const struct stage_batch_terms *terms, const struct stage_opts *opts)
{
	return prep_read_batch(sqe, map, STAGE_OP_POP_BATCH, STAGE_SQE_COLUMNS, terms, opts);
}

int stage_lease_many(struct stage_map *map, const struct stage_batch_terms *terms,
		     const struct stage_opts *opts, struct stage_batch **batchp)
{
	return read_batch(map, STAGE_OP_LEASE_BATCH, 0, terms, opts, batchp);
}

int stage_prep_lease_many(struct stage_sqe *sqe, struct stage_map *map,
			  const struct stage_batch_terms *terms, const struct stage_opts *opts)
{
	return prep_read_batch(sqe, map, STAGE_OP_LEASE_BATCH, 0, terms, opts);
}

int stage_prep_return_batch(struct stage_sqe *sqe, struct stage_map *map,
			    const struct stage_batch *batch)
{
	int ret = prep_begin(sqe, map, NULL);

	return ret ?: prep_returned_batch(sqe, batch);
}

int stage_return_batch(struct stage_map *map, const struct stage_batch *batch)
{
	struct call call;
	int ret = map ? call_begin_posted(&call, map->ctx) : fail(-EINVAL, "the map is NULL");

	if (ret)
		return ret;
	ret = stage_prep_return_batch(call.sqe, map, batch);
	call_end_posted(&call);
	return ret;
}
