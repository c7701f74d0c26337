/* A map as a whole: running parked requests after a change, and the operations on all keys. */
#include "map/internal.h"

int map_init(struct map *map, struct map_env *env, const struct stage_map_desc *config)
{
	*map = (struct map){ env, *config, low_bits(config->nr_fields) };
	map->entry_size = sizeof(struct map_entry) + config->nr_fields * sizeof(struct map_value *);
	hash_init(&map->entries);
	hash_init(&map->leases);
	mask_queue_init(&map->ready, map->all_fields, env->records);
	mask_queue_init(&map->any_reads, map->all_fields, env->records);
	list_init(&map->copies);
	list_init(&map->reads);
	list_init(&map->puts);
	list_init(&map->auto_puts);
	list_init(&map->unvisited);
	for (int kind = 0; kind < NR_PUT_KINDS; kind++)
		fit_queue_init(&map->queued[kind]);
	list_init(&map->leases_by_age);
	map->owner = map;
	return 0;
}

void map_destroy(struct map *map)
{
	hash_destroy(&map->entries);
	hash_destroy(&map->leases);
	mask_queue_destroy(&map->ready);
	mask_queue_destroy(&map->any_reads);
}

static void serve_key(struct map *map, struct map_entry *entry)
{
	while (map->counts.parked_reads) {
		reads_serve(map, entry);
		if (list_empty(&entry->readers) || entry_has_slot(entry))
			return;
		if (list_empty(&entry->puts)) {
			/* Wait for the parked puts: one with an automatic key may bring this key.
			 */
			if (unlikely(map_finished(map)) && !map->counts.parked_puts)
				reads_end_key(map, entry);
			return;
		}
		if (!may_step(map))
			return;
		put_force(map, list_first(&entry->puts, struct map_request, by_key));
	}
}

static __cold void leave_unfinished(struct map *map, struct map_entry *entry)
{
	if (entry->unfinished)
		return;
	entry->unfinished = true;
	entry->next_unfinished = NULL;
	*(map->unfinished ? &map->last_unfinished->next_unfinished : &map->unfinished) = entry;
	map->last_unfinished = entry;
}

void run_parked_for_key(struct map *map, struct map_entry *entry)
{
	serve_key(map, entry);
	if (unlikely(map->busy))
		leave_unfinished(map, entry);
	else
		entry_free_if_unused(map, entry);
}

void run_parked_slowly(struct map *map)
{
	struct map_request *put;

	while (!map->busy && (put = put_next_due(map)) && may_step(map)) {
		struct map_entry *entry = put_force(map, put);

		if (entry)
			run_parked_for_key(map, entry);
	}
	if (unlikely(map_finished(map)) && !map->busy)
		reads_end_any(map);
}

static void fail_parked(struct map *map, struct map_request *req, int res)
{
	struct map_entry *entry = req->entry;

	if (unlikely(map->phase == PHASE_KEEP_PARKED) && entry)
		clear_keep(map, entry);
	if (req->op == MAP_PUT)
		put_unpark(map, req);
	else
		read_unpark(map, req);
	request_complete(map, req, res);
	if (entry)
		entry_free_if_unused(map, entry);
}

void map_cancel(struct map *map, struct map_request *req, int res)
{
	fail_parked(map, req, res);
	/* Other puts may have been queued behind @req. */
	run_parked(map);
}

void map_admit(struct map *map, struct map_request *put)
{
	struct map_entry *entry;

	if (put->any_key && !map_prepare_append(map))
		return;
	entry = put_force(map, put);
	if (entry)
		run_parked_for_key(map, entry);
	run_parked(map);
}

void map_copy_done(struct map *map, struct map_copy *copy, bool ok)
{
	struct map_entry *entry = copy->entry;

	map->counts.done[MAP_PUT] -= !ok;
	if (!entry)
		return;
	list_del(&copy->link);
	entry->nr_copies--;
	if (!ok)
		entry_drop_fields(map, entry, copy->fields);
	entry_update(map, entry);
	run_parked_for_key(map, entry);
	run_parked(map);
}

static void fail_all(struct map *map, struct list *parked)
{
	struct map_request *req;

	while ((req = list_first(parked, struct map_request, by_age)) && may_step(map))
		fail_parked(map, req, map->failure);
}

static void run_unfinished(struct map *map)
{
	struct map_entry *entry;

	while (!map->busy && (entry = map->unfinished)) {
		serve_key(map, entry);
		if (map->busy)
			return;
		map->unfinished = entry->next_unfinished;
		entry->unfinished = false;
		entry_free_if_unused(map, entry);
		may_step(map);
	}
}

/* Each visit may end several reads, hence the second list. */
static void revisit_reads(struct map *map)
{
	struct map_request *read;

	if (map->phase == PHASE_ADMIT) {
		run_parked(map);
		if (map->busy)
			return;
		list_splice_tail(&map->unvisited, &map->reads);
		map->phase = PHASE_REVISIT;
	}
	if (map->phase != PHASE_REVISIT)
		return;
	while ((read = next_unvisited(map)))
		if (read->entry)
			run_parked_for_key(map, read->entry);
	if (!map->busy)
		map->phase = PHASE_NONE;
}

/* Does all that is left, in the order that the operations would have kept with time enough. */
static void finish_change(struct map *map)
{
	if (map->failure) {
		fail_all(map, &map->puts);
		fail_all(map, &map->reads);
	}
	if (!map->busy)
		clear_continue(map);
	run_unfinished(map);
	revisit_reads(map);
	run_parked(map);
	end_polling_read(map);
}

void map_resume(struct map *map)
{
	map->busy = false;
	finish_change(map);
	if (!map->busy && map->removed && map->failure != -EIDRM) {
		map->failure = -EIDRM;
		clear_begin(map);
		finish_change(map);
	}
	if (!map->busy && !clear_free_dropped(map))
		map->env->postpone(map);
}

void map_clear(struct map *map)
{
	clear_begin(map);
	map_resume(map);
}

void map_finish(struct map *map)
{
	if (map_finished(map) || ++map->finished_writers < map->config.writers)
		return;
	map->phase = PHASE_ADMIT;
	finish_change(map);
}

void map_abort(struct map *map)
{
	map->failure = -ECONNABORTED;
	finish_change(map);
}

void map_reset(struct map *map)
{
	map->failure = 0;
	map->finished_writers = 0;
	map_clear(map);
}

void map_remove(struct map *map)
{
	map->removed = true;
	if (may_step(map))
		map_resume(map);
}
