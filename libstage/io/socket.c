#include "io/socket.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/error.h"
#include "io/barrier.h"
#include "io/fd.h"

/* The headers of old C libraries lack these. */
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_pidfd_send_signal
#define SYS_pidfd_send_signal 424
#endif

#define FDS_SIZE (SOCKET_NR_FDS * sizeof(int))

union fd_control {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(FDS_SIZE)];
};

static int socket_error(const char *action)
{
	if (errno == EAGAIN)
		return -EAGAIN;
	if (errno == EPIPE || errno == ECONNRESET)
		return -ECONNRESET;
	return fail_errno("cannot %s a message", action);
}

int socket_send(int sock, const void *msg, size_t len, const int *fds)
{
	struct iovec iov = { (void *)msg, len };
	struct msghdr header = { .msg_iov = &iov, .msg_iovlen = 1 };
	union fd_control control;
	size_t size = 0;

	for (int i = 0; fds && i < SOCKET_NR_FDS && fds[i] >= 0; i++)
		size += sizeof(int);
	if (size) {
		memset(&control, 0, sizeof(control));
		control.header.cmsg_len = CMSG_LEN(size);
		control.header.cmsg_level = SOL_SOCKET;
		control.header.cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(&control.header), fds, size);
		header.msg_control = &control;
		header.msg_controllen = CMSG_SPACE(size);
	}
	return sendmsg(sock, &header, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? socket_error("send") : 0;
}

/* Under fd_lock(). Keeps all of the descriptors or none. */
static void accept_fds(struct msghdr *header, int *fds)
{
	struct cmsghdr *cmsg = CMSG_FIRSTHDR(header);
	size_t nr = 0, kept = 0;

	if (cmsg && cmsg->cmsg_level == SOL_SOCKET && cmsg->cmsg_type == SCM_RIGHTS) {
		nr = min_u64((cmsg->cmsg_len - CMSG_LEN(0)) / sizeof(int), SOCKET_NR_FDS);
		memcpy(fds, CMSG_DATA(cmsg), nr * sizeof(int));
	}
	for (size_t i = 0; i < nr; i++) {
		fds[i] = fd_register(fds[i]);
		kept += fds[i] >= 0;
	}
	for (size_t i = 0; i < nr && (kept != nr || header->msg_flags & MSG_CTRUNC); i++) {
		if (fds[i] >= 0) {
			fd_unregister(fds[i]);
			close(fds[i]);
		}
		fds[i] = -1;
	}
}

int socket_recv(int sock, void *msg, size_t len, int *fds)
{
	const int flags = MSG_DONTWAIT | MSG_CMSG_CLOEXEC | MSG_TRUNC;
	struct iovec iov = { msg, len };
	struct msghdr header = { .msg_iov = &iov, .msg_iovlen = 1 };
	union fd_control control;
	ssize_t got;

	if (fds) {
		for (int i = 0; i < SOCKET_NR_FDS; i++)
			fds[i] = -1;
		header.msg_control = &control;
		/* Not CMSG_SPACE(), whose padding would let one more descriptor in. */
		header.msg_controllen = CMSG_LEN(FDS_SIZE);
		fd_lock();
		got = recvmsg(sock, &header, flags);
		if (got >= 0)
			accept_fds(&header, fds);
		fd_unlock();
	} else {
		got = recvmsg(sock, &header, flags);
	}
	if (got < 0)
		return socket_error("receive");
	/* 0 bytes are the end only if the peer is gone: it may have sent an empty message. */
	return got || !peer_gone(&(struct peer){ .pidfd = -1 }, sock) ? (int)got : -ECONNRESET;
}

void socket_close(int sock)
{
	if (sock >= 0)
		shutdown(sock, SHUT_RDWR);
	fd_close(sock);
}

