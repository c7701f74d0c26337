#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/per_thread.h"

const char *stage_last_error(void)
{
	return per_thread()->message;
}

static __printf(2, 0) void format_message(int err, const char *fmt, va_list args)
{
	char text[STAGE_MAX_MESSAGE + 1];
	int saved_errno = errno;
	char *message = per_thread()->message;

	/* Format into a separate buffer, because an argument may be the old message. */
	vsnprintf(text, sizeof(text), fmt, args);
	/* C libraries agree on %m, but not on what strerror_r() returns. */
	errno = err;
	if (err)
		snprintf(message, sizeof(text), "%s: %m", text);
	else
		memcpy(message, text, strlen(text) + 1);
	per_thread()->late = 0;
	errno = saved_errno;
}

void error_set(const char *fmt, ...)
{
	va_list args;

	va_start(args, fmt);
	format_message(0, fmt, args);
	va_end(args);
}

void error_set_system(int err, const char *fmt, ...)
{
	va_list args;

	va_start(args, fmt);
	format_message(err, fmt, args);
	va_end(args);
}
