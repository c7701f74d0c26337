/* The calling thread's error message. The server passes its own on in completions. */
#pragma once

#include <errno.h>
#include <stage/base.h>

#include "core/util.h"

/* Both keep errno. An argument may be stage_last_error(), to add context to it. */
__cold __printf(1, 2) void error_set(const char *fmt, ...);
/* Appends the system's text for @err, a positive errno. */
__cold __printf(2, 3) void error_set_system(int err, const char *fmt, ...);

/* Sets the message and yields @err, a negative errno: return fail(-EINVAL, "bad %s", what); */
#define fail(err, ...) (error_set(__VA_ARGS__), (err))

/* The same for a call that has just set errno. */
#define fail_errno(...) (error_set_system(errno, __VA_ARGS__), negative_errno())

#define fail_nomem() fail(-ENOMEM, "out of memory")

static inline int negative_errno(void)
{
	int err = -errno;

	return err < 0 ? err : -EIO;
}
