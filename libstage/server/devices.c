/* Devices, and placing maps on them. The CPU comes first, then GPUs by id, then other tasks'. */
#include <stdio.h>
#include <string.h>

#include "gpu/ordinal.h"
#include "server/devices.h"
#include "server/gpu/cards.h"

static int remember_tasks(struct server *server, const struct server_config *config)
{
	if (!config->nr_tasks)
		return 0;
	server->tasks = calloc(config->nr_tasks, sizeof(*server->tasks));
	if (!server->tasks)
		return fail_nomem();
	for (size_t i = 0; i < config->nr_tasks; i++)
		if (!stage_device_name_same_address_space(&config->tasks[i].name,
							  &server->own_name))
			server->tasks[server->nr_tasks++] = config->tasks[i];
	return 0;
}

int devices_init(struct server *server, const struct server_config *config)
{
	const struct stage_open_opts *opts = config->opts;
	stage_device_text name;
	int ret = stage_device_name_full(opts->job ?: "localhost", opts->replica, opts->task, "CPU",
					 0, name);

	ret = ret ?: stage_device_name_parse(name, &server->own_name);
	ret = ret ?: remember_tasks(server, config);
	ret = ret ?: stage_device_set_new(&server->devices);
	ret = ret   ?:
		      stage_device_set_add(server->devices,
					   STAGE_OPTS(stage_device_attrs, .name = name,
						      .memory = server->pool.limit, .local = 1,
						      .numa_node = -1, .cuda_ordinal = -1));
	return ret ?: gpus_init(server, opts->visible_devices);
}

void devices_destroy(struct server *server)
{
	gpus_destroy(server);
	stage_device_set_free(server->devices);
	free(server->tasks);
}

int devices_add_gpu(struct server *server, int id, int ordinal, const struct gpu_info *info)
{
	const struct stage_device_name *own = &server->own_name;
	stage_device_text name;
	struct stage_device_attrs attrs = {
		.size = sizeof(attrs),
		.name = name,
		.memory = info->memory,
		.local = 1,
		.numa_node = info->numa_node,
		.cuda_ordinal = ordinal,
	};
	int ret = stage_device_name_full(own->job, own->replica, own->task, "GPU", id, name);

	server_assert_locked(server);
	memcpy(attrs.uuid, info->uuid, sizeof(attrs.uuid));
	ret = ret ?: stage_device_set_add(server->devices, &attrs);
	return ret < 0 ? ret : 0;
}

const char *devices_name(const struct server *server, uint32_t position)
{
	return stage_device_set_get(server->devices, (int)position)->name;
}

/* Of another task's devices, only the CPU is known without asking it. */
static int stat_task(const struct server *server, uint64_t index, struct stage_device_stats *stats)
{
	const struct cluster_task *task;

	if (index >= server->nr_tasks)
		return 0;
	task = &server->tasks[index];
	stats->priority = stage_device_set_type_priority(server->devices, "CPU");
	stats->numa_node = -1;
	stats->cuda_ordinal = -1;
	memcpy(stats->endpoint, task->endpoint, sizeof(task->endpoint));
	return stage_device_name_full(task->name.job, task->name.replica, task->name.task, "CPU", 0, stats->name) ?:
		       1;
}

int devices_stat(const struct server *server, uint64_t position, struct stage_device_stats *stats)
{
	uint64_t nr_own = stage_device_set_count(server->devices);
	const struct stage_device_attrs *attrs;

	if (position >= nr_own)
		return gpus_discover(server->gpus) ?: stat_task(server, position - nr_own, stats);
	attrs = stage_device_set_get(server->devices, (int)position);
	stats->priority = stage_device_set_type_priority(server->devices, attrs->type);
	stats->numa_node = attrs->numa_node;
	stats->cuda_ordinal = attrs->cuda_ordinal;
	stats->memory = attrs->memory;
	memcpy(stats->uuid, attrs->uuid, sizeof(stats->uuid));
	snprintf(stats->name, sizeof(stats->name), "%s", attrs->name);
	return 1;
}

