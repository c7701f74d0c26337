/* Numbers, sizes such as 2G and times such as 500ms, read and written. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Each takes the whole text or returns false. Sizes count in 1024s, and a bare time is seconds. */
bool parse_int(const char *text, int base, int64_t min, int64_t max, int64_t *value);
bool parse_size(const char *text, uint64_t *bytes);
bool parse_time(const char *text, uint64_t *nanoseconds);

/* Returned by value, so that size_text(n).text can be an argument. */
struct quantity {
	char text[24];
};

/* Three or four digits and a unit. */
struct quantity size_text(uint64_t bytes);
struct quantity time_text(uint64_t nanoseconds);
struct quantity count_text(double count);
