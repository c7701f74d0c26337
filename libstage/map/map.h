/*
 * The map engine: a state machine with no system call, lock, clock or thread.
 *
 * The caller owns the requests and checks their fields and values. Each request that it submits
 * ends in exactly one call of ops->complete(), during that submission or a later call, and until
 * then is parked. The callbacks must not call into the engine.
 *
 * No call does more than the caller's slice allows. A map that has work left calls env->postpone(),
 * and goes on in map_resume(). If that work could still end a request, the map is busy: the caller
 * may then only cancel requests, end leases and copies, and remove the map. So the slices of one
 * operation look like a single step to all who come after it.
 */
#pragma once

#include <stage/map.h>

#include "core/containers/slice.h"
#include "map/fit_queue.h"
#include "map/mask_queue.h"

/* How often the oldest parked put may be passed before newer keys queue behind it. */
#define MAP_MAX_PASSES 64
/* Demand still passes it. At this count it is admitted past the bounds: see count_pass(). */
#define MAP_STARVED (MAP_MAX_PASSES + 1024)
/* How many of one key's parked puts may be admitted. No more than these could all succeed. */
#define MAP_QUEUED_PER_KEY STAGE_MAX_FIELDS

/* The head of whatever the caller stores for one field. */
struct map_value {
	struct map_value *next; /* of a put's values */
	uint64_t nbytes;
};

enum entry_state {
	ENTRY_ABSENT, /* only parked requests name the key */
	ENTRY_INCOMPLETE,
	/* Keys in the following states count against the capacity. */
	ENTRY_ARRIVING, /* has all its fields, but one is still being copied */
	ENTRY_READY,
	ENTRY_LEASED,
};

struct map_entry {
	struct hash_node by_key;
	uint64_t fields, bytes;
	uint8_t state;
	uint8_t nr_copies;
	bool unfinished; /* the slice ended before all its parked requests had been run */
	uint32_t deliveries;
	struct list readers, puts; /* parked, oldest first */
	/* Set while ready or leased. A leased key leaves the group's queue, and keeps its rank. */
	struct mask_group *group;
	struct rank_node by_rank;
	struct map_entry *next_unfinished;
	struct map_value *values[];
};

enum map_op {
	MAP_PUT,
	MAP_GET,
	MAP_POP,
	MAP_LEASE,
};

/* What a put would do to its key. */
enum put_kind {
	PUT_EXTENDS = 0,
	PUT_BEGINS = 1 << 0,
	PUT_COMPLETES = 1 << 1,
	PUT_WHOLE = PUT_BEGINS | PUT_COMPLETES,
	NR_PUT_KINDS,
	PUT_UNQUEUED = NR_PUT_KINDS, /* behind an older append, or behind many puts of its key */
};

/* An admitted put whose values are not yet where readers need them. */
struct map_copy {
	struct map_entry *entry; /* NULL once its key has been cleared */
	uint64_t fields;
	struct list link;
};

struct map_request {
	struct list by_age; /* used by the engine */

	/* Set by the caller. */
	uint8_t op;
	bool any_key; /* the map picks @key, and sets it */
	bool nowait;
	int64_t key;
	uint64_t fields; /* for a lease, 0 is all that remains */
	union {
		struct {
			uint64_t bytes;
			struct map_value *values; /* in field order; NULL once the map has them */
			struct map_copy *copy;	  /* NULL unless the values need copying */
		};
		struct {
			struct list *holder; /* where a lease is to be listed */
			uint64_t token;	     /* set for ops->deliver() */
		};
	};

	/* Used by the engine while the request is parked. */
	bool parked;
	uint8_t kind;
	uint64_t arrival;
	struct map_entry *entry;
	struct list by_key;
	union {
		struct fit_node by_size;
		struct {
			struct mask_group *group;
			struct rank_node by_rank;
		};
	};
};

struct map_lease {
	struct hash_node by_token;
	struct list by_holder;
	struct map *map;
	struct map_entry *entry;
	struct mask_group *rest; /* the group of the fields that an ack would leave, or NULL */
};

struct map_ops {
	/* Hands req->fields of @entry to a reader. An error fails the read, and changes nothing. */
	int (*deliver)(struct map *map, struct map_request *req, const struct map_entry *entry);
	/* For a put with a copy, 0 means that it was admitted and that the copy may start. */
	void (*complete)(struct map *map, struct map_request *req, int res);
	void (*drop)(struct map *map, struct map_value *value);
};

