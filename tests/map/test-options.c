/* The table of map options and a description's trailer, with the rows of test-options.h added. */
#include "support/test-options.h"

/* In place of the library's copy. */
#include "core/map_options.c" /* NOLINT(bugprone-suspicious-include) */

#include "client/context.h"
#include "map/staging.h"
#include "support/raw.h"

FIXTURE(options)
{
	struct rig rig;
	struct raw raw;
};

FIXTURE_SETUP(options)
{
	rig_open(_metadata, &self->rig, false, NULL);
	ASSERT_OK(raw_open(&self->raw, stage_endpoint(self->rig.ctx), 4));
}

FIXTURE_TEARDOWN(options)
{
	raw_close(&self->raw);
	rig_close(_metadata, &self->rig);
}

struct opening {
	struct stage_map_record map;
	struct stage_field_record field;
	struct number_record records[3]; /* the last stays zero */
};

#define SLOTS(n)                     \
	{                            \
		{ TEST_SLOTS, 8 }, n \
	}
#define PAUSE(n)                     \
	{                            \
		{ TEST_PAUSE, 8 }, n \
	}
#define OPENING(...) \
	(&(struct opening){ { "m", .nr_fields = 1 }, { "", STAGE_INT64 }, { __VA_ARGS__ } })
#define RECORDS(n) ((n) * sizeof(struct number_record))
#define SAYS(text) EXPECT_TRUE(self->raw.cqe.res < 0 && strstr(raw_cqe_args(&self->raw), text))

static int send_open(struct raw *raw, const struct opening *opening, size_t trailer_len)
{
	const struct stage_sqe sqe = { STAGE_OP_OPEN, .value = TEST_FEATURE };

	return raw_call(raw, sqe, opening, description_size(1) + trailer_len);
}

static unsigned int index_of(const char *name)
{
	unsigned int index = 0;

	while (strcmp(stage_map_option_at(index)->name, name) != 0)
		index++;
	return index;
}

TEST_F(options, a_record_reaches_the_engine_and_other_clients)
{
	struct stage_map *map;

	ASSERT_OK(send_open(&self->raw, OPENING(SLOTS(1), PAUSE(7)), RECORDS(2)));
	ASSERT_OK(stage_map_open(self->rig.ctx, "m", NULL, NULL, &map));
	EXPECT_EQ(1, stage_map_option_get(stage_map_describe(map), index_of("slots")));
	EXPECT_EQ(7, stage_map_option_get(stage_map_describe(map), index_of("pause")));
	PUT(1, NUMBER(1));
	EXPECT_EQ(-EAGAIN, stage_put(map, 2, &NUMBER(2), 1, NOWAIT));
}

TEST_F(options, the_library_writes_the_trailer)
{
	const struct stage_sqe find = { STAGE_OP_OPEN, .value = TEST_FEATURE };
	const struct number_record wanted = SLOTS(3);
	const struct opening *live;

	MAP(.capacity = 3);
	ASSERT_OK(
		raw_call(&self->raw, find, &(struct stage_map_record){ "m" }, description_size(0)));
	live = raw_cqe_args(&self->raw);
	ASSERT_EQ(description_size(1) + RECORDS(1), self->raw.cqe.arg_len);
	EXPECT_EQ(0, memcmp(&wanted, live->records, sizeof(wanted)));
}

TEST_F(options, values_are_compared_in_any_order)
{
	ASSERT_OK(send_open(&self->raw, OPENING(SLOTS(1), PAUSE(1500000000)), RECORDS(2)));
	ASSERT_OK(send_open(&self->raw, OPENING(PAUSE(1500000000), SLOTS(1)), RECORDS(2)));
	EXPECT_EQ(-EINVAL, send_open(&self->raw, OPENING(SLOTS(2)), RECORDS(1)));
	SAYS("slots 1, pause 1.5 s, device");
	SAYS("slots 2, device");
	EXPECT_EQ(-EINVAL, send_open(&self->raw, OPENING(), 0));
}

