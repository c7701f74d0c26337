/* Naming a card to the server, which may number the cards otherwise than this process does. */
#include "client/gpu/ordinal.h"

#include <stdio.h>
#include <string.h>

#include "client/gpu/cards.h"
#include "gpu/ordinal.h"

uint64_t ordinal_tag_of(const char *device)
{
	struct stage_device_spec spec;

	/* The server reports a bad string. */
	if (stage_device_spec_parse(device, &spec) || spec.by != STAGE_DEVICE_BY_ORDINAL)
		return 0;
	return gpu_ordinal_tag(gpu_numbering(), spec.cuda_ordinal);
}

static int find_uuid(struct stage_ctx *ctx, struct stage_device_spec *spec)
{
	struct client_gpus *gpus;
	int ret = gpus_lock(ctx, &gpus);

	if (ret)
		return ret;
	ret = gpus_check_ordinal(gpus, spec->cuda_ordinal);
	if (!ret)
		memcpy(spec->uuid, gpu_driver_info(gpus->driver, spec->cuda_ordinal)->uuid,
		       sizeof(spec->uuid));
	pthread_mutex_unlock(&gpus->lock);
	spec->by = STAGE_DEVICE_BY_UUID;
	return ret;
}

static int fail_with_devices(struct stage_ctx *ctx, const char *device)
{
	struct stage_device_stats stats = { sizeof(stats) };
	char text[STAGE_MAX_MESSAGE + 1];
	uint64_t cursor = 0;

	snprintf(text, sizeof(text),
		 "\"%s\" is no card of this process: %s; the devices are:", device,
		 stage_last_error());
	for (int i = 0; stage_next_device(ctx, &cursor, &stats) > 0; i++)
		snprintf(text + strlen(text), sizeof(text) - strlen(text), "%s %s", i ? "," : "",
			 stats.name);
	return fail(-ENODEV, "%s", text);
}

int resolve_ordinal(struct stage_ctx *ctx, const struct stage_map_desc *desc,
		    stage_device_text resolved)
{
	struct stage_device_spec spec;
	int ret = stage_device_spec_parse(desc->device, &spec) ?: find_uuid(ctx, &spec);

	if (ret != -ENODEV)
		return ret ?: stage_device_spec_print(&spec, resolved);
	if (!(desc->flags & STAGE_MAP_SOFT_PLACEMENT))
		return fail_with_devices(ctx, desc->device);
	snprintf(resolved, sizeof(stage_device_text), "cuda");
	return 0;
}
