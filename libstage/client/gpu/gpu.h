/*
 * A context's own use of CUDA, which begins only when it reads or puts device memory. A process
 * that puts host memory, or reads to the host, never loads the driver.
 */
#ifndef CLIENT_GPU_GPU_H
#define CLIENT_GPU_GPU_H

#include "client/buf.h"
#include "client/map.h"
#include "core/containers/hash.h"
#include "gpu/copier.h"
#include "threads/worker.h"

/* Where this process finds device memory that the server knows by another address. */
struct device_place {
	char *origin; /* as in struct stage_buf */
	int ordinal;
};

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

/* gpu_cards.c */
/* Loads the driver if need be. The caller unlocks gpus->lock, which it has only on success. */
int gpus_lock(struct stage_ctx *ctx, struct client_gpus **gpusp);
/* Under that lock. The first returns the ordinal, or -ENODEV. */
int gpus_find(const struct client_gpus *gpus, const uint8_t *uuid);
int gpus_open_card(struct client_gpus *gpus, int ordinal, struct client_card **cardp);
/* Both in one, without the lock. */
int ctx_open_card(struct stage_ctx *ctx, int ordinal, struct client_card **cardp);
void ctx_free_gpus(struct stage_ctx *ctx);
/* For a map's record; 0 unless @device is cuda:N. */
uint64_t ordinal_tag_of(const char *device);
/* After -EXDEV: names that card to the server in @resolved, or says why that cannot be done. */
int resolve_ordinal(struct stage_ctx *ctx, const struct stage_map_desc *desc,
		    stage_device_text resolved);

/* gpu_import.c */
/* Imports the segment if it is new. The host's ordinals and addresses are the server's. */
int segment_locate(struct stage_ctx *ctx, uint32_t segment, int server_ordinal,
		   struct device_place *place);
void imports_free(struct client_gpus *gpus);
/* Refuses a read of a GPU map whose result this process could not map. */
int map_check_reachable(struct stage_map *map);
/* Imports all that these records need, after which tensors_locate() cannot fail. */
int records_import(struct stage_ctx *ctx, const struct stage_tensor_record *record,
		   unsigned int nr);
/* Corrects tensors, and their buffers, that were made as if the records were the host pool's. */
void tensors_locate(struct stage_ctx *ctx, const struct stage_tensor_record *record,
		    struct stage_tensor *tensors, unsigned int nr);

/* gpu_release.c: the last release of a buffer that has streams. */
void buf_release_after_streams(struct stage_buf *buf);

/* gpu_put.c: prep_put() for tensors of which some are in device memory. */
int prep_device_put(struct stage_sqe *sqe, struct stage_map *map, const int64_t *key,
		    const struct stage_tensor *tensors, unsigned int nr,
		    const struct stage_opts *opts);

static inline void buf_place(struct stage_buf *buf, uint64_t address,
			     const struct device_place *place)
{
	buf->origin = place->origin;
	buf->data = (char *)((uintptr_t)place->origin + address);
	buf->on_device = true;
	buf->ordinal = place->ordinal;
}

#endif
