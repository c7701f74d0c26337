/* Queueing a put or a batch in a handle's window. */
#include "client/batch/prep_put.h"
#include "client/posted/window.h"
#include "client/prep/small_put.h"
#include "client/ring/holds.h"

#define PUT_FLAGS (STAGE_NOWAIT | STAGE_WAIT | STAGE_NO_ASK)

/* Sends the put that has just been prepared, which from now on has no deadline. */
static __hot_inline int post(struct posted *posted, struct stage_sqe *sqe, const int64_t *key,
			     uint64_t bytes, uint32_t flags)
{
	struct stage_ring *ring = posted->ring;
	int ret;

	sqe->user_data = key ? (uint64_t)*key : APPENDED;
	sqe->flags = (sqe->flags & STAGE_SQE_ANY_KEY) | (flags & STAGE_WAIT) | STAGE_SQE_POSTED;
	sqe->deadline = 0;
	posted->bytes_before[(ring->sq_tail - 1) % STAGE_MAX_POSTED] = posted->bytes;
	posted->bytes += bytes;
	ret = ring_submit(ring, false);
	return ret < 0 ? ret : 0;
}

/* A pool that is short of memory is waited for as on any other handle. */
static inline bool may_post(const struct posted *posted, uint32_t flags)
{
	return !load_relaxed(&posted->paused) &&
	       !(flags & STAGE_WAIT &&
		 (posted->overdrawn ||
		  load_relaxed(&posted->map->ctx->mem->header.memory_reserved)));
}

static inline bool suit_their_fields(const struct stage_map *map,
				     const struct stage_tensor *tensors, unsigned int nr)
{
	for (unsigned int i = 0; i < nr; i++) {
		const struct stage_field_record *field = &map->record->fields[i];

		if (unlikely(field->dtype != tensors[i].dtype) ||
		    (field->flags && ((tensors[i].ndim && !tensors[i].shape) ||
				      field_check_tensor(field, tensors[i].dtype, tensors[i].shape,
							 tensors[i].ndim))))
			return false;
	}
	return true;
}

/* The commonest put, in one pass. False if it has not been queued. */
static __hot_inline bool post_small(struct posted *posted, const int64_t *key,
				    const struct stage_tensor *tensors, unsigned int nr,
				    const struct stage_opts *opts)
{
	struct stage_ring *ring = posted->ring;
	struct stage_map *map = posted->map;
	uint32_t flags = opts ? opts->flags : 0;
	struct stage_sqe *sqe;

	if (!put_is_plain(map, tensors, nr, opts, PUT_FLAGS) || !may_post(posted, flags) ||
	    !suit_their_fields(map, tensors, nr) || load_relaxed(&map->ctx->gone) ||
	    posted->batch_fields)
		return false;
	sqe = ring_new_sqe(ring, posted->window);
	return prep_small_put(sqe, map, key, tensors, nr, NULL) &&
	       !post(posted, sqe, key, 0, flags);
}

/* Finds the put's mistakes now, and how many bytes it will hold in buffers. */
static int measure_put(struct stage_map *map, const struct stage_tensor *tensors, unsigned int nr,
		       const struct stage_opts *opts, uint64_t *bytes)
{
	uint64_t sizes[STAGE_MAX_FIELDS];
	__u64 fields = map->all_fields;
	int ret = opts->fields || opts->nr_fields ? prep_choose_fields(map, opts, &fields) : 0;

	if (ret)
		return ret;
	if (!tensors || nr != count_bits(fields))
		return PUT_NOT_POSTED;
	for (unsigned int i = 0; i < nr; i++)
		if (tensor_names_device(&tensors[i]))
			return PUT_NOT_POSTED;
	ret = put_check(map, fields, tensors, sizes);
	for (unsigned int i = 0; !ret && i < nr; i++)
		if (tensors[i].buf || sizes[i] > STAGE_MAX_INLINE)
			*bytes += min_u64(sizes[i], STAGE_MAX_POOL);
	return ret;
}

