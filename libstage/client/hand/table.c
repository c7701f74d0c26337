/* The table of a context's buffers, and its gate. */
#include <sched.h>
#include <stdlib.h>

#include "client/buf.h"

_Static_assert(BIT(FIRST_CHUNK_BITS + NR_CHUNKS) - BIT(FIRST_CHUNK_BITS) > STAGE_MAX_REFS,
	       "every reference has a slot");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
struct list hands = { &hands, &hands };

void hands_lock(void)
{
	pthread_mutex_lock(&lock);
}

void hands_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

void hand_add_slowly(struct hand *hand, struct stage_buf *buf, uint32_t ref)
{
	struct stage_buf **slots = calloc(chunk_size(chunk_of(ref)), sizeof(void *)), **none = NULL;

	if (!slots) {
		buf->unlisted = true;
		add_fetch(&hand->unlisted, 1);
		return;
	}
	if (!compare_exchange(&hand->chunks[chunk_of(ref)], &none, slots))
		free(slots);
	store_release(hand_slot(hand, ref), buf);
}

void hand_shut_gate(struct hand *hand)
{
	__atomic_fetch_or(&hand->gate, GATE_SHUT, __ATOMIC_ACQ_REL);
	while (load_acquire(&hand->gate) != GATE_SHUT)
		sched_yield();
}

void hand_open_gate(struct hand *hand)
{
	__atomic_fetch_and(&hand->gate, ~GATE_SHUT, __ATOMIC_ACQ_REL);
}

struct stage_buf *hand_next(struct hand *hand, uint32_t *ref)
{
	while (*ref < STAGE_MAX_REFS) {
		struct stage_buf **slot = hand_slot(hand, ++*ref), *buf;

		if (!slot)
			*ref = 2 * chunk_size(chunk_of(*ref)) - chunk_size(0) - 1;
		else if ((buf = load_acquire(slot)))
			return buf;
	}
	return NULL;
}

void hand_free_table(struct hand *hand)
{
	for (size_t chunk = 0; chunk < NR_CHUNKS; chunk++)
		free(hand->chunks[chunk]);
}
