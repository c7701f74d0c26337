/*
 * Posted puts: a handle queues them on a ring of its own, and reads their completions later.
 *
 * The server starts and parks them like any others. So a later call only has to start after them,
 * which it asks for on its own ring, and it never waits for the thread that holds the window.
 */
#include "client/posted.h"

#include <inttypes.h>
#include <stdlib.h>

#include "client/batch/prep_put.h"
#include "client/call.h"
#include "client/prep/small_put.h"
#include "client/ring/holds.h"
#include "core/per_thread.h"
#include "io/wait/mutex.h"
#include "server/server.h"

#define WINDOW_BYTES (8 << 20)
/* The window is also at most this part of the pool. */
#define WINDOW_SHARE 8
/* An idle handle keeps the buffers of puts that had not started, so those get a far smaller part.
 */
#define UNSTARTED_SHARE 256

#define PUT_FLAGS (STAGE_NOWAIT | STAGE_WAIT | STAGE_NO_ASK)

struct late_error {
	struct list link;
	int res;
	bool appended, in_batch;
	int64_t key;
	uint64_t stored; /* of a batch */
	char message[];
};

/* A copy of the keys of a batch in flight, for its late error. */
struct batch_keys {
	struct list link;
	uint32_t nr;
	int64_t keys[];
};

struct posted {
	struct stage_map *map;
	struct stage_ring *ring; /* NULL if the server is too old */
	uint64_t window_bytes, most_unstarted;
	struct list link; /* in @all */

	_Alignas(64) struct mutex lock; /* guards the ring and all that follows */
	bool stalled;			/* atomic: the lock's holder sleeps */
	bool paused;			/* atomic: puts wait for their answers */
	bool overdrawn;			/* the pool was past its limit at a put */
	uint32_t window;		/* the most puts in flight */
	uint64_t batch_fields;		/* those of the last put, if that was a batch */
	struct list errors, batches;
	/* Payload bytes in buffers: of all puts so far, and of those before each in the window. */
	uint64_t bytes, bytes_before[STAGE_MAX_POSTED];
};

/* The handles that exit() flushes. */
static struct list all = { &all, &all };
static pthread_mutex_t all_lock = PTHREAD_MUTEX_INITIALIZER;

/* The user_data of an append. A put's is its key, and a batch's its first. */
#define APPENDED ((uint64_t)INT64_MIN)

static int fail_late(int res, bool appended, int64_t key)
{
	per_thread()->late = appended ? STAGE_LATE_APPEND : STAGE_LATE_PUT;
	per_thread()->late_key = key;
	return res;
}

int stage_late_error(int64_t *keyp)
{
	const struct per_thread *own = per_thread();

	if (keyp && own->late == STAGE_LATE_PUT)
		*keyp = own->late_key;
	return own->late;
}

static __cold int take_late_error(struct posted *posted)
{
	struct late_error *late = list_first(&posted->errors, struct late_error, link);
	int res = late->res;

	if (late->in_batch)
		error_set("an earlier posted batch failed after %" PRIu64 " of its rows: %s",
			  late->stored, late->message);
	else if (late->appended)
		error_set("an earlier posted append failed: %s", late->message);
	else
		error_set("the earlier posted put of key %" PRId64 " failed: %s", late->key,
			  late->message);
	fail_late(res, late->appended, late->key);
	list_del(&late->link);
	free(late);
	return res;
}

/* Without memory this fails, and the completion stays for the next call. */
static __cold int keep_late_error(struct posted *posted, const struct stage_cqe *cqe,
				  const struct batch_keys *batch)
{
	int res = stage_cqe_result(posted->ring, cqe);
	size_t size = strlen(stage_last_error()) + 1;
	struct late_error *late = malloc(sizeof(*late) + size);

	if (!late)
		return fail_nomem();
	late->res = res;
	late->appended = cqe->user_data == APPENDED && cqe->key != INT64_MIN;
	late->key =
		batch && cqe->value < batch->nr ? batch->keys[cqe->value] : (int64_t)cqe->user_data;
	late->in_batch = cqe->opcode == STAGE_OP_PUT_BATCH;
	late->stored = cqe->value;
	memcpy(late->message, stage_last_error(), size);
	list_add_tail(&posted->errors, &late->link);
	return 0;
}

static struct batch_keys *find_batch(const struct posted *posted, const struct stage_cqe *cqe)
{
	struct batch_keys *batch;

	list_for_each(batch, &posted->batches, link)
		if (cqe->opcode == STAGE_OP_PUT_BATCH && cqe->user_data == (uint64_t)batch->keys[0])
			break;
	return batch;
}

