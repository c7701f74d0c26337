/*
 * The event loop on io_uring.
 *
 * Each watch has a one-shot poll, armed again by the system call that next sleeps. That makes it
 * level-triggered.
 */
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/clock.h"
#include "core/containers/list.h"
#include "core/error.h"
#include "io/fd.h"
#include "io/wait/uring.h"
#include "threads/thread.h"

#define URING_ENTRIES	16
#define NEEDED_FEATURES (IORING_FEAT_EXT_ARG | IORING_FEAT_NODROP)

/* A watch's poll. It outlives the watch while the kernel may still name it in a completion. */
struct poller {
	struct watch *watch;
	bool armed;
	struct list link;
};

struct uring_loop {
	struct loop loop;
	struct io_uring ring;
	struct list changed;   /* pollers to arm or to withdraw */
	struct list unchanged; /* all the others */
};

#define to_uring(ptr) container_of(ptr, struct uring_loop, loop)

static void move_poller(struct list *list, struct poller *poller)
{
	list_del(&poller->link);
	list_add_tail(list, &poller->link);
}

static void free_poller(struct poller *poller)
{
	list_del(&poller->link);
	free(poller);
}

static int uring_loop_add(struct loop *loop, struct watch *watch)
{
	struct poller *poller = calloc(1, sizeof(*poller));

	if (!poller)
		return fail_nomem();
	poller->watch = watch;
	watch->backend = poller;
	list_add_tail(&to_uring(loop)->changed, &poller->link);
	return 0;
}

static void uring_loop_del(struct loop *loop, struct watch *watch)
{
	struct poller *poller = watch->backend;

	poller->watch = NULL;
	if (poller->armed)
		move_poller(&to_uring(loop)->changed, poller);
	else
		free_poller(poller);
}

static int queue_changes(struct uring_loop *ul)
{
	struct poller *poller;

	while ((poller = list_first(&ul->changed, struct poller, link))) {
		struct io_uring_sqe *sqe = io_uring_get_sqe(&ul->ring);

		if (!sqe) {
			int ret = io_uring_submit(&ul->ring);

			if (ret < 0)
				return ret;
			continue;
		}
		if (poller->watch) {
			short events = poller->watch->or_writable ? POLLIN | POLLOUT : POLLIN;

			uring_prep_poll(sqe, poller->watch->fd, events, poller);
			poller->armed = true;
		} else {
			uring_prep_poll_remove(sqe, poller);
		}
		move_poller(&ul->unchanged, poller);
	}
	return 0;
}

int uring_submit_and_sleep(struct io_uring *ring, uint64_t deadline)
{
	struct __kernel_timespec timeout;
	struct io_uring_cqe *cqe;
	struct timespec left;
	int ret;

	if (!deadline) {
		/* Once it has submitted anything, the kernel reports that and not the signal. */
		ret = io_uring_submit_and_wait(ring, 1);
		return ret >= 0 && !io_uring_cq_ready(ring) ? -EINTR : ret;
	}
	ret = io_uring_submit(ring);
	if (ret < 0 || deadline == LOOP_NO_SLEEP)
		return ret;
	left = time_until(deadline);
	timeout = (struct __kernel_timespec){ left.tv_sec, left.tv_nsec };
	ret = io_uring_wait_cqe_timeout(ring, &cqe, &timeout);
	return ret == -ETIME ? 0 : ret;
}

static void dispatch(struct uring_loop *ul)
{
	struct io_uring_cqe *cqe;

	while (!io_uring_peek_cqe(&ul->ring, &cqe)) {
		struct poller *poller = io_uring_cqe_get_data(cqe);

		io_uring_cqe_seen(&ul->ring, cqe);
		if (!poller)
			continue;
		if (!poller->watch) {
			free_poller(poller);
			continue;
		}
		poller->armed = false;
		move_poller(&ul->changed, poller);
		poller->watch->ready(poller->watch);
	}
}

static int uring_loop_wait(struct loop *loop, uint64_t deadline)
{
	struct uring_loop *ul = to_uring(loop);
	int ret = queue_changes(ul) ?: uring_submit_and_sleep(&ul->ring, deadline);

	dispatch(ul);
	/* EBUSY only asks for the completions to be reaped, as they now have been. */
	if (ret >= 0 || ret == -EBUSY)
		return 0;
	errno = -ret;
	return fail_errno("cannot wait for events");
}

static void free_pollers(struct list *list)
{
	struct poller *poller, *next;

	list_for_each_safe(poller, next, list, link)
		free(poller);
}

static void uring_loop_free(struct loop *loop)
{
	struct uring_loop *ul = to_uring(loop);

	uring_close(&ul->ring);
	free_pollers(&ul->changed);
	free_pollers(&ul->unchanged);
	free(ul);
}

static const struct loop_ops uring_ops = {
	.io = STAGE_IO_URING,
	.add = uring_loop_add,
	.del = uring_loop_del,
	.wait = uring_loop_wait,
	.free = uring_loop_free,
};

/* Tries the ring out, since a sandbox may allow its setup and refuse its use. */
static int check_usable(struct io_uring *ring)
{
	if ((ring->features & NEEDED_FEATURES) != NEEDED_FEATURES)
		return -ENOSYS;
	return syscall(SYS_io_uring_enter, ring->ring_fd, 0, 0, 0, NULL, 0) < 0 ? -errno : 0;
}

int uring_open(struct io_uring *ring, unsigned int entries, unsigned int flags)
{
	int ret;

	fd_lock();
	ret = io_uring_queue_init(entries, ring, flags);
	if (ret)
		goto unlock;
	ret = check_usable(ring) ?: io_uring_ring_dontfork(ring);
	if (!ret && fd_register(ring->ring_fd) < 0) {
		ring->ring_fd = -1;
		ret = -ENOMEM;
	}
	if (ret)
		io_uring_queue_exit(ring);
unlock:
	fd_unlock();
	return ret;
}

void uring_close(struct io_uring *ring)
{
	fd_lock();
	if (ring->ring_fd >= 0)
		fd_unregister(ring->ring_fd);
	io_uring_queue_exit(ring);
	fd_unlock();
}

static void *open_on_thread(void *ring)
{
	return (void *)(intptr_t)uring_open(ring, URING_ENTRIES, 0);
}

/* Whoever makes an io_uring is interrupted when it closes, so a passing thread makes it. */
static int open_elsewhere(struct io_uring *ring)
{
	pthread_t thread;
	void *result;
	int ret = thread_start(&thread, "stage-setup", open_on_thread, ring);

	if (ret)
		return ret;
	pthread_join(thread, &result);
	return (int)(intptr_t)result;
}

int loop_new_uring(struct loop **loopp)
{
	struct uring_loop *ul = calloc(1, sizeof(*ul));
	int ret;

	if (!ul)
		return fail_nomem();
	ret = open_elsewhere(&ul->ring);
	if (ret) {
		free(ul);
		errno = -ret;
		return fail_errno("cannot set up io_uring");
	}
	ul->loop.ops = &uring_ops;
	list_init(&ul->changed);
	list_init(&ul->unchanged);
	*loopp = &ul->loop;
	return 0;
}
