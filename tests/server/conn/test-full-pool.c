/* The pool runs out, says why, and recovers. */
#include <stdio.h>
#include <sys/wait.h>

#include "support/parcel.h"

#define MIB	   (1 << 20)
#define POOL_LIMIT (16 * MIB)

RIG_FIXTURE(pool, .pool_limit = POOL_LIMIT);

/* Takes all that is free, in ever smaller pieces. */
struct hoard {
	struct stage_buf *bufs[64];
	unsigned int nr;
};

static void hoard_all(TH_CASE, struct stage_ctx *ctx, struct hoard *hoard)
{
	hoard->nr = 0;
	for (size_t size = POOL_LIMIT; size >= 64; size /= 2)
		hoard->nr += !stage_buf_alloc(ctx, size, NULL, &hoard->bufs[hoard->nr]);
	ASSERT_LT(POOL_LIMIT - 64, pool_stats(_metadata, ctx).in_use);
}

static void hoard_release(struct hoard *hoard)
{
	while (hoard->nr)
		stage_buf_release(hoard->bufs[--hoard->nr]);
}

static void await_one_parked(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_ring_stats stats = { sizeof(stats) };

	for (uint64_t cursor = 0; !stats.parked; rig_pause())
		if (stage_next_ring(ctx, &cursor, &stats) != 1)
			cursor = 0;
}

TEST_F(pool, refusal_names_the_need_the_limit_and_the_holders)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *map = NUMBERS(ctx, "glutton");
	struct stage_buf *buf = painted_buf(_metadata, ctx, 9 * MIB, 1), *kept;
	char holders[128];

	ASSERT_OK(stage_put(map, 1, &BUF_TENSOR(buf), 1, NULL));
	stage_buf_release(buf);
	kept = painted_buf(_metadata, ctx, 5 * MIB, 2);
	snprintf(holders, sizeof(holders),
		 "map \"glutton\" (9437184 bytes), process %d (5242880 bytes)", getpid());
	EXPECT_ERROR(-ENOMEM, "3145728 bytes", stage_buf_alloc(ctx, 3 * MIB, NULL, &buf));
	EXPECT_TRUE(strstr(stage_last_error(), "limit of 16777216"));
	EXPECT_TRUE(strstr(stage_last_error(), holders));
	EXPECT_EQ(1, pool_stats(_metadata, ctx).refusals);

	stage_buf_release(kept);
	ASSERT_OK(stage_clear(map));
	stage_buf_release(painted_buf(_metadata, ctx, POOL_LIMIT, 3));
}

TEST_F(pool, when_full_puts_fail_whole_and_reads_still_work)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct hoard hoard;

	ASSERT_OK(stage_put(map, 1, &NUMBER(10), 1, NULL));
	hoard_all(_metadata, self->rig.ctx, &hoard);
	EXPECT_ERROR(-ENOMEM, "largest holders", stage_put(map, 2, &ZEROS(8192), 1, NULL));
	EXPECT_ERROR(-ENOMEM, "largest holders", stage_put(map, 2, &NUMBER(20), 1, NULL));
	EXPECT_EQ(1, stage_size(map));
	EXPECT_EQ(10, number_pop(_metadata, map, 1, NULL));
	hoard_release(&hoard);
	parcels_pass(_metadata, self->rig.ctx, 50);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).in_use);
}

TEST_F(pool, waiting_ends_at_the_deadline_or_at_once_if_hopeless)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	const struct stage_opts *soon =
		OPTS(.flags = STAGE_WAIT, .deadline = stage_deadline(5 * STAGE_MSEC));
	struct stage_buf *buf;
	struct hoard hoard;

	hoard_all(_metadata, self->rig.ctx, &hoard);
	EXPECT_ERROR(-ETIMEDOUT, "largest holders", stage_buf_alloc(self->rig.ctx, 64, soon, &buf));
	EXPECT_ERROR(-ETIMEDOUT, "largest holders", stage_put(map, 1, &NUMBER(1), 1, soon));
	EXPECT_ERROR(
		-ENOMEM, "limit of",
		stage_buf_alloc(self->rig.ctx, POOL_LIMIT + 1, OPTS(.flags = STAGE_WAIT), &buf));
	hoard_release(&hoard);
}

