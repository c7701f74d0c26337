/*
 * A thread's interrupt check. A wait that signals may end is made in slices, between which the
 * check runs. It may call the library, so no lock may be held then.
 */
#pragma once

#include <poll.h>

#include "client/context.h"
#include "core/per_thread.h"

/* Gives the patience for the next slice, which is all of it if the thread has no check. */
struct patience patience_slice(struct patience patience);
/* After a slice has given *@ret: whether to make another. If the check objects, *@ret is -EINTR. */
bool patience_goes_on(struct patience patience, int *ret);

/* As poll(), until the end of @patience. Through signals too, unless it is interruptible. */
int poll_patiently(struct pollfd *fds, nfds_t nr, struct patience patience);

/* Keeps the check from running while a lock is held, and gives it for interrupt_resume(). */
static inline struct interrupt_check interrupt_suspend(void)
{
	struct per_thread *own = per_thread();
	struct interrupt_check check = own->check;

	own->check.fn = NULL;
	return check;
}

static inline void interrupt_resume(struct interrupt_check check)
{
	per_thread()->check = check;
}
