/**
 * DOC: Basics
 *
 * What every part of the interface shares. Programs include <stage.h>.
 *
 * Functions that can fail return a negative errno, set their output only on success, and leave a
 * message for stage_last_error().
 */
#ifndef STAGE_BASE_H
#define STAGE_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <stage/uapi.h>

#define STAGE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/**
 * define STAGE_OPTS - Make an option struct in place.
 * @tag: The struct's tag, such as stage_opts.
 * @...: Initializers for its members after the size.
 *
 * Option structs start with their own size. Members that a program's older header lacks take their
 * defaults, which are all zero, and members that an older library lacks must be zero.
 *
 * STAGE_OPTS(stage_opts, .flags = STAGE_NOWAIT) is a pointer to one, good until the block ends.
 * This is for C: in C++, declare a zeroed struct and set its size.
 */
#define STAGE_OPTS(tag, ...) (&(const struct tag){ .size = sizeof(struct tag), __VA_ARGS__ })

/**
 * stage_last_error() - Say why this thread's latest failed call failed.
 *
 * Return: A message that lasts until this thread's next call into the library.
 */
STAGE_API const char *stage_last_error(void);

/**
 * define STAGE_MSEC - Nanoseconds in a millisecond and in a second, for stage_deadline().
 */
#define STAGE_MSEC 1000000ULL
#define STAGE_SEC  1000000000ULL

/**
 * stage_deadline() - Turn a timeout into a deadline.
 * @timeout: Nanoseconds from now.
 *
 * Return: An absolute CLOCK_MONOTONIC time in nanoseconds. Where a deadline is taken, 0 is none.
 */
STAGE_API uint64_t stage_deadline(uint64_t timeout);

#ifdef __cplusplus
}
#endif

#endif
