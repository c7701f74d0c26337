/* Leases: a key stays in the map, hidden from readers, until its holder says what became of it. */
#include "map/internal.h"

int lease_grant(struct map *map, struct map_entry *entry, struct map_request *read)
{
	struct map_lease *lease = recycler_alloc(map->env->records, sizeof(*lease));
	int ret;

	if (!lease)
		return -ENOMEM;
	read->fields = entry->fields;
	read->token = ++map->env->last_token;
	ret = map->env->ops->deliver(map, read, entry);
	if (ret) {
		recycler_free(map->env->records, lease, sizeof(*lease));
		return ret;
	}
	lease->map = map;
	lease->entry = entry;
	hash_add(&map->leases, &lease->by_token, read->token);
	list_add_tail(read->holder, &lease->by_holder);

	rank_queue_del(&entry->group->queue, &entry->by_rank);
	entry->deliveries++;
	entry_set_state(map, entry, ENTRY_LEASED);
	return 0;
}

struct map_lease *map_find_lease(const struct map *map, uint64_t token)
{
	struct hash_node *node = hash_find(&map->leases, token);

	return node ? container_of(node, struct map_lease, by_token) : NULL;
}

static struct map_entry *end_lease(struct map *map, struct map_lease *lease)
{
	struct map_entry *entry = lease->entry;

	hash_del(&map->leases, &lease->by_token);
	list_del(&lease->by_holder);
	recycler_free(map->env->records, lease, sizeof(*lease));
	return entry;
}

void map_ack(struct map_lease *lease)
{
	struct map *map = lease->map;
	struct map_entry *entry = end_lease(map, lease);

	map->counts.acks++;
	entry_empty(map, entry);
	settle_key(map, entry);
	settle_map(map);
}

void map_nack(struct map_lease *lease)
{
	struct map *map = lease->map;
	struct map_entry *entry = end_lease(map, lease);

	map->counts.nacks++;
	entry_set_state(map, entry, ENTRY_READY);
	rank_queue_add(&entry->group->queue, &entry->by_rank, entry->by_rank.rank);
	settle_key(map, entry);
	settle_map(map);
}

static void void_lease(struct hash_node *node, void *map)
{
	end_lease(map, container_of(node, struct map_lease, by_token));
}

void leases_void(struct map *map)
{
	hash_walk(&map->leases, void_lease, map);
}