int doorbell_pair(int socks[2])
{
	int ret = 0, pair[2];

	fd_lock();
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair)) {
		ret = fail_errno("cannot create a ring's sockets");
	} else {
		pair[0] = fd_register(pair[0]);
		pair[1] = fd_register(pair[1]);
	}
	fd_unlock();
	if (ret)
		return ret;
	if (pair[0] < 0 || pair[1] < 0) {
		fd_close(pair[0]);
		fd_close(pair[1]);
		return fail_nomem();
	}
	memcpy(socks, pair, sizeof(pair));
	return 0;
}

bool doorbell_try(int sock)
{
	return send(sock, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

void doorbell_ring(int sock, uint32_t *undo_at_end)
{
	/*
	 * Ignore a full socket, which has rung already. Hang up on other errors: if the kernel
	 * lacks memory for the byte, that turns the peer's endless sleep into an error.
	 */
	if (doorbell_try(sock) || errno == EAGAIN || errno == EPIPE || errno == ECONNRESET)
		return;
	if (undo_at_end)
		store_relaxed(undo_at_end, 0);
	shutdown(sock, SHUT_RDWR);
}

int doorbell_drain(int sock)
{
	char bytes[256];
	ssize_t got = recv(sock, bytes, sizeof(bytes), MSG_DONTWAIT);

	if (got > 0)
		return (int)got;
	return !got || errno == ECONNRESET ? -ECONNRESET : 0;
}

static int open_pidfd(int sock, pid_t pid)
{
#ifdef SO_PEERPIDFD
	/* Prefer the socket's own pidfd: it cannot be reused, and it crosses namespaces. */
	socklen_t len = sizeof(int);
	int fd;

	if (!getsockopt(sock, SOL_SOCKET, SO_PEERPIDFD, &fd, &len))
		return fd;
#endif
	return (int)syscall(SYS_pidfd_open, pid, 0);
}

int peer_identify(int sock, struct peer *peer)
{
	struct ucred cred;
	socklen_t len = sizeof(cred);

	if (getsockopt(sock, SOL_SOCKET, SO_PEERCRED, &cred, &len))
		return fail_errno("cannot identify the other process");
	*peer = (struct peer){ .pid = cred.pid, .uid = cred.uid, .pidfd = -1 };
	if (cred.pid == getpid())
		return 0;

	peer->pidfd = fd_own(open_pidfd(sock, cred.pid));
	if (peer->pidfd >= 0)
		return 0;
	if (errno == ESRCH)
		return fail(-ECONNRESET, "process %d has ended", cred.pid);
	if (errno == EMFILE || errno == ENFILE || errno == ENOMEM)
		return fail_errno("cannot watch process %d", cred.pid);
	/* The process is hidden by a sandbox or a namespace. Only the socket tells of its end. */
	return 0;
}

/* The number in @column of a file's first line, or @fallback if that cannot be read. */
static unsigned long read_number(const char *path, int column, unsigned long fallback)
{
	FILE *file = fopen(path, "re");
	unsigned long value = fallback;
	char line[64], *at;

	if (!file)
		return fallback;
	at = fgets(line, sizeof(line), file);
	fclose(file);
	for (int i = 0; at && i <= column; i++)
		value = strtoul(at, &at, 10);
	return value;
}

bool peer_is_same_user(const struct peer *peer)
{
	if (peer->uid != geteuid())
		return false;
	/*
	 * One uid stands for all the users that our user namespace does not map, if there are any.
	 */
	if (peer->uid != read_number("/proc/sys/kernel/overflowuid", 0, 65534) ||
	    read_number("/proc/self/uid_map", 2, 0) == UINT32_MAX)
		return true;
	/* Signal 0 sends nothing, and the kernel checks the right to send it by the true uids. */
	if (peer->pidfd >= 0)
		return !syscall(SYS_pidfd_send_signal, peer->pidfd, 0, NULL, 0);
	return peer->pid > 0 && !kill(peer->pid, 0);
}

bool peer_gone(const struct peer *peer, int sock)
{
	struct pollfd fds[] = { { .fd = peer->pidfd, .events = POLLIN },
				{ .fd = sock, .events = POLLRDHUP } };

	return poll(fds, ARRAY_SIZE(fds), 0) > 0;
}
