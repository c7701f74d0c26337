#include "present.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int present_connect(TH_CASE, const struct stage_ticket *ticket)
{
	struct sockaddr_un addr = { .sun_family = AF_UNIX };
	int sock = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	size_t len = strlen(ticket->socket);

	memcpy(addr.sun_path + 1, ticket->socket, len);
	ASSERT_EQ(0,
		  connect(sock, (void *)&addr, offsetof(struct sockaddr_un, sun_path) + 1 + len));
	return sock;
}

/* These fail if the ticket_socket has already refused, and then its reply says why. */
void present_send(int sock, const struct stage_ticket *ticket, size_t len)
{
	const struct stage_msg hello = { STAGE_MAGIC, STAGE_PROTOCOL_VERSION, STAGE_MSG_HELLO };

	send(sock, ticket, len, MSG_NOSIGNAL);
	send(sock, &hello, sizeof(hello), MSG_NOSIGNAL);
}

int present_reply(TH_CASE, int sock)
{
	struct stage_reply reply = { 0 };
	ssize_t len = recv(sock, &reply, sizeof(reply), 0);

	/* A hang-up with our messages unread is reported ahead of the reply. */
	if (len < 0 && errno == ECONNRESET)
		len = recv(sock, &reply, sizeof(reply), 0);
	close(sock);
	EXPECT_EQ(sizeof(reply), len);
	EXPECT_EQ(STAGE_MAGIC, reply.magic);
	EXPECT_EQ(reply.res < 0, reply.message[0] != '\0');
	return reply.res;
}
