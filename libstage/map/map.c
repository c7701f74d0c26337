/* A map as a whole: running parked requests after a change, and the operations on all keys. */
#include "map/internal.h"

void map_init(struct map *map, struct map_env *env, const struct stage_map_desc *config)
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
	for (int kind = 0; kind < NR_PUT_KINDS; kind++)
		fit_queue_init(&map->queued[kind]);
}

void map_destroy(struct map *map)
{
	hash_destroy(&map->entries);
	hash_destroy(&map->leases);
	mask_queue_destroy(&map->ready);
	mask_queue_destroy(&map->any_reads);
}

void run_parked_for_key(struct map *map, struct map_entry *entry)
{
	while (map->counts.parked_reads) {
		reads_serve(map, entry);
		if (list_empty(&entry->readers) || entry_has_slot(entry))
			break;
		if (!list_empty(&entry->puts)) {
			put_force(map, list_first(&entry->puts, struct map_request, by_key));
			continue;
		}
		/* Wait for the parked puts first: one with an automatic key may bring this key. */
		if (unlikely(map_finished(map)) && !map->counts.parked_puts)
			reads_end_key(map, entry);
		break;
	}
	entry_free_if_unused(map, entry);
}

void run_parked_slowly(struct map *map)
{
	struct map_request *put;

	while ((put = put_next_due(map))) {
		struct map_entry *entry = put_force(map, put);

		if (entry)
			run_parked_for_key(map, entry);
	}
	if (unlikely(map_finished(map)))
		reads_end_any(map);
}

static void fail_parked(struct map *map, struct map_request *req, int res)
{
	struct map_entry *entry = req->entry;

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

static void drop_key(struct hash_node *node, void *map)
{
	struct map_entry *entry = container_of(node, struct map_entry, by_key);

	entry_empty(map, entry);
	entry_free_if_unused(map, entry);
}

static void drop_keys(struct map *map)
{
	struct map_copy *copy;

	list_for_each(copy, &map->copies, link)
		copy->entry = NULL;
	list_init(&map->copies);
	leases_void(map);
	hash_walk(&map->entries, drop_key, map);
}

/* Revisits every parked read. Each step may end several reads, hence the second list. */
static void run_parked_reads(struct map *map)
{
	struct map_request *read;
	struct list unvisited;

	list_init(&unvisited);
	list_add_tail(&map->reads, &unvisited);
	list_del(&map->reads);
	while ((read = list_first(&unvisited, struct map_request, by_age))) {
		list_del(&read->by_age);
		list_add_tail(&map->reads, &read->by_age);
		if (read->entry)
			run_parked_for_key(map, read->entry);
	}
}

void map_clear(struct map *map)
{
	bool hid_keys = map->leases.count || map->counts.arriving;

	drop_keys(map);
	run_parked(map);
	/* Readers of leased or arriving keys now create demand, or fail on a finished map. */
	if (hid_keys) {
		run_parked_reads(map);
		run_parked(map);
	}
}

void map_finish(struct map *map)
{
	if (map_finished(map) || ++map->finished_writers < map->config.writers)
		return;
	run_parked(map);
	run_parked_reads(map);
}

static void fail_all(struct map *map, int res)
{
	struct map_request *req;

	map->failure = res;
	while ((req = list_first(&map->puts, struct map_request, by_age)))
		fail_parked(map, req, res);
	while ((req = list_first(&map->reads, struct map_request, by_age)))
		fail_parked(map, req, res);
}

void map_abort(struct map *map)
{
	fail_all(map, -ECONNABORTED);
}

void map_reset(struct map *map)
{
	map->failure = 0;
	map->finished_writers = 0;
	map_clear(map);
}

void map_remove(struct map *map)
{
	fail_all(map, -EIDRM);
	drop_keys(map);
}
