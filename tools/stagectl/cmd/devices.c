/* stagectl devices and resolve: what a server can place a map on, and where it would. */
#include <stdlib.h>
#include <string.h>

#include "../client.h"
#include "../describe.h"
#include "../monitor/sample.h"

static bool soft_placement;

static const struct option_def resolve_options[] = {
	{ "soft-placement", OPTION_FLAG, &soft_placement, NULL, "settle for another device" },
	{ NULL },
};

static void add_if_known(struct table *table, int number)
{
	table_give(table, number < 0 ? format("-") : format("%d", number));
}

/* Counts the server's own devices, which come before those of other tasks. */
static size_t count_own(const struct sample *sample)
{
	size_t nr = 0;

	while (nr < sample->nr_devices && !sample->devices[nr].endpoint[0])
		nr++;
	return nr;
}

static int show_devices(const struct sample *sample)
{
	bool in_cluster = count_own(sample) < sample->nr_devices;
	struct table table;

	table_init(&table, in_cluster ? "DEVICE >PRIORITY >MEMORY >NUMA >ID >CUDA UUID WHERE" :
					"DEVICE >PRIORITY >MEMORY >NUMA >ID >CUDA UUID");
	for (size_t i = 0; i < sample->nr_devices; i++) {
		const struct stage_device_stats *device = &sample->devices[i];
		struct stage_device_name name = STAGE_DEVICE_NAME_INIT;
		stage_device_text uuid = "-";

		stage_device_name_parse(device->name, &name);
		if (device->cuda_ordinal >= 0)
			stage_device_uuid_print(device->uuid, uuid);
		table_add(&table, "%s", device->name);
		table_add(&table, "%d", device->priority);
		if (device->endpoint[0])
			table_add(&table, "-");
		else
			table_add_size(&table, device->memory);
		add_if_known(&table, device->numa_node);
		add_if_known(&table, name.id);
		add_if_known(&table, device->cuda_ordinal);
		table_add(&table, "%s", uuid);
		if (in_cluster)
			table_add(&table, "%s", device->endpoint[0] ? device->endpoint : "local");
	}
	table_finish(&table, stdout);
	return STATUS_DONE;
}

static int devices(char **operands)
{
	return sample_show(SAMPLE_DEVICES, show_devices);
}

/* Every device bears the server's job, replica and task, so @name tells those. */
static int add_device(struct stage_device_set *set, const struct stage_device_stats *device,
		      struct stage_device_name *name)
{
	struct stage_device_attrs attrs = {
		.size = sizeof(attrs),
		.name = device->name,
		.memory = device->memory,
		.local = 1,
		.numa_node = device->numa_node,
		.cuda_ordinal = device->cuda_ordinal,
	};
	int ret = stage_device_name_parse(device->name, name);

	memcpy(attrs.uuid, device->uuid, sizeof(attrs.uuid));
	ret = ret ?: stage_device_set_prioritize_type(set, name->type, device->priority);
	return check(ret ?: stage_device_set_add(set, &attrs));
}

static void print_name(const char *label, const struct stage_device_name *name)
{
	stage_device_text text = "";

	stage_device_name_print(name, text);
	print_line(stdout, "%-9s %s", label, *text ? text : "/");
}

/* Called before placing, so that the merged name is seen even when nothing matches. */
static void print_merge(const struct stage_device_spec *spec,
			const struct stage_device_name *server)
{
	struct stage_device_name merged = spec->name;
	stage_device_text text = "";

	stage_device_spec_print(spec, text);
	print_line(stdout, "%-9s %s", "asked:", *text ? text : "/");
	print_name("server:", server);
	if (!stage_device_name_merge(&merged, server, 0))
		print_name("merged:", &merged);
}

static int place(const struct stage_device_set *set, const char *device,
		 const struct stage_device_name *server)
{
	const struct stage_place_opts opts = { sizeof(opts), server->job, server->replica,
					       server->task,
					       soft_placement ? STAGE_DEVICE_SOFT : 0 };
	int max = stage_device_set_count(set), *matches = must(calloc(max + 1, sizeof(*matches)));
	struct stage_placement placement;
	int status = check(stage_device_place(set, device, &opts, &placement, matches, max));

	if (!status) {
		if (placement.softened)
			print_name("softened:", &placement.pattern);
		for (int i = 0; i < placement.nr_matches; i++)
			print_line(stdout, "%-9s %s",
				   "match:", stage_device_set_get(set, matches[i])->name);
		print_line(stdout, "%-9s %s",
			   "winner:", stage_device_set_get(set, placement.winner)->name);
	}
	free(matches);
	return status;
}

