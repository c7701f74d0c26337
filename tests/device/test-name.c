/* What the recorded vectors leave out: messages, limits, round trips and the short spellings. */
#include <limits.h>
#include <stage/device.h>
#include <stdio.h>

#include "core/util.h"
#include "support/expect-error.h"

#define UUID "GPU-00112233-4455-6677-8899-aabbccddeeff"

TEST(errors_point_at_the_bad_part)
{
	static const char *const cases[][2] = {
		{ "/job:/task:0", "offset 5, in \"/job:\": expected a job name" },
		{ "/device:GPU:-1", "\"/device:GPU:-1\" at offset 12: expected the id, a number" },
		{ "/job:a/gpu:0 x",
		  "offset 12, in \"/gpu:0 x\": expected it to end before \" x\"" },
		{ "/job:a/gpu:18446744073709551617",
		  "offset 11, in \"/gpu:18446744073709551617\": expected the id" },
		{ "/task:2147483648",
		  "offset 6: expected the task, a number from 0 to 2147483647" },
		{ "/job:a/tsak:1/cpu:0", "offset 6, in \"/tsak:1\": expected /job:, /replica:" },
		{ "/task:1job:a", "offset 7: expected it to end before \"job:a\"" },
		{ "/job:a/", "offset 6, in \"/\"" },
		{ "/job:\xc3\xa9", "offset 5: expected a job name" },
		{ NULL, "missing" },
	};
	struct stage_device_name name = { .id = 7 };

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		EXPECT_ERROR(-EINVAL, cases[i][1], stage_device_name_parse(cases[i][0], &name));
	EXPECT_ERROR(-EINVAL, "offset 3: expected a colon",
		     stage_device_name_parse_local("GPU", &name));
	EXPECT_EQ(7, name.id);
}

TEST(every_set_of_fields_parses_back)
{
	for (int fields = 0; fields < 32; fields++) {
		struct stage_device_name name = STAGE_DEVICE_NAME_INIT, back;
		stage_device_text text;

		memset(name.job, 'j', fields & 1 ? STAGE_MAX_JOB_NAME : 0);
		memset(name.type, 'T', fields & 2 ? STAGE_MAX_DEVICE_TYPE : 0);
		name.replica = fields & 4 ? INT_MAX : STAGE_DEVICE_ANY;
		name.task = fields & 8 ? INT_MAX - 1 : STAGE_DEVICE_ANY;
		name.id = fields & 16 ? INT_MAX - 2 : STAGE_DEVICE_ANY;
		ASSERT_EQ(0, stage_device_name_print(&name, text));
		ASSERT_EQ(0, stage_device_name_parse(text, &back));
		EXPECT_EQ(0, memcmp(&name, &back, sizeof(name)));
	}
}

TEST(long_words_are_refused_by_name)
{
	char word[STAGE_MAX_JOB_NAME + 2] = "", text[2 * sizeof(word)];
	struct stage_device_name name;

	memset(word, 'w', STAGE_MAX_JOB_NAME + 1);
	snprintf(text, sizeof(text), "/job:%s", word);
	EXPECT_ERROR(-EINVAL, "job name of at most 127", stage_device_name_parse(text, &name));
	EXPECT_ERROR(-EINVAL, "longer than 127",
		     stage_device_name_full(word, 0, 0, "CPU", 0, text));
	word[STAGE_MAX_DEVICE_TYPE + 1] = '\0';
	snprintf(text, sizeof(text), "/device:%s:0", word);
	EXPECT_ERROR(-EINVAL, "type name of at most 63", stage_device_name_parse(text, &name));
	EXPECT_ERROR(-EINVAL, "longer than 63", stage_device_name_full("a", 0, 0, word, 0, text));
}

