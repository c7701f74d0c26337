/*
 * Reads of a GPU map that want their tensors in CPU memory.
 *
 * Such a read is answered like any other, with buffers that are not filled yet. Its completion
 * waits in its ring's backlog until they are, so that the end of a stream cannot pass its data.
 * A pop's values leave the map at once, so it keeps copies of them, to put back if it fails or is
 * given up.
 */
#include <inttypes.h>
#include <string.h>

#include "core/record.h"
#include "server/conn/memory.h"
#include "server/gpu/download.h"
#include "server/gpu/job.h"
#include "server/op/opdef.h"
#include "server/ring/complete.h"
#include "server/ring/undo.h"
#include "server/sched/lock.h"
#include "server/value.h"

struct download {
	struct gpu_job job;
	struct named_map *named;
	uint64_t token;		/* of a lease */
	struct receipt receipt; /* of a pop */
	struct map_request popped;
	unsigned int nr;
	struct piece {
		struct buffer *source, *target;
		uint64_t address, size;
	} pieces[];
};

/* Drops the references in a reply that the client will never see. */
static void take_back_reply(struct request *req, const struct download *download)
{
	const char *args = req->spilled_args;
	const struct stage_tensor_record *record =
		(const void *)(args + (download->token ? sizeof(struct stage_lease_record) : 0));

	for (unsigned int i = 0; i < req->cqe.nr_tensors; i++, record = record_next(record))
		ref_drop(req->ring->conn, record->ref);
	error_set("cannot copy key %" PRId64 " of map \"%s\" to the host: %s",
		  (int64_t)req->cqe.key, download->named->desc->map.name, stage_last_error());
}

static void free_popped(struct download *download)
{
	for (struct map_value *head; (head = download->popped.values);) {
		download->popped.values = head->next;
		value_free(download->named->server, to_value(head));
	}
}

/* Copies the values that a pop takes. They get their buffers and charges from hold_popped(). */
static int copy_popped(struct download *download, const struct map_entry *entry, uint64_t fields)
{
	struct map_value **last = &download->popped.values;

	download->popped.fields = fields;
	for_each_bit(field, fields) {
		const struct value *value = to_value(entry->values[field]);
		struct value *copy =
			value_new(download->named->server, value->record_size, value->head.nbytes);

		if (!copy)
			return fail_nomem();
		memcpy(&copy->record, &value->record, value->record_size);
		download->popped.bytes += value->head.nbytes;
		*last = &copy->head;
		last = &copy->head.next;
	}
	return 0;
}

/* Comes after the reply, in which a buffer with another reference would have counted as shared. */
static void hold_popped(struct download *download, const struct map_entry *entry)
{
	for (struct map_value *head = download->popped.values; head; head = head->next) {
		struct value *copy = to_value(head);
		struct value *value = to_value(entry->values[copy->record.field]);

		copy->buffer = value->buffer;
		if (copy->buffer)
			buffer_ref(copy->buffer);
		copy->charge = value->charge;
		value->charge = 0;
	}
}

static void finish(struct download *download)
{
	struct map_lease *lease = map_find_lease(&download->named->map, download->token);
	struct request *req = download->job.req;
	bool given_up = req && req->cqe.res == -ECANCELED;
	int ret = job_end(&download->job);

	if (given_up)
		ret = -ECANCELED;
	for (unsigned int i = 0; i < download->nr; i++) {
		buffer_unref(download->pieces[i].source);
		buffer_unref(download->pieces[i].target);
	}
	job_count_wait(&download->job, download->named, 0);
	if (req && ret)
		take_back_reply(req, download);
	if (req)
		request_filled(req, ret);
	if (lease && given_up)
		map_undo_lease(lease);
	else if (lease && (ret || !req))
		map_nack(lease);
	if (download->popped.values && (ret || !req))
		undo_values(download->named->server, &download->receipt, &download->popped);
	else
		free_popped(download);
	named_map_unref(download->named);
	free(download);
}

