/* The numbers in each kind of record, under the names that JSON and Prometheus give them. */
#pragma once

#include "../util.h"

/* Tables of these end with a NULL key. */
struct counter {
	const char *key; /* in JSON */
	size_t offset, size;
	const char *metric; /* after the prefix of its kind; those that only rise end in _total */
	const char *help;
	bool is_time;
};

extern const struct counter server_counters[], ring_counters[], map_counters[], group_counters[],
	pool_counters[], quota_counters[];

uint64_t counter_value(const struct counter *counter, const void *record);

/* The upper bound of any but the last bucket of waits, in nanoseconds. */
uint64_t wait_bucket_bound(unsigned int bucket);
