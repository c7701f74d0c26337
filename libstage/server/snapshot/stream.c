#include "server/snapshot/stream.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "core/error.h"
#include "io/wait/uring.h"
#include "server/snapshot/format.h"

#define DEPTH	   4
#define CHUNK_SIZE (1 << 20)
#define ALL_CHUNKS ((size_t)DEPTH * CHUNK_SIZE)
/* For less than this, a call costs more than it saves. */
#define WORTH_A_CALL (16 << 10)

/* One request. */
struct chunk {
	uint64_t offset, size;
	uint64_t moved;
	bool in_flight;
	int nr;
	struct iovec pieces[1024];
	struct iovec staged; /* where a read puts them all */
};

struct stream {
	struct stream_config config; /* its offset is that of the chunk that is being filled */
	bool has_ring;
	struct io_uring ring;
	uint32_t crc;
	unsigned int head, tail; /* the oldest that is not done, and the one being filled */
	struct chunk chunks[DEPTH];
	struct gpu_copier copier;
	char *bounce;
	char staging[]; /* of a stream that reads: room for each chunk */
};

int stream_open(const struct stream_config *config, struct stream **streamp)
{
	struct stream *stream = calloc(1, sizeof(*stream) + (config->writes ? 0 : ALL_CHUNKS));

	if (!stream)
		return fail_nomem();
	stream->config = *config;
	stream->has_ring = config->io != STAGE_IO_EPOLL && !uring_open(&stream->ring, DEPTH, 0);
	if (!config->writes)
		posix_fadvise(config->fd, 0, 0, POSIX_FADV_SEQUENTIAL);
	*streamp = stream;
	return 0;
}

/* A request that failed has moved nothing. The plain call that follows it finds the reason. */
static void await_chunk(struct stream *stream, const struct chunk *wanted)
{
	while (wanted->in_flight) {
		struct io_uring_cqe *cqe;
		struct chunk *chunk;

		/* It fails only while the kernel is short of memory, and loses no request then. */
		io_uring_submit_and_wait(&stream->ring, 1);
		if (io_uring_peek_cqe(&stream->ring, &cqe))
			continue;
		chunk = io_uring_cqe_get_data(cqe);
		chunk->moved = cqe->res < 0 ? 0 : cqe->res;
		chunk->in_flight = false;
		io_uring_cqe_seen(&stream->ring, cqe);
	}
}

void stream_close(struct stream *stream)
{
	if (!stream)
		return;
	for (int i = 0; i < DEPTH; i++)
		await_chunk(stream, &stream->chunks[i]);
	if (stream->has_ring)
		uring_close(&stream->ring);
	gpu_copier_close(&stream->copier);
	free(stream->bounce);
	free(stream);
}

/* One plain call, for the bytes that have yet to move. */
static ssize_t move_some(const struct stream_config *config, struct chunk *chunk)
{
	struct iovec *first = chunk->pieces, whole;
	off_t offset = (off_t)(chunk->offset + chunk->moved);
	uint64_t skip = chunk->moved;
	ssize_t ret;
	int nr = chunk->nr;

	if (!config->writes)
		return pread(config->fd, (char *)chunk->staged.iov_base + skip, chunk->size - skip,
			     offset);
	for (; skip >= first->iov_len; first++, nr--)
		skip -= first->iov_len;
	whole = *first;
	*first = (struct iovec){ (char *)whole.iov_base + skip, whole.iov_len - skip };
	ret = pwritev(config->fd, first, nr, offset);
	*first = whole;
	return ret;
}

static void end_write(struct stream *stream, const struct chunk *chunk)
{
	for (int i = 0; i < chunk->nr; i++)
		stream->crc =
			crc32c(stream->crc, chunk->pieces[i].iov_base, chunk->pieces[i].iov_len);
	/* Start the disk now, so that the flush at the end finds little left. */
	sync_file_range(stream->config.fd, (off_t)chunk->offset, (off_t)chunk->size,
			SYNC_FILE_RANGE_WRITE);
}

static void end_read(struct stream *stream, const struct chunk *chunk)
{
	const struct pool *pool = stream->config.pool;
	const char *from = chunk->staged.iov_base;

	stream->crc = crc32c(stream->crc, from, chunk->size);
	for (const struct iovec *to = chunk->pieces; to < chunk->pieces + chunk->nr; to++) {
		uintptr_t offset = (uintptr_t)to->iov_base - (uintptr_t)pool->shm.base;

		if (to->iov_len < WORTH_A_CALL || offset >= pool->shm.size ||
		    pwrite(pool->fd, from, to->iov_len, (off_t)offset) != (ssize_t)to->iov_len)
			memcpy(to->iov_base, from, to->iov_len);
		from += to->iov_len;
	}
}

