/* A run of random operations, on a real map and on the model. */
#pragma once

#include "map/model/model.h"
#include "support/dice.h"
#include "support/rig.h"

#define STEPS	  600
#define SLAB_SIZE 8192
#define KEPT	  4
#define TOKENS	  8
#define MAX_ERRNO 134

/*
 * The engine may add nanoseconds to a time, so each wait goes this far past the model's timer.
 * Durations are minutes, and random, so that no two timers come that close by chance.
 */
#define TIME_SLACK BIT(10)
#define TIME_UNIT  BIT(38)

struct kept {
	struct stage_tuple *tuple;
	struct reading reading;
	enum verb verb;
	bool can_return;
};

struct run {
	struct dice dice;
	struct stage_ctx *ctx;
	struct server *server; /* if it is in this process; only then does time pass */
	struct stage_ring *ring;
	struct stage_map *handles[MODEL_DEAD + 1];
	struct model model;
	/*
	 * This round's temper. Polite readers ask only for what is there, so puts can starve. Plain
	 * rounds keep to what the fast paths take.
	 */
	bool polite, plain;
	uint32_t nr_keys, auto_percent, upset_odds, floor_odds, max_size, large_odds;

	uint32_t last_id, abort_id;
	struct stage_buf *slab; /* that values are sliced from */
	uint32_t slab_id, slab_used;
	struct kept kept[KEPT];
	struct lease_token {
		uint32_t name, handle;
		uint64_t token;
	} leases[TOKENS];
	unsigned int nr_leases;

	struct op history[STEPS];
	unsigned int step;
	uint64_t results[NR_VERBS][MAX_ERRNO], sights[NR_SIGHTS];
};

extern const char *const verb_names[NR_VERBS];

#define AGREE(expected, seen)     \
	ASSERT_EQ(expected, seen) \
	log_run(run)

static inline uint8_t byte_at(const struct value *value, uint32_t index)
{
	return (value->pattern >> (index % 4 * 8)) + index / 4;
}

static inline struct kept *kept_of(const struct op *op)
{
	return container_of((struct reading *)op->reading, struct kept, reading);
}

/* choose.c */
struct model_options choose_round(struct run *run);
enum verb choose_verb(struct run *run);
struct op choose_op(struct run *run, enum verb verb);

/* submit.c */
void open_map(TH_CASE, struct run *run, const struct model_options *options);
void renew_slab(TH_CASE, struct run *run);
int submit(TH_CASE, struct run *run, struct op *op);
void finish_chores(const struct run *run, uint32_t new_slice_size);
void take_over_clock(struct run *run);
void show_time(const struct run *run);

/* check.c */
void log_run(const struct run *run);
void release_kept(TH_CASE, const struct run *run, struct kept *kept);
void check_completions(TH_CASE, struct run *run, unsigned int nr);
void check_counts(TH_CASE, struct run *run);
void check_listing(TH_CASE, struct run *run);
