#pragma once

#include "server/ring/ring.h"

/* Records that this thread is about to run a batch of @ring's. */
void offer_note_runner(struct server_ring *ring);
/* Runs the batch that is on offer, if any. */
void offer_take(struct server *server);