/* What all maps of a server share. */
struct map_env {
	const struct map_ops *ops;
	struct recycler *records;
	uint64_t last_token;
	struct slice *slice;
	/* Asks for a call of map_resume(), in a later slice. It may ask again before that. */
	void (*postpone)(struct map *map);
};

/* How far a clear or a finish has come. A finish begins at PHASE_ADMIT. */
enum map_phase {
	PHASE_NONE,
	PHASE_VOID_LEASES,
	PHASE_KEEP_PARKED, /* the entries that parked requests name move to the new table */
	PHASE_ADMIT,	   /* the parked puts that can go ahead do so */
	PHASE_REVISIT,	   /* each parked read looks at its key again */
};

struct map_counts {
	uint64_t slots, arriving, incomplete, bytes;
	uint64_t peak_slots, peak_bytes, overshoots;
	uint64_t parked_puts, parked_bytes, parked_reads, parked_any_reads;
	uint64_t done[MAP_LEASE + 1], acks, nacks, bytes_put;
};

struct map {
	struct map_env *env;
	struct stage_map_desc config; /* the options and the number of fields; no pointer is set */
	uint64_t all_fields;
	size_t entry_size;
	struct map_counts counts;
	unsigned int finished_writers;
	bool busy;
	int failure;	/* the error of every put and read, once aborted or removed */
	uint64_t clock; /* numbers arrivals and completions */

	struct hash entries;
	struct mask_queue ready;
	struct hash leases;
	struct list copies;

	struct list reads, puts; /* all that are parked, oldest first */
	struct mask_queue any_reads;
	struct fit_queue queued[NR_PUT_KINDS];
	unsigned int passes; /* how often the oldest parked put has been passed */
	int64_t passer;	     /* the key of a put that passed it */
	int64_t starved_key; /* of the last put that was admitted for starving, if @any_starved */
	bool any_starved;

	struct list auto_puts;
	int64_t auto_key;  /* the lowest that may be given out */
	int64_t auto_skip; /* keys from @auto_key up to here are known to be live */

	/* The work that is left. */
	struct map_entry *unfinished, *last_unfinished;
	enum map_phase phase;
	bool hid_keys;	       /* the clear found keys that were leased or arriving */
	bool removed;	       /* or is to be, once it is no longer busy */
	struct list unvisited; /* parked requests that the phase has yet to reach */
	size_t cursor;	       /* in the table that is being walked */
	bool dropping;	       /* @dropped has yet to be freed */
	struct hash dropped;   /* what @entries was before the last clear */
};

void map_init(struct map *map, struct map_env *env, const struct stage_map_desc *config);
/* Fails what is parked with -EIDRM, and drops all keys. Later puts and reads get -EIDRM too. */
void map_remove(struct map *map);
/* After map_remove(), and once no work is left and no copy is in flight. */
void map_destroy(struct map *map);
void map_resume(struct map *map);

/* Steps over the live keys in an append's way. Until this is true, the append has to wait. */
bool map_prepare_append(struct map *map);
void map_put(struct map *map, struct map_request *req);
void map_read(struct map *map, struct map_request *req);
/* Whether the capacity keeps @put out. @entry is its key's, or NULL. */
bool map_put_lacks_slot(const struct map *map, const struct map_request *put,
			const struct map_entry *entry);
/* Ends a parked request with @res. */
void map_cancel(struct map *map, struct map_request *req, int res);

/* Copies must end in the order of their admission. A failed copy undoes its put. */
void map_copy_done(struct map *map, struct map_copy *copy, bool ok);

/* NULL if the token is unknown, or its lease has ended. */
struct map_lease *map_find_lease(const struct map *map, uint64_t token);
void map_ack(struct map_lease *lease);
void map_nack(struct map_lease *lease);
/* Like map_nack(), for a lease that never reached its reader, and so counts for nothing. */
void map_undo_lease(struct map_lease *lease);
/*
 * Undoes a pop of a key that had @rank, whatever the bounds and the stream's state. It takes the
 * values of @put, and does not complete it. -EBUSY while the map is, -EEXIST while the key has been
 * put anew, or -ENOMEM.
 */
int map_undo_pop(struct map *map, struct map_request *put, int64_t rank);

void map_clear(struct map *map);
void map_finish(struct map *map);
void map_abort(struct map *map);
void map_reset(struct map *map);

static inline bool map_has_work(const struct map *map)
{
	return map->busy || map->dropping;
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
	return !map->counts.parked_reads && (map->counts.parked_puts || !map_has_slot(map));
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
