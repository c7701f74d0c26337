#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "queue.h"

TAILQ_HEAD(call_list, file_call);

struct file {
	struct file_shared *shared;
	int fd, flags;
	void (*notify)(void *arg);
	void *arg;
	struct call_list readers, writers;
	struct queue queue;
};

int file_open(struct file_shared *shared, int flags, void (*notify)(void *arg), void *arg,
	      struct file **filep)
{
	struct file *file;
	int ret;

	if (shared->nr_files == MAX_FILES)
		return -ENFILE;
	file = malloc(sizeof(*file));
	if (!file)
		return -ENOMEM;
	*file = (struct file){ .shared = shared, .flags = flags, .notify = notify, .arg = arg };
	TAILQ_INIT(&file->readers);
	TAILQ_INIT(&file->writers);
	ret = queue_init(&file->queue, shared->ctx);
	file->fd = ret ?: stage_ring_fd(file->queue.ring);
	if (file->fd >= 0) {
		shared->nr_files++;
		*filep = file;
		return 0;
	}
	/* The descriptors or rings that ran out are the server's, and not the caller's. */
	ret = file->fd == -ENOMEM ? -ENOMEM : -ENFILE;
	queue_destroy(&file->queue);
	free(file);
	return ret;
}

static struct call_list *list_of(struct file *file, const struct file_call *call)
{
	return call->data ? &file->writers : &file->readers;
}

static bool answer(struct file *file, struct file_call *call, ssize_t res)
{
	const void *data = call->data ? NULL : file->shared->read_buf;

	TAILQ_REMOVE(list_of(file, call), call, link);
	free(call->copy);
	return call->answer(call, res, data);
}

void file_interrupt(struct file *file, struct file_call *call)
{
	answer(file, call, -EINTR);
}

void file_release(struct file *file)
{
	struct file_call *call;

	while ((call = TAILQ_FIRST(&file->readers) ?: TAILQ_FIRST(&file->writers)))
		answer(file, call, -ECONNRESET);
	file->shared->nr_files--;
	queue_destroy(&file->queue);
	free(file);
}

static ssize_t write_entries(struct queue *queue, const char *data, size_t size)
{
	size_t done = 0;

	while (done < size) {
		ssize_t len = queue_submit(queue, data + done, size - done);

		if (len < 0)
			return done ? (ssize_t)done : len;
		done += len;
	}
	return (ssize_t)done;
}

/* Returns false if the call has to wait. */
static bool try_call(struct file *file, struct file_call *call)
{
	bool reads = !call->data;
	size_t room = call->size < FILE_MAX_READ ? call->size : FILE_MAX_READ;
	ssize_t res = reads ? queue_peek(&file->queue, file->shared->read_buf, room) :
			      write_entries(&file->queue, call->data, call->size);

	if (res == -EAGAIN && !call->nonblock)
		return false;
	/* Completions that did not arrive stay, for whoever else has the file open. */
	if (answer(file, call, res) && reads && res > 0)
		queue_advance(&file->queue, res);
	return true;
}

static void serve_waiters(struct file *file)
{
	struct file_call *call, *next;

	while (file->queue.changed) {
		file->queue.changed = false;
		while ((call = TAILQ_FIRST(&file->readers)) && try_call(file, call))
			;
		/* All of them, since a cancel may find room where an older request finds none. */
		for (call = TAILQ_FIRST(&file->writers); call; call = next) {
			next = TAILQ_NEXT(call, link);
			try_call(file, call);
		}
		file->notify(file->arg);
	}
}

static bool keep_data(struct file_call *call)
{
	if (!call->data)
		return true;
	call->copy = malloc(call->size);
	if (call->copy)
		call->data = memcpy(call->copy, call->data, call->size);
	return call->copy;
}

bool file_start(struct file *file, struct file_call *call)
{
	bool waits;

	file_run(file);
	call->copy = NULL;
	TAILQ_INSERT_TAIL(list_of(file, call), call, link);
	waits = !try_call(file, call);
	if (waits && !keep_data(call)) {
		answer(file, call, -ENOMEM);
		waits = false;
	}
	/* A call that waits has changed nothing, so this cannot answer it. */
	serve_waiters(file);
	return waits;
}

unsigned int file_poll(struct file *file)
{
	file_run(file);
	return (TAILQ_EMPTY(&file->queue.completed) ? 0 : POLLIN | POLLRDNORM) |
	       (queue_has_room(&file->queue, STAGE_OP_NOP) ? POLLOUT | POLLWRNORM : 0);
}

/* It has a ring of its own, since it must not wait behind a file's requests. */
static int fetch_stat(struct file_shared *shared, struct stage_chardev_stat *stat)
{
	const struct stage_sqe sqe = { STAGE_OP_STAT, .key = stat->kind, .value = stat->cursor };
	const struct stage_cqe *cqe;
	int ret = shared->stat_ring ? 0 : stage_ring_new(shared->ctx, 1, &shared->stat_ring);

	if (!ret)
		ret = stage_prep_raw(stage_ring_get_sqe(shared->stat_ring), &sqe, NULL,
				     MAX_PAYLOAD);
	if (ret)
		return ret;
	while ((ret = stage_ring_wait_cqe(shared->stat_ring, 0, &cqe)))
		if (ret == -ECONNRESET)
			return ret;
	memset(stat->record, 0, sizeof(stat->record));
	stat->len = stage_cqe_copy_args(shared->stat_ring, cqe, stat->record, sizeof(stat->record));
	stat->cursor = stat->len ? cqe->value : stat->cursor;
	ret = stat->len > sizeof(stat->record) ? -EMSGSIZE : cqe->res;
	stage_ring_cqe_seen(shared->stat_ring);
	return ret;
}

int file_ioctl(struct file *file, unsigned int cmd, union ioctl_arg *arg,
	       const struct caller *caller)
{
	switch (cmd) {
	case STAGE_IOC_INFO:
		arg->info = (struct stage_chardev_info){
			.version = STAGE_PROTOCOL_VERSION,
			.features = stage_features(file->shared->ctx) & ~STAGE_FEAT_WATCHED_WRITERS,
			.entries = QUEUE_ENTRIES,
			.max_payload = MAX_PAYLOAD,
			.max_transfer = MAX_TRANSFER,
		};
		return 0;
	case STAGE_IOC_STAT:
		return fetch_stat(file->shared, &arg->stat);
	case STAGE_IOC_TICKET:
		/* Shared memory is for reading and writing, so it takes the right to both. */
		if ((file->flags & O_ACCMODE) != O_RDWR)
			return -EACCES;
		return ticket_issue(file->shared->tickets, process_of(caller->tid), caller->uid,
				    stage_deadline(0), &arg->ticket);
	default:
		return -ENOTTY;
	}
}

int file_fd(const struct file *file)
{
	return file->fd;
}

void file_run(struct file *file)
{
	queue_reap(&file->queue);
	serve_waiters(file);
}
