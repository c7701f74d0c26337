/* A handle on a map. */
#pragma once

#include <stage/batch.h>
#include <stage/pipeline.h>

#include "client/context.h"
#include "core/description.h"

struct stage_map {
	struct stage_ctx *ctx;
	struct conn *conn;     /* if the server is in this process, and the map is on the CPU */
	struct posted *posted; /* NULL unless its puts are */
	uint32_t id;
	bool on_gpu;
	bool needs_receipts;  /* a stamp says too little of its pops; always so for a view */
	uint16_t close_flags; /* of its close's SQE */
	uint8_t group; /* as in an SQE; if it is set, this is one of another handle's @views */
	struct stage_map *views; /* one for each group, and then one for the dead keys */
	uint64_t all_fields;
	struct list link;
	/* The live description, as it came and as the caller sees it. */
	const struct description *record;
	struct stage_map_desc desc;
	struct stage_field fields[];
};

/* stage_size(), for a map with groups or for the dead handle. */
int64_t view_size(struct stage_map *view);

static inline const char *map_name(const struct stage_map *map)
{
	return map->record->map.name;
}
