/* stagectl stat, for people. */
#include "../describe.h"
#include "stat.h"

static void print_contents(const struct sample *sample)
{
	struct table table;

	table_init(&table, "MAP >KEYS >PEAK >INCOMPLETE >LEASED >BYTES >PEAK >OVERSHOOTS STATE");
	for (size_t i = 0; i < sample->nr_maps; i++) {
		const struct stage_map_stats *map = &sample->maps[i];

		table_add(&table, "%s", map->name);
		table_add_keys(&table, map);
		table_add_count(&table, map->peak_keys);
		table_add_count(&table, map->incomplete_keys);
		table_add_count(&table, map->leased_keys);
		table_add_bytes(&table, map->bytes, map->memory_limit);
		table_add_size(&table, map->peak_bytes);
		table_add_count(&table, map->overshoots);
		table_add(&table, "%s", map_state_name(map));
	}
	table_finish(&table, stdout);
}

static void print_traffic(const struct sample *sample)
{
	struct table table;

	table_init(&table, "MAP >PUTS >GETS >POPS >LEASES >ACKS >NACKS >BLOCKED >STARVED >AGE");
	for (size_t i = 0; i < sample->nr_maps; i++) {
		const struct stage_map_stats *map = &sample->maps[i];

		table_add(&table, "%s", map->name);
		table_add_count(&table, map->puts);
		table_add_count(&table, map->gets);
		table_add_count(&table, map->pops);
		table_add_count(&table, map->leases);
		table_add_count(&table, map->acks);
		table_add_count(&table, map->nacks);
		table_add_time(&table, map->put_waits.stalled);
		table_add_time(&table, map->read_waits.stalled);
		table_add_time(&table, map->age);
	}
	table_finish(&table, stdout);
}

static void add_counts(struct table *table, const uint64_t *counts, size_t nr)
{
	for (size_t i = 0; i < nr; i++)
		table_add_count(table, counts[i]);
}

static void print_exits(const struct sample *sample)
{
	struct table table;

	table_init(&table, "MAP >TAKEN >DROPPED >BELOW >EXPIRED >OVERFLOWED >SET-ASIDE >CLEARED "
			   ">JOIN-TIMEOUTS >LEASE-TIMEOUTS");
	for (size_t i = 0; i < sample->nr_maps; i++) {
		const struct stage_map_stats *map = &sample->maps[i];
		const uint64_t row[] = { map->taken,   map->dropped,	   map->dropped_below,
					 map->expired, map->overflowed,	   map->set_aside,
					 map->cleared, map->join_timeouts, map->lease_timeouts };

		table_add(&table, "%s", map->name);
		add_counts(&table, row, ARRAY_SIZE(row));
	}
	table_finish(&table, stdout);
}

static void print_groups(const struct sample *sample)
{
	struct table table;

	table_init(&table, "MAP GROUP >INCOMPLETE >READY >LEASED >DELAYED >TAKEN >PARKED");
	for (size_t i = 0; i < sample->nr_groups; i++) {
		const struct stage_group_stats *group = &sample->groups[i];
		const uint64_t row[] = { group->incomplete_keys, group->ready_keys,
					 group->leased_keys,	 group->delayed_keys,
					 group->taken,		 group->parked_reads };

		table_add(&table, "%s", group->map);
		table_add(&table, "%s", group->name);
		add_counts(&table, row, ARRAY_SIZE(row));
	}
	table_finish(&table, stdout);
}

#define RING_HEADINGS ">RING >PID >SQ >CQ >PARKED >SUBMITTED >COMPLETED >ERRORS >SLEEPS >WAKEUPS"

static void print_rings(const struct sample *sample)
{
	bool with_hosts = false;
	struct table table;

	for (size_t i = 0; i < sample->nr_rings; i++)
		with_hosts |= sample->rings[i].host[0];
	table_init(&table, with_hosts ? RING_HEADINGS " HOST" : RING_HEADINGS);
	for (size_t i = 0; i < sample->nr_rings; i++) {
		const struct stage_ring_stats *ring = &sample->rings[i];
		const uint64_t row[] = { ring->id,	  ring->pid,	ring->sq_depth,
					 ring->cq_depth,  ring->parked, ring->submitted,
					 ring->completed, ring->errors, ring->sleeps,
					 ring->wakeups };

		add_counts(&table, row, ARRAY_SIZE(row));
		if (with_hosts)
			table_add(&table, "%s", ring->host[0] ? ring->host : "-");
	}
	table_finish(&table, stdout);
}

static void print_pools(const struct sample *sample)
{
	struct table table;

	table_init(&table,
		   ">POOL DEVICE >LIMIT >IN-USE >CACHED >PEAK >RESIDENT >BUFFERS >REFUSALS");
	for (size_t i = 0; i < sample->nr_pools; i++) {
		const struct stage_pool_stats *pool = &sample->pools[i];

		table_add_count(&table, pool->id);
		table_add(&table, "%s", device_short_name(pool->device));
		table_add_size(&table, pool->limit);
		table_add_size(&table, pool->in_use);
		table_add_size(&table, pool->cached);
		table_add_size(&table, pool->peak);
		table_add_size(&table, pool->resident);
		table_add_count(&table, pool->buffers);
		table_add_count(&table, pool->refusals);
	}
	table_finish(&table, stdout);
}

static void print_quotas(const struct sample *sample)
{
	struct table table;

	table_init(&table, "CONTAINER >QUOTA >IN-USE >REFUSALS");
	for (size_t i = 0; i < sample->nr_quotas; i++) {
		const struct stage_quota_stats *quota = &sample->quotas[i];

		table_add(&table, "%s", quota->container);
		table_add_size(&table, quota->limit);
		table_add_size(&table, quota->in_use);
		table_add_count(&table, quota->refusals);
	}
	table_finish(&table, stdout);
}

static void print_holders(const struct sample *sample)
{
	struct table table;

	table_init(&table, ">POOL >HELD HOLDER");
	for (size_t i = 0; i < sample->nr_holders; i++) {
		const struct stage_holder_stats *holder = &sample->holders[i];

		table_add_count(&table, holder->pool);
		table_add_size(&table, holder->bytes);
		table_give(&table, holder_text(holder));
	}
	table_finish(&table, stdout);
}

int stat_print_tables(const struct sample *sample)
{
	const struct {
		size_t nr_rows;
		void (*print)(const struct sample *sample);
	} tables[] = {
		{ sample->nr_maps, print_contents }, { sample->nr_maps, print_traffic },
		{ sample->nr_maps, print_exits },    { sample->nr_groups, print_groups },
		{ sample->nr_rings, print_rings },   { sample->nr_pools, print_pools },
		{ sample->nr_quotas, print_quotas }, { sample->nr_holders, print_holders },
	};

	print_server_line(stdout, &sample->server);
	for (size_t i = 0; i < ARRAY_SIZE(tables); i++) {
		if (!tables[i].nr_rows)
			continue;
		putchar('\n');
		tables[i].print(sample);
	}
	return STATUS_DONE;
}
