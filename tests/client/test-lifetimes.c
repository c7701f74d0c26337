/* Buffers that outlive their context or their server, and those that a forked child inherits. */
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "core/util.h"
#include "support/parcel.h"

#define MIB (1 << 20)

RIG_FIXTURE(life, .pool_limit = 16 * MIB);

static unsigned int resident_pages(TH_CASE, void *data, size_t size)
{
	unsigned char pages[MIB / 4096] = { 0 };
	unsigned int nr = 0;

	ASSERT_EQ(0, mincore(data, size, pages));
	for (size_t i = 0; i < sizeof(pages); i++)
		nr += pages[i] & 1;
	return nr;
}

/* Whether this system lets a close hold up other threads' writes to shared memory. */
static bool can_guard_writes(void)
{
#ifdef UFFD_FEATURE_WP_HUGETLBFS_SHMEM
	int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
	bool can = !ioctl(fd, UFFDIO_API,
			  &(struct uffdio_api){ UFFD_API, UFFD_FEATURE_WP_HUGETLBFS_SHMEM });

	close(fd);
	return can;
#else
	return false;
#endif
}

FIXTURE(closed)
{
	struct rig rig;
};

FIXTURE_VARIANT(closed)
{
	bool refuse_userfaultfd;
};

FIXTURE_VARIANT_ADD(closed, plain){ false };
FIXTURE_VARIANT_ADD(closed, confined){ true };

FIXTURE_SETUP(closed)
{
	if (variant->refuse_userfaultfd)
		refuse_syscall(_metadata, SYS_userfaultfd, EPERM);
	rig_open(_metadata, &self->rig, true, STAGE_OPTS(stage_open_opts, .pool_limit = 16 * MIB));
}

FIXTURE_TEARDOWN(closed)
{
	rig_close(_metadata, &self->rig);
}

TEST_F(closed, buffers_keep_their_bytes_and_nothing_else)
{
	static const size_t sizes[] = { 0, 600, 1000, 5000, MIB };
	unsigned int fds = count_fds(_metadata, getpid());
	unsigned int pools = count_mappings(_metadata, getpid(), "libstage-pool");
	struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);
	struct stage_buf *bufs[ARRAY_SIZE(sizes)], *all;
	void *large;

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
		bufs[i] = painted_buf(_metadata, ctx, sizes[i], (int)i);
	stage_close(ctx);
	EXPECT_EQ(fds, count_fds(_metadata, getpid()));
	if (can_guard_writes())
		EXPECT_EQ(pools, count_mappings(_metadata, getpid(), "libstage-pool"));
	WAIT_UNTIL(!pool_stats(_metadata, self->rig.ctx).buffers);

	/* The server reuses and discards the pages that they had. */
	stage_buf_release(painted_buf(_metadata, self->rig.ctx, 2000, 9));
	all = painted_buf(_metadata, self->rig.ctx, 16 * MIB, 9);
	for (size_t i = 1; i < ARRAY_SIZE(sizes); i++)
		EXPECT_TRUE(is_painted(stage_buf_data(bufs[i]), sizes[i], (int)i));
	stage_buf_release(all);

	large = stage_buf_data(bufs[4]);
	stage_buf_release(bufs[4]);
	if (can_guard_writes())
		EXPECT_EQ(0, resident_pages(_metadata, large, MIB));
	stage_buf_release(bufs[1]);
	EXPECT_TRUE(is_painted(stage_buf_data(bufs[2]), sizes[2], 2));
	stage_buf_release(bufs[0]);
	stage_buf_release(bufs[2]);
	stage_buf_release(bufs[3]);
	EXPECT_EQ(pools, count_mappings(_metadata, getpid(), "libstage-pool"));
}

