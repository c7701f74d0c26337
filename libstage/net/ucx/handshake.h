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

#include "net/wire/credentials.h"

#define KEY_SIZE       32
#define SIGNATURE_SIZE 32

/* The result of a handshake. */
struct session {
	unsigned char key[KEY_SIZE];
	struct hello peer;
	uint32_t peer_abilities;
};

int handshake(struct control *control, const struct credentials *credentials,
	      const struct wait_limits *limits, struct session *session);

int signed_send(struct control *control, const struct session *session, enum control_type type,
		const void *content, size_t len);
/* Returns the length of the content, which follows the signature in the body. */
int signed_await(struct control *control, const struct session *session, enum control_type type,
		 const struct wait_limits *limits);
/* The base of the link's UCX tags. It derives from the session key, so nobody else knows it. */
uint64_t session_tag(const struct session *session);
