/* The server's own devices, and placing maps on them. */
#include <stdio.h>
#include <string.h>

#include "server/state.h"

int devices_init(struct server *server, const struct stage_open_opts *opts)
{
	stage_device_text name;
	int ret = stage_device_name_full(opts->job ?: "localhost", opts->replica, opts->task, "CPU",
					 0, name);

	ret = ret ?: stage_device_name_parse(name, &server->own_name);
	ret = ret ?: stage_device_set_new(&server->devices);
	ret = ret   ?:
		      stage_device_set_add(server->devices,
					   STAGE_OPTS(stage_device_attrs, .name = name,
						      .memory = server->pool.limit, .local = 1,
						      .numa_node = -1, .cuda_ordinal = -1));
	return ret;
}

void devices_destroy(struct server *server)
{
	stage_device_set_free(server->devices);
}

const char *devices_cpu_name(const struct server *server)
{
	return stage_device_set_get(server->devices, 0)->name;
}

int devices_place(struct server *server, struct stage_map_record *map)
{
	const struct stage_place_opts opts = {
		.size = sizeof(opts),
		.job = server->own_name.job,
		.replica = server->own_name.replica,
		.task = server->own_name.task,
		.flags = map->flags & STAGE_MAP_SOFT_PLACEMENT ? STAGE_DEVICE_SOFT : 0,
	};
	struct stage_placement placement;
	int ret = stage_device_place(server->devices, map->device, &opts, &placement, NULL, 0);

	if (ret)
		return ret;
	/* A description says where the map landed, however that was asked for. */
	memset(map->device, 0, sizeof(map->device));
	snprintf(map->device, sizeof(map->device), "%s",
		 stage_device_set_get(server->devices, placement.winner)->name);
	map->flags &= ~STAGE_MAP_SOFT_PLACEMENT;
	return 0;
}
