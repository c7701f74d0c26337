/* Readers hear of a watched writer's death, and what it held is reclaimed. */
#include <stdio.h>

#include "support/parcel.h"

RIG_FIXTURE(writer);

#define BUF_SIZE (1 << 20)

enum ending {
	LINGER,
	LINGER_WITH_CLONE,
	CLOSE_HANDLE,
	CLOSE_CONTEXT,
	JUST_EXIT,
};

static struct stage_map *pairs(TH_CASE, struct stage_ctx *ctx)
{
	return NUMBERS(ctx, "pairs", .nr_fields = 2);
}

/* It puts the first field of @key, and has a buffer in hand for the second. */
static pid_t start_writer(TH_CASE, struct rig *rig, int64_t key, uint32_t flags, enum ending ending)
{
	atomic_int *ready = SHARED(atomic_int);
	pid_t pid = child_fork(_metadata);
	struct stage_ctx *ctx;
	struct stage_map *map;

	if (pid) {
		WAIT_UNTIL(*ready);
		return pid;
	}
	ctx = rig_connect(_metadata, rig);
	ASSERT_OK(stage_map_open(ctx, "pairs", NULL, OPTS(.flags = flags), &map));
	painted_buf(_metadata, ctx, BUF_SIZE, 1);
	ASSERT_OK(stage_put(map, key, &NUMBER(70), 1, OPTS(STAGE_FIELDS(0))));
	if (ending == LINGER_WITH_CLONE)
		clone_lingerer(_metadata);
	if (ending == LINGER || ending == LINGER_WITH_CLONE)
		child_linger(ready);
	if (ending == CLOSE_HANDLE)
		stage_map_close(map);
	if (ending == CLOSE_CONTEXT)
		stage_close(ctx);
	*ready = 1;
	child_exit();
}

/* Each writer holds one buffer until the server has dealt with its end. */
static void await_writers_gone(TH_CASE, struct rig *rig)
{
	WAIT_UNTIL(!pool_stats(_metadata, rig->ctx).buffers);
}

static const char *obituary(pid_t pid)
{
	static char text[32];

	snprintf(text, sizeof(text), "process %d,", pid);
	return text;
}

static void expect_news(TH_CASE, struct stage_map *map, pid_t dead)
{
	struct stage_tuple *tuple;

	EXPECT_ERROR(-EOWNERDEAD, obituary(dead), stage_pop(map, 7, NULL, &tuple));
}

static void expect_no_news(TH_CASE, struct stage_map *map)
{
	struct stage_tuple *tuple;

	EXPECT_EQ(-EAGAIN, stage_pop(map, 7, NOWAIT, &tuple));
}

static void kill_and_replace(TH_CASE, struct rig *rig, enum ending ending)
{
	struct stage_map *map = pairs(_metadata, rig->ctx);
	struct stage_ring *ring = ring_new(_metadata, rig->ctx, 2);
	pid_t writer = start_writer(_metadata, rig, 7, STAGE_WATCHED, ending), replacement;
	const struct stage_cqe *cqe;
	struct stage_tuple *tuple;
	uint64_t killed_at;

	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 7, NULL));
	ring_expect_parked(_metadata, ring);
	EXPECT_LE(BUF_SIZE, pool_stats(_metadata, rig->ctx).in_use);
	killed_at = stage_deadline(0);
	ASSERT_EQ(0, kill(writer, SIGKILL));
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
	TH_LOG("the reader heard after %.2f ms", (double)(stage_deadline(0) - killed_at) / 1e6);
	EXPECT_ERROR(-EOWNERDEAD, obituary(writer), stage_cqe_result(ring, cqe));
	EXPECT_EQ(writer, cqe->value);
	EXPECT_EQ(0, pool_stats(_metadata, rig->ctx).buffers);
	EXPECT_EQ(1, stage_incomplete_size(map));

	replacement = child_fork(_metadata);
	if (!replacement) {
		map = pairs(_metadata, rig_connect(_metadata, rig));
		ASSERT_OK(stage_put(map, 7, &NUMBER(71), 1, OPTS(STAGE_FIELDS(1))));
		child_exit();
	}
	ASSERT_OK(stage_pop(map, 7, NULL, &tuple));
	EXPECT_EQ(70, number_at(tuple, 0));
	EXPECT_EQ(71, number_at(tuple, 1));
	stage_tuple_release(tuple);
	child_wait(_metadata, replacement);
	EXPECT_EQ(0, pool_stats(_metadata, rig->ctx).in_use);
}

