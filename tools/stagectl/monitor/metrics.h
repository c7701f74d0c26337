/* Serving the Prometheus text at /metrics, over HTTP. */
#pragma once

#include "../util.h"

struct metrics {
	char *url; /* NULL until it listens */
	int sock;  /* the daemon's, once that runs */
	struct MHD_Daemon *daemon;
};

/* Takes the address @where, which is ADDRESS:PORT. Both return an enum status. */
int metrics_listen(struct metrics *metrics, const char *where);
/* Then answers on a thread of its own. Samples leave out one client, which is to be @ctx. */
int metrics_start(struct metrics *metrics, struct stage_ctx *ctx);
/* Harmless on zeros, or after a start that failed. */
void metrics_stop(struct metrics *metrics);
