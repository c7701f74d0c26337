/* A producer puts one field of every sample: first the training set's, then the test set's. */
#include "producer.h"

#include <err.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "idx.h"

#define BATCH 256

static const char *const file_names[NR_SETS][NR_FIELDS] = {
	[TRAIN] = { "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz" },
	[TEST] = { "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz" },
};

struct producer {
	enum field field;
	struct stage_ctx *ctx;
	struct stage_ring *ring;
	struct stage_map *maps[NR_SETS];
	struct idx files[NR_SETS];
};

/* Hands the message to the consumer, whichever map it is waiting on. */
__attribute__((noreturn, format(printf, 2, 3))) static void die(struct producer *p,
								const char *format, ...)
{
	char message[STAGE_MAX_MESSAGE + 1];
	va_list args;

	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	if (!p->maps[TEST] || stage_abort(p->maps[TRAIN], message) ||
	    stage_abort(p->maps[TEST], message))
		warnx("%s", message);
	_exit(1);
}

static void check(struct producer *p, int ret)
{
	if (ret < 0)
		die(p, "%s", stage_last_error());
}

static void check_file(struct producer *p, enum set set, const char *problem)
{
	if (problem)
		die(p, "%s: %s", p->files[set].path, problem);
}

/* The image producer tells the label producer how many samples to expect, through a small map. */
static void agree_on_count(struct producer *p, enum set set)
{
	const struct stage_field field = { .dtype = STAGE_INT64, STAGE_SCALAR };
	struct idx *file = &p->files[set];
	struct stage_tensor count = { .data = &file->count, .dtype = STAGE_INT64 };
	struct stage_tuple *tuple;
	struct stage_map *counts;

	check(p, stage_map_open(p->ctx, "counts",
				STAGE_OPTS(stage_map_desc, .fields = &field, .nr_fields = 1), NULL,
				&counts));
	if (p->field == IMAGE) {
		check(p, stage_put(counts, set, &count, 1, NULL));
	} else {
		int64_t nr_images;

		check(p, stage_pop(counts, set, NULL, &tuple));
		nr_images = *(int64_t *)tuple->tensors[0].data;
		stage_tuple_release(tuple);
		if (file->count != nr_images)
			die(p, "%s: %" PRId64 " labels, but %s has %" PRId64 " images", file->path,
			    file->count, file_names[set][IMAGE], nr_images);
	}
	stage_map_close(counts);
}

static void open_file(struct producer *p, const char *folder, enum set set)
{
	struct idx *file = &p->files[set], *train = &p->files[TRAIN];

	check_file(p, set,
		   idx_open(file, folder, file_names[set][p->field], p->field == IMAGE ? 3 : 1));
	if (!file->rows || !file->cols || file->rows > MAX_PIXELS / file->cols)
		die(p, "%s: images of %" PRId64 "x%" PRId64 ", but they must have 1 to %d pixels",
		    file->path, file->rows, file->cols, MAX_PIXELS);
	if (file->rows != train->rows || file->cols != train->cols)
		die(p, "%s: images of %" PRId64 "x%" PRId64 ", but %s has %" PRId64 "x%" PRId64,
		    file->path, file->rows, file->cols, train->path, train->rows, train->cols);
	agree_on_count(p, set);
}

/* Sees the oldest put through. This is where a full map holds the producer back. */
static void reap(struct producer *p)
{
	const struct stage_cqe *cqe;

	check(p, stage_ring_wait_cqe(p->ring, 0, &cqe));
	check(p, stage_cqe_result(p->ring, cqe));
	stage_ring_cqe_seen(p->ring);
}

static void queue_put(struct producer *p, enum set set, int64_t key,
		      const struct stage_tensor *tensor)
{
	struct stage_sqe *sqe;

	while (!(sqe = stage_ring_get_sqe(p->ring)))
		reap(p);
	check(p, stage_prep_put(sqe, p->maps[set], key, tensor, 1,
				STAGE_OPTS(stage_opts, STAGE_FIELDS(p->field))));
}

/*
 * A batch is decompressed into one pool buffer. Each image is a slice of it, and is never copied.
 */
static void queue_images(struct producer *p, enum set set, int64_t first, int64_t nr)
{
	struct idx *file = &p->files[set];
	struct stage_tensor image = { .dtype = STAGE_UINT8, STAGE_SHAPE(file->rows, file->cols) };
	size_t size = file->rows * file->cols;
	uint8_t *pixels;

	check(p, stage_buf_alloc(p->ctx, nr * size, NULL, &image.buf));
	pixels = stage_buf_data(image.buf);
	check_file(p, set, idx_read(file, pixels, nr));
	for (int64_t i = 0; i < nr; i++) {
		image.data = pixels + i * size;
		queue_put(p, set, first + i, &image);
	}
	stage_buf_release(image.buf); /* it lives until its last image is consumed */
}

