#pragma once

#include "server/gpu/gpu.h"

/* For the uploader, without the lock. */
int gpu_alloc(struct gpu *gpu, uint64_t size, struct buffer **bufferp);
/* Has the uploader allocate a buffer on the card of the request's map, and grant it. */
int gpu_memory_request(struct request *req, uint64_t size);
/* Fills what is a GPU's own. False past the last card that is open. */
bool gpus_stat_next(struct gpus *gpus, uint64_t *cursor, struct stage_pool_stats *stats);
