/*
 * Tensors that outlive their context keep their pages, which lie near the start of a huge mapping.
 * The kernel would put the next pool wholly below them, so each such context would use up a pool's
 * size of addresses. Once that has happened, pools are therefore mapped in lanes: stretches of free
 * addresses in which each pool begins just above the pages that the last one left.
 *
 * Nothing is reserved, so a lane may turn out to be taken. Each context that is open at the same
 * time has a lane of its own.
 */
#include "mem/pool_mapping.h"

#include <errno.h>

#include "io/barrier.h"

#define POOLS_PER_LANE 2

/* Atomic. Where a pool can begin in each lane that is not in use, or 0. */
static uintptr_t vacancies[256];
/* Atomic. New lanes go below this. It is 0 until a context leaves pages behind. */
static uintptr_t frontier;

/* 0 if there is none. A frontier that runs out of addresses starts again at the next kept page. */
static uintptr_t new_lane(uint64_t size)
{
	uintptr_t top = load_relaxed(&frontier), start;

	do
		start = top / POOLS_PER_LANE > size ? top - POOLS_PER_LANE * size : 0;
	while (!compare_exchange(&frontier, &top, start));
	return align_down(start, HUGE_PAGE);
}

/* The kernel takes addresses from the top down, so there is usually room just below its choice. */
static int align_mapping(struct shm *shm, int fd, uint64_t size)
{
	uintptr_t start = align_down((uintptr_t)shm->base, HUGE_PAGE);
	int ret;

	if (start == (uintptr_t)shm->base)
		return 0;
	shm_unmap(shm);
	ret = shm_map_at(shm, fd, size, (void *)start);
	return ret == -EEXIST ? shm_map(shm, fd, size) : ret;
}

int pool_map(struct shm *shm, int fd, uint64_t size)
{
	int ret = -EEXIST;

	/* A lane that has no room for this pool is forgotten. */
	for (size_t i = 0; ret == -EEXIST && i < ARRAY_SIZE(vacancies); i++) {
		uintptr_t start = load_relaxed(&vacancies[i]) ? exchange(&vacancies[i], 0) : 0;

		if (start)
			ret = shm_map_at(shm, fd, size, (void *)start);
	}
	if (ret == -EEXIST)
		ret = shm_map_at(shm, fd, size, (void *)new_lane(size));
	if (ret == -EEXIST)
		ret = shm_map(shm, fd, size);
	if (!ret)
		ret = align_mapping(shm, fd, size);
	if (!ret)
		shm_keep_in_children(shm);
	return ret;
}

static bool fill_if_zero(uintptr_t *word, uintptr_t value)
{
	uintptr_t zero = 0;

	return compare_exchange(word, &zero, value);
}

void pool_unmap(struct shm *shm)
{
	uintptr_t start = align_up((uintptr_t)(shm->kept_end ?: shm->base), HUGE_PAGE);

	if (!shm->base)
		return;
	if (shm->kept_end)
		fill_if_zero(&frontier, (uintptr_t)shm->base);
	else
		shm_unmap(shm);
	shm->base = NULL;
	for (size_t i = 0; load_relaxed(&frontier) && i < ARRAY_SIZE(vacancies); i++)
		if (fill_if_zero(&vacancies[i], start))
			return;
}
