/* Those that wait for pool memory never wait for each other. */
#include "support/rig.h"

#define KIB(nr) ((nr) << 10)

/* Room for one put of two 64 KiB fields, or for one field of each of two puts. */
RIG_FIXTURE(pool, .pool_limit = KIB(160));

static struct stage_buf *hold(TH_CASE, struct stage_ctx *ctx, size_t size)
{
	struct stage_buf *buf;

	ASSERT_OK(stage_buf_alloc(ctx, size, OPTS(.flags = STAGE_WAIT), &buf));
	return buf;
}

static int count_waits(struct stage_ctx *ctx)
{
	struct stage_wait_stats wait = { sizeof(wait) };
	uint64_t cursor = 0;
	int nr = 0;

	while (stage_next_wait(ctx, &cursor, &wait) > 0)
		nr++;
	return nr;
}

static int put_fields(TH_CASE, struct stage_ctx *ctx, const char *name, unsigned int nr)
{
	const struct stage_tensor tensors[] = { ZEROS(8192), ZEROS(8192), ZEROS(8192) };

	return stage_append(NUMBERS(ctx, name, .nr_fields = nr), tensors, nr,
			    OPTS(.flags = STAGE_WAIT), NULL);
}

TEST_F(pool, puts_of_several_fields_take_turns)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .nr_fields = 2);
	struct stage_buf *all = hold(_metadata, self->rig.ctx, KIB(160));
	pid_t writers[2];

	for (int i = 0; i < 2; i++) {
		writers[i] = child_fork(_metadata);
		if (!writers[i]) {
			ASSERT_OK(
				put_fields(_metadata, rig_connect(_metadata, &self->rig), "m", 2));
			child_exit();
		}
	}
	WAIT_UNTIL(count_waits(self->rig.ctx) == 2);
	stage_buf_release(all);
	for (int i = 0; i < 2; i++)
		EXPECT_EQ(0, number_pop(_metadata, map, i, NULL));
	for (int i = 0; i < 2; i++)
		child_wait(_metadata, writers[i]);
}

TEST_F(pool, put_that_could_never_fit_does_not_wait)
{
	EXPECT_ERROR(-ENOMEM, "limit of 163840", put_fields(_metadata, self->rig.ctx, "m", 3));
}

TEST_F(pool, put_that_has_waited_is_not_refused_for_its_records)
{
	struct stage_buf *rest = hold(_metadata, self->rig.ctx, KIB(32));

	EXPECT_EQ(0, put_fields(_metadata, self->rig.ctx, "m", 2));
	EXPECT_EQ(-ENOMEM, stage_put(NUMBERS(self->rig.ctx, "other"), 1, &NUMBER(1), 1, NULL));
	stage_buf_release(rest);
}

TEST_F(pool, small_wait_passes_a_large_one)
{
	struct stage_buf *first = hold(_metadata, self->rig.ctx, KIB(64));
	struct stage_buf *second = hold(_metadata, self->rig.ctx, KIB(96));
	pid_t waiters[2];

	for (int i = 0; i < 2; i++) {
		waiters[i] = child_fork(_metadata);
		if (!waiters[i]) {
			hold(_metadata, rig_connect(_metadata, &self->rig), i ? KIB(16) : KIB(128));
			child_exit();
		}
		WAIT_UNTIL(count_waits(self->rig.ctx) == i + 1);
	}
	stage_buf_release(second);
	child_wait(_metadata, waiters[1]);
	stage_buf_release(first);
	child_wait(_metadata, waiters[0]);
}

TEST_HARNESS_MAIN
