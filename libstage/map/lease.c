/*
 * Leases: a key stays in the map, hidden from readers, until its holder acks or nacks or its time
 * is over. A nack with a delay keeps the lease's record, without a token or a holder, as the timer.
 */
#include "map/internal.h"

static void set_due(struct map *map, struct map_lease *lease, uint64_t due)
{
	if (lease->by_due.rank)
		rank_queue_del(&map->lease_timers, &lease->by_due);
	rank_queue_add(&map->lease_timers, &lease->by_due, (int64_t)due);
	timer_at(map, due);
}

static void hide(struct map *map, unsigned int group, struct map_entry *entry,
		 struct map_lease *lease)
{
	if (group) {
		offer_set_state(map, group, entry, ENTRY_LEASED);
	} else {
		struct mask_group *alike = mask_group_of(&map->ready, entry->fields);

		rank_queue_del(&alike->queue, &entry->by_rank);
		alike->hidden++;
		entry->state = ENTRY_LEASED;
	}
	if (lease->rest)
		lease->rest->hidden++;
	place_for(map, group, entry)->lease = lease;
	++*deliveries_for(map, group, entry);
}

/* A batch reserves all its tokens with the first, since other reads run between its slices. */
static uint64_t new_token(struct map *map, const struct map_request *read)
{
	struct map_batch *batch;

	if (likely(read->op != MAP_LEASE_MANY))
		return ++map->env->last_token;
	batch = read->batch;
	if (!batch->taken) {
		batch->first_token = map->env->last_token + 1;
		map->env->last_token += batch->gathered;
	}
	return batch->first_token + batch->taken;
}

int lease_grant(struct map *map, struct map_entry *entry, struct map_request *read)
{
	struct map_lease *lease = recycler_alloc(map->env->records, sizeof(*lease));
	unsigned int group = group_of(map, read);
	uint64_t rest;
	int ret;

	if (!lease)
		return -ENOMEM;
	lease->as_pop = read->fields;
	read->fields = group ? fields_for(map, group) : read->fields ?: entry->fields;
	rest = group ? 0 : entry->fields & ~read->fields;
	lease->rest = rest ? mask_group_join(&map->ready, rest) : NULL;
	read->token = new_token(map, read);
	ret = rest && !lease->rest ? -ENOMEM : deliver(map, read, entry);
	if (ret) {
		if (lease->rest)
			mask_group_leave(&map->ready, lease->rest);
		recycler_free(map->env->records, lease, sizeof(*lease));
		return ret;
	}
	lease->map = map;
	lease->entry = entry;
	lease->holder = read->holder;
	lease->group = map == map->owner ? group : MAP_DEAD;
	lease->delayed = false;
	lease->by_due.rank = 0;
	hash_add(&map->leases, &lease->by_token, read->token);
	list_add_tail(read->holder, &lease->by_holder);
	list_add_tail(&map->leases_by_age, &lease->by_age);
	hide(map, group, entry, lease);
	if (unlikely(map->config.lease_timeout))
		map_renew(lease);
	lease->granted = map->env->recently;
	return 0;
}

void map_renew(struct map_lease *lease)
{
	struct map *map = lease->map;
	uint64_t now;

	if (!map->config.lease_timeout || lease->as_pop)
		return;
	now = map_now(map);
	map_env_tick(map->env, now);
	set_due(map, lease, time_after(now, map->config.lease_timeout));
}

struct map_lease *map_find_lease(const struct map *map, uint64_t token)
{
	struct hash_node *node = hash_find(&map->leases, token);
	struct map_lease *lease;

	if (!node && map->dead)
		node = hash_find(&map->dead->leases, token);
	lease = node ? container_of(node, struct map_lease, by_token) : NULL;
	return lease && !lease->delayed ? lease : NULL;
}

static void count_delayed(struct map *map, const struct map_lease *lease, uint64_t step)
{
	map->counts.delayed += step;
	if (map->groups)
		map_group(map, lease->group)->delayed += step;
}

void lease_end(struct map *map, struct map_lease *lease)
{
	unsigned int group = group_of(map, lease);

	hash_del(&map->leases, &lease->by_token);
	list_unlink(&lease->by_holder);
	list_unlink(&lease->by_age);
	if (unlikely(lease->by_due.rank))
		rank_queue_del(&map->lease_timers, &lease->by_due);
	if (unlikely(lease->delayed))
		count_delayed(map, lease, -1);
	if (!group)
		mask_group_of(&map->ready, lease->entry->fields)->hidden--;
	if (lease->rest) {
		lease->rest->hidden--;
		mask_group_leave(&map->ready, lease->rest);
	}
	place_for(map, group, lease->entry)->lease = NULL;
	recycler_free(map->env->records, lease, sizeof(*lease));
}

/* Visits the groups, or else MAP_PLAIN, from which a live key is hidden. */
#define for_each_lessee(id, map, entry)                                                 \
	for_each_bit(id, (map)->groups ? (uint64_t)offers_of(map, entry)->leased << 1 : \
					 (entry)->state == ENTRY_LEASED)

/* In these two, a lease is NULL if a clear that is under way has voided it. */
void leases_void(struct map *map, struct map_entry *entry)
{
	for_each_lessee(id, map, entry)
		if (place_for(map, id, entry)->lease)
			lease_end(map, place_for(map, id, entry)->lease);
}

