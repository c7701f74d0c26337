/*
 * Writing what was captured. Payloads that touch or overlap in one buffer become one blob, so the
 * restored maps need no more memory than these did.
 */
#include <string.h>
#include <unistd.h>

#include "server/gpu/gpu.h"
#include "server/snapshot/capture.h"

struct save {
	struct capture *capture;
	struct file_header header;
	struct stream *stream;
};

static int compare_u64(uint64_t a, uint64_t b)
{
	return (a > b) - (a < b);
}

static int by_address(const void *left, const void *right)
{
	const struct payload *a = left, *b = right;

	if (a->gpu != b->gpu)
		return compare_u64((uintptr_t)a->gpu, (uintptr_t)b->gpu);
	return compare_u64(a->offset, b->offset) ?: compare_u64(a->size, b->size);
}

/* How many of the @nr payloads from @first on are in its blob, which it describes. */
static size_t measure_blob(const struct payload *first, size_t nr, struct file_blob *blob)
{
	size_t i;

	*blob = (struct file_blob){ 0, first->offset % BLOB_ALIGN, first->gpu ? first->map : 0 };
	for (i = 0; i < nr && first[i].buffer == first->buffer &&
		    first[i].offset <= first->offset + blob->size;
	     i++) {
		blob->size = max_u64(blob->size, first[i].offset + first[i].size - first->offset);
		blob->map = min_u64(blob->map, first[i].map);
	}
	return i;
}

/* Makes the records of the @nr payloads from @first on name the last blob. */
static void point_records(struct save *save, struct payload *first, size_t nr)
{
	uint64_t covered = first->offset;

	for (struct payload *payload = first; payload < first + nr; payload++) {
		struct stage_tensor_record *record =
			(void *)(save->capture->index.bytes + payload->record_at);
		uint64_t end = payload->offset + payload->size;
		bool alone = payload->offset >= covered &&
			     (payload + 1 == first + nr || payload[1].offset >= end);

		record->ref = save->header.nr_blobs;
		record->offset = payload->offset - align_down(first->offset, BLOB_ALIGN);
		record->flags = alone ? STAGE_TENSOR_COPY : 0;
		payload->file_end = save->header.blobs_size;
		covered = max_u64(covered, end);
	}
}

static int lay_out_blobs(struct save *save)
{
	struct payload *payloads = capture_payloads(save->capture);
	size_t nr = capture_nr_payloads(save->capture);

	if (nr)
		qsort(payloads, nr, sizeof(*payloads), by_address);
	for (size_t i = 0, step; i < nr; i += step) {
		struct file_blob *blob = growing_add(&save->capture->index, sizeof(*blob));

		if (!blob)
			return fail_nomem();
		if (!++save->header.nr_blobs)
			return fail(-E2BIG, "a snapshot is limited to %u buffers", UINT32_MAX);
		step = measure_blob(&payloads[i], nr - i, blob);
		save->header.blobs_size += blob->size;
		point_records(save, &payloads[i], step);
	}
	save->header.index_size = save->capture->index.len;
	return 0;
}

/* Gives back what has been written, so that what is popped meanwhile makes room in the pool. */
static int on_progress(void *arg, uint64_t done)
{
	struct save *save = arg;
	struct capture *capture = save->capture;
	uint64_t blobs_at = sizeof(save->header) + save->header.index_size;
	size_t end = capture->nr_released;

	while (end < capture_nr_payloads(capture) &&
	       blobs_at + capture_payloads(capture)[end].file_end < done)
		end++;
	if (!capture->only_copy)
		capture_release(capture, end);
	capture->job->status.done = done;
	return job_report(capture->job);
}

static int write_blobs(struct save *save)
{
	const struct payload *payloads = capture_payloads(save->capture);
	char *pool = save->capture->job->server->pool.shm.base;
	size_t nr = capture_nr_payloads(save->capture);
	int ret = 0;

	for (size_t i = 0; !ret && i < nr;) {
		const struct payload *first = &payloads[i];
		struct file_blob blob;

		i += measure_blob(first, nr - i, &blob);
		ret = first->gpu ? stream_add_on_card(save->stream, first->gpu->card, first->offset,
						      blob.size) :
				   stream_add(save->stream, pool + first->offset, blob.size);
	}
	save->header.blobs_crc = stream_end_part(save->stream);
	return ret ?: stream_end_writing(save->stream);
}

static int write_parts(struct save *save)
{
	struct job *job = save->capture->job;
	struct file_header *header = &save->header;
	const struct stream_config config = {
		.fd = job->file,
		.writes = true,
		.io = job->server->snapshots->io,
		.offset = sizeof(*header),
		.size = sizeof(*header) + header->index_size + header->blobs_size,
		.progress = on_progress,
		.arg = save,
	};
	int ret = stream_open(&config, &save->stream);

	if (ret)
		return ret;
	job->status.total = config.size;
	ret = stream_add(save->stream, save->capture->index.bytes, header->index_size);
	header->index_crc = stream_end_part(save->stream);
	if (!ret)
		ret = write_blobs(save);
	stream_close(save->stream);
	return ret;
}

/* It flushes too, since a client could not give up its own wait for that. */
static int write_header(struct save *save)
{
	struct job *job = save->capture->job;
	struct file_header *header = &save->header;

	header->crc = header_crc(*header);
	errno = ENOSPC; /* the reason for a short write */
	if (pwrite(job->file, header, sizeof(*header), 0) != sizeof(*header) ||
	    ftruncate(job->file, (off_t)job->status.total) || fdatasync(job->file))
		return fail_errno("cannot write the file");
	job->status.done = job->status.total;
	return 0;
}

int capture_write(struct capture *capture)
{
	struct save save = { capture,
			     { .version = SNAPSHOT_VERSION, .nr_maps = capture->nr_maps } };
	size_t len_without_blobs = capture->index.len;
	int ret = lay_out_blobs(&save);

	memcpy(save.header.magic, SNAPSHOT_MAGIC, sizeof(save.header.magic));
	if (__BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__)
		ret = fail(-EOPNOTSUPP, "snapshots need a little-endian machine");
	if (!ret)
		ret = write_parts(&save);
	job_note(capture->job, ret);
	if (!capture->only_copy)
		capture_release(capture, capture_nr_payloads(capture));
	if (!ret)
		ret = job_note(capture->job, write_header(&save));
	capture->index.len = len_without_blobs;
	return ret;
}
