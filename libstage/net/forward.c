/*
 * The module links its own copies of the library's stateless helpers. Those helpers use two things
 * that must exist only once, the thread's error message and the registry of descriptors, so this
 * file forwards both to the library. Tests that link the library statically leave this file out.
 */
#include "core/per_thread.h"
#include "net/module.h"

struct per_thread *per_thread(void)
{
	return library->per_thread();
}

void fd_lock(void)
{
	library->fd_lock();
}

void fd_unlock(void)
{
	library->fd_unlock();
}

int fd_register(int fd)
{
	return library->fd_register(fd);
}

void fd_unregister(int fd)
{
	library->fd_unregister(fd);
}

void fd_close(int fd)
{
	library->fd_close(fd);
}
