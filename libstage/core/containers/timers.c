#include "core/containers/timers.h"

#define SLOT_TIME BIT(TIMER_SLOT_BITS)

void timers_init(struct timers *timers, uint64_t now)
{
	*timers = (struct timers){ .horizon = align_up(now + TIMERS_PERIOD, SLOT_TIME) };
	for (size_t i = 0; i < TIMER_SLOTS; i++)
		list_init(&timers->slots[i]);
}

/* The slot also holds timers for later turns of the wheel. */
static void advance_horizon(struct timers *timers)
{
	struct list *slot = timers_slot(timers, timers->horizon);
	struct timer *timer, *next;

	timers->horizon += SLOT_TIME;
	list_for_each_safe(timer, next, slot, in_slot) {
		if (timer->due >= timers->horizon)
			continue;
		list_unlink(&timer->in_slot);
		timer_add(timers, timer);
	}
}

struct timer *timers_first(struct timers *timers, uint64_t now)
{
	struct rank_node *first;

	while (timers->horizon < now + TIMERS_PERIOD)
		advance_horizon(timers);
	first = rank_queue_first(&timers->soon);
	return first ? container_of(first, struct timer, in_order) : NULL;
}
