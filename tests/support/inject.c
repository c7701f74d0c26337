#include "support/inject.h"

#include <errno.h>
#include <liburing.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

static __thread struct fault *own_fault;
static __thread bool is_test_thread;
static struct fault *_Atomic library_fault;
static atomic_long live_blocks;

void inject_here(struct fault *fault)
{
	is_test_thread = true;
	own_fault = fault;
}

void inject_in_library_threads(struct fault *fault)
{
	is_test_thread = true;
	library_fault = fault;
}

long inject_live_blocks(void)
{
	return live_blocks;
}

static bool strikes(const char *call, int err)
{
	struct fault *fault = is_test_thread ? own_fault : library_fault;

	if (!fault || fault->countdown-- != 1)
		return false;
	fault->call = call;
	errno = err;
	return true;
}

static void *counted(void *block)
{
	live_blocks += !!block;
	return block;
}

static void *counted_if_new(bool is_new, void *block)
{
	return is_new ? counted(block) : block;
}

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define WRAP_AS(type, name, params, err, failure, success)      \
	type __real_##name params;                              \
	type __wrap_##name params;                              \
	type __wrap_##name params                               \
	{                                                       \
		return strikes(#name, err) ? failure : success; \
	}
#define WRAP(type, name, params, args, err, failure) \
	WRAP_AS(type, name, params, err, failure, __real_##name args)
#define SYSCALL(name, params, args, err) WRAP(int, name, params, args, err, -1)
#define ALLOCATOR(name, params, args) \
	WRAP_AS(void *, name, params, ENOMEM, NULL, counted(__real_##name args))
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
ALLOCATOR(malloc, (size_t size), (size))
ALLOCATOR(calloc, (size_t nr, size_t size), (nr, size))
ALLOCATOR(aligned_alloc, (size_t align, size_t size), (align, size))
ALLOCATOR(strdup, (const char *text), (text))
ALLOCATOR(strndup, (const char *text, size_t len), (text, len))
ALLOCATOR(realpath, (const char *path, char *into), (path, into))
WRAP_AS(void *, realloc, (void *old, size_t size), ENOMEM, NULL,
	counted_if_new(!old, __real_realloc(old, size)))
WRAP_AS(void *, reallocarray, (void *old, size_t nr, size_t size), ENOMEM, NULL,
	counted_if_new(!old, __real_reallocarray(old, nr, size)))

SYSCALL(accept4, (int fd, void *addr, void *len, int flags), (fd, addr, len, flags), EMFILE)
SYSCALL(bind, (int fd, void *addr, socklen_t len), (fd, addr, len), ENOMEM)
SYSCALL(chmod, (const char *path, mode_t mode), (path, mode), EIO)
SYSCALL(connect, (int fd, void *addr, socklen_t len), (fd, addr, len), ENOMEM)
SYSCALL(epoll_create1, (int flags), (flags), EMFILE)
SYSCALL(epoll_wait, (int fd, void *events, int nr, int ms), (fd, events, nr, ms), EINTR)
SYSCALL(eventfd, (unsigned int count, int flags), (count, flags), EMFILE)
SYSCALL(fallocate, (int fd, int mode, off_t off, off_t len), (fd, mode, off, len), EIO)
SYSCALL(fcntl, (int fd, int cmd, long arg), (fd, cmd, arg), EMFILE)
SYSCALL(flock, (int fd, int op), (fd, op), ENOLCK)
SYSCALL(fstat, (int fd, struct stat *st), (fd, st), ENOMEM)
SYSCALL(ftruncate, (int fd, off_t size), (fd, size), ENOMEM)
SYSCALL(getrlimit, (int what, struct rlimit *limit), (what, limit), EPERM)
SYSCALL(getsockopt, (int fd, int level, int name, void *value, socklen_t *len),
	(fd, level, name, value, len), ENOMEM)
SYSCALL(listen, (int fd, int backlog), (fd, backlog), ENOMEM)
SYSCALL(madvise, (void *addr, size_t len, int advice), (addr, len, advice), ENOMEM)
SYSCALL(memfd_create, (const char *name, unsigned int flags), (name, flags), EMFILE)
SYSCALL(open, (const char *path, int flags, mode_t mode), (path, flags, mode), EMFILE)
SYSCALL(poll, (struct pollfd *fds, nfds_t nr, int ms), (fds, nr, ms), ENOMEM)
SYSCALL(ppoll, (struct pollfd *fds, nfds_t nr, void *left, void *mask), (fds, nr, left, mask),
	ENOMEM)
SYSCALL(sched_getaffinity, (pid_t pid, size_t size, void *set), (pid, size, set), EPERM)
SYSCALL(socket, (int domain, int type, int protocol), (domain, type, protocol), EMFILE)
SYSCALL(socketpair, (int domain, int type, int protocol, int *fds), (domain, type, protocol, fds),
	EMFILE)
WRAP(ssize_t, recv, (int fd, void *buf, size_t len, int flags), (fd, buf, len, flags), ENOMEM, -1)
WRAP(ssize_t, recvmsg, (int fd, struct msghdr *msg, int flags), (fd, msg, flags), ENOMEM, -1)
WRAP(ssize_t, send, (int fd, void *buf, size_t len, int flags), (fd, buf, len, flags), ENOMEM, -1)
WRAP(ssize_t, sendmsg, (int fd, struct msghdr *msg, int flags), (fd, msg, flags), ENOMEM, -1)
WRAP(void *, mmap, (void *addr, size_t len, int prot, int flags, int fd, off_t off),
     (addr, len, prot, flags, fd, off), ENOMEM, MAP_FAILED)
WRAP(FILE *, fopen, (const char *path, const char *mode), (path, mode), EMFILE, NULL)
WRAP(int, pthread_create, (pthread_t *thread, void *attr, void *(*fn)(void *), void *arg),
     (thread, attr, fn, arg), EAGAIN, EAGAIN)
WRAP(int, io_uring_queue_init, (unsigned int nr, struct io_uring *ring, unsigned int flags),
     (nr, ring, flags), ENOMEM, -ENOMEM)
WRAP(int, io_uring_ring_dontfork, (struct io_uring *ring), (ring), ENOMEM, -ENOMEM)
WRAP(int, io_uring_submit, (struct io_uring *ring), (ring), ENOMEM, -ENOMEM)
WRAP(int, io_uring_submit_and_wait, (struct io_uring *ring, unsigned int nr), (ring, nr),
     ENOMEM, -ENOMEM)
WRAP(int, io_uring_wait_cqe_timeout, (struct io_uring *ring, void *cqe, void *left),
     (ring, cqe, left), ENOMEM, -ENOMEM)
/* clang-format on */

int __real_epoll_ctl(int group, int op, int fd, struct epoll_event *event);
int __wrap_epoll_ctl(int group, int op, int fd, struct epoll_event *event);
long __real_syscall(long nr, long a, long b, long c, long d, long e, long f);
long __wrap_syscall(long nr, long a, long b, long c, long d, long e, long f);
void __real_free(void *block);
void __wrap_free(void *block);

/* Like close() and munmap(), removing a watch needs nothing that could run out. */
int __wrap_epoll_ctl(int group, int op, int fd, struct epoll_event *event)
{
	if (op == EPOLL_CTL_ADD && strikes("epoll_ctl", ENOMEM))
		return -1;
	return __real_epoll_ctl(group, op, fd, event);
}

/* Nor does waking a lock's waiter, which would sleep for ever if that failed. */
long __wrap_syscall(long nr, long a, long b, long c, long d, long e, long f)
{
	if ((nr != SYS_futex || (int)b != FUTEX_WAKE_PRIVATE) && strikes("syscall", ENOMEM))
		return -1;
	return __real_syscall(nr, a, b, c, d, e, f);
}

void __wrap_free(void *block)
{
	live_blocks -= !!block;
	__real_free(block);
}
