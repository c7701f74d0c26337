/*
 * An open file of the device. port-direct.c calls the file operations in this process, and
 * port-node.c makes system calls on a real node, so that the same cases run against both.
 */
#pragma once

#include <fcntl.h>
#include <poll.h>

#include "support/rig.h"

struct port;

/* The library's way to the same server. It comes before the first port, and is closed last. */
struct stage_ctx *port_context(TH_CASE);

struct port *port_open(TH_CASE, int flags);
void port_close(struct port *port);

/* As the system calls, but for returning a negative errno. */
ssize_t port_write(struct port *port, const void *data, size_t size);
ssize_t port_read(struct port *port, void *data, size_t size);
int port_ioctl(struct port *port, unsigned int cmd, void *arg);
/* Which of POLLIN and POLLOUT hold now. */
int port_poll(struct port *port);
void port_await_input(struct port *port);
