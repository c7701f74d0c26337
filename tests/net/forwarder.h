/* A port forward on loopback, for one connection. It records what passes, and can change it. */
#pragma once

#include <pthread.h>

#include "net/pair.h"

enum direction {
	TO_SERVER,
	TO_CLIENT
};

struct forwarder {
	char url[64];
	/* Atomic. Flips the next byte at or past this offset in that direction, unless it is 0. */
	size_t change_at[2];
	/* Complete once it has been joined. */
	char *seen[2];
	size_t len[2];

	int listener, server;
	pthread_t thread;
};

/* Returns a blocking socket that is connected to the IPv4 address in @url. */
int connect_to_url(TH_CASE, const char *url);

void forwarder_start(TH_CASE, struct forwarder *forwarder, const char *url);
/* Returns once either end has hung up. */
void forwarder_join(struct forwarder *forwarder);
void forwarder_free(struct forwarder *forwarder);
