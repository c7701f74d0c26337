/*
 * All that the library asks of CUDA, in terms that need no Toolkit.
 *
 * Any thread may make these calls, and finds its context and capture mode unchanged. They fail
 * with -ENODEV if there is no driver or card, -ENOMEM, or -EIO, and a message that names the call.
 */
#pragma once

#include <stage/device.h>

struct gpu_driver;
/* A card's primary context, which is the one that CUDA's runtime and PyTorch use. */
struct gpu_card;
/* CUDA's own handles. */
struct CUstream_st;
struct CUevent_st;

/* How often to look again at something of a card's that cannot be waited for. */
#define GPU_POLL_USEC 1000

struct gpu_info {
	uint8_t uuid[STAGE_UUID_SIZE];
	uint64_t memory;
	int numa_node;
};

/* Loads and initialises the driver, and returns how many cards it has. */
int gpu_driver_open(struct gpu_driver **driverp);
/* Takes NULL, as do the others that close or free. */
void gpu_driver_close(struct gpu_driver *driver);
const struct gpu_info *gpu_driver_info(const struct gpu_driver *driver, int ordinal);

int gpu_card_open(struct gpu_driver *driver, int ordinal, struct gpu_card **cardp);
void gpu_card_close(struct gpu_card *card);
/*
 * Waits for all of this process's work on the card. It is a last resort: during a capture it
 * invalidates that, and returns false without having waited.
 */
bool gpu_card_drain(struct gpu_card *card);

/* One allocation of device memory, as this process sees it. */
struct gpu_mapping {
	uint64_t address, size;
};

/* Rounds @size up. *@fd is for fd_close(), or -1 if the card cannot share its memory. */
int gpu_map_new(struct gpu_card *card, uint64_t size, struct gpu_mapping *mapping, int *fd);
int gpu_map_import(struct gpu_card *card, int fd, uint64_t size, struct gpu_mapping *mapping);
void gpu_unmap(struct gpu_card *card, const struct gpu_mapping *mapping);

/* Device memory for this process alone. */
int gpu_private_alloc(struct gpu_card *card, size_t size, void **memory);
void gpu_private_free(struct gpu_card *card, void *memory);

/* Memory that is pinned through one card serves every card. */
int gpu_pin(struct gpu_card *card, void *start, size_t size);
void gpu_unpin(struct gpu_card *card, void *start);
int gpu_pinned_alloc(struct gpu_card *card, size_t size, void **memory);
void gpu_pinned_free(struct gpu_card *card, void *memory);

/* The stream neither waits for the default stream nor holds it up. */
int gpu_stream_new(struct gpu_card *card, struct CUstream_st **streamp);
void gpu_stream_free(struct gpu_card *card, struct CUstream_st *stream);
/* May spin. Only for recovering from an error. */
void gpu_stream_drain(struct gpu_card *card, struct CUstream_st *stream);
/* Whether an event that was recorded on it now would be part of a capture, or invalidate one. */
bool gpu_stream_is_captured(struct gpu_card *card, struct CUstream_st *stream);
/* Whether the legacy default stream waits for it. */
bool gpu_stream_is_blocking(struct gpu_card *card, struct CUstream_st *stream);

/* Makes an event whose waiters sleep rather than spin. */
int gpu_event_new(struct gpu_card *card, struct CUevent_st **eventp);
void gpu_event_free(struct gpu_card *card, struct CUevent_st *event);
int gpu_event_record(struct gpu_card *card, struct CUevent_st *event, struct CUstream_st *stream);
int gpu_event_wait(struct gpu_card *card, struct CUevent_st *event);

enum gpu_direction {
	GPU_UPLOAD,
	GPU_DOWNLOAD,
	GPU_WITHIN,
};

/* Queues a copy. Addresses of both kinds are given as numbers. */
int gpu_copy(struct gpu_card *card, enum gpu_direction direction, uint64_t dst, uint64_t src,
	     size_t size, struct CUstream_st *stream);
