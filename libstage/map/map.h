/*
 * The map engine: a state machine with no system call, lock, clock or thread.
 *
 * The caller owns the requests and checks their fields and values. Each request that it submits
 * ends in exactly one call of ops->complete(), during that submission or a later call, and until
 * then is parked. The callbacks must not call into the engine, except for the calls that only look.
 *
 * No call does more than the caller's slice allows. A map that has work left calls env->postpone(),
 * and goes on in map_resume(). If that work could still end a request, the map is busy: the caller
 * may then only cancel or hurry requests, end leases and copies, run the timer and remove the map.
 * So the slices of one operation look like a single step to all who come after it.
 *
 * The caller supplies the time, and keeps one timer for each map: see struct map_env.
 */
#pragma once

#include "map/state.h"

/* How often the oldest parked put may be passed before newer keys queue behind it. */
#define MAP_MAX_PASSES 64
/* Demand still passes it. At this count it is admitted past the bounds: see count_pass(). */
#define MAP_STARVED (MAP_MAX_PASSES + 1024)
/* How many of one key's parked puts may be admitted. No more than these could all succeed. */
#define MAP_QUEUED_PER_KEY STAGE_MAX_FIELDS
/* How many keys of a batch the fast path stores or takes in one step of a slice. */
#define BULK_KEYS_PER_STEP 4

/* A key as a listing shows it. */
struct map_key_info {
	int64_t key;
	/* Of the group's offer, if one was named. Else a key is leased if any group holds it. */
	enum entry_state state;
	uint64_t fields; /* that have values */
	uint64_t bytes;
	uint64_t born;
	uint32_t deliveries;	       /* for the plain handle, the most of any group */
	const struct map_lease *lease; /* likewise the oldest; NULL unless leased or delayed */
	uint32_t untaken;	       /* a bit for each group that has yet to take it */
};

/* 0 or -ENOMEM. */
int map_init(struct map *map, struct map_env *env, const struct stage_map_desc *config);
/* Fails what is parked with -EIDRM, and drops all keys. Later puts and reads get -EIDRM too. */
void map_remove(struct map *map);
/* After map_remove(), and once no work is left and no copy is in flight. Stop its timer too. */
void map_destroy(struct map *map);
void map_resume(struct map *map);
/* Call once the time that env->set_timer() asked for has come. It sets the timer again. */
void map_expire(struct map *map);

/* Steps over the live keys in an append's way. Until this is true, the append has to wait. */
bool map_prepare_append(struct map *map);
void map_put(struct map *map, struct map_request *req);
/* Likewise, but past the bounds and the parked puts, so that it ends at once. */
void map_put_forced(struct map *map, struct map_request *req);
/*
 * Any op but MAP_PUT. The caller has checked req->group, and in a map with groups has refused a pop
 * or a lease through the plain handle. MAP_LATEST needs map_prepare_order() first.
 */
void map_read(struct map *map, struct map_request *req);
/* Whether the capacity keeps @put out. @entry is its key's, or NULL. */
bool map_put_lacks_slot(const struct map *map, const struct map_request *put,
			const struct map_entry *entry);
/* Ends a parked request with @res, or with 0 if it is a batch that has begun to take keys. */
void map_cancel(struct map *map, struct map_request *req, int res);
/* Admits a parked put past the bounds. The map is not busy. If the slice ends, it stays parked. */
void map_admit(struct map *map, struct map_request *put);
/*
 * For a parked batch whose deadline has come. It stops lingering, and takes what is ready or else
 * ends with @res. If the map is or becomes busy, that happens in a later call.
 */
void map_hurry(struct map *map, struct map_request *req, int res);
/*
 * For a batch that is ending with no keys, in the half of the map that it reads: how many it could
 * ask for, and whether those are all that a finished stream has to give.
 */
uint32_t map_count_batch(const struct map *map, const struct map_batch *batch, bool *is_all);
/* Call after fastpath_stored() in a map where batches wait. */
void map_serve_batches(struct map *map);

/* Keys become ready in the order in which their copies end. A failed copy undoes its put. */
void map_copy_done(struct map *map, struct map_copy *copy, bool ok);

/* Finds those of MAP_DEAD too. NULL if the token is unknown, or its lease has ended. */
struct map_lease *map_find_lease(const struct map *map, uint64_t token);
void map_ack(struct map_lease *lease);
/*
 * Adds the fields of @put to the leased key, past the bounds, and acks. The map has groups, and is
 * not busy. It completes @put at once, and after an error the lease is still open.
 */
