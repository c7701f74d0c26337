#pragma once

#include "client/context.h"

/* For a map's record; 0 unless @device is cuda:N. */
uint64_t ordinal_tag_of(const char *device);
/* After -EXDEV: names that card to the server in @resolved, or says why that cannot be done. */
int resolve_ordinal(struct stage_ctx *ctx, const struct stage_map_desc *desc,
		    stage_device_text resolved);
