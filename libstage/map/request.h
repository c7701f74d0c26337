/* What the engine's caller hands in: requests, values and callbacks. The calls are in map.h. */
#pragma once

#include <errno.h>
#include <stage/map.h>

#include "core/containers/slice.h"
#include "map/queues/fit_queue.h"
#include "map/queues/mask_queue.h"

struct map;
struct map_entry;

/* Who reads: 0 is the plain handle, and the groups of the description count from 1. */
#define MAP_PLAIN 0
/* The keys that were set aside. Only a map with max_deliveries has them. */
#define MAP_DEAD (STAGE_MAX_GROUPS + 1)

/* The error of a put or a read of a key below the floor. */
#define MAP_STALE (-ERANGE)
/* How a batch that only counts ends, when it could have taken keys. */
#define MAP_COUNTED (-EOVERFLOW)

/* The head of whatever the caller stores for one field. */
struct map_value {
	struct map_value *next; /* of a put's values */
	uint64_t nbytes;
};

enum map_op {
	MAP_PUT,
	MAP_GET,
	MAP_POP,
	MAP_LEASE,
	/* These three are submitted with @any_key. */
	MAP_LATEST, /* a get of the largest key, which must be at least @key */
	MAP_POP_MANY,
	MAP_LEASE_MANY,
	NR_MAP_OPS,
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

/*
 * An admitted put whose values are not yet where readers need them: on their way to a GPU, or still
 * on another host. Until it is admitted such a put parks, is demanded and is cancelled like any
 * other, so its values need be no more than placeholders of the right sizes.
 */
struct map_copy {
	struct map_entry *entry; /* NULL once its key has been dropped */
	uint64_t fields;
	struct hash_node by_key;
	uint8_t acked_by; /* the group whose ack brought it, or 0 */
};

/*
 * The terms of a read of several keys. Once they are met, the engine shows each key to
 * ops->gather(), and only then hands each to ops->deliver(). Both passes go in slices.
 */
struct map_batch {
	/* Set by the caller. 1 <= @min_count <= @count. */
	uint32_t count, min_count;
	uint64_t linger;
	bool only_counts;

	/* How many keys ops->gather() has accepted so far, and how many have been delivered. */
	uint32_t gathered, taken;

	/* Used by the engine. */
	struct map_request *read;
	uint64_t fields;      /* as the read was submitted */
	int too_few;	      /* the error that it gets instead of waiting, or 0 */
	uint64_t began;	      /* if it lingers */
	uint64_t first_token; /* its leases have consecutive tokens, so one request can ack them */
	struct list alike;    /* a ring of the parked batches that have the same terms */
	struct list by_terms; /* the oldest of each ring is on one of the map's two lists */
	uint64_t enough_at;   /* of that one: since when @min_count keys have been ready, or 0 */
};

struct map_request {
	struct list by_age; /* used by the engine */

	/* Set by the caller. */
	uint8_t op;
	bool any_key; /* the map picks @key, and sets it */
	bool nowait;
	bool in_order; /* of a put: it passes no parked put by being smaller */
	/* Of a read. Ignored by a map that has neither groups nor max_deliveries. */
	uint8_t group;
	/* These two are the engine's. Here they let a parked pop fit in four cache lines. */
	bool parked;
	uint8_t kind;
	int64_t key;
	/*
	 * For a lease, 0 is all that remains, and any other value makes it a pop that can be
	 * undone, to which the lease terms do not apply. A group's pop or lease takes all the
	 * group's fields, and its get must stay within them.
	 */
	uint64_t fields;
	union {
		struct {
			uint64_t bytes;
			struct map_value *values; /* in field order; NULL once the map has them */
			struct map_copy *copy;	  /* NULL unless the values need copying */
		};
		struct {
			struct list *holder;	 /* where a lease is to be listed */
			uint64_t token;		 /* set for ops->deliver() */
			struct map_batch *batch; /* of MAP_POP_MANY and MAP_LEASE_MANY */
		};
	};

	/* Used by the engine while the request is parked. */
	uint64_t arrival;
	struct map_entry *entry;
	struct list by_key;
	union {
		struct fit_node by_size;
		struct {
			union {
				struct mask_group *alike;
				struct rank_node *by_falling_key; /* of MAP_LATEST */
			};
			struct rank_node by_rank;
		};
	};
};

/* What undoing a pop needs besides its values. See map_receipt_of(). */
struct map_receipt {
	int64_t rank;	  /* the key's position; -1 if unknown, which is the front */
	uint64_t born;	  /* tells the tuple from others of its key; 0 if unknown */
	uint64_t missing; /* the fields that were popped and had no value */
	uint32_t deliveries;
	uint8_t group;
};

struct map_ops {
	/*
	 * Hands req->fields of @entry to a reader; see map_missing(). An error fails the read, and
	 * changes nothing. In a batch that has already taken keys, it ends the batch with those.
	 */
	int (*deliver)(struct map *map, struct map_request *req, const struct map_entry *entry);
	/* For a put with a copy, 0 means that it was admitted and that the copy may start. */
	void (*complete)(struct map *map, struct map_request *req, int res);
	void (*drop)(struct map *map, struct map_value *value);
	/*
	 * Checks and measures req->fields of the next key of a batch. An error fails the batch,
	 * with nothing taken. MAP_BATCH_FULL closes it without this key, and is not for the first.
	 */
	int (*gather)(struct map *map, struct map_request *req, const struct map_entry *entry);
	/*
	 * May do both passes of a batch at once, with fastpath_popped() on the @nr whole keys that
	 * follow each other from fastpath_first_whole() on. False if it has not. May be NULL.
	 */
	bool (*take_batch)(struct map *map, struct map_request *req, uint32_t nr);
};

#define MAP_BATCH_FULL 1

/* What all maps of a server share. Times are nanoseconds, above 0, on the caller's clock. */
struct map_env {
	const struct map_ops *ops;
	struct recycler *records;
	uint64_t last_token;
	struct slice *slice;
	/* Asks for a call of map_resume(), in a later slice. It may ask again before that. */
	void (*postpone)(struct map *map);

	/* The time. Only an option or a request that names a duration makes the engine ask. */
	uint64_t (*now)(struct map *map);
	/* Asks for a call of map_expire() at @due, in place of any later one. */
	void (*set_timer)(struct map *map, uint64_t due);
	/*
	 * Whether a pop of this finished map may yet be undone, as its reader has not seen it. The
	 * stream then ends for nobody, and the engine asks again on a timer. May be NULL.
	 */
	bool (*may_return)(struct map *map);
	/* See map_env_tick(). Each new key adds 1, so that no two are born at the same time. */
	uint64_t recently;
};

/* Call with each reading of the clock. Ages in maps with no timed option are as good as this. */
static inline void map_env_tick(struct map_env *env, uint64_t now)
{
	env->recently = max_u64(env->recently, now);
}
