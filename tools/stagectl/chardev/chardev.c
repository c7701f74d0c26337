/* Starting and stopping the device, and its thread. */
#include "chardev.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cuse.h"
#include "ticket_socket.h"

#define NAME_CHARS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

struct chardev {
	char path[sizeof("/dev/") + NAME_MAX];
	pthread_t thread;
	int epoll_fd;
	struct event_source stop;
	bool stopping;
	struct cuse *cuse;
	struct ticket_socket ticket_socket;
	struct file_shared shared;
};

/* @advice may be NULL. Returns @err. */
static int report(const struct chardev *dev, int err, const char *problem, const char *advice)
{
	fprintf(stderr, "stagectl: cannot serve %s: %s: %s\n", dev->path, problem, strerror(-err));
	if (advice)
		fprintf(stderr, "%s\n", advice);
	return err;
}

static int open_cuse(const struct chardev *dev)
{
	int fd = open("/dev/cuse", O_RDWR | O_CLOEXEC | O_NONBLOCK), err = -errno;
	const char *advice = NULL;

	if (fd >= 0)
		return fd;
	if (err == -ENOENT || err == -ENODEV || err == -ENXIO)
		advice = "Load CUSE with \"modprobe cuse\" as root; a container also needs the "
			 "host's /dev.\nWithout CUSE, leave out --chardev and serve a socket file: "
			 "-e /run/stage.sock";
	else if (err == -EACCES || err == -EPERM)
		advice =
			"Run as root, as the unit stage.service does, or ask root for the right to "
			"read and write /dev/cuse.";
	return report(dev, err, "/dev/cuse", advice);
}

static int create_node(struct chardev *dev, const char *name)
{
	const char *rename = "Stop the server that has it, or choose another name.";
	struct stat st;
	int ret, fd;

	if (!lstat(dev->path, &st))
		return report(dev, -EEXIST, "the name is taken", rename);
	fd = open_cuse(dev);
	if (fd < 0)
		return fd;
	ret = cuse_new(fd, name, &dev->shared, dev->epoll_fd, &dev->cuse);
	if (ret)
		return report(dev, ret, "the kernel refused it", ret == -EEXIST ? rename : NULL);
	if (!stat(dev->path, &st))
		return 0;
	ret = report(dev, -errno, "the device has no node",
		     "Nodes appear in a devtmpfs. In a container, mount the host's /dev.");
	cuse_free(dev->cuse);
	return ret;
}

static void on_stop(struct event_source *source)
{
	container_of(source, struct chardev, stop)->stopping = true;
}

static int open_loop(struct chardev *dev)
{
	int ret;

	dev->stop = (struct event_source){ .fd = eventfd(0, EFD_CLOEXEC), .ready = on_stop };
	dev->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	if (dev->stop.fd < 0 || dev->epoll_fd < 0)
		return report(dev, -errno, "no event loop", NULL);
	ret = events_add(dev->epoll_fd, &dev->stop);
	if (!ret)
		ret = ticket_socket_open(&dev->ticket_socket, dev->shared.ctx, dev->epoll_fd);
	return ret ? report(dev, ret, "no event loop", NULL) : 0;
}

static void *serve(void *arg)
{
	struct chardev *dev = arg;
	int ret = 0;

	pthread_setname_np(pthread_self(), "stage-chardev");
	while (!ret && !dev->stopping) {
		uint64_t due = ticket_socket_tick(&dev->ticket_socket, stage_deadline(0));

		ret = events_wait(dev->epoll_fd, due) ?: cuse_error(dev->cuse);
	}
	if (ret)
		report(dev, ret, "the device has stopped", NULL);
	/* Here, so that a device that fails leaves nobody waiting for it. */
	cuse_free(dev->cuse);
	ticket_socket_close(&dev->ticket_socket);
	return NULL;
}

static void chardev_free(struct chardev *dev)
{
	if (dev->epoll_fd >= 0)
		close(dev->epoll_fd);
	if (dev->stop.fd >= 0)
		close(dev->stop.fd);
	free(dev);
}

int chardev_start(struct stage_ctx *ctx, const char *name, struct chardev **devp)
{
	size_t len = strlen(name);
	struct chardev *dev;
	int ret;

	if (!len || len > NAME_MAX || strspn(name, NAME_CHARS) != len) {
		fputs("stagectl: name the character device without /dev/, in letters, digits, "
		      "'.', '_' and '-'\n",
		      stderr);
		return -EINVAL;
	}
	dev = calloc(1, sizeof(*dev));
	if (!dev) {
		perror("stagectl");
		return -ENOMEM;
	}
	snprintf(dev->path, sizeof(dev->path), "/dev/%s", name);
	dev->shared.ctx = ctx;
	dev->shared.tickets = &dev->ticket_socket.tickets;
	ret = open_loop(dev);
	if (ret)
		goto err_free;
	ret = create_node(dev, name);
	if (ret)
		goto err_socket;
	ret = -pthread_create(&dev->thread, NULL, serve, dev);
	if (ret)
		goto err_node;
	*devp = dev;
	return 0;

err_node:
	report(dev, ret, "no thread", NULL);
	cuse_free(dev->cuse);
err_socket:
	ticket_socket_close(&dev->ticket_socket);
err_free:
	chardev_free(dev);
	return ret;
}

void chardev_stop(struct chardev *dev)
{
	if (!dev)
		return;
	eventfd_write(dev->stop.fd, 1);
	pthread_join(dev->thread, NULL);
	chardev_free(dev);
}
