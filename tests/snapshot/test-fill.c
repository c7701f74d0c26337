/* Filling the pool. All of this holds whether the kernel gives huge pages or not. */
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "server/snapshot/fill.h"
#include "support/process.h"

/* From any start, it covers at least two huge pages and a part of another. */
#define RUN (3 * HUGE_PAGE + HUGE_PAGE / 2)

static char source[RUN];

FIXTURE(fill)
{
	struct pool pool;
	struct recycler records;
	struct filler filler;
};

/* What madvise() fails with, as in an old kernel or a sandbox. */
FIXTURE_VARIANT(fill)
{
	int refusal;
	bool slow; /* as on a virtual machine whose host has taken its free memory */
};

FIXTURE_VARIANT_ADD(fill, native){ 0 };
FIXTURE_VARIANT_ADD(fill, without_madvise){ EINVAL };
FIXTURE_VARIANT_ADD(fill, with_slow_pages){ .slow = true };

FIXTURE_SETUP(fill)
{
	uint64_t seed = 1;

	for (size_t at = 0; at < RUN; at += sizeof(seed))
		memcpy(source + at, &(uint64_t){ next_random(&seed) }, sizeof(seed));
	ASSERT_OK(pool_init(&self->pool, 2 * RUN, &self->records));
	self->filler.pool = &self->pool;
	self->filler.slow = variant->slow;
	if (variant->refusal)
		refuse_syscall(_metadata, SYS_madvise, variant->refusal);
}

FIXTURE_TEARDOWN(fill)
{
	pool_destroy(&self->pool);
	recycler_empty(&self->records);
}

static void fill_run(TH_CASE, struct filler *filler, uint64_t start, size_t step)
{
	filler_begin_run(filler, start, start + RUN);
	for (size_t at = 0; at < RUN; at += step)
		ASSERT_OK(filler_copy(filler, start + at, source + at, min_u64(step, RUN - at)));
	ASSERT_EQ(0, memcmp(source, filler->pool->shm.base + start, RUN));
}

TEST_F(fill, the_pool_is_aligned_for_huge_pages)
{
	EXPECT_EQ(0, (uintptr_t)self->pool.shm.base % HUGE_PAGE);
}

TEST_F(fill, a_run_takes_its_own_pages_and_no_others)
{
	static const size_t steps[] = { 1000, 200001, RUN };
	const uint64_t page = self->pool.page, leads[] = { 0, page, HUGE_PAGE / 2 + page };

	/* Each run lies below the last. */
	for (size_t i = 0; i < ARRAY_SIZE(steps); i++) {
		fill_run(_metadata, &self->filler, (12 - 6 * i) * HUGE_PAGE + leads[i], steps[i]);
		EXPECT_EQ((i + 1) * RUN, pool_resident(&self->pool));
	}
}

TEST_F(fill, pages_go_back_in_parts_though_one_is_pinned)
{
	struct buffer *buffers[RUN / (HUGE_PAGE / 4)];
	struct iovec pinned = { .iov_len = 1 };
	int ends[2];

	for (size_t i = 0; i < ARRAY_SIZE(buffers); i++)
		ASSERT_OK(pool_alloc(&self->pool, HUGE_PAGE / 4, &buffers[i]));
	fill_run(_metadata, &self->filler, buffers[0]->offset, RUN);
	/* A pipe holds the page as a device would. */
	pinned.iov_base = self->pool.shm.base + buffers[5]->offset;
	ASSERT_EQ(0, pipe(ends));
	ASSERT_EQ(1, vmsplice(ends[1], &pinned, 1, 0));
	for (size_t i = 0; i < ARRAY_SIZE(buffers); i++) {
		EXPECT_EQ(0, memcmp(source + i * buffers[i]->size,
				    self->pool.shm.base + buffers[i]->offset, buffers[i]->size));
		buffer_unref(buffers[i]);
		pool_trim(&self->pool);
	}
	EXPECT_EQ(0, pool_resident(&self->pool));
	close(ends[0]);
	close(ends[1]);
}

TEST_HARNESS_MAIN
