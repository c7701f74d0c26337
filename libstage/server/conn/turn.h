/*
 * Keeping a request that waits for pool memory from being passed for ever by smaller ones.
 *
 * The oldest such request has the turn. Others may pass it for as long as it could not fit anyway,
 * because of the buffers that are older than its turn. From then on freed memory is set aside for
 * it. But those whom that holds up may be the ones who would free more. So if nothing is freed for
 * a while, the others pass again, and the next try is more patient.
 */
#pragma once

#include "core/util.h"

struct conn;
struct request;
struct server;

/* All zeros is nobody's. */
struct turn {
	uint64_t size;	     /* of its request */
	uint64_t conn;	     /* its client's serial */
	struct request *req; /* NULL while the client may be about to ask again */
	uint64_t number;     /* counts the turns */
	bool reserving;
	uint64_t least_used; /* of the pool, since it began to reserve */
	uint64_t patience;
	uint64_t gives_way_at, rests_until, absent_until;
};

/* Brings the turn up to date. True if requests that it held up may now go. */
bool turn_review(struct server *server);
/* When turn_review() is next due, or 0. */
uint64_t turn_deadline(const struct turn *turn);
/* Whether a request, @req, is the one whose turn it is. */
bool turn_is_for(const struct turn *turn, const struct request *req);
/* For a request that was waiting or had the turn, and ends with @res. */
void turn_leave(struct request *req, int res);
/* Notes that a client was refused @size bytes. */
void turn_note_refusal(struct conn *conn, uint64_t size);
/* Whether a request that cannot wait must leave its @size bytes to the turn. */
bool turn_refuses(const struct conn *conn, uint64_t size);
