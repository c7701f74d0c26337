/* A build without the CUDA Toolkit has no driver to open, and so never has a card. */
#include "core/error.h"
#include "gpu/driver.h"

static int absent(void)
{
	return fail(-ENODEV, "this libstage was built without CUDA");
}

int gpu_driver_open(struct gpu_driver **driverp)
{
	return absent();
}

void gpu_driver_close(struct gpu_driver *driver)
{
}

const struct gpu_info *gpu_driver_info(const struct gpu_driver *driver, int ordinal)
{
	return NULL;
}

int gpu_card_open(struct gpu_driver *driver, int ordinal, struct gpu_card **cardp)
{
	return absent();
}

void gpu_card_close(struct gpu_card *card)
{
}

bool gpu_card_drain(struct gpu_card *card)
{
	return true;
}

int gpu_map_new(struct gpu_card *card, uint64_t size, struct gpu_mapping *mapping, int *fd)
{
	return absent();
}

int gpu_map_import(struct gpu_card *card, int fd, uint64_t size, struct gpu_mapping *mapping)
{
	return absent();
}

void gpu_unmap(struct gpu_card *card, const struct gpu_mapping *mapping)
{
}

int gpu_private_alloc(struct gpu_card *card, size_t size, void **memory)
{
	return absent();
}

void gpu_private_free(struct gpu_card *card, void *memory)
{
}

int gpu_pin(struct gpu_card *card, void *start, size_t size)
{
	return absent();
}

void gpu_unpin(struct gpu_card *card, void *start)
{
}

int gpu_pinned_alloc(struct gpu_card *card, size_t size, void **memory)
{
	return absent();
}

void gpu_pinned_free(struct gpu_card *card, void *memory)
{
}

int gpu_stream_new(struct gpu_card *card, struct CUstream_st **streamp)
{
	return absent();
}

void gpu_stream_free(struct gpu_card *card, struct CUstream_st *stream)
{
}

void gpu_stream_drain(struct gpu_card *card, struct CUstream_st *stream)
{
}

bool gpu_stream_is_captured(struct gpu_card *card, struct CUstream_st *stream)
{
	return false;
}

bool gpu_stream_is_blocking(struct gpu_card *card, struct CUstream_st *stream)
{
	return false;
}

int gpu_event_new(struct gpu_card *card, struct CUevent_st **eventp)
{
	return absent();
}

void gpu_event_free(struct gpu_card *card, struct CUevent_st *event)
{
}

int gpu_event_record(struct gpu_card *card, struct CUevent_st *event, struct CUstream_st *stream)
{
	return absent();
}

int gpu_event_wait(struct gpu_card *card, struct CUevent_st *event)
{
	return absent();
}

int gpu_copy(struct gpu_card *card, enum gpu_direction direction, uint64_t dst, uint64_t src,
	     size_t size, struct CUstream_st *stream)
{
	return absent();
}