static void forget_batch(struct batch_keys *batch)
{
	if (batch)
		list_del(&batch->link);
	free(batch);
}

/* Sees the completions that have come, and returns the oldest late error. */
static __noinline int reap(struct posted *posted)
{
	struct stage_ring *ring = posted->ring;
	const struct stage_cqe *cqe;
	int ret = 0;

	while (stage_ring_peek_cqe(ring)) {
		struct batch_keys *batch;

		if (likely(list_empty(&posted->batches)))
			ring_skip_successes(ring);
		cqe = ring_head(ring);
		if (likely(!cqe))
			continue;
		posted->overdrawn |= !!(cqe->flags & STAGE_CQE_OVERDRAWN);
		batch = find_batch(posted, cqe);
		if (unlikely(cqe->res < 0))
			ret = keep_late_error(posted, cqe, batch);
		if (unlikely(ret))
			break;
		forget_batch(batch);
		stage_ring_cqe_seen(ring);
	}
	return list_empty(&posted->errors) ? ret : take_late_error(posted);
}

/* Adds to the message that the server is gone. */
static __cold int blame_unanswered(struct posted *posted, int res)
{
	const struct stage_ring *ring = posted->ring;
	const struct stage_sqe *oldest = &ring->mem.sqes[ring->cq_head & ring->mem.mask];
	unsigned int nr = stage_ring_in_flight(ring);
	int64_t key = (int64_t)oldest->user_data;
	bool appended = oldest->user_data == APPENDED && oldest->key != INT64_MIN;

	if (res != -ECONNRESET || !nr)
		return res;
	if (appended)
		error_set("%s, with %u posted puts unanswered", stage_last_error(), nr);
	else
		error_set("%s, with %u posted puts unanswered, from key %" PRId64 " on",
			  stage_last_error(), nr, key);
	return fail_late(res, appended, key);
}

static int ask_to_catch_up(struct stage_map *map, uint16_t flags, const struct stage_opts *opts)
{
	struct call call;
	int ret = call_begin(&call, map->ctx, opts);

	if (ret)
		return ret;
	call.sqe->map = map->id;
	call.sqe->flags = flags;
	prep_finish(call.sqe, STAGE_OP_CATCH_UP, NULL);
	return call_finish(&call, 0);
}

/* These two need no lock. */
static bool all_have_started(const struct stage_ring *ring)
{
	return load_relaxed(&ring->mem.header->sq_tail) == load_acquire(&ring->mem.header->sq_head);
}

static bool all_have_ended(const struct stage_ring *ring)
{
	return load_relaxed(&ring->mem.header->sq_tail) == load_acquire(&ring->mem.header->cq_tail);
}

int posted_catch_up(struct posted *posted, const struct stage_opts *opts)
{
	struct stage_ring *ring = posted->ring;

	if (!ring || ctx_inherited(ring->ctx) || all_have_started(ring))
		return 0;
	if (!ring->polled_ring)
		return ask_to_catch_up(posted->map, 0, opts);
	server_submit(ring->polled_ring);
	return 0;
}

static int admit_all(struct posted *posted, const struct stage_opts *opts)
{
	if (!posted->ring || all_have_ended(posted->ring))
		return 0;
	return ask_to_catch_up(posted->map, STAGE_SQE_ALL, opts);
}

static bool may_wait(const struct stage_opts *opts)
{
	return !(opts->flags & STAGE_NOWAIT) && !deadline_passed(opts->deadline);
}

static int would_wait(const struct posted *posted, const struct stage_opts *opts)
{
	if (opts->flags & (STAGE_NOWAIT | STAGE_NO_ASK))
		return fail(-EAGAIN, "the request would have to wait");
	return fail(-ETIMEDOUT, "map \"%s\": timed out: earlier posted puts have not ended",
		    map_name(posted->map));
}

/* A call that may not wait still outlasts a holder that is only queueing its put. */
static __noinline int wait_for_lock(struct posted *posted, const struct stage_opts *opts)
{
	const struct stage_ctx *ctx = posted->map->ctx;
	uint64_t give_up = stage_give_up_time(ctx, opts);

	while (!(opts->flags & STAGE_NO_ASK)) {
		bool patient = may_wait(opts);
		int ret;

		if (!patient && (load_relaxed(&posted->stalled) || deadline_passed(give_up)))
			break;
		ret = mutex_lock(&posted->lock,
				 patient ? opts->deadline : stage_deadline(STAGE_MSEC));
		if (!ret)
			return 0;
		if (ret == -EINTR && patient && !(ctx->flags & STAGE_OPEN_RESTART))
			return fail(ret, "a signal ended the wait");
	}
	return would_wait(posted, opts);
}

