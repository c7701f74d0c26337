/*
 * TLS 1.3 on a non-blocking socket, with a hash of the secret as its pre-shared key. There are no
 * certificates, tickets or early data, and each connection makes its keys by Diffie-Hellman.
 */
#pragma once

#include "net/wire/credentials.h"

/* The most that one tls_write() takes. */
#define TLS_MAX_WRITE (64 << 10)

struct tls {
	struct ssl_st *ssl;
	struct bio_st *wire; /* the socket's side of OpenSSL's buffers */
	const struct control *control;
	uint64_t limited_at,
		nr_sent;	 /* when the socket's queue was last limited, and bytes since */
	unsigned int nr_records; /* written under the current key */
	bool drained;		 /* the last read found no input */
	bool broken;		 /* OpenSSL has failed, and takes no more calls */
};

int tls_prepare(struct credentials *credentials, bool is_server);
void tls_release(struct credentials *credentials);

/* @control gives the socket and the role. tls_close() is harmless after a failure. */
int tls_open(struct tls *tls, const struct credentials *credentials, const struct control *control);
void tls_close(struct tls *tls);
/* Sends a client's first message, and reads nothing. */
int tls_greet(struct tls *tls);
/* Returns 0 once both ends have proved themselves, -EAGAIN, -EACCES or another error. */
int tls_handshake(struct tls *tls);

/* Returns how many bytes it read, 0 if none has arrived, or an error. */
ssize_t tls_read(struct tls *tls, void *data, size_t size);
/* How many bytes the output buffer can take, in up to two writes. */
size_t tls_room(const struct tls *tls);
/* Encrypts into the output buffer, which must have room. */
int tls_write(struct tls *tls, const void *data, size_t size);
/* Moves output to the socket. Returns whether any moved. A read then reports any failure. */
bool tls_flush(struct tls *tls);
bool tls_has_output(const struct tls *tls);
