/* A map as docs/semantics.md describes it: arrays and linear scans, and no code of the engine's. */
#pragma once

#include "core/util.h"

/* The caller stays within these, so no key has more parked puts than the engine queues. */
#define MODEL_FIELDS 4
#define MODEL_KEYS   64
#define MODEL_PARKED 24

enum verb {
	DO_PUT,
	DO_GET,
	DO_POP,
	DO_LEASE,
	DO_ACK,
	DO_NACK,
	DO_CANCEL,
	DO_CLEAR,
	DO_FINISH,
	DO_ABORT,
	DO_RESET,
	DO_REMOVE,
	NR_VERBS,
};

/* Stands for a tensor. The model looks only at @size. */
struct value {
	uint32_t size, pattern;
	uint32_t buffer; /* names the pool buffer that holds it; 0 for none */
};

struct op {
	enum verb verb;
	bool any_key, nowait;
	uint32_t id;
	uint32_t target; /* the id of the request to cancel, or of the lease to end */
	uint32_t fields;
	int64_t key;
	struct value values[MODEL_FIELDS];
};

/* The end of a request. @op has the key, fields and values that a read got. */
struct outcome {
	struct op op;
	int res;
	uint32_t deliveries;
};

struct model_key {
	int64_t key;
	uint32_t fields;
	uint32_t completed; /* when; 0 while incomplete */
	uint32_t lease, deliveries;
	struct value values[MODEL_FIELDS];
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
	NR_SIGHTS,
};

struct model {
	/* Set by the caller, who zeroes the rest. */
	uint32_t all_fields, writers;
	bool ordered;
	uint64_t capacity, memory_limit;

	struct model_key keys[MODEL_KEYS];
	struct op parked[MODEL_PARKED + 1]; /* oldest first */
	unsigned int nr_keys, nr_parked;
	uint32_t clock, finishes;
	int failure;
	int64_t auto_key;
	uint32_t passed, passes; /* the id of a put, and how often it was passed as the oldest */

	/* What the latest operation ended, itself included unless it is parked. */
	struct outcome outcomes[MODEL_PARKED + 1];
	unsigned int nr_outcomes;
	uint64_t sights[NR_SIGHTS];
};

struct model_totals {
	uint64_t slots, incomplete, leased, bytes, parked_puts, parked_reads;
};

void model_apply(struct model *model, const struct op *op);
struct model_totals model_totals(const struct model *model);
uint64_t values_bytes(const struct value *values, uint32_t fields);

static inline bool model_finished(const struct model *model)
{
	return model->finishes >= model->writers;
}