static int prep_any_put(struct posted *posted, const int64_t *key,
			const struct stage_tensor *tensors, unsigned int nr,
			const struct stage_opts *given)
{
	struct stage_opts opts = *given;
	int ret;

	opts.flags &= ~STAGE_WAIT;
	while ((ret = prep_put(stage_ring_get_sqe(posted->ring), posted->map, key, tensors, nr,
			       &opts)) == -ENOBUFS) {
		ret = opts.flags & STAGE_NO_ASK ? window_would_wait(posted, &opts) :
						  posted_catch_up(posted, &opts);
		if (ret)
			break;
	}
	return ret == -ENOMEM && given->flags & STAGE_WAIT ? PUT_NOT_POSTED : ret;
}

static uint64_t unstarted_bytes(const struct posted *posted)
{
	uint32_t head = load_relaxed(&posted->ring->mem.header->sq_head);

	if (head == posted->ring->sq_tail)
		return 0;
	return posted->bytes - posted->bytes_before[head % STAGE_MAX_POSTED];
}

/*
 * Waits until a put of @bytes may be queued, or with @batch_fields a batch. Only a batch of the
 * same fields waits for another in the server, so any other put has to do that here.
 */
static int make_room(struct posted *posted, uint64_t batch_fields, uint64_t bytes,
		     const struct stage_opts *opts)
{
	bool would_pass = posted->batch_fields && posted->batch_fields != batch_fields;
	int ret = window_wait_for_room(posted, would_pass ? 0 : posted->window - 1, bytes, opts);

	if (!ret && would_pass)
		posted->batch_fields = 0;
	return ret ?: window_blame_unanswered(posted, ctx_check(posted->ring->ctx));
}

/* Lets go of the buffers of the puts that have started, and waits for that if they are too many. */
static void drop_buffers(struct posted *posted, const struct stage_opts *opts)
{
	/* The put is queued whatever becomes of this wait. */
	if (unstarted_bytes(posted) > posted->most_unstarted && !(opts->flags & STAGE_NO_ASK))
		posted_catch_up(posted, opts->deadline ? opts : &no_wait);
	holds_drop_started(posted->ring);
}

static int post_any(struct posted *posted, const int64_t *key, const struct stage_tensor *tensors,
		    unsigned int nr, const struct stage_opts *opts)
{
	struct stage_ring *ring = posted->ring;
	struct stage_sqe *sqe = ring_pending_sqe(ring);
	uint64_t bytes = 0;
	int ret = measure_put(posted->map, tensors, nr, opts, &bytes);

	if (!ret)
		ret = make_room(posted, 0, bytes, opts);
	if (ret)
		return ret;
	if (!may_post(posted, opts->flags))
		return PUT_NOT_POSTED;
	if (opts->flags & STAGE_NO_ASK && bytes &&
	    unstarted_bytes(posted) + bytes > posted->most_unstarted)
		return window_would_wait(posted, opts);
	ret = prep_any_put(posted, key, tensors, nr, opts);
	if (!ret)
		ret = post(posted, sqe, key, bytes, opts->flags);
	if (!ret && bytes)
		drop_buffers(posted, opts);
	return ret;
}

struct single_put {
	const int64_t *key;
	const struct stage_tensor *tensors;
	unsigned int nr;
	bool wants_key;
};

static int try_put(struct posted *posted, const struct stage_opts *opts, const void *arg)
{
	const struct single_put *put = arg;
	int ret = put->wants_key ? PUT_NOT_POSTED :
				   post_any(posted, put->key, put->tensors, put->nr, opts);

	if (ret == PUT_NOT_POSTED) {
		int waited = opts->flags & STAGE_NO_ASK ? window_would_wait(posted, opts) :
							  window_wait_for_room(posted, 0, 0, opts);

		ret = waited ?: ret;
		posted->overdrawn &= !!waited;
	}
	return ret;
}

