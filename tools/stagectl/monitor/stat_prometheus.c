/* stagectl stat --prometheus: the text exposition format. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "../describe.h"
#include "../text.h"
#include "counters.h"
#include "stat.h"

/* The records of one kind, each with the labels that tell it apart. */
struct series {
	const char *kind;
	struct member {
		const void *record;
		char *labels;
	} * members;
	size_t nr;
};

static char *label(const char *name, const char *raw)
{
	char *value = text_escape(raw, TEXT_LABEL), *pair = format("%s=\"%s\"", name, value);

	free(value);
	return pair;
}

/* Every series names its server, so that several servers' files can go to one collector. */
static char *labels_of(const struct sample *sample, char *own)
{
	char *server = label("server", sample->server.endpoint);

	return own ? join(server, ",", own) : server;
}

static void series_add(struct series *series, const void *record, char *labels)
{
	series->members = grow(series->members, series->nr, sizeof(*series->members));
	series->members[series->nr++] = (struct member){ record, labels };
}

static void series_free(struct series *series)
{
	for (size_t i = 0; i < series->nr; i++)
		free(series->members[i].labels);
	free(series->members);
}

static void print_family(FILE *out, const char *kind, const char *metric, const char *type,
			 const char *help)
{
	fprintf(out, "# HELP stage_%s_%s %s\n# TYPE stage_%s_%s %s\n", kind, metric, help, kind,
		metric, type);
}

static void print_seconds(FILE *out, uint64_t nanoseconds)
{
	fprintf(out, "%llu.%09llu", nanoseconds / STAGE_SEC, nanoseconds % STAGE_SEC);
}

static void print_counters(FILE *out, const struct series *series, const struct counter *counter)
{
	for (; counter->key && series->nr; counter++) {
		print_family(out, series->kind, counter->metric,
			     strstr(counter->metric, "_total") ? "counter" : "gauge",
			     counter->help);
		for (size_t i = 0; i < series->nr; i++) {
			uint64_t value = counter_value(counter, series->members[i].record);

			fprintf(out, "stage_%s_%s{%s} ", series->kind, counter->metric,
				series->members[i].labels);
			if (counter->is_time)
				print_seconds(out, value);
			else
				fprintf(out, "%" PRIu64, value);
			fputc('\n', out);
		}
	}
}

static void print_histogram(FILE *out, const char *metric, const char *labels,
			    const struct stage_wait_times *times)
{
	uint64_t count = 0;

	for (unsigned int i = 0; i < STAGE_WAIT_BUCKETS; i++) {
		count += times->buckets[i];
		fprintf(out, "stage_map_%s_bucket{%s,le=\"", metric, labels);
		if (i < STAGE_WAIT_BUCKETS - 1)
			print_seconds(out, wait_bucket_bound(i));
		else
			fputs("+Inf", out);
		fprintf(out, "\"} %" PRIu64 "\n", count);
	}
	fprintf(out, "stage_map_%s_sum{%s} ", metric, labels);
	print_seconds(out, times->total);
	fprintf(out, "\nstage_map_%s_count{%s} %" PRIu64 "\n", metric, labels, count);
}

static void print_map_extras(FILE *out, const struct sample *sample, const struct member *members)
{
	const struct stage_map_stats *maps = sample->maps;

	print_family(out, "map", "info", "gauge", "The map's device and state.");
	for (size_t i = 0; i < sample->nr_maps; i++) {
		char *device = label("device", maps[i].device);

		fprintf(out, "stage_map_info{%s,%s,state=\"%s\"} 1\n", members[i].labels, device,
			map_state_name(&maps[i]));
		free(device);
	}
	print_family(out, "map", "put_wait_seconds", "histogram", "How long parked puts waited.");
	for (size_t i = 0; i < sample->nr_maps; i++)
		print_histogram(out, "put_wait_seconds", members[i].labels, &maps[i].put_waits);
	print_family(out, "map", "read_wait_seconds", "histogram", "How long parked reads waited.");
	for (size_t i = 0; i < sample->nr_maps; i++)
		print_histogram(out, "read_wait_seconds", members[i].labels, &maps[i].read_waits);
}

