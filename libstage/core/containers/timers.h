/*
 * Intrusive timers, for deadlines of which nearly all are withdrawn long before they are due.
 *
 * Only those of the next few seconds are kept in order. The others wait unsorted, in a wheel with a
 * slot for each second, where adding and removing one costs the same however many there are.
 */
#pragma once

#include "core/containers/list.h"
#include "core/containers/rank_queue.h"
#include "core/containers/slice.h"

#define TIMER_SLOTS 64
/* A slot spans about a second of nanoseconds. */
#define TIMER_SLOT_BITS 30
/* timers_sort() must be done at least this often, or a timer may be found late. */
#define TIMERS_PERIOD BIT(TIMER_SLOT_BITS + 1)

struct timer {
	uint64_t due; /* set by the owner, and not to 0 */
	union {
		struct list in_slot;
		struct rank_node in_order; /* its rank is 0 while the timer is on a list */
	};
};

struct timers {
	uint64_t horizon; /* timers that are due before this are in @soon, or in @unsorted */
	struct rank_queue soon;
	struct list unsorted; /* from slots that the horizon has passed */
	struct list slots[TIMER_SLOTS];
};

void timers_init(struct timers *timers, uint64_t now);
/* Puts in order those that are due within TIMERS_PERIOD. False if @slice was too short for that. */
bool timers_sort(struct timers *timers, uint64_t now, struct slice *slice);

/* The next of those that are in order, or NULL. */
static inline struct timer *timers_first(const struct timers *timers)
{
	struct rank_node *first = rank_queue_first(&timers->soon);

	return first ? container_of(first, struct timer, in_order) : NULL;
}

static inline struct list *timers_slot(struct timers *timers, uint64_t time)
{
	return &timers->slots[(time >> TIMER_SLOT_BITS) % TIMER_SLOTS];
}

static inline void timer_add(struct timers *timers, struct timer *timer)
{
	if (timer->due < timers->horizon) {
		rank_queue_add(&timers->soon, &timer->in_order, (int64_t)timer->due);
		return;
	}
	timer->in_order.rank = 0;
	list_add_tail(timers_slot(timers, timer->due), &timer->in_slot);
}

static inline void timer_del(struct timers *timers, struct timer *timer)
{
	if (timer->in_order.rank)
		rank_queue_del(&timers->soon, &timer->in_order);
	else
		list_unlink(&timer->in_slot);
}
