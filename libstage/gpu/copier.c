#include "gpu/copier.h"

#include <string.h>

#include "core/util.h"

#define HALF_SIZE (2 << 20)
/* Keeps each piece in the bounce buffer as aligned as a copy engine likes its source. */
#define PIECE_ALIGN 256

int gpu_lane_open(struct gpu_lane *lane, struct gpu_card *card)
{
	void *bounce = NULL;
	int ret;

	*lane = (struct gpu_lane){ card };
	ret = gpu_stream_new(card, &lane->stream);
	ret = ret ?: gpu_event_new(card, &lane->half_read[0]);
	ret = ret ?: gpu_event_new(card, &lane->half_read[1]);
	ret = ret ?: gpu_pinned_alloc(card, 2 * HALF_SIZE, &bounce);
	lane->bounce = bounce;
	if (ret)
		gpu_lane_close(lane);
	return ret;
}

void gpu_lane_close(struct gpu_lane *lane)
{
	gpu_pinned_free(lane->card, lane->bounce);
	gpu_event_free(lane->card, lane->half_read[0]);
	gpu_event_free(lane->card, lane->half_read[1]);
	gpu_stream_free(lane->card, lane->stream);
	*lane = (struct gpu_lane){ NULL };
}

static int switch_halves(struct gpu_lane *lane)
{
	int ret = gpu_event_record(lane->card, lane->half_read[lane->half], lane->stream);

	ret = ret ?: gpu_event_wait(lane->card, lane->half_read[!lane->half]);
	if (ret)
		return ret;
	lane->half = !lane->half;
	lane->filled = 0;
	return 0;
}

/* @size fits in a half. */
static int bounce_up(struct gpu_lane *lane, uint64_t dst, const char *src, size_t size)
{
	int ret = size > HALF_SIZE - lane->filled ? switch_halves(lane) : 0;
	char *piece = lane->bounce + lane->half * HALF_SIZE + lane->filled;

	if (ret)
		return ret;
	memcpy(piece, src, size);
	lane->filled += align_up(size, PIECE_ALIGN);
	return gpu_copy(lane->card, GPU_UPLOAD, dst, (uintptr_t)piece, size, lane->stream);
}

static int bounce_down(struct gpu_lane *lane, char *dst, uint64_t src, size_t size)
{
	int ret = gpu_copy(lane->card, GPU_DOWNLOAD, (uintptr_t)lane->bounce, src, size,
			   lane->stream);

	ret = ret ?: gpu_stream_await(lane->card, lane->stream);
	if (!ret)
		memcpy(dst, lane->bounce, size);
	return ret;
}

static int copy(struct gpu_lane *lane, struct gpu_pins *pins, enum gpu_direction direction,
		uint64_t dst, uint64_t src, size_t size)
{
	bool up = direction == GPU_UPLOAD;
	int ret = 0;

	for (size_t step; size && !ret; dst += step, src += step, size -= step) {
		char *host = (char *)(uintptr_t)(up ? src : dst);
		size_t pinned = pins ? gpu_pins_cover(pins, lane->card, host, size) : 0;

		step = pinned ?: min_u64(size, HALF_SIZE);
		if (pinned)
			ret = gpu_copy(lane->card, direction, dst, src, step, lane->stream);
		else if (up)
			ret = bounce_up(lane, dst, host, step);
		else
			ret = bounce_down(lane, host, src, step);
	}
	return ret;
}

int gpu_lane_upload(struct gpu_lane *lane, struct gpu_pins *pins, uint64_t dst, const char *src,
		    size_t size)
{
	return copy(lane, pins, GPU_UPLOAD, dst, (uintptr_t)src, size);
}

int gpu_lane_download(struct gpu_lane *lane, struct gpu_pins *pins, char *dst, uint64_t src,
		      size_t size)
{
	return copy(lane, pins, GPU_DOWNLOAD, (uintptr_t)dst, src, size);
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
