/*
 * Sending a handle's close. If no ring can take it, as when the server is silent and so makes none,
 * the handle waits in its context's list, and a thread keeps trying.
 */
#pragma once

#include <pthread.h>
#include <stage.h>

#include "core/containers/list.h"

/* Under the context's lock. */
struct closer {
	struct list maps; /* whose closes no ring has taken yet */
	pthread_t thread;
	bool joinable, running, stop;
};

/* Takes over @map, which is in no list, and waits for the grace at most. */
void closer_send(struct stage_map *map);
/* For the context's close. Waits for the grace, or a STAGE_CHECK_INTERVAL, at most. */
void closer_stop(struct stage_ctx *ctx);
/* After closer_stop(): frees the remaining handles, and queues the reports of failed writers. */
void closer_finish(struct stage_ctx *ctx);
