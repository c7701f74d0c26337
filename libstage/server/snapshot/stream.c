#include "server/snapshot/stream.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/error.h"
#include "io/wait/uring.h"
#include "server/snapshot/format.h"

#define DEPTH	   8
#define CHUNK_SIZE (UINT64_C(1) << 20)
#define ALL_CHUNKS (DEPTH * CHUNK_SIZE)
/* A read uses only so many chunks, which leaves more of the CPU's cache to the new pages. */
#define READ_DEPTH 4
/* What is copied at a time, so that the checksum finds it in the cache. Whole pages. */
#define PIECE_SIZE (192 << 10)

/* One request. */
struct chunk {
	char *bytes;
	uint64_t offset, size;
	uint64_t moved;
	bool in_flight;
};

struct stream {
	struct stream_config config; /* its offset is that of the next byte to be added */
	bool has_ring, direct;
	struct io_uring ring;
	uint32_t crc;
	char *memory; /* of the chunks */
	struct chunk chunks[DEPTH];
	unsigned int depth; /* how many of them are used */
	struct gpu_copier copier;
};

static struct chunk *chunk_at(struct stream *stream, uint64_t offset)
{
	return &stream->chunks[offset / CHUNK_SIZE % stream->depth];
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

static bool set_direct(int fd, bool direct)
{
	int flags = fcntl(fd, F_GETFL);

	return flags >= 0 && !fcntl(fd, F_SETFL, direct ? flags | O_DIRECT : flags & ~O_DIRECT);
}

/* Waits for all requests first, since the two ways must not meet in one page. */
static void use_page_cache(struct stream *stream)
{
	for (int i = 0; i < DEPTH; i++)
		await_chunk(stream, &stream->chunks[i]);
	if (stream->direct)
		set_direct(stream->config.fd, false);
	stream->direct = false;
}

/* Begins to move the chunk at @offset. A short one, at the file's end, is left to a plain call. */
static void start_chunk(struct stream *stream, uint64_t offset)
{
	const struct stream_config *config = &stream->config;
	struct chunk *chunk = chunk_at(stream, offset);
	struct io_uring_sqe *sqe;

	if (offset >= config->size)
		return;
	*chunk = (struct chunk){ chunk->bytes, offset, min_u64(config->size - offset, CHUNK_SIZE) };
	if (!stream->direct || chunk->size < CHUNK_SIZE)
		return;
	sqe = io_uring_get_sqe(&stream->ring);
	io_uring_prep_rw(config->writes ? IORING_OP_WRITE : IORING_OP_READ, sqe, config->fd,
			 chunk->bytes, CHUNK_SIZE, offset);
	io_uring_sqe_set_data(sqe, chunk);
	chunk->in_flight = true;
	io_uring_submit(&stream->ring);
}

static int finish_chunk(struct stream *stream, struct chunk *chunk)
{
	const struct stream_config *config = &stream->config;

	await_chunk(stream, chunk);
	for (ssize_t ret; chunk->moved < chunk->size; chunk->moved += ret) {
		off_t offset = (off_t)(chunk->offset + chunk->moved);
		char *bytes = chunk->bytes + chunk->moved;
		size_t len = chunk->size - chunk->moved;

		use_page_cache(stream);
		ret = config->writes ? pwrite(config->fd, bytes, len, offset) :
				       pread(config->fd, bytes, len, offset);
		if (ret < 0)
			return fail_errno("cannot %s the file", config->writes ? "write" : "read");
		if (!ret)
			return fail(-EBADMSG, "the file has been cut off meanwhile");
		/* Start the disk now, so that the flush at the end finds little left. */
		if (config->writes)
			sync_file_range(config->fd, offset, ret, SYNC_FILE_RANGE_WRITE);
	}
	return 0;
}

static void try_direct(struct stream *stream)
{
	const struct stream_config *config = &stream->config;

	stream->has_ring = config->io != STAGE_IO_EPOLL && !uring_open(&stream->ring, DEPTH, 0);
	stream->direct = stream->has_ring && set_direct(config->fd, true);
	if (!stream->direct)
		return;
	/* In a huge page a chunk is one segment for the device, and not hundreds. */
	madvise(stream->memory, ALL_CHUNKS, MADV_HUGEPAGE);
	/* Direct writes that extend a file go one at a time. */
	if (config->writes)
		fallocate(config->fd, 0, 0, (off_t)config->size);
}

int stream_open(const struct stream_config *config, struct stream **streamp)
{
	struct stream *stream = calloc(1, sizeof(*stream));
	char *memory =
		mmap(NULL, ALL_CHUNKS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (!stream || memory == MAP_FAILED) {
		if (memory != MAP_FAILED)
			munmap(memory, ALL_CHUNKS);
		free(stream);
		return fail_nomem();
	}
	madvise(memory, ALL_CHUNKS, MADV_DONTFORK);
	stream->config = *config;
	stream->memory = memory;
	stream->depth = config->writes ? DEPTH : READ_DEPTH;
	if (config->size >= ALL_CHUNKS)
		try_direct(stream);
	if (!config->writes)
		posix_fadvise(config->fd, 0, 0, POSIX_FADV_SEQUENTIAL);
	for (uint64_t offset = 0; offset < stream->depth * CHUNK_SIZE; offset += CHUNK_SIZE) {
		chunk_at(stream, offset)->bytes = memory + offset;
		if (!config->writes)
			start_chunk(stream, offset);
	}
	*streamp = stream;
	return 0;
}

void stream_close(struct stream *stream)
{
	if (!stream)
		return;
	use_page_cache(stream);
	if (stream->has_ring)
		uring_close(&stream->ring);
	gpu_copier_close(&stream->copier);
	munmap(stream->memory, ALL_CHUNKS);
	free(stream);
}

/* Copies @len bytes between a chunk and the memory at @address, in the stream's direction. */
typedef int copy_fn(struct stream *stream, char *staged, uint64_t address, size_t len);

static int add(struct stream *stream, copy_fn *copy, uint64_t address, uint64_t size)
{
	struct stream_config *config = &stream->config;

	for (uint64_t len; size; address += len, size -= len) {
		struct chunk *chunk = chunk_at(stream, config->offset);
		uint64_t start = align_down(config->offset, CHUNK_SIZE);
		char *staged = chunk->bytes + (config->offset - start);
		int ret = finish_chunk(stream, chunk);

		len = min_u64(size, start + CHUNK_SIZE - config->offset);
		if (!ret)
			ret = copy(stream, staged, address, len);
		if (ret)
			return ret;
		stream->crc = crc32c(stream->crc, staged, len);
		config->offset += len;
		if (config->offset % CHUNK_SIZE && config->offset != config->size)
			continue;
		start_chunk(stream, config->writes ? start : start + stream->depth * CHUNK_SIZE);
		ret = config->progress(config->arg, config->offset);
		if (ret)
			return ret;
	}
	return 0;
}

static int copy_on_host(struct stream *stream, char *staged, uint64_t address, size_t len)
{
	char *bytes = (char *)(uintptr_t)address;

	if (stream->config.writes)
		memcpy(staged, bytes, len);
	else
		memcpy(bytes, staged, len);
	return 0;
}

static int add_in_pieces(struct stream *stream, copy_fn *copy, uint64_t address, uint64_t size)
{
	int ret = 0;

	for (uint64_t len; size && !ret; address += len, size -= len) {
		len = min_u64(size, PIECE_SIZE - address % PIECE_SIZE);
		ret = add(stream, copy, address, len);
	}
	return ret;
}

int stream_add(struct stream *stream, void *bytes, uint64_t size)
{
	return add_in_pieces(stream, copy_on_host, (uintptr_t)bytes, size);
}

static int copy_to_pool(struct stream *stream, char *staged, uint64_t offset, size_t len)
{
	return filler_copy(stream->config.filler, offset, staged, len);
}

int stream_add_to_pool(struct stream *stream, uint64_t offset, uint64_t size)
{
	return add_in_pieces(stream, copy_to_pool, offset, size);
}

/* Waits even after a failure, since the card may still use the memory. */
static int copy_on_card(struct stream *stream, char *staged, uint64_t address, size_t len)
{
	struct gpu_copier *copier = &stream->copier;
	int ret = stream->config.writes ? gpu_copier_download(copier, NULL, staged, address, len) :
					  gpu_copier_upload(copier, NULL, address, staged, len);
	int awaited = gpu_stream_await(copier->card, copier->stream);

	return ret ?: awaited;
}

int stream_add_on_card(struct stream *stream, struct gpu_card *card, uint64_t address,
		       uint64_t size)
{
	int ret = 0;

	if (stream->copier.card != card) {
		gpu_copier_close(&stream->copier);
		ret = gpu_copier_open(&stream->copier, card, !stream->config.writes);
	}
	return ret ?: add(stream, copy_on_card, address, size);
}

uint32_t stream_end_part(struct stream *stream)
{
	uint32_t crc = stream->crc;

	stream->crc = 0;
	return crc;
}

int stream_end_writing(struct stream *stream)
{
	int ret = 0;

	for (uint64_t i = 1; !ret && i <= DEPTH; i++)
		ret = finish_chunk(stream, chunk_at(stream, stream->config.size + i * CHUNK_SIZE));
	return ret;
}
