#include "io/ticket.h"

#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "core/error.h"
#include "io/fd.h"
#include "io/socket.h"

bool is_chardev(const struct endpoint *endpoint)
{
	struct stat st;

	return endpoint->is_file && !stat(endpoint->text, &st) && S_ISCHR(st.st_mode);
}

static int fetch_ticket(const char *path, struct stage_ticket *ticket)
{
	/* Open without fd_lock(): the server answers this call, and may be in this process. */
	int opened = open(path, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
	int fd = opened < 0 ? -1 : fd_own(opened), ret = 0;

	if (fd < 0 && (errno == ENODEV || errno == ENXIO))
		return fail(-ECONNREFUSED, "no server is behind \"%s\"", path);
	if (fd < 0)
		return fail_errno("cannot open \"%s\"", path);
	if (ioctl(fd, STAGE_IOC_TICKET, ticket))
		ret = errno == ENOTTY || errno == EINVAL ?
			      fail(-EPROTO, "\"%s\" is not a libstage device", path) :
			      fail_errno("cannot get a ticket from \"%s\"", path);
	fd_close(fd);
	return ret;
}

static int present(int sock, const struct stage_ticket *ticket, const char *path)
{
	struct peer server = { .pidfd = -1 };
	int ret = peer_identify(sock, &server);

	fd_close(server.pidfd);
	if (!ret && server.uid != ticket->uid)
		return fail(-EACCES, "the socket of \"%s\" is held by another user (uid %u)", path,
			    server.uid);
	return ret ?: socket_send(sock, ticket->secret, sizeof(ticket->secret), NULL);
}

int ticket_connect(const struct endpoint *chardev)
{
	struct endpoint gate = *chardev;
	struct stage_ticket ticket = { 0 };
	int sock, ret = fetch_ticket(chardev->text, &ticket);
	size_t len = strnlen(ticket.socket, sizeof(ticket.socket));

	if (ret)
		return ret;
	gate.addr.sun_path[0] = '\0';
	memcpy(gate.addr.sun_path + 1, ticket.socket, len);
	gate.addr_len = offsetof(struct sockaddr_un, sun_path) + 1 + len;
	sock = endpoint_connect(&gate);
	ret = sock < 0 ? sock : present(sock, &ticket, chardev->text);
	/* Ignore a hang-up: the server may have refused, and the handshake reads why. */
	if (ret && ret != -ECONNRESET)
		socket_close(sock);
	return ret && ret != -ECONNRESET ? ret : sock;
}
