#include "core/containers/timers.h"

#define SLOT_TIME BIT(TIMER_SLOT_BITS)

void timers_init(struct timers *timers, uint64_t now)
{
	*timers = (struct timers){ .horizon = align_up(now + TIMERS_PERIOD, SLOT_TIME) };
	list_init(&timers->unsorted);
	for (size_t i = 0; i < TIMER_SLOTS; i++)
		list_init(&timers->slots[i]);
}

bool timers_sort(struct timers *timers, uint64_t now, struct slice *slice)
{
	struct timer *timer;

	for (; timers->horizon < now + TIMERS_PERIOD; timers->horizon += SLOT_TIME)
		list_splice_tail(&timers->unsorted, timers_slot(timers, timers->horizon));
	/* Those for later turns of the wheel go back to their slot. */
	while ((timer = list_first(&timers->unsorted, struct timer, in_slot)) &&
	       slice_step(slice)) {
		list_unlink(&timer->in_slot);
		timer_add(timers, timer);
	}
	return !timer;
}
