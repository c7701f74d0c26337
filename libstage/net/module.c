#include "net/module.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#define SPARE_DESCRIPTORS 40

const struct net_library *library;

int read_file(const char *path, void *bytes, size_t size)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
	ssize_t got = fd < 0 ? -1 : 1;
	size_t len = 0;
	int ret;

	while (got > 0 && len < size) {
		got = TEMP_FAILURE_RETRY(read(fd, (char *)bytes + len, size - len));
		len += got > 0 ? got : 0;
	}
	ret = got < 0 ? fail_errno("cannot read it") : (int)len;
	if (fd >= 0)
		close(fd);
	return ret;
}

static int nr_promised; /* atomic */

void descriptors_promise(int nr)
{
	add_fetch(&nr_promised, nr);
}

/* Looks from the limit downwards, where a process with descriptors to spare has them. */
int descriptors_check(void)
{
	struct pollfd fds[2 * SPARE_DESCRIPTORS];
	struct rlimit limit = { RLIM_INFINITY };
	int next, nr_free = -load_relaxed(&nr_promised);

	getrlimit(RLIMIT_NOFILE, &limit);
	next = (int)min_u64(limit.rlim_cur, INT_MAX);
	while (next && nr_free < SPARE_DESCRIPTORS) {
		size_t nr = min_u64(next, ARRAY_SIZE(fds));

		for (size_t i = 0; i < nr; i++)
			fds[i] = (struct pollfd){ .fd = --next };
		if (TEMP_FAILURE_RETRY(poll(fds, nr, 0)) < 0)
			return fail_errno("cannot count the free descriptors");
		for (size_t i = 0; i < nr; i++)
			nr_free += fds[i].revents == POLLNVAL;
	}
	if (nr_free >= SPARE_DESCRIPTORS)
		return 0;
	return fail(-EMFILE, "fewer than %d file descriptors are free: raise ulimit -n",
		    SPARE_DESCRIPTORS);
}

static const char *attach(const struct net_library *loader)
{
	const struct net_library *owner = load_acquire(&library);

	if (!owner && compare_exchange(&library, &owner, loader))
		owner = loader;
	if (owner != loader)
		return "another copy of libstage in this process is using it";
	return NULL;
}

const struct net_module stage_net_module = {
	.abi = NET_ABI,
	.attach = attach,
	.connect = remote_connect,
	.listen = gateway_start,
	.stop = gateway_stop,
	.read_cluster = cluster_read,
	.find_task = cluster_find_task,
};
