/* Handing out device memory. */
#include "server/conn/memory.h"
#include "server/conn/refs.h"
#include "server/gpu/job.h"
#include "server/gpu/memory.h"
#include "server/ring/complete.h"
#include "server/sched/lock.h"
#include <inttypes.h>
#include <unistd.h>

/* The pool does not grow while more than this is pending, and more than twice what is needed. */
#define MAX_PENDING (16 << 20)
/* How long pending releases are waited for if none ends. Their streams may be stuck. */
#define PATIENCE (5 * STAGE_SEC)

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

/* Finds the buffers that a client has released behind a stream. */
static void find_pending(struct conn *conn, uint64_t scan)
{
	struct buffer *buffer;

	if (!conn->mem || (!conn_is_embedded(conn) && !conn->exports.count))
		return;
	for (uint64_t ref = 0; (buffer = id_table_next(&conn->refs, &ref));)
		if (buffer_segment(buffer) &&
		    load_relaxed(&conn->mem->links[ref]) == STAGE_LINK_PENDING)
			gpu_buffer_note_pending(buffer, scan);
}

/* Returns how many of the card's bytes are still pending. */
static uint64_t collect_releases(struct gpu *gpu)
{
	struct server *server = gpu->gpus->server;
	struct conn *conn;

	server_lock(server);
	/* Twice, since a reference that is released but not collected hides a pending one. */
	for (int round = 0; round < 2; round++) {
		uint64_t scan = ++gpu->gpus->last_scan;

		list_for_each(conn, &server->conns, link)
			find_pending(conn, scan);
		list_for_each(conn, &server->conns, link)
			refs_collect_released(conn);
	}
	server_unlock(server);
	return gpu_pool_usage(&gpu->pool).pending;
}

/* As gpu_pool_alloc(), but waits while more than @tolerated bytes are pending. */
static int alloc_after_releases(struct gpu *gpu, uint64_t size, uint64_t tolerated,
				struct buffer **bufferp)
{
	uint64_t before = UINT64_MAX, deadline = 0;

	for (;;) {
		uint64_t pending = collect_releases(gpu);
		int ret = gpu_pool_alloc(&gpu->pool, size, bufferp);

		if (ret != -ENOSPC || pending <= tolerated)
			return ret;
		if (pending < before)
			deadline = clock_now() + PATIENCE;
		if (clock_now() >= deadline || load_relaxed(&gpu->gpus->stopped))
			return ret;
		before = pending;
		usleep(GPU_POLL_USEC);
	}
}

static int alloc_or_grow(struct gpu *gpu, uint64_t size, uint64_t tolerated,
			 struct buffer **bufferp)
{
	int ret = alloc_after_releases(gpu, size, tolerated, bufferp);

	while (ret == -ENOSPC) {
		ret = gpu_pool_grow(&gpu->pool, gpu->card, size,
				    add_fetch(&gpu->gpus->last_segment, 1));
		if (ret)
			return ret;
		ret = gpu_pool_alloc(&gpu->pool, size, bufferp);
	}
	return ret;
}

int gpu_alloc(struct gpu *gpu, uint64_t size, struct buffer **bufferp)
{
	int ret = gpu_pool_alloc(&gpu->pool, size, bufferp);

	if (ret != -ENOSPC)
		return ret;
	ret = alloc_or_grow(gpu, size, max_u64(2 * size, MAX_PENDING), bufferp);
	if (ret != -ENOMEM)
		return ret;
	/* The card is full, so every pending release is worth waiting for. */
	ret = alloc_or_grow(gpu, size, 0, bufferp);
	return ret == -ENOMEM ? explain_shortage(gpu, size) : ret;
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
			.copied = load_relaxed(&gpu->up.copied) + load_relaxed(&gpu->down.copied),
			.bounced =
				load_relaxed(&gpu->up.bounced) + load_relaxed(&gpu->down.bounced),
		};
		return true;
	}
	return false;
}
