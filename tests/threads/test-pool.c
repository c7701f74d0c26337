#include <dirent.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stage/threads.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/util.h"
#include "support/expect-error.h"

#define POOL_SIZE 4
#define ITEMS	  256

/*
 * Counts the threads that a job runs on. Each waits until @quorum of them have come, so the job
 * ends only if that many are inside it at once.
 */
struct census {
	struct stage_thread_pool *pool;
	int quorum;
	pthread_t caller;
	pthread_mutex_t lock;
	pthread_cond_t arrived;
	pthread_t threads[2 * POOL_SIZE];
	int nr_threads;
	int nr_taking_signals;
	bool saw_caller;
	size_t items;
};

static bool takes_signals(void)
{
	sigset_t mask;

	pthread_sigmask(SIG_BLOCK, NULL, &mask);
	return !sigismember(&mask, SIGINT) || !sigismember(&mask, SIGRTMAX);
}

static void note_thread(struct census *census)
{
	for (int i = 0; i < census->nr_threads; i++)
		if (pthread_equal(census->threads[i], pthread_self()))
			return;
	census->threads[census->nr_threads++] = pthread_self();
	if (pthread_equal(census->caller, pthread_self()))
		census->saw_caller = true;
	else
		census->nr_taking_signals += takes_signals();
	pthread_cond_broadcast(&census->arrived);
}

static void attend(size_t begin, size_t end, void *arg)
{
	struct census *census = arg;

	pthread_mutex_lock(&census->lock);
	note_thread(census);
	census->items += end - begin;
	while (census->nr_threads < census->quorum)
		pthread_cond_wait(&census->arrived, &census->lock);
	pthread_mutex_unlock(&census->lock);
	/* Gives a thread that should not be here its chance. */
	sched_yield();
}

static void attend_nested(size_t begin, size_t end, void *arg)
{
	struct census *census = arg;

	stage_parallel_for(census->pool, end - begin, 1, attend, census);
}

/* Runs jobs, each of which must get exactly @threads threads. */
static void expect_threads(struct __test_metadata *_metadata, struct stage_thread_pool *pool,
			   int threads, stage_range_fn *fn)
{
	for (int round = 0; round < 20; round++) {
		struct census census = {
			.pool = pool,
			.quorum = threads,
			.caller = pthread_self(),
			.lock = PTHREAD_MUTEX_INITIALIZER,
			.arrived = PTHREAD_COND_INITIALIZER,
		};

		stage_parallel_for(pool, ITEMS, 1, fn, &census);
		ASSERT_EQ(threads, census.nr_threads);
		ASSERT_EQ(ITEMS, census.items);
		ASSERT_TRUE(census.saw_caller);
		ASSERT_EQ(0, census.nr_taking_signals);
		pthread_cond_destroy(&census.arrived);
		pthread_mutex_destroy(&census.lock);
	}
}

FIXTURE(pool)
{
	struct stage_thread_pool *pool;
	struct __test_metadata *metadata;
	pthread_barrier_t barrier;
};

FIXTURE_SETUP(pool)
{
	self->metadata = _metadata;
	ASSERT_EQ(0, stage_thread_pool_new(POOL_SIZE, &self->pool));
}

FIXTURE_TEARDOWN(pool)
{
	stage_thread_pool_free(self->pool);
}

TEST_F(pool, a_job_reaches_its_limit_and_no_more)
{
	static const struct {
		int limit, threads;
	} cases[] = {
		{ INT_MAX, POOL_SIZE },
		{ -1, 1 },
		{ 0, 1 },
		{ 1, 1 },
		{ 2, 2 },
		{ 3, 3 },
		{ POOL_SIZE, POOL_SIZE },
		{ POOL_SIZE + 1, POOL_SIZE },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		stage_set_max_parallelism(cases[i].limit);
		EXPECT_EQ(cases[i].threads, stage_thread_pool_parallelism(self->pool));
		expect_threads(_metadata, self->pool, cases[i].threads, attend);
		expect_threads(_metadata, self->pool, cases[i].threads, attend_nested);
	}
}

static void *call_with_a_limit_of_two(void *arg)
{
	FIXTURE_DATA(pool) *self = arg;
	struct __test_metadata *_metadata = self->metadata;

	EXPECT_EQ(INT_MAX, stage_set_max_parallelism(2));
	expect_threads(_metadata, self->pool, 2, attend_nested);
	return NULL;
}

TEST_F(pool, concurrent_callers_have_their_own_limits)
{
	pthread_t callers[2 * POOL_SIZE];

	stage_set_max_parallelism(3);
	for (size_t i = 0; i < ARRAY_SIZE(callers); i++)
		ASSERT_EQ(0, pthread_create(&callers[i], NULL, call_with_a_limit_of_two, self));
	expect_threads(_metadata, self->pool, 3, attend);
	for (size_t i = 0; i < ARRAY_SIZE(callers); i++)
		pthread_join(callers[i], NULL);
}

static void block_twice(size_t begin, size_t end, void *barrier)
{
	pthread_barrier_wait(barrier);
	pthread_barrier_wait(barrier);
}

static void *occupy_the_pool(void *arg)
{
	FIXTURE_DATA(pool) *self = arg;

	stage_parallel_for(self->pool, POOL_SIZE, 1, block_twice, &self->barrier);
	return NULL;
}

