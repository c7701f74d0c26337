#include "io/loop.h"

#include <stdlib.h>
#include <string.h>

#include "core/error.h"

int loop_wanted_io(void)
{
	const char *name = getenv("STAGE_IO");

	if (!name || !*name)
		return 0;
	if (strcmp(name, "uring") == 0)
		return STAGE_IO_URING;
	if (strcmp(name, "epoll") == 0)
		return STAGE_IO_EPOLL;
	return fail(-EINVAL, "STAGE_IO is \"%s\": set it to uring or epoll, or unset it", name);
}

int loop_new(int io, struct loop **loopp)
{
	/* A sandbox, an old kernel and a low memory-lock limit each refuse in their own way. */
	if (io != STAGE_IO_EPOLL) {
		int ret = loop_new_uring(loopp);

		if (!ret || io == STAGE_IO_URING)
			return ret;
	}
	return loop_new_epoll(loopp);
}
