/* The segments through which other processes see device memory. */
#include "server/gpu/segments.h"
#include "server/gpu/gpu.h"
#include "server/sched/lock.h"
#include <string.h>

struct segment_export {
	struct hash_node by_id;
	struct gpu_segment *segment;
	bool imported;
};

static struct segment_export *find_export(const struct conn *conn, uint32_t id)
{
	struct hash_node *node = hash_find(&conn->exports, id);

	return node ? container_of(node, struct segment_export, by_id) : NULL;
}

static int hold_segment(struct conn *conn, uint32_t id, struct gpu_segment **segmentp)
{
	struct gpus *gpus = conn->server->gpus;
	struct segment_export *export = find_export(conn, id);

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
	struct segment_export *export;

	server_lock(conn->server);
	export = find_export(conn, id);
	if (export)
		export->imported = true;
	server_unlock(conn->server);
	return export ? 0 : fail(-ENOENT, "segment %u was not asked for", id);
}

bool segment_is_imported(const struct conn *conn, uint32_t id)
{
	const struct segment_export *export = find_export(conn, id);

	server_assert_locked(conn->server);
	return export && export->imported;
}

static void forget(struct hash_node *node, void *exports)
{
	struct segment_export *export = container_of(node, struct segment_export, by_id);

	hash_del(exports, node);
	gpu_segment_unhold(export->segment);
	free(export);
}

void segments_forget(struct conn *conn)
{
	server_assert_locked(conn->server);
	hash_walk(&conn->exports, forget, &conn->exports);
	hash_destroy(&conn->exports);
}
