/* The cards as this process sees them. */
#include <stdlib.h>
#include <string.h>

#include "client/gpu/cards.h"
#include "client/gpu/import.h"

static int load_driver(struct client_gpus *gpus)
{
	struct gpu_driver *driver;
	int nr = gpu_driver_open(&driver);

	if (nr < 0)
		return nr;
	gpus->cards = calloc(nr ?: 1, sizeof(*gpus->cards));
	if (!gpus->cards) {
		gpu_driver_close(driver);
		return fail_nomem();
	}
	for (int ordinal = 0; ordinal < nr; ordinal++)
		pthread_mutex_init(&gpus->cards[ordinal].copier_lock, NULL);
	gpus->driver = driver;
	gpus->nr_cards = nr;
	return 0;
}

static struct client_gpus *gpus_of(struct stage_ctx *ctx)
{
	struct client_gpus *gpus;

	pthread_mutex_lock(&ctx->lock);
	if (!ctx->gpus && (ctx->gpus = calloc(1, sizeof(*gpus)))) {
		pthread_mutex_init(&ctx->gpus->lock, NULL);
		hash_init(&ctx->gpus->imports);
	}
	gpus = ctx->gpus;
	pthread_mutex_unlock(&ctx->lock);
	return gpus;
}

int gpus_lock(struct stage_ctx *ctx, struct client_gpus **gpusp)
{
	struct client_gpus *gpus = gpus_of(ctx);
	int ret;

	if (!gpus)
		return fail_nomem();
	pthread_mutex_lock(&gpus->lock);
	ret = gpus->driver ? 0 : load_driver(gpus);
	if (ret)
		pthread_mutex_unlock(&gpus->lock);
	*gpusp = gpus;
	return ret;
}

int gpus_find(const struct client_gpus *gpus, const uint8_t *uuid)
{
	stage_device_text text;

	for (int ordinal = 0; ordinal < gpus->nr_cards; ordinal++)
		if (!memcmp(gpu_driver_info(gpus->driver, ordinal)->uuid, uuid, STAGE_UUID_SIZE))
			return ordinal;
	stage_device_uuid_print(uuid, text);
	return fail(-ENODEV, "%s is not among the %d cards that it sees", text, gpus->nr_cards);
}

int gpus_check_ordinal(const struct client_gpus *gpus, int ordinal)
{
	if (ordinal >= 0 && ordinal < gpus->nr_cards)
		return 0;
	return fail(-ENODEV, "there is no card %d among the %d present", ordinal, gpus->nr_cards);
}

int gpus_open_card(struct client_gpus *gpus, int ordinal, struct client_card **cardp)
{
	int ret = gpus_check_ordinal(gpus, ordinal);

	if (ret)
		return ret;
	*cardp = &gpus->cards[ordinal];
	return (*cardp)->card ? 0 : gpu_card_open(gpus->driver, ordinal, &(*cardp)->card);
}

int ctx_open_card(struct stage_ctx *ctx, int ordinal, struct client_card **cardp)
{
	struct client_gpus *gpus;
	int ret = gpus_lock(ctx, &gpus);

	if (ret)
		return ret;
	ret = gpus_open_card(gpus, ordinal, cardp);
	pthread_mutex_unlock(&gpus->lock);
	return ret;
}

void ctx_free_gpus(struct stage_ctx *ctx)
{
	struct client_gpus *gpus = ctx->gpus;

	if (!gpus)
		return;
	worker_stop(gpus->reaper);
	imports_free(gpus);
	for (struct client_card *card = gpus->cards; card < gpus->cards + gpus->nr_cards; card++) {
		gpu_copier_close(&card->copier);
		gpu_card_close(card->card);
		pthread_mutex_destroy(&card->copier_lock);
	}
	gpu_driver_close(gpus->driver);
	pthread_mutex_destroy(&gpus->lock);
	free(gpus->cards);
	free(gpus);
	ctx->gpus = NULL;
}
