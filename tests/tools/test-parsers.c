/* stagectl's parsers of sizes, times and .npy headers. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../tools/stagectl/files/npy_header.h"
#include "../../tools/stagectl/units.h"
#include "harness/harness.h"

#define REFUSED UINT64_MAX

static uint64_t parsed(bool (*parse)(const char *, uint64_t *), const char *text)
{
	uint64_t value;

	return parse(text, &value) ? value : REFUSED;
}

TEST(sizes)
{
	static const char *const bad[] = { "",	  "G",	 ".",	"-1",	 "+1",
					   " 1",  "1 G", "1.5", "1..5K", "1Gx",
					   "1BB", "1e3", "0x1", "16E",	 "18446744073709551616" };

	EXPECT_EQ(4096, parsed(parse_size, "4096"));
	EXPECT_EQ(2ULL << 30, parsed(parse_size, "2G"));
	EXPECT_EQ(1536, parsed(parse_size, "1.5k"));
	EXPECT_EQ(1 << 19, parsed(parse_size, ".5MiB"));
	EXPECT_EQ(3ULL << 40, parsed(parse_size, "3TB"));
	EXPECT_EQ(UINT64_MAX - 1, parsed(parse_size, "18446744073709551614"));
	for (size_t i = 0; i < sizeof(bad) / sizeof(*bad); i++)
		EXPECT_EQ(REFUSED, parsed(parse_size, bad[i]))
		{
			TH_LOG("\"%s\"", bad[i]);
		}
}

TEST(times)
{
	EXPECT_EQ(500 * STAGE_MSEC, parsed(parse_time, "500ms"));
	EXPECT_EQ(100 * STAGE_MSEC, parsed(parse_time, "0.1"));
	EXPECT_EQ(90 * STAGE_SEC, parsed(parse_time, "1.5m"));
	EXPECT_EQ(7000, parsed(parse_time, "7us"));
	EXPECT_EQ(REFUSED, parsed(parse_time, "ms"));
	EXPECT_EQ(REFUSED, parsed(parse_time, "1M"));
	EXPECT_EQ(REFUSED, parsed(parse_time, "-1s"));
	EXPECT_EQ(REFUSED, parsed(parse_time, "200000d"));
}

TEST(quantities)
{
	EXPECT_STREQ("0", size_text(0).text);
	EXPECT_STREQ("1023B", size_text(1023).text);
	EXPECT_STREQ("1.5K", size_text(1536).text);
	EXPECT_STREQ("16E", size_text(UINT64_MAX).text);
	EXPECT_STREQ("250ms", time_text(250400000).text);
	EXPECT_STREQ("1.2M", count_text(1234567).text);
}

/* Returns "" or the cause. The copy has the exact size, so a sanitizer sees any read past it. */
static const char *parse_dict(const char *dict, struct npy_header *header)
{
	static char why[NPY_WHY_SIZE];
	char text[256];
	int len = sprintf(text, "%s%c%c%c%c%s", NPY_MAGIC, 1, 0, (int)strlen(dict), 0, dict);
	void *exact = malloc(len);
	int ret = exact ? npy_header_parse(memcpy(exact, text, len), len, header, why) : 1;

	free(exact);
	return ret < 0 ? why : ret ? "incomplete" : "";
}

TEST(npy_headers_of_other_writers)
{
	struct npy_header header = { 0 };

	ASSERT_STREQ("", parse_dict("{\"shape\":(2L,3L),\"fortran_order\":True,\"descr\":\"i2\"}",
				    &header));
	EXPECT_EQ(STAGE_INT16, header.dtype);
	EXPECT_EQ(12, header.nbytes);
	EXPECT_TRUE(header.column_major);
	EXPECT_FALSE(header.foreign_order);
}

TEST(npy_headers_that_are_refused)
{
#define WITH_SHAPE(shape) "{'descr': '<f4', 'fortran_order': False, 'shape': " shape "}"
	static const char *const cases[][2] = {
		{ WITH_SHAPE("(-1,)"), "a dimension" },
		{ WITH_SHAPE("(9223372036854775808,)"), "a dimension" },
		{ WITH_SHAPE("(4294967296, 4294967296)"), "larger than any pool" },
		{ WITH_SHAPE("(1 2)"), "the end of the shape" },
		{ WITH_SHAPE("(1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1)"),
		  "more than 32" },
		{ WITH_SHAPE("()") "x", "only spaces" },
		{ WITH_SHAPE("(), 'more': 1"), "the end of the dict" },
		{ "{'descr': '<f4', 'descr': '<f4', 'shape': ()}", "once each" },
		{ "{'descr': '<f4', 'shape': ()}", "fortran_order" },
		{ "{'descr': '<f16'", "none of libstage's" },
		{ "{'descr': ''", "none of libstage's" },
		{ "{'descr': '<f4", "a dtype" },
		{ "", "a dict" },
	};
	struct npy_header header;

	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++)
		EXPECT_TRUE(strstr(parse_dict(cases[i][0], &header), cases[i][1]))
		{
			TH_LOG("%s: %s", cases[i][0], parse_dict(cases[i][0], &header));
		}
}

TEST(the_longest_npy_header_fits_and_is_asked_for_in_steps)
{
	char text[NPY_HEADER_ROOM], why[NPY_WHY_SIZE];
	int64_t shape[STAGE_MAX_DIMS] = { 0 };
	struct npy_header header;
	size_t len;

	for (int i = 1; i < STAGE_MAX_DIMS; i++)
		shape[i] = INT64_MAX;
	len = npy_header_format(text, STAGE_COMPLEX128, 16, shape, STAGE_MAX_DIMS);
	EXPECT_EQ(0, len % 64);
	for (size_t have = 0; have < len; have++)
		EXPECT_EQ(have < 8  ? 8 :
			  have < 10 ? 10 :
				      len,
			  npy_header_parse(text, have, &header, why));
	ASSERT_EQ(0, npy_header_parse(text, len, &header, why));
	EXPECT_EQ(0, memcmp(shape, header.shape, sizeof(shape)));
}

TEST_HARNESS_MAIN
