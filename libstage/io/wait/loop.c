#include "io/wait/loop.h"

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
	/* Fall back on any error: sandboxes, old kernels and memlock limits each give their own. */
	if (io != STAGE_IO_EPOLL) {
		int ret = loop_new_uring(loopp);

		if (!ret || io == STAGE_IO_URING)
			return ret;
	}
	return loop_new_epoll(loopp);
}
