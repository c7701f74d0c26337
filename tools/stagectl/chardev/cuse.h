/* The node itself: CUSE's requests, handed on to the file operations. */
#pragma once

#include "events.h"
#include "file.h"

struct cuse;

/*
 * Registers a device through @fd, an open /dev/cuse that does not block, and takes that over
 * whatever happens. Returns 0, -EEXIST if the kernel refuses the name, or another negative errno.
 */
int cuse_new(int fd, const char *name, struct file_shared *shared, int epoll_fd,
	     struct cuse **cusep);
/* 0, or why the kernel's requests have stopped coming. */
int cuse_error(const struct cuse *cuse);
void cuse_free(struct cuse *cuse);
