/* The register of maps by name, and finishing the work that they postpone. */
#include "server/maps.h"
#include "core/map_options.h"
#include "server/gpu/gpu.h"
#include "server/quota.h"
#include "server/ring/complete.h"
#include <string.h>

/* The removal of a container. A server does one at a time. */
struct removal {
	struct server *server;
	struct chore chore;
	uint64_t cursor;
	struct late_reply *reply;
	char prefix[];
};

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
	named->server = server;
	if (map_init(&named->map, gpu ? &server->gpus->env : &server->env, &config)) {
		free(named);
		return fail_nomem();
	}
	server->gpus->nr_maps += !!gpu;
	named->gpu = gpu;
	named->quota = quota_of_map(server, desc->map.name);
	named->fastpath = !gpu && !named->quota && description_allows_fastpath(desc);
	named->may_miss = config.join_timeout || config.max_deliveries || config.nr_groups;
	named->desc = desc;
	named->refs = 1;
	named->epoch = ++server->last_epoch;
	named->created = server_now(server);
	named->entry_share = named->map.entry_size / config.nr_fields;
	named->id = id_table_add(&server->maps, named);
	hash_add(&server->maps_by_name, &named->by_name, hash_string(desc->map.name));
	list_init(&named->handles);
	list_init(&named->put_batches);
	chore_init(&named->chore);
	chore_init(&named->telling);
	*namedp = named;
	return 0;
}

static void stop_timer(struct named_map *named)
{
	if (named->timer.due)
		timer_del(&named->server->map_timers, &named->timer);
	named->timer.due = 0;
}

uint64_t maps_now(struct map *map)
{
	uint64_t now = server_now(to_named(map)->server);

	map_env_tick(map->env, now);
	return now;
}

void maps_set_timer(struct map *map, uint64_t due)
{
	struct named_map *named = to_named(map);

	stop_timer(named);
	named->timer.due = min_u64(due, INT64_MAX);
	server_add_timer(named->server, &named->server->map_timers, &named->timer);
}

void maps_expire(struct timer *timer)
{
	struct named_map *named = container_of(timer, struct named_map, timer);

	stop_timer(named);
	map_expire(&named->map);
}

int check_group(const struct named_map *named, unsigned int given, uint8_t *group)
{
	const struct stage_map_desc *config = &named->map.config;

	*group = given == STAGE_GROUP_DEAD ? MAP_DEAD : given;
	if (given == STAGE_GROUP_DEAD ? config->max_deliveries : given <= config->nr_groups)
		return 0;
	return fail(-EINVAL, "map \"%s\" has no group %u", named->desc->map.name, given);
}

void named_map_unref(struct named_map *named)
{
	server_assert_locked(named->server);
	if (--named->refs)
		return;
	stop_timer(named);
	map_destroy(&named->map);
	free(named->abort_message);
	free(named->dead_writers);
	free(named->desc);
	free(named);
}

void maps_await(struct named_map *named, struct late_reply **slot, struct late_reply **replyp)
{
	if (!map_has_work(&named->map))
		return;
	/* Without memory, the completion only comes early. */
	if (!*replyp)
		*replyp = calloc(1, sizeof(**replyp));
	*slot = *replyp;
	if (*slot)
		(*slot)->nr_maps++;
}

int late_reply_result(struct late_reply *reply, struct request *req, int res)
{
	if (!reply)
		return res;
	reply->res = res;
	request_offload(req, &reply->req);
	return OP_HANDLED;
}

static void end_await(struct late_reply **slot)
{
	struct late_reply *reply = *slot;

	*slot = NULL;
	if (!reply || --reply->nr_maps)
		return;
	if (reply->req)
		request_finish_offloaded(reply->req, reply->res);
	free(reply);
}

static void resume(struct chore *chore)
{
	struct named_map *named = container_of(chore, struct named_map, chore);

	map_resume(&named->map);
	if (!map_has_work(&named->map)) {
		end_await(&named->cleared);
		end_await(&named->removed);
	}
	named_map_unref(named);
}

void maps_postpone(struct map *map)
{
	struct named_map *named = to_named(map);

	named->refs += !chore_is_due(&named->chore);
	chore_add(named->server, &named->chore, resume);
}

void maps_remove(struct named_map *named, struct late_reply **replyp)
{
	map_remove(&named->map);
	if (replyp)
		maps_await(named, &named->removed, replyp);
	named->server->gpus->nr_maps -= !!named->gpu;
	hash_del(&named->server->maps_by_name, &named->by_name);
	id_table_del(&named->server->maps, named->id);
	named->id = 0;
	named->server->map_has_changed = true;
	named_map_unref(named);
}

bool maps_removing(const struct server *server, const char *name)
{
	const struct removal *removal = server->removal;

	return removal && strncmp(name, removal->prefix, strlen(removal->prefix)) == 0;
}

static void remove_slice(struct chore *chore)
{
	struct removal *removal = container_of(chore, struct removal, chore);
	struct server *server = removal->server;
	struct named_map *named;

	while ((named = id_table_next(&server->maps, &removal->cursor))) {
		if (maps_removing(server, named->desc->map.name)) {
			maps_remove(named, &removal->reply);
			removal->reply->res++;
		}
		if (!slice_step(&server->slice)) {
			chore_add(server, chore, remove_slice);
			return;
		}
	}
	if (!removal->reply->res)
		removal->reply->res = fail(-ENOENT, "there is no map in \"%s\"", removal->prefix);
	server->removal = NULL;
	end_await(&removal->reply);
	free(removal);
}

int maps_remove_container(struct request *req, const char *prefix)
{
	struct server *server = req->ring->server;
	size_t size = strlen(prefix) + 1;
	struct late_reply *reply;
	struct removal *removal;

	if (server->removal)
		return OP_AGAIN;
	removal = malloc(sizeof(*removal) + size);
	reply = malloc(sizeof(*reply));
	if (!removal || !reply) {
		free(removal);
		free(reply);
		return fail_nomem();
	}
	/* The search counts as a map, so that the reply waits for its end too. */
	*reply = (struct late_reply){ .nr_maps = 1 };
	request_offload(req, &reply->req);
	*removal = (struct removal){ server, .reply = reply };
	memcpy(removal->prefix, prefix, size);
	chore_init(&removal->chore);
	server->removal = removal;
	remove_slice(&removal->chore);
	return OP_HANDLED;
}