TEST(what_cannot_be_parsed_is_not_printed)
{
	struct stage_device_name name = STAGE_DEVICE_NAME_INIT;
	stage_device_text text, device;

	EXPECT_ERROR(-EINVAL, "\"a/b\"", stage_device_name_full("a/b", 0, 0, "CPU", 0, text));
	EXPECT_ERROR(-EINVAL, "task is -1", stage_device_name_full("a", 0, -1, "CPU", 0, text));
	EXPECT_ERROR(-EINVAL, "type name", stage_device_name_full("a", 0, 0, "", 0, text));
	EXPECT_ERROR(-EINVAL, "a type and an id", stage_device_name_local(&name, text));
	EXPECT_ERROR(-EINVAL, "a type and an id", stage_device_name_split(&name, text, device));
	name.id = -2;
	EXPECT_ERROR(-EINVAL, "id is -2", stage_device_name_print(&name, text));
	memset(name.job, 'j', sizeof(name.job));
	EXPECT_ERROR(-EINVAL, "longer than", stage_device_name_print(&name, text));
}

TEST(a_partial_name_is_not_complete)
{
	struct stage_device_name name;

	ASSERT_EQ(0, stage_device_name_parse("/job:a/task:0/gpu:0", &name));
	EXPECT_TRUE(stage_device_name_is_specification(&name, &name));
	EXPECT_FALSE(stage_device_name_is_complete_specification(&name, &name));
}

TEST(a_failed_merge_leaves_its_target_alone)
{
	struct stage_device_name target, other;
	stage_device_text text;

	ASSERT_EQ(0, stage_device_name_parse("/gpu:0", &target));
	ASSERT_EQ(0, stage_device_name_parse("/job:a/gpu:1", &other));
	EXPECT_ERROR(-EINVAL, "ids differ", stage_device_name_merge(&target, &other, 0));
	EXPECT_ERROR(-EINVAL, "flags", stage_device_name_merge(&target, &target, 2));
	ASSERT_EQ(0, stage_device_name_print(&target, text));
	EXPECT_STREQ("/device:GPU:0", text);
}

TEST(spellings)
{
	static const char *const cases[][2] = {
		{ NULL, "/device:CPU:*" },
		{ "", "/device:CPU:*" },
		{ "/", "/" },
		{ "cpu", "/device:CPU:*" },
		{ "cpu:0", "/device:CPU:0" },
		{ "gpu:1", "/device:GPU:1" },
		{ "GPU:*", "/device:GPU:*" },
		{ "Npu2:3", "/device:Npu2:3" },
		{ "/device:gpu:1", "/device:gpu:1" },
		{ "cuda", "/device:GPU:*" },
		{ "cuda:01", "cuda:1" },
		{ "cuda:GPU-00112233-4455-6677-8899-AABBCCDDEEFF", "cuda:" UUID },
	};
	struct stage_device_spec spec;
	stage_device_text text;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		ASSERT_EQ(0, stage_device_spec_parse(cases[i][0], &spec));
		ASSERT_EQ(0, stage_device_spec_print(&spec, text));
		EXPECT_STREQ(cases[i][1], text);
	}
	EXPECT_EQ(STAGE_DEVICE_BY_UUID, spec.by);
	for (int i = 0; i < STAGE_UUID_SIZE; i++)
		EXPECT_EQ(i * 0x11, spec.uuid[i]);
	spec.resv[3] = 1;
	EXPECT_ERROR(-EINVAL, "reserved", stage_device_spec_print(&spec, text));
}

TEST(bad_spellings)
{
	static const char *const cases[][2] = {
		{ "cdua", "expected cpu, gpu, cuda" },
		{ "cuda:", "offset 5: expected the CUDA ordinal" },
		{ "cuda:-1", "offset 5: expected the CUDA ordinal" },
		{ "cuda:0,1", "before \",1\"" },
		{ "GPU:99999999999999999999", "offset 4: expected the id" },
		{ "cuda:GPU-0011", "offset 13: expected a UUID" },
		{ "cuda:GPU-0011223g", "offset 16: expected a UUID" },
		{ "cuda:" UUID "0", "offset 45: expected it to end" },
		{ " cpu", "offset 0" },
	};
	struct stage_device_spec spec;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		EXPECT_ERROR(-EINVAL, cases[i][1], stage_device_spec_parse(cases[i][0], &spec));
}

TEST_HARNESS_MAIN
