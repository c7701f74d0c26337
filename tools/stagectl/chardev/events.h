/* The device's event loop: an epoll descriptor, which one thread waits on. */
#pragma once

#include <errno.h>
#include <stage.h>
#include <sys/epoll.h>

#define container_of(ptr, type, member) ((type *)((char *)(ptr)-offsetof(type, member)))

/* @ready is called while @fd is readable. It may add and remove any source, itself too. */
struct event_source {
	int fd;
	void (*ready)(struct event_source *source);
};

static inline int events_add(int epoll_fd, struct event_source *source)
{
	struct epoll_event event = { EPOLLIN, { .ptr = source } };

	return epoll_ctl(epoll_fd, EPOLL_CTL_ADD, source->fd, &event) ? -errno : 0;
}

/* Does nothing to a source that is not in the loop. Call it before closing the descriptor. */
static inline void events_del(int epoll_fd, struct event_source *source)
{
	epoll_ctl(epoll_fd, EPOLL_CTL_DEL, source->fd, NULL);
}

/*
 * Waits until @deadline, which is 0 for none or seconds away at most. It takes one event a call, so
 * that none can refer to a source that an earlier one freed. epoll gives ready sources their turns.
 */
static inline int events_wait(int epoll_fd, uint64_t deadline)
{
	uint64_t now = stage_deadline(0);
	int msec = deadline > now ? (int)((deadline - now) / STAGE_MSEC) + 1 : 0;
	struct epoll_event event;
	int nr = epoll_wait(epoll_fd, &event, 1, deadline ? msec : -1);

	if (nr > 0)
		((struct event_source *)event.data.ptr)->ready(event.data.ptr);
	return nr < 0 && errno != EINTR ? -errno : 0;
}