/* A map lives in the server that was asked for it, so the caller has to ask the other task. */
static int check_own_task(const struct server *server, const struct stage_device_spec *spec,
			  const char *device)
{
	struct stage_device_name wanted = spec->name;

	wanted.type[0] = '\0';
	wanted.id = STAGE_DEVICE_ANY;
	if (stage_device_name_is_specification(&wanted, &server->own_name))
		return 0;
	for (size_t i = 0; i < server->nr_tasks; i++) {
		const struct cluster_task *task = &server->tasks[i];

		if (stage_device_name_is_specification(&wanted, &task->name))
			return fail(
				-ENODEV,
				"\"%s\" is a device of another task: open the map at the endpoint /job:%s/task:%d, which is %s",
				device, task->name.job, task->name.task, task->endpoint);
	}
	return 0;
}

static const uint8_t *recall_ordinal(const struct gpus *gpus, uint64_t tag)
{
	for (size_t i = 0; i < REMEMBERED_ORDINALS; i++)
		if (gpus->resolved[i].tag == tag)
			return gpus->resolved[i].uuid;
	return NULL;
}

static void remember_ordinal(struct gpus *gpus, uint64_t tag, const uint8_t *uuid)
{
	struct resolved_ordinal *slot = &gpus->resolved[gpus->nr_resolved % REMEMBERED_ORDINALS];

	if (recall_ordinal(gpus, tag))
		return;
	slot->tag = tag;
	memcpy(slot->uuid, uuid, sizeof(slot->uuid));
	gpus->nr_resolved++;
}

/* Spares a client that has not used CUDA from starting to, if its ordinal is known here. */
static int translate_ordinal(struct server *server, const struct conn *conn,
			     struct stage_device_spec *spec, struct stage_map_record *map)
{
	struct gpus *gpus = server->gpus;
	uint64_t tag = map->ordinal_tag;
	const uint8_t *uuid;

	if (tag && spec->by == STAGE_DEVICE_BY_UUID)
		remember_ordinal(gpus, tag, spec->uuid);
	if (!tag || spec->by != STAGE_DEVICE_BY_ORDINAL || conn_is_embedded(conn) ||
	    !gpus->nr_cards || tag == gpu_ordinal_tag(gpus->numbering, spec->cuda_ordinal))
		return 0;
	uuid = recall_ordinal(gpus, tag);
	if (!uuid)
		return fail(-EXDEV, "the server does not know which card the client calls cuda:%d",
			    spec->cuda_ordinal);
	spec->by = STAGE_DEVICE_BY_UUID;
	memcpy(spec->uuid, uuid, sizeof(spec->uuid));
	return stage_device_spec_print(spec, map->device);
}

/* Returns the winner's position. */
static int choose(struct server *server, const struct stage_map_record *map)
{
	const struct stage_place_opts opts = {
		.size = sizeof(opts),
		.job = server->own_name.job,
		.replica = server->own_name.replica,
		.task = server->own_name.task,
		.flags = map->flags & STAGE_MAP_SOFT_PLACEMENT ? STAGE_DEVICE_SOFT : 0,
	};
	const char *no_gpus = server->gpus->outcome.message;
	struct stage_placement placement;
	int ret = stage_device_place(server->devices, map->device, &opts, &placement, NULL, 0);

	if (ret == -ENODEV && no_gpus)
		error_set("%s; there is no GPU because %s", stage_last_error(), no_gpus);
	return ret ?: placement.winner;
}

int devices_place(const struct conn *conn, struct stage_map_record *map, struct gpu **gpup)
{
	struct server *server = conn->server;
	const struct stage_device_attrs *attrs;
	struct stage_device_spec spec;
	int ret = stage_device_spec_parse(map->device, &spec) ?:
			  check_own_task(server, &spec, map->device);

	server_assert_locked(server);
	if (!ret && strcmp(spec.name.type, "CPU") != 0)
		ret = gpus_discover(server->gpus) ?: translate_ordinal(server, conn, &spec, map);
	ret = ret ?: choose(server, map);
	if (ret < 0)
		return ret;
	attrs = stage_device_set_get(server->devices, ret);
	*gpup = ret ? &server->gpus->cards[ret - 1] : NULL;

	/* A description says where the map landed, however that was asked for. */
	memset(map->device, 0, sizeof(map->device));
	snprintf(map->device, sizeof(map->device), "%s", attrs->name);
	memcpy(map->uuid, attrs->uuid, sizeof(map->uuid));
	map->ordinal_tag = 0;
	map->flags &= ~STAGE_MAP_SOFT_PLACEMENT;
	return 0;
}
