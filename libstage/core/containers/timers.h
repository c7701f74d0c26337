/*
 * Intrusive timers, for deadlines of which nearly all are withdrawn long before they are due.
 *
 * Only those of the next few seconds are kept in order. The others wait unsorted, in a wheel with a
 * slot for each second, where adding and removing one costs the same however many there are.
 */
#pragma once

#include "core/containers/list.h"
#include "core/containers/rank_queue.h"

#define TIMER_SLOTS 64
/* A slot spans about a second of nanoseconds. */
#define TIMER_SLOT_BITS 30
/* timers_first() must be called at least this often, or it may return a timer late. */
#define TIMERS_PERIOD BIT(TIMER_SLOT_BITS + 1)

struct timer {
	uint64_t due; /* set by the owner */
	union {
		struct list in_slot;
		struct rank_node in_order;
	};
};

struct timers {
	uint64_t horizon; /* timers that are due before this are in @soon */
	struct rank_queue soon;
	struct list slots[TIMER_SLOTS];
};

void timers_init(struct timers *timers, uint64_t now);
/* The timer that is due next, or NULL if none is within TIMERS_PERIOD. */
struct timer *timers_first(struct timers *timers, uint64_t now);

static inline struct list *timers_slot(struct timers *timers, uint64_t time)
{
	return &timers->slots[(time >> TIMER_SLOT_BITS) % TIMER_SLOTS];
}

static inline void timer_add(struct timers *timers, struct timer *timer)
{
	if (timer->due < timers->horizon)
		rank_queue_add(&timers->soon, &timer->in_order, (int64_t)timer->due);
	else
		list_add_tail(timers_slot(timers, timer->due), &timer->in_slot);
}

static inline void timer_del(struct timers *timers, struct timer *timer)
{
	if (timer->due < timers->horizon)
		rank_queue_del(&timers->soon, &timer->in_order);
	else
		list_unlink(&timer->in_slot);
}
