#pragma once

#include "server/ring/ring.h"

/* Adds the ring to those that are polled, since its doorbell has rung. */
void poll_ring_rang(struct server_ring *ring);
/* Stops polling the rings that have been idle since the last call. */
void poll_tick(struct server *server);
/* Takes the lock, and does the server's thread's share. Returns when that must look again. */
uint64_t poll_on_thread(struct server *server);
/*
 * Counts an embedded client's call and, during standby, serves the polled rings. After a call that
 * was @satisfied at once, posted puts may be left to gather.
 */
void poll_after_call(struct server *server, bool satisfied);
/*
 * In place of poll_after_call(), before a ring's new requests are served: if they are a batch of
 * pops, starts those that the map or the polled rings can serve. False if it has done nothing.
 */
bool poll_for_batch(struct server_ring *ring);
/* For a direct pop that has found nothing. True if it should look again. */
bool poll_for_pop(struct server *server);
/* An embedded ring has been served, in place of its doorbell. Arms it unless it will be polled. */
void poll_ring_served(struct server_ring *ring);
