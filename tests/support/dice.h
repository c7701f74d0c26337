/*
 * Seeded randomness for property tests. STAGE_TEST_SEED repeats a run, and STAGE_TEST_ROUNDS sets
 * its length; a long one also needs STAGE_TEST_TIMEOUT_SCALE.
 */
#pragma once

#include <inttypes.h>
#include <stdlib.h>

#include "core/util.h"
#include "harness/harness.h"

struct dice {
	unsigned short state[3];
};

static inline uint64_t dice_setting(const char *name, uint64_t fallback)
{
	const char *text = getenv(name);

	return text ? strtoull(text, NULL, 0) : fallback;
}

static inline struct dice dice_new(void)
{
	uint64_t seed = dice_setting("STAGE_TEST_SEED", 1);

	TH_LOG("STAGE_TEST_SEED=%" PRIu64, seed);
	return (struct dice){ { seed >> 32, seed >> 16, seed } };
}

static inline uint64_t dice_rounds(uint64_t fallback)
{
	return dice_setting("STAGE_TEST_ROUNDS", fallback);
}

/* From 0 to @sides - 1. */
static inline uint32_t roll(struct dice *dice, uint32_t sides)
{
	return (uint64_t)nrand48(dice->state) * sides >> 31;
}

static inline bool one_in(struct dice *dice, uint32_t sides)
{
	return !roll(dice, sides);
}

/* One of the numbers given. */
#define PICK(dice, ...)                                                                          \
	((const int64_t[]){ __VA_ARGS__ })[roll(dice, sizeof((const int64_t[]){ __VA_ARGS__ }) / \
							      sizeof(int64_t))]