static int finish_oldest(struct stream *stream)
{
	const struct stream_config *config = &stream->config;
	struct chunk *chunk = &stream->chunks[stream->head++ % DEPTH];
	uint64_t end = chunk->offset + chunk->size;

	await_chunk(stream, chunk);
	for (ssize_t ret; chunk->moved < chunk->size; chunk->moved += ret) {
		ret = move_some(config, chunk);
		if (ret < 0)
			return fail_errno("cannot %s the file", config->writes ? "write" : "read");
		if (!ret)
			return fail(-EBADMSG, "the file has been cut off meanwhile");
	}
	(config->writes ? end_write : end_read)(stream, chunk);
	chunk->nr = 0;
	chunk->size = 0;
	return config->progress(config->arg, end);
}

static int submit(struct stream *stream)
{
	struct stream_config *config = &stream->config;
	struct chunk *chunk = &stream->chunks[stream->tail++ % DEPTH];

	chunk->offset = config->offset;
	chunk->moved = 0;
	config->offset += chunk->size;
	if (!config->writes)
		chunk->staged =
			(struct iovec){ stream->staging + (chunk - stream->chunks) * CHUNK_SIZE,
					chunk->size };
	if (stream->has_ring) {
		struct io_uring_sqe *sqe = io_uring_get_sqe(&stream->ring);

		if (config->writes)
			io_uring_prep_writev(sqe, config->fd, chunk->pieces, chunk->nr,
					     chunk->offset);
		else
			io_uring_prep_readv(sqe, config->fd, &chunk->staged, 1, chunk->offset);
		/* This thread stays free for the checksum. Reads gain more from the readahead. */
		io_uring_sqe_set_flags(sqe, config->writes ? IOSQE_ASYNC : 0);
		io_uring_sqe_set_data(sqe, chunk);
		chunk->in_flight = true;
		io_uring_submit(&stream->ring);
	}
	return stream->tail - stream->head == DEPTH ? finish_oldest(stream) : 0;
}

int stream_add(struct stream *stream, void *bytes, uint64_t size)
{
	int ret = 0;

	while (size && !ret) {
		struct chunk *chunk = &stream->chunks[stream->tail % DEPTH];
		uint64_t len = min_u64(size, CHUNK_SIZE - chunk->size);

		chunk->pieces[chunk->nr++] = (struct iovec){ bytes, len };
		chunk->size += len;
		bytes = (char *)bytes + len;
		size -= len;
		if (chunk->size == CHUNK_SIZE || chunk->nr == ARRAY_SIZE(chunk->pieces))
			ret = submit(stream);
	}
	return ret;
}

static int drain(struct stream *stream)
{
	int ret = stream->chunks[stream->tail % DEPTH].nr ? submit(stream) : 0;

	while (!ret && stream->head != stream->tail)
		ret = finish_oldest(stream);
	return ret;
}

int stream_end_part(struct stream *stream, uint32_t *crc)
{
	int ret = drain(stream);

	*crc = stream->crc;
	stream->crc = 0;
	return ret;
}

static int use_card(struct stream *stream, struct gpu_card *card)
{
	stream->bounce = stream->bounce ?: malloc(ALL_CHUNKS);
	if (!stream->bounce)
		return fail_nomem();
	if (stream->copier.card == card)
		return 0;
	gpu_copier_close(&stream->copier);
	return gpu_copier_open(&stream->copier, card, !stream->config.writes);
}

/* Waits even after a failure, since the card may still use the memory. */
static int copy_bounce(struct stream *stream, uint64_t address, size_t size)
{
	struct gpu_copier *copier = &stream->copier;
	int ret = stream->config.writes ?
			  gpu_copier_download(copier, NULL, stream->bounce, address, size) :
			  gpu_copier_upload(copier, NULL, address, stream->bounce, size);
	int awaited = gpu_stream_await(copier->card, copier->stream);

	return ret ?: awaited;
}

int stream_add_on_card(struct stream *stream, struct gpu_card *card, uint64_t address,
		       uint64_t size)
{
	int ret = use_card(stream, card);

	for (uint64_t len; size && !ret; address += len, size -= len) {
		len = min_u64(size, ALL_CHUNKS);
		if (stream->config.writes)
			ret = copy_bounce(stream, address, len);
		if (!ret)
			ret = stream_add(stream, stream->bounce, len);
		if (!ret)
			ret = drain(stream);
		if (!ret && !stream->config.writes)
			ret = copy_bounce(stream, address, len);
	}
	return ret;
}
