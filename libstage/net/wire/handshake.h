/*
 * Each end proves that it knows the secret, without sending it.
 *
 *	client				server
 *	HELLO, with a fresh nonce  -->
 *				   <--	HELLO, with a fresh nonce
 *	PROOF, with its abilities  -->
 *				   <--	PROOF, with its abilities
 *
 * A signature is a keyed BLAKE2b of both hellos, the signer's role, the message's type and its
 * content. So none is of use on another connection, or in the other direction. The server signs
 * nothing for a client that has not proved itself.
 */
#pragma once

#include "net/wire/control.h"

#define KEY_SIZE       32
#define SIGNATURE_SIZE 32

struct hello {
	unsigned char nonce[32];
	uint64_t peer_timeout;
	uint32_t features;
	uint32_t pid;
};

/* What an end can do beyond version 0.1.0, which sends an empty proof and ignores the content. */
#define ABLE_IPV6     BIT(0) /* has UCX prefer IPv6 if the socket runs over that */
#define OWN_ABILITIES ABLE_IPV6

/* One end's input to every handshake. */
struct credentials {
	unsigned char key[KEY_SIZE];
	uint64_t peer_timeout;
	uint32_t features;
};

/* The result of a handshake. */
struct session {
	unsigned char key[KEY_SIZE];
	uint64_t peer_timeout; /* this end's */
	struct hello peer;
	uint32_t peer_abilities;
};

/* Reads the secret and the peer timeout from @opts, or else from the environment. */
int credentials_read(struct credentials *credentials, const struct stage_open_opts *opts);

int handshake(struct control *control, const struct credentials *credentials,
	      const struct wait_limits *limits, struct session *session);

int signed_send(struct control *control, const struct session *session, enum control_type type,
		const void *content, size_t len);
/* Returns the length of the content, which follows the signature in the body. */
int signed_await(struct control *control, const struct session *session, enum control_type type,
		 const struct wait_limits *limits);
/* The base of the link's UCX tags. It derives from the session key, so nobody else knows it. */
uint64_t session_tag(const struct session *session);
