/*
 * What stays on the fast path. A direct call submits nothing, and a ring's request gets no record.
 */
#include "client/ring/ring.h"
#include "server/ring/ring.h"
#include "support/process.h"

static uint64_t nr_submitted(struct stage_ctx *ctx)
{
	const struct server_ring *ring;
	uint64_t sum = 0;

	list_for_each(ring, &ctx->conn->rings, conn_link)
		sum += ring->submitted;
	return sum;
}

/* Whether a put and a pop with these options take the fast path, as calls and on a ring. */
static bool is_fast(TH_CASE, struct stage_ctx *ctx, struct stage_map *map,
		    const struct stage_opts *opts)
{
	struct stage_ring *ring = ring_new(_metadata, ctx, 2);
	uint64_t before = nr_submitted(ctx);
	bool fast;

	ASSERT_OK(stage_put(map, 1, &NUMBER(7), 1, opts));
	EXPECT_EQ(7, number_pop(_metadata, map, 1, opts));
	fast = nr_submitted(ctx) == before;
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 1), map, 1, &NUMBER(7), 1, opts));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 2), map, 1, opts));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_CQE(ring, 2, 0);
	fast = fast && !ring->server_ring->nr_touched;
	stage_ring_free(ring);
	return fast;
}

TEST(options_of_any_size_that_set_only_what_is_listed)
{
	struct {
		struct stage_opts known;
		uint64_t later;
	} opts = { { .flags = STAGE_NOWAIT, .deadline = INT64_MAX } };
	struct stage_map *map;
	struct rig rig;

	rig_open(_metadata, &rig, false, NULL);
	map = NUMBERS(rig.ctx, "m");
	for (opts.known.size = sizeof(size_t); opts.known.size <= sizeof(opts);
	     opts.known.size += 8)
		EXPECT_TRUE(is_fast(_metadata, rig.ctx, map, &opts.known));
	EXPECT_FALSE(is_fast(_metadata, rig.ctx, map, OPTS(.max_bytes = 8)));
	EXPECT_FALSE(is_fast(_metadata, rig.ctx, map, OPTS(STAGE_FIELDS(0))));
	opts.known.size = sizeof(opts);
	opts.later = 1;
	EXPECT_EQ(-EINVAL, stage_put(map, 1, &NUMBER(7), 1, &opts.known));
	rig_close(_metadata, &rig);
}

TEST(maps_with_a_ttl_or_groups)
{
	const struct stage_group groups[] = { { "a" }, { "b" } };
	struct stage_map *map, *a, *b;
	struct stage_ring *ring;
	uint64_t before;
	struct rig rig;

	rig_open(_metadata, &rig, false, NULL);
	EXPECT_TRUE(
		is_fast(_metadata, rig.ctx, NUMBERS(rig.ctx, "t", .ttl = 60 * STAGE_SEC), NULL));
	map = NUMBERS(rig.ctx, "g", .groups = groups, .nr_groups = 2);
	ASSERT_OK(stage_map_group(map, "a", &a));
	ASSERT_OK(stage_map_group(map, "b", &b));
	ring = ring_new(_metadata, rig.ctx, 2);
	before = nr_submitted(rig.ctx);
	ASSERT_OK(stage_put(map, 1, &NUMBER(7), 1, NULL));
	EXPECT_EQ(7, number_pop(_metadata, a, 1, NULL));
	EXPECT_EQ(before, nr_submitted(rig.ctx));
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 1), b, NULL));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_EQ(0, ring->server_ring->nr_touched);
	rig_close(_metadata, &rig);
}

TEST(a_handle_that_has_yet_to_hear_of_a_death)
{
	struct stage_tuple *tuple;
	struct stage_map *map;
	struct rig rig;
	pid_t writer;

	rig_open(_metadata, &rig, false, NULL);
	map = NUMBERS(rig.ctx, "m");
	writer = child_fork(_metadata);
	if (!writer) {
		ASSERT_OK(stage_map_open(rig_connect(_metadata, &rig), "m", NULL,
					 OPTS(.flags = STAGE_WATCHED), &map));
		child_exit();
	}
	child_wait(_metadata, writer);
	WAIT_UNTIL(map_stats(_metadata, map).handles == 1);
	EXPECT_TRUE(is_fast(_metadata, rig.ctx, map, NULL));
	EXPECT_EQ(-EOWNERDEAD, stage_pop(map, 1, NULL, &tuple));
	rig_close(_metadata, &rig);
}

TEST(a_put_from_another_process_words_no_error)
{
	struct stage_map *map;
	struct rig rig;

	rig_open(_metadata, &rig, true, NULL);
	map = NUMBERS(rig.ctx, "m");
	error_set("untouched");
	ASSERT_OK(stage_put(map, 1, &NUMBER(7), 1, NULL));
	EXPECT_STREQ("untouched", stage_last_error());
	rig_close(_metadata, &rig);
}

TEST_HARNESS_MAIN