TEST_F(closed, many_scattered_buffers_take_few_mappings)
{
	struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);
	static struct stage_buf *bufs[2000];
	unsigned int before;

	for (size_t i = 0; i < ARRAY_SIZE(bufs); i++)
		bufs[i] = painted_buf(_metadata, ctx, 4096, (int)(i % 256));
	for (size_t i = 0; i < ARRAY_SIZE(bufs); i += 2)
		stage_buf_release(bufs[i]);
	before = count_mappings(_metadata, getpid(), "");
	stage_close(ctx);
	EXPECT_GT(before + 300, count_mappings(_metadata, getpid(), ""));
	for (size_t i = 1; i < ARRAY_SIZE(bufs); i += 2) {
		EXPECT_TRUE(is_painted(stage_buf_data(bufs[i]), 4096, (int)(i % 256)));
		stage_buf_release(bufs[i]);
	}
}

struct bystander {
	uint64_t *words;
	struct stage_buf *others[200];
	atomic_ulong rounds;
	atomic_bool stop;
};

#define STRIDE 512 /* words */

/* ThreadSanitizer cannot see that the kernel orders these writes with the copy. */
__attribute__((no_sanitize("thread"))) static void count_up(volatile uint64_t *words)
{
	for (size_t i = 0; i < 4 * MIB / 8; i += STRIDE)
		words[i]++;
}

static void *write_and_release(void *arg)
{
	struct bystander *bystander = arg;

	for (size_t i = 0; !bystander->stop || i < ARRAY_SIZE(bystander->others); i++) {
		count_up(bystander->words);
		if (i < ARRAY_SIZE(bystander->others))
			stage_buf_release(bystander->others[i]);
		bystander->rounds++;
	}
	return NULL;
}

TEST_F(closed, another_thread_may_write_and_release_meanwhile)
{
	for (int round = 0; round < 10; round++) {
		struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);
		struct stage_buf *buf = painted_buf(_metadata, ctx, 4 * MIB, 0);
		struct bystander bystander = { stage_buf_data(buf) };
		pthread_t thread;

		for (size_t i = 0; i < ARRAY_SIZE(bystander.others); i++)
			bystander.others[i] = painted_buf(_metadata, ctx, 1000, 1);
		ASSERT_EQ(0, pthread_create(&thread, NULL, write_and_release, &bystander));
		while (!bystander.rounds)
			sched_yield();
		stage_close(ctx);
		bystander.stop = true;
		pthread_join(thread, NULL);
		for (size_t i = 0; i < 4 * MIB / 8; i += STRIDE)
			ASSERT_EQ(bystander.rounds, bystander.words[i]);
		stage_buf_release(buf);
		WAIT_UNTIL(!pool_stats(_metadata, self->rig.ctx).in_use);
	}
}

TEST(a_host_s_buffers_keep_their_own_pages_alone)
{
	unsigned int fds = count_fds(_metadata, getpid());
	struct stage_buf *kept, *dropped, *stored;
	struct stage_ctx *ctx;
	void *second, *view;

	ASSERT_OK(stage_open(NULL, NULL, &ctx));
	kept = painted_buf(_metadata, ctx, MIB, 1);
	dropped = painted_buf(_metadata, ctx, MIB, 2);
	stored = painted_buf(_metadata, ctx, MIB, 3);
	second = stage_buf_data(dropped);
	/* A second mapping of these pages shows whether the file still has them. */
	view = mremap(stage_buf_data(stored), 0, MIB, MREMAP_MAYMOVE);
	ASSERT_NE(MAP_FAILED, view);
	ASSERT_OK(stage_put(NUMBERS(ctx, "m"), 1, &BUF_TENSOR(stored), 1, NULL));
	stage_buf_release(stored);
	EXPECT_LT(0, resident_pages(_metadata, view, MIB));
	stage_close(ctx);
	EXPECT_EQ(0, resident_pages(_metadata, view, MIB));
	munmap(view, MIB);
	EXPECT_EQ(fds, count_fds(_metadata, getpid()));
	stage_buf_release(dropped);
	EXPECT_EQ(0, resident_pages(_metadata, second, MIB));
	EXPECT_TRUE(is_painted(stage_buf_data(kept), MIB, 1));
	stage_buf_release(kept);
	EXPECT_EQ(0, count_mappings(_metadata, getpid(), "memfd:libstage"));
}

