/* An endpoint of a test's own, and servers on it that the test starts and ends. */
#pragma once

#include "support/process.h"

struct site {
	char folder[32]; /* empty at first, and open to other users */
	char endpoint[64];
};

/* The endpoint is a socket file in the folder, or a name. */
void site_make(TH_CASE, struct site *site, bool file);
void site_remove(TH_CASE, const struct site *site);

#define LISTEN(...) STAGE_OPTS(stage_open_opts, .flags = STAGE_OPEN_LISTEN, __VA_ARGS__)

/* Neither waits for the endpoint to be free, or for a server to appear. */
struct stage_ctx *site_host(TH_CASE, const struct site *site);
struct stage_ctx *site_connect(TH_CASE, const struct site *site);