TEST_F(options, bad_records_are_refused_by_name)
{
	const struct {
		const struct opening *opening;
		size_t len;
		const char *text;
	} cases[] = {
		{ OPENING({ { 999, 8 }, 1 }), RECORDS(1), "999 is not an option" },
		{ OPENING({ { 0, 8 }, 1 }), RECORDS(1), "0 is not an option" },
		{ OPENING(SLOTS(1), SLOTS(1)), RECORDS(2), "slots is given twice" },
		{ OPENING(SLOTS(0)), RECORDS(1), "slots is malformed" },
		{ OPENING({ { TEST_SLOTS, 4 }, 1 }), RECORDS(1), "slots is malformed" },
		{ OPENING({ { TEST_SLOTS, UINT32_MAX }, 1 }), RECORDS(1), "slots is malformed" },
		{ OPENING(SLOTS(1)), RECORDS(1) - 1, "slots is malformed" },
		{ OPENING(SLOTS(1)), RECORDS(1) + 1, "last record" },
		{ OPENING(PAUSE(BIT(32))), RECORDS(1), "pause is out of range" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		EXPECT_EQ(-EINVAL, send_open(&self->raw, cases[i].opening, cases[i].len));
		SAYS(cases[i].text);
	}
	EXPECT_EQ(0, server_stats(_metadata, self->rig.ctx).maps);
}

TEST_F(options, an_older_client_is_refused_only_a_map_with_a_newer_option)
{
	struct stage_map *map = MAP(.capacity = 3);

	EXPECT_EQ(-EOPNOTSUPP, raw_map_open(&self->raw, "m", 0, 0));
	SAYS("option slots, which the client");
	EXPECT_EQ(1, STATS().handles);
	NUMBERS(self->rig.ctx, "plain", .memory_limit = 64);
	EXPECT_GT(raw_map_open(&self->raw, "plain", 0, 0), 0);
	EXPECT_EQ(description_size(1), self->raw.cqe.arg_len);
}

TEST_F(options, an_older_server_is_not_sent_a_newer_option)
{
	const struct stage_field field = { .dtype = STAGE_INT64 };
	struct stage_map_desc desc = { sizeof(desc), &field, 1, .capacity = 3 };
	struct stage_map *map;

	self->rig.ctx->features = STAGE_FEAT_LEASES;
	EXPECT_EQ(-EOPNOTSUPP, stage_map_open(self->rig.ctx, "m", &desc, NULL, &map));
	EXPECT_TRUE(strstr(stage_last_error(), "option slots, which the server"));
	desc.capacity = 0;
	ASSERT_OK(stage_map_open(self->rig.ctx, "m", &desc, NULL, &map));
}

/* A blocking put that the fast path serves in the hosting process takes no ring. */
static uint64_t requests_for_a_put(TH_CASE, struct stage_ctx *ctx, const char *name)
{
	struct stage_ring_stats ring = { sizeof(ring) };
	struct stage_map *map;
	uint64_t totals[2] = {};

	ASSERT_OK(stage_map_open(ctx, name, NULL, NULL, &map));
	for (int turn = 0; turn < 2; turn++) {
		for (int key = 0; key < turn * 100; key++)
			PUT(key, NUMBER(key));
		for (uint64_t cursor = 0; stage_next_ring(ctx, &cursor, &ring) > 0;)
			totals[turn] += ring.submitted;
	}
	return totals[1] - totals[0];
}

TEST_F(options, the_fast_path_serves_only_the_options_that_allow_it)
{
	ASSERT_OK(send_open(&self->raw, OPENING(PAUSE(1)), RECORDS(1)));
	EXPECT_LT(requests_for_a_put(_metadata, self->rig.ctx, "m"), 100);
	NUMBERS(self->rig.ctx, "slow", .capacity = 100);
	EXPECT_GE(requests_for_a_put(_metadata, self->rig.ctx, "slow"), 100);
}

TEST(setting_stays_within_the_range_and_the_description)
{
	struct stage_map_desc desc = { sizeof(desc), .flags = STAGE_MAP_SOFT_PLACEMENT };

	ASSERT_OK(stage_map_option_set(&desc, index_of("ordered"), 1));
	EXPECT_EQ(STAGE_MAP_ORDERED | STAGE_MAP_SOFT_PLACEMENT, desc.flags);
	ASSERT_OK(stage_map_option_set(&desc, index_of("soft_placement"), 0));
	EXPECT_EQ(STAGE_MAP_ORDERED, desc.flags);
	EXPECT_EQ(-EINVAL, stage_map_option_set(&desc, index_of("ordered"), 2));
	EXPECT_EQ(-EINVAL, stage_map_option_set(&desc, index_of("writers"), BIT(32)));
	EXPECT_EQ(-EINVAL, stage_map_option_set(&desc, UINT32_MAX, 1));
	ASSERT_OK(stage_map_option_set(&desc, index_of("writers"), 5));
	desc.size = offsetof(struct stage_map_desc, writers);
	EXPECT_EQ(-EINVAL, stage_map_option_set(&desc, index_of("writers"), 6));
	EXPECT_EQ(0, stage_map_option_get(&desc, index_of("writers")));
	EXPECT_EQ(5, desc.writers);
}

TEST_HARNESS_MAIN
