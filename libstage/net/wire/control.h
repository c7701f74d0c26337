/*
 * A link's own messages: the handshake, then heartbeats, and at the end a reason. The functions
 * that send and read them do so in the clear, as ucx:// does. Under tls:// they are pieces of its
 * stream.
 */
#pragma once

#include "net/address.h"

#define NET_MAGIC 0x4e475453U /* "STGN" */
/* Includes the protocol's version, because requests travel in the format of the rings. */
#define NET_VERSION (100 * STAGE_PROTOCOL_VERSION + 1)

#define CONTROL_MAX_BODY 8192

enum control_type {
	CONTROL_REFUSAL = 1, /* a negative errno as an __s32, then the reason; in every version */
	CONTROL_HELLO = 2,   /* a struct hello */
	CONTROL_PROOF = 3,   /* a signature */
	CONTROL_ADDRESS = 4, /* a signature, then the address of a UCX worker */
	CONTROL_BEAT = 5,    /* how many frames have been sent, as a __u64 */
	CONTROL_MORE = 6,    /* under tls://, a piece of a frame or of a payload */
	CONTROL_LAST = 7,    /* its last piece */
};

/* Never changes, so that any two versions can name each other in a refusal. */
struct control_head {
	uint32_t magic, version, type, len;
};

struct refusal {
	int32_t err;
	char reason[512];
};

struct control {
	int sock;
	bool is_server;
	bool refused; /* the last error was a refusal from the other end */
	size_t got;   /* bytes received of the current message */
	struct control_head head;
	_Alignas(8) unsigned char body[CONTROL_MAX_BODY];
};

/* Fills in @err and this thread's message. Returns the length. */
size_t refusal_make(struct refusal *refusal, int err);
/* Checks that the head is that of a refusal or of a message of @type. 0 or -EPROTO. */
int control_check(const struct control *control, enum control_type type);
/* Fails as the refusal in the body says. */
int control_refusal(struct control *control);
/* Fails with -ECONNRESET. */
int control_hung_up(const struct control *control);

int control_send(struct control *control, enum control_type type, const void *body, size_t len);
/*
 * Reads a message, which must be of @type, into the head and the body. Returns 0, -EAGAIN,
 * -ECONNRESET, -EPROTO, or the error of a refusal.
 */
int control_poll(struct control *control, enum control_type type);
int control_await(struct control *control, enum control_type type,
		  const struct wait_limits *limits);

static inline const char *own_role(const struct control *control)
{
	return control->is_server ? "server" : "client";
}

static inline const char *other_role(const struct control *control)
{
	return control->is_server ? "client" : "server";
}