static int lock(struct posted *posted, const struct stage_opts *opts)
{
	return likely(mutex_trylock(&posted->lock)) ? 0 : wait_for_lock(posted, opts);
}

/* Whether no more than @nr puts are in flight, and the window has room for @bytes. */
static bool has_room(const struct posted *posted, unsigned int nr, uint64_t bytes)
{
	const struct stage_ring *ring = posted->ring;
	uint64_t held = posted->bytes - posted->bytes_before[ring->cq_head % STAGE_MAX_POSTED];

	return ring->sq_tail == ring->cq_head || (ring->sq_tail - ring->cq_head <= nr &&
						  (!bytes || held + bytes <= posted->window_bytes));
}

static int await_completion(struct posted *posted, uint64_t deadline)
{
	const struct stage_cqe *cqe;
	int ret;

	if (ring_submit_and_spin(posted->ring))
		return 0;
	store_relaxed(&posted->stalled, true);
	ret = ring_await(posted->ring, ctx_patience(posted->map->ctx, deadline), &cqe);
	store_relaxed(&posted->stalled, false);
	return ret == -ETIMEDOUT ? 0 : ret;
}

/*
 * A call that may not wait fails for a full map, and not for a server that has yet to look. It asks
 * twice: the first answer leaves the server together with those of the puts, and may pass them.
 */
static int wait_for_room(struct posted *posted, unsigned int nr, uint64_t bytes,
			 const struct stage_opts *opts)
{
	bool patient = may_wait(opts);
	int ret, rounds = 0;

	while (!(ret = reap(posted)) && !has_room(posted, nr, bytes)) {
		if (opts->flags & STAGE_NO_ASK || (patient ? !may_wait(opts) : rounds == 2))
			return would_wait(posted, opts);
		ret = patient ? await_completion(posted, opts->deadline) :
				ask_to_catch_up(posted->map, 0, opts);
		rounds += !patient;
		if (ret)
			return blame_unanswered(posted, ret);
	}
	return ret;
}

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
		ret = opts.flags & STAGE_NO_ASK ? would_wait(posted, &opts) :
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
	int ret = wait_for_room(posted, would_pass ? 0 : posted->window - 1, bytes, opts);

	if (!ret && would_pass)
		posted->batch_fields = 0;
	return ret ?: blame_unanswered(posted, ctx_check(posted->ring->ctx));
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
		return would_wait(posted, opts);
	ret = prep_any_put(posted, key, tensors, nr, opts);
	if (!ret)
		ret = post(posted, sqe, key, bytes, opts->flags);
	if (!ret && bytes)
		drop_buffers(posted, opts);
	return ret;
}

static __noinline int put_slowly(struct posted *posted, const int64_t *key,
				 const struct stage_tensor *tensors, unsigned int nr,
				 const struct stage_opts *given, bool wants_key)
{
	struct stage_opts opts;
	int ret = opts_read(&opts, given, PUT_FLAGS, true);

	if (!ret)
		ret = ctx_check_owner(posted->map->ctx);
	if (!ret && !posted->ring)
		return opts.flags & STAGE_NO_ASK ? would_wait(posted, &opts) : PUT_NOT_POSTED;
	if (!ret)
		ret = lock(posted, &opts);
	if (ret)
		return ret;
	ret = wants_key ? PUT_NOT_POSTED : post_any(posted, key, tensors, nr, &opts);
	if (ret == PUT_NOT_POSTED) {
		int waited = opts.flags & STAGE_NO_ASK ? would_wait(posted, &opts) :
							 wait_for_room(posted, 0, 0, &opts);

		ret = waited ?: ret;
		posted->overdrawn &= !!waited;
	}
	mutex_unlock(&posted->lock);
	return ret;
}

int posted_put(struct stage_map *map, const int64_t *key, const struct stage_tensor *tensors,
	       unsigned int nr, const struct stage_opts *opts, bool wants_key)
{
	struct posted *posted = map->posted;
	struct stage_ring *ring = posted->ring;

	if (likely(ring && !wants_key && !ctx_inherited(map->ctx) &&
		   mutex_trylock(&posted->lock))) {
		int ret = ring_ready(ring) || !list_empty(&posted->errors) ? reap(posted) : 0;
		/* A constant lets the compiler drop the loops over the fields. */
		bool done = ret || (nr == 1 ? post_small(posted, key, tensors, 1, opts) :
					      post_small(posted, key, tensors, nr, opts));

		mutex_unlock(&posted->lock);
		if (likely(done))
			return ret;
	}
	return put_slowly(posted, key, tensors, nr, opts, wants_key);
}

