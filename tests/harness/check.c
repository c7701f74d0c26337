/* Compares operands, and reports the checks that fail. */
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "harness/case.h"
#include "harness/check.h"

enum order {
	LESS,
	EQUAL,
	GREATER,
	UNORDERED
};

#define VALUE_TEXT_SIZE 48

struct th_value th_signed(long long value)
{
	return (struct th_value){ TH_SIGNED, (uint64_t)value, (double)value };
}

struct th_value th_unsigned(unsigned long long value)
{
	return (struct th_value){ TH_UNSIGNED, value, (double)value };
}

struct th_value th_pointer(const volatile void *value)
{
	return (struct th_value){ TH_POINTER, (uintptr_t)value, (double)(uintptr_t)value };
}

struct th_value th_real(double value)
{
	return (struct th_value){ TH_REAL, 0, value };
}

static enum order order_reals(double a, double b)
{
	if (a < b)
		return LESS;
	if (a > b)
		return GREATER;
	return a == b ? EQUAL : UNORDERED;
}

static enum order order_values(struct th_value a, struct th_value b)
{
	if (a.kind == TH_REAL || b.kind == TH_REAL || (a.real < 0) != (b.real < 0))
		return order_reals(a.real, b.real);
	/* Integers of one sign are ordered as their bits are. */
	if (a.bits == b.bits)
		return EQUAL;
	return a.bits < b.bits ? LESS : GREATER;
}

static bool satisfies(enum order order, const char *op)
{
	if (op[0] == '!')
		return order != EQUAL;
	if (order == EQUAL)
		return op[1] == '=';
	return (order == LESS && op[0] == '<') || (order == GREATER && op[0] == '>');
}

static void format_value(char text[VALUE_TEXT_SIZE], struct th_value value)
{
	switch (value.kind) {
	case TH_SIGNED:
		snprintf(text, VALUE_TEXT_SIZE, "%" PRId64, (int64_t)value.bits);
		break;
	case TH_UNSIGNED:
		snprintf(text, VALUE_TEXT_SIZE, "%" PRIu64, value.bits);
		break;
	case TH_POINTER:
		snprintf(text, VALUE_TEXT_SIZE, "0x%" PRIx64, value.bits);
		break;
	case TH_REAL:
		snprintf(text, VALUE_TEXT_SIZE, "%.17g", value.real);
		break;
	}
}

static void report(struct __test_metadata *_metadata, const struct th_check *check,
		   const char *expected, const char *seen)
{
	_metadata->failed = true;
	th_log(check->file, check->line, "expected %s (%s) %s %s (%s)", check->expected, expected,
	       check->op, check->seen, seen);
}

bool th_compare(struct __test_metadata *_metadata, const struct th_check *check,
		struct th_value expected, struct th_value seen)
{
	char expected_text[VALUE_TEXT_SIZE], seen_text[VALUE_TEXT_SIZE];

	if (satisfies(order_values(expected, seen), check->op))
		return true;
	format_value(expected_text, expected);
	format_value(seen_text, seen);
	report(_metadata, check, expected_text, seen_text);
	return false;
}

bool th_compare_strings(struct __test_metadata *_metadata, const struct th_check *check,
			const char *expected, const char *seen)
{
	bool same = expected && seen ? strcmp(expected, seen) == 0 : expected == seen;

	if (satisfies(same ? EQUAL : UNORDERED, check->op))
		return true;
	report(_metadata, check, expected ? expected : "NULL", seen ? seen : "NULL");
	return false;
}

bool th_failed(const struct __test_metadata *_metadata)
{
	return _metadata->failed;
}

/* One write, so that the lines of several threads and processes do not mix. */
void th_log(const char *file, int line, const char *fmt, ...)
{
	int saved_errno = errno;
	char message[2048];
	va_list args;

	va_start(args, fmt);
	vsnprintf(message, sizeof(message), fmt, args);
	va_end(args);
	dprintf(STDERR_FILENO, "%s:%d: %s\n", file, line, message);
	errno = saved_errno;
}

void th_skip(struct __test_metadata *_metadata, const char *fmt, ...)
{
	va_list args;

	if (atomic_exchange(&_metadata->skipped, true))
		return;
	va_start(args, fmt);
	vsnprintf(_metadata->skip_reason, sizeof(_metadata->skip_reason), fmt, args);
	va_end(args);
}
