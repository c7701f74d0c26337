/* Anyone can connect to an abstract socket, so those who hold no ticket are kept no time at all. */
#include "ticket_socket.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define ACCEPT_PAUSE (100 * STAGE_MSEC)

#define NO_TICKET "the ticket is not valid: it is used, expired or another process's"

struct pending_conn {
	TAILQ_ENTRY(pending_conn) link;
	struct ticket_socket *ts;
	struct event_source source;
	struct ucred cred;
	uint64_t expiry;
};

static void refuse(int sock, int err, const char *message)
{
	struct stage_reply reply = { STAGE_MAGIC, STAGE_PROTOCOL_VERSION, err };

	snprintf(reply.message, sizeof(reply.message), "%s", message);
	send(sock, &reply, sizeof(reply), MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void conn_free(struct pending_conn *conn)
{
	TAILQ_REMOVE(&conn->ts->pending, conn, link);
	events_del(conn->ts->epoll_fd, &conn->source);
	close(conn->source.fd);
	free(conn);
}

static void on_secret(struct event_source *source)
{
	struct pending_conn *conn = container_of(source, struct pending_conn, source);
	struct ticket_socket *ts = conn->ts;
	uint8_t secret[TICKET_SECRET_SIZE];
	ssize_t len = recv(source->fd, secret, sizeof(secret), MSG_DONTWAIT | MSG_TRUNC);
	int ret;

	if (len < 0 && errno == EAGAIN)
		return;
	if (len != sizeof(secret) || !ticket_redeem(&ts->tickets, secret, conn->cred.pid,
						    conn->cred.uid, stage_deadline(0))) {
		refuse(source->fd, -EACCES, NO_TICKET);
	} else {
		ret = stage_adopt(ts->ctx, source->fd);
		if (ret)
			refuse(source->fd, ret, stage_last_error());
	}
	conn_free(conn);
}

/* A ticket each, which bounds the connections as the tickets are bounded. */
static bool may_wait(const struct ticket_socket *ts, pid_t pid, uint64_t now)
{
	unsigned int waiting = 0;

	for (const struct pending_conn *conn = TAILQ_FIRST(&ts->pending); conn;
	     conn = TAILQ_NEXT(conn, link))
		waiting += conn->cred.pid == pid;
	return waiting < tickets_held(&ts->tickets, pid, now);
}

static int conn_add(struct ticket_socket *ts, int sock)
{
	uint64_t now = stage_deadline(0);
	socklen_t len = sizeof(struct ucred);
	struct pending_conn *conn;
	struct ucred cred;

	if (getsockopt(sock, SOL_SOCKET, SO_PEERCRED, &cred, &len) || !may_wait(ts, cred.pid, now))
		return -EACCES;
	conn = malloc(sizeof(*conn));
	if (!conn)
		return -ENOMEM;
	*conn = (struct pending_conn){
		.ts = ts,
		.source = { .fd = sock, .ready = on_secret },
		.cred = cred,
		.expiry = now + TICKET_LIFETIME,
	};
	if (events_add(ts->epoll_fd, &conn->source)) {
		free(conn);
		return -ENOMEM;
	}
	TAILQ_INSERT_TAIL(&ts->pending, conn, link);
	return 0;
}

static void on_connect(struct event_source *source)
{
	struct ticket_socket *ts = container_of(source, struct ticket_socket, listener);
	int ret, sock = accept4(source->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);

	if (sock < 0) {
		if (errno == EAGAIN || errno == ECONNABORTED)
			return;
		/* Out of descriptors, say. The connection stays queued: do not spin on it. */
		events_del(ts->epoll_fd, source);
		ts->resume_at = stage_deadline(ACCEPT_PAUSE);
		return;
	}
	ret = conn_add(ts, sock);
	if (ret) {
		refuse(sock, ret, ret == -EACCES ? NO_TICKET : "out of memory");
		close(sock);
	}
}

static int listen_on(int sock, const char *name)
{
	struct sockaddr_un addr = { .sun_family = AF_UNIX };
	size_t len = strlen(name);

	memcpy(addr.sun_path + 1, name, len);
	if (bind(sock, (void *)&addr, offsetof(struct sockaddr_un, sun_path) + 1 + len) ||
	    listen(sock, SOMAXCONN))
		return -errno;
	return 0;
}

int ticket_socket_open(struct ticket_socket *ts, struct stage_ctx *ctx, int epoll_fd)
{
	int sock = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), ret;

	if (sock < 0)
		return -errno;
	ts->ctx = ctx;
	ts->epoll_fd = epoll_fd;
	ts->listener = (struct event_source){ .fd = sock, .ready = on_connect };
	ts->resume_at = 0;
	TAILQ_INIT(&ts->pending);
	ret = tickets_init(&ts->tickets);
	ret = ret ?: listen_on(sock, ts->tickets.blank.socket);
	ret = ret ?: events_add(epoll_fd, &ts->listener);
	if (ret)
		close(sock);
	return ret;
}

/* Returns the oldest connection that is left. */
static struct pending_conn *refuse_expired(struct ticket_socket *ts, uint64_t now, int err,
					   const char *message)
{
	struct pending_conn *conn = TAILQ_FIRST(&ts->pending), *next;

	for (; conn && conn->expiry <= now; conn = next) {
		next = TAILQ_NEXT(conn, link);
		refuse(conn->source.fd, err, message);
		conn_free(conn);
	}
	return conn;
}

void ticket_socket_close(struct ticket_socket *ts)
{
	refuse_expired(ts, UINT64_MAX, -ECONNREFUSED, "the server is stopping");
	events_del(ts->epoll_fd, &ts->listener);
	close(ts->listener.fd);
}

uint64_t ticket_socket_tick(struct ticket_socket *ts, uint64_t now)
{
	const struct pending_conn *oldest =
		refuse_expired(ts, now, -ETIMEDOUT, "no ticket was shown");

	if (ts->resume_at && ts->resume_at <= now)
		ts->resume_at = events_add(ts->epoll_fd, &ts->listener) ? now + ACCEPT_PAUSE : 0;
	return ts->resume_at ?: oldest ? oldest->expiry : 0;
}
