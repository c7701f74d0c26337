/*
 * A test bed that drives one map's engine directly, with a clock that moves only when told to.
 *
 * Each case has a process of its own, so the bed is global. Field i of a put has 10 bytes unless
 * the put says otherwise. Every helper runs the map until it has no work left, unless @hold is set.
 */
#pragma once

#include "harness/harness.h"
#include "map/map.h"

#define TH_CASE struct __test_metadata *_metadata

#define MS	    STAGE_MSEC
#define WAITING	    1 /* the result of a call that has not ended */
#define NEXT	    INT64_MAX
#define MAX_NOTED   8
#define FIELD_BYTES 10

/* What a put or a read asks for, beyond its key. */
struct terms {
	unsigned int group;
	uint64_t fields; /* 0 is all, or for a lease all that remains */
	uint64_t size;	 /* of each of a put's values */
	uint32_t min_count;
	uint64_t linger;
	bool nowait, copy;
};

struct got {
	int64_t key;
	uint64_t fields, token;
	uint64_t put_id; /* of the put that gave its first value */
	struct map_receipt receipt;
};

struct call {
	struct map_request req;
	struct map_batch batch;
	struct map_copy copy;
	struct call *older;
	uint64_t id;
	int res;
	uint32_t nr;
	struct got got[MAX_NOTED]; /* the first keys that it read */
};

extern struct bed {
	struct map map;
	struct map_env env;
	struct recycler records;
	struct slice slice;
	struct list holder;
	struct call *newest;
	uint64_t now, timer, nr_values;
	uint64_t steps, most_steps; /* in all, and in one slice */
	bool open, postponed, hold, pop_may_return;
	int64_t unsuited; /* gather() refuses this key with @refusal */
	int refusal;
} bed;

void bed_open(uint32_t slice, struct stage_map_desc config);
/* Removes the map. False if a value, a lease or a request was left behind. */
bool bed_close(void);
/* Ends the slice, and gives the map one more. False if it had no work. */
bool bed_step(void);
void bed_settle(void);
/* Moves the clock, and runs the timer if it is due. */
void pass(uint64_t span);

/* @key may be NEXT. For a batch it is the count, and for MAP_LATEST the least key. */
struct call *submit(enum map_op op, int64_t key, struct terms terms);
struct call *ack_with(const struct call *lease, struct terms terms);
int undo_pop(const struct call *pop, unsigned int index);
uint64_t drop_below(unsigned int group, int64_t floor);
void prepare_listing(unsigned int group);

static inline struct map_lease *lease_of(const struct call *call)
{
	return map_find_lease(&bed.map, call->got[0].token);
}

/* The arguments after the key are members of struct terms. */
#define CALL(op, key, ...) submit(op, key, (struct terms){ __VA_ARGS__ })
#define PUT(...)	   CALL(MAP_PUT, __VA_ARGS__, )
#define GET(...)	   CALL(MAP_GET, __VA_ARGS__, )
#define POP(...)	   CALL(MAP_POP, __VA_ARGS__, )
#define LEASE(...)	   CALL(MAP_LEASE, __VA_ARGS__, )
#define LATEST(...)	   CALL(MAP_LATEST, __VA_ARGS__, )
#define POP_MANY(...)	   CALL(MAP_POP_MANY, __VA_ARGS__, )
#define LEASE_MANY(...)	   CALL(MAP_LEASE_MANY, __VA_ARGS__, )
#define DO(change)	   ((change), bed_settle())

#define COUNTS	      bed.map.counts
#define LEFT(way)     bed.map.counts.left[way]
#define ENDS(r, call) ASSERT_EQ(r, (call)->res)
#define WAITS(call)   ENDS(WAITING, call)

/* The read has ended with exactly these keys. */
#define GOT(read, ...)                                            \
	do {                                                      \
		const int64_t keys_[] = { __VA_ARGS__ };          \
		const struct call *call_ = (read);                \
                                                                  \
		ENDS(0, call_);                                   \
		ASSERT_EQ(ARRAY_SIZE(keys_), call_->nr);          \
		for (uint32_t i_ = 0; i_ < call_->nr; i_++)       \
			ASSERT_EQ(keys_[i_], call_->got[i_].key); \
	} while (0)

/* Defines a fixture whose cases run twice: with time enough, and in the smallest slices. */
#define BED_FIXTURE(name)                              \
	FIXTURE(name)                                  \
	{                                              \
		char unused;                           \
	};                                             \
	FIXTURE_VARIANT(name)                          \
	{                                              \
		uint32_t slice;                        \
	};                                             \
	FIXTURE_VARIANT_ADD(name, at_once){ 1 << 20 }; \
	FIXTURE_VARIANT_ADD(name, in_slices){ 2 };     \
	FIXTURE_SETUP(name)                            \
	{                                              \
	}                                              \
	FIXTURE_TEARDOWN(name)                         \
	{                                              \
		EXPECT_TRUE(bed_close());              \
	}                                              \
	struct name##_takes_a_semicolon

#define OPEN(...) bed_open(variant->slice, (struct stage_map_desc){ .size = 0, __VA_ARGS__ })
/* For OPEN(): groups that need these fields. */
#define GROUPS(...)                                                                \
	.groups = groups_needing((const uint64_t[]){ __VA_ARGS__ },                \
				 ARRAY_SIZE(((const uint64_t[]){ __VA_ARGS__ }))), \
	.nr_groups = ARRAY_SIZE(((const uint64_t[]){ __VA_ARGS__ }))

const struct stage_group *groups_needing(const uint64_t *fields, size_t nr);
