/*
 * Stages a file in chunks, with no copy: O_DIRECT reads go straight into pool buffers, and a put
 * only passes on a reference. One io_uring waits for the reads and for the stage ring together.
 *
 *	stage-file ENDPOINT MAP FILE
 *
 * Chunk N becomes key N of MAP, which is finished after the last. Chunks arrive in any order, so a
 * consumer pops keys 0, 1, 2 and so on until it gets -EPIPE. A slow one holds back the reads.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <poll.h>
#include <stage.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define CHUNK_SIZE  (1 << 20)
#define SECTOR_SIZE 512
#define DEPTH	    4 /* chunks being read or put */
#define CAPACITY    8 /* chunks in the map */

/* A chunk is read, then put, and when the put completes it is used for the next read. */
struct chunk {
	struct stage_buf *buf;
	int64_t key;
	size_t len;
	bool direct; /* how its latest read was issued */
};

struct loader {
	const char *path;
	int fd;
	bool direct, at_end;
	struct io_uring uring;
	bool polling; /* the stage ring's descriptor, whose CQE has no chunk */
	struct stage_ctx *ctx;
	struct stage_map *map;
	struct stage_ring *ring;
	struct chunk chunks[DEPTH];
	unsigned int busy;
	int64_t next_key;
	unsigned long long bytes;
};

static int check(int ret)
{
	if (ret < 0)
		errx(1, "%s", stage_last_error());
	return ret;
}

static void use_page_cache(struct loader *loader)
{
	if (loader->direct)
		warnx("%s: the file system refuses O_DIRECT; using the page cache", loader->path);
	loader->direct = false;
	fcntl(loader->fd, F_SETFL, 0);
}

static void open_file(struct loader *loader)
{
	struct stat st;

	loader->fd = open(loader->path, O_RDONLY | O_CLOEXEC);
	if (loader->fd < 0 || fstat(loader->fd, &st))
		err(1, "%s", loader->path);
	if (!S_ISREG(st.st_mode) && !S_ISBLK(st.st_mode))
		errx(1, "%s is neither a file nor a disk", loader->path);
	loader->direct = true;
	if (fcntl(loader->fd, F_SETFL, O_DIRECT))
		use_page_cache(loader);
}

static void open_map(struct loader *loader, const char *endpoint, const char *name)
{
	const struct stage_field field = { .name = "bytes", .dtype = STAGE_UINT8 };

	check(stage_open(endpoint, NULL, &loader->ctx));
	/* Watched, so that if this process fails, the consumer hears of it and does not wait on. */
	check(stage_map_open(loader->ctx, name,
			     STAGE_OPTS(stage_map_desc, .fields = &field, .nr_fields = 1,
					.flags = STAGE_MAP_ORDERED, .capacity = CAPACITY),
			     STAGE_OPTS(stage_opts, .flags = STAGE_WATCHED), &loader->map));
	check(stage_ring_new(loader->ctx, DEPTH, &loader->ring));
}

static void read_more(struct loader *loader, struct chunk *chunk)
{
	struct io_uring_sqe *sqe = io_uring_get_sqe(&loader->uring);

	io_uring_prep_read(sqe, loader->fd, (char *)stage_buf_data(chunk->buf) + chunk->len,
			   CHUNK_SIZE - chunk->len, chunk->key * CHUNK_SIZE + chunk->len);
	io_uring_sqe_set_data(sqe, chunk);
	chunk->direct = loader->direct;
}

static void begin_chunk(struct loader *loader, struct chunk *chunk)
{
	*chunk = (struct chunk){ .key = loader->next_key++ };
	/* A buffer of this size is aligned to a page, which is enough for O_DIRECT. */
	check(stage_buf_alloc(loader->ctx, CHUNK_SIZE, NULL, &chunk->buf));
	read_more(loader, chunk);
	loader->busy++;
}