#define GREAT_LIMIT (4ULL << 30)
#define GREAT_FILE  (6 * GREAT_LIMIT)
#define NR_KEPT	    64

FIXTURE(kept)
{
	struct rig rig;
	struct stage_buf *bufs[NR_KEPT];
};

FIXTURE_VARIANT(kept)
{
	bool hosts;
	size_t size;
};

FIXTURE_VARIANT_ADD(kept, connected_small){ false, 1000 };
FIXTURE_VARIANT_ADD(kept, connected_large){ false, 10000 };
FIXTURE_VARIANT_ADD(kept, hosted_large){ true, 10000 };

FIXTURE_SETUP(kept)
{
	rig_open(_metadata, &self->rig, true,
		 STAGE_OPTS(stage_open_opts, .pool_limit = GREAT_LIMIT));
}

FIXTURE_TEARDOWN(kept)
{
	rig_close(_metadata, &self->rig);
}

/* How many stretches of addresses, each as long as a pool, have some of @bufs in them. */
static unsigned int stretches_taken(struct stage_buf **bufs)
{
	uint64_t stretches[NR_KEPT];
	unsigned int nr = 0;

	for (size_t i = 0; i < NR_KEPT; i++) {
		size_t same = 0;

		stretches[nr] = (uintptr_t)stage_buf_data(bufs[i]) / GREAT_FILE;
		while (stretches[same] != stretches[nr])
			same++;
		nr += same == nr;
	}
	return nr;
}

/* Two contexts are open at a time, and one that keeps nothing comes between. */
TEST_F(kept, buffers_of_closed_contexts_lie_close_together)
{
	const struct stage_open_opts *great =
		STAGE_OPTS(stage_open_opts, .pool_limit = GREAT_LIMIT);
	struct stage_ctx *pair[2], *other;

	for (int i = 0; i < NR_KEPT; i++) {
		if (variant->hosts)
			ASSERT_OK(stage_open(NULL, great, &pair[i % 2]));
		else
			pair[i % 2] = rig_connect(_metadata, &self->rig);
		self->bufs[i] = painted_buf(_metadata, pair[i % 2], variant->size, i);
		if (i % 2 == 0)
			continue;
		stage_close(pair[0]);
		stage_close(pair[1]);
		ASSERT_OK(stage_open(NULL, STAGE_OPTS(stage_open_opts, .pool_limit = MIB), &other));
		stage_close(other);
	}
	EXPECT_GT(NR_KEPT / 4, stretches_taken(self->bufs));
	for (int i = 0; i < NR_KEPT; i++) {
		EXPECT_TRUE(is_painted(stage_buf_data(self->bufs[i]), variant->size, i));
		stage_buf_release(self->bufs[i]);
	}
}

/* The steps of a story that two processes tell in turn. */
static void await_step(const atomic_int *step, int wanted)
{
	WAIT_UNTIL(*step >= wanted);
}

/* Writes over all that the pool will give. */
static void scribble(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_buf *bufs[16];
	size_t nr = 0;

	for (; nr < ARRAY_SIZE(bufs) && !stage_buf_alloc(ctx, MIB, NULL, &bufs[nr]); nr++)
		memset(stage_buf_data(bufs[nr]), 9, MIB);
	while (nr)
		stage_buf_release(bufs[--nr]);
}

static void await_buffers(TH_CASE, struct stage_ctx *ctx, uint64_t nr)
{
	WAIT_UNTIL(pool_stats(_metadata, ctx).buffers == nr);
}

TEST_F(life, a_child_keeps_each_buffer_until_it_releases_it_or_execs)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_buf *first = painted_buf(_metadata, ctx, MIB, 1);
	struct stage_buf *second = painted_buf(_metadata, ctx, MIB, 2);
	atomic_int *step = SHARED(atomic_int);
	pid_t pid = child_fork(_metadata);

	if (!pid) {
		await_step(step, 1);
		ASSERT_TRUE(is_painted(stage_buf_data(first), MIB, 1));
		stage_buf_release(first);
		await_step(step, 2);
		ASSERT_TRUE(is_painted(stage_buf_data(second), MIB, 2));
		execlp("sleep", "sleep", "100", NULL);
		ASSERT_EQ(0, errno);
	}
	stage_buf_release(first);
	stage_buf_release(second);
	scribble(_metadata, ctx);
	EXPECT_EQ(2, pool_stats(_metadata, ctx).buffers);
	*step = 1;
	await_buffers(_metadata, ctx, 1);
	scribble(_metadata, ctx);
	*step = 2;
	await_buffers(_metadata, ctx, 0);
	child_kill(_metadata, pid);
}

