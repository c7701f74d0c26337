/* Running the parked requests after a change, and taking that work up again in a later slice. */
#include "map/internal.h"

static __noinline void serve_with_extras(struct map *map, struct map_entry *entry)
{
	do {
		while (map->extras & EXTRA_DISPLACED && displaced_return_one(map, entry))
			;
		if (map->extras & EXTRA_ORDER)
			latest_serve(map, entry);
		reads_serve(map, entry);
	} while (map->extras & EXTRA_DISPLACED && displaced_return_one(map, entry));
}

static void serve_key(struct map *map, struct map_entry *entry)
{
	while (map->counts.parked_reads || unlikely(map->counts.displaced)) {
		if (unlikely(map->extras))
			serve_with_extras(map, entry);
		else
			reads_serve(map, entry);
		if (!key_in_demand(map, entry))
			return;
		if (list_empty(&entry->puts)) {
			if (unlikely(map_finished(map)))
				stream_end_key(map, entry);
			return;
		}
		if (!may_step(map))
			return;
		put_force(map, list_first(&entry->puts, struct map_request, by_key));
	}
}

void leave_unfinished(struct map *map, struct map_entry *entry)
{
	if (entry->unfinished)
		return;
	entry->unfinished = true;
	entry->next_unfinished = NULL;
	*(map->unfinished ? &map->last_unfinished->next_unfinished : &map->unfinished) = entry;
	map->last_unfinished = entry;
}

void run_parked_for_key_slowly(struct map *map, struct map_entry *entry)
{
	serve_key(map, entry);
	if (unlikely(map->busy))
		leave_unfinished(map, entry);
	entry_settle(map, entry);
}

/* For a key that has been taken or dropped, which is no news to readers of the next key. */
void run_later(struct map *map, struct map_entry *entry)
{
	if (first_reader(map, entry) || map->counts.displaced)
		leave_unfinished(map, entry);
	entry_settle(map, entry);
}

/* Ends the changes to several keys that are under way, and then runs what waits for those keys. */
static void run_unfinished(struct map *map)
{
	struct map_entry *entry;

	if (unlikely(map->extras & EXTRA_BATCHES))
		batch_continue(map);
	if (unlikely(map->overflowing))
		overflow_continue(map);
	while (!map->busy && (entry = map->unfinished)) {
		serve_key(map, entry);
		if (map->busy) {
			entry_track(map, entry);
			return;
		}
		map->unfinished = entry->next_unfinished;
		entry->unfinished = false;
		entry_settle(map, entry);
		may_step(map);
	}
}

/* What can go ahead once no parked put can. False if nothing did. */
static bool run_after_puts(struct map *map)
{
	return overflow_begin(map) || join_at_end(map) ||
	       (map->extras & EXTRA_BATCHES && batches_end_one(map));
}

void run_parked_slowly(struct map *map)
{
	while (!map->busy) {
		struct map_request *put;
		struct map_entry *entry;

		if (unlikely(map->extras)) {
			run_unfinished(map);
			if (map->busy)
				return;
			if (map->extras & EXTRA_BATCHES)
				batches_review(map);
		}
		put = put_next_due(map);
		if (!put && (likely(!map->extras) || map->busy || !run_after_puts(map)))
			break;
		if (put && may_step(map) && (entry = put_force(map, put)))
			run_parked_for_key(map, entry);
	}
	if (unlikely(map_finished(map)) && !map->busy)
		stream_end_others(map);
}

void end_parked(struct map *map, struct map_request *req, int res)
{
	struct map_entry *entry = req->entry;

	if (unlikely(map->phase == PHASE_KEEP_PARKED) && entry)
		clear_keep(map, entry);
	if (req->op == MAP_PUT)
		put_unpark(map, req);
	else
		read_leave(map, req);
	request_complete(map, req, res);
	if (entry)
		entry_settle(map, entry);
}

void map_cancel(struct map *map, struct map_request *req, int res)
{
	if (req->op != MAP_PUT)
		map = map_seen_by(map, req->group);
	end_parked(map, req, req->op > MAP_LATEST && req->batch->taken ? 0 : res);
	/* Other puts may have been queued behind @req. */
	run_parked(map);
}

static void fail_all(struct map *map, struct list *parked)
{
	struct map_request *req;

	while (map->failure && (req = list_first(parked, struct map_request, by_age)) &&
	       may_step(map))
		end_parked(map, req, map->failure);
}

/* Each visit may end several reads, hence the second list. */
static void revisit_continue(struct map *map)
{
	struct map_request *read;

	if (map->phase == PHASE_ADMIT) {
		run_parked(map);
		if (map->busy)
			return;
		list_splice_tail(&map->reads, &map->unvisited);
		list_splice_tail(&map->unvisited, &map->reads);
		list_splice_tail(&map->unvisited_displaced, &map->all_displaced);
		map->phase = PHASE_REVISIT;
	}
	if (map->phase != PHASE_REVISIT)
		return;
	displaced_revisit(map);
	while ((read = next_unvisited(map)))
		if (read->entry)
			run_parked_for_key(map, read->entry);
	if (!map->busy)
		map->phase = PHASE_NONE;
}

static void catch_up(struct map *map)
{
	run_unfinished(map);
	revisit_continue(map);
	run_parked(map);
	end_polling_read(map);
}

void revisit_all(struct map *map)
{
	map->phase = PHASE_ADMIT;
	catch_up(map);
}

/* It keeps the order that the operations would have kept with time enough. */
void finish_change(struct map *map)
{
	for_map_and_dead(each, map->owner) {
		fail_all(each, &each->puts);
		fail_all(each, &each->reads);
		if (each->busy)
			return;
		clear_continue(each);
		index_continue(each);
		floor_continue(each);
	}
	for_map_and_dead(each, map->owner)
		catch_up(each);
	for_map_and_dead(each, map->owner)
		if (each->expiring)
			timers_run(each);
}
