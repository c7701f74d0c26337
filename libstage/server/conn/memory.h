#pragma once

#include "server/ring/request.h"

/* Gives one reference. 0 or -ENOMEM. */
int memory_alloc(struct server *server, uint64_t size, struct buffer **bufferp);
/* The same for the payload of a tuple that comes back, even in a full pool and out of turn. */
int memory_alloc_for_return(struct server *server, uint64_t size, struct buffer **bufferp);
int memory_charge_slowly(struct server *server, uint64_t size);
/* Takes over a reference, and leaves the reply that passes it on ready to send. */
int memory_grant(struct request *req, struct buffer *buffer);
/*
 * Gives a reply's @record a buffer for its payload, even in a full pool: the read that needs it is
 * what makes room.
 */
int memory_grant_reply(struct conn *conn, struct stage_tensor_record *record);
/* Allocates and grants a buffer. With @wait it returns OP_HANDLED if the request must be parked. */
int memory_request(struct request *req, uint64_t size, bool wait);
void memory_cancel_wait(struct request *req, int res);
void memory_serve_waiters(struct server *server);
/* Collects a client's releases and, while anyone waits for memory, asks to hear of its next. */
void memory_watch_releases(struct conn *conn);

static inline int memory_charge(struct server *server, uint64_t size)
{
	return likely(pool_charge(&server->pool, size)) ? 0 : memory_charge_slowly(server, size);
}
