#include "client/interrupt.h"

#include "core/clock.h"

struct patience patience_slice(struct patience patience)
{
	if (patience.interruptible && per_thread()->check.fn)
		patience.until =
			earlier_deadline(patience.until, stage_deadline(STAGE_CHECK_INTERVAL));
	return patience;
}

bool patience_goes_on(struct patience patience, int *ret)
{
	struct interrupt_check check;
	int objects;

	if (*ret != -EINTR && (*ret != -ETIMEDOUT || deadline_passed(patience.until)))
		return false;
	if (!patience.interruptible || !per_thread()->check.fn)
		return false;
	check = interrupt_suspend();
	objects = check.fn(check.arg);
	interrupt_resume(check);
	if (objects)
		*ret = fail(-EINTR, "the thread's check ended the wait");
	return !objects;
}

int poll_patiently(struct pollfd *fds, nfds_t nr, struct patience patience)
{
	int ret;

	do {
		uint64_t until = patience_slice(patience).until;
		struct timespec left = time_until(until);

		ret = ppoll(fds, nr, until ? &left : NULL, NULL);
		ret = ret < 0 ? -errno : ret ?: -ETIMEDOUT;
	} while ((ret == -EINTR && !patience.interruptible) || patience_goes_on(patience, &ret));
	if (ret == -ETIMEDOUT)
		return 0;
	if (ret > 0)
		return ret;
	errno = -ret;
	return -1;
}
