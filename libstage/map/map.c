/* A map as a whole: its life, and the operations on all its keys. */
#include "map/internal.h"

/* Gives each entry @size more bytes, and returns their offset. */
static uint16_t add_to_entries(struct map *map, size_t size)
{
	map->entry_size += size;
	return map->entry_size - size;
}

static void init_extras(struct map *map)
{
	const struct stage_map_desc *config = &map->config;

	if (config->join_timeout || config->max_deliveries)
		map->extras |= EXTRA_TERMS;
	if (config->ttl) {
		map->extras |= EXTRA_TTL;
		map->expiry_at = add_to_entries(map, sizeof(struct rank_node));
	}
	if (config->overflow) {
		map->extras |= EXTRA_OVERFLOW;
		map->victim_at = add_to_entries(map, sizeof(struct victim));
	}
	if (config->nr_groups) {
		map->extras |= EXTRA_GROUPS;
		map->offers_at = add_to_entries(
			map, sizeof(struct offers) + config->nr_groups * sizeof(struct offer));
	}
}

static void init(struct map *map, struct map *owner, struct map_env *env,
		 const struct stage_map_desc *config)
{
	struct list *lists[] = {
		&map->leases_by_age, &map->reads,	  &map->puts,
		&map->auto_puts,     &map->unvisited,	  &map->batches,
		&map->hurried,	     &map->all_displaced, &map->unvisited_displaced
	};

	*map = (struct map){ env, *config, low_bits(config->nr_fields) };
	map->entry_size = sizeof(struct map_entry) + config->nr_fields * sizeof(struct map_value *);
	map->owner = owner;
	map->timer_due = NEVER;
	map->floor = INT64_MIN;
	hash_init(&map->entries);
	hash_init(&map->leases);
	hash_init(&map->copies);
	hash_init(&map->displaced);
	mask_queue_init(&map->ready, map->all_fields, env->records);
	mask_queue_init(&map->any_reads, map->all_fields, env->records);
	for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
		list_init(lists[i]);
	for (int kind = 0; kind < NR_PUT_KINDS; kind++)
		fit_queue_init(&map->queued[kind]);
	init_extras(map);
}

static int init_dead(struct map *map)
{
	const struct stage_map_desc config = { sizeof(config), .nr_fields = map->config.nr_fields,
					       .writers = 1,
					       .lease_timeout = map->config.lease_timeout };

	map->dead = malloc(sizeof(*map->dead));
	if (!map->dead)
		return -ENOMEM;
	init(map->dead, map, map->env, &config);
	map->dead->extras = EXTRA_TERMS;
	return 0;
}

int map_init(struct map *map, struct map_env *env, const struct stage_map_desc *config)
{
	init(map, map, env, config);
	if (config->nr_groups) {
		map->groups = calloc(config->nr_groups, sizeof(*map->groups));
		if (!map->groups)
			return -ENOMEM;
	}
	for_each_group(id, map)
		map_group(map, id)->fields = config->groups[id - 1].fields ?: map->all_fields;
	if (config->max_deliveries && init_dead(map)) {
		free(map->groups);
		return -ENOMEM;
	}
	return 0;
}

void map_destroy(struct map *map)
{
	for_map_and_dead(each, map) {
		hash_destroy(&each->entries);
		hash_destroy(&each->leases);
		hash_destroy(&each->copies);
		hash_destroy(&each->displaced);
		mask_queue_destroy(&each->ready);
		mask_queue_destroy(&each->any_reads);
	}
	free(map->dead);
	free(map->groups);
}

static void set_failure(struct map *map, int failure)
{
	for_map_and_dead(each, map)
		each->failure = failure;
}

void map_resume(struct map *map)
{
	if (map->frozen)
		return;
	for_map_and_dead(each, map)
		each->busy = false;
	finish_change(map);
	if (!map->busy && map->removed && map->failure != -EIDRM) {
		set_failure(map, -EIDRM);
		clear_begin(map);
		finish_change(map);
	}
	for_map_and_dead(each, map)
		if (!map->busy && !clear_free_dropped(each))
			map->env->postpone(map);
}

void map_clear(struct map *map)
{
	clear_begin(map);
	map_resume(map);
}

void map_finish(struct map *map)
{
	if (!map_finished(map) && ++map->finished_writers == map->config.writers)
		revisit_all(map);
}

void map_abort(struct map *map)
{
	set_failure(map, -ECONNABORTED);
	finish_change(map);
}

void map_reset(struct map *map)
{
	set_failure(map, 0);
	for_map_and_dead(each, map) {
		each->finished_writers = 0;
		each->floor = INT64_MIN;
		each->recheck_at = 0;
	}
	map_clear(map);
}

void map_remove(struct map *map)
{
	map->removed = true;
	if (may_step(map))
		map_resume(map);
}
