/*
 * The library's descriptors, which a forked child must not keep: they would hide the parent's
 * death and hold on to its endpoint.
 */
#pragma once

#include "core/util.h"

/* Holds off fork() while descriptors are made and registered. Do not block under this lock. */
void fd_lock(void);
void fd_unlock(void);
/* Under fd_lock(). Returns @fd, or -1 with errno set and @fd closed. Passes -1 through. */
int fd_register(int fd);

/* Wraps a call that makes a close-on-exec descriptor, and returns as it does. */
#define fd_own(call)                        \
	({                                  \
		int owned_;                 \
		fd_lock();                  \
		owned_ = fd_register(call); \
		fd_unlock();                \
		owned_;                     \
	})

/* Under fd_lock(), before something else closes @fd. */
void fd_unregister(int fd);
/* Closes a registered descriptor, keeping errno. Ignores a negative one. */
void fd_close(int fd);

/* Atomic. Rises whenever a descriptor is closed, after which its number may be used again. */
extern __internal uint64_t fds_closed;

/* Rises in every forked child, so an object that recorded another value is inherited. */
extern __internal unsigned int fork_generation;
