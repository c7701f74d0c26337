#define FUSE_USE_VERSION 31

#include "cuse.h"

#include <cuse_lowlevel.h>
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

struct open_file {
	LIST_ENTRY(open_file) link;
	struct file *file;
	struct event_source source;
	struct fuse_pollhandle *poller;
};

struct cuse {
	struct fuse_session *session;
	struct fuse_buf buf;
	struct file_shared *shared;
	int epoll_fd;
	struct event_source source;
	LIST_HEAD(, open_file) files;
	bool registered;
	int error;
};

struct cuse_call {
	struct file_call call;
	struct file *file;
	fuse_req_t req;
};

static struct open_file *open_file_of(const struct fuse_file_info *info)
{
	return (void *)(uintptr_t)info->fh;
}

static void on_ring(struct event_source *source)
{
	file_run(container_of(source, struct open_file, source)->file);
}

static void wake_pollers(void *arg)
{
	struct open_file *open = arg;

	if (open->poller)
		fuse_lowlevel_notify_poll(open->poller);
}

static void close_file(struct cuse *cuse, struct open_file *open)
{
	LIST_REMOVE(open, link);
	if (open->file) {
		events_del(cuse->epoll_fd, &open->source);
		file_release(open->file);
	}
	if (open->poller)
		fuse_pollhandle_destroy(open->poller);
	free(open);
}

static void on_open(fuse_req_t req, struct fuse_file_info *info)
{
	struct cuse *cuse = fuse_req_userdata(req);
	struct open_file *open = calloc(1, sizeof(*open));
	int ret;

	if (!open) {
		fuse_reply_err(req, ENOMEM);
		return;
	}
	LIST_INSERT_HEAD(&cuse->files, open, link);
	ret = file_open(cuse->shared, info->flags, wake_pollers, open, &open->file);
	if (!ret) {
		open->source = (struct event_source){ .fd = file_fd(open->file), .ready = on_ring };
		ret = events_add(cuse->epoll_fd, &open->source);
	}
	info->fh = (uintptr_t)open;
	info->direct_io = true;
	info->nonseekable = true;
	if (ret)
		fuse_reply_err(req, -ret);
	if (ret || fuse_reply_open(req, info))
		close_file(cuse, open);
}

/* The kernel waits for this, so a process is not seen to have ended while it has a pop parked. */
static void on_release(fuse_req_t req, struct fuse_file_info *info)
{
	close_file(fuse_req_userdata(req), open_file_of(info));
	fuse_reply_err(req, 0);
}

static bool answer(struct file_call *call, ssize_t res, const void *data)
{
	struct cuse_call *own = container_of(call, struct cuse_call, call);
	fuse_req_t req = own->req;

	free(own);
	if (res < 0)
		return !fuse_reply_err(req, (int)-res);
	return data ? !fuse_reply_buf(req, data, res) : !fuse_reply_write(req, res);
}

static void on_interrupt(fuse_req_t req, void *arg)
{
	struct cuse_call *own = arg;

	file_interrupt(own->file, &own->call);
}

static void start_call(fuse_req_t req, const void *data, size_t size, off_t offset,
		       const struct fuse_file_info *info)
{
	struct cuse_call *own;

	if (fuse_req_interrupted(req)) {
		fuse_reply_err(req, EINTR);
		return;
	}
	own = malloc(sizeof(*own));
	if (!own) {
		fuse_reply_err(req, ENOMEM);
		return;
	}
	*own = (struct cuse_call){
		.call = { .size = size, .data = data, .answer = answer },
		.file = open_file_of(info)->file,
		.req = req,
	};
	/* An offset marks a later piece of a call that the kernel split, which has its result. */
	own->call.nonblock = info->flags & O_NONBLOCK || offset;
	if (file_start(own->file, &own->call))
		fuse_req_interrupt_func(req, on_interrupt, own);
}

static void on_read(fuse_req_t req, size_t size, off_t offset, struct fuse_file_info *info)
{
	start_call(req, NULL, size, offset, info);
}

static void on_write(fuse_req_t req, const char *data, size_t size, off_t offset,
		     struct fuse_file_info *info)
{
	start_call(req, data, size, offset, info);
}