static __noinline int put_slowly(struct posted *posted, const int64_t *key,
				 const struct stage_tensor *tensors, unsigned int nr,
				 const struct stage_opts *given, bool wants_key)
{
	const struct single_put put = { key, tensors, nr, wants_key };
	struct stage_opts opts;
	int ret = opts_read(&opts, given, PUT_FLAGS, true);

	if (!ret)
		ret = ctx_check_owner(posted->map->ctx);
	if (!ret && !posted->ring)
		return opts.flags & STAGE_NO_ASK ? window_would_wait(posted, &opts) :
						   PUT_NOT_POSTED;
	return ret ?: window_in_slices(posted, &opts, try_put, &put);
}

int posted_put(struct stage_map *map, const int64_t *key, const struct stage_tensor *tensors,
	       unsigned int nr, const struct stage_opts *opts, bool wants_key)
{
	struct posted *posted = map->posted;
	struct stage_ring *ring = posted->ring;

	if (likely(ring && !wants_key && !ctx_inherited(map->ctx) &&
		   mutex_trylock(&posted->lock))) {
		int ret =
			ring_ready(ring) || !list_empty(&posted->errors) ? window_reap(posted) : 0;
		/* A constant lets the compiler drop the loops over the fields. */
		bool done = ret || (nr == 1 ? post_small(posted, key, tensors, 1, opts) :
					      post_small(posted, key, tensors, nr, opts));

		mutex_unlock(&posted->lock);
		if (likely(done))
			return ret;
	}
	return put_slowly(posted, key, tensors, nr, opts, wants_key);
}

static int post_batch(struct posted *posted, const struct batch_put *put, uint64_t fields,
		      const struct stage_opts *opts)
{
	struct batch_keys *copy = NULL;
	struct stage_sqe *sqe;
	uint64_t bytes;
	/* Its size is not known yet, so it needs only some room. */
	int ret = make_room(posted, fields, 1, opts);

	if (!ret && put->keys && put->nr_keys && put->nr_keys <= STAGE_MAX_PUT_BATCH)
		ret = window_copy_keys(posted, put, &copy);
	while (!ret) {
		sqe = stage_ring_get_sqe(posted->ring);
		ret = prep_put_batch(sqe, posted->map, put, opts, &bytes);
		if (ret != -ENOBUFS)
			break;
		ret = posted_catch_up(posted, opts);
	}
	if (ret) {
		window_forget_batch(copy);
		return ret;
	}
	posted->batch_fields = fields;
	ret = post(posted, sqe, put->keys, bytes, 0);
	if (!ret)
		drop_buffers(posted, opts);
	return ret;
}

struct batch_try {
	const struct batch_put *put;
	__u64 fields;
	bool wants_answer;
};

static int try_batch(struct posted *posted, const struct stage_opts *opts, const void *arg)
{
	const struct batch_try *batch = arg;
	int ret = 0;

	if (!batch->wants_answer && !(opts->flags & STAGE_WAIT) && !load_relaxed(&posted->paused) &&
	    !batch_names_device(batch->put))
		return post_batch(posted, batch->put, batch->fields, opts);
	if (posted->batch_fields)
		ret = window_wait_for_room(posted, 0, 0, opts);
	return ret ?: PUT_NOT_POSTED;
}

int posted_put_batch(struct stage_map *map, const struct batch_put *put,
		     const struct stage_opts *opts, bool wants_answer)
{
	struct batch_try batch = { put, map->all_fields, wants_answer };
	int ret = ctx_check_owner(map->ctx);

	if (!ret && !map->posted->ring)
		return PUT_NOT_POSTED;
	if (!ret && (opts->fields || opts->nr_fields))
		ret = prep_choose_fields(map, opts, &batch.fields);
	return ret ?: window_in_slices(map->posted, opts, try_batch, &batch);
}