void map_ack_with(struct map_lease *lease, struct map_request *put);
void map_nack(struct map_lease *lease);
/* Holds the key back for @delay, which may be 0. */
void map_nack_delayed(struct map_lease *lease, uint64_t delay);
/* Starts the lease_timeout anew, if there is one. */
void map_renew(struct map_lease *lease);
/* Like map_nack(), for a lease that never reached its reader, and so counts for nothing. */
void map_undo_lease(struct map_lease *lease);
/*
 * Undoes a pop, whatever the bounds and the stream's state. If the key has been put anew, the tuple
 * waits inside the map for it to leave. It takes the values of @put, and does not complete it.
 * -EBUSY while the map is, or -ENOMEM, and then @put keeps them. A batch is undone key by key.
 */
int map_undo_pop(struct map *map, struct map_request *put, const struct map_receipt *receipt);

/*
 * The order of the keys is worked out, in slices, when it is first needed. These two return 0 once
 * it is there, -EBUSY if the request has to come again, or -ENOMEM. After the first the map keeps
 * the order for good, and after the second for a few seconds.
 */
int map_prepare_order(struct map *map, unsigned int group);
int map_prepare_listing(struct map *map, unsigned int group);
/* Describes the lowest key from @from on. False if there is none. */
bool map_list(const struct map *map, unsigned int group, int64_t from, struct map_key_info *info);

/* These drop keys for all groups. @group only says whether they are those of MAP_DEAD. */
bool map_drop(struct map *map, unsigned int group, int64_t key);
/* After map_prepare_order(). Returns how many keys go, which may leave the map busy. */
uint64_t map_drop_below(struct map *map, unsigned int group, int64_t floor);

void map_clear(struct map *map);
void map_finish(struct map *map);
void map_abort(struct map *map);
void map_reset(struct map *map);

/*
 * The calls that only look
 */

/* Which of @fields have no value, after a join_timeout or in a key that was set aside. */
uint64_t map_missing(const struct map_entry *entry, uint64_t fields);
/* For ops->deliver(). Its @deliveries leaves out the one that is being made. */
struct map_receipt map_receipt_of(const struct map *map, const struct map_request *read,
				  const struct map_entry *entry);
/* Describes a live key. It needs no preparation. */
void map_describe(const struct map *map, unsigned int group, const struct map_entry *entry,
		  struct map_key_info *info);
/* Whether @key is complete. For a group: has the group's fields, and has yet to be taken by it. */
bool map_contains(const struct map *map, unsigned int group, int64_t key);
/* How many such keys there are. */
uint64_t map_nr_keys(const struct map *map, unsigned int group);

/* The map that holds the keys and counts that @group sees. */
static inline struct map *map_seen_by(const struct map *map, unsigned int group)
{
	return unlikely(map->dead) && group == MAP_DEAD ? map->dead : (struct map *)map;
}

/* @group counts from 1. */
static inline struct map_group *map_group(const struct map *map, unsigned int group)
{
	return &map->groups[group - 1];
}

/* How many keys have left because their readers took them. */
static inline uint64_t map_keys_taken(const struct map *map)
{
	uint64_t takes = map->counts.done[MAP_POP] + map->counts.acks;

	return takes - min_u64(takes, map->counts.partial_takes);
}

static inline const struct map_entry *map_oldest_incomplete(const struct map *map)
{
	struct rank_node *first = rank_queue_first(&map->incomplete);

	return first ? container_of(first, struct map_entry, by_rank) : NULL;
}

/* Whether env->postpone() has been called for work that a clear or a removal should wait for. */
static inline bool map_has_work(const struct map *map)
{
	return map->busy || map->dropping || (map->dead && map->dead->dropping);
}

static inline bool map_finished(const struct map *map)
{
	return map->finished_writers == map->config.writers;
}

/* The two bounds. A put fits if its bytes do and, should it complete its key, a slot is free. */
static inline bool map_has_slot(const struct map *map)
{
	/* A bound of 0, which is none, wraps around to the largest. */
	return map->counts.slots <= map->config.capacity - 1;
}

static inline uint64_t map_room(const struct map *map)
{
	uint64_t limit = map->config.memory_limit;

	return limit ? limit - min_u64(limit, map->counts.bytes) : UINT64_MAX;
}

/* Whether a put of a new key is likely to wait, with no reader to let it through. */
static inline bool map_is_backed_up(const struct map *map)
{
	return !map->counts.parked_reads && !map->nr_victims &&
	       (map->counts.parked_puts || !map_has_slot(map));
}

static __hot_inline struct hash_node **map_bucket(const struct map *map, int64_t key)
{
	return hash_bucket(&map->entries, key);
}

static inline struct map_entry *map_find_in(struct hash_node *const *bucket, int64_t key)
{
	struct hash_node *node = hash_match(*bucket, key);

	return node ? container_of(node, struct map_entry, by_key) : NULL;
}

static __hot_inline struct map_entry *map_find(const struct map *map, int64_t key)
{
	return map_find_in(map_bucket(map, key), key);
}
