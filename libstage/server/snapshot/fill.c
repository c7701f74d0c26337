#include "server/snapshot/fill.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/clock.h"
#include "core/error.h"

/* Linux 5.14 and 6.1 added these. The C library may be older. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* For less than this, a call costs more than it saves. */
#define WORTH_A_CALL (16 << 10)
/* A huge page that takes this long has had to be compacted, or fetched from a hypervisor. */
#define SLOW_PAGE (2 * STAGE_MSEC)

void filler_begin_run(struct filler *filler, uint64_t start, uint64_t end)
{
	filler->start = start;
	filler->end = end;
	filler->tried = start;
	filler->mapped = start;
}

/*
 * That can take tens of milliseconds, in which a collapse lets no other thread have the CPU. A
 * fault does, so this one gets a page and frees it. The kernel hands out first what was freed last.
 */
static void fetch_huge_page(void)
{
	char *area = mmap(NULL, 2 * HUGE_PAGE, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (area == MAP_FAILED)
		return;
	madvise(area, 2 * HUGE_PAGE, MADV_HUGEPAGE);
	madvise(area + -(uintptr_t)area % HUGE_PAGE, 1, MADV_POPULATE_WRITE);
	munmap(area, 2 * HUGE_PAGE);
}

/*
 * MADV_COLLAPSE works even where shared memory gets no huge pages by a fault, which is the default.
 * One page is made at a time, so that the copy finds it in the cache, and the disk is never idle.
 */
static void try_huge_page(struct filler *filler, uint64_t offset)
{
	const struct pool *pool = filler->pool;
	char *page = pool->shm.base + offset;
	uint64_t slow_at = stage_deadline(SLOW_PAGE);

	filler->tried = offset + HUGE_PAGE;
	if (filler->refused || pool->page != 4096 || (uintptr_t)page % HUGE_PAGE)
		return;
	if (offset < filler->start || offset + HUGE_PAGE > filler->end)
		return;
	if (filler->slow)
		fetch_huge_page();
	/* The kernel does not collapse a range that has no page at all. */
	if (!madvise(page, pool->page, MADV_POPULATE_WRITE) &&
	    !madvise(page, HUGE_PAGE, MADV_COLLAPSE))
		filler->mapped = offset + HUGE_PAGE;
	else
		filler->refused = errno != EAGAIN; /* which only says that these pages are busy */
	filler->slow |= deadline_passed(slow_at);
}

/* Faults pages in by a call, which fails where a store would raise SIGBUS. */
static int populate(struct filler *filler, uint64_t offset, size_t len)
{
	const struct pool *pool = filler->pool;
	uint64_t start = align_down(offset, pool->page);
	uint64_t end = min_u64(offset + len + WORTH_A_CALL, filler->end);

	filler->mapped = align_up(end, pool->page);
	if (madvise(pool->shm.base + start, filler->mapped - start, MADV_POPULATE_WRITE) &&
	    (errno == EFAULT || errno == ENOMEM))
		return fail(-ENOMEM, "the system has no memory left for the tensors");
	return 0;
}

static int copy(struct filler *filler, uint64_t offset, const char *bytes, size_t len)
{
	const struct pool *pool = filler->pool;
	int ret;

	if (offset + len > filler->mapped) {
		/* Writing to the pool's file spares each new page a fault and its zeroing. */
		if (len >= WORTH_A_CALL &&
		    pwrite(pool->fd, bytes, len, (off_t)offset) == (ssize_t)len)
			return 0;
		ret = populate(filler, offset, len);
		if (ret)
			return ret;
	}
	memcpy(pool->shm.base + offset, bytes, len);
	return 0;
}

int filler_copy(struct filler *filler, uint64_t offset, const void *bytes, size_t len)
{
	int ret = 0;

	for (size_t done = 0, step; !ret && done < len; done += step) {
		uint64_t at = offset + done;

		if (at >= filler->tried)
			try_huge_page(filler, align_down(at, HUGE_PAGE));
		step = min_u64(len - done, filler->tried - at);
		ret = copy(filler, at, (const char *)bytes + done, step);
	}
	return ret;
}