TEST_F(pool, a_job_ends_while_every_worker_is_busy)
{
	pthread_t other;

	pthread_barrier_init(&self->barrier, NULL, POOL_SIZE + 1);
	ASSERT_EQ(0, pthread_create(&other, NULL, occupy_the_pool, self));
	pthread_barrier_wait(&self->barrier);
	expect_threads(_metadata, self->pool, 1, attend);
	pthread_barrier_wait(&self->barrier);
	pthread_join(other, NULL);
}

static int count_process_threads(struct __test_metadata *_metadata)
{
	DIR *dir = opendir("/proc/self/task");
	struct dirent *entry;
	int count = 0;

	ASSERT_TRUE(dir);
	while ((entry = readdir(dir)))
		count += entry->d_name[0] != '.';
	closedir(dir);
	return count;
}

TEST_F(pool, threads_start_with_the_first_shared_job)
{
	int before = count_process_threads(_metadata);

	stage_set_max_parallelism(1);
	expect_threads(_metadata, self->pool, 1, attend);
	EXPECT_EQ(before, count_process_threads(_metadata));
	stage_set_max_parallelism(2);
	expect_threads(_metadata, self->pool, 2, attend);
	EXPECT_LE(before + POOL_SIZE - 1, count_process_threads(_metadata));
	EXPECT_TRUE(takes_signals());
}

TEST_F(pool, the_caller_does_the_work_until_threads_can_start)
{
	pthread_attr_t usual, impossible;

	ASSERT_EQ(0, pthread_getattr_default_np(&usual));
	pthread_attr_init(&impossible);
	ASSERT_EQ(0, pthread_attr_setstacksize(&impossible, SIZE_MAX / 8 * 7));
	ASSERT_EQ(0, pthread_setattr_default_np(&impossible));
	expect_threads(_metadata, self->pool, 1, attend);
	ASSERT_EQ(0, pthread_setattr_default_np(&usual));
	expect_threads(_metadata, self->pool, POOL_SIZE, attend);
	pthread_attr_destroy(&impossible);
	pthread_attr_destroy(&usual);
}

TEST_F(pool, a_forked_child_works_alone_and_can_free_it)
{
	int status;
	pid_t child;

	expect_threads(_metadata, self->pool, POOL_SIZE, attend);
	child = fork();
	ASSERT_LE(0, child);
	if (!child) {
		EXPECT_EQ(1, stage_thread_pool_parallelism(self->pool));
		expect_threads(_metadata, self->pool, 1, attend);
		stage_thread_pool_free(self->pool);
		_exit(0);
	}
	ASSERT_EQ(child, waitpid(child, &status, 0));
	EXPECT_EQ(0, status);
	expect_threads(_metadata, self->pool, POOL_SIZE, attend);
}

struct tally {
	struct __test_metadata *metadata;
	size_t count, grain;
	atomic_size_t items;
	unsigned char visits[ITEMS];
};

static void visit(size_t begin, size_t end, void *arg)
{
	struct tally *tally = arg;
	struct __test_metadata *_metadata = tally->metadata;

	ASSERT_LT(begin, end);
	EXPECT_LE(end, tally->count);
	EXPECT_EQ(0, begin % (tally->grain ?: 1));
	tally->items += end - begin;
	for (size_t i = begin; i < end && i < ITEMS; i++)
		tally->visits[i]++;
}

TEST_F(pool, ranges_cover_each_item_once)
{
	static const size_t sizes[] = { 0, 1, 2, 3, 7, 64, 255, ITEMS, SIZE_MAX / 2 + 1, SIZE_MAX };

	for (size_t c = 0; c < ARRAY_SIZE(sizes); c++) {
		for (size_t g = 0; g < ARRAY_SIZE(sizes); g++) {
			struct tally tally = { _metadata, .count = sizes[c], .grain = sizes[g] };

			stage_parallel_for(self->pool, tally.count, tally.grain, visit, &tally);
			ASSERT_EQ(tally.count, (size_t)tally.items);
			for (size_t i = 0; i < ITEMS; i++)
				ASSERT_EQ(i < tally.count, tally.visits[i]);
		}
	}
}

TEST_F(pool, copies_exactly_the_bytes_asked_for)
{
	static const size_t lens[] = {
		0, 1, (2 << 20) - 1, 2 << 20, (3 << 20) + 13, (9 << 20) + 13
	};
	static unsigned char src[10 << 20], dst[10 << 20];

	for (size_t i = 0; i < sizeof(src); i++)
		src[i] = i % 251 + 1;
	for (size_t i = 0; i < 2 * ARRAY_SIZE(lens); i++) {
		size_t len = lens[i / 2];

		memset(dst, 0, len + 2);
		stage_parallel_memcpy(i % 2 ? self->pool : NULL, dst + 1, src + 3, len);
		EXPECT_EQ(0, memcmp(dst + 1, src + 3, len));
		EXPECT_EQ(0, dst[0]);
		EXPECT_EQ(0, dst[len + 1]);
	}
}

TEST(bad_sizes)
{
	struct stage_thread_pool *pool;

	EXPECT_ERROR(-EINVAL, "not -1", stage_thread_pool_new(-1, &pool));
	EXPECT_ERROR(-EINVAL, "not 8193", stage_thread_pool_new(STAGE_MAX_POOL_THREADS + 1, &pool));
}

TEST_HARNESS_MAIN
