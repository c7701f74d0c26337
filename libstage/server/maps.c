/* The register of maps by name. */
#include "server/maps.h"
#include "core/map_options.h"
#include "server/gpu/gpu.h"
#include <string.h>

struct named_map *maps_find(struct server *server, const char *name)
{
	struct hash_node *node;

	server_assert_locked(server);
	hash_for_each_match(node, &server->maps_by_name, hash_string(name)) {
		struct named_map *named = container_of(node, struct named_map, by_name);

		if (strcmp(named->desc->map.name, name) == 0)
			return named;
	}
	return NULL;
}

int maps_create(struct server *server, struct description *desc, struct gpu *gpu,
		struct named_map **namedp)
{
	const struct stage_map_desc config = options_decode(desc);
	struct named_map *named;

	if (server->maps.count == STAGE_MAX_MAPS)
		return fail(-E2BIG, "a server is limited to %d maps (STAGE_MAX_MAPS)",
			    STAGE_MAX_MAPS);
	named = id_table_reserve(&server->maps, 1) ? NULL : calloc(1, sizeof(*named));
	if (!named)
		return fail_nomem();
	map_init(&named->map, gpu ? &server->gpus->env : &server->env, &config);
	server->gpus->nr_maps += !!gpu;
	named->gpu = gpu;
	named->fastpath = !gpu && description_allows_fastpath(desc);
	named->server = server;
	named->desc = desc;
	named->refs = 1;
	named->created = server_now(server);
	named->entry_share = named->map.entry_size / config.nr_fields;
	named->id = id_table_add(&server->maps, named);
	hash_add(&server->maps_by_name, &named->by_name, hash_string(desc->map.name));
	list_init(&named->handles);
	*namedp = named;
	return 0;
}

void named_map_unref(struct named_map *named)
{
	server_assert_locked(named->server);
	if (--named->refs)
		return;
	map_destroy(&named->map);
	free(named->abort_message);
	free(named->dead_writers);
	free(named->desc);
	free(named);
}

void maps_remove(struct named_map *named)
{
	map_remove(&named->map);
	named->server->gpus->nr_maps -= !!named->gpu;
	hash_del(&named->server->maps_by_name, &named->by_name);
	id_table_del(&named->server->maps, named->id);
	named->id = 0;
	named_map_unref(named);
}

int maps_remove_all(struct server *server, const char *prefix)
{
	struct named_map *named;
	int nr = 0;

	for (uint64_t id = 0; (named = id_table_next(&server->maps, &id));) {
		if (strncmp(named->desc->map.name, prefix, strlen(prefix)) == 0) {
			maps_remove(named);
			nr++;
		}
	}
	return nr;
}
