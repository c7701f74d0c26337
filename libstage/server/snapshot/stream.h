/*
 * Moving scattered memory to or from consecutive bytes of a file, with their checksum.
 *
 * The bytes pass through a few chunks of the stream's own, which are aligned in the file as tensors
 * are not. So a large file can bypass the page cache, where it would take as much new memory again
 * as the maps do. That needs an io_uring, which keeps the disk busy with the other chunks while one
 * is copied. All else goes by plain calls through the page cache.
 */
#pragma once

#include "gpu/copier.h"
#include "server/snapshot/fill.h"

struct stream;

/* Called whenever more bytes are done, with the offset up to which all are. An error ends it. */
typedef int stream_progress_fn(void *arg, uint64_t done);

struct stream_config {
	int fd;
	bool writes;
	int io;		 /* as for loop_new() */
	uint64_t offset; /* where the first part starts; a write puts zeros before it */
	uint64_t size;	 /* of the whole file */
	stream_progress_fn *progress;
	void *arg;
	struct filler *filler; /* of a stream that reads */
};

int stream_open(const struct stream_config *config, struct stream **streamp);
/* Leaves the file fit for plain calls. Takes NULL. */
void stream_close(struct stream *stream);

/* Has finished with @bytes when it returns. */
int stream_add(struct stream *stream, void *bytes, uint64_t size);
/* The same for a stream that reads, and a place in its filler's run. */
int stream_add_to_pool(struct stream *stream, uint64_t offset, uint64_t size);
/* The same for memory on a GPU. */
int stream_add_on_card(struct stream *stream, struct gpu_card *card, uint64_t address,
		       uint64_t size);
/* The checksum of all that was added since the last call. */
uint32_t stream_end_part(struct stream *stream);
/* Once all of the file has been added, waits until it is written. */
int stream_end_writing(struct stream *stream);