TEST_F(pool, release_wakes_allocations_and_puts_that_wait)
{
	const struct stage_opts *patient = OPTS(.flags = STAGE_WAIT);
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct hoard hoard;

	for (int kind = 0; kind < 3; kind++) {
		struct stage_buf *buf;
		pid_t pid;

		hoard_all(_metadata, self->rig.ctx, &hoard);
		pid = child_fork(_metadata);
		if (!pid) {
			struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);

			map = NUMBERS(ctx, "m");
			ASSERT_OK(kind ? stage_put(map, kind, &ZEROS(kind == 1 ? 1 : 8192), 1,
						   patient) :
					 stage_buf_alloc(ctx, MIB, patient, &buf));
			child_exit();
		}
		await_one_parked(_metadata, self->rig.ctx);
		hoard_release(&hoard);
		child_wait(_metadata, pid);
		EXPECT_EQ(!!kind, stage_size(map));
		ASSERT_OK(stage_clear(map));
		WAIT_UNTIL(!pool_stats(_metadata, self->rig.ctx).in_use);
	}
}

TEST_F(pool, death_of_the_holder_wakes_a_waiter)
{
	atomic_int *ready = SHARED(atomic_int);
	pid_t pid = child_fork(_metadata);
	struct stage_buf *buf;

	if (!pid) {
		struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);

		painted_buf(_metadata, ctx, POOL_LIMIT, 1);
		*ready = 1;
		await_one_parked(_metadata, ctx);
		raise(SIGKILL);
	}
	WAIT_UNTIL(*ready);
	ASSERT_OK(stage_buf_alloc(self->rig.ctx, MIB, OPTS(.flags = STAGE_WAIT), &buf));
	stage_buf_release(buf);
}

TEST_F(pool, shelves_are_taken_back_from_a_stopped_client)
{
	atomic_int *stocked = SHARED(atomic_int);
	pid_t pid = child_fork(_metadata);
	struct stage_buf *buf;
	int status;

	if (!pid) {
		struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);

		while (!pool_stats(_metadata, ctx).cached)
			stage_buf_release(painted_buf(_metadata, ctx, MIB, 1));
		*stocked = 1;
		raise(SIGSTOP);
		EXPECT_EQ(-ENOMEM, stage_buf_alloc(ctx, MIB, NULL, &buf));
		child_exit();
	}
	ASSERT_EQ(pid, waitpid(pid, &status, WUNTRACED));
	ASSERT_TRUE(*stocked);
	buf = painted_buf(_metadata, self->rig.ctx, POOL_LIMIT, 2);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).cached);
	ASSERT_EQ(0, kill(pid, SIGCONT));
	child_wait(_metadata, pid);
	stage_buf_release(buf);
}

TEST(idle_pages_return_to_the_system)
{
	struct stage_buf *kept;
	struct rig rig;

	rig_open(_metadata, &rig, true, NULL);
	kept = painted_buf(_metadata, rig.ctx, MIB, 7);
	for (int i = 0; i < 4; i++)
		stage_buf_release(painted_buf(_metadata, rig.ctx, 8 * MIB, 1));
	EXPECT_LE(9 * MIB, pool_stats(_metadata, rig.ctx).resident);
	/* Where shared memory has huge pages, the one under the kept buffer stays whole. */
	while (pool_stats(_metadata, rig.ctx).resident > 2 * MIB)
		usleep(50000);
	EXPECT_TRUE(is_painted(stage_buf_data(kept), MIB, 7));
	stage_buf_release(kept);
	rig_close(_metadata, &rig);
}

TEST_HARNESS_MAIN
