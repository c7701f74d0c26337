/* Those that wait for pool memory neither starve nor wait for each other for ever. */
#include "support/process.h"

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
	for (int i = 0; i < 2; i++) {
		struct stage_tuple *tuple;

		/* Both fields lie in one buffer, and are the popper's all the same. */
		ASSERT_OK(stage_pop(map, i, NULL, &tuple));
		EXPECT_EQ(0, number_at(tuple, 0));
		EXPECT_EQ(0, tuple->tensors[0].flags | tuple->tensors[1].flags);
		stage_tuple_release(tuple);
	}
	for (int i = 0; i < 2; i++)
		child_wait(_metadata, writers[i]);
}

TEST_F(pool, put_that_could_never_fit_does_not_wait)
{
	EXPECT_ERROR(-ENOMEM, "limit of 163840", put_fields(_metadata, self->rig.ctx, "m", 3));
}

static int put_in_full_pool(struct stage_map *map, bool batch)
{
	const struct stage_column column = { .rows = &ZEROS(8192) };

	if (batch)
		return stage_put_batch(map, NULL, 1, &column, 1, OPTS(.flags = STAGE_WAIT), NULL);
	return stage_put(map, 0, column.rows, 1, OPTS(.flags = STAGE_WAIT));
}

TEST_F(pool, the_end_of_a_map_ends_its_puts_waits)
{
	const int errors[] = { -ECONNABORTED, -EPIPE, -EIDRM };
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_buf *most = hold(_metadata, ctx, KIB(128));

	for (int i = 0; i < 6; i++) {
		struct stage_map *map = NUMBERS(ctx, "m");
		int error = errors[i / 2];
		pid_t writer = child_fork(_metadata);

		if (!writer) {
			map = NUMBERS(rig_connect(_metadata, &self->rig), "m");
			EXPECT_EQ(error, put_in_full_pool(map, i % 2));
			EXPECT_EQ(error, put_in_full_pool(map, i % 2));
			child_exit();
		}
		WAIT_UNTIL(count_waits(ctx) == 1);
		ASSERT_OK(error == -EIDRM ? stage_map_remove(ctx, "m") :
			  error == -EPIPE ? stage_finish(map) :
					    stage_abort(map, "why"));
		child_wait(_metadata, writer);
		stage_map_remove(ctx, "m");
	}
	stage_buf_release(most);
}

struct checks {
	struct stage_ctx *ctx;
	int nr;
	uint64_t age;
};

/* Notes how long the request has waited, and objects the second time. */
static int check_twice(void *arg)
{
	struct stage_wait_stats wait = { sizeof(wait) };
	struct checks *checks = arg;

	if (stage_next_wait(checks->ctx, &(uint64_t){ 0 }, &wait) > 0)
		checks->age = wait.age;
	return ++checks->nr == 2;
}

