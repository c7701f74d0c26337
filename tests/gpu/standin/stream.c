/* Streams, each with a thread that runs its work later, and events. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "gpu/standin/internal.h"

struct CUevent_st {
	CUcontext context;
	unsigned int flags;
	CUstream stream; /* NULL until it is recorded */
	uint64_t position;
	bool captured; /* it was last recorded in a capture */
};

/* The permits may come from another process, so this polls. */
static void await_permit(CUcontext context)
{
	struct standin *control = driver.control;
	int permits = control->permits;

	if (!permits) {
		control->waiting++;
		pthread_mutex_unlock(&driver.lock);
		while (!(permits = control->permits))
			usleep(200);
		pthread_mutex_lock(&driver.lock);
		control->waiting--;
	}
	if (permits > 0)
		atomic_compare_exchange_strong(&control->permits, &permits, permits - 1);
	if (control->fault_in > 0 && !--control->fault_in)
		context->fault = CUDA_ERROR_ECC_UNCORRECTABLE;
}

static void stream_put(CUstream stream)
{
	if (stream && !--stream->refs)
		object_free(stream);
}

/* Gives up a reference to @stream. */
static void await_done(CUstream stream, uint64_t position)
{
	while (stream->done < position)
		pthread_cond_wait(&driver.progress, &driver.lock);
	stream_put(stream);
}

static void *run_stream(void *arg)
{
	CUstream stream = arg;

	pthread_mutex_lock(&driver.lock);
	while (!stream->destroyed || !list_empty(&stream->queue)) {
		struct work *work = list_first(&stream->queue, struct work, link);

		if (!work) {
			pthread_cond_wait(&driver.progress, &driver.lock);
			continue;
		}
		if (work->needs_permit && !stream->context->fault)
			await_permit(stream->context);
		if (work->after)
			await_done(work->after, work->size);
		else if (!stream->context->fault)
			work->run(stream->context, work);
		list_del(&work->link);
		object_free(work);
		stream->done++;
		pthread_cond_broadcast(&driver.progress);
	}
	pthread_mutex_unlock(&driver.lock);
	return NULL;
}

static CUstream stream_new(bool blocking)
{
	CUstream stream = object_new(sizeof(*stream));

	stream->context = current_context();
	stream->refs = 1;
	stream->blocking = blocking;
	list_init(&stream->queue);
	list_add_tail(&stream->context->streams, &stream->link);
	if (pthread_create(&stream->thread, NULL, run_stream, stream))
		abort();
	return stream;
}

void streams_end_context(CUcontext context)
{
	CUstream stream;

	while ((stream = list_first(&context->streams, struct CUstream_st, link))) {
		if (!stream->destroyed && !stream->owner && stream != context->legacy_stream)
			violation(CUDA_SUCCESS, "a stream was never destroyed");
		stream->destroyed = true;
		list_del(&stream->link);
		pthread_cond_broadcast(&driver.progress);
		pthread_mutex_unlock(&driver.lock);
		pthread_join(stream->thread, NULL);
		pthread_mutex_lock(&driver.lock);
		stream_put(stream);
	}
	context->legacy_stream = NULL;
}

static CUstream per_thread_stream(CUcontext context)
{
	CUstream stream;

	list_for_each(stream, &context->streams, link)
		if (stream->owner == gettid())
			return stream;
	stream = stream_new(true);
	stream->owner = gettid();
	return stream;
}

CUstream stream_of(CUstream handle)
{
	CUcontext context = current_context();
	CUstream stream;

	if (handle == CU_STREAM_PER_THREAD)
		return per_thread_stream(context);
	if (!handle || handle == CU_STREAM_LEGACY) {
		context->legacy_stream = context->legacy_stream ?: stream_new(true);
		return context->legacy_stream;
	}
	for (int ordinal = 0; ordinal < driver.nr_visible; ordinal++)
		list_for_each(stream, &driver.contexts[ordinal].streams, link)
			if (stream == handle && !stream->destroyed)
				return stream->context == context ? stream : NULL;
	fprintf(stderr, "stand-in driver: stream %p was destroyed, or never made\n", handle);
	abort();
}

bool streams_synchronise(CUstream one, CUstream other)
{
	CUstream legacy = one->context->legacy_stream;

	return one->context == other->context && one->blocking && other->blocking &&
	       (one == legacy) != (other == legacy);
}

static CUresult await_position(CUstream stream, uint64_t position)
{
	CUcontext context = stream->context;

	driver.control->waits++;
	stream->refs++;
	await_done(stream, position);
	return context->fault;
}

void work_append(struct list *list, struct work work)
{
	struct work *copy = object_new(sizeof(*copy));

	*copy = work;
	list_add_tail(list, &copy->link);
}

static void append(CUstream stream, struct work work)
{
	work_append(&stream->queue, work);
	stream->queued++;
	pthread_cond_broadcast(&driver.progress);
}

static void append_wait(CUstream stream, CUstream other, uint64_t position)
{
	if (other->done >= position)
		return;
	other->refs++;
	append(stream, (struct work){ .after = other, .size = position });
}

