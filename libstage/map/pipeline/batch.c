/*
 * Reads of several keys.
 *
 * Batches with the same terms end in the order of their arrival, so only the oldest of each such
 * ring is looked at. One that ends first *gathers* its keys: they move to map->gathered, where the
 * caller has checked and measured them. Then it takes them. Whatever it leaves there goes back.
 */
#include "map/internal.h"

static unsigned int group_for(const struct map *map, const struct map_batch *batch)
{
	return group_of(map, batch->read);
}

static uint64_t nr_ready(const struct map *map, const struct map_batch *batch)
{
	unsigned int group = group_for(map, batch);

	return group ? map_group(map, group)->keys[ENTRY_READY] :
		       mask_queue_count_covering(&map->ready, batch->fields);
}

/*
 * Waiting
 */

static bool same_terms(const struct map *map, const struct map_batch *a, const struct map_batch *b)
{
	return a->read->op == b->read->op && group_for(map, a) == group_for(map, b) &&
	       a->fields == b->fields && a->count == b->count && a->min_count == b->min_count &&
	       a->linger == b->linger && a->too_few == b->too_few;
}

static void join_ring(struct map *map, struct map_batch *batch)
{
	struct map_batch *oldest;

	list_for_each(oldest, &map->batches, by_terms)
		if (same_terms(map, oldest, batch))
			break;
	if (oldest)
		list_add_tail(&oldest->alike, &batch->alike);
	else
		list_add_tail(&map->batches, &batch->by_terms);
}

static void leave_ring(struct map_batch *batch)
{
	if (!list_empty(&batch->by_terms) && !list_empty(&batch->alike)) {
		struct map_batch *next = container_of(batch->alike.next, struct map_batch, alike);

		next->enough_at = batch->enough_at;
		list_add_head(&batch->by_terms, &next->by_terms);
	}
	list_del(&batch->by_terms);
	list_del(&batch->alike);
}

void batch_unpark(struct map *map, struct map_batch *batch)
{
	leave_ring(batch);
	if (map->serving == batch)
		map->serving = NULL;
}

void batch_submit(struct map *map, struct map_request *read)
{
	struct map_batch *batch = read->batch;
	unsigned int group = group_of(map, read);

	*batch = (struct map_batch){ batch->count,	 batch->min_count, batch->linger,
				     batch->only_counts, .read = read,	   .fields = read->fields };
	batch->too_few = read->nowait ? -EAGAIN : 0;
	batch->began = batch->linger && !read->nowait ? map_now(map) : 0;
	list_init(&batch->alike);
	list_init(&batch->by_terms);
	read_park(map, read, NULL);
	if (group)
		map_group(map, group)->parked_reads++;
	map->extras |= EXTRA_BATCHES;
	/* Only a batch in a ring demands puts. */
	if (read->nowait && nr_ready(map, batch) + map->counts.parked_puts < batch->min_count)
		list_add_tail(&map->hurried, &batch->by_terms);
	else
		join_ring(map, batch);
	run_parked_slowly(map);
}

void map_hurry(struct map *map, struct map_request *req, int res)
{
	map = map_seen_by(map, req->group);
	leave_ring(req->batch);
	req->batch->too_few = res;
	list_add_tail(&map->hurried, &req->batch->by_terms);
	run_parked_slowly(map);
}

void batches_review(struct map *map)
{
	struct map_batch *batch;

	if (list_empty(&map->batches) && list_empty(&map->hurried))
		map->extras &= ~EXTRA_BATCHES;
	list_for_each(batch, &map->batches, by_terms)
		if (batch->enough_at && nr_ready(map, batch) < batch->min_count)
			batch->enough_at = 0;
}

/* Whether the key has been delivered before, and so would be leased without others. */
static bool goes_alone(const struct map *map, const struct map_batch *batch,
		       const struct map_entry *entry)
{
	return batch->read->op == MAP_LEASE_MANY && !batch->fields && entry &&
	       *deliveries_for(map, group_for(map, batch), entry);
}

static bool next_goes_alone(const struct map *map, const struct map_batch *batch)
{
	return goes_alone(map, batch, next_ready(map, group_for(map, batch), batch->fields));
}

uint64_t batches_shortfall(const struct map *map, unsigned int group)
{
	struct map_batch *batch;
	uint64_t most = 0;

	list_for_each(batch, &map->batches, by_terms)
		if (group_for(map, batch) == group && !next_goes_alone(map, batch))
			most = max_u64(most, batch->min_count - min_u64(batch->min_count,
									nr_ready(map, batch)));
	return most;
}

/* Whether the stream has ended, and only the end of a lease could make another key ready. */
static bool has_all_there_is(const struct map *map, unsigned int group)
{
	const uint64_t *keys = group ? map_group(map, group)->keys : NULL;

	if (!stream_is_complete(map))
		return false;
	return !(keys ? keys[ENTRY_INCOMPLETE] + keys[ENTRY_ARRIVING] : map->counts.arriving);
}

static bool has_lingered(struct map *map, struct map_batch *batch)
{
	uint64_t now = map_now(map), due;

	batch->enough_at = batch->enough_at ?: now;
	due = time_after(max_u64(batch->began, batch->enough_at), batch->linger);
	if (due > now)
		timer_at(map, due);
	return due <= now;
}

static bool can_take(struct map *map, struct map_batch *batch)
{
	uint64_t ready = nr_ready(map, batch);

	if (!ready)
		return false;
	if (ready >= batch->count || next_goes_alone(map, batch) ||
	    has_all_there_is(map, group_for(map, batch)))
		return true;
	return ready >= batch->min_count &&
	       (!batch->linger || batch->too_few || has_lingered(map, batch));
}

