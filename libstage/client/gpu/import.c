/* Mapping the server's device memory, a segment at a time, for as long as the context lasts. */
#include <stdlib.h>

#include "client/gpu/cards.h"
#include "client/gpu/import.h"
#include "core/record.h"

struct import {
	struct hash_node by_id;
	struct gpu_card *card;
	struct gpu_mapping mapping;
	struct device_place place;
};

static int explain_unreachable(int err)
{
	if (err == -ECONNRESET)
		return err;
	return fail(err,
		    "this process cannot map the server's device memory, though it could read with "
		    "STAGE_TO_HOST: %s",
		    stage_last_error());
}

/* Returns the ordinal. */
static int open_by_uuid(struct client_gpus *gpus, const uint8_t *uuid, struct client_card **cardp)
{
	int ordinal = gpus_find(gpus, uuid);

	return ordinal < 0 ? ordinal : gpus_open_card(gpus, ordinal, cardp) ?: ordinal;
}

static int map_segment(struct stage_ctx *ctx, struct client_gpus *gpus, uint32_t id,
		       struct import *import)
{
	struct stage_segment_record record;
	struct client_card *card = NULL;
	int fd = ctx->transport->get_segment(ctx, id, &record), ordinal, ret;

	if (fd < 0)
		return fd;
	ordinal = open_by_uuid(gpus, record.uuid, &card);
	ret = ordinal < 0 ? ordinal : gpu_map_import(card->card, fd, record.size, &import->mapping);
	fd_close(fd);
	if (ret)
		return ret;
	import->card = card->card;
	import->place = (struct device_place){
		(char *)(uintptr_t)(import->mapping.address - record.address), ordinal
	};
	ret = ctx->transport->confirm_segment(ctx, id);
	if (ret)
		gpu_unmap(import->card, &import->mapping);
	return ret;
}

static int find_or_import(struct stage_ctx *ctx, struct client_gpus *gpus, uint32_t id,
			  struct device_place *place)
{
	struct hash_node *node = hash_find(&gpus->imports, id);
	struct import *import;
	int ret;

	if (node) {
		*place = container_of(node, struct import, by_id)->place;
		return 0;
	}
	import = calloc(1, sizeof(*import));
	ret = import ? map_segment(ctx, gpus, id, import) : fail_nomem();
	if (ret) {
		free(import);
		return ret;
	}
	hash_add(&gpus->imports, &import->by_id, id);
	*place = import->place;
	return 0;
}

int segment_locate(struct stage_ctx *ctx, uint32_t segment, int server_ordinal,
		   struct device_place *place)
{
	struct client_gpus *gpus;
	int ret;

	*place = (struct device_place){ NULL, server_ordinal };
	if (ctx_is_embedded(ctx))
		return 0;
	ret = gpus_lock(ctx, &gpus);
	if (!ret) {
		ret = find_or_import(ctx, gpus, segment, place);
		pthread_mutex_unlock(&gpus->lock);
	}
	return ret ? explain_unreachable(ret) : 0;
}

static void free_import(struct hash_node *node, void *imports)
{
	struct import *import = container_of(node, struct import, by_id);

	hash_del(imports, node);
	gpu_unmap(import->card, &import->mapping);
	free(import);
}

void imports_free(struct client_gpus *gpus)
{
	hash_walk(&gpus->imports, free_import, &gpus->imports);
	hash_destroy(&gpus->imports);
}

int map_check_reachable(struct stage_map *map)
{
	struct client_gpus *gpus;
	struct client_card *card;
	int ret;

	if (ctx_is_embedded(map->ctx))
		return 0;
	ret = gpus_lock(map->ctx, &gpus);
	if (!ret) {
		ret = open_by_uuid(gpus, map->record->map.uuid, &card);
		pthread_mutex_unlock(&gpus->lock);
	}
	return ret < 0 ? explain_unreachable(ret) : 0;
}

int records_import(struct stage_ctx *ctx, const struct stage_tensor_record *record, unsigned int nr)
{
	struct device_place place;
	int ret = 0;

	for (; nr && !ret; nr--, record = record_next(record))
		ret = record->segment ? segment_locate(ctx, record->segment, 0, &place) : 0;
	return ret;
}

void tensors_locate(struct stage_ctx *ctx, const struct stage_tensor_record *record,
		    struct stage_tensor *tensors, unsigned int nr)
{
	for (struct stage_tensor *tensor = tensors; nr;
	     nr--, tensor++, record = record_next(record)) {
		struct device_place place;

		if (!record->segment)
			continue;
		segment_locate(ctx, record->segment, (int)record->cuda_ordinal, &place);
		tensor->data = (char *)((uintptr_t)place.origin + record->offset);
		tensor->device_type = STAGE_ON_CUDA;
		tensor->device_id = place.ordinal;
		tensor->stream = STAGE_NO_STREAM;
		if (tensor->buf)
			buf_place(tensor->buf, record->offset, &place);
	}
}
