/* Handing out device memory, and the segments through which other processes see it. */
#include <inttypes.h>
#include <string.h>

#include "server/gpu/gpu.h"
#include "server/op/opdef.h"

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

int op_gpu_alloc(struct request *req, uint64_t size)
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

struct export
{
	struct hash_node by_id;
	struct gpu_segment *segment;
	bool imported;
};

static struct export *find_export(const struct conn *conn, uint32_t id)
{
	struct hash_node *node = hash_find(&conn->exports, id);

	return node ? container_of(node, struct export, by_id) : NULL;
}

static int hold_segment(struct conn *conn, uint32_t id, struct gpu_segment **segmentp)
{
	struct gpus *gpus = conn->server->gpus;
	struct export *export = find_export(conn, id);

	if (export) {
		*segmentp = export->segment;
		return 0;
	}
	export = calloc(1, sizeof(*export));
	if (!export)
		return fail_nomem();
	for (int card = 0; !export->segment && card < gpus->nr_cards; card++)
		export->segment = gpu_segment_hold(&gpus->cards[card].pool, id);
	if (!export->segment) {
		free(export);
		return fail(-ENOENT, "there is no segment %u", id);
	}
	hash_add(&conn->exports, &export->by_id, id);
	*segmentp = export->segment;
	return 0;
}

int segment_export(struct conn *conn, uint32_t id, struct stage_segment_record *record, int *fd)
{
	struct gpu_segment *segment;
	const struct gpu *gpu;
	int ret;

	server_lock(conn->server);
	ret = hold_segment(conn, id, &segment);
	server_unlock(conn->server);
	if (ret)
		return ret;
	gpu = container_of(segment->pool, struct gpu, pool);
	if (segment->fd < 0)
		return fail(-ENODEV, "GPU:%d cannot share memory between processes", gpu->id);
	record->address = segment->mapping.address;
	record->size = segment->mapping.size;
	memcpy(record->uuid, gpu_driver_info(gpu->gpus->driver, gpu->ordinal)->uuid,
	       sizeof(record->uuid));
	*fd = segment->fd;
	return 0;
}

int segment_confirm(struct conn *conn, uint32_t id)
{
	struct export *export;

	server_lock(conn->server);
	export = find_export(conn, id);
	if (export)
		export->imported = true;
	server_unlock(conn->server);
	return export ? 0 : fail(-ENOENT, "segment %u was not asked for", id);
}

bool segment_is_imported(const struct conn *conn, uint32_t id)
{
	const struct export *export = find_export(conn, id);

	return export && export->imported;
}

static void forget(struct hash_node *node, void *exports)
{
	struct export *export = container_of(node, struct export, by_id);

	hash_del(exports, node);
	gpu_segment_unhold(export->segment);
	free(export);
}

void segments_forget(struct conn *conn)
{
	hash_walk(&conn->exports, forget, &conn->exports);
	hash_destroy(&conn->exports);
}

/* The cursor is the id of the next pool, and the host's is 0. */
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
