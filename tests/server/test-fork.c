/* A forked child has no part in its parent's contexts, and cannot disturb them. */
#include <fcntl.h>
#include <pthread.h>

#include "support/parcel.h"

RIG_FIXTURE(forking);

TEST_F(forking, inherited_objects_fail_and_releasing_them_does_nothing)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *map = NUMBERS(ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, ctx, 2);
	struct stage_buf *buf = painted_buf(_metadata, ctx, 4096, 1);
	struct stage_tuple *tuple;
	pid_t pid;

	ASSERT_OK(stage_put(map, 1, &ZEROS(1024), 1, NULL));
	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 2, NULL));
	ring_expect_parked(_metadata, ring);
	pid = child_fork(_metadata);
	if (!pid) {
		struct stage_server_stats stats = { sizeof(stats) };
		struct stage_ring_stats ring_stats = { sizeof(ring_stats) };
		const struct stage_cqe *cqe;

		EXPECT_ERROR(-EBADF, "after fork()", stage_put(map, 3, &NUMBER(3), 1, NULL));
		EXPECT_EQ(-EBADF, stage_pop(map, 3, NULL, &tuple));
		EXPECT_EQ(-EBADF, stage_clear(map));
		EXPECT_EQ(-EBADF, stage_size(map));
		EXPECT_EQ(-EBADF, stage_map_open(ctx, "m", NULL, NULL, &map));
		EXPECT_EQ(-EBADF, stage_map_remove(ctx, "m"));
		EXPECT_EQ(-EBADF, stage_buf_alloc(ctx, 4096, NULL, &buf));
		EXPECT_EQ(-EBADF, stage_server_stat(ctx, &stats));
		EXPECT_EQ(-EBADF, stage_ring_stat(ring, &ring_stats));
		EXPECT_EQ(-EBADF, stage_ring_new(ctx, 1, &ring));
		EXPECT_EQ(-EBADF, stage_ring_submit(ring));
		EXPECT_EQ(-EBADF, stage_ring_wait_cqe(ring, 0, &cqe));
		EXPECT_EQ(-EBADF, stage_ring_cancel_all(ring, 0));
		EXPECT_EQ(-EBADF, stage_ring_fd(ring));
		EXPECT_EQ(-EBADF, stage_ring_arm(ring));
		EXPECT_NULL(stage_ring_get_sqe(ring));
		EXPECT_NULL(stage_ring_peek_cqe(ring));
		stage_ring_cqe_seen(ring);
		stage_tuple_release(tuple);
		stage_buf_release(buf);
		stage_ring_free(ring);
		stage_map_close(map);
		stage_close(ctx);

		ASSERT_OK(stage_open(stage_endpoint(ctx), NULL, &ctx));
		ASSERT_OK(stage_put(NUMBERS(ctx, "m"), 2, &NUMBER(2), 1, NULL));
		child_exit();
	}
	child_wait(_metadata, pid);
	EXPECT_CQE(ring, 1, 0);
	EXPECT_EQ(2, pool_stats(_metadata, ctx).buffers);
	stage_tuple_release(tuple);
	stage_buf_release(buf);
	EXPECT_EQ(0, pool_stats(_metadata, ctx).buffers);
}

/*
 * Allocates nothing: a sanitizer's allocator may have been locked at the fork. Leaves out files
 * that are open only for reading, as a cgroup's are for a moment in stage_open(): those hold
 * nothing.
 */
static unsigned int count_open_fds(void)
{
	unsigned int nr = 0;

	for (int fd = 0; fd < 256; fd++)
		nr += fcntl(fd, F_GETFD) >= 0 && (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
	return nr;
}

TEST(child_keeps_the_application_s_descriptors)
{
	struct stage_ctx *ctx;
	unsigned int before;
	pid_t pid;

	/* These take over numbers that were the library's. */
	ASSERT_OK(stage_open(NULL, NULL, &ctx));
	stage_close(ctx);
	for (int i = 0; i < 16; i++)
		ASSERT_LE(0, dup(STDOUT_FILENO));
	before = count_open_fds();
	ASSERT_OK(stage_open(NULL, NULL, &ctx));
	ASSERT_OK(stage_ring_fd(ring_new(_metadata, ctx, 1)));
	EXPECT_LT(before, count_open_fds());
	pid = child_fork(_metadata);
	if (!pid) {
		EXPECT_EQ(before, count_open_fds());
		child_exit();
	}
	child_wait(_metadata, pid);
	stage_close(ctx);
}

struct bustle {
	struct __test_metadata *metadata;
	struct rig rig;
	atomic_int rounds;
	atomic_bool stop;
};

/* Makes and closes every kind of descriptor that a client or the server has for a client. */
static void *keep_busy(void *arg)
{
	struct bustle *bustle = arg;
	TH_CASE = bustle->metadata;

	for (; !bustle->stop; bustle->rounds++) {
		struct stage_ring *ring = ring_new(_metadata, bustle->rig.ctx, 1);
		struct stage_ctx *ctx = rig_connect(_metadata, &bustle->rig);

		ASSERT_OK(stage_ring_fd(ring));
		parcels_pass(_metadata, ctx, 1);
		stage_close(ctx);
		stage_ring_free(ring);
	}
	return NULL;
}

TEST(child_of_a_busy_process_holds_nothing_and_can_reconnect)
{
	unsigned int before = count_open_fds();
	struct bustle bustle = { _metadata };
	pthread_t threads[2];

	rig_open(_metadata, &bustle.rig, false, NULL);
	for (int i = 0; i < 2; i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, keep_busy, &bustle));
	for (int forks = 0; forks < 50 || bustle.rounds < 50; forks++) {
		pid_t pid = child_fork(_metadata);

		if (!pid) {
			EXPECT_EQ(before, count_open_fds());
			if (!under_sanitizer()) {
				EXPECT_EQ(0, count_mappings(_metadata, getpid(), "libstage-ring"));
				parcels_pass(_metadata, rig_connect(_metadata, &bustle.rig), 1);
			}
			child_exit();
		}
		child_wait(_metadata, pid);
	}
	bustle.stop = true;
	for (int i = 0; i < 2; i++)
		pthread_join(threads[i], NULL);
	rig_close(_metadata, &bustle.rig);
}

TEST_HARNESS_MAIN