static int copy_keys(struct posted *posted, const struct batch_put *put, struct batch_keys **copyp)
{
	size_t size = put->nr_keys * sizeof(*put->keys);
	struct batch_keys *batch = malloc(sizeof(*batch) + size);

	if (!batch)
		return fail_nomem();
	batch->nr = put->nr_keys;
	memcpy(batch->keys, put->keys, size);
	list_add_tail(&posted->batches, &batch->link);
	*copyp = batch;
	return 0;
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
		ret = copy_keys(posted, put, &copy);
	while (!ret) {
		sqe = stage_ring_get_sqe(posted->ring);
		ret = prep_put_batch(sqe, posted->map, put, opts, &bytes);
		if (ret != -ENOBUFS)
			break;
		ret = posted_catch_up(posted, opts);
	}
	if (ret) {
		forget_batch(copy);
		return ret;
	}
	posted->batch_fields = fields;
	ret = post(posted, sqe, put->keys, bytes, 0);
	if (!ret)
		drop_buffers(posted, opts);
	return ret;
}

int posted_put_batch(struct stage_map *map, const struct batch_put *put,
		     const struct stage_opts *opts, bool wants_answer)
{
	struct posted *posted = map->posted;
	__u64 fields = map->all_fields;
	int ret = ctx_check_owner(map->ctx);

	if (!ret && !posted->ring)
		return PUT_NOT_POSTED;
	if (!ret && (opts->fields || opts->nr_fields))
		ret = prep_choose_fields(map, opts, &fields);
	if (!ret)
		ret = lock(posted, opts);
	if (ret)
		return ret;
	if (wants_answer || opts->flags & STAGE_WAIT || load_relaxed(&posted->paused) ||
	    batch_names_device(put))
		ret = (posted->batch_fields ? wait_for_room(posted, 0, 0, opts) : 0) ?:
										       PUT_NOT_POSTED;
	else
		ret = post_batch(posted, put, fields, opts);
	mutex_unlock(&posted->lock);
	return ret;
}

static int flush(struct posted *posted, const struct stage_opts *opts)
{
	bool past_bounds = opts->flags & STAGE_PAST_BOUNDS;
	const struct stage_opts *limit = opts->deadline ? opts : &no_wait;
	int ret;

	/* This frees a thread that waits for room with the lock. It may then post some more. */
	if (past_bounds && load_relaxed(&posted->stalled))
		admit_all(posted, limit);
	ret = lock(posted, opts);
	if (ret)
		return ret;
	ret = reap(posted);
	if (!ret && past_bounds)
		ret = blame_unanswered(posted, admit_all(posted, limit));
	if (!ret)
		ret = wait_for_room(posted, 0, 0, opts);
	mutex_unlock(&posted->lock);
	return ret;
}

static int read_arguments(const struct stage_map *map, struct stage_opts *opts,
			  const struct stage_opts *given, uint32_t flags)
{
	int ret = map ? ctx_check_owner(map->ctx) : fail(-EINVAL, "the map is NULL");

	return ret ?: opts_read(opts, given, flags, false);
}

int stage_flush(struct stage_map *map, const struct stage_opts *given)
{
	struct stage_opts opts;
	int ret =
		read_arguments(map, &opts, given, STAGE_NOWAIT | STAGE_NO_ASK | STAGE_PAST_BOUNDS);

	if (!ret && opts.flags & STAGE_NO_ASK && opts.flags & STAGE_PAST_BOUNDS)
		return fail(-EINVAL, "a flush past the bounds has to ask the server");
	return ret || !map->posted || !map->posted->ring ? ret : flush(map->posted, &opts);
}

int stage_catch_up(struct stage_map *map, const struct stage_opts *given)
{
	struct stage_opts opts;
	int ret =
		read_arguments(map, &opts, given, STAGE_NOWAIT | STAGE_NO_ASK | STAGE_PAST_BOUNDS);
	struct posted *posted = ret ? NULL : map->posted;
	bool past_bounds;

	if (!posted || !posted->ring)
		return ret;
	past_bounds = opts.flags & STAGE_PAST_BOUNDS;
	if (opts.flags & STAGE_NO_ASK && !ctx_is_embedded(map->ctx) &&
	    !(past_bounds ? all_have_ended : all_have_started)(posted->ring))
		return would_wait(posted, &opts);
	return past_bounds ? admit_all(posted, &opts) : posted_catch_up(posted, &opts);
}

