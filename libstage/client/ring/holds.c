/* Keeping the buffers that a put names until the server has started it, and holds them too. */
#include "client/ring/holds.h"

#include <stdlib.h>

void holds_drop_started(struct stage_ring *ring)
{
	/* Pairs with the server's release: by then it has its own references. */
	uint32_t started = load_acquire(&ring->mem.header->sq_head);

	for (; ring->holds.head != ring->holds.tail; ring->holds.head++) {
		struct hold *hold = &ring->holds.slots[ring->holds.head & (ring->holds.size - 1)];

		if ((int32_t)(started - hold->sq_index) <= 0)
			break;
		stage_buf_release(hold->buf);
	}
}

int holds_reserve(struct stage_ring *ring, unsigned int nr)
{
	uint32_t count = ring->holds.tail - ring->holds.head, size;
	struct hold *slots;

	if (likely(count + nr <= ring->holds.size))
		return 0;
	size = round_up_pow2(count + nr);
	slots = malloc(size * sizeof(*slots));
	if (!slots)
		return fail_nomem();
	for (uint32_t i = ring->holds.head; i != ring->holds.tail; i++)
		slots[i & (size - 1)] = ring->holds.slots[i & (ring->holds.size - 1)];
	free(ring->holds.slots);
	ring->holds.slots = slots;
	ring->holds.size = size;
	return 0;
}

void holds_add(struct stage_ring *ring, struct stage_buf *buf)
{
	ring->holds.slots[ring->holds.tail++ & (ring->holds.size - 1)] =
		(struct hold){ buf, ring->sq_tail };
}

void holds_undo(struct stage_ring *ring)
{
	for (; ring->holds.tail != ring->holds.head; ring->holds.tail--) {
		struct hold *hold =
			&ring->holds.slots[(ring->holds.tail - 1) & (ring->holds.size - 1)];

		if (hold->sq_index != ring->sq_tail)
			break;
		stage_buf_release(hold->buf);
	}
}

void holds_destroy(struct stage_ring *ring)
{
	for (; ring->holds.head != ring->holds.tail; ring->holds.head++)
		stage_buf_release(ring->holds.slots[ring->holds.head & (ring->holds.size - 1)].buf);
	free(ring->holds.slots);
}
