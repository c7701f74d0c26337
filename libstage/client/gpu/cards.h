/*
 * A context's own use of CUDA, which begins only when it reads or puts device memory. A process
 * that puts host memory, or reads to the host, never loads the driver.
 */
#ifndef CLIENT_GPU_CARDS_H
#define CLIENT_GPU_CARDS_H

#include "client/context.h"
#include "core/containers/hash.h"
#include "gpu/copier.h"
#include "threads/worker.h"

struct client_card {
	struct gpu_card *card; /* NULL until it is used */
	pthread_mutex_t copier_lock;
	struct gpu_copier copier;
};

struct client_gpus {
	pthread_mutex_t lock;
	struct gpu_driver *driver;
	struct client_card *cards; /* by this process's ordinal */
	int nr_cards;
	struct hash imports;
	struct worker *reaper; /* waits for the streams that released buffers were used on */
};

/* Loads the driver if need be. The caller unlocks gpus->lock, which it has only on success. */
int gpus_lock(struct stage_ctx *ctx, struct client_gpus **gpusp);
/* Under that lock. The first returns the ordinal, or -ENODEV. */
int gpus_find(const struct client_gpus *gpus, const uint8_t *uuid);
int gpus_check_ordinal(const struct client_gpus *gpus, int ordinal);
int gpus_open_card(struct client_gpus *gpus, int ordinal, struct client_card **cardp);
/* Both in one, without the lock. */
int ctx_open_card(struct stage_ctx *ctx, int ordinal, struct client_card **cardp);
void ctx_free_gpus(struct stage_ctx *ctx);
#endif
