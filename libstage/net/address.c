#include "net/address.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/interrupt.h"

#define SOCKET_FLAGS (SOCK_CLOEXEC | SOCK_NONBLOCK)
#define MAPPED_IPV4  "::ffff:"

static bool is_port(const char *text)
{
	size_t len = strspn(text, "0123456789");

	return len && len <= 5 && !text[len] && strtoul(text, NULL, 10) <= UINT16_MAX;
}

int address_parse(struct address *address, const char *url)
{
	bool has_scheme = url_has_scheme(url);
	const char *node = has_scheme ? strchr(url, '/') + 2 : url, *colon = strrchr(node, ':');
	size_t len = colon ? (size_t)(colon - node) : 0;
	bool bracketed = len > 2 && node[0] == '[' && node[len - 1] == ']';

	if (!has_scheme)
		return fail(-EINVAL, "\"%s\" does not begin with tls:// or ucx://", url);
	if (!colon || !is_port(colon + 1))
		return fail(-EINVAL, "\"%s\" does not end in a port, from 0 to 65535", url);
	if (bracketed) {
		node++;
		len -= 2;
	}
	if (!len || len >= sizeof(address->node) ||
	    strcspn(node, bracketed ? " ,/[]" : " ,/[]:@") < len)
		return fail(-EINVAL,
			    "\"%s\" does not name a host, as in tls://node1:7000, "
			    "tls://10.0.0.1:7000 or tls://[fd00::1]:7000",
			    url);
	snprintf(address->node, sizeof(address->node), "%.*s", (int)len, node);
	snprintf(address->port, sizeof(address->port), "%s", colon + 1);
	return 0;
}

/* Fails with @err if the host is unknown. */
static int resolve(const char *url, int err, struct addrinfo **found)
{
	const struct addrinfo hints = { .ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM };
	struct address address;
	int ret = address_parse(&address, url);

	if (ret)
		return ret;
	ret = getaddrinfo(address.node, address.port, &hints, found);
	return ret ? fail(err, "cannot find the host of \"%s\": %s", url, gai_strerror(ret)) : 0;
}

static void turn_on(int sock, int level, int option)
{
	setsockopt(sock, level, option, &(int){ 1 }, sizeof(int));
}

static int new_socket(const struct addrinfo *info)
{
	int sock = fd_own(socket(info->ai_family, SOCK_STREAM | SOCKET_FLAGS, 0));

	if (sock < 0)
		return fail_errno("cannot create a socket");
	turn_on(sock, IPPROTO_TCP, TCP_NODELAY);
	return sock;
}

static int listen_at(const struct addrinfo *info, char *url)
{
	struct sockaddr_storage own;
	socklen_t len = sizeof(own);
	char *port = strrchr(url, ':') + 1;
	int sock = new_socket(info), ret;

	if (sock < 0)
		return sock;
	turn_on(sock, SOL_SOCKET, SO_REUSEADDR);
	if (bind(sock, info->ai_addr, info->ai_addrlen) || listen(sock, SOMAXCONN) ||
	    getsockname(sock, (void *)&own, &len))
		ret = fail_errno("cannot listen on \"%s\"", url);
	else if (getnameinfo((void *)&own, len, NULL, 0, port,
			     STAGE_MAX_ENDPOINT + 1 - (port - url), NI_NUMERICSERV))
		ret = fail(-E2BIG,
			   "the endpoint is too long to take its port (STAGE_MAX_ENDPOINT)");
	else
		return sock;
	fd_close(sock);
	return ret;
}

int address_listen(char *url)
{
	struct addrinfo *found;
	int ret = resolve(url, -EADDRNOTAVAIL, &found);

	if (ret)
		return ret;
	/* Stop at a port in use: clients that try that address would reach its owner. */
	for (const struct addrinfo *info = found; info; info = info->ai_next) {
		ret = listen_at(info, url);
		if (ret >= 0 || ret == -EADDRINUSE)
			break;
	}
	freeaddrinfo(found);
	return ret;
}

int address_accept(int listener)
{
	return fd_own(accept4(listener, NULL, NULL, SOCKET_FLAGS));
}

