#pragma once

#include "server/ring/ring.h"

bool ring_has_work(const struct server_ring *ring);
/*
 * Starts up to @limit requests, and returns how many it left. It stops early for a busy map and for
 * the end of the slice, and with @until_full at the first put of a batch that would only be parked.
 */
uint32_t ring_serve(struct server_ring *ring, uint32_t limit, bool until_full);

/* The next SQE, in shared memory: read each member once. */
static inline const struct stage_sqe *sq_peek(const struct server_ring *ring)
{
	const struct ring_mem *mem = &ring->mem;
	uint32_t head = ring->sq_head;

	if (ring->sq_tail - head > AHEAD_ENTRIES) {
		const struct stage_sqe *ahead = &mem->sqes[(head + AHEAD_ENTRIES) & mem->mask];

		__builtin_prefetch(ahead + AHEAD_ENTRIES);
		fetch_args_to_read(mem->sq_args, &ahead->arg_off);
	}
	return &mem->sqes[head & mem->mask];
}
