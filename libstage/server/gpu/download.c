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
#include "io/undo.h"
#include "server/batch/read.h"
#include "server/conn/memory.h"
#include "server/gpu/download.h"
#include "server/gpu/job.h"
#include "server/op/tuple.h"
#include "server/ring/complete.h"
#include "server/ring/undo.h"
#include "server/sched/lock.h"
#include "server/value.h"

/* What the read gives of one key. */
struct part {
	struct part *next;
	uint64_t token;		/* of a lease */
	struct receipt receipt; /* of a pop */
	bool is_popped;
	uint64_t missing;
	struct map_request popped;
	unsigned int nr;
	struct piece {
		struct buffer *source, *target;
		uint64_t address, size;
	} pieces[];
};

struct download {
	struct gpu_job job;
	struct named_map *named;
	struct part *parts, **last;
	uint64_t largest; /* of the pieces */
};

/* Drops the references in a reply that the client will never see. */
static void take_back_reply(struct request *req, const struct download *download)
{
	if (opcode_reads_batch(req->cqe.opcode))
		batch_drop_refs(req->ring->conn, req->spilled_args, req->cqe.arg_len);
	reply_drop_refs(req->ring->conn, &req->cqe, req->spilled_args);
	error_set("cannot copy key %" PRId64 " of map \"%s\" to the host: %s",
		  download->parts->receipt.key, download->named->desc->map.name,
		  stage_last_error());
}

/* Copies the values that a pop takes. They get their buffers and charges from hold_popped(). */
static int copy_popped(struct server *server, struct part *part, const struct map_entry *entry,
		       uint64_t fields)
{
	struct map_value **last = &part->popped.values;

	part->is_popped = true;
	part->missing = map_missing(entry, fields);
	part->popped.fields = fields & ~part->missing;
	for_each_bit(field, part->popped.fields) {
		const struct value *value = to_value(entry->values[field]);
		struct value *copy = value_new(server, value->record_size, value->head.nbytes);

		if (!copy)
			return fail_nomem();
		memcpy(&copy->record, &value->record, value->record_size);
		part->popped.bytes += value->head.nbytes;
		*last = &copy->head;
		last = &copy->head.next;
	}
	return 0;
}

/* Comes after the reply, in which a buffer with another reference would have counted as shared. */
static void hold_popped(struct server *server, struct part *part, const struct map_entry *entry)
{
	for (struct map_value *head = part->popped.values; head; head = head->next) {
		struct value *copy = to_value(head);
		const struct value *value = to_value(entry->values[copy->record.field]);

		copy->buffer = value->buffer;
		if (copy->buffer)
			buffer_ref(copy->buffer);
		copy->charge = value->charge;
		pool_charge_anyway(&server->pool, copy->charge);
	}
}

static void part_free(struct server *server, struct part *part)
{
	for (unsigned int i = 0; i < part->nr; i++) {
		buffer_unref(part->pieces[i].source);
		buffer_unref(part->pieces[i].target);
	}
	put_drop_values(server, &part->popped);
	free(part);
}

static void undo_part(struct named_map *named, struct part *part, bool given_up)
{
	struct map_lease *lease = map_find_lease(&named->map, part->token);

	if (lease && given_up)
		map_undo_lease(lease);
	else if (lease)
		map_nack(lease);
	if (part->is_popped)
		return_values(named->server, &part->receipt, part->missing, &part->popped);
	part->popped.values = NULL;
}

static void finish(struct download *download)
{
	struct named_map *named = download->named;
	struct request *req = download->job.req;
	bool given_up = req && req->cqe.res == -ECANCELED;
	bool pops = download->parts->is_popped;
	int ret = job_end(&download->job);
	struct part *part;

	if (given_up)
		ret = -ECANCELED;
	job_count_wait(&download->job, named, 0);
	if (req && ret)
		take_back_reply(req, download);
	if (req)
		request_filled(req, ret);
	while ((part = download->parts)) {
		download->parts = part->next;
		if (ret || !req)
			undo_part(named, part, given_up);
		part_free(named->server, part);
	}
	named->nr_returning -= pops;
	named_map_unref(named);
	free(download);
}

