/* The TCP sockets behind tls:// and ucx:// endpoints. */
#pragma once

#include "net/module.h"

struct address {
	char node[STAGE_MAX_ENDPOINT + 1]; /* without brackets */
	char port[6];
};

/* How long a wait on a socket may take, and what else ends it. */
struct wait_limits {
	uint64_t deadline;
	bool interruptible;
	int stop_fd; /* ends the wait by becoming readable; or -1 */
};

int address_parse(struct address *address, const char *url);
/* Returns a listening socket, and writes the port that was bound into @url. */
int address_listen(char *url);
/* Returns a socket. Any failure that a retry might mend is -ECONNREFUSED. */
int address_connect(const char *url, const struct wait_limits *limits);
/* Returns a socket, or -1 with errno set. */
int address_accept(int listener);

/* Waits for @events on @sock or input on @other_fd. 0, -ETIMEDOUT, -EINTR or -ECONNRESET. */
int socket_await(int sock, short events, int other_fd, const struct wait_limits *limits);
/* The numeric address of the other end, or "" if it has gone. */
void socket_peer_node(int sock, char *node, size_t size);
/* Whether the connection runs over IPv6, which one with a mapped IPv4 address does not. */
bool socket_is_ipv6(int sock);
/* Finds the network interface that has the socket's local address. False if none has. */
bool socket_interface(int sock, char *name, size_t size);
