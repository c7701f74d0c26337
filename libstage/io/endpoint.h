/* Where a server is reached: a name in this user's abstract namespace, a socket file, or a host. */
#pragma once

#include <stage/uapi.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/un.h>

#include "core/util.h"

/* Only ENDPOINT_LOCAL has a socket address. The network module parses the others. */
struct peer;

enum endpoint_kind {
	ENDPOINT_LOCAL,
	ENDPOINT_URL,  /* tls://host:port or ucx://host:port */
	ENDPOINT_TASK, /* /job:worker/task:1 */
};

struct endpoint {
	enum endpoint_kind kind;
	char text[STAGE_MAX_ENDPOINT + 1];
	struct sockaddr_un addr;
	socklen_t addr_len;
	bool is_file;
};

static inline bool url_has_scheme(const char *text)
{
	return !strncmp(text, "tls://", strlen("tls://")) ||
	       !strncmp(text, "ucx://", strlen("ucx://"));
}

enum endpoint_kind endpoint_kind(const char *text);
/* NULL makes up a name that no other server has. */
int endpoint_parse(struct endpoint *endpoint, const char *text);

/* A file's permissions decide who may be the peer. An abstract name is for our own user. */
bool endpoint_trusts(const struct endpoint *endpoint, const struct peer *peer);

/* Returns a socket, -ECONNREFUSED if no server is there, -EAGAIN if it is busy, or an error. */
int endpoint_connect(const struct endpoint *endpoint);

struct listener {
	int sock;
	char *path; /* of a socket file; absolute, since the process may change directory */
	dev_t dev;
	ino_t ino;
};

int listener_open(struct listener *listener, const struct endpoint *endpoint, mode_t mode);
/* Harmless after a failed listener_open(). */
void listener_close(struct listener *listener);