static void print_server(FILE *out, const struct sample *sample)
{
	const struct stage_server_stats *server = &sample->server;
	struct series series = { "server" };

	series_add(&series, server, labels_of(sample, NULL));
	print_family(out, "server", "info", "gauge", "The server's process and event loop.");
	fprintf(out, "stage_server_info{%s,pid=\"%u\",io=\"%s\"} 1\n", series.members[0].labels,
		server->pid, io_name(server->io));
	print_counters(out, &series, server_counters);
	series_free(&series);
}

static char *process_labels(uint32_t pid, const char *host)
{
	char *labels = format("pid=\"%u\"", pid);

	return *host ? join(labels, ",", label("host", host)) : labels;
}

static void print_rings(FILE *out, const struct sample *sample)
{
	struct series series = { "ring" };

	for (size_t i = 0; i < sample->nr_rings; i++) {
		const struct stage_ring_stats *ring = &sample->rings[i];

		series_add(&series, ring,
			   labels_of(sample, join(format("ring=\"%u\"", ring->id), ",",
						  process_labels(ring->pid, ring->host))));
	}
	print_counters(out, &series, ring_counters);
	series_free(&series);
}

static void print_maps(FILE *out, const struct sample *sample)
{
	struct series series = { "map" };

	for (size_t i = 0; i < sample->nr_maps; i++)
		series_add(&series, &sample->maps[i],
			   labels_of(sample, label("map", sample->maps[i].name)));
	print_counters(out, &series, map_counters);
	if (series.nr)
		print_map_extras(out, sample, series.members);
	series_free(&series);
}

static void print_groups(FILE *out, const struct sample *sample)
{
	struct series series = { "group" };

	for (size_t i = 0; i < sample->nr_groups; i++) {
		const struct stage_group_stats *group = &sample->groups[i];
		char *own = join(label("map", group->map), ",", label("group", group->name));

		series_add(&series, group, labels_of(sample, own));
	}
	print_counters(out, &series, group_counters);
	series_free(&series);
}

static void print_quotas(FILE *out, const struct sample *sample)
{
	struct series series = { "quota" };

	for (size_t i = 0; i < sample->nr_quotas; i++)
		series_add(&series, &sample->quotas[i],
			   labels_of(sample, label("container", sample->quotas[i].container)));
	print_counters(out, &series, quota_counters);
	series_free(&series);
}

static void print_pools(FILE *out, const struct sample *sample)
{
	struct series series = { "pool" };

	for (size_t i = 0; i < sample->nr_pools; i++) {
		const struct stage_pool_stats *pool = &sample->pools[i];
		char *own =
			join(format("pool=\"%u\"", pool->id), ",", label("device", pool->device));

		series_add(&series, pool, labels_of(sample, own));
	}
	print_counters(out, &series, pool_counters);
	series_free(&series);
}

static void print_holders(FILE *out, const struct sample *sample)
{
	if (sample->nr_holders)
		print_family(out, "pool", "held_bytes", "gauge",
			     "What one map or one process holds.");
	for (size_t i = 0; i < sample->nr_holders; i++) {
		const struct stage_holder_stats *holder = &sample->holders[i];
		char *who = holder->map[0] ? label("map", holder->map) :
					     process_labels(holder->pid, holder->host);
		char *labels =
			labels_of(sample, join(format("pool=\"%u\"", holder->pool), ",", who));

		fprintf(out, "stage_pool_held_bytes{%s} %llu\n", labels,
			(unsigned long long)holder->bytes);
		free(labels);
	}
}

void stat_write_prometheus(FILE *out, const struct sample *sample)
{
	print_server(out, sample);
	print_rings(out, sample);
	print_maps(out, sample);
	print_groups(out, sample);
	print_pools(out, sample);
	print_quotas(out, sample);
	print_holders(out, sample);
}
