/* The operations on an open file of the node. They know nothing of CUSE, and none of them waits. */
#pragma once

#include <sys/queue.h>

#include "tickets.h"

/* The most that one read gives. */
#define FILE_MAX_READ (128 << 10)
/* Each file is a client of the server, and these must leave room for the others. */
#define MAX_FILES (STAGE_MAX_CLIENTS / 4)

/* What the files of a node share. All of it is used from one thread. */
struct file_shared {
	struct stage_ctx *ctx; /* hosts the server */
	struct tickets *tickets;
	struct stage_ring *stat_ring; /* made at first use, and freed with @ctx */
	unsigned int nr_files;
	_Alignas(struct stage_cqe) char read_buf[FILE_MAX_READ];
};

struct file;

/* A read() or a write(), which is answered exactly once: at once, or when it can go on. */
struct file_call {
	bool nonblock;
	size_t size;
	const void *data; /* to write, aligned to 8 bytes; NULL for a read */
	/* Gets a count or a negative errno, and may free @call. False means it did not arrive. */
	bool (*answer)(struct file_call *call, ssize_t res, const void *data);

	/* Private. */
	TAILQ_ENTRY(file_call) link;
	void *copy;
};

/* Who makes an ioctl. */
struct caller {
	pid_t tid;
	uid_t uid;
};

/*
 * @flags are those of open(). @notify is called with @arg whenever file_poll() may have news.
 * Returns 0, -ENFILE or -ENOMEM.
 */
int file_open(struct file_shared *shared, int flags, void (*notify)(void *arg), void *arg,
	      struct file **filep);
/* Calls that still wait get -ECONNRESET. */
void file_release(struct file *file);

/* Returns true if the call waits. Its data need not last beyond this either way. */
bool file_start(struct file *file, struct file_call *call);
/* Answers a call that waits with -EINTR. */
void file_interrupt(struct file *file, struct file_call *call);
/* Returns POLL* bits. */
unsigned int file_poll(struct file *file);

union ioctl_arg {
	struct stage_chardev_info info;
	struct stage_chardev_stat stat;
	struct stage_ticket ticket;
};

/* @arg holds what the command takes in, and receives what it gives. Returns 0 or -errno. */
int file_ioctl(struct file *file, unsigned int cmd, union ioctl_arg *arg,
	       const struct caller *caller);

/* Whenever the descriptor is readable, the file is to be run. */
int file_fd(const struct file *file);
void file_run(struct file *file);
