#include "io/fd.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/barrier.h"

unsigned int fork_generation;
uint64_t fds_closed;

static struct {
	pthread_once_t once;
	int install_error;
	pthread_mutex_t lock;
	uint64_t *owned; /* a bit for each descriptor */
	size_t words;
} registry = { .once = PTHREAD_ONCE_INIT, .lock = PTHREAD_MUTEX_INITIALIZER };

static void before_fork(void)
{
	pthread_mutex_lock(&registry.lock);
}

static void in_child(void)
{
	for (size_t word = 0; word < registry.words; word++) {
		for_each_bit(bit, registry.owned[word])
			close((int)(word * 64 + bit));
		registry.owned[word] = 0;
	}
	fork_generation++;
	fd_unlock();
}

static void install(void)
{
	registry.install_error = pthread_atfork(before_fork, fd_unlock, in_child);
}

void fd_lock(void)
{
	pthread_once(&registry.once, install);
	pthread_mutex_lock(&registry.lock);
}

void fd_unlock(void)
{
	pthread_mutex_unlock(&registry.lock);
}

static bool make_room(int fd)
{
	size_t words = round_up_pow2(fd / 64 + 1);
	uint64_t *owned;

	if (words <= registry.words)
		return true;
	owned = reallocarray(registry.owned, words, sizeof(*owned));
	if (!owned)
		return false;
	memset(owned + registry.words, 0, (words - registry.words) * sizeof(*owned));
	registry.owned = owned;
	registry.words = words;
	return true;
}

int fd_register(int fd)
{
	if (fd < 0)
		return -1;
	if (registry.install_error || !make_room(fd)) {
		close(fd);
		errno = ENOMEM;
		return -1;
	}
	registry.owned[fd / 64] |= BIT(fd % 64);
	return fd;
}

void fd_unregister(int fd)
{
	registry.owned[fd / 64] &= ~BIT(fd % 64);
	store_relaxed(&fds_closed, fds_closed + 1);
}

void fd_close(int fd)
{
	int saved_errno = errno;

	if (fd < 0)
		return;
	fd_lock();
	fd_unregister(fd);
	close(fd);
	fd_unlock();
	errno = saved_errno;
}
