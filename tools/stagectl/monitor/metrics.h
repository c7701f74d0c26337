/* Serving the Prometheus text at /metrics, over HTTP. */
#pragma once

#include "../util.h"

struct metrics {
	struct MHD_Daemon *daemon;
	char *url;
};

/*
 * Listens at @where, which is ADDRESS:PORT, and answers on a thread of its own. Samples leave out
 * one client, which is to be @ctx. Returns an enum status.
 */
int metrics_start(struct metrics *metrics, struct stage_ctx *ctx, const char *where);
/* Harmless on zeros, or after a start that failed. */
void metrics_stop(struct metrics *metrics);