int stage_prep_catch_up(struct stage_sqe *sqe, struct stage_map *map)
{
	if (map && !(map->ctx->features & STAGE_FEAT_POSTED))
		return stage_prep_nop(sqe);
	return prep_on_map(sqe, map, STAGE_OP_CATCH_UP, 0);
}

int posted_before_control(struct stage_map *map, enum stage_op opcode)
{
	if (opcode == STAGE_OP_FINISH)
		return stage_flush(map, STAGE_OPTS(stage_opts, .flags = STAGE_PAST_BOUNDS));
	if (opcode == STAGE_OP_CLEAR || opcode == STAGE_OP_RESET)
		return stage_catch_up(
			map, STAGE_OPTS(stage_opts, .flags = STAGE_NOWAIT | STAGE_PAST_BOUNDS));
	return 0;
}

/* For a close or an exit, which cannot fail and so carries on after a signal. */
static void flush_for_good(struct posted *posted)
{
	uint64_t give_up = stage_give_up_time(posted->map->ctx, &no_wait);

	while (admit_all(posted, &no_wait) == -EINTR && !deadline_passed(give_up))
		;
}

static void flush_at_exit(void)
{
	struct posted *posted;

	pthread_mutex_lock(&all_lock);
	list_for_each(posted, &all, link) {
		/* An exit handler that runs after this one may put too. */
		store_relaxed(&posted->paused, true);
		flush_for_good(posted);
	}
	pthread_mutex_unlock(&all_lock);
}

static void forget_inherited(void)
{
	pthread_mutex_init(&all_lock, NULL);
	list_init(&all);
}

static void install_handlers(void)
{
	pthread_atfork(NULL, NULL, forget_inherited);
	atexit(flush_at_exit);
}

int stage_post_puts(struct stage_map *map, const struct stage_opts *given)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct stage_opts opts;
	int ret = read_arguments(map, &opts, given, 0);
	struct stage_pool_stats pool = { sizeof(pool) };
	struct stage_ring *ring = NULL;
	struct posted *posted;

	if (ret || map->posted)
		return ret;
	if (map->group)
		return fail(-EINVAL, "only a map's plain handle can post its puts");
	if (map->ctx->features & STAGE_FEAT_POSTED)
		ret = stage_ring_new_opts(map->ctx, STAGE_MAX_POSTED, &opts, &ring);
	if (ring)
		ret = stage_next_pool(map->ctx, &(uint64_t){ 0 }, &pool);
	posted = ret < 0 ? NULL : aligned_alloc(_Alignof(struct posted), sizeof(*posted));
	if (!posted) {
		stage_ring_free(ring);
		return ret < 0 ? ret : fail_nomem();
	}
	*posted = (struct posted){ map, ring, min_u64(WINDOW_BYTES, pool.limit / WINDOW_SHARE),
				   pool.limit / UNSTARTED_SHARE, .window = STAGE_MAX_POSTED };
	list_init(&posted->errors);
	list_init(&posted->batches);
	if (ring) {
		ring->polled_ring = ring->server_ring;
		ring->server_ring = NULL;
	}
	pthread_once(&once, install_handlers);
	pthread_mutex_lock(&all_lock);
	list_add_tail(&all, &posted->link);
	pthread_mutex_unlock(&all_lock);
	map->posted = posted;
	for (uint64_t i = 0; i < map->desc.nr_groups + !!map->desc.max_deliveries; i++)
		map->views[i].posted = posted;
	return 0;
}

int stage_post_window(struct stage_map *map, unsigned int nr)
{
	if (!map || !map->posted)
		return fail(-EINVAL, "the map is NULL, or does not post its puts");
	if (!nr || nr > STAGE_MAX_POSTED)
		return fail(-EINVAL, "a window holds from 1 to %d puts (STAGE_MAX_POSTED), not %u",
			    STAGE_MAX_POSTED, nr);
	map->posted->window = nr;
	return 0;
}

void posted_close(struct posted *posted)
{
	struct late_error *late, *next;

	if (!posted)
		return;
	flush_for_good(posted);
	pthread_mutex_lock(&all_lock);
	list_del(&posted->link);
	pthread_mutex_unlock(&all_lock);
	stage_ring_free(posted->ring);
	list_for_each_safe(late, next, &posted->errors, link)
		free(late);
	while (!list_empty(&posted->batches))
		forget_batch(list_first(&posted->batches, struct batch_keys, link));
	free(posted);
}
