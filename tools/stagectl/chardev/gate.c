/* Anyone can connect to an abstract socket, so those who hold no ticket are kept no time at all. */
#include "gate.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define ACCEPT_PAUSE (100 * STAGE_MSEC)

#define NO_TICKET "the ticket is not valid: it is used, expired or another process's"

struct visitor {
	TAILQ_ENTRY(visitor) link;
	struct gate *gate;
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

static void dismiss(struct visitor *visitor)
{
	TAILQ_REMOVE(&visitor->gate->visitors, visitor, link);
	events_del(visitor->gate->events, &visitor->source);
	close(visitor->source.fd);
	free(visitor);
}

static void on_secret(struct event_source *source)
{
	struct visitor *visitor = container_of(source, struct visitor, source);
	struct gate *gate = visitor->gate;
	uint8_t secret[TICKET_SECRET_SIZE];
	ssize_t len = recv(source->fd, secret, sizeof(secret), MSG_DONTWAIT | MSG_TRUNC);
	int ret;

	if (len < 0 && errno == EAGAIN)
		return;
	if (len != sizeof(secret) || !ticket_redeem(&gate->tickets, secret, visitor->cred.pid,
						    visitor->cred.uid, stage_deadline(0))) {
		refuse(source->fd, -EACCES, NO_TICKET);
	} else {
		ret = stage_adopt(gate->ctx, source->fd);
		if (ret)
			refuse(source->fd, ret, stage_last_error());
	}
	dismiss(visitor);
}

/* A ticket each, which bounds the visitors as the tickets are bounded. */
static bool may_wait(const struct gate *gate, pid_t pid, uint64_t now)
{
	unsigned int waiting = 0;

	for (const struct visitor *visitor = TAILQ_FIRST(&gate->visitors); visitor;
	     visitor = TAILQ_NEXT(visitor, link))
		waiting += visitor->cred.pid == pid;
	return waiting < tickets_held(&gate->tickets, pid, now);
}

static int receive(struct gate *gate, int sock)
{
	uint64_t now = stage_deadline(0);
	socklen_t len = sizeof(struct ucred);
	struct visitor *visitor;
	struct ucred cred;

	if (getsockopt(sock, SOL_SOCKET, SO_PEERCRED, &cred, &len) ||
	    !may_wait(gate, cred.pid, now))
		return -EACCES;
	visitor = malloc(sizeof(*visitor));
	if (!visitor)
		return -ENOMEM;
	*visitor = (struct visitor){
		.gate = gate,
		.source = { .fd = sock, .ready = on_secret },
		.cred = cred,
		.expiry = now + TICKET_LIFETIME,
	};
	if (events_add(gate->events, &visitor->source)) {
		free(visitor);
		return -ENOMEM;
	}
	TAILQ_INSERT_TAIL(&gate->visitors, visitor, link);
	return 0;
}

static void on_arrival(struct event_source *source)
{
	struct gate *gate = container_of(source, struct gate, listener);
	int ret, sock = accept4(source->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);

	if (sock < 0) {
		if (errno == EAGAIN || errno == ECONNABORTED)
			return;
		/* Out of descriptors, say. The connection stays queued: do not spin on it. */
		events_del(gate->events, source);
		gate->resume_at = stage_deadline(ACCEPT_PAUSE);
		return;
	}
	ret = receive(gate, sock);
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

int gate_open(struct gate *gate, struct stage_ctx *ctx, struct events *events)
{
	int sock = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), ret;

	if (sock < 0)
		return -errno;
	gate->ctx = ctx;
	gate->events = events;
	gate->listener = (struct event_source){ .fd = sock, .ready = on_arrival };
	gate->resume_at = 0;
	TAILQ_INIT(&gate->visitors);
	ret = tickets_init(&gate->tickets);
	ret = ret ?: listen_on(sock, gate->tickets.blank.socket);
	ret = ret ?: events_add(events, &gate->listener);
	if (ret)
		close(sock);
	return ret;
}

/* Returns the oldest visitor that is left. */
static struct visitor *turn_away(struct gate *gate, uint64_t now, int err, const char *message)
{
	struct visitor *visitor = TAILQ_FIRST(&gate->visitors), *next;

	for (; visitor && visitor->expiry <= now; visitor = next) {
		next = TAILQ_NEXT(visitor, link);
		refuse(visitor->source.fd, err, message);
		dismiss(visitor);
	}
	return visitor;
}

void gate_close(struct gate *gate)
{
	turn_away(gate, UINT64_MAX, -ECONNREFUSED, "the server is stopping");
	events_del(gate->events, &gate->listener);
	close(gate->listener.fd);
}

uint64_t gate_tick(struct gate *gate, uint64_t now)
{
	const struct visitor *oldest = turn_away(gate, now, -ETIMEDOUT, "no ticket was shown");

	if (gate->resume_at && gate->resume_at <= now)
		gate->resume_at =
			events_add(gate->events, &gate->listener) ? now + ACCEPT_PAUSE : 0;
	return gate->resume_at ?: oldest ? oldest->expiry : 0;
}