TEST_F(pool, an_interrupt_check_ends_a_wait_that_has_kept_its_place)
{
	struct stage_buf *most = hold(_metadata, self->rig.ctx, KIB(128));
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct checks checks = { self->rig.ctx };

	stage_set_interrupt_check(check_twice, &checks);
	EXPECT_EQ(-EINTR, put_in_full_pool(map, false));
	stage_set_interrupt_check(NULL, NULL);
	EXPECT_EQ(2, checks.nr);
	EXPECT_GT(checks.age, STAGE_CHECK_INTERVAL);
	EXPECT_EQ(0, count_waits(checks.ctx));
	stage_buf_release(most);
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

/* Small buffers, which a test renews one at a time, oldest first. */
struct stream {
	struct stage_buf *bufs[10];
};

static void stream_start(TH_CASE, struct stage_ctx *ctx, struct stream *stream, unsigned int nr)
{
	*stream = (struct stream){ 0 };
	for (unsigned int i = 0; i < nr; i++)
		stream->bufs[i] = hold(_metadata, ctx, KIB(16));
}

static void stream_stop(struct stream *stream)
{
	for (unsigned int i = 0; i < 10; i++)
		stage_buf_release(stream->bufs[i]);
}

/* It asks at step 1, and sets step 2. With a @slice, it waits for that long at a time. */
static pid_t start_large_waiter(TH_CASE, struct rig *rig, atomic_int *step, uint64_t slice)
{
	pid_t pid = child_fork(_metadata);
	struct stage_ctx *ctx;
	struct stage_buf *buf;
	int ret;

	if (pid)
		return pid;
	ctx = rig_connect(_metadata, rig);
	WAIT_UNTIL(*step);
	do
		ret = stage_buf_alloc(
			ctx, KIB(144),
			OPTS(.flags = STAGE_WAIT, .deadline = slice ? stage_deadline(slice) : 0),
			&buf);
	while (ret == -ETIMEDOUT);
	ASSERT_OK(ret);
	*step = 2;
	child_exit();
}

/* The stream would take each hole at once, so the pool would never have room. */
static void renew_until_served(TH_CASE, struct rig *rig, uint32_t flags, uint64_t slice)
{
	atomic_int *step = SHARED(atomic_int);
	pid_t pid = start_large_waiter(_metadata, rig, step, slice);
	struct stream stream;
	struct stage_buf *extra;

	stream_start(_metadata, rig->ctx, &stream, 10);
	*step = 1;
	WAIT_UNTIL(count_waits(rig->ctx));
	for (unsigned int i = 0; *step != 2; i = (i + 1) % 10) {
		const struct stage_opts *opts =
			OPTS(.flags = flags, .deadline = stage_deadline(STAGE_MSEC));

		/* It asks for more than there is, as a producer that retries does. */
		if (!flags && !stage_buf_alloc(rig->ctx, KIB(16), NULL, &extra))
			stage_buf_release(extra);
		stage_buf_release(stream.bufs[i]);
		stream.bufs[i] = NULL;
		stage_buf_alloc(rig->ctx, KIB(16), opts, &stream.bufs[i]);
	}
	child_wait(_metadata, pid);
	stream_stop(&stream);
}

TEST_F(pool, large_wait_is_not_starved_by_small_waits)
{
	renew_until_served(_metadata, &self->rig, STAGE_WAIT, 0);
}

TEST_F(pool, large_wait_is_not_starved_by_a_client_that_retries)
{
	renew_until_served(_metadata, &self->rig, 0, 0);
}

TEST_F(pool, wait_in_slices_keeps_its_turn)
{
	renew_until_served(_metadata, &self->rig, STAGE_WAIT, 3 * STAGE_MSEC);
}

/* The map always holds three tensors, and a put never finds the pool full. */
TEST_F(pool, large_wait_is_not_starved_by_puts_that_fit)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	atomic_int *step = SHARED(atomic_int);
	pid_t pid = start_large_waiter(_metadata, &self->rig, step, 0);
	struct stage_tuple *tuple;

	for (int i = 0; i < 3; i++)
		ASSERT_OK(stage_append(map, &ZEROS(2048), 1, NULL, NULL));
	*step = 1;
	while (*step != 2) {
		stage_append(map, &ZEROS(2048), 1,
			     OPTS(.flags = STAGE_WAIT, .deadline = stage_deadline(STAGE_MSEC)),
			     NULL);
		if (!stage_popitem(map, NOWAIT, &tuple))
			stage_tuple_release(tuple);
	}
	child_wait(_metadata, pid);
}

/* This stream frees a buffer only once it has got the next, so holding it up frees nothing. */
TEST_F(pool, those_who_are_held_up_for_a_large_wait_go_on)
{
	atomic_int *step = SHARED(atomic_int);
	pid_t pid = start_large_waiter(_metadata, &self->rig, step, 0);
	struct stream stream;

	stream_start(_metadata, self->rig.ctx, &stream, 2);
	*step = 1;
	WAIT_UNTIL(count_waits(self->rig.ctx));
	for (unsigned int i = 0; i < 10; i++) {
		struct stage_buf *next = hold(_metadata, self->rig.ctx, KIB(16));

		stage_buf_release(stream.bufs[i % 2]);
		stream.bufs[i % 2] = next;
	}
	EXPECT_EQ(1, *step);
	stream_stop(&stream);
	child_wait(_metadata, pid);
}

TEST_HARNESS_MAIN