bool entry_is_held(const struct map *map, const struct map_entry *entry)
{
	for_each_lessee(id, map, entry) {
		const struct map_lease *lease = place_for(map, id, entry)->lease;

		if (lease && !lease->delayed)
			return true;
	}
	return false;
}

/* The last step of ending a lease, which may have been holding off its key's ttl. */
static __hot_inline void run_after_lease(struct map *map, struct map_entry *entry)
{
	if (unlikely(map->config.ttl) && entry->state != ENTRY_ABSENT &&
	    !(entry->queues & IN_EXPIRIES) && !entry_is_held(map, entry))
		entry_drop(map, entry, MAP_EXPIRED);
	run_parked_for_key(map, entry);
	run_parked(map);
}

static void ack_part(struct map *map, struct map_lease *lease)
{
	struct map_entry *entry = lease->entry;
	struct mask_group *alike = mask_group_of(&map->ready, entry->fields), *rest = lease->rest;

	rest->users++;
	lease_end(map, lease);
	mask_group_leave(&map->ready, alike);
	entry_drop_fields(map, entry, entry->fields & ~group_mask(rest));
	entry->deliveries = 0;
	entry_requeue(map, MAP_PLAIN, entry);
	map->counts.partial_takes++;
}

void map_ack(struct map_lease *lease)
{
	struct map *map = lease->map;
	struct map_entry *entry = lease->entry;
	unsigned int group = group_of(map, lease);

	map->counts.acks++;
	if (lease->rest) {
		ack_part(map, lease);
	} else {
		lease_end(map, lease);
		if (group)
			group_take(map, group, entry);
		else
			entry_empty(map, entry);
	}
	run_after_lease(map, entry);
}

static int check_ack(const struct map *map, const struct map_entry *entry,
		     const struct map_request *put, uint64_t late)
{
	uint64_t limit = map->config.memory_limit;

	if (map->failure)
		return map->failure;
	if (!map->groups)
		return -EINVAL;
	if (put->fields & entry->fields & ~late)
		return -EEXIST;
	return limit && !late && put->bytes + entry->bytes > limit ? -E2BIG : 0;
}

void map_ack_with(struct map_lease *lease, struct map_request *put)
{
	struct map *map = lease->map;
	struct map_entry *entry = lease->entry;
	/* A key with missing fields counts as complete, so one late field means that all are. */
	uint64_t late = map_missing(entry, put->fields);
	int ret = check_ack(map, entry, put, late);
	struct map_value *unused = NULL;

	put->parked = false;
	put->key = entry_key(entry);
	if (ret) {
		request_complete(map, put, ret);
		return;
	}
	if (late) {
		unused = put->values;
		put->values = NULL;
		if (put->copy)
			*put->copy = (struct map_copy){ .fields = put->fields };
	} else {
		map->counts.overshoots += put->bytes > map_room(map);
		entry_store(map, entry, put);
		if (put->copy) {
			copy_begin(map, entry, put->copy, put->fields);
			put->copy->acked_by = lease->group;
			map_group(map, lease->group)->acks_in_flight++;
		}
		entry_update(map, entry);
	}
	/* The copy starts here, so its values have to last until now. */
	request_complete(map, put, 0);
	values_drop(map, unused);
	map_ack(lease);
}

static void offer_again(struct map *map, struct map_lease *lease)
{
	struct map_entry *entry = lease->entry;
	unsigned int group = group_of(map, lease);

	lease_end(map, lease);
	entry_requeue(map, group, entry);
}

static void hold_back(struct map *map, struct map_lease *lease, uint64_t delay)
{
	lease->delayed = true;
	count_delayed(map, lease, 1);
	list_del(&lease->by_holder);
	list_del(&lease->by_age);
	set_due(map, lease, time_after(map_now(map), delay));
}

/* Ends a lease that counts as a delivery and got no ack. */
static void give_back(struct map *map, struct map_lease *lease, uint64_t delay)
{
	struct map_entry *entry = lease->entry;
	uint32_t most = lease->as_pop ? 0 : map->config.max_deliveries;

	if (unlikely(most) && *deliveries_for(map, group_of(map, lease), entry) >= most &&
	    set_aside(map, entry))
		run_parked_slowly(map->dead);
	else if (delay && !lease->as_pop)
		hold_back(map, lease, delay);
	else
		offer_again(map, lease);
	run_after_lease(map, entry);
}

void map_nack_delayed(struct map_lease *lease, uint64_t delay)
{
	lease->map->counts.nacks++;
	give_back(lease->map, lease, delay);
}

void map_nack(struct map_lease *lease)
{
	map_nack_delayed(lease, 0);
}

void lease_expire(struct map *map, struct map_lease *lease)
{
	struct map_entry *entry = lease->entry;

	if (lease->delayed) {
		offer_again(map, lease);
		run_after_lease(map, entry);
	} else {
		map->counts.lease_timeouts++;
		give_back(map, lease, 0);
	}
}

void map_undo_lease(struct map_lease *lease)
{
	struct map *map = lease->map;
	struct map_entry *entry = lease->entry;

	--*deliveries_for(map, group_of(map, lease), entry);
	map->counts.done[MAP_LEASE]--;
	offer_again(map, lease);
	run_after_lease(map, entry);
}
