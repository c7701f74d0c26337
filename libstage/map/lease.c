/*
 * Leases: a key stays in the map, hidden from readers, until its holder acks or nacks. Also the
 * undoing of a lease or a pop that never reached its reader.
 */
#include "map/internal.h"

static void lease_free(struct map *map, struct map_lease *lease)
{
	if (lease->rest)
		mask_group_leave(&map->ready, lease->rest);
	recycler_free(map->env->records, lease, sizeof(*lease));
}

int lease_grant(struct map *map, struct map_entry *entry, struct map_request *read)
{
	struct map_lease *lease = recycler_alloc(map->env->records, sizeof(*lease));
	uint64_t rest;
	int ret;

	if (!lease)
		return -ENOMEM;
	read->fields = read->fields ?: entry->fields;
	rest = entry->fields & ~read->fields;
	lease->rest = rest ? mask_group_join(&map->ready, rest) : NULL;
	read->token = ++map->env->last_token;
	ret = rest && !lease->rest ? -ENOMEM : map->env->ops->deliver(map, read, entry);
	if (ret) {
		lease_free(map, lease);
		return ret;
	}
	lease->map = map;
	lease->entry = entry;
	hash_add(&map->leases, &lease->by_token, read->token);
	list_add_tail(read->holder, &lease->by_holder);

	rank_queue_del(&mask_group_of(&map->ready, entry->fields)->queue, &entry->by_rank);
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
	lease_free(map, lease);
	return entry;
}

static void requeue_key(struct map *map, struct map_entry *entry)
{
	entry_set_state(map, entry, ENTRY_READY);
	rank_queue_add(&mask_group_of(&map->ready, entry->fields)->queue, &entry->by_rank, entry->by_rank.rank);
}

void map_ack(struct map_lease *lease)
{
	struct map *map = lease->map;
	struct map_entry *entry = lease->entry;
	struct mask_group *rest = lease->rest;

	map->counts.acks++;
	if (rest) {
		/* Swap the groups, so that end_lease() leaves the old one. */
		lease->rest = mask_group_of(&map->ready, entry->fields);
		entry_drop_fields(map, entry, entry->fields & ~group_mask(rest));
		entry->deliveries = 0;
		requeue_key(map, end_lease(map, lease));
	} else {
		entry_empty(map, end_lease(map, lease));
	}
	run_parked_for_key(map, entry);
	run_parked(map);
}

void map_nack(struct map_lease *lease)
{
	struct map *map = lease->map;
	struct map_entry *entry = end_lease(map, lease);

	map->counts.nacks++;
	requeue_key(map, entry);
	run_parked_for_key(map, entry);
	run_parked(map);
}

void map_undo_lease(struct map_lease *lease)
{
	lease->entry->deliveries--;
	lease->map->counts.done[MAP_LEASE]--;
	lease->map->counts.nacks--;
	map_nack(lease);
}

/*
 * A pop of some fields leaves the key ready with the others. Its rank tells it from a key that was
 * put anew, unless the rank is the key or has been forgotten.
 */
static bool is_rest_of(const struct map *map, const struct map_entry *entry,
		       const struct map_request *put, int64_t rank)
{
	if (entry->state != ENTRY_READY || entry->fields & put->fields)
		return false;
	return map->config.flags & STAGE_MAP_ORDERED || rank < 0 || entry->by_rank.rank < 0 ||
	       entry->by_rank.rank == rank;
}

int map_undo_pop(struct map *map, struct map_request *put, const struct map_receipt *receipt)
{
	int64_t rank = receipt->rank;
	struct mask_group *group;
	struct map_entry *entry;

	if (map->busy)
		return -EBUSY;
	entry = map_find(map, put->key) ?: entry_new(map, put->key);
	if (!entry)
		return -ENOMEM;
	/* The end of the stream has left these fields unreadable, and they would never leave. */
	if (map_finished(map) && entry->state == ENTRY_INCOMPLETE && !entry->nr_copies)
		entry_empty(map, entry);
	if (entry->state != ENTRY_ABSENT && !is_rest_of(map, entry, put, rank))
		return -EEXIST;
	group = mask_group_join(&map->ready, entry->fields | put->fields);
	if (!group) {
		entry_free_if_unused(map, entry);
		return -ENOMEM;
	}
	if (entry->state == ENTRY_READY) {
		rank = entry->by_rank.rank;
		rank_queue_del(&mask_group_of(&map->ready, entry->fields)->queue, &entry->by_rank);
		mask_group_leave(&map->ready, mask_group_of(&map->ready, entry->fields));
	}
	entry_store(map, entry, put);
	map->counts.bytes_put -= put->bytes;
	map->counts.done[MAP_POP] -= !!map->counts.done[MAP_POP];
	entry->by_rank.rank = map->config.flags & STAGE_MAP_ORDERED ? put->key : rank;
	requeue_key(map, entry);
	run_parked_for_key(map, entry);
	run_parked(map);
	return 0;
}

void lease_void(struct hash_node *node, void *arg)
{
	struct map *map = arg;

	slice_spend(map->env->slice, 1);
	end_lease(map, container_of(node, struct map_lease, by_token));
}