static void copy_down(struct task *task)
{
	struct download *download = container_of(task, struct download, job.task);
	struct gpu_job *job = &download->job;
	struct gpu *gpu = job->gpu;
	struct server *server = gpu->gpus->server;
	int ret = 0;

	for (unsigned int i = 0; !ret && i < download->nr; i++) {
		const struct piece *piece = &download->pieces[i];

		ret = gpu_copier_download(&gpu->down, job_pins(job, piece->size),
					  server->pool.shm.base + piece->target->offset,
					  piece->address, piece->size);
	}
	outcome_set(&job->outcome, ret);
	outcome_set(&job->outcome, gpu_stream_await(gpu->card, gpu->down.stream));
	server_lock(server);
	finish(download);
	server_unlock(server);
}

void download_start(struct request *req)
{
	struct download *download = req->download;
	uint64_t largest = 0;

	for (unsigned int i = 0; i < download->nr; i++)
		largest = max_u64(largest, download->pieces[i].size);
	download->named->refs++;
	job_begin(&download->job, download->named->gpu, largest);
	req->cqe.key = req->map.key;
	request_finish_unfilled(req, &download->job.req);
	worker_add(download->job.gpu->downloader, &download->job.task, copy_down);
}

/* Makes a value like @value, but with a new buffer in the pool, and a piece to fill that. */
static int add_piece(struct download *download, const struct value *value, struct map_value **copyp)
{
	struct piece *piece = &download->pieces[download->nr];
	size_t size = offsetof(struct value, record) + value->record_size;
	struct value *cpu_copy = malloc(size);
	int ret;

	if (!cpu_copy)
		return fail_nomem();
	*piece = (struct piece){ value->buffer, NULL, value->record.offset, value->record.nbytes };
	ret = memory_alloc(download->named->server, piece->size, &piece->target);
	if (ret) {
		free(cpu_copy);
		return ret;
	}
	memcpy(cpu_copy, value, size);
	cpu_copy->buffer = piece->target;
	cpu_copy->record.offset = piece->target->offset;
	cpu_copy->record.segment = 0;
	cpu_copy->record.cuda_ordinal = 0;
	buffer_ref(piece->source);
	download->nr++;
	*copyp = &cpu_copy->head;
	return 0;
}

/* @cpu_copy is room for an entry, which is to show the reader the key as it will be in the pool. */
static int deliver_cpu_copy(struct request *req, struct download *download,
			    const struct map_entry *entry, struct map_entry *cpu_copy)
{
	int ret = 0;

	memcpy(cpu_copy, entry, download->named->map.entry_size);
	for_each_bit(field, req->map.fields) {
		const struct value *value = to_value(entry->values[field]);

		if (!ret && value->record.segment)
			ret = add_piece(download, value, &cpu_copy->values[field]);
	}
	ret = ret ?: tuple_deliver_aside(req, cpu_copy);
	for_each_bit(field, req->map.fields)
		if (cpu_copy->values[field] != entry->values[field])
			free(to_value(cpu_copy->values[field]));
	for (unsigned int i = 0; ret && i < download->nr; i++) {
		buffer_unref(download->pieces[i].source);
		buffer_unref(download->pieces[i].target);
	}
	return ret;
}

int download_deliver(struct request *req, const struct map_entry *entry)
{
	struct named_map *named = req->handle->named;
	struct download *download =
		calloc(1, sizeof(*download) + count_bits(req->map.fields) * sizeof(struct piece));
	struct map_entry *cpu_copy = malloc(named->map.entry_size);
	int ret = 0;

	if (!download || !cpu_copy) {
		free(download);
		free(cpu_copy);
		return fail_nomem();
	}
	download->named = named;
	download->token = req->map.op == MAP_LEASE ? req->map.token : 0;
	download->receipt = receipt_of(named, req->map.key, entry->by_rank.rank);
	if (req->map.op == MAP_POP)
		ret = copy_popped(download, entry, req->map.fields);
	if (!ret)
		ret = deliver_cpu_copy(req, download, entry, cpu_copy);
	free(cpu_copy);
	if (ret) {
		free_popped(download);
		free(download);
		return ret;
	}
	hold_popped(download, entry);
	req->download = download;
	return 0;
}
