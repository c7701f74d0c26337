#pragma once

#include "client/buf.h"
#include "client/map.h"

struct client_gpus;

/* Where this process finds device memory that the server knows by another address. */
struct device_place {
	char *origin; /* as in struct stage_buf */
	int ordinal;
};

/* Imports the segment if it is new. An embedded client needs no import. */
int segment_locate(struct stage_ctx *ctx, uint32_t segment, int server_ordinal,
		   struct device_place *place);
void imports_free(struct client_gpus *gpus);
/* Refuses a read of a GPU map whose result this process could not map. */
int map_check_reachable(struct stage_map *map);
/* Imports all that these records need, after which tensors_locate() cannot fail. */
int records_import(struct stage_ctx *ctx, const struct stage_tensor_record *record,
		   unsigned int nr);
/* Corrects tensors, and their buffers, that were made as if the records were the CPU pool's. */
void tensors_locate(struct stage_ctx *ctx, const struct stage_tensor_record *record,
		    struct stage_tensor *tensors, unsigned int nr);

static inline void buf_place(struct stage_buf *buf, uint64_t address,
			     const struct device_place *place)
{
	buf->origin = place->origin;
	buf->data = (char *)((uintptr_t)place->origin + address);
	buf->on_device = true;
	buf->ordinal = place->ordinal;
}