/* The kernel moves the argument in and out, going by the size and direction in the command. */
static void on_ioctl(fuse_req_t req, int cmd, void *user_arg, struct fuse_file_info *info,
		     unsigned int flags, const void *in, size_t in_size, size_t out_size)
{
	const struct fuse_ctx *who = fuse_req_ctx(req);
	union ioctl_arg arg;
	int ret = -ENOTTY;

	if (in_size <= sizeof(arg) && out_size <= sizeof(arg)) {
		memset(&arg, 0, sizeof(arg));
		if (in_size)
			memcpy(&arg, in, in_size);
		ret = file_ioctl(open_file_of(info)->file, cmd, &arg,
				 &(struct caller){ who->pid, who->uid });
	}
	if (ret)
		fuse_reply_err(req, -ret);
	else
		fuse_reply_ioctl(req, 0, &arg, out_size);
}

/* One handle wakes all who poll the file, and does so any number of times. */
static void on_poll(fuse_req_t req, struct fuse_file_info *info, struct fuse_pollhandle *poller)
{
	struct open_file *open = open_file_of(info);

	if (!open->poller)
		open->poller = poller;
	else if (poller)
		fuse_pollhandle_destroy(poller);
	fuse_reply_poll(req, file_poll(open->file));
}

static void on_registered(void *arg)
{
	((struct cuse *)arg)->registered = true;
}

static const struct cuse_lowlevel_ops cuse_ops = {
	.init_done = on_registered,
	.open = on_open,
	.release = on_release,
	.read = on_read,
	.write = on_write,
	.ioctl = on_ioctl,
	.poll = on_poll,
};

/* One request a turn, so that the files' rings and the ticket socket get theirs. */
static void on_request(struct event_source *source)
{
	struct cuse *cuse = container_of(source, struct cuse, source);
	int ret = fuse_session_receive_buf(cuse->session, &cuse->buf);

	if (ret > 0)
		fuse_session_process_buf(cuse->session, &cuse->buf);
	else if (ret != -EAGAIN && ret != -EINTR)
		cuse->error = ret ?: -ENODEV;
}

/* cuse_lowlevel_setup() would also install signal handlers and change directory. */
static struct fuse_session *session_new(struct cuse *cuse, int fd, const char *name)
{
	char devname[NAME_MAX + 16], fd_path[32];
	struct fuse_args args = FUSE_ARGS_INIT(1, (char *[]){ "stagectl" });
	const struct cuse_info info = { .dev_info_argc = 1,
					.dev_info_argv = (const char *[]){ devname } };
	struct fuse_session *session;

	snprintf(devname, sizeof(devname), "DEVNAME=%s", name);
	snprintf(fd_path, sizeof(fd_path), "/dev/fd/%d", fd);
	session = cuse_lowlevel_new(&args, &info, &cuse_ops, cuse);
	fuse_opt_free_args(&args);
	/* Given such a path, this mounts nothing and adopts the descriptor. */
	if (session && fuse_session_mount(session, fd_path)) {
		fuse_session_destroy(session);
		return NULL;
	}
	return session;
}

/* The kernel's greeting is there from the open. It acts on our reply at once, or hangs up. */
static int handshake(struct cuse *cuse)
{
	struct pollfd state = { .fd = cuse->source.fd };

	on_request(&cuse->source);
	if (!cuse->registered)
		return cuse->error ?: -EPROTO;
	return poll(&state, 1, 0) > 0 ? -EEXIST : 0;
}

int cuse_new(int fd, const char *name, struct file_shared *shared, int epoll_fd,
	     struct cuse **cusep)
{
	struct cuse *cuse = calloc(1, sizeof(*cuse));
	int ret;

	if (cuse)
		cuse->session = session_new(cuse, fd, name);
	if (!cuse || !cuse->session) {
		free(cuse);
		close(fd);
		return -ENOMEM;
	}
	cuse->shared = shared;
	cuse->epoll_fd = epoll_fd;
	cuse->source = (struct event_source){ .fd = fd, .ready = on_request };
	LIST_INIT(&cuse->files);
	ret = handshake(cuse) ?: events_add(epoll_fd, &cuse->source);
	if (ret)
		cuse_free(cuse);
	else
		*cusep = cuse;
	return ret;
}

int cuse_error(const struct cuse *cuse)
{
	return cuse->error;
}

void cuse_free(struct cuse *cuse)
{
	for (struct open_file *open = LIST_FIRST(&cuse->files), *next; open; open = next) {
		next = LIST_NEXT(open, link);
		close_file(cuse, open);
	}
	events_del(cuse->epoll_fd, &cuse->source);
	fuse_session_destroy(cuse->session);
	free(cuse->buf.mem);
	free(cuse);
}
