/* What the event loop and a thread's sleep both need of io_uring. Errors set no message. */
#pragma once

#include <liburing.h>

#include "io/wait/loop.h"

int uring_open(struct io_uring *ring, unsigned int entries, unsigned int flags);
void uring_close(struct io_uring *ring);
/* Sleeps until there is a completion or @deadline passes. A negative result is an error. */
int uring_submit_and_sleep(struct io_uring *ring, uint64_t deadline);

static inline void uring_prep_poll(struct io_uring_sqe *sqe, int fd, short events, void *data)
{
	io_uring_prep_poll_add(sqe, fd, events);
	io_uring_sqe_set_data(sqe, data);
}

/* The removal's own completion has no data. */
static inline void uring_prep_poll_remove(struct io_uring_sqe *sqe, void *data)
{
	/* Spelled out, since liburing 2.2 changed its helper's argument. */
	io_uring_prep_rw(IORING_OP_POLL_REMOVE, sqe, -1, data, 0, 0);
	io_uring_sqe_set_data(sqe, NULL);
}
