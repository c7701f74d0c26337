/* A thread's wait involves no other thread, and leaves nothing behind that could interrupt it. */
#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "support/process.h"

RIG_FIXTURE(sleep, .flags = STAGE_OPEN_NO_SPIN);

/*
 * A thread that has waited in the library, and then waits for a byte in a system call of its own.
 */
struct bystander {
	pthread_t thread;
	struct stage_ctx *ctx;
	struct stage_map *map;
	int pipe[2];
	bool stuck;
	atomic_int waiting;
	int result;
};

static int sleep_in_library(struct stage_map *map)
{
	struct stage_tuple *tuple;

	return stage_pop(map, 1, OPTS(.deadline = stage_deadline(20 * STAGE_MSEC)), &tuple);
}

static int await_byte(struct bystander *bystander)
{
	struct epoll_event event = { EPOLLIN };
	int group = epoll_create1(0), ret;

	epoll_ctl(group, EPOLL_CTL_ADD, bystander->pipe[0], &event);
	bystander->waiting = 1;
	ret = epoll_wait(group, &event, 1, -1);
	close(group);
	return ret < 0 ? -errno : ret;
}

/* Like disk I/O, this runs none of the kernel's deferred work for the thread until it is over. */
static int await_byte_stuck(struct bystander *bystander)
{
	long pid;
	int status;

	bystander->waiting = 1;
	pid = syscall(SYS_clone, CLONE_VFORK | SIGCHLD, 0, 0, 0, 0);
	if (!pid)
		syscall(SYS_exit, syscall(SYS_read, bystander->pipe[0], &status, 1));
	return waitpid((pid_t)pid, &status, 0) == pid ? WEXITSTATUS(status) : -errno;
}

static void *stand_by(void *arg)
{
	struct bystander *bystander = arg;
	const struct stage_field field = { .dtype = STAGE_INT64 };

	if (!bystander->map && !stage_open(NULL, NULL, &bystander->ctx))
		stage_map_open(bystander->ctx, "m",
			       STAGE_OPTS(stage_map_desc, .fields = &field, .nr_fields = 1), NULL,
			       &bystander->map);
	sleep_in_library(bystander->map);
	bystander->result = bystander->stuck ? await_byte_stuck(bystander) : await_byte(bystander);
	return NULL;
}

static void bystander_start(TH_CASE, struct bystander *bystander)
{
	ASSERT_EQ(0, pipe(bystander->pipe));
	ASSERT_EQ(0, pthread_create(&bystander->thread, NULL, stand_by, bystander));
	WAIT_UNTIL(bystander->waiting);
}

static void bystander_expect_undisturbed(TH_CASE, struct bystander *bystander)
{
	ASSERT_EQ(1, write(bystander->pipe[1], "", 1));
	pthread_join(bystander->thread, NULL);
	EXPECT_EQ(1, bystander->result);
}

TEST_F(sleep, another_threads_wait_does_not_interrupt)
{
	struct bystander bystander = { .map = NUMBERS(self->rig.ctx, "m") };

	bystander_start(_metadata, &bystander);
	EXPECT_EQ(-ETIMEDOUT, sleep_in_library(bystander.map));
	EXPECT_EQ(-ETIMEDOUT, sleep_in_library(bystander.map));
	bystander_expect_undisturbed(_metadata, &bystander);
}

TEST_F(sleep, a_thread_that_is_stuck_in_the_kernel_holds_up_no_other)
{
	struct bystander bystander = { .map = NUMBERS(self->rig.ctx, "m"), .stuck = true };

	bystander_start(_metadata, &bystander);
	/*
	 * With the rig's long grace, only the server's doorbell can end these before the case does.
	 */
	EXPECT_EQ(-ETIMEDOUT, sleep_in_library(bystander.map));
	EXPECT_EQ(-ETIMEDOUT, sleep_in_library(bystander.map));
	bystander_expect_undisturbed(_metadata, &bystander);
}

TEST(closing_interrupts_no_thread_that_opened_or_waited)
{
	struct bystander bystander = { 0 };

	bystander_start(_metadata, &bystander);
	stage_close(bystander.ctx);
	/* The kernel takes an io_uring down some tens of milliseconds after its close. */
	usleep(200000);
	bystander_expect_undisturbed(_metadata, &bystander);
}

/* The thread's poll of the first ring's doorbell must not pass for one of the second's. */
TEST_F(sleep, a_descriptor_whose_number_is_used_again_is_watched_anew)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	const struct stage_cqe *cqe;

	for (int i = 0; i < 3; i++) {
		struct stage_ring *ring = ring_new(_metadata, self->rig.ctx, 2);

		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, 1,
					 OPTS(.deadline = stage_deadline(5 * STAGE_MSEC))));
		EXPECT_CQE(ring, 1, -ETIMEDOUT);
		ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 2), map, 1, NULL));
		EXPECT_EQ(-ETIMEDOUT, stage_ring_wait_cqe(ring, stage_deadline(STAGE_MSEC), &cqe));
		stage_ring_free(ring);
	}
}

static void *only_sleep(void *map)
{
	sleep_in_library(map);
	return NULL;
}

TEST_F(sleep, a_thread_takes_its_io_uring_with_it)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	unsigned int mappings = count_mappings(_metadata, getpid(), "io_uring");
	unsigned int fds = count_fds(_metadata, getpid());
	pthread_t thread;

	ASSERT_EQ(0, pthread_create(&thread, NULL, only_sleep, map));
	pthread_join(thread, NULL);
	EXPECT_EQ(mappings, count_mappings(_metadata, getpid(), "io_uring"));
	EXPECT_EQ(fds, count_fds(_metadata, getpid()));
}

TEST_HARNESS_MAIN
