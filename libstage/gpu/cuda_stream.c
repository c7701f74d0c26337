/* Streams, events and copies. */
#include "gpu/cuda_calls.h"

bool gpu_card_drain(struct gpu_card *card)
{
	return card_call_quietly(card, CtxSynchronize) != CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

int gpu_stream_new(struct gpu_card *card, CUstream *streamp)
{
	return card_call(card, StreamCreate, streamp, CU_STREAM_NON_BLOCKING);
}

void gpu_stream_free(struct gpu_card *card, CUstream stream)
{
	if (stream)
		card_call_quietly(card, StreamDestroy, stream);
}

void gpu_stream_drain(struct gpu_card *card, CUstream stream)
{
	card_call_quietly(card, StreamSynchronize, stream);
}

bool gpu_stream_is_captured(struct gpu_card *card, CUstream stream)
{
	CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
	CUresult result = card_call_quietly(card, StreamIsCapturing, stream, &status);

	/* The error is the legacy stream's answer while a blocking stream is being captured. */
	if (result != CUDA_SUCCESS)
		return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
	return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool gpu_stream_is_blocking(struct gpu_card *card, CUstream stream)
{
	unsigned int flags = 0;

	return card_call_quietly(card, StreamGetFlags, stream, &flags) == CUDA_SUCCESS &&
	       !(flags & CU_STREAM_NON_BLOCKING);
}

int gpu_event_new(struct gpu_card *card, CUevent *eventp)
{
	return card_call(card, EventCreate, eventp,
			 CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);
}

void gpu_event_free(struct gpu_card *card, CUevent event)
{
	if (event)
		card_call_quietly(card, EventDestroy, event);
}

int gpu_event_record(struct gpu_card *card, CUevent event, CUstream stream)
{
	return card_call(card, EventRecord, event, stream);
}

int gpu_event_wait(struct gpu_card *card, CUevent event)
{
	return card_call(card, EventSynchronize, event);
}

int gpu_copy(struct gpu_card *card, enum gpu_direction direction, uint64_t dst, uint64_t src,
	     size_t size, CUstream stream)
{
	if (direction == GPU_UPLOAD)
		return card_call(card, MemcpyHtoDAsync, dst, (void *)(uintptr_t)src, size, stream);
	if (direction == GPU_DOWNLOAD)
		return card_call(card, MemcpyDtoHAsync, (void *)(uintptr_t)dst, src, size, stream);
	return card_call(card, MemcpyDtoDAsync, dst, src, size, stream);
}