TEST_F(life, a_grandchild_keeps_what_its_parent_has_released)
{
	struct stage_buf *buf = painted_buf(_metadata, self->rig.ctx, MIB, 1);
	atomic_int *step = SHARED(atomic_int);
	pid_t pid = child_fork(_metadata);

	if (!pid) {
		pid = child_fork(_metadata);
		if (!pid) {
			await_step(step, 2);
			EXPECT_TRUE(is_painted(stage_buf_data(buf), MIB, 1));
			child_exit();
		}
		stage_buf_release(buf);
		*step = 1;
		child_wait(_metadata, pid);
		child_exit();
	}
	await_step(step, 1);
	stage_buf_release(buf);
	scribble(_metadata, self->rig.ctx);
	*step = 2;
	child_wait(_metadata, pid);
	await_buffers(_metadata, self->rig.ctx, 0);
}

TEST_F(life, a_child_keeps_its_buffer_when_its_parent_has_closed_or_died)
{
	for (int dies = 0; dies < 2; dies++) {
		atomic_int *step = SHARED(atomic_int), *intact = SHARED(atomic_int);
		pid_t pid = child_fork(_metadata);

		if (!pid) {
			struct stage_ctx *ctx = rig_connect(_metadata, &self->rig);
			struct stage_buf *buf = painted_buf(_metadata, ctx, MIB, 1);

			if (!fork()) {
				/* The orphan must not outlast a case that fails. */
				alarm(30);
				await_step(step, 1);
				*intact = is_painted(stage_buf_data(buf), MIB, 1) ? 1 : -1;
				_exit(0);
			}
			painted_buf(_metadata, ctx, MIB, 2);
			if (!dies)
				stage_close(ctx);
			child_exit();
		}
		child_wait(_metadata, pid);
		await_buffers(_metadata, self->rig.ctx, 1);
		scribble(_metadata, self->rig.ctx);
		*step = 1;
		WAIT_UNTIL(*intact);
		EXPECT_EQ(1, *intact);
		await_buffers(_metadata, self->rig.ctx, 0);
	}
}

TEST(a_child_keeps_its_buffer_when_its_host_has_closed)
{
	atomic_int *step = SHARED(atomic_int);
	struct stage_buf *buf, *other;
	struct stage_ctx *ctx;
	pid_t pid;

	ASSERT_OK(stage_open(NULL, NULL, &ctx));
	buf = painted_buf(_metadata, ctx, MIB, 1);
	other = painted_buf(_metadata, ctx, 16 * MIB, 2);
	stage_close(ctx);
	pid = child_fork(_metadata);
	if (!pid) {
		await_step(step, 1);
		EXPECT_TRUE(is_painted(stage_buf_data(buf), MIB, 1));
		child_exit();
	}
	stage_buf_release(buf);
	*step = 1;
	child_wait(_metadata, pid);
	stage_buf_release(other);
	WAIT_UNTIL(!count_mappings(_metadata, getpid(), "memfd:libstage"));
}

