/* Finding the server's GPUs, opening each at its first use, and closing them. */
#include <string.h>

#include "gpu/ordinal.h"
#include "server/devices.h"
#include "server/gpu/cards.h"
#include "server/gpu/job.h"
#include "server/gpu/upload.h"
#include "server/op/opdef.h"
#include "server/sched/lock.h"

/* GPU maps count their lease tokens from here, so that none equals one of another map. */
#define FIRST_TOKEN BIT(62)

int gpus_await(struct request *req)
{
	list_add_tail(&req->ring->server->gpus->waiters, &req->by_devices);
	return OP_HANDLED;
}

static void resume_waiters(struct gpus *gpus)
{
	struct request *req;
	struct list waiters;

	list_init(&waiters);
	list_add_tail(&gpus->waiters, &waiters);
	list_del(&gpus->waiters);
	while ((req = list_first(&waiters, struct request, by_devices))) {
		list_del(&req->by_devices);
		gpus->server->op_defs[req->cqe.opcode].resume(req);
	}
}

static int add_card(struct gpus *gpus, int id)
{
	struct gpu *gpu = &gpus->cards[id];
	int ordinal = stage_gpu_ids_lookup(gpus->ids, id);
	int ret =
		devices_add_gpu(gpus->server, id, ordinal, gpu_driver_info(gpus->driver, ordinal));

	if (ret)
		return ret;
	*gpu = (struct gpu){ gpus, id, ordinal };
	gpu_pool_init(&gpu->pool);
	gpus->nr_cards++;
	return 0;
}

static int add_cards(struct gpus *gpus, int nr_present)
{
	int nr = stage_gpu_ids_fill(gpus->ids, gpus->visible, nr_present), ret = 0;

	if (nr <= 0)
		return nr;
	gpus->cards = calloc(nr, sizeof(*gpus->cards));
	if (!gpus->cards)
		return fail_nomem();
	for (int id = 0; !ret && id < nr; id++)
		ret = add_card(gpus, id);
	return ret;
}

/* Runs once. A failure, such as a missing driver, is kept for the server's life. */
static void discover(struct task *task)
{
	struct gpus *gpus = container_of(task, struct gpus, discovery);
	int ret = gpu_driver_open(&gpus->driver);

	server_lock(gpus->server);
	outcome_set(&gpus->outcome, ret < 0 ? ret : add_cards(gpus, ret));
	gpus->state = GPU_READY;
	resume_waiters(gpus);
	server_unlock(gpus->server);
}

int gpus_discover(struct gpus *gpus)
{
	int ret;

	if (gpus->state != GPU_UNTRIED)
		return gpus->state == GPU_READY ? 0 : -EINPROGRESS;
	ret = worker_start(&gpus->control, "stage-gpu");
	if (ret)
		return ret;
	/* Read the environment now, when the driver is about to read it too. */
	gpus->numbering = gpu_numbering();
	gpus->state = GPU_PENDING;
	worker_add(gpus->control, &gpus->discovery, discover);
	return -EINPROGRESS;
}

static void stop_workers(struct gpu *gpu)
{
	/* The uploader stops first, since it gives work to the waiter. */
	worker_stop(gpu->uploader);
	worker_stop(gpu->waiter);
	worker_stop(gpu->downloader);
	gpu->uploader = NULL;
	gpu->waiter = NULL;
	gpu->downloader = NULL;
	gpu_copier_close(&gpu->up);
	gpu_copier_close(&gpu->down);
}

static int start_card(struct gpu *gpu)
{
	int ret = gpu_card_open(gpu->gpus->driver, gpu->ordinal, &gpu->card);

	ret = ret ?: gpu_copier_open(&gpu->up, gpu->card, true);
	ret = ret ?: gpu_copier_open(&gpu->down, gpu->card, false);
	ret = ret ?: worker_start(&gpu->uploader, "stage-gpu-up");
	ret = ret ?: worker_start(&gpu->waiter, "stage-gpu-wait");
	ret = ret ?: worker_start(&gpu->downloader, "stage-gpu-down");
	if (!ret)
		return 0;
	stop_workers(gpu);
	gpu_card_close(gpu->card);
	gpu->card = NULL;
	return fail(ret, "cannot open GPU:%d: %s", gpu->id, stage_last_error());
}

static void open_card(struct task *task)
{
	struct gpu *gpu = container_of(task, struct gpu, opening);
	struct gpus *gpus = gpu->gpus;
	int ret = start_card(gpu);

	server_lock(gpus->server);
	outcome_set(&gpu->outcome, ret);
	gpu->state = ret ? GPU_FAILED : GPU_READY;
	resume_waiters(gpus);
	/* Another process may have had the card, or all its memory, so a later open tries again. */
	if (ret)
		gpu->state = GPU_UNTRIED;
	outcome_clear(&gpu->outcome);
	server_unlock(gpus->server);
}

int gpu_open(struct gpu *gpu)
{
	server_assert_locked(gpu->gpus->server);
	if (gpu->state == GPU_UNTRIED) {
		gpu->state = GPU_PENDING;
		worker_add(gpu->gpus->control, &gpu->opening, open_card);
	}
	return gpu->state == GPU_PENDING ? -EINPROGRESS : outcome_get(&gpu->outcome);
}

/* A list that names cards is checked against the machine at once. */
static int take_visible(struct gpus *gpus, const char *visible)
{
	if (!*visible) {
		outcome_set(&gpus->outcome, fail(-ENODEV, "the visible-device list is empty"));
		gpus->state = GPU_READY;
		return 0;
	}
	gpus->visible = strdup(visible);
	if (!gpus->visible)
		return fail_nomem();
	if (gpus_discover(gpus) != -EINPROGRESS)
		return -ENOMEM;
	worker_stop(gpus->control);
	gpus->control = NULL;
	return outcome_get(&gpus->outcome) ?: worker_start(&gpus->control, "stage-gpu");
}

int gpus_init(struct server *server, const char *visible)
{
	struct gpus *gpus = calloc(1, sizeof(*gpus));

	if (!gpus)
		return fail_nomem();
	gpus->server = server;
	gpus->env = server->env;
	gpus->env.ops = &gpu_tuple_ops;
	gpus->upload_returned = upload_returned;
	gpus->env.last_token += FIRST_TOKEN;
	list_init(&gpus->waiters);
	gpu_pins_init(&gpus->pins, &server->pool);
	server->gpus = gpus;
	return stage_gpu_ids_new(&gpus->ids) ?: visible ? take_visible(gpus, visible) : 0;
}

void gpus_stop(struct server *server)
{
	struct gpus *gpus = server->gpus;

	if (!gpus)
		return;
	server_lock(server);
	store_relaxed(&gpus->stopped, true);
	server_unlock(server);
	worker_stop(gpus->control);
	for (int id = 0; id < gpus->nr_cards; id++)
		stop_workers(&gpus->cards[id]);
	gpu_pins_destroy(&gpus->pins);
	for (int id = 0; id < gpus->nr_cards; id++)
		gpu_pool_trim(&gpus->cards[id].pool, gpus->cards[id].card);
}

void gpus_destroy(struct server *server)
{
	struct gpus *gpus = server->gpus;

	if (!gpus)
		return;
	for (int id = 0; id < gpus->nr_cards; id++) {
		gpu_pool_destroy(&gpus->cards[id].pool, gpus->cards[id].card);
		gpu_card_close(gpus->cards[id].card);
	}
	gpu_driver_close(gpus->driver);
	stage_gpu_ids_free(gpus->ids);
	outcome_clear(&gpus->outcome);
	free(gpus->cards);
	free(gpus->visible);
	free(gpus);
}
