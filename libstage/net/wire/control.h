/*
 * The messages on a link's TCP socket: the handshake, then heartbeats, and at the end a reason.
 * They do not use UCX, so that an unverified peer reaches none of UCX's code, and so that a
 * heartbeat never queues behind a large payload.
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
};

/* Never changes, so that any two versions can name each other in a refusal. */
struct control_head {
	uint32_t magic, version, type, len;
};

struct control {
	int sock;
	bool is_server;
	bool refused; /* the last error was a refusal from the other end */
	size_t got;   /* bytes received of the current message */
	struct control_head head;
	_Alignas(8) unsigned char body[CONTROL_MAX_BODY];
};

int control_send(struct control *control, enum control_type type, const void *body, size_t len);
/* Tells the other end @err and this thread's message. */
void control_refuse(struct control *control, int err);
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
