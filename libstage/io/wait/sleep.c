#include "io/wait/sleep.h"

#include <pthread.h>
#include <unistd.h>

#include "core/clock.h"
#include "core/error.h"
#include "io/fd.h"
#include "io/wait/uring.h"

/* Each poll may need a request to remove it. */
#define SLEEP_ENTRIES (2 * SLEEP_MAX_FDS)

struct sleeper {
	struct io_uring ring;
	bool open;
	int refusal; /* why this thread no longer tries io_uring */
	unsigned int generation;
};

static pthread_once_t key_once = PTHREAD_ONCE_INIT;
static pthread_key_t key; /* only for its destructor */
static bool has_key;

static void close_sleeper(void *arg)
{
	struct sleeper *sleeper = arg;

	if (sleeper->open && sleeper->generation == fork_generation)
		uring_close(&sleeper->ring);
	sleeper->open = false;
}

static void make_key(void)
{
	has_key = !pthread_key_create(&key, close_sleeper);
}

/* After dlclose(), a thread that exits must not call close_sleeper(). */
static __attribute__((destructor)) void delete_key(void)
{
	if (has_key)
		pthread_key_delete(key);
}

/* A ring that is registered with its thread (Linux 5.18, liburing 2.2) needs no descriptor. */
static void shed_descriptor(struct io_uring *ring)
{
#ifdef IORING_ENTER_REGISTERED_RING
	if (io_uring_register_ring_fd(ring) != 1)
		return;
	fd_close(ring->ring_fd);
	ring->ring_fd = -1;
#endif
}

static int open_sleeper(struct sleeper *sleeper)
{
	int ret;

	pthread_once(&key_once, make_key);
	if (!has_key || pthread_setspecific(key, sleeper))
		return -ENOMEM;
	ret = uring_open(&sleeper->ring, SLEEP_ENTRIES);
	/* A shortage may pass, so that is tried again. */
	if (ret != -EMFILE && ret != -ENFILE && ret != -ENOMEM)
		sleeper->refusal = ret;
	if (ret)
		return ret;
	shed_descriptor(&sleeper->ring);
	sleeper->open = true;
	return 0;
}

/* Not inlined, for the reason given in core/per_thread.c. */
static __noinline int own_sleeper(struct sleeper **sleeperp)
{
	static __thread struct sleeper own;

	/* A forked child has neither the ring's memory nor its descriptor. */
	if (own.generation != fork_generation)
		own = (struct sleeper){ .generation = fork_generation };
	*sleeperp = &own;
	if (own.refusal || own.open)
		return own.refusal;
	return open_sleeper(&own);
}

int sleep_check_uring(void)
{
	struct sleeper *sleeper;
	int ret = own_sleeper(&sleeper);

	errno = -ret;
	return ret ? fail_errno("cannot set up io_uring") : 0;
}

/* Returns how many completions there were. A poll's names its descriptor, and a removal's none. */
static unsigned int reap(struct io_uring *ring)
{
	struct io_uring_cqe *cqe;
	unsigned int nr = 0;

	for (; !io_uring_peek_cqe(ring, &cqe); nr++) {
		struct pollfd *fd = io_uring_cqe_get_data(cqe);

		if (fd && cqe->res != -ECANCELED)
			fd->revents = (short)(cqe->res < 0 ? POLLERR : cqe->res);
		io_uring_cqe_seen(ring, cqe);
	}
	return nr;
}

/* Ends the polls that have not completed, and waits until the kernel is done with them. */
static int remove_polls(struct io_uring *ring, struct pollfd *fds, unsigned int nr)
{
	unsigned int awaited = 0;

	for (unsigned int i = 0; i < nr; i++) {
		if (fds[i].fd < 0 || fds[i].revents)
			continue;
		uring_prep_poll_remove(io_uring_get_sqe(ring), &fds[i]);
		awaited += 2;
	}
	while (awaited) {
		int ret = io_uring_submit_and_wait(ring, awaited);

		if (ret < 0 && ret != -EINTR)
			return ret;
		awaited -= reap(ring);
	}
	return 0;
}

static int sleep_on_uring(struct io_uring *ring, struct pollfd *fds, unsigned int nr,
			  uint64_t deadline)
{
	int ret, removed;

	for (unsigned int i = 0; i < nr; i++) {
		fds[i].revents = 0;
		if (fds[i].fd >= 0)
			uring_prep_poll(io_uring_get_sqe(ring), fds[i].fd, fds[i].events, &fds[i]);
	}
	ret = uring_submit_and_sleep(ring, deadline);
	reap(ring);
	removed = remove_polls(ring, fds, nr);
	return removed ?: ret < 0 ? ret : 0;
}

int sleep_on(int io, struct pollfd *fds, unsigned int nr, uint64_t deadline)
{
	struct sleeper *sleeper;
	struct timespec left;

	if (io != STAGE_IO_EPOLL && deadline != LOOP_NO_SLEEP && !own_sleeper(&sleeper)) {
		int ret = sleep_on_uring(&sleeper->ring, fds, nr, deadline);

		if (!ret)
			return 0;
		if (ret == -EINTR)
			return fail(ret, "a signal ended the wait");
		/* The ring may still hold requests that name @fds, so it is never used again. */
		sleeper->refusal = ret;
	}
	left = time_until(deadline);
	if (ppoll(fds, nr, deadline ? &left : NULL, NULL) < 0)
		return fail_errno("cannot wait for events");
	return 0;
}
