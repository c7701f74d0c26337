/* What became of posted puts: their completions, and the late errors among those. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/batch/prep_put.h"
#include "client/posted/window.h"
#include "client/ring/ring.h"
#include "core/per_thread.h"

struct late_error {
	struct list link;
	int res;
	bool appended, in_batch;
	int64_t key;
	uint64_t stored; /* of a batch */
	char message[];
};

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

void window_forget_batch(struct batch_keys *batch)
{
	if (batch)
		list_del(&batch->link);
	free(batch);
}

int window_reap(struct posted *posted)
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
		window_forget_batch(batch);
		stage_ring_cqe_seen(ring);
	}
	return list_empty(&posted->errors) ? ret : take_late_error(posted);
}

int window_blame_unanswered(struct posted *posted, int res)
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

int window_copy_keys(struct posted *posted, const struct batch_put *put, struct batch_keys **copyp)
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

void window_forget_all(struct posted *posted)
{
	struct batch_keys *batch, *next_batch;
	struct late_error *late, *next;

	list_for_each_safe(late, next, &posted->errors, link)
		free(late);
	list_for_each_safe(batch, next_batch, &posted->batches, link)
		free(batch);
}
