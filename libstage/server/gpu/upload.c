/*
 * Puts in a GPU map. An upload holds all that it needs, since its values can be cleared, its map
 * removed and its producer killed at any moment. Every put takes the same path, even with nothing
 * to copy, which is what keeps keys in the order of their admission.
 */
#include <inttypes.h>
#include <string.h>

#include "core/record.h"
#include "server/gpu/job.h"
#include "server/gpu/memory.h"
#include "server/gpu/upload.h"
#include "server/ring/complete.h"
#include "server/sched/lock.h"
#include "server/value.h"

struct piece {
	struct value *value; /* only while the copy has its entry */
	struct buffer *source, *target;
	const char *bytes;
	uint64_t size;
};

/* Followed by copies of the payloads that were inline. */
struct upload {
	struct gpu_job job;
	struct map_copy copy;
	struct named_map *named;
	int64_t key;
	bool returned; /* its values are not in the map, and stay until it is done */
	upload_done_fn *done;
	void *owner;
	struct CUevent_st *mark;
	unsigned int nr;
	struct piece pieces[];
};

static struct upload *upload_of(const struct map_request *put)
{
	return container_of(put->copy, struct upload, copy);
}

/* Strings stay in CPU memory, since no kernel could use their offsets and bytes. */
static bool must_move(const struct value *value)
{
	return value->record.dtype != STAGE_STRING && !value->record.segment;
}

int upload_prepare(struct named_map *named, struct map_request *put)
{
	size_t nr = 0, inline_bytes = 0;
	struct upload *upload;

	for (struct map_value *head = put->values; head; head = head->next) {
		nr++;
		inline_bytes +=
			to_value(head)->buffer || to_value(head)->record.ref ? 0 : head->nbytes;
	}
	upload = malloc(sizeof(*upload) + nr * sizeof(struct piece) + inline_bytes);
	if (!upload)
		return fail_nomem();
	*upload = (struct upload){ .named = named };
	for (struct map_value *head = put->values; head; head = head->next)
		if (must_move(to_value(head)))
			upload->pieces[upload->nr++] = (struct piece){ to_value(head) };
	put->copy = &upload->copy;
	map_env_tick(named->map.env, server_now(named->server));
	return 0;
}

void upload_abandon(struct map_request *put)
{
	free(upload_of(put));
}

/* A smaller record still goes back to the recycler, which only needs blocks to be large enough. */
static void move_value(struct value *value, struct buffer *target, const struct named_map *named)
{
	if (named->quota)
		quota_uncharge(named->server, value);
	if (value->buffer)
		buffer_unref(value->buffer);
	value->buffer = target;
	value->record_size = record_head_size(value->record.ndim);
	value->record.offset = target->offset;
	value->record.segment = buffer_segment(target)->id;
	value->record.cuda_ordinal = named->gpu->ordinal;
	if (named->quota)
		quota_charge(named->server, named->quota, value);
}

static void finish(struct upload *upload)
{
	struct named_map *named = upload->named;
	int ret = job_end(&upload->job);

	for (struct piece *piece = upload->pieces; piece < upload->pieces + upload->nr; piece++) {
		if (piece->source)
			buffer_unref(piece->source);
		if (!ret && (upload->returned || upload->copy.entry))
			move_value(piece->value, piece->target, named);
		else if (piece->target)
			buffer_unref(piece->target);
	}
	if (ret)
		error_set("put of key %" PRId64 " in map \"%s\" was undone: %s", upload->key,
			  named->desc->map.name, stage_last_error());
	upload->done(upload->owner, ret);
	if (!upload->returned) {
		named->gpu->gpus->ending = &upload->job;
		map_copy_done(&named->map, &upload->copy, !ret);
		named->gpu->gpus->ending = NULL;
	}
	named_map_unref(named);
	free(upload);
}

static void await_end(struct task *task)
{
	struct upload *upload = container_of(task, struct upload, job.task);
	struct gpu *gpu = upload->job.gpu;

	if (upload->mark)
		outcome_set(&upload->job.outcome,
			    gpu_mark_await(gpu->card, gpu->up.stream, upload->mark));
	server_lock(gpu->gpus->server);
	finish(upload);
	server_unlock(gpu->gpus->server);
}

static void queue_copies(struct task *task)
{
	struct upload *upload = container_of(task, struct upload, job.task);
	struct piece *pieces = upload->pieces;
	struct gpu_job *job = &upload->job;
	struct gpu *gpu = job->gpu;
	int ret = load_relaxed(&gpu->gpus->stopped) ? fail(-EIO, "the server is ending") : 0;

	for (unsigned int i = 0; !ret && i < upload->nr; i++)
		ret = gpu_alloc(gpu, pieces[i].size, &pieces[i].target);
	if (!ret && upload->nr) {
		for (unsigned int i = 0; !ret && i < upload->nr; i++)
			ret = gpu_copier_upload(&gpu->up, job_pins(job, pieces[i].size),
						pieces[i].target->offset, pieces[i].bytes,
						pieces[i].size);
		outcome_set(&job->outcome, ret);
		/* Mark even after a failure, since the copies before it are running. */
		ret = gpu_mark(gpu->card, gpu->up.stream, &upload->mark);
	}
	outcome_set(&job->outcome, ret);
	worker_add(gpu->waiter, task, await_end);
}

/* Returns the size of the largest. */
static uint64_t hold_sources(struct upload *upload, const struct pool *pool)
{
	char *room = (char *)&upload->pieces[upload->nr];
	uint64_t largest = 0;

	for (unsigned int i = 0; i < upload->nr; i++) {
		struct piece *piece = &upload->pieces[i];
		const struct stage_tensor_record *record = &piece->value->record;

		piece->size = record->nbytes;
		piece->source = piece->value->buffer;
		largest = max_u64(largest, piece->size);
		if (piece->source) {
			buffer_ref(piece->source);
			piece->bytes = pool->shm.base + record->offset;
		} else {
			piece->bytes = memcpy(room, record_payload(record), piece->size);
			room += piece->size;
		}
	}
	return largest;
}

void upload_start_for(struct map_request *put, upload_done_fn *done, void *owner)
{
	struct upload *upload = upload_of(put);
	struct named_map *named = upload->named;

	named->refs++;
	upload->key = put->key;
	upload->done = done;
	upload->owner = owner;
	job_begin(&upload->job, named->gpu, hold_sources(upload, &named->server->pool));
	worker_add(named->gpu->uploader, &upload->job.task, queue_copies);
}

static void finish_request(void *job, int res)
{
	struct request *req = ((struct gpu_job *)job)->req;

	if (!req)
		return;
	req->cqe.flags = res ? STAGE_CQE_UNDONE : 0;
	request_finish_offloaded(req, res);
}

void upload_start(struct request *req)
{
	struct gpu_job *job = &upload_of(&req->map)->job;

	req->cqe.key = req->map.key;
	request_offload(req, &job->req);
	upload_start_for(&req->map, finish_request, job);
}

void upload_start_offloaded(struct map_request *put, struct request *req)
{
	struct gpu_job *job = &upload_of(put)->job;

	job->req = req;
	if (req)
		req->job_slot = &job->req;
	upload_start_for(put, finish_request, job);
}

bool upload_returned(struct named_map *named, struct map_request *put, upload_done_fn *done,
		     void *owner)
{
	bool begins;

	if (named->server->stopping || upload_prepare(named, put))
		return false;
	begins = upload_of(put)->nr;
	upload_of(put)->returned = true;
	if (begins)
		upload_start_for(put, done, owner);
	else
		upload_abandon(put);
	put->copy = NULL;
	return begins;
}
