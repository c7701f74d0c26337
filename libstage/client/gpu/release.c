/*
 * Releasing a device buffer once the streams that use it have passed. Until then it keeps its
 * reference on the server and on the context, so this works after stage_close() too.
 */
#include <stdlib.h>
#include <unistd.h>

#include "client/gpu/cards.h"
#include "client/gpu/release.h"

/* CUDA's handles of its two default streams. */
#define LEGACY_STREAM	  ((void *)1)
#define PER_THREAD_STREAM ((void *)2)

struct stream_use {
	struct stream_use *next;
	struct CUstream_st *stream;
	struct CUevent_st *event;
	bool marked; /* the event has been recorded since the release */
};

/* Allocated, with its events, when a stream is recorded, because a release cannot fail. */
struct buf_streams {
	struct task task;
	struct stage_buf *buf;
	struct gpu_card *card;
	struct stream_use *uses;
	bool whole_card; /* some use has no event, so only the whole card can be waited for */
};

static bool is_recorded(const struct buf_streams *streams, const struct CUstream_st *stream)
{
	for (const struct stream_use *use = streams->uses; use; use = use->next)
		if (use->stream == stream)
			return true;
	return false;
}

static int add_use(struct buf_streams *streams, struct CUstream_st *stream)
{
	struct stream_use *use;
	int ret;

	if (is_recorded(streams, stream))
		return 0;
	use = calloc(1, sizeof(*use));
	if (!use)
		return fail_nomem();
	ret = gpu_event_new(streams->card, &use->event);
	/* Record once now, so that a stream of another card is refused here. */
	if (!ret && !gpu_stream_is_captured(streams->card, stream))
		ret = gpu_event_record(streams->card, use->event, stream);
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

static int add_foreign_use(struct buf_streams *streams, struct CUstream_st *stream)
{
	if (is_recorded(streams, stream))
		return 0;
	if (stream == LEGACY_STREAM || gpu_stream_is_blocking(streams->card, stream))
		return add_use(streams, LEGACY_STREAM);
	streams->whole_card = true;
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

static int record(struct stage_buf *buf, void *stream, bool foreign)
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
	if (!ret)
		ret = foreign ? add_foreign_use(buf->streams, stream) :
				add_use(buf->streams, stream);
	pthread_mutex_unlock(&gpus->lock);
	return ret;
}

int stage_buf_record_stream(struct stage_buf *buf, void *stream)
{
	return record(buf, stream, false);
}

int stage_buf_record_foreign_stream(struct stage_buf *buf, void *stream)
{
	return record(buf, stream, true);
}

int await_callers_stream(struct gpu_card *card, void *stream)
{
	if (gpu_stream_is_captured(card, stream))
		return fail(-EINVAL, "cannot wait for the tensor's stream during a stream capture");
	return gpu_stream_await(card, stream);
}

int buf_await_streams(struct stage_buf *buf)
{
	struct buf_streams streams = { .uses = NULL };
	struct client_gpus *gpus;
	int ret = gpus_lock(buf->ctx, &gpus);

	if (ret)
		return ret;
	/* Uses are added only at the head, so the list from here on needs no lock. */
	if (buf->streams)
		streams = *buf->streams;
	pthread_mutex_unlock(&gpus->lock);
	for (const struct stream_use *use = streams.uses; use && !ret; use = use->next)
		ret = await_callers_stream(streams.card, use->stream);
	/* Do not wait for a capture to end, since it may be this thread's own. */
	if (!ret && streams.whole_card && !gpu_card_drain(streams.card))
		return fail(-EINVAL, "cannot wait for the whole card during a stream capture, as a "
				     "buffer with a non-blocking foreign stream needs");
	return ret;
}

int buf_alloc_private(struct stage_ctx *ctx, int ordinal, size_t size, struct stage_buf **bufp)
{
	struct client_gpus *gpus;
	struct stage_buf *buf;
	int ret = gpus_lock(ctx, &gpus);

	if (ret)
		return ret;
	buf = malloc(sizeof(*buf));
	if (buf)
		*buf = (struct stage_buf){
			.ctx = ctx, .size = size, .refs = 1, .on_device = true, .ordinal = ordinal
		};
	/* With streams, it is freed by the reaper. Freeing may wait for the whole card. */
	ret = buf ? prepare_streams(gpus, buf) : fail_nomem();
	pthread_mutex_unlock(&gpus->lock);
	if (ret) {
		free(buf);
		return ret;
	}
	add_fetch(&ctx->refs, 1);
	ret = gpu_private_alloc(buf->streams->card, size, (void **)&buf->data);
	if (ret)
		stage_buf_release(buf);
	else
		*bufp = buf;
	return ret;
}

static void free_private(struct gpu_card *card, struct stage_buf *buf)
{
	struct stage_ctx *ctx = buf->ctx;

	gpu_private_free(card, buf->data);
	free(buf);
	ctx_unref(ctx);
}

/* Records the event, unless the stream is being captured: a wait for it would end the capture. */
static bool mark(struct buf_streams *streams, struct stream_use *use)
{
	if (gpu_stream_is_captured(streams->card, use->stream))
		return false;
	if (gpu_event_record(streams->card, use->event, use->stream))
		streams->whole_card = true;
	/* Another thread may have begun a capture meanwhile. */
	use->marked = !gpu_stream_is_captured(streams->card, use->stream);
	return use->marked;
}

static void reap(struct task *task)
{
	struct buf_streams *streams = container_of(task, struct buf_streams, task);
	struct gpu_card *card = streams->card;
	struct stage_buf *buf = streams->buf;

	for (struct stream_use *use; (use = streams->uses); free(use)) {
		streams->uses = use->next;
		while (!use->marked && !mark(streams, use))
			usleep(GPU_POLL_USEC);
		if (gpu_event_wait(card, use->event))
			streams->whole_card = true;
		gpu_event_free(card, use->event);
	}
	while (streams->whole_card && !gpu_card_drain(card))
		usleep(GPU_POLL_USEC);
	free(streams);
	if (buf->ref)
		buf_free(buf);
	else
		free_private(card, buf);
}

void buf_release_after_streams(struct stage_buf *buf)
{
	struct buf_streams *streams = buf->streams;

	for (struct stream_use *use = streams->uses; use; use = use->next)
		mark(streams, use);
	/* The server then waits for this memory, rather than take more without end. */
	if (buf->ref)
		store_relaxed(&buf->ctx->mem->links[buf->ref], STAGE_LINK_PENDING);
	worker_add(buf->ctx->gpus->reaper, &streams->task, reap);
}
