/* A server that is short of descriptors, and processes that are refused io_uring or pidfds. */
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "core/util.h"
#include "support/parcel.h"
#include "support/raw.h"

static void limit_fds(TH_CASE, pid_t pid, rlim_t nr)
{
	struct rlimit limit;

	ASSERT_EQ(0, prlimit(pid, RLIMIT_NOFILE, NULL, &limit));
	limit.rlim_cur = nr;
	ASSERT_EQ(0, prlimit(pid, RLIMIT_NOFILE, &limit, NULL));
}

/* Each descriptor more takes the connection one step further before it fails. */
TEST(server_short_of_descriptors_refuses_with_a_reason_and_recovers)
{
	struct stage_ctx *ctx;
	unsigned int fds, room;
	struct rig rig;
	int ret;

	rig_open(_metadata, &rig, true, NULL);
	/* A put that copies opens a second ring, which is better done while it can be. */
	parcels_pass(_metadata, rig.ctx, 50);
	fds = count_fds(_metadata, rig.server);
	for (room = 0;; room++) {
		limit_fds(_metadata, rig.server, fds + room - 4);
		ret = stage_open(rig.endpoint, NULL, &ctx);
		if (!ret)
			break;
		EXPECT_ERROR(-EMFILE, "refused", ret);
		EXPECT_TRUE(strstr(stage_last_error(), "ulimit -n") ||
			    strstr(stage_last_error(), strerror(EMFILE)));
		parcels_pass(_metadata, rig.ctx, 4);
		WAIT_UNTIL(count_fds(_metadata, rig.server) == fds);
	}
	EXPECT_LT(4, room);
	EXPECT_LE(1, server_stats(_metadata, rig.ctx).refused);
	limit_fds(_metadata, rig.server, 256);
	parcels_pass(_metadata, ctx, 4);
	stage_close(ctx);
	rig_close(_metadata, &rig);
}

/* Not even the spare descriptor helps here, so the connection stays queued. */
TEST(server_with_no_descriptor_at_all_does_not_spin)
{
	uint64_t sleeps;
	struct raw raw;
	struct rig rig;

	rig_open(_metadata, &rig, true, NULL);
	parcels_pass(_metadata, rig.ctx, 50);
	limit_fds(_metadata, rig.server, 3);
	sleeps = server_stats(_metadata, rig.ctx).sleeps;
	ASSERT_OK(raw_dial(&raw, rig.endpoint));
	/* A loop that spun on the listener would go round many thousands of times meanwhile. */
	usleep(100000);
	EXPECT_GT(sleeps + 100, server_stats(_metadata, rig.ctx).sleeps);
	parcels_pass(_metadata, rig.ctx, 4);

	limit_fds(_metadata, rig.server, 256);
	EXPECT_EQ(0, raw_ask(&raw, &RAW_MSG(STAGE_MSG_HELLO, 0), sizeof(struct stage_msg)));
	raw_close(&raw);
	rig_close(_metadata, &rig);
}

FIXTURE(filter)
{
	struct rig rig;
};

FIXTURE_VARIANT(filter)
{
	int syscall, err;
};

FIXTURE_VARIANT_ADD(filter, setup_eperm){ SYS_io_uring_setup, EPERM };
FIXTURE_VARIANT_ADD(filter, setup_enosys){ SYS_io_uring_setup, ENOSYS };
FIXTURE_VARIANT_ADD(filter, enter_eperm){ SYS_io_uring_enter, EPERM };

FIXTURE_SETUP(filter)
{
	refuse_syscall(_metadata, variant->syscall, variant->err);
	unsetenv("STAGE_IO");
}

TEST_F(filter, epoll_is_chosen_and_reported)
{
	struct stage_tuple *tuple;

	rig_open(_metadata, &self->rig, true, NULL);
	EXPECT_EQ(STAGE_IO_EPOLL, server_stats(_metadata, self->rig.ctx).io);
	parcels_pass(_metadata, self->rig.ctx, 20);
	EXPECT_EQ(-ETIMEDOUT, stage_pop(NUMBERS(self->rig.ctx, "m"), 1,
					OPTS(.deadline = stage_deadline(2 * STAGE_MSEC)), &tuple));
	rig_close(_metadata, &self->rig);
}

TEST_F(filter, io_uring_that_is_insisted_on_fails)
{
	struct stage_ctx *ctx;

	setenv("STAGE_IO", "uring", 1);
	EXPECT_ERROR(-variant->err, "io_uring", stage_open(NULL, NULL, &ctx));
}

TEST(without_pidfds_the_socket_tells_of_a_death)
{
	struct stage_tuple *tuple;
	struct stage_map *map;
	struct rig rig;
	pid_t writer;

	refuse_syscall(_metadata, SYS_pidfd_open, EPERM);
	rig_open(_metadata, &rig, true, NULL);
	map = NUMBERS(rig.ctx, "m");
	writer = child_fork(_metadata);
	if (!writer) {
		ASSERT_OK(stage_map_open(rig_connect(_metadata, &rig), "m", NULL,
					 OPTS(.flags = STAGE_WATCHED), &map));
		raise(SIGKILL);
	}
	EXPECT_EQ(-EOWNERDEAD, stage_pop(map, 1, NULL, &tuple));
	rig_kill_server(_metadata, &rig);
	EXPECT_EQ(-ECONNRESET, stage_pop(map, 1, NULL, &tuple));
	rig_close(_metadata, &rig);
}

TEST_HARNESS_MAIN
