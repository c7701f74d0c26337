/*
 * Pairing a hosting thread's batch of pops with the puts that wait in other processes' rings.
 *
 * A put that is stored and then popped, or a pop that is parked and then served, is entered in the
 * map and taken out again. If the put and the pop are each the next in their ring, the tuple can go
 * from one ring to the other, and the map only counts it.
 *
 * So during standby such a thread starts the pops that find their keys, serves the other rings with
 * the rest of its pops on show, and parks only those that are left after that.
 */
#pragma once

#include "server/fastpath/fastpath.h"

/* False unless the ring's new requests are a batch that begins with a pop for the fast path. */
static inline bool pairing_begin(struct pairing *pairing, struct server_ring *ring)
{
	const struct stage_sqe *sqe = &ring->mem.sqes[ring->sq_head & ring->mem.mask];
	uint32_t batch = load_relaxed(&ring->mem.header->sq_tail) - ring->sq_head;
	struct run run;

	if (batch < MIN_BATCH || sqe->opcode != STAGE_OP_POP || sqe->group ||
	    sqe->flags & ~(STAGE_SQE_ANY_KEY | STAGE_SQE_NOWAIT) || ring->stopped ||
	    !run_begin(&run, ring->conn, sqe->map))
		return false;
	*pairing = (struct pairing){ ring, run.named, *(const sqe_lead *)sqe,
				     sqe->flags & STAGE_SQE_ANY_KEY };
	return true;
}
