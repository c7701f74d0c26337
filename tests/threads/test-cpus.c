/* The size of a default pool, with cgroup trees that the test writes itself. */
#include <ftw.h>
#include <limits.h>
#include <sched.h>
#include <stage/threads.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/cgroup.h"
#include "harness/harness.h"
#include "mem/room.h"
#include "threads/cpus.h"

FIXTURE(quota)
{
	char dir[PATH_MAX];
};

FIXTURE_SETUP(quota)
{
	snprintf(self->dir, sizeof(self->dir), "%s/cgroup-XXXXXX", getenv("TMPDIR") ?: "/tmp");
	ASSERT_TRUE(mkdtemp(self->dir));
	ASSERT_EQ(0, chdir(self->dir));
}

static int remove_entry(const char *path, const struct stat *stat, int type, struct FTW *ftw)
{
	return remove(path);
}

FIXTURE_TEARDOWN(quota)
{
	EXPECT_EQ(0, nftw(self->dir, remove_entry, 4, FTW_DEPTH | FTW_PHYS));
}

static void write_file(struct __test_metadata *_metadata, const char *path, const char *text)
{
	FILE *file = fopen(path, "we");

	ASSERT_TRUE(file);
	fputs(text, file);
	ASSERT_EQ(0, fclose(file));
}

TEST_F(quota, the_tightest_ancestor_counts)
{
	EXPECT_EQ(UINT64_MAX, cgroup_cpus("self", "."));
	ASSERT_EQ(0, mkdir("pod", 0700));
	ASSERT_EQ(0, mkdir("pod/app", 0700));
	write_file(_metadata, "self", "0::/pod/app\n");
	write_file(_metadata, "pod/app/cpu.max", "max 100000\n");
	EXPECT_EQ(UINT64_MAX, cgroup_cpus("self", "."));
	write_file(_metadata, "pod/app/cpu.max", "800000 100000\n");
	EXPECT_EQ(8, cgroup_cpus("self", "."));
	write_file(_metadata, "pod/cpu.max", "250000 100000\n");
	EXPECT_EQ(3, cgroup_cpus("self", "."));
	write_file(_metadata, "cpu.max", "1000 100000\n");
	EXPECT_EQ(1, cgroup_cpus("self", "."));
}

TEST_F(quota, version_1_in_a_container)
{
	ASSERT_EQ(0, mkdir("cpu", 0700));
	write_file(_metadata, "cpu/cpu.cfs_period_us", "50000\n");
	write_file(_metadata, "cpu/cpu.cfs_quota_us", "200000\n");
	write_file(_metadata, "self", "garbage\n3:cpuset:/docker/abc\n");
	EXPECT_EQ(UINT64_MAX, cgroup_cpus("self", "."));
	write_file(_metadata, "self", "2:cpuacct,cpu:/docker/abc\n0::/\n");
	EXPECT_EQ(4, cgroup_cpus("self", "."));
	write_file(_metadata, "cpu/cpu.cfs_quota_us", "-1\n");
	EXPECT_EQ(UINT64_MAX, cgroup_cpus("self", "."));
}

TEST_F(quota, memory_in_both_versions)
{
	ASSERT_EQ(0, mkdir("pod", 0700));
	ASSERT_EQ(0, mkdir("memory", 0700));
	write_file(_metadata, "self", "0::/pod\n");
	write_file(_metadata, "pod/memory.max", "max\n");
	EXPECT_EQ(UINT64_MAX, cgroup_memory("self", "."));
	write_file(_metadata, "memory.max", "8589934592\n");
	EXPECT_EQ(8589934592, cgroup_memory("self", "."));
	write_file(_metadata, "pod/memory.high", "4294967296\n");
	EXPECT_EQ(4294967296, cgroup_memory("self", "."));
	write_file(_metadata, "self", "5:memory:/docker/abc\n");
	write_file(_metadata, "memory/memory.limit_in_bytes", "1048576\n");
	EXPECT_EQ(1048576, cgroup_memory("self", "."));
}

TEST_F(quota, only_strict_overcommit_bounds_memory)
{
	ASSERT_EQ(0, mkdir("sys", 0700));
	ASSERT_EQ(0, mkdir("sys/vm", 0700));
	write_file(_metadata, "meminfo",
		   "MemTotal: 9000 kB\nCommitLimit: 5000 kB\nCommitted_AS: 1000 kB\n");
	write_file(_metadata, "sys/vm/overcommit_memory", "0\n");
	EXPECT_EQ(UINT64_MAX, room_to_commit("."));
	write_file(_metadata, "sys/vm/overcommit_memory", "2\n");
	EXPECT_EQ(4000 << 10, room_to_commit("."));
}

TEST(affinity_bounds_a_default_pool)
{
	struct stage_thread_pool *pool;
	cpu_set_t one;

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	ASSERT_EQ(0, sched_setaffinity(0, sizeof(one), &one));
	ASSERT_EQ(0, stage_thread_pool_new(0, &pool));
	EXPECT_EQ(1, stage_thread_pool_size(pool));
	stage_thread_pool_free(pool);
}

TEST_HARNESS_MAIN