/* Labels are small enough to travel in the ring itself. */
static void queue_labels(struct producer *p, enum set set, int64_t first, int64_t nr)
{
	uint8_t bytes[BATCH];

	check_file(p, set, idx_read(&p->files[set], bytes, nr));
	for (int64_t i = 0; i < nr; i++) {
		int64_t label = bytes[i];

		if (label >= NR_CLASSES)
			die(p, "%s: label %" PRId64 " is not a class", p->files[set].path, label);
		queue_put(p, set, first + i,
			  &(struct stage_tensor){ .data = &label, .dtype = STAGE_INT64 });
	}
}

static void put_set(struct producer *p, enum set set)
{
	int64_t count = p->files[set].count;

	for (int64_t key = 0; key < count; key += BATCH) {
		if (p->field == IMAGE)
			queue_images(p, set, key, MIN(BATCH, count - key));
		else
			queue_labels(p, set, key, MIN(BATCH, count - key));
		check(p, stage_ring_submit(p->ring));
	}
	while (stage_ring_in_flight(p->ring))
		reap(p);
	/* The consumer trusts a set only once it is finished, so the checksum comes first. */
	check_file(p, set, idx_close(&p->files[set]));
	check(p, stage_finish(p->maps[set]));
}

/*
 * With a @ready_fd it is the consumer's child. Otherwise it may have been started first, and waits.
 */
__attribute__((noreturn)) static void produce(const char *endpoint, const char *folder,
					      enum field field, int ready_fd)
{
	uint32_t flags = STAGE_OPEN_RESTART | (ready_fd < 0 ? STAGE_OPEN_WAIT : 0);
	struct producer producer = { .field = field }, *p = &producer;

	/* A dead consumer ends any wait in libstage, but not a read of a file that is stuck. */
	if (ready_fd >= 0)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (ready_fd >= 0 && read(ready_fd, &(char){ 0 }, 1) != 1)
		_exit(1);
	check(p, stage_open(endpoint, STAGE_OPTS(stage_open_opts, .flags = flags), &p->ctx));
	for (enum set set = 0; set < NR_SETS; set++)
		check(p, stage_map_open(p->ctx, set_names[set], NULL,
					STAGE_OPTS(stage_opts, .flags = STAGE_WATCHED | STAGE_WAIT),
					&p->maps[set]));
	if (ready_fd >= 0 && write(ready_fd, "", 1) != 1)
		_exit(1);

	check(p, stage_ring_new(p->ctx, 2 * BATCH, &p->ring));
	open_file(p, folder, TRAIN);
	open_file(p, folder, TEST);
	put_set(p, TRAIN);
	put_set(p, TEST);
	stage_close(p->ctx);
	_exit(0);
}

void producer_run(const char *endpoint, const char *folder, enum field field)
{
	produce(endpoint, folder, field, -1);
}

/* Returns the process id, and in *@fd a socket on which the child waits to be told to begin. */
static pid_t fork_producer(const char *endpoint, const char *folder, enum field field, int *fd)
{
	int ends[2];
	pid_t pid;

	*fd = -1;
	if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) {
		warn("socketpair");
		return -1;
	}
	pid = fork();
	if (pid == 0) {
		close(ends[0]);
		produce(endpoint, folder, field, ends[1]);
	}
	if (pid < 0)
		warn("fork");
	close(ends[1]);
	*fd = ends[0];
	return pid;
}

/* STAGE_WATCHED reports a death once the maps are open. Until then, the socket does. */
static int begin_producer(enum field field, int fd)
{
	char byte = 0;

	if (send(fd, &byte, 1, MSG_NOSIGNAL) == 1 && read(fd, &byte, 1) == 1)
		return 0;
	warnx("the %s producer died while starting", field_names[field]);
	return -1;
}

/*
 * No producer connects until all are forked. The server's thread allocates for a new client, and an
 * allocator that is not safe across fork(), such as AddressSanitizer's, would stay locked.
 */
int producers_start(const char *endpoint, const char *folder, pid_t pids[NR_FIELDS])
{
	int fds[NR_FIELDS], ret = 0;

	for (enum field field = 0; field < NR_FIELDS; field++)
		pids[field] = fork_producer(endpoint, folder, field, &fds[field]);
	for (enum field field = 0; field < NR_FIELDS; field++) {
		if (!ret)
			ret = pids[field] < 0 ? -1 : begin_producer(field, fds[field]);
		if (fds[field] >= 0)
			close(fds[field]);
	}
	return ret;
}
