/* The engine's callbacks for a GPU map, which add the copies to those of any other map. */
#include "server/op/tuple.h"
#include "server/batch/read.h"
#include "server/gpu/download.h"
#include "server/gpu/job.h"
#include "server/gpu/segments.h"
#include "server/gpu/upload.h"
#include "server/ring/complete.h"
#include "server/value.h"

static int check_imported(struct request *req, const struct map_entry *entry)
{
	if ((req->read_flags & (STAGE_SQE_IMPORT_FIRST | STAGE_SQE_TO_HOST)) !=
	    STAGE_SQE_IMPORT_FIRST)
		return 0;
	for_each_bit(field, req->map.fields & ~map_missing(entry, req->map.fields)) {
		uint32_t segment = to_value(entry->values[field])->record.segment;

		if (segment && !segment_is_imported(req->ring->conn, segment)) {
			req->cqe.value = segment;
			return fail(-EREMOTE, "segment %u has not been imported", segment);
		}
	}
	return 0;
}

static int deliver(struct map *map, struct map_request *read, const struct map_entry *entry)
{
	struct request *req = to_request(read);
	int ret;

	if (req->read_flags & STAGE_SQE_TO_HOST)
		return download_deliver(req, entry);
	ret = check_imported(req, entry);
	req->cqe.flags |= STAGE_CQE_DEVICE;
	return ret ?: tuple_ops.deliver(map, read, entry);
}

static void complete(struct map *map, struct map_request *map_req, int res)
{
	struct request *req = to_request(map_req);
	const struct gpu_job *ending = to_named(map)->gpu->gpus->ending;
	bool put = map_req->op == MAP_PUT;

	/* A read that ends with an upload was parked for it. */
	if (!put && ending && req->state == REQUEST_PARKED)
		job_count_wait(ending, to_named(map), req->parked_at);
	if (put && !res && req->cqe.opcode != STAGE_OP_PUT_BATCH && !req->is_late) {
		upload_start(req);
	} else if (!put && !res && req->read_flags & STAGE_SQE_TO_HOST) {
		download_start(req);
	} else if (res == -EREMOTE) {
		if (is_batch_read(map_req))
			batch_abandon(req);
		request_finish(req, res);
	} else {
		tuple_ops.complete(map, map_req, res);
	}
}

static void drop(struct map *map, struct map_value *value)
{
	tuple_ops.drop(map, value);
}

static int gather(struct map *map, struct map_request *read, const struct map_entry *entry)
{
	int ret = check_imported(to_request(read), entry);

	return ret ?: tuple_ops.gather(map, read, entry);
}

const struct map_ops gpu_tuple_ops = { deliver, complete, drop, gather };
