/*
 * Checks, for any function that has `struct __test_metadata *_metadata` in scope, in any thread or
 * forked child of a case. The expected value comes first: EXPECT_LT(a, b) wants a < b. Operands
 * are evaluated once, in order, and compare by value whatever their types, so -1 is less than 0U
 * and differs from SIZE_MAX. Checks leave errno alone.
 *
 * A failed EXPECT carries on, and a failed ASSERT ends the process that it is in. A block may take
 * the place of the semicolon. It runs on failure, and an ASSERT's block must run to its end:
 *
 *	ASSERT_EQ(0, ret) { TH_LOG("key %d", key); }
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ASSERT_EQ(expected, seen)    TH_ASSERT(TH_COMPARE(expected, #expected, ==, seen, #seen))
#define ASSERT_NE(expected, seen)    TH_ASSERT(TH_COMPARE(expected, #expected, !=, seen, #seen))
#define ASSERT_LT(expected, seen)    TH_ASSERT(TH_COMPARE(expected, #expected, <, seen, #seen))
#define ASSERT_LE(expected, seen)    TH_ASSERT(TH_COMPARE(expected, #expected, <=, seen, #seen))
#define ASSERT_GT(expected, seen)    TH_ASSERT(TH_COMPARE(expected, #expected, >, seen, #seen))
#define ASSERT_GE(expected, seen)    TH_ASSERT(TH_COMPARE(expected, #expected, >=, seen, #seen))
#define ASSERT_NULL(seen)	     TH_ASSERT(TH_COMPARE(NULL, "NULL", ==, seen, #seen))
#define ASSERT_TRUE(seen)	     TH_ASSERT(TH_COMPARE(0, "0", !=, seen, #seen))
#define ASSERT_FALSE(seen)	     TH_ASSERT(TH_COMPARE(0, "0", ==, seen, #seen))
#define ASSERT_STREQ(expected, seen) TH_ASSERT(TH_STRINGS(expected, #expected, ==, seen, #seen))
#define ASSERT_STRNE(expected, seen) TH_ASSERT(TH_STRINGS(expected, #expected, !=, seen, #seen))

#define EXPECT_EQ(expected, seen)    TH_EXPECT(TH_COMPARE(expected, #expected, ==, seen, #seen))
#define EXPECT_NE(expected, seen)    TH_EXPECT(TH_COMPARE(expected, #expected, !=, seen, #seen))
#define EXPECT_LT(expected, seen)    TH_EXPECT(TH_COMPARE(expected, #expected, <, seen, #seen))
#define EXPECT_LE(expected, seen)    TH_EXPECT(TH_COMPARE(expected, #expected, <=, seen, #seen))
#define EXPECT_GT(expected, seen)    TH_EXPECT(TH_COMPARE(expected, #expected, >, seen, #seen))
#define EXPECT_GE(expected, seen)    TH_EXPECT(TH_COMPARE(expected, #expected, >=, seen, #seen))
#define EXPECT_NULL(seen)	     TH_EXPECT(TH_COMPARE(NULL, "NULL", ==, seen, #seen))
#define EXPECT_TRUE(seen)	     TH_EXPECT(TH_COMPARE(0, "0", !=, seen, #seen))
#define EXPECT_FALSE(seen)	     TH_EXPECT(TH_COMPARE(0, "0", ==, seen, #seen))
#define EXPECT_STREQ(expected, seen) TH_EXPECT(TH_STRINGS(expected, #expected, ==, seen, #seen))
#define EXPECT_STRNE(expected, seen) TH_EXPECT(TH_STRINGS(expected, #expected, !=, seen, #seen))

#define TH_LOG(...) th_log(__FILE__, __LINE__, __VA_ARGS__)

/* Marks the case as skipped, unless it fails, then runs @statement: SKIP(return, "no card"). */
#define SKIP(statement, ...)                     \
	do {                                     \
		th_skip(_metadata, __VA_ARGS__); \
		statement;                       \
	} while (0)

struct __test_metadata;

/* Whether a check has failed so far, anywhere in the case. */
bool th_failed(const struct __test_metadata *_metadata);

/* The rest serves the macros above. */

struct th_value {
	enum {
		TH_SIGNED,
		TH_UNSIGNED,
		TH_POINTER,
		TH_REAL
	} kind;
	uint64_t bits;
	double real;
};

struct th_check {
	const char *file;
	int line;
	const char *expected;
	const char *op;
	const char *seen;
};

struct th_value th_signed(long long value);
struct th_value th_unsigned(unsigned long long value);
struct th_value th_pointer(const volatile void *value);
struct th_value th_real(double value);

bool th_compare(struct __test_metadata *_metadata, const struct th_check *check,
		struct th_value expected, struct th_value seen);
bool th_compare_strings(struct __test_metadata *_metadata, const struct th_check *check,
			const char *expected, const char *seen);
__attribute__((noreturn)) void th_stop(struct __test_metadata *_metadata);
__attribute__((format(printf, 3, 4))) void th_log(const char *file, int line, const char *fmt, ...);
__attribute__((format(printf, 2, 3))) void th_skip(struct __test_metadata *_metadata,
						   const char *fmt, ...);

/* Loops that run at most once, so that a check is one statement with or without a block. */
#define TH_ASSERT(holds)	    for (; !(holds); th_stop(_metadata))
#define TH_EXPECT(holds)	    TH_EXPECT_AS(TH_PASTE(th_failed_, __COUNTER__), holds)
#define TH_EXPECT_AS(failed, holds) for (bool failed = !(holds); failed; (failed) = false)

#define TH_PASTE(a, b)		TH_PASTE_EXPANDED(a, b)
#define TH_PASTE_EXPANDED(a, b) a##b

/* Gives every integer, bit-fields too, the type long long or unsigned long long. */
#define TH_WIDEN(value) (1 ? (value) : 0LL)

/* clang-format off */
#define TH_VALUE(value)				\
	_Generic((value),			\
		long long: th_signed,		\
		unsigned long long: th_unsigned,\
		float: th_real,			\
		double: th_real,		\
		default: th_pointer)(value)
/* clang-format on */

#ifdef __clang_analyzer__
/* The analyser cannot see into th_compare(), yet must learn what a passed check implies. */
#define TH_VERDICT(a, op, b) ((void)th_check, (a)op(b))
#else
#define TH_VERDICT(a, op, b) th_compare(_metadata, &th_check, TH_VALUE(a), TH_VALUE(b))
#endif

#define TH_COMPARE(expected, expected_text, op, seen, seen_text)                                  \
	({                                                                                        \
		static const struct th_check th_check = { __FILE__, __LINE__, expected_text, #op, \
							  seen_text };                            \
		__auto_type th_expected = TH_WIDEN(expected);                                     \
		__auto_type th_seen = TH_WIDEN(seen);                                             \
		TH_VERDICT(th_expected, op, th_seen);                                             \
	})

#define TH_STRINGS(expected, expected_text, op, seen, seen_text)                                  \
	({                                                                                        \
		static const struct th_check th_check = { __FILE__, __LINE__, expected_text, #op, \
							  seen_text };                            \
		const char *th_expected = (expected);                                             \
		th_compare_strings(_metadata, &th_check, th_expected, (seen));                    \
	})
