/* A lock between threads whose wait, unlike a pthread mutex's, a deadline or a signal can end. */
#pragma once

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/clock.h"
#include "io/barrier.h"

struct mutex {
	uint32_t state;
};

enum {
	MUTEX_FREE,
	MUTEX_HELD,
	MUTEX_AWAITED,
};

static inline bool mutex_trylock(struct mutex *mutex)
{
	uint32_t expected = MUTEX_FREE;

	return compare_exchange(&mutex->state, &expected, MUTEX_HELD);
}

/* Returns 0, -ETIMEDOUT or -EINTR, and sets no message. */
static inline int mutex_lock(struct mutex *mutex, uint64_t deadline)
{
	while (exchange(&mutex->state, MUTEX_AWAITED) != MUTEX_FREE) {
		/* Always with a timeout, or SA_RESTART would hide the signal. */
		struct timespec left = time_until(deadline ?: UINT64_MAX);

		if (syscall(SYS_futex, &mutex->state, FUTEX_WAIT_PRIVATE, MUTEX_AWAITED, &left) &&
		    errno != EAGAIN)
			return errno == EINTR ? -EINTR : -ETIMEDOUT;
	}
	return 0;
}

static inline void mutex_unlock(struct mutex *mutex)
{
	if (unlikely(exchange(&mutex->state, MUTEX_FREE) == MUTEX_AWAITED))
		syscall(SYS_futex, &mutex->state, FUTEX_WAKE_PRIVATE, 1);
}
