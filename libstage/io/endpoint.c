#include "io/endpoint.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/clock.h"
#include "core/error.h"
#include "io/fd.h"
#include "io/socket.h"

/* Leaves room for the prefix with the largest uid. */
#define MAX_ENDPOINT_NAME 80

static bool starts_with(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0;
}

enum endpoint_kind endpoint_kind(const char *text)
{
	if (starts_with(text, "/job:") || starts_with(text, "/replica:") ||
	    starts_with(text, "/task:"))
		return ENDPOINT_TASK;
	return url_has_scheme(text) ? ENDPOINT_URL : ENDPOINT_LOCAL;
}

int endpoint_parse(struct endpoint *endpoint, const char *text)
{
	char generated[64], *path = endpoint->addr.sun_path;
	size_t len, limit;

	if (!text) {
		/* A thread id is unique in its namespace. The time tells namespaces apart. */
		snprintf(generated, sizeof(generated), "private-%d-%" PRIx64,
			 (int)syscall(SYS_gettid), clock_now());
		text = generated;
	}
	if (!*text)
		return fail(-EINVAL, "the endpoint is empty");
	*endpoint = (struct endpoint){ endpoint_kind(text), .addr.sun_family = AF_UNIX };
	if (endpoint->kind == ENDPOINT_LOCAL && strstr(text, "://"))
		return fail(
			-EINVAL,
			"endpoint \"%s\" is not a name, a socket file, tls://HOST:PORT or ucx://HOST:PORT",
			text);

	len = strlen(text);
	limit = strchr(text, '/') ? STAGE_MAX_ENDPOINT : MAX_ENDPOINT_NAME;
	if (len > limit)
		return fail(-E2BIG, "endpoint \"%s\" is past the limit of %zu bytes %s", text,
			    limit, strchr(text, '/') ? "(STAGE_MAX_ENDPOINT)" : "for a name");
	memcpy(endpoint->text, text, len);
	if (endpoint->kind != ENDPOINT_LOCAL)
		return 0;
	endpoint->is_file = strchr(text, '/');
	if (endpoint->is_file)
		memcpy(path, text, len);
	else
		len = snprintf(path + 1, sizeof(endpoint->addr.sun_path) - 1, "libstage/%u/%s",
			       geteuid(), text);
	endpoint->addr_len = offsetof(struct sockaddr_un, sun_path) + len + 1;
	return 0;
}

bool endpoint_trusts(const struct endpoint *endpoint, const struct peer *peer)
{
	return endpoint->is_file || peer_is_same_user(peer);
}

static int new_socket(void)
{
	int sock = fd_own(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));

	return sock < 0 ? fail_errno("cannot create a socket") : sock;
}

int endpoint_connect(const struct endpoint *endpoint)
{
	int sock = new_socket();

	if (sock < 0 || !connect(sock, (const void *)&endpoint->addr, endpoint->addr_len))
		return sock;
	fd_close(sock);
	if (errno == ECONNREFUSED || errno == ENOENT)
		return fail(
			-ECONNREFUSED, "no server is at \"%s\"%s", endpoint->text,
			!endpoint->is_file && strchr(endpoint->text, ':') ?
				", a name on this host: an address begins with tls:// or ucx://" :
				"");
	return fail_errno("cannot connect to \"%s\"", endpoint->text);
}

static int bind_socket(int sock, const struct endpoint *endpoint)
{
	if (!bind(sock, (const void *)&endpoint->addr, endpoint->addr_len))
		return 0;
	if (errno == EADDRINUSE)
		return fail(-EADDRINUSE, "endpoint \"%s\" is taken", endpoint->text);
	return fail_errno("cannot host \"%s\"", endpoint->text);
}

static int start_listening(int sock, const struct endpoint *endpoint)
{
	return listen(sock, SOMAXCONN) ? fail_errno("cannot host \"%s\"", endpoint->text) : 0;
}

/* Removes the socket file that a killed server left, and no other kind of file. */
static void remove_stale_file(const struct endpoint *endpoint)
{
	struct stat st;
	int sock;

	if (lstat(endpoint->text, &st) || !S_ISSOCK(st.st_mode))
		return;
	sock = endpoint_connect(endpoint);
	if (sock == -ECONNREFUSED)
		unlink(endpoint->text);
	else if (sock >= 0)
		fd_close(sock);
}

/*
 * Keeps two new servers from both taking a file for stale. Returns the descriptor to close, or -1
 * where the folder cannot be locked: another program may hold its lock for good.
 */
static int lock_folder(const struct endpoint *endpoint)
{
	uint64_t deadline = stage_deadline(STAGE_SEC);
	struct endpoint scratch = *endpoint;
	int fd = fd_own(open(dirname(scratch.text), O_RDONLY | O_DIRECTORY | O_CLOEXEC));

	while (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK &&
	       !deadline_passed(deadline))
		usleep(1000);
	return fd;
}

static int claim_file(struct listener *listener, const struct endpoint *endpoint, mode_t mode)
{
	struct stat st;
	int ret;

	remove_stale_file(endpoint);
	ret = bind_socket(listener->sock, endpoint);
	if (ret)
		return ret;
	/* Set the mode before listen(), so that nobody connects under the umask's mode. */
	listener->path = realpath(endpoint->text, NULL);
	if (!listener->path || chmod(listener->path, mode) || lstat(listener->path, &st)) {
		ret = fail_errno("cannot set up \"%s\"", endpoint->text);
		unlink(endpoint->text);
		return ret;
	}
	listener->dev = st.st_dev;
	listener->ino = st.st_ino;
	return start_listening(listener->sock, endpoint);
}

int listener_open(struct listener *listener, const struct endpoint *endpoint, mode_t mode)
{
	int sock = new_socket(), folder, ret;

	*listener = (struct listener){ .sock = sock < 0 ? -1 : sock };
	if (sock < 0)
		return sock;
	if (endpoint->is_file) {
		folder = lock_folder(endpoint);
		ret = claim_file(listener, endpoint, mode);
		fd_close(folder);
	} else {
		ret = bind_socket(sock, endpoint) ?: start_listening(sock, endpoint);
	}
	if (ret)
		listener_close(listener);
	return ret;
}

void listener_close(struct listener *listener)
{
	struct stat st;

	/* Unlink only our own file, since another server may have taken the path. */
	if (listener->path && !lstat(listener->path, &st) && st.st_dev == listener->dev &&
	    st.st_ino == listener->ino)
		unlink(listener->path);
	free(listener->path);
	fd_close(listener->sock);
	*listener = (struct listener){ .sock = -1 };
}
