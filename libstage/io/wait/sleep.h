/*
 * Sleeping on descriptors, for the application's threads, which must not use a struct loop.
 *
 * The kernel completes a poll on the thread that armed it, and a closing io_uring notifies every
 * thread that has used it. Either ends that thread's own epoll_wait() with EINTR, and a poll is
 * held up for as long as its thread is in disk I/O. So each thread sleeps on an io_uring of its
 * own, which lasts as long as the thread. Where the kernel can defer a poll's completion until the
 * thread's next sleep, the poll stays armed for that. Elsewhere no poll outlives its sleep.
 */
#pragma once

#include <poll.h>

#include "core/util.h"

#define SLEEP_FDS 3

/* Sets up the calling thread's io_uring, or says why that is refused. */
int sleep_check_uring(void);
/*
 * As ppoll() of SLEEP_FDS, on io_uring unless @io is STAGE_IO_EPOLL or that is refused. Returns 0,
 * at the deadline too, or -EINTR or another error. The descriptors are the library's own (io/fd.h),
 * and one may be reported for an event that has passed since the thread's last sleep.
 */
int sleep_on(int io, struct pollfd *fds, uint64_t deadline);
