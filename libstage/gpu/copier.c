#include "gpu/copier.h"

#include <string.h>

#include "core/util.h"
#include "io/barrier.h"

#define HALF_SIZE (2 << 20)
/* The alignment of each piece in the bounce buffer, which suits the card's copy engine. */
#define PIECE_ALIGN 256

static int add_bounce_buffer(struct gpu_copier *copier)
{
	int ret = gpu_event_new(copier->card, &copier->half_read[0]);

	ret = ret ?: gpu_event_new(copier->card, &copier->half_read[1]);
	return ret ?: gpu_pinned_alloc(copier->card, 2 * HALF_SIZE, (void **)&copier->bounce);
}

int gpu_copier_open(struct gpu_copier *copier, struct gpu_card *card, bool uploads)
{
	int ret;

	*copier = (struct gpu_copier){ card };
	ret = gpu_stream_new(card, &copier->stream);
	if (!ret && uploads)
		ret = add_bounce_buffer(copier);
	if (ret)
		gpu_copier_close(copier);
	return ret;
}

void gpu_copier_close(struct gpu_copier *copier)
{
	gpu_pinned_free(copier->card, copier->bounce);
	gpu_event_free(copier->card, copier->half_read[0]);
	gpu_event_free(copier->card, copier->half_read[1]);
	gpu_stream_free(copier->card, copier->stream);
	*copier = (struct gpu_copier){ NULL };
}

static int switch_halves(struct gpu_copier *copier)
{
	int ret = gpu_event_record(copier->card, copier->half_read[copier->half], copier->stream);

	ret = ret ?: gpu_event_wait(copier->card, copier->half_read[!copier->half]);
	if (ret)
		return ret;
	copier->half = !copier->half;
	copier->filled = 0;
	return 0;
}

/* @size is at most half of the bounce buffer. */
static int bounce_up(struct gpu_copier *copier, uint64_t dst, const char *src, size_t size)
{
	int ret = size > HALF_SIZE - copier->filled ? switch_halves(copier) : 0;
	char *piece = copier->bounce + copier->half * HALF_SIZE + copier->filled;

	if (ret)
		return ret;
	memcpy(piece, src, size);
	copier->filled += align_up(size, PIECE_ALIGN);
	return gpu_copy(copier->card, GPU_UPLOAD, dst, (uintptr_t)piece, size, copier->stream);
}

static void count(struct gpu_copier *copier, size_t size, bool pinned)
{
	add_fetch(&copier->copied, size);
	if (!pinned)
		add_fetch(&copier->bounced, size);
}

int gpu_copier_upload(struct gpu_copier *copier, struct gpu_pins *pins, uint64_t dst,
		      const char *src, size_t size)
{
	for (size_t step; size; dst += step, src += step, size -= step) {
		char *host = (char *)src;
		size_t pinned = pins ? gpu_pins_cover(pins, copier->card, &host, size) : 0;
		int ret;

		step = pinned ?: min_u64(size, HALF_SIZE);
		if (pinned)
			ret = gpu_copy(copier->card, GPU_UPLOAD, dst, (uintptr_t)host, step,
				       copier->stream);
		else
			ret = bounce_up(copier, dst, src, step);
		if (ret)
			return ret;
		count(copier, step, pinned);
	}
	return 0;
}

int gpu_copier_download(struct gpu_copier *copier, struct gpu_pins *pins, char *dst, uint64_t src,
			size_t size)
{
	for (size_t step; size; dst += step, src += step, size -= step) {
		char *host = dst;
		size_t pinned = pins ? gpu_pins_cover(pins, copier->card, &host, size) : 0;
		int ret;

		step = pinned ?: size;
		ret = gpu_copy(copier->card, GPU_DOWNLOAD, (uintptr_t)host, src, step,
			       copier->stream);
		if (ret)
			return ret;
		count(copier, step, pinned);
	}
	return 0;
}

int gpu_mark(struct gpu_card *card, struct CUstream_st *stream, struct CUevent_st **markp)
{
	struct CUevent_st *mark = NULL;
	int ret = gpu_event_new(card, &mark);

	ret = ret ?: gpu_event_record(card, mark, stream);
	if (ret) {
		gpu_event_free(card, mark);
		gpu_stream_drain(card, stream);
		return ret;
	}
	*markp = mark;
	return 0;
}

int gpu_mark_await(struct gpu_card *card, struct CUstream_st *stream, struct CUevent_st *mark)
{
	int ret = gpu_event_wait(card, mark);

	if (ret)
		gpu_stream_drain(card, stream);
	gpu_event_free(card, mark);
	return ret;
}

int gpu_stream_await(struct gpu_card *card, struct CUstream_st *stream)
{
	struct CUevent_st *mark;
	int ret = gpu_mark(card, stream, &mark);

	return ret ?: gpu_mark_await(card, stream, mark);
}
