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
#include "server/ring/park.h"

/*
 * Puts that the batch has no pop for stay in their ring for the next one, for up to this long
 * without progress, and only if the map holds no more than this many batches.
 */
#define PAIRING_PATIENCE (250 * USEC)
#define PAIRING_BACKLOG	 4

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
	*pairing = (struct pairing){ ring, run.named, *(const sqe_lead *)sqe, batch,
				     sqe->flags & STAGE_SQE_ANY_KEY };
	return true;
}

/* How many of its @share of requests another ring should start now. */
static inline uint32_t pairing_share(const struct pairing *pairing, const struct server_ring *ring,
				     uint32_t share, uint64_t now)
{
	const struct stage_sqe *sqe = &ring->mem.sqes[ring->sq_head & ring->mem.mask];
	const struct map_counts *counts = &pairing->named->map.counts;
	uint64_t wanted =
		pairing->reader->sq_tail - pairing->reader->sq_head + counts->parked_reads;
	const struct handle *handle;

	if (load_acquire(&ring->mem.header->sq_tail) - ring->sq_head < MIN_BATCH ||
	    wanted >= share || counts->slots > (uint64_t)PAIRING_BACKLOG * pairing->batch ||
	    (ring->deferral.left && now - ring->deferral.moved >= PAIRING_PATIENCE))
		return share;
	handle = handle_find(ring->conn, load_relaxed(&sqe->map));
	if (!handle || handle->named != pairing->named ||
	    load_relaxed(&sqe->opcode) != STAGE_OP_PUT)
		return share;
	wait_deferred(&pairing->named->put_waits, now);
	return wanted;
}
