/* The pages of the buffers in hand, apart from the rest of the pool. */
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/buf.h"
#include "mem/room.h"

/* A process may have only some 65,000 mappings. */
#define MAX_ISLANDS 256

/* Pages that buffers share with each other, and with no other buffer in hand. */
struct page_run {
	char *start, *end;
	uint64_t buffers;
};

/* Runs that lie in one mapping, with the gaps between them. */
struct island {
	const struct page_run *first, *last;
};

static size_t island_size(const struct island *island)
{
	return island->last->end - island->first->start;
}

/* Begins with all zeros. */
static bool next_island(const struct hand *hand, struct island *island)
{
	size_t widest_gap = hand->nr_runs > MAX_ISLANDS ? hand->size / MAX_ISLANDS : 0;
	const struct page_run *end = hand->runs + hand->nr_runs;
	const struct page_run *run = island->last ? island->last + 1 : hand->runs;

	if (run == end)
		return false;
	island->first = run;
	while (run + 1 < end && (size_t)(run[1].start - run->end) <= widest_gap)
		run++;
	island->last = run;
	return true;
}

static int by_start(const void *left, const void *right)
{
	const struct page_run *a = left, *b = right;

	return (a->start > b->start) - (a->start < b->start);
}

bool pages_find(struct hand *hand)
{
	size_t page = getpagesize(), nr = 0, merged = 0;
	const struct stage_buf *buf;
	struct page_run *runs;

	for_each_in_hand(buf, hand)
		nr++;
	runs = calloc(nr + 1, sizeof(*runs));
	if (!runs)
		return false;
	nr = 0;
	for_each_in_hand(buf, hand) {
		size_t offset = (uintptr_t)buf->data - (uintptr_t)hand->base;

		if (!buf->on_device)
			runs[nr++] = (struct page_run){
				hand->base + align_down(offset, page),
				hand->base + align_up(offset + (buf->size ?: 1), page), 1
			};
	}
	qsort(runs, nr, sizeof(*runs), by_start);
	for (size_t i = 0; i < nr; i++) {
		struct page_run *last = merged ? &runs[merged - 1] : NULL;

		if (!last || runs[i].start >= last->end) {
			runs[merged++] = runs[i];
			continue;
		}
		last->end = runs[i].end > last->end ? runs[i].end : last->end;
		last->buffers++;
	}
	free(hand->runs);
	hand->runs = runs;
	hand->nr_runs = merged;
	return true;
}

#ifdef UFFD_FEATURE_WP_HUGETLBFS_SHMEM

/* Returns a descriptor that can hold up writes to shared memory until it is closed, or -1. */
static int open_write_guard(void)
{
	struct uffdio_api api = { UFFD_API, UFFD_FEATURE_WP_HUGETLBFS_SHMEM };
	int fd = fd_own((int)syscall(SYS_userfaultfd, O_CLOEXEC));

	/* It takes a privilege to hold up the writes of system calls too. */
	if (fd < 0)
		fd = fd_own((int)syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY));
	if (fd < 0 || !ioctl(fd, UFFDIO_API, &api))
		return fd;
	fd_close(fd);
	return -1;
}

static bool hold_up_writes(int guard, const struct island *island)
{
	struct uffdio_range range = { (uintptr_t)island->first->start, island_size(island) };

	return guard >= 0 &&
	       !ioctl(guard, UFFDIO_REGISTER,
		      &(struct uffdio_register){ range, UFFDIO_REGISTER_MODE_WP }) &&
	       !ioctl(guard, UFFDIO_WRITEPROTECT,
		      &(struct uffdio_writeprotect){ range, UFFDIO_WRITEPROTECT_MODE_WP });
}

#else

static int open_write_guard(void)
{
	return -1;
}

static bool hold_up_writes(int guard, const struct island *island)
{
	return false;
}

#endif

/* Another thread's write between the copy and the swap is lost, unless it is held up. */
static bool swap_in_copy(const struct island *island)
{
	char *start = island->first->start, *copy;
	size_t size = island_size(island);

	copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
		    -1, 0);
	if (copy == MAP_FAILED)
		return false;
	/* Pages are given back a few at a time. */
	madvise(copy, size, MADV_NOHUGEPAGE);
	for (const struct page_run *run = island->first; run <= island->last; run++)
		memcpy(copy + (run->start - start), run->start, run->end - run->start);
	if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != MAP_FAILED)
		return true;
	munmap(copy, size);
	return false;
}

/* This loses no write either, and works everywhere. But the mapping keeps the pool's file. */
static bool copy_on_write(const struct hand *hand, const struct island *island)
{
	char *start = island->first->start;
	size_t page = getpagesize();

	if (mmap(start, island_size(island), PROT_READ | PROT_WRITE,
		 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, hand->pool_fd,
		 start - hand->base) == MAP_FAILED)
		return false;
	for (const struct page_run *run = island->first; run <= island->last; run++) {
		for (volatile char *at = run->start; at < run->end; at += page) {
			char byte = 0;

			/* A write that changes nothing, and that no compiler leaves out. */
			while (!compare_exchange(at, &byte, byte))
				;
		}
	}
	return true;
}

bool pages_copy(struct hand *hand)
{
	int guard = open_write_guard();
	bool copied = true;

	for (struct island island = { 0 }; copied && next_island(hand, &island);) {
		bool guarded = hold_up_writes(guard, &island);

		/* A child has no descriptor of the pool. */
		if (hand->pool_fd < 0)
			copied = swap_in_copy(&island);
		else
			copied = (guarded && swap_in_copy(&island)) || copy_on_write(hand, &island);
	}
	fd_close(guard);
	return copied;
}

static void unmap_between(char *start, const char *end)
{
	if (start < end)
		munmap(start, end - start);
}

char *pages_unmap_others(struct hand *hand)
{
	char *start = hand->base;

	for (struct island island = { 0 }; next_island(hand, &island); start = island.last->end)
		unmap_between(start, island.first->start);
	unmap_between(start, hand->base + hand->size);
	return start;
}

static int locate(const void *address, const void *item)
{
	const struct page_run *run = item;

	return ((const char *)address >= run->end) - ((const char *)address < run->start);
}

void pages_release(struct hand *hand, const struct stage_buf *buf)
{
	struct page_run *run = bsearch(buf->data, hand->runs, hand->nr_runs, sizeof(*run), locate);
	bool removes = hand->state == HAND_KEPT && !hand->shared_for_good;

	if (!--run->buffers)
		madvise(run->start, run->end - run->start, removes ? MADV_REMOVE : MADV_DONTNEED);
}

void pages_unmap(struct hand *hand)
{
	for (struct island island = { 0 }; next_island(hand, &island);)
		munmap(island.first->start, island_size(&island));
}

void pages_shrink_inherited(void)
{
	struct stage_ctx *ctx;

	if (!fork_generation || room_to_map() == UINT64_MAX)
		return;
	hands_lock();
	list_for_each(ctx, &hands, hand.link) {
		struct hand *hand = &ctx->hand;

		if (!ctx_inherited(ctx) || hand->state != HAND_ATTACHED || hand->unlisted ||
		    !pages_find(hand))
			continue;
		pages_unmap_others(hand);
		hand->state = HAND_KEPT;
	}
	hands_unlock();
}
