/*
 * An event loop that sleeps until a descriptor is readable or a deadline passes. It runs on
 * io_uring, or on epoll where that is refused. Only the library's own threads may wait on it, one
 * at a time: see io/sleep.h.
 */
#pragma once

#include <stage/uapi.h>

#include "core/util.h"

struct watch {
	int fd;
	/* Called while @fd is readable or hung up, and sometimes when not. May remove any watch. */
	void (*ready)(struct watch *watch);
	void *backend;	  /* not NULL while the watch is in a loop */
	bool or_writable; /* also called while @fd is writable. Set it before loop_add(). */
};

struct loop {
	const struct loop_ops *ops;
};

struct loop_ops {
	enum stage_io io;
	int (*add)(struct loop *loop, struct watch *watch);
	void (*del)(struct loop *loop, struct watch *watch);
	int (*wait)(struct loop *loop, uint64_t deadline);
	void (*free)(struct loop *loop);
};

/* Reads STAGE_IO. Returns an enum stage_io, 0 for whichever works, or -EINVAL. */
int loop_wanted_io(void);
int loop_new(int io, struct loop **loopp);
int loop_new_uring(struct loop **loopp);
int loop_new_epoll(struct loop **loopp);

/* A descriptor that is readable while any of @fds is, without keeping them open. Skips -1. */
int fd_group_new(const int *fds, unsigned int nr);

static inline int loop_add(struct loop *loop, struct watch *watch)
{
	return loop->ops->add(loop, watch);
}

/* Call before closing the descriptor. Harmless for a watch that is in no loop. */
static inline void loop_del(struct loop *loop, struct watch *watch)
{
	if (watch->backend)
		loop->ops->del(loop, watch);
	watch->backend = NULL;
}

/* A deadline that makes loop_wait() poll without sleeping. */
#define LOOP_NO_SLEEP 1

/* Runs the watches that are ready, sleeping first if none is. 0, -EINTR or another error. */
static inline int loop_wait(struct loop *loop, uint64_t deadline)
{
	return loop->ops->wait(loop, deadline);
}

static inline void loop_free(struct loop *loop)
{
	if (loop)
		loop->ops->free(loop);
}
