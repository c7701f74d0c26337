/*
 * The kernel may report on a source that has just been removed, so it is never given a pointer.
 * It gets a key instead: the descriptor, and above that a serial number.
 */
#include "events.h"

#include <errno.h>
#include <liburing.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define BATCH 64

struct events {
	struct io_uring uring;
	int epoll_fd; /* negative with io_uring */
	struct event_source **by_fd;
	size_t nr_fds;
	uint64_t serial;
};

static bool uring_init(struct io_uring *uring)
{
	const unsigned int needed = IORING_FEAT_NODROP | IORING_FEAT_EXT_ARG;

	if (io_uring_queue_init(BATCH, uring, 0))
		return false;
	if ((uring->features & needed) == needed)
		return true;
	io_uring_queue_exit(uring);
	return false;
}

int events_new(enum stage_io io, struct events **eventsp)
{
	struct events *events = calloc(1, sizeof(*events));

	if (!events)
		return -ENOMEM;
	events->epoll_fd = -1;
	if (io != STAGE_IO_URING || !uring_init(&events->uring)) {
		events->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
		if (events->epoll_fd < 0) {
			int ret = -errno;

			free(events);
			return ret;
		}
	}
	*eventsp = events;
	return 0;
}

void events_free(struct events *events)
{
	if (!events)
		return;
	if (events->epoll_fd < 0)
		io_uring_queue_exit(&events->uring);
	else
		close(events->epoll_fd);
	free(events->by_fd);
	free(events);
}

static struct io_uring_sqe *get_sqe(struct events *events)
{
	if (!io_uring_sq_space_left(&events->uring))
		io_uring_submit(&events->uring);
	return io_uring_get_sqe(&events->uring);
}

/* One shot, and renewed after each event, so that a source need not be drained in one go. */
static int uring_poll(struct events *events, const struct event_source *source)
{
	struct io_uring_sqe *sqe = get_sqe(events);

	if (!sqe)
		return -ENOMEM;
	io_uring_prep_poll_add(sqe, source->fd, POLLIN);
	sqe->user_data = source->key;
	return 0;
}

/* Submitted at once, while the descriptor of a poll that is still queued means the same file. */
static void uring_unpoll(struct events *events, const struct event_source *source)
{
	struct io_uring_sqe *sqe = get_sqe(events);

	if (!sqe)
		return;
	io_uring_prep_rw(IORING_OP_POLL_REMOVE, sqe, -1, NULL, 0, 0);
	sqe->addr = source->key;
	sqe->user_data = 0;
	io_uring_submit(&events->uring);
}

static int make_room(struct events *events, size_t fd)
{
	const size_t slot_size = sizeof(void *), nr = 2 * fd + 1;
	struct event_source **by_fd;

	if (fd < events->nr_fds)
		return 0;
	by_fd = reallocarray(events->by_fd, nr, slot_size);
	if (!by_fd)
		return -ENOMEM;
	memset(by_fd + events->nr_fds, 0, (nr - events->nr_fds) * slot_size);
	events->by_fd = by_fd;
	events->nr_fds = nr;
	return 0;
}

int events_add(struct events *events, struct event_source *source)
{
	struct epoll_event event = { .events = EPOLLIN };
	int ret = make_room(events, source->fd);

	if (ret)
		return ret;
	events->serial = events->serial % UINT32_MAX + 1;
	source->key = event.data.u64 = events->serial << 32 | source->fd;
	if (events->epoll_fd < 0)
		ret = uring_poll(events, source);
	else if (epoll_ctl(events->epoll_fd, EPOLL_CTL_ADD, source->fd, &event))
		ret = -errno;
	if (ret)
		source->key = 0;
	else
		events->by_fd[source->fd] = source;
	return ret;
}

void events_del(struct events *events, struct event_source *source)
{
	if (!source->key)
		return;
	if (events->epoll_fd < 0)
		uring_unpoll(events, source);
	else
		epoll_ctl(events->epoll_fd, EPOLL_CTL_DEL, source->fd, NULL);
	events->by_fd[source->fd] = NULL;
	source->key = 0;
}

static struct event_source *find(const struct events *events, uint64_t key)
{
	struct event_source *source = events->by_fd[(uint32_t)key];

	return source && source->key == key ? source : NULL;
}

static int dispatch(struct events *events, uint64_t key)
{
	struct event_source *source = find(events, key);

	if (!source)
		return 0;
	source->ready(source);
	return events->epoll_fd < 0 && find(events, key) ? uring_poll(events, source) : 0;
}

/* The waits fill in @keys, and return how many or a negative errno. */
static int wait_uring(struct io_uring *uring, int msec, uint64_t *keys)
{
	struct __kernel_timespec timeout = { msec / 1000, msec % 1000 * STAGE_MSEC };
	struct io_uring_cqe *cqes[BATCH];
	unsigned int nr;
	int ret;

	if (msec < 0) {
		ret = io_uring_submit_and_wait(uring, 1);
	} else {
		ret = io_uring_submit(uring);
		ret = ret < 0 ? ret : io_uring_wait_cqe_timeout(uring, cqes, &timeout);
	}
	if (ret < 0 && ret != -ETIME && ret != -EBUSY && ret != -EAGAIN)
		return ret;
	nr = io_uring_peek_batch_cqe(uring, cqes, BATCH);
	for (unsigned int i = 0; i < nr; i++)
		keys[i] = cqes[i]->user_data;
	io_uring_cq_advance(uring, nr);
	return (int)nr;
}

static int wait_epoll(int epoll_fd, int msec, uint64_t *keys)
{
	struct epoll_event ready[BATCH];
	int nr = epoll_wait(epoll_fd, ready, BATCH, msec);

	for (int i = 0; i < nr; i++)
		keys[i] = ready[i].data.u64;
	return nr < 0 ? -errno : nr;
}

static int msec_until(uint64_t deadline)
{
	uint64_t now = stage_deadline(0);
	uint64_t msec = deadline > now ? (deadline - now) / STAGE_MSEC + 1 : 0;

	return msec < INT_MAX ? (int)msec : INT_MAX;
}

int events_wait(struct events *events, uint64_t deadline)
{
	int msec = deadline ? msec_until(deadline) : -1, ret = 0;
	uint64_t keys[BATCH] = { 0 };
	int nr = events->epoll_fd < 0 ? wait_uring(&events->uring, msec, keys) :
					wait_epoll(events->epoll_fd, msec, keys);

	if (nr < 0)
		return nr == -EINTR ? 0 : nr;
	for (int i = 0; !ret && i < nr; i++)
		ret = dispatch(events, keys[i]);
	return ret;
}