static void put_chunk(struct loader *loader, struct chunk *chunk)
{
	struct stage_sqe *sqe = stage_ring_get_sqe(loader->ring);
	const struct stage_tensor tensor = {
		.data = stage_buf_data(chunk->buf),
		.buf = chunk->buf,
		STAGE_SHAPE(chunk->len),
		.dtype = STAGE_UINT8,
	};

	check(stage_prep_put(sqe, loader->map, chunk->key, &tensor, 1, NULL));
	sqe->user_data = chunk - loader->chunks;
	loader->bytes += chunk->len;
}

static void on_read(struct loader *loader, struct chunk *chunk, int res)
{
	/* Some file systems take the flag and refuse the reads. */
	if (res == -EINVAL && chunk->direct) {
		use_page_cache(loader);
		read_more(loader, chunk);
		return;
	}
	if (res < 0)
		errx(1, "%s: %s", loader->path, strerror(-res));
	chunk->len += res;
	/* A direct read stops inside a sector only at the end, and could not go on from there. */
	if (!res || (chunk->direct && res % SECTOR_SIZE)) {
		loader->at_end = true;
	} else if (chunk->len < CHUNK_SIZE) {
		read_more(loader, chunk);
		return;
	}
	if (chunk->len)
		put_chunk(loader, chunk);
	else
		loader->busy--;
	/* The put has a reference of its own. */
	stage_buf_release(chunk->buf);
}

static void reap_puts(struct loader *loader)
{
	const struct stage_cqe *cqe;

	while ((cqe = stage_ring_peek_cqe(loader->ring))) {
		struct chunk *chunk = &loader->chunks[cqe->user_data];

		check(stage_cqe_result(loader->ring, cqe));
		stage_ring_cqe_seen(loader->ring);
		loader->busy--;
		if (!loader->at_end)
			begin_chunk(loader, chunk);
	}
}

/* Submits the reads, and sleeps until one of them completes or the stage ring has news. */
static void wait_for_either(struct loader *loader)
{
	struct io_uring_cqe *cqe;
	int ret;

	if (!loader->polling) {
		struct io_uring_sqe *sqe = io_uring_get_sqe(&loader->uring);

		io_uring_prep_poll_add(sqe, check(stage_ring_fd(loader->ring)), POLLIN);
		io_uring_sqe_set_data(sqe, NULL);
		loader->polling = true;
	}
	ret = io_uring_submit_and_wait(&loader->uring, 1);
	if (ret < 0 && ret != -EINTR)
		errx(1, "io_uring: %s", strerror(-ret));
	while (!io_uring_peek_cqe(&loader->uring, &cqe)) {
		struct chunk *chunk = io_uring_cqe_get_data(cqe);

		if (chunk)
			on_read(loader, chunk, cqe->res);
		else
			loader->polling = false;
		io_uring_cqe_seen(&loader->uring, cqe);
	}
}

int main(int argc, char **argv)
{
	static struct loader loader;
	int ret;

	if (argc != 4)
		errx(2, "usage: stage-file ENDPOINT MAP FILE");
	ret = io_uring_queue_init(DEPTH + 1, &loader.uring, 0);
	if (ret)
		errx(1, "this example needs io_uring: %s", strerror(-ret));
	loader.path = argv[3];
	open_file(&loader);
	open_map(&loader, argv[1], argv[2]);

	for (int i = 0; i < DEPTH; i++)
		begin_chunk(&loader, &loader.chunks[i]);
	while (loader.busy) {
		/* Arming submits the puts, and says whether any has completed meanwhile. */
		if (!check(stage_ring_arm(loader.ring)))
			wait_for_either(&loader);
		reap_puts(&loader);
	}
	check(stage_finish(loader.map));
	printf("staged %llu bytes\n", loader.bytes);

	io_uring_queue_exit(&loader.uring);
	stage_close(loader.ctx);
	close(loader.fd);
	return 0;
}
