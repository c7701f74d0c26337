/* Connected Unix sockets: messages with descriptors, doorbells, and who is at the other end. */
#pragma once

#include <sys/types.h>

#include "core/util.h"

/* The descriptors that go with a message are an array of this many, padded with -1s. */
#define SOCKET_NR_FDS 3
#define NO_FDS             \
	{                  \
		-1, -1, -1 \
	}

/* Neither blocks. @fds may be NULL. */
int socket_send(int sock, const void *msg, size_t len, const int *fds);
/*
 * Returns the message's whole length, -EAGAIN, -ECONNRESET at the end, or another error. @fds
 * receives all that the message brought, or none.
 */
int socket_recv(int sock, void *msg, size_t len, int *fds);

/* Ends the connection at once, even while an io_uring poll or a child still holds the socket. */
void socket_close(int sock);

/*
 * A doorbell is a byte on a socket pair. With a shared eventfd, the peer could clear O_NONBLOCK and
 * so block the writer.
 */
int doorbell_pair(int socks[2]);
bool doorbell_try(int sock);
/*
 * Hangs up if the byte is lost. That must not pass for the client's end, since it may still take
 * its results, so it first clears the ring's @undo_at_end, which may be NULL.
 */
void doorbell_ring(int sock, uint32_t *undo_at_end);
/* Returns how many times the doorbell had rung, or -ECONNRESET. */
int doorbell_drain(int sock);

struct peer {
	pid_t pid; /* 0 if it is in a namespace that this process cannot see */
	uid_t uid;
	int pidfd;     /* -1 if it is this process, or the system offers none */
	char host[46]; /* its address, if @pid is a process of another host */
};

/* -ECONNRESET if the process has already ended. */
int peer_identify(int sock, struct peer *peer);
/* Whether the peer runs as this process's user. */
bool peer_is_same_user(const struct peer *peer);
/* Whether the peer's process has ended or @sock has hung up. Never waits. */
bool peer_gone(const struct peer *peer, int sock);
