/*
 * Rows that tests and fuzzers add to the table of map options, so that its trailer is in use
 * whichever options are released. They borrow members of struct stage_map_desc.
 */
#pragma once

#define TEST_FEATURE (1U << 31)
#define TEST_SLOTS   1001
#define TEST_PAUSE   1002

#define TEST_MAP_OPTIONS                                                             \
	{ { "slots", "the capacity, again", STAGE_OPTION_COUNT },                    \
	  IN_TRAILER(capacity, TEST_SLOTS, TEST_FEATURE) },                          \
	{                                                                            \
		{ "pause", "32 bits that nothing reads", STAGE_OPTION_TIME },        \
			IN_TRAILER(resv, TEST_PAUSE, TEST_FEATURE), .fastpath = true \
	}