int socket_await(int sock, short events, int other_fd, const struct wait_limits *limits)
{
	struct pollfd fds[] = { { limits->stop_fd, POLLIN },
				{ sock, events },
				{ other_fd, POLLIN } };
	int nr = poll_patiently(fds, ARRAY_SIZE(fds),
				(struct patience){ limits->deadline ?: 1, limits->interruptible });

	if (nr < 0)
		return fail_errno("the wait was given up");
	if (fds[0].revents)
		return fail(-ECONNRESET, "the server is ending");
	return nr ? 0 : fail(-ETIMEDOUT, "no answer came in time");
}

/* Waits for connect() to finish. Returns 0 or a positive errno. */
static int await_connection(int sock, const struct wait_limits *limits)
{
	socklen_t len = sizeof(int);
	int err = -socket_await(sock, POLLOUT, -1, limits);

	return err ?: getsockopt(sock, SOL_SOCKET, SO_ERROR, &err, &len) ? errno : err;
}

static int connect_to(const struct addrinfo *info, const char *url,
		      const struct wait_limits *limits)
{
	int sock = new_socket(info), err;

	if (sock < 0)
		return sock;
	err = connect(sock, info->ai_addr, info->ai_addrlen) ? errno : 0;
	if (err == EINPROGRESS)
		err = await_connection(sock, limits);
	if (!err)
		return sock;
	fd_close(sock);
	if (err == ECONNREFUSED)
		return fail(-ECONNREFUSED, "no server is at \"%s\"", url);
	error_set_system(err, "cannot reach \"%s\"", url);
	return err == EINTR ? -EINTR : -ECONNREFUSED;
}

int address_connect(const char *url, const struct wait_limits *limits)
{
	struct addrinfo *found;
	int ret = resolve(url, -ECONNREFUSED, &found);

	if (ret)
		return ret;
	for (const struct addrinfo *info = found; info; info = info->ai_next) {
		ret = connect_to(info, url, limits);
		if (ret >= 0 || ret == -EINTR)
			break;
	}
	freeaddrinfo(found);
	return ret;
}

/* Prints a numeric address, without the prefix that a dual-stack socket adds to IPv4. */
static void print_node(const void *addr, char *node, size_t size)
{
	const size_t skip = strlen(MAPPED_IPV4);
	bool is_ipv4 = ((const struct sockaddr *)addr)->sa_family == AF_INET;
	char text[NI_MAXHOST] = "";

	getnameinfo(addr, is_ipv4 ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6), text,
		    sizeof(text), NULL, 0, NI_NUMERICHOST);
	snprintf(node, size, "%s", text + (strncmp(text, MAPPED_IPV4, skip) ? 0 : skip));
}

void socket_peer_node(int sock, char *node, size_t size)
{
	struct sockaddr_storage addr = { 0 };

	node[0] = '\0';
	if (!getpeername(sock, (void *)&addr, &(socklen_t){ sizeof(addr) }))
		print_node(&addr, node, size);
}

bool socket_is_ipv6(int sock)
{
	char node[NI_MAXHOST];

	socket_peer_node(sock, node, sizeof(node));
	return strchr(node, ':');
}

static bool has_address(const struct ifaddrs *interface, const char *wanted)
{
	char node[NI_MAXHOST];

	if (!interface->ifa_addr || (interface->ifa_addr->sa_family != AF_INET &&
				     interface->ifa_addr->sa_family != AF_INET6))
		return false;
	print_node(interface->ifa_addr, node, sizeof(node));
	/* The loopback interface has all of 127.0.0.0/8, and lists only one address. */
	return !strcmp(node, wanted) || (!strncmp(node, "127.", 4) && !strncmp(wanted, "127.", 4));
}

bool socket_interface(int sock, char *name, size_t size)
{
	struct sockaddr_storage addr = { 0 };
	struct ifaddrs *all, *interface;
	char node[NI_MAXHOST];

	if (getsockname(sock, (void *)&addr, &(socklen_t){ sizeof(addr) }) || getifaddrs(&all))
		return false;
	print_node(&addr, node, sizeof(node));
	for (interface = all; interface && !has_address(interface, node);)
		interface = interface->ifa_next;
	/* An alias such as eth0:1 is not a device. */
	if (interface)
		snprintf(name, size, "%.*s", (int)strcspn(interface->ifa_name, ":"),
			 interface->ifa_name);
	freeifaddrs(all);
	return interface;
}
