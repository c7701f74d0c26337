#include "io/wait/sleep.h"

#include <pthread.h>
#include <unistd.h>

#include "core/clock.h"
#include "core/error.h"
#include "io/barrier.h"
#include "io/fd.h"
#include "io/wait/uring.h"

/* Each poll may need a request to remove it. */
#define SLEEP_ENTRIES (2 * SLEEP_FDS)

/* With these, the kernel completes a poll only when its thread next sleeps here (Linux 6.1). */
#ifdef IORING_SETUP_DEFER_TASKRUN
#define DEFERRING (IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN)
#else
#define DEFERRING 0
#endif

struct poll {
	void *tag; /* its user_data, which is not used again; NULL unless it is armed */
	int fd;
	short events;
};

struct sleeper {
	struct io_uring ring;
	struct poll polls[SLEEP_FDS];
	uintptr_t last_tag;
	unsigned int in_flight;
	uint64_t fds_closed; /* as it was when the polls were armed */
	bool open, keeps_polls;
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
	ret = uring_open(&sleeper->ring, SLEEP_ENTRIES, DEFERRING);
	sleeper->keeps_polls = DEFERRING && !ret;
	if (ret == -EINVAL)
		ret = uring_open(&sleeper->ring, SLEEP_ENTRIES, 0);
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

static void disarm(struct sleeper *sleeper, struct poll *poll)
{
	if (!poll->tag)
		return;
	uring_prep_poll_remove(io_uring_get_sqe(&sleeper->ring), poll->tag);
	sleeper->in_flight++;
	poll->tag = NULL;
}

/* Keeps the polls of the last sleep that are still right. One that is not wanted does no harm. */
static void arm(struct sleeper *sleeper, struct pollfd *fds)
{
	uint64_t closed = load_relaxed(&fds_closed);

	for (unsigned int i = 0; i < SLEEP_FDS; i++) {
		struct poll *poll = &sleeper->polls[i];
		bool wanted = fds[i].fd >= 0;

		/* After any close, the same number may stand for another file. */
		if (closed != sleeper->fds_closed ||
		    (wanted && (poll->fd != fds[i].fd || poll->events != fds[i].events)))
			disarm(sleeper, poll);
		fds[i].revents = 0;
		if (!wanted || poll->tag)
			continue;
		*poll = (struct poll){ (void *)++sleeper->last_tag, fds[i].fd, fds[i].events };
		uring_prep_poll(io_uring_get_sqe(&sleeper->ring), poll->fd, poll->events,
				poll->tag);
		sleeper->in_flight++;
	}
	sleeper->fds_closed = closed;
}

/* True if any of @fds is ready. */
static bool reap(struct sleeper *sleeper, struct pollfd *fds)
{
	struct io_uring_cqe *cqe;
	unsigned int head, seen = 0;
	bool ready = false;

	io_uring_for_each_cqe(&sleeper->ring, head, cqe)
	{
		for (unsigned int i = 0; cqe->user_data && i < SLEEP_FDS; i++) {
			if (sleeper->polls[i].tag != io_uring_cqe_get_data(cqe))
				continue;
			sleeper->polls[i].tag = NULL;
			if (fds[i].fd >= 0) {
				fds[i].revents = (short)(cqe->res < 0 ? POLLERR : cqe->res);
				ready = true;
			}
		}
		seen++;
	}
	io_uring_cq_advance(&sleeper->ring, seen);
	sleeper->in_flight -= seen;
	return ready;
}

/* Ends the polls, and waits until the kernel is done with them. */
static int remove_polls(struct sleeper *sleeper, struct pollfd *fds)
{
	for (unsigned int i = 0; i < SLEEP_FDS; i++)
		disarm(sleeper, &sleeper->polls[i]);
	while (sleeper->in_flight) {
		int ret = io_uring_submit_and_wait(&sleeper->ring, sleeper->in_flight);

		if (ret < 0 && ret != -EINTR)
			return ret;
		reap(sleeper, fds);
	}
	return 0;
}

static int sleep_on_uring(struct sleeper *sleeper, struct pollfd *fds, uint64_t deadline)
{
	int ret, removed;

	arm(sleeper, fds);
	do
		ret = uring_submit_and_sleep(&sleeper->ring, deadline);
	while (!reap(sleeper, fds) && ret >= 0 && !deadline_passed(deadline));
	removed = sleeper->keeps_polls ? 0 : remove_polls(sleeper, fds);
	return removed ?: ret < 0 ? ret : 0;
}

int sleep_on(int io, struct pollfd *fds, uint64_t deadline)
{
	struct sleeper *sleeper;
	struct timespec left;

	if (io != STAGE_IO_EPOLL && deadline != LOOP_NO_SLEEP && !own_sleeper(&sleeper)) {
		int ret = sleep_on_uring(sleeper, fds, deadline);

		if (!ret)
			return 0;
		if (ret == -EINTR)
			return fail(ret, "a signal ended the wait");
		/* What the ring still holds is unknown, so it is never used again. */
		sleeper->refusal = ret;
	}
	left = time_until(deadline);
	if (ppoll(fds, SLEEP_FDS, deadline ? &left : NULL, NULL) < 0)
		return fail_errno("cannot wait for events");
	return 0;
}
