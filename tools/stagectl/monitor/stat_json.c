/* stagectl stat --json. */
#include "stat.h"

#ifdef HAVE_JANSSON
#include <jansson.h>
#include <stdlib.h>

#include "../describe.h"
#include "../text.h"
#include "counters.h"

static void set(json_t *object, const char *key, json_t *value)
{
	must(json_object_set_new(object, key, value) ? NULL : object);
}

static void append(json_t *array, json_t *value)
{
	must(json_array_append_new(array, value) ? NULL : array);
}

/* Jansson's integers are signed, and a bound may be any 64-bit value. */
static json_t *number(uint64_t value)
{
	return value > INT64_MAX ? json_real((double)value) : json_integer((json_int_t)value);
}

static json_t *text(const char *raw)
{
	char *valid = text_escape(raw, TEXT_UNICODE);
	json_t *string = json_string(valid);

	free(valid);
	return string;
}

static json_t *with_counters(json_t *object, const struct counter *counter, const void *record)
{
	for (; counter->key; counter++)
		set(object, counter->key, number(counter_value(counter, record)));
	return object;
}

static json_t *server_json(const struct stage_server_stats *server)
{
	return with_counters(json_pack("{so so ss so so}", "endpoint", text(server->endpoint),
				       "pid", number(server->pid), "io", io_name(server->io),
				       "version", number(server->version), "features",
				       number(server->features)),
			     server_counters, server);
}

static json_t *ring_json(const struct stage_ring_stats *ring)
{
	return with_counters(json_pack("{so so so}", "id", number(ring->id), "pid",
				       number(ring->pid), "host", text(ring->host)),
			     ring_counters, ring);
}

static json_t *waits_json(const struct stage_wait_times *times)
{
	json_t *buckets = json_array();
	uint64_t count = 0;

	for (unsigned int i = 0; i < STAGE_WAIT_BUCKETS; i++) {
		append(buckets, number(times->buckets[i]));
		count += times->buckets[i];
	}
	return json_pack("{so so so}", "count", number(count), "total_ns", number(times->total),
			 "buckets", buckets);
}

static json_t *lease_json(const struct sample *sample, const struct stage_map_stats *map)
{
	const struct stage_lease_stats *lease = &map->oldest_lease;
	const char *group = sample_group_name(sample, map->name, lease->group);

	if (!lease->age)
		return json_null();
	return json_pack("{sI so so so}", "key", (json_int_t)lease->key, "pid", number(lease->pid),
			 "host", text(lease->host), "group", text(group ?: ""));
}

static json_t *join_json(const struct stage_join_stats *join)
{
	json_t *missing;

	if (!join->age)
		return json_null();
	missing = json_array();
	for (uint64_t mask = join->missing; mask; mask &= mask - 1)
		append(missing, number(__builtin_ctzll(mask)));
	return json_pack("{sI so}", "key", (json_int_t)join->key, "missing", missing);
}

static json_t *groups_json(const struct sample *sample, const struct stage_map_stats *map)
{
	json_t *array = json_array();
	size_t nr;
	const struct stage_group_stats *groups = sample_groups_of(sample, map->name, &nr);

	for (size_t i = 0; i < nr; i++)
		append(array, with_counters(json_pack("{so}", "name", text(groups[i].name)),
					    group_counters, &groups[i]));
	return array;
}

static json_t *map_json(const struct sample *sample, const struct stage_map_stats *map)
{
	json_t *object =
		json_pack("{so so ss sb so}", "name", text(map->name), "device", text(map->device),
			  "state", map_state_name(map), "ordered", map->flags & STAGE_MAP_ORDERED,
			  "nr_fields", number(map->nr_fields));

	with_counters(object, map_counters, map);
	set(object, "put_waits", waits_json(&map->put_waits));
	set(object, "read_waits", waits_json(&map->read_waits));
	set(object, "oldest_lease", lease_json(sample, map));
	set(object, "oldest_incomplete", join_json(&map->oldest_incomplete));
	set(object, "groups", groups_json(sample, map));
	return object;
}

static json_t *holder_json(const struct stage_holder_stats *holder)
{
	if (holder->map[0])
		return json_pack("{so so}", "map", text(holder->map), "bytes",
				 number(holder->bytes));
	return json_pack("{so so so}", "pid", number(holder->pid), "host", text(holder->host),
			 "bytes", number(holder->bytes));
}

static json_t *quota_json(const struct stage_quota_stats *quota)
{
	return with_counters(json_pack("{so}", "container", text(quota->container)), quota_counters,
			     quota);
}

static json_t *pool_json(const struct sample *sample, const struct stage_pool_stats *pool)
{
	json_t *object = json_pack("{so so}", "id", number(pool->id), "device", text(pool->device));
	json_t *holders = json_array(), *quotas = json_array();

	for (size_t i = 0; i < sample->nr_holders; i++)
		if (sample->holders[i].pool == pool->id)
			append(holders, holder_json(&sample->holders[i]));
	set(with_counters(object, pool_counters, pool), "holders", holders);
	for (size_t i = 0; !pool->id && i < sample->nr_quotas; i++)
		append(quotas, quota_json(&sample->quotas[i]));
	set(object, "quotas", quotas);
	return object;
}

/* Escapes DEL, which Jansson leaves, so that no name can send controls to a terminal. */
static int print_chunk(const char *chunk, size_t len, void *unused)
{
	for (size_t i = 0; i < len; i++)
		if (chunk[i] == '\x7f')
			fputs("\\u007F", stdout);
		else
			putchar(chunk[i]);
	return 0;
}

int stat_print_json(const struct sample *sample, bool one_line)
{
	json_t *rings = json_array(), *maps = json_array(), *pools = json_array(), *all;

	for (size_t i = 0; i < sample->nr_rings; i++)
		append(rings, ring_json(&sample->rings[i]));
	for (size_t i = 0; i < sample->nr_maps; i++)
		append(maps, map_json(sample, &sample->maps[i]));
	for (size_t i = 0; i < sample->nr_pools; i++)
		append(pools, pool_json(sample, &sample->pools[i]));
	all = must(json_pack("{so so so so}", "server", server_json(&sample->server), "rings",
			     rings, "maps", maps, "pools", pools));
	json_dump_callback(all, print_chunk, NULL,
			   JSON_ENSURE_ASCII | (one_line ? JSON_COMPACT : JSON_INDENT(2)));
	putchar('\n');
	json_decref(all);
	return STATUS_DONE;
}
#else
int stat_print_json(const struct sample *sample, bool one_line)
{
	return built_without("--json", "Jansson", "libjansson-dev");
}
#endif
