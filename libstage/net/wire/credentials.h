/* What each end brings to a handshake, whichever carrier makes it. */
#pragma once

#include "net/wire/control.h"

#define MAX_SECRET 4096

/* What an end can do beyond version 0.1.0. */
#define ABLE_IPV6     BIT(0) /* has UCX prefer IPv6 if the socket runs over that */
#define ABLE_ASK      BIT(1) /* asks for the payloads of an entry that has ENTRY_WITHHELD */
#define ABLE_ACK      BIT(2) /* acknowledges results, and has sessions */
#define OWN_ABILITIES (ABLE_IPV6 | ABLE_ASK | ABLE_ACK)

/* In the features of a client's hello: under ABLE_ACK, its first entry will be ENTRY_SESSION. */
#define HELLO_SESSION BIT(0)

struct hello {
	unsigned char nonce[32]; /* zeros under TLS, which has its own */
	uint64_t peer_timeout;
	uint32_t features;
	uint32_t pid;
};

struct credentials {
	unsigned char secret[MAX_SECRET + 1];
	size_t secret_len;
	uint64_t peer_timeout;
	uint32_t features;
	void *prepared; /* the carrier's */
};

/* Reads the secret and the peer timeout from @opts, or else from the environment. */
int credentials_read(struct credentials *credentials, const struct stage_open_opts *opts);

struct hello hello_make(const struct credentials *credentials);
/* Checks the message that @control has just read. */
int hello_read(const struct control *control, struct hello *hello);