/*
 * In cuda:N, N is the caller's ordinal, and the server may number the cards otherwise. A private
 * server tells how this process does. If it sees no card at all, @text is left alone.
 */
static int name_own_card(const struct stage_device_spec *spec, stage_device_text text)
{
	struct stage_device_spec card = { spec->name, STAGE_DEVICE_BY_UUID };
	struct sample own = { 0 };
	struct stage_ctx *ctx = NULL;
	int status = check(stage_open(NULL, NULL, &ctx) ?: sample_take(&own, ctx, SAMPLE_DEVICES));
	size_t i = 0;

	while (i < own.nr_devices && own.devices[i].cuda_ordinal != spec->cuda_ordinal)
		i++;
	if (i < own.nr_devices) {
		memcpy(card.uuid, own.devices[i].uuid, sizeof(card.uuid));
		status = check(stage_device_spec_print(&card, text));
		print_line(stdout, "%-9s %s", "card:", text);
	} else if (own.nr_devices > 1 && soft_placement) {
		snprintf(text, sizeof(stage_device_text), "cuda");
	} else if (own.nr_devices > 1) {
		status = failure("this process sees no card as cuda:%d", spec->cuda_ordinal);
	}
	sample_free(&own);
	stage_close(ctx);
	return status;
}

static int check_task(const struct sample *sample, const struct stage_device_spec *spec,
		      const struct stage_device_name *server)
{
	struct stage_device_name wanted = spec->name, other;

	wanted.type[0] = '\0';
	wanted.id = STAGE_DEVICE_ANY;
	if (stage_device_name_is_specification(&wanted, server))
		return STATUS_DONE;
	for (size_t i = count_own(sample); i < sample->nr_devices; i++)
		if (!stage_device_name_parse(sample->devices[i].name, &other) &&
		    stage_device_name_is_specification(&wanted, &other))
			return failure(
				"that is a device of another task: ask /job:%s/task:%d, which is %s",
				other.job, other.task, sample->devices[i].endpoint);
	return STATUS_DONE;
}

static int resolve_among(const struct sample *sample, const char *device,
			 const struct stage_device_spec *spec)
{
	struct stage_device_name server = STAGE_DEVICE_NAME_INIT;
	struct stage_device_set *set = NULL;
	stage_device_text card = "";
	int status = check(stage_device_set_new(&set));

	for (size_t i = 0; i < count_own(sample) && !status; i++)
		status = add_device(set, &sample->devices[i], &server);
	server.type[0] = '\0';
	server.id = STAGE_DEVICE_ANY;
	if (!status)
		print_merge(spec, &server);
	if (!status && spec->by == STAGE_DEVICE_BY_ORDINAL && count_own(sample) > 1 &&
	    !is_remote(client_endpoint()))
		status = name_own_card(spec, card);
	fflush(stdout);
	status = status ?: check_task(sample, spec, &server);
	status = status ?: place(set, *card ? card : device, &server);
	stage_device_set_free(set);
	return status;
}

static int resolve(char **operands)
{
	struct sample sample = { 0 };
	struct stage_device_spec spec;
	struct stage_ctx *ctx = NULL;
	unsigned int parts;
	int status = check(stage_device_spec_parse(operands[0], &spec)) ?: client_connect(&ctx);

	if (status)
		return status;
	/* List only the CPU unless a GPU or another task is meant: the rest starts CUDA. */
	parts = strcmp(spec.name.type, "CPU") == 0 && !spec.name.job[0] &&
				spec.name.task == STAGE_DEVICE_ANY ?
			SAMPLE_CPU :
			SAMPLE_DEVICES;
	status = check(sample_take(&sample, ctx, parts));
	status = status ?: resolve_among(&sample, operands[0], &spec);
	sample_free(&sample);
	return status;
}

const struct command devices_command = {
	.name = "devices",
	.summary = "list the devices that a server can keep maps on",
	.details = "ID is the N of GPU:N, and CUDA the card's ordinal in the server's process.\n"
		   "To answer, a server that has not yet looked for GPUs starts CUDA.\n",
	.options = { client_options },
	.run = devices,
};

const struct command resolve_command = {
	.name = "resolve",
	.operands = "DEVICE",
	.summary = "show where a map with that device would land, and why",
	.details = "DEVICE is such as cpu, cuda:1, GPU:0 or /job:worker/device:GPU:*.\n",
	.options = { client_options, resolve_options },
	.min_operands = 1,
	.max_operands = 1,
	.run = resolve,
};
