/*
 * Moving scattered memory to or from consecutive bytes of a file, with their checksum. Several
 * requests are in flight on an io_uring, or else they are plain calls.
 *
 * A write goes straight from the memory. A read goes through a buffer, from which it is written to
 * the pool's file: that spares each new page a fault and its zeroing, which cost more than the
 * copy.
 */
#pragma once

#include "gpu/copier.h"
#include "mem/pool.h"

struct stream;

/* Called whenever more bytes are done, with the offset up to which all are. An error ends it. */
typedef int stream_progress_fn(void *arg, uint64_t done);

struct stream_config {
	int fd;
	bool writes;
	int io; /* as for loop_new() */
	uint64_t offset;
	stream_progress_fn *progress;
	void *arg;
	const struct pool *pool; /* of a stream that reads */
};

int stream_open(const struct stream_config *config, struct stream **streamp);
/* Waits until the kernel no longer uses any memory that was added. Takes NULL. */
void stream_close(struct stream *stream);

int stream_add(struct stream *stream, void *bytes, uint64_t size);
/* The same for memory on a GPU, which goes through a buffer on the host. */
int stream_add_on_card(struct stream *stream, struct gpu_card *card, uint64_t address,
		       uint64_t size);
/* Waits for all that was added since the last call, and gives its checksum. */
int stream_end_part(struct stream *stream, uint32_t *crc);
