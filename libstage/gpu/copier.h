/*
 * A stream that copies between the host and a card, for one thread.
 *
 * The driver would make an upload of pageable memory synchronous, so what is not pinned goes
 * through a pinned bounce buffer. One half of that is filled while the card reads the other. A
 * download's thread waits anyway, so the driver is left to bounce those, in one call.
 */
#pragma once

#include "gpu/pins.h"

/* All zeros is a closed copier. */
struct gpu_copier {
	struct gpu_card *card;
	struct CUstream_st *stream;
	char *bounce;
	struct CUevent_st *half_read[2];
	unsigned int half; /* of the bounce buffer: the one being filled */
	size_t filled;
	uint64_t copied, bounced; /* bytes; any thread may read them */
};

/* Only a copier for @uploads has the bounce buffer. */
int gpu_copier_open(struct gpu_copier *copier, struct gpu_card *card, bool uploads);
void gpu_copier_close(struct gpu_copier *copier);

/*
 * Both queue a copy. With NULL @pins all of it is bounced. Even after a failure, the
 * card may use the memory until a later mark has been awaited.
 */
int gpu_copier_upload(struct gpu_copier *copier, struct gpu_pins *pins, uint64_t dst,
		      const char *src, size_t size);
int gpu_copier_download(struct gpu_copier *copier, struct gpu_pins *pins, char *dst, uint64_t src,
			size_t size);

/*
 * A mark is an event behind all work queued on @stream. Any thread may await it, once. That work no
 * longer runs once either call has failed, or the wait has returned.
 */
int gpu_mark(struct gpu_card *card, struct CUstream_st *stream, struct CUevent_st **markp);
int gpu_mark_await(struct gpu_card *card, struct CUstream_st *stream, struct CUevent_st *mark);
/* Sets a mark and awaits it. */
int gpu_stream_await(struct gpu_card *card, struct CUstream_st *stream);