/* Comes before each use of a stream: the legacy one and the blocking ones wait for each other. */
static CUresult order_implicitly(CUstream stream)
{
	CUgraph capture = capture_behind(stream);
	CUstream other;

	if (capture)
		return capture_invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
	list_for_each(other, &stream->context->streams, link)
		if (streams_synchronise(stream, other))
			append_wait(stream, other, other->queued);
	return CUDA_SUCCESS;
}

CUresult stream_queue(CUstream stream, struct work work, bool wait)
{
	CUresult result;

	stream = stream_of(stream);
	if (!stream)
		return CUDA_ERROR_INVALID_HANDLE;
	if (stream->capture)
		return capture_add(stream->capture, work);
	result = order_implicitly(stream);
	if (result)
		return result;
	append(stream, work);
	return wait ? await_position(stream, stream->queued) : CUDA_SUCCESS;
}

void streams_stall(void)
{
	/* A stream without a thread, whose queue lists what to wait for. */
	struct CUstream_st all = { .context = current_context() };
	struct work *work, *next;
	CUstream stream;

	driver.control->stalls++;
	list_init(&all.queue);
	list_for_each(stream, &all.context->streams, link)
		append_wait(&all, stream, stream->queued);
	list_for_each_safe(work, next, &all.queue, link) {
		await_done(work->after, work->size);
		object_free(work);
	}
}

static bool stream_uses(CUstream stream, uintptr_t start, size_t size)
{
	struct work *work;

	list_for_each(work, &stream->queue, link)
		if (work->dst - start < size || work->src - start < size)
			return true;
	return false;
}

bool streams_use(uintptr_t start, size_t size)
{
	CUstream stream;

	for (int ordinal = 0; ordinal < driver.nr_visible; ordinal++)
		list_for_each(stream, &driver.contexts[ordinal].streams, link)
			if (stream_uses(stream, start, size))
				return true;
	return false;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned int Flags)
{
	ENTER(NEEDS_CONTEXT);
	*phStream = stream_new(!(Flags & CU_STREAM_NON_BLOCKING));
	return CUDA_SUCCESS;
}

/* Returns at once. What is queued still runs. */
CUresult cuStreamDestroy(CUstream hStream)
{
	ENTER_STREAM(stream, hStream, NEEDS_ANY_CONTEXT);
	if (stream != hStream || stream->capture)
		return violation(CUDA_ERROR_INVALID_HANDLE, "that stream cannot be destroyed");
	stream->destroyed = true;
	pthread_cond_broadcast(&driver.progress);
	return CUDA_SUCCESS;
}

CUresult cuStreamGetFlags(CUstream hStream, unsigned int *flags)
{
	ENTER_STREAM(stream, hStream, NEEDS_CONTEXT);
	*flags = stream->blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING;
	return CUDA_SUCCESS;
}

/* After a fault a card runs nothing more, so this waits for the thread to drop the work. */
CUresult cuStreamSynchronize(CUstream hStream)
{
	CUresult result;

	ENTER_STREAM(stream, hStream, NEEDS_ANY_CONTEXT);
	if (stream->capture)
		return capture_invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	result = capture_check_unsafe() ?: order_implicitly(stream);
	return result ?: await_position(stream, stream->queued);
}

CUresult cuCtxSynchronize(void)
{
	ENTER_UNSAFE(NEEDS_ANY_CONTEXT);
	if (capture_check_context())
		return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
	driver.control->draining++;
	streams_stall();
	driver.control->draining--;
	return current_context()->fault;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned int Flags)
{
	ENTER(NEEDS_CONTEXT);
	*phEvent = object_new(sizeof(**phEvent));
	**phEvent = (struct CUevent_st){ current_context(), Flags };
	return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent)
{
	ENTER(NEEDS_ANY_CONTEXT);
	stream_put(hEvent->stream);
	object_free(hEvent);
	return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
	CUresult result;

	ENTER_STREAM(stream, hStream, NEEDS_CONTEXT);
	if (stream->context != hEvent->context)
		return CUDA_ERROR_INVALID_HANDLE;
	result = stream->capture ? CUDA_SUCCESS : order_implicitly(stream);
	if (result)
		return result;
	stream->refs++;
	stream_put(hEvent->stream);
	hEvent->stream = stream;
	hEvent->position = stream->queued;
	hEvent->captured = stream->capture;
	return CUDA_SUCCESS;
}

static CUresult refuse_captured(CUevent event)
{
	CUgraph capture = event->stream->capture;

	return capture ? capture_invalidate(capture, CUDA_ERROR_CAPTURED_EVENT) :
			 CUDA_ERROR_CAPTURED_EVENT;
}

CUresult cuEventSynchronize(CUevent hEvent)
{
	ENTER_UNSAFE(NEEDS_CONTEXT);
	if (hEvent->captured)
		return refuse_captured(hEvent);
	if (!(hEvent->flags & CU_EVENT_BLOCKING_SYNC))
		violation(CUDA_SUCCESS, "a thread spins on an event that is not blocking-sync");
	return hEvent->stream ? await_position(hEvent->stream, hEvent->position) : CUDA_SUCCESS;
}