static void copy_down(struct task *task)
{
	struct download *download = container_of(task, struct download, job.task);
	struct gpu_job *job = &download->job;
	struct gpu *gpu = job->gpu;
	struct server *server = gpu->gpus->server;
	int ret = 0;

	for (const struct part *part = download->parts; part; part = part->next)
		for (const struct piece *piece = part->pieces;
		     !ret && piece < part->pieces + part->nr; piece++)
			ret = gpu_copier_download(&gpu->down, job_pins(job, piece->size),
						  server->pool.shm.base + piece->target->offset,
						  piece->address, piece->size);
	outcome_set(&job->outcome, ret);
	outcome_set(&job->outcome, gpu_stream_await(gpu->card, gpu->down.stream));
	server_lock(server);
	finish(download);
	server_unlock(server);
}

void download_start(struct request *req)
{
	struct download *download = req->download;

	download->named->refs++;
	/* The copy may yet fail, or be given up. */
	download->named->nr_returning += download->parts->is_popped;
	job_begin(&download->job, download->named->gpu, download->largest);
	if (is_batch_read(&req->map))
		batch_reply(req);
	else
		req->cqe.key = req->map.key;
	/* A ring can end between two slices of a batch's delivery. */
	if (req->ring->stopped)
		request_finish(req, 0);
	else
		request_finish_unfilled(req, &download->job.req);
	worker_add(download->job.gpu->downloader, &download->job.task, copy_down);
}

/* Makes a value like @value, but with a new buffer in the pool, and a piece to fill that. */
static int add_piece(struct server *server, struct part *part, const struct value *value,
		     struct map_value **copyp)
{
	struct piece *piece = &part->pieces[part->nr];
	size_t size = value_size(value->record_size);
	struct value *cpu_copy = malloc(size);
	int ret;

	if (!cpu_copy)
		return fail_nomem();
	*piece = (struct piece){ value->buffer, NULL, value->record.offset, value->record.nbytes };
	ret = memory_alloc(server, piece->size, &piece->target);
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
	part->nr++;
	*copyp = &cpu_copy->head;
	return 0;
}

/* Shows the reader the key as it will be in the pool. */
static int deliver_cpu_copy(struct request *req, struct part *part, const struct map_entry *entry)
{
	struct stand_ins stand_ins;
	struct map_value *const *values = values_of(req, entry, &stand_ins);
	struct map_value *copies[STAGE_MAX_FIELDS];
	int ret = 0;

	for_each_bit(field, req->map.fields) {
		copies[field] = values[field];
		if (!ret && to_value(values[field])->record.segment)
			ret = add_piece(req->ring->server, part, to_value(values[field]),
					&copies[field]);
	}
	if (!ret)
		ret = tuple_deliver_aside(req, entry, copies);
	for_each_bit(field, req->map.fields)
		if (copies[field] != values[field])
			free(to_value(copies[field]));
	return ret;
}

static int add_part(struct request *req, struct download *download, const struct map_entry *entry)
{
	const struct map_request *read = &req->map;
	struct server *server = req->ring->server;
	struct part *part =
		calloc(1, sizeof(*part) + count_bits(read->fields) * sizeof(struct piece));
	int ret = 0;

	if (!part)
		return fail_nomem();
	part->token = read->op == MAP_LEASE || read->op == MAP_LEASE_MANY ? read->token : 0;
	part->receipt.key = (int64_t)entry->by_key.key;
	if (read->op == MAP_POP || read->op == MAP_POP_MANY) {
		part->receipt = receipt_for(req, entry);
		ret = copy_popped(server, part, entry, read->fields);
	}
	if (!ret)
		ret = deliver_cpu_copy(req, part, entry);
	if (ret) {
		part_free(server, part);
		return ret;
	}
	hold_popped(server, part, entry);
	for (unsigned int i = 0; i < part->nr; i++)
		download->largest = max_u64(download->largest, part->pieces[i].size);
	*download->last = part;
	download->last = &part->next;
	return 0;
}

int download_deliver(struct request *req, const struct map_entry *entry)
{
	struct download *download;
	int ret;

	if (req->download)
		return add_part(req, req->download, entry);
	download = malloc(sizeof(*download));
	if (!download)
		return fail_nomem();
	*download = (struct download){ .named = req->handle->named, .last = &download->parts };
	ret = add_part(req, download, entry);
	if (ret)
		free(download);
	else
		req->download = download;
	return ret;
}
