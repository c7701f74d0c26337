/* A map as docs/semantics.md describes it: arrays and linear scans, and no code of the engine's. */
#pragma once

#include "core/util.h"

/* The caller stays within these, so no key has more parked puts than the engine queues. */
#define MODEL_FIELDS 4
#define MODEL_GROUPS 3
#define MODEL_KEYS   64
#define MODEL_PARKED 24
#define MODEL_BATCH  5

/* Handles: 0 is the plain one, the groups count from 1, and this one reads what was set aside. */
#define MODEL_DEAD (MODEL_GROUPS + 1)

enum verb {
	DO_PUT,
	/* Reads */
	DO_GET,
	DO_LATEST,
	DO_POP,
	DO_LEASE,
	DO_POP_MANY,
	DO_LEASE_MANY,
	/* The rest never wait. */
	DO_ACK,
	DO_NACK,
	DO_RENEW,
	DO_RETURN,
	DO_DROP,
	DO_DROP_BELOW,
	DO_CANCEL,
	DO_CLEAR,
	DO_FINISH,
	DO_ABORT,
	DO_RESET,
	DO_REMOVE,
	DO_WAIT, /* lets time pass, and has no outcome of its own */
	NR_VERBS,
};

/* Stands for a tensor. The model looks only at @size. */
struct value {
	uint32_t size, pattern;
	uint32_t buffer; /* names the pool buffer that holds it; 0 for none */
};

/* What a group, or the plain handle, has made of a key. */
struct offer {
	uint32_t rank; /* counts up as keys get the fields that the handle needs; 0 until then */
	uint32_t lease, deliveries;
	bool held_back, taken;
	uint64_t due; /* when the lease is void or the key no longer held back; 0 is never */
};

struct model_key {
	int64_t key;
	uint32_t fields, missing; /* @missing are among @fields */
	uint32_t serial;	  /* tells it from other tuples of the same key */
	uint64_t born;
	struct offer offers[1 + MODEL_GROUPS];
	struct value values[MODEL_FIELDS];
};

/* A key as one read saw it, with only the fields that were read. */
struct reading {
	struct model_key key;
	uint32_t handle;
	uint32_t lease; /* names the lease; 0 for a get or a pop */
};

struct op {
	enum verb verb;
	bool any_key, nowait;
	bool demands_nothing; /* a batch that does not wait, and that parked puts cannot make up */
	uint32_t id, handle;
	uint32_t target; /* the id of the request to cancel, or the name of a lease */
	uint32_t fields;
	int64_t key;
	struct value values[MODEL_FIELDS];
	uint32_t count, min_count;
	uint64_t time;		       /* a linger, a nack's delay, or how long to wait */
	uint64_t enough_at;	       /* since when a parked batch has had @min_count */
	const struct reading *reading; /* to return */
};

/* The end of a request. */
struct outcome {
	struct op op; /* with the key that an append got */
	int res;
	unsigned int nr_readings;
	struct reading readings[MODEL_BATCH];
};

/* States that are hard to reach, counted to show that a run did reach them. */
enum sight {
	SAW_OVERSHOOT,
	SAW_QUEUEING,
	SAW_LATE_EEXIST,
	SAW_LATE_E2BIG,
	SAW_NOWAIT_DEMAND,
	SAW_SKIPPED_AUTO_KEY,
	SAW_REDELIVERY,
	SAW_WAIT_AFTER_FINISH,
	SAW_EXPIRY,
	SAW_EXPIRY_AFTER_LEASE,
	SAW_OVERFLOW,
	SAW_SHORT_JOIN,
	SAW_LEASE_TIMEOUT,
	SAW_DELAY_END,
	SAW_SET_ASIDE,
	SAW_LINGER_END,
	SAW_LEASED_ALONE,
	SAW_REJOIN,
	SAW_DISPLACED,
	NR_SIGHTS,
};

struct model_options {
	uint32_t all_fields, writers, max_deliveries, nr_groups;
	uint32_t group_fields[1 + MODEL_GROUPS];
	bool ordered, drops_oldest;
	uint64_t capacity, memory_limit, ttl, join_timeout, lease_timeout;
};

struct model_map {
	struct model *model;
	struct model_options options;
	struct model_key keys[MODEL_KEYS];
	struct reading displaced[MODEL_KEYS]; /* on their way back, oldest first */
	struct op parked[MODEL_PARKED + 1];   /* oldest first */
	unsigned int nr_keys, nr_displaced, nr_parked;
	int64_t auto_key, floor;
	uint32_t passed, passes; /* the id of a put, and how often it was passed as the oldest */
};

struct model {
	struct model_map live, dead;
	uint64_t now;
	uint32_t clock, cleared_at, finishes;
	int failure;

	/* What the latest operation ended, itself included unless it is parked. */
	struct outcome outcomes[MODEL_PARKED + 1];
	unsigned int nr_outcomes;
	uint64_t sights[NR_SIGHTS];
};

struct model_totals {
	uint64_t slots, incomplete, leased, bytes, parked_puts, parked_reads;
};

void model_init(struct model *model, const struct model_options *options, uint64_t now);
void model_apply(struct model *model, const struct op *op);
/* When time alone will next change something, or UINT64_MAX. */
uint64_t model_next_due(const struct model *model);
struct model_totals model_totals(const struct model_map *m);
/* What stage_size() gives. */
uint64_t model_size(const struct model *model, uint32_t handle);
uint64_t values_bytes(const struct value *values, uint32_t fields);

static inline bool model_finished(const struct model *model)
{
	return model->finishes >= model->live.options.writers;
}

static inline bool is_read(enum verb verb)
{
	return verb >= DO_GET && verb <= DO_LEASE_MANY;
}

static inline bool is_batch(enum verb verb)
{
	return verb == DO_POP_MANY || verb == DO_LEASE_MANY;
}

static inline bool is_lease(enum verb verb)
{
	return verb == DO_LEASE || verb == DO_LEASE_MANY;
}

/* Which of a key's offers a handle sees. */
static inline uint32_t offer_index(uint32_t handle)
{
	return handle == MODEL_DEAD ? 0 : handle;
}

#define for_each_key(k, m) \
	for (typeof (&(m)->keys[0])(k) = (m)->keys; (k) < (m)->keys + (m)->nr_keys; (k)++)
#define for_each_parked(op, m)                                                                \
	for (typeof (&(m)->parked[0])(op) = (m)->parked; (op) < (m)->parked + (m)->nr_parked; \
	     (op)++)
