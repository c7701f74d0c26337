/* What a map holds: its keys, leases, groups and counts. Only the engine writes to these. */
#pragma once

#include "map/queues/key_index.h"
#include "map/request.h"

/* The state of a key, and in a map with groups also that of its offer to each group. */
enum entry_state {
	ENTRY_ABSENT, /* only parked requests name the key */
	ENTRY_INCOMPLETE,
	/* Keys in the following states are complete. */
	ENTRY_ARRIVING, /* has all its fields, but one is still being copied */
	ENTRY_READY,
	ENTRY_LEASED, /* or held back by a nack; with groups, only offers are leased */
	/* The following are for offers only. */
	ENTRY_GATHERED, /* into a batch that is being served */
	ENTRY_TAKEN,
};

/* A key's place in a queue of ready keys. A leased key leaves the queue, and keeps its rank. */
union map_place {
	struct rank_node by_rank;
	struct map_lease *lease;
};

/* The options that need more keep it after @values: see extras.h. */
struct map_entry {
	struct hash_node by_key;
	uint64_t fields, bytes;
	uint8_t state;
	uint8_t nr_copies;
	bool unfinished; /* its parked requests have yet to be run */
	uint8_t queues;	 /* which of the options' queues it is in */
	union {
		uint32_t deliveries;
		uint32_t awaited; /* a bit for each group that has parked readers of the key */
	};
	struct list readers, puts; /* parked, oldest first */
	uint64_t born;		   /* when its first field was admitted */
	union {
		struct rank_node by_rank; /* while incomplete, in the map's queue of those */
		union map_place place;
	};
	struct map_entry *next_unfinished;
	struct map_value *values[];
};

struct map_lease {
	struct hash_node by_token;
	struct list by_holder, by_age;
	struct map *map; /* for a key that was set aside, map->owner is the caller's map */
	struct map_entry *entry;
	struct mask_group *rest; /* of the fields that an ack would leave, or NULL */
	struct list *holder;	 /* as in its request */
	uint64_t granted;
	uint8_t group;
	bool as_pop;
	bool delayed;		 /* it has ended in a nack, and only holds its key back */
	struct rank_node by_due; /* its rank is 0 if it has no timer */
};

/* The ways in which a key leaves unread. For the others, see map_keys_taken(). */
enum map_exit {
	MAP_DROPPED,
	MAP_BELOW_FLOOR,
	MAP_EXPIRED,
	MAP_OVERFLOWED,
	MAP_SET_ASIDE,
	MAP_CLEARED,
	NR_MAP_EXITS,
};

struct map_counts {
	/* @slots is what counts against the capacity. See also map_nr_keys(). */
	uint64_t slots, arriving, incomplete, bytes;
	uint64_t peak_slots, peak_bytes, overshoots;
	/* A batch or a read of the latest key counts only in @parked_reads. */
	uint64_t parked_puts, parked_bytes, parked_reads, parked_any_reads;
	/* A batch counts once as itself, and once for each key as a pop or a lease. */
	uint64_t done[NR_MAP_OPS], acks, nacks, bytes_put;

	uint64_t left[NR_MAP_EXITS];
	uint64_t partial_takes;	 /* pops and acks that left their key in the map */
	uint64_t joined_short;	 /* keys that counted as complete with fields missing */
	uint64_t lease_timeouts; /* which do not count as nacks */
	uint64_t delayed;	 /* keys that a nack holds back now; they are among map->leases */
	uint64_t displaced;	 /* tuples that wait to come back to a key that is in use */
};

struct map_group {
	uint64_t fields;
	/*
	 * The map's keys by the state of their offer to this group. ENTRY_INCOMPLETE waits for the
	 * group's fields, and ENTRY_TAKEN for other groups. ENTRY_LEASED includes @delayed.
	 */
	uint64_t keys[ENTRY_TAKEN + 1];
	uint64_t delayed, displaced;
	uint64_t taken; /* since the map was created */
	uint64_t parked_reads, parked_any_reads;
	uint64_t acks_in_flight; /* copies whose failure would offer a key to it again */
	struct rank_queue ready, any_reads, latest_reads;
};

/* How far a clear, a finish or a new floor has come. A finish begins at PHASE_ADMIT. */
enum map_phase {
	PHASE_NONE,
	PHASE_VOID_LEASES,
	PHASE_KEEP_PARKED, /* the entries that parked requests name move to the new table */
	PHASE_ADMIT,	   /* the parked puts that can go ahead do so */
	PHASE_REVISIT,	   /* each parked read looks at its key again */
	PHASE_INDEX,	   /* the keys are put in order */
	PHASE_FLOOR,	   /* those below the floor go, with their parked requests */
};

/* What a map needs beyond plain puts and reads. One that needs none runs none of their code. */
enum map_extra {
	EXTRA_GROUPS = 1 << 0,
	EXTRA_TTL = 1 << 1,
	EXTRA_OVERFLOW = 1 << 2,
	EXTRA_TERMS = 1 << 3, /* join_timeout or max_deliveries */
	/* These come and go. */
	EXTRA_INDEX = 1 << 4,
	EXTRA_ORDER = 1 << 5, /* it has had a floor or a read of the latest key */
	EXTRA_BATCHES = 1 << 6,
	EXTRA_DISPLACED = 1 << 7,
};

struct map {
	struct map_env *env;
	struct stage_map_desc config; /* the options, the groups and the number of fields */
	uint64_t all_fields;
	size_t entry_size;
	struct map_counts counts;
	unsigned int finished_writers;
	bool busy;
	uint8_t extras;
	bool frozen;	/* see image.h */
	int failure;	/* the error of every put and read, once aborted or removed */
	uint64_t clock; /* numbers arrivals and completions */

	struct hash entries;
	struct mask_queue ready;
	struct rank_queue incomplete; /* by age */
	struct hash leases;
	struct list leases_by_age; /* oldest first, and none that is delayed */
	struct hash copies;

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

	/* The keys that were set aside are a map of their own, which the caller never names. */
	struct map *dead;
	struct map *owner; /* of that map; any other owns itself */

	struct map_group *groups; /* config.nr_groups of them; see map_group() */
	/* Where the options' parts of an entry begin. */
	uint16_t expiry_at, victim_at, offers_at;

	uint64_t timer_due; /* what was last asked of env->set_timer(), or UINT64_MAX */
	bool expiring;	    /* timers are due, and have yet to be run */
	struct rank_queue expiries, lease_timers;
	uint64_t recheck_at, recheck_delay; /* when to ask env->may_return() again, or 0 */

	/* The keys that an overflow may drop. */
	struct rank_queue victims;
	uint64_t nr_victims, victim_bytes;
	struct map_request *overflowing; /* the parked put for which they are being dropped */

	struct key_index index;
	uint64_t index_until; /* when it is given up, if only listings have used it, or 0 */
	size_t index_cursor;
	bool index_failed; /* it lacks a key, for want of memory */
	bool index_stale;  /* likewise, and a request has been told so: the next one mends it */
	int64_t floor, floor_reached;
	struct rank_queue latest_reads;	  /* of the plain handle */
	struct rank_queue latest_falling; /* those of all handles, the highest key first */

	struct list batches;	    /* one for each set of terms */
	struct list hurried;	    /* those that have to end now */
	struct map_batch *serving;  /* the batch whose keys are being gathered or taken */
	bool taking;		    /* and which of the two */
	struct rank_queue gathered; /* its keys; with no batch, keys that have to go back */
	uint8_t gathered_for;	    /* the group */

	struct hash displaced; /* the first in line for each key */
	struct list all_displaced, unvisited_displaced;
};
