/* Exit statuses, complaints and memory: what every part of stagectl uses. */
#pragma once

#include <signal.h>
#include <stage.h>
#include <stdarg.h>
#include <time.h>

#define ARRAY_SIZE(array)   (sizeof(array) / sizeof((array)[0]))
#define __printf(fmt, args) __attribute__((format(printf, fmt, args)))

static inline uint64_t all_fields(const struct stage_map_desc *desc)
{
	return UINT64_MAX >> (STAGE_MAX_FIELDS - desc->nr_fields);
}

/* A function that returns one of these has already said why, unless it is STATUS_DONE. */
enum status {
	STATUS_DONE = 0,
	STATUS_FAILED = 1,
	STATUS_USAGE = 2,
	STATUS_TIMED_OUT = 3,
	STATUS_FINISHED = 4,
};

/* Prints one line on stderr, with whatever is not plain text escaped. */
__printf(1, 2) void notice(const char *fmt, ...);

/* These do the same, and give the status to return. */
#define complain(status, ...) (notice(__VA_ARGS__), status)
#define failure(...)	      complain(STATUS_FAILED, __VA_ARGS__)
#define misuse(...)	      complain(STATUS_USAGE, __VA_ARGS__)

/* Turns the result of a library call into a status, and prints its message if it failed. */
int check(int64_t ret);

int built_without(const char *feature, const char *library, const char *package);
int flush_stdout(void);

struct timespec to_timespec(uint64_t nanoseconds);
void sleep_for(uint64_t nanoseconds);
/* Call before any thread starts, so that only sigwait() receives these signals. */
void block_ending_signals(sigset_t *signals);

/* These end the program when memory runs out. */
void *must(void *allocated);
__printf(1, 2) char *format(const char *fmt, ...);
__printf(1, 0) char *vformat_escaped(const char *fmt, va_list args);
/* Makes room for one more item in an array of @nr that only this function has sized. */
void *grow(void *array, size_t nr, size_t item_size);