uint32_t map_count_batch(const struct map *map, const struct map_batch *batch, bool *is_all)
{
	*is_all = has_all_there_is(map, group_for(map, batch));
	return next_goes_alone(map, batch) ? batch->count :
					     min_u64(nr_ready(map, batch), batch->count);
}

/* The error of a batch that cannot take keys, or 0 if it waits. */
static int error_of(struct map *map, const struct map_batch *batch)
{
	if (map_finished(map) && !any_key_may_come(map, group_for(map, batch), batch->fields) &&
	    stream_has_ended(map))
		return -EPIPE;
	return batch->too_few;
}

/*
 * Ending
 */

static void gather_key(struct map *map, unsigned int group, struct map_entry *entry)
{
	if (group) {
		offer_set_state(map, group, entry, ENTRY_GATHERED);
		return;
	}
	rank_queue_del(&mask_group_of(&map->ready, entry->fields)->queue, &entry->by_rank);
	rank_queue_add(&map->gathered, &entry->by_rank, entry->by_rank.rank);
}

/* Makes the first of the gathered keys ready again. NULL if there is none. */
static struct map_entry *ungather_key(struct map *map)
{
	unsigned int group = map->gathered_for;
	struct map_entry *entry = entry_at(map, group, rank_queue_first(&map->gathered));

	if (entry && !group)
		rank_queue_del(&map->gathered, &entry->by_rank);
	if (entry)
		entry_requeue(map, group, entry);
	return entry;
}

static void gather_one(struct map *map, struct map_batch *batch)
{
	unsigned int group = map->gathered_for;
	struct map_entry *entry = next_ready(map, group, batch->fields);
	struct map_request *read = batch->read;
	bool alone = goes_alone(map, batch, entry);
	int ret = MAP_BATCH_FULL;

	if (entry && !(alone && batch->gathered)) {
		read->key = entry_key(entry);
		read->fields = group ? fields_for(map, group) : batch->fields ?: entry->fields;
		ret = map->env->ops->gather(map->owner, read, entry);
	}
	if (ret < 0) {
		end_parked(map, read, ret);
		return;
	}
	if (!ret) {
		gather_key(map, group, entry);
		batch->gathered++;
	}
	map->taking = ret || alone || batch->gathered == batch->count;
}

static void take_one(struct map *map, struct map_batch *batch)
{
	struct map_entry *entry = ungather_key(map);
	struct map_request *read = batch->read;
	enum map_op op = read->op == MAP_POP_MANY ? MAP_POP : MAP_LEASE;
	int ret = 0;

	if (entry) {
		read->fields = batch->fields;
		ret = read_serve(map, entry, read, op);
		map->counts.done[op] += !ret;
		batch->taken += !ret;
		run_later(map, entry);
	}
	if (!entry && !batch->taken) {
		/* Between two slices, the end of another group's lease dropped all its keys. */
		batch->gathered = 0;
		map->serving = NULL;
	} else if (ret || !rank_queue_first(&map->gathered)) {
		end_parked(map, read, batch->taken ? 0 : ret);
	}
}

void batch_continue(struct map *map)
{
	while ((map->serving || rank_queue_first(&map->gathered)) && may_step(map)) {
		if (!map->serving)
			ungather_key(map);
		else if (map->taking)
			take_one(map, map->serving);
		else
			gather_one(map, map->serving);
	}
}

static bool take_at_once(struct map *map, struct map_batch *batch)
{
	uint32_t nr = min_u64(nr_ready(map, batch), batch->count);

	if (!map->env->ops->take_batch || map->extras != EXTRA_BATCHES || map != map->owner ||
	    batch->read->op != MAP_POP_MANY || batch->fields != map->all_fields ||
	    map->ready.whole.queue.heap || nr > map->env->slice->size || !may_step(map) ||
	    !map->env->ops->take_batch(map, batch->read, nr))
		return false;
	slice_spend(map->env->slice, nr / BULK_KEYS_PER_STEP);
	batch->taken = nr;
	end_parked(map, batch->read, 0);
	return true;
}

void map_serve_batches(struct map *map)
{
	run_parked(map);
}

static void serve(struct map *map, struct map_batch *batch)
{
	if (unlikely(batch->only_counts)) {
		if (may_step(map))
			end_parked(map, batch->read, MAP_COUNTED);
		return;
	}
	if (take_at_once(map, batch))
		return;
	map->serving = batch;
	map->taking = false;
	map->gathered_for = group_for(map, batch);
	batch_continue(map);
}

bool batches_end_one(struct map *map)
{
	struct map_batch *batch, *oldest = list_first(&map->hurried, struct map_batch, by_terms);
	int error = oldest && !can_take(map, oldest) ? error_of(map, oldest) : 0;

	list_for_each(batch, &map->batches, by_terms) {
		int ret = 0;

		if ((can_take(map, batch) || (ret = error_of(map, batch))) &&
		    (!oldest || batch->read->arrival < oldest->read->arrival)) {
			oldest = batch;
			error = ret;
		}
	}
	if (oldest && !error)
		serve(map, oldest);
	else if (oldest && may_step(map))
		end_parked(map, oldest->read, error);
	return oldest;
}

bool batches_end_one_before(struct map *map, const struct map_request *read,
			    struct map_entry *entry)
{
	const struct map_request *oldest = read;
	struct map_batch *batch;

	list_for_each(batch, &map->batches, by_terms)
		if (group_for(map, batch) == group_of(map, read) &&
		    batch->read->arrival < oldest->arrival && can_take(map, batch))
			oldest = batch->read;
	if (oldest == read)
		return false;
	leave_unfinished(map, entry);
	serve(map, oldest->batch);
	return true;
}
