/* The event loop on epoll. */
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "core/clock.h"
#include "core/error.h"
#include "io/fd.h"
#include "io/wait/loop.h"

struct epoll_loop {
	struct loop loop;
	int fd;
	int nr_events; /* being dispatched */
	struct epoll_event events[32];
};

#define to_epoll(ptr) container_of(ptr, struct epoll_loop, loop)

static int watch_for(int epoll_fd, int fd, uint32_t events, void *tag)
{
	struct epoll_event event = { .events = events, .data.ptr = tag };

	if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event))
		return fail_errno("cannot watch a descriptor");
	return 0;
}

int fd_group_new(const int *fds, unsigned int nr)
{
	int group = fd_own(epoll_create1(EPOLL_CLOEXEC));

	if (group < 0)
		return fail_errno("cannot create an epoll descriptor");
	for (unsigned int i = 0; i < nr; i++) {
		int ret = fds[i] < 0 ? 0 : watch_for(group, fds[i], EPOLLIN, NULL);

		if (ret) {
			fd_close(group);
			return ret;
		}
	}
	return group;
}

static int epoll_loop_add(struct loop *loop, struct watch *watch)
{
	int ret = watch_for(to_epoll(loop)->fd, watch->fd,
			    watch->or_writable ? EPOLLIN | EPOLLOUT : EPOLLIN, watch);

	if (!ret)
		watch->backend = loop;
	return ret;
}

static void epoll_loop_del(struct loop *loop, struct watch *watch)
{
	struct epoll_loop *ep = to_epoll(loop);

	epoll_ctl(ep->fd, EPOLL_CTL_DEL, watch->fd, NULL);
	for (int i = 0; i < ep->nr_events; i++)
		if (ep->events[i].data.ptr == watch)
			ep->events[i].data.ptr = NULL;
}

static int epoll_loop_wait(struct loop *loop, uint64_t deadline)
{
	struct epoll_loop *ep = to_epoll(loop);
	struct pollfd pollfd = { .fd = ep->fd, .events = POLLIN };
	struct timespec left = time_until(deadline);
	int nr;

	/* Sleep in ppoll(): it counts in nanoseconds, and only a signal handler interrupts it. */
	nr = ppoll(&pollfd, 1, deadline ? &left : NULL, NULL);
	if (nr > 0)
		nr = epoll_wait(ep->fd, ep->events, ARRAY_SIZE(ep->events), 0);
	if (nr < 0)
		return fail_errno("cannot wait for events");

	ep->nr_events = nr;
	for (int i = 0; i < nr; i++) {
		struct watch *watch = ep->events[i].data.ptr;

		if (watch)
			watch->ready(watch);
	}
	ep->nr_events = 0;
	return 0;
}

static void epoll_loop_free(struct loop *loop)
{
	fd_close(to_epoll(loop)->fd);
	free(to_epoll(loop));
}

static const struct loop_ops epoll_ops = {
	.io = STAGE_IO_EPOLL,
	.add = epoll_loop_add,
	.del = epoll_loop_del,
	.wait = epoll_loop_wait,
	.free = epoll_loop_free,
};

int loop_new_epoll(struct loop **loopp)
{
	int fd = fd_group_new(NULL, 0);
	struct epoll_loop *ep;

	if (fd < 0)
		return fd;
	ep = calloc(1, sizeof(*ep));
	if (!ep) {
		fd_close(fd);
		return fail_nomem();
	}
	ep->loop.ops = &epoll_ops;
	ep->fd = fd;
	*loopp = &ep->loop;
	return 0;
}
