#include "net/module.h"

#include <fcntl.h>
#include <sodium.h>
#include <unistd.h>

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

static const char *attach(const struct net_library *loader)
{
	const struct net_library *owner = load_acquire(&library);

	if (!owner && compare_exchange(&library, &owner, loader))
		owner = loader;
	if (owner != loader)
		return "another copy of libstage in this process is using it";
	return sodium_init() < 0 ? "libsodium cannot start" : NULL;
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