TEST_F(writer, death_reaches_the_reader_and_a_replacement_completes_the_key)
{
	kill_and_replace(_metadata, &self->rig, LINGER);
}

/* No socket hangs up here. Only the pidfd tells. */
TEST_F(writer, death_is_noticed_while_a_clone_holds_its_descriptors)
{
	kill_and_replace(_metadata, &self->rig, LINGER_WITH_CLONE);
}

TEST_F(writer, each_handle_that_was_open_hears_once)
{
	struct stage_map *busy = pairs(_metadata, self->rig.ctx);
	struct stage_map *idle = pairs(_metadata, self->rig.ctx);
	struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 3);
	pid_t writer = start_writer(_metadata, &self->rig, 7, STAGE_WATCHED, LINGER);

	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), busy, 7, NULL));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 2), busy, 8, NULL));
	ring_expect_parked(_metadata, ring);
	child_kill(_metadata, writer);
	EXPECT_CQE(ring, 1, -EOWNERDEAD);
	ring_expect_parked(_metadata, ring);
	expect_no_news(_metadata, busy);
	expect_no_news(_metadata, pairs(_metadata, self->rig.ctx));

	/* A read that need not wait is served, and the news keeps. */
	ASSERT_OK(stage_put(idle, 1, (struct stage_tensor[]){ NUMBER(10), NUMBER(11) }, 2, NULL));
	EXPECT_EQ(10, number_pop(_metadata, idle, 1, NULL));
	expect_news(_metadata, idle, writer);
	expect_no_news(_metadata, idle);
}

TEST_F(writer, deaths_are_told_in_order_and_exit_is_one)
{
	struct stage_map *map = pairs(_metadata, self->rig.ctx);
	pid_t writers[3];

	for (int i = 0; i < 3; i++) {
		writers[i] = start_writer(_metadata, &self->rig, i, STAGE_WATCHED, JUST_EXIT);
		child_wait(_metadata, writers[i]);
		await_writers_gone(_metadata, &self->rig);
	}
	for (int i = 0; i < 3; i++)
		expect_news(_metadata, map, writers[i]);
	expect_no_news(_metadata, map);
}

TEST_F(writer, closing_is_no_death_and_unwatched_writers_go_unmourned)
{
	struct stage_map *map = pairs(_metadata, self->rig.ctx);

	child_wait(_metadata, start_writer(_metadata, &self->rig, 1, STAGE_WATCHED, CLOSE_HANDLE));
	child_wait(_metadata, start_writer(_metadata, &self->rig, 2, STAGE_WATCHED, CLOSE_CONTEXT));
	child_kill(_metadata, start_writer(_metadata, &self->rig, 3, 0, LINGER));
	await_writers_gone(_metadata, &self->rig);
	expect_no_news(_metadata, map);
	EXPECT_EQ(3, stage_incomplete_size(map));
}

TEST_F(writer, abandoning_a_watched_handle_is_a_death)
{
	struct stage_map *map = pairs(_metadata, self->rig.ctx), *watched;

	stage_map_abandon(NULL);
	stage_map_abandon(pairs(_metadata, self->rig.ctx));
	expect_no_news(_metadata, map);
	for (int i = 0; i < 2; i++) {
		ASSERT_OK(stage_map_open(self->rig.ctx, "pairs", NULL, OPTS(.flags = STAGE_WATCHED),
					 &watched));
		stage_map_abandon(watched);
		expect_news(_metadata, map, getpid());
		expect_no_news(_metadata, map);
	}
	EXPECT_EQ(1, map_stats(_metadata, map).handles);
}

TEST_F(writer, parked_put_goes_with_its_process)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .capacity = 1);
	pid_t writer;

	ASSERT_OK(stage_put(map, 1, &NUMBER(10), 1, NULL));
	writer = child_fork(_metadata);
	if (!writer) {
		map = NUMBERS(rig_connect(_metadata, &self->rig), "m", .capacity = 1);
		ASSERT_OK(stage_put(map, 2, &ZEROS(8192), 1, NULL));
		child_exit();
	}
	WAIT_UNTIL(map_stats(_metadata, map).parked_puts);
	child_kill(_metadata, writer);
	await_writers_gone(_metadata, &self->rig);
	EXPECT_EQ(10, number_pop(_metadata, map, 1, NULL));
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_HARNESS_MAIN
