#pragma once

#include "server/gpu/gpu.h"

/* The first three are called without the lock. */
int gpus_init(struct server *server, const char *visible);
/* Waits for the copies in flight. All rings are stopped, and all maps removed. */
void gpus_stop(struct server *server);
void gpus_destroy(struct server *server);
/* Both return 0 once that has been done, -EINPROGRESS meanwhile, or an error. */
int gpus_discover(struct gpus *gpus);
int gpu_open(struct gpu *gpu);
/* After -EINPROGRESS. The opcode's resume() is called when there is news. Returns OP_HANDLED. */
int gpus_await(struct request *req);