TEST(a_fork_costs_a_closed_host_with_little_in_hand_no_descriptor)
{
	atomic_int *step = SHARED(atomic_int);
	struct stage_buf *bufs[2];
	struct stage_ctx *ctx;
	unsigned int fds;
	pid_t pid;

	ASSERT_OK(stage_open(NULL, NULL, &ctx));
	for (int i = 0; i < 2; i++)
		bufs[i] = painted_buf(_metadata, ctx, MIB, i + 1);
	/* This leaves the buffers marked as inherited, by a child that has gone. */
	pid = child_fork(_metadata);
	if (!pid)
		child_exit();
	child_wait(_metadata, pid);
	stage_close(ctx);

	fds = count_fds(_metadata, getpid());
	pid = child_fork(_metadata);
	if (!pid) {
		await_step(step, 1);
		EXPECT_TRUE(is_painted(stage_buf_data(bufs[0]), MIB, 1));
		stage_buf_release(bufs[1]);
		child_exit();
	}
	EXPECT_EQ(fds, count_fds(_metadata, getpid()));
	stage_buf_release(bufs[0]);
	*step = 1;
	child_wait(_metadata, pid);
	EXPECT_TRUE(is_painted(stage_buf_data(bufs[1]), MIB, 2));
	stage_buf_release(bufs[1]);
	EXPECT_EQ(0, count_mappings(_metadata, getpid(), "memfd:libstage"));
}

TEST_F(life, a_child_does_not_wait_for_what_it_inherited)
{
	struct stage_buf *buf = painted_buf(_metadata, self->rig.ctx, 12 * MIB, 1), *more;
	pid_t pid = child_fork(_metadata);

	if (!pid) {
		ASSERT_OK(stage_buf_alloc(rig_connect(_metadata, &self->rig), 12 * MIB,
					  OPTS(.flags = STAGE_WAIT), &more));
		memset(stage_buf_data(more), 2, 12 * MIB);
		EXPECT_TRUE(is_painted(stage_buf_data(buf), 12 * MIB, 1));
		child_exit();
	}
	stage_buf_release(buf);
	child_wait(_metadata, pid);
}

FIXTURE(ulimit)
{
	struct rig rig;
};

FIXTURE_VARIANT(ulimit)
{
	rlim_t gib;
};

FIXTURE_VARIANT_ADD(ulimit, gib_1){ 1 };
FIXTURE_VARIANT_ADD(ulimit, gib_3){ 3 };
FIXTURE_VARIANT_ADD(ulimit, gib_64){ 64 };

FIXTURE_SETUP(ulimit)
{
	rlim_t bytes = variant->gib << 30;

	/* A sanitizer has taken terabytes already. */
	if (!under_sanitizer())
		ASSERT_EQ(0, setrlimit(RLIMIT_AS, &(struct rlimit){ bytes, bytes }));
	rig_open(_metadata, &self->rig, false, NULL);
}

FIXTURE_TEARDOWN(ulimit)
{
	rig_close(_metadata, &self->rig);
}

/* Connects, puts, and has @generations of descendants do the same. Only the caller returns. */
static void put_and_fork(TH_CASE, const struct rig *rig, int generations)
{
	int generation = 0;
	pid_t pid = 0;

	for (;; generation++) {
		struct stage_ctx *ctx = rig_connect(_metadata, rig);
		struct stage_buf *buf = painted_buf(_metadata, ctx, MIB, 2);

		ASSERT_OK(stage_append(NUMBERS(ctx, "m"), &BUF_TENSOR(buf), 1, NULL, NULL));
		if (generation == generations || (pid = child_fork(_metadata)))
			break;
	}
	if (pid)
		child_wait(_metadata, pid);
	if (generation)
		child_exit();
}

TEST_F(ulimit, a_host_and_its_descendants_fit)
{
	struct stage_buf *buf = painted_buf(_metadata, self->rig.ctx, MIB, 1);
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	pid_t children[16];

	for (size_t i = 0; i < ARRAY_SIZE(children); i++) {
		children[i] = child_fork(_metadata);
		if (children[i])
			continue;
		put_and_fork(_metadata, &self->rig, i ? 0 : 2);
		ASSERT_TRUE(is_painted(stage_buf_data(buf), MIB, 1));
		child_linger(NULL);
	}
	WAIT_UNTIL(stage_size(map) == ARRAY_SIZE(children) + 2);
	for (size_t i = 0; i < ARRAY_SIZE(children); i++)
		child_kill(_metadata, children[i]);
	stage_buf_release(buf);
}

TEST_HARNESS_MAIN
