#pragma once

#include "client/ring/ring.h"

/* After holds_reserve(), holds_add() takes over a reference until the pending SQE has started. */
int holds_reserve(struct stage_ring *ring, unsigned int nr);
void holds_add(struct stage_ring *ring, struct stage_buf *buf);
/* Undoes those of a prep that failed. */
void holds_undo(struct stage_ring *ring);
void holds_drop_started(struct stage_ring *ring);
void holds_destroy(struct stage_ring *ring);
