/*
 * Releasing a device buffer once the streams that use it have passed. Until then it keeps its
 * reference on the server and on the context, so this works after stage_close() too.
 */
#include <stdlib.h>

#include "client/buf.h"
#include "client/gpu/cards.h"

/* CUDA's handles of its two default streams. */
#define LEGACY_STREAM	  ((void *)1)
#define PER_THREAD_STREAM ((void *)2)

struct stream_use {
	struct stream_use *next;
	struct CUstream_st *stream;
	struct CUevent_st *event;
};

/* Allocated, with its events, when a stream is recorded, because a release cannot fail. */
struct buf_streams {
	struct task task;
	struct stage_buf *buf;
	struct gpu_card *card;
	struct stream_use *uses;
	bool unrecorded; /* an event is missing, so only the whole card can be waited for */
};

static int add_use(struct buf_streams *streams, struct CUstream_st *stream)
{
	struct stream_use *use;
	int ret;

	for (use = streams->uses; use; use = use->next)
		if (use->stream == stream)
			return 0;
	use = calloc(1, sizeof(*use));
	if (!use)
		return fail_nomem();
	ret = gpu_event_new(streams->card, &use->event);
	/* Record once now, so that a stream of another card is refused here. */
	ret = ret ?: gpu_event_record(streams->card, use->event, stream);
	if (ret) {
		gpu_event_free(streams->card, use->event);
		free(use);
		return fail(ret, "cannot record a stream on a buffer of cuda:%d: %s",
			    streams->buf->ordinal, stage_last_error());
	}
	use->stream = stream;
	use->next = streams->uses;
	streams->uses = use;
	return 0;
}

static int prepare_streams(struct client_gpus *gpus, struct stage_buf *buf)
{
	struct client_card *card;
	int ret = gpus_open_card(gpus, buf->ordinal, &card);

	ret = ret ?: worker_start(&gpus->reaper, "stage-gpu-free");
	if (ret)
		return ret;
	buf->streams = malloc(sizeof(*buf->streams));
	if (!buf->streams)
		return fail_nomem();
	*buf->streams = (struct buf_streams){ .buf = buf, .card = card->card };
	return 0;
}

int stage_buf_record_stream(struct stage_buf *buf, void *stream)
{
	struct client_gpus *gpus;
	int ret;

	if (!buf || !buf->on_device)
		return fail(-EINVAL, "only a buffer in device memory can have a stream");
	if (stream == STAGE_NO_STREAM)
		return 0;
	/* Another thread may do the release. The legacy stream waits for every thread's own. */
	if (!stream || stream == PER_THREAD_STREAM)
		stream = LEGACY_STREAM;
	ret = ctx_check_owner(buf->ctx) ?: gpus_lock(buf->ctx, &gpus);
	if (ret)
		return ret;
	ret = buf->streams ? 0 : prepare_streams(gpus, buf);
	ret = ret ?: add_use(buf->streams, stream);
	pthread_mutex_unlock(&gpus->lock);
	return ret;
}

static void reap(struct task *task)
{
	struct buf_streams *streams = container_of(task, struct buf_streams, task);
	struct stage_buf *buf = streams->buf;

	for (struct stream_use *use; (use = streams->uses); free(use)) {
		streams->uses = use->next;
		if (gpu_event_wait(streams->card, use->event))
			streams->unrecorded = true;
		gpu_event_free(streams->card, use->event);
	}
	if (streams->unrecorded)
		gpu_card_drain(streams->card);
	free(streams);
	buf_free(buf);
}

void buf_release_after_streams(struct stage_buf *buf)
{
	struct buf_streams *streams = buf->streams;

	for (const struct stream_use *use = streams->uses; use; use = use->next)
		if (gpu_event_record(streams->card, use->event, use->stream))
			streams->unrecorded = true;
	worker_add(buf->ctx->gpus->reaper, &streams->task, reap);
}
