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

static void print_rings(const struct sample *sample)
{
	struct table table;

	table_init(&table,
		   ">RING >PID >SQ >CQ >PARKED >SUBMITTED >COMPLETED >ERRORS >SLEEPS >WAKEUPS");
	for (size_t i = 0; i < sample->nr_rings; i++) {
		const struct stage_ring_stats *ring = &sample->rings[i];
		const uint64_t row[] = { ring->id,	  ring->pid,	ring->sq_depth,
					 ring->cq_depth,  ring->parked, ring->submitted,
					 ring->completed, ring->errors, ring->sleeps,
					 ring->wakeups };

		for (size_t column = 0; column < ARRAY_SIZE(row); column++)
			table_add_count(&table, row[column]);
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

static void print_holders(const struct sample *sample)
{
	struct table table;

	table_init(&table, ">POOL >HELD HOLDER");
	for (size_t i = 0; i < sample->nr_holders; i++) {
		const struct stage_holder_stats *holder = &sample->holders[i];

		table_add_count(&table, holder->pool);
		table_add_size(&table, holder->bytes);
		if (holder->map[0])
			table_add(&table, "map %s", holder->map);
		else
			table_add(&table, "process %u", holder->pid);
	}
	table_finish(&table, stdout);
}

int stat_print_tables(const struct sample *sample)
{
	const struct {
		size_t nr_rows;
		void (*print)(const struct sample *sample);
	} tables[] = {
		{ sample->nr_maps, print_contents },   { sample->nr_maps, print_traffic },
		{ sample->nr_rings, print_rings },     { sample->nr_pools, print_pools },
		{ sample->nr_holders, print_holders },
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
