/* Checks that must hold, over every kind of operand. specimen.c has the ones that must fail. */
#include <errno.h>
#include <math.h>
#include <stdatomic.h>

#include "harness/harness.h"

TEST(integers_compare_by_value)
{
	EXPECT_LT(-1, 0U);
	EXPECT_NE(-1, SIZE_MAX);
	EXPECT_GT(UINT64_MAX, INT64_MAX);
	EXPECT_GT(UINT64_MAX, UINT64_MAX - 1);
	EXPECT_LT(INT64_MIN, INT64_MIN + 1);
	EXPECT_EQ((signed char)-3, -3L);
	EXPECT_LE(2, 2U);
	EXPECT_GE(2, 2U);
}

TEST(reals_keep_their_fractions)
{
	EXPECT_LT(1, 1.5);
	EXPECT_EQ(0.5F, 0.5);
	EXPECT_NE(NAN, NAN);
	EXPECT_TRUE(0.25);
}

TEST(pointers_arrays_and_functions)
{
	struct opaque *none = NULL;
	char bytes[2];

	EXPECT_NULL(none);
	EXPECT_FALSE(none);
	EXPECT_NE(NULL, bytes);
	EXPECT_LT(bytes, &bytes[1]);
	EXPECT_TRUE(th_main);
}

TEST(bit_fields_and_atomics)
{
	struct {
		int small : 3;
		long wide : 40;
	} fields = { -2, -5 };
	atomic_uint counter = 7;

	EXPECT_EQ(-2, fields.small);
	EXPECT_EQ(-5, fields.wide);
	EXPECT_EQ(7, counter);
}

TEST(strings_compare_by_content)
{
	char text[] = "abc";

	EXPECT_STREQ("abc", text);
	EXPECT_STRNE("ab", text);
	EXPECT_STRNE("abc", NULL);
	EXPECT_STREQ(NULL, NULL);
}

TEST(operands_are_evaluated_once_and_in_order)
{
	int n = 0;

	ASSERT_LT(n++, n++);
	EXPECT_LT(n++, n++);
	EXPECT_EQ(4, n);
}

TEST(errno_survives_a_log)
{
	errno = ENOSPC;
	TH_LOG("errno is %d", errno);
	EXPECT_EQ(ENOSPC, errno);
}

TEST_HARNESS_MAIN
