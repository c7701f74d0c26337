/* Handing out device memory. */
#include "server/conn/memory.h"
#include "server/conn/refs.h"
#include "server/gpu/job.h"
#include "server/gpu/memory.h"
#include "server/ring/complete.h"
#include "server/sched/lock.h"
#include <inttypes.h>

static int explain_shortage(struct gpu *gpu, uint64_t size)
{
	struct gpu_usage usage = gpu_pool_usage(&gpu->pool);

	add_fetch(&gpu->refusals, 1);
	return fail(-ENOMEM,
		    "GPU:%d cannot supply %" PRIu64 " bytes: the server has %" PRIu64
		    " of its %" PRIu64 ", and %" PRIu64 " of those are in use (%s)",
		    gpu->id, size, usage.reserved,
		    gpu_driver_info(gpu->gpus->driver, gpu->ordinal)->memory, usage.in_use,
		    stage_last_error());
}

int gpu_alloc(struct gpu *gpu, uint64_t size, struct buffer **bufferp)
{
	struct server *server = gpu->gpus->server;
	int ret = gpu_pool_alloc(&gpu->pool, size, bufferp);
	struct conn *conn;

	if (ret != -ENOSPC)
		return ret;
	server_lock(server);
	list_for_each(conn, &server->conns, link)
		refs_collect_released(conn);
	server_unlock(server);

	while ((ret = gpu_pool_alloc(&gpu->pool, size, bufferp)) == -ENOSPC) {
		ret = gpu_pool_grow(&gpu->pool, gpu->card, size,
				    add_fetch(&gpu->gpus->last_segment, 1));
		if (ret)
			return ret == -ENOMEM ? explain_shortage(gpu, size) : ret;
	}
	return ret;
}

struct allocation {
	struct gpu_job job;
	uint64_t size;
};

static void allocate(struct task *task)
{
	struct allocation *allocation = container_of(task, struct allocation, job.task);
	struct gpu_job *job = &allocation->job;
	struct server *server = job->gpu->gpus->server;
	struct buffer *buffer = NULL;
	int ret;

	outcome_set(&job->outcome, gpu_alloc(job->gpu, allocation->size, &buffer));
	server_lock(server);
	ret = job_end(job);
	if (job->req)
		request_finish_offloaded(job->req, ret ?: memory_grant(job->req, buffer));
	else if (buffer)
		buffer_unref(buffer);
	server_unlock(server);
	free(allocation);
}

int gpu_memory_request(struct request *req, uint64_t size)
{
	const struct named_map *named = req->handle->named;
	struct allocation *allocation;

	if (!named->gpu)
		return fail(-EINVAL, "map \"%s\" is not on a GPU", named->desc->map.name);
	allocation = calloc(1, sizeof(*allocation));
	if (!allocation)
		return fail_nomem();
	allocation->size = size;
	job_begin(&allocation->job, named->gpu, 0);
	request_offload(req, &allocation->job.req);
	worker_add(named->gpu->uploader, &allocation->job.task, allocate);
	return OP_HANDLED;
}

/* The cursor is the id of the next pool, and the CPU's is 0. */
bool gpus_stat_next(struct gpus *gpus, uint64_t *cursor, struct stage_pool_stats *stats)
{
	while (*cursor <= (uint64_t)gpus->nr_cards) {
		struct gpu *gpu = &gpus->cards[(*cursor)++ - 1];
		struct gpu_usage usage = gpu_pool_usage(&gpu->pool);

		if (gpu->state != GPU_READY)
			continue;
		*stats = (struct stage_pool_stats){
			.id = gpu->id + 1,
			.limit = gpu_driver_info(gpus->driver, gpu->ordinal)->memory,
			.in_use = usage.in_use,
			.peak = usage.peak,
			.resident = usage.reserved,
			.buffers = usage.buffers,
			.refusals = load_relaxed(&gpu->refusals),
		};
		return true;
	}
	return false;
}
