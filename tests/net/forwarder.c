#include "net/forwarder.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "io/barrier.h"

#define MAX_SEEN (8 * MIB)

static int new_socket(TH_CASE)
{
	int sock = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

	ASSERT_LE(0, sock);
	setsockopt(sock, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	return sock;
}

int connect_to_url(TH_CASE, const char *url)
{
	struct sockaddr_in address = { AF_INET, htons(strtol(strrchr(url, ':') + 1, NULL, 10)) };
	int sock = new_socket(_metadata);
	char node[16];

	ASSERT_EQ(1, sscanf(url, "%*[a-z]://%15[0-9.]", node));
	ASSERT_EQ(1, inet_pton(AF_INET, node, &address.sin_addr));
	ASSERT_EQ(0, connect(sock, (void *)&address, sizeof(address)));
	return sock;
}

/* False at the end. */
static bool pass_on(struct forwarder *forwarder, enum direction way, int from, int to)
{
	size_t len = forwarder->len[way], change_at = load_acquire(&forwarder->change_at[way]);
	char *bytes = forwarder->seen[way] + len;
	ssize_t got = recv(from, bytes, MAX_SEEN - len, 0);

	if (got <= 0)
		return false;
	if (change_at && change_at < len + got) {
		bytes[change_at > len ? change_at - len : 0] ^= 1;
		store_release(&forwarder->change_at[way], 0);
	}
	forwarder->len[way] += got;
	/* The other direction may still have something to read after this one has failed. */
	send(to, bytes, got, MSG_NOSIGNAL);
	return true;
}

static void *forward(void *arg)
{
	struct forwarder *forwarder = arg;
	int client = accept4(forwarder->listener, NULL, NULL, SOCK_CLOEXEC);
	struct pollfd fds[] = { { client, POLLIN }, { forwarder->server, POLLIN } };

	while (poll(fds, 2, -1) > 0) {
		if (fds[0].revents && !pass_on(forwarder, TO_SERVER, client, forwarder->server))
			break;
		if (fds[1].revents && !pass_on(forwarder, TO_CLIENT, forwarder->server, client))
			break;
	}
	close(client);
	close(forwarder->server);
	return NULL;
}

void forwarder_start(TH_CASE, struct forwarder *forwarder, const char *url)
{
	struct sockaddr_in address = { AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };

	*forwarder = (struct forwarder){ .seen = { malloc(MAX_SEEN), malloc(MAX_SEEN) } };
	forwarder->server = connect_to_url(_metadata, url);
	forwarder->listener = new_socket(_metadata);
	ASSERT_EQ(0, bind(forwarder->listener, (void *)&address, sizeof(address)));
	ASSERT_EQ(0, listen(forwarder->listener, 1));
	ASSERT_EQ(0, getsockname(forwarder->listener, (void *)&address,
				 &(socklen_t){ sizeof(address) }));
	snprintf(forwarder->url, sizeof(forwarder->url), "tls://127.0.0.1:%d",
		 ntohs(address.sin_port));
	ASSERT_EQ(0, pthread_create(&forwarder->thread, NULL, forward, forwarder));
}

void forwarder_join(struct forwarder *forwarder)
{
	pthread_join(forwarder->thread, NULL);
	close(forwarder->listener);
}

void forwarder_free(struct forwarder *forwarder)
{
	free(forwarder->seen[TO_SERVER]);
	free(forwarder->seen[TO_CLIENT]);
}
