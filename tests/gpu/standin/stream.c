/* Streams, each with a thread that runs its work later, and events. */
#include <stdlib.h>
#include <unistd.h>

#include "gpu/standin/internal.h"

struct CUstream_st {
	struct list link;
	CUcontext context;
	struct list queue;
	uint64_t queued, done;
	int refs; /* its handle, its events and its waiters */
	atomic_int waiters;
	bool ending;
	pthread_t thread;
};

struct CUevent_st {
	CUcontext context;
	unsigned int flags;
	CUstream stream; /* NULL until it is recorded */
	uint64_t position;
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

static void *run_stream(void *arg)
{
	CUstream stream = arg;

	pthread_mutex_lock(&driver.lock);
	while (!stream->ending || !list_empty(&stream->queue)) {
		struct work *work = list_first(&stream->queue, struct work, link);

		if (!work) {
			pthread_cond_wait(&driver.progress, &driver.lock);
			continue;
		}
		if (work->needs_permit && !stream->context->fault)
			await_permit(stream->context);
		if (!stream->context->fault)
			work->run(stream->context, work);
		list_del(&work->link);
		object_free(work);
		stream->done++;
		pthread_cond_broadcast(&driver.progress);
	}
	pthread_mutex_unlock(&driver.lock);
	return NULL;
}

static CUstream stream_new(void)
{
	CUstream stream = object_new(sizeof(*stream));

	stream->context = current_context();
	stream->refs = 1;
	list_init(&stream->queue);
	list_add_tail(&stream->context->streams, &stream->link);
	if (pthread_create(&stream->thread, NULL, run_stream, stream))
		abort();
	return stream;
}

static void stream_put(CUstream stream)
{
	if (stream && !--stream->refs)
		object_free(stream);
}

static void stream_end(CUstream stream)
{
	stream->ending = true;
	pthread_cond_broadcast(&driver.progress);
	pthread_mutex_unlock(&driver.lock);
	pthread_join(stream->thread, NULL);
	pthread_mutex_lock(&driver.lock);
	list_del(&stream->link);
	stream_put(stream);
}

void streams_end_context(CUcontext context)
{
	CUstream stream = context->default_stream;

	context->default_stream = NULL;
	if (stream)
		stream_end(stream);
}

/* NULL if it is no stream of the current context. The default streams are all one. */
static CUstream resolve(CUstream handle)
{
	CUcontext context = current_context();
	CUstream stream;

	if (!handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
		context->default_stream = context->default_stream ?: stream_new();
		return context->default_stream;
	}
	list_for_each(stream, &context->streams, link)
		if (stream == handle)
			break;
	return stream;
}

static CUresult await_position(CUstream stream, uint64_t position)
{
	CUcontext context = stream->context;

	stream->refs++;
	stream->waiters++;
	while (stream->done < position)
		pthread_cond_wait(&driver.progress, &driver.lock);
	stream->waiters--;
	stream_put(stream);
	return context->fault;
}

bool standin_awaited(void *stream)
{
	return ((CUstream)stream)->waiters;
}

CUresult stream_queue(CUstream stream, struct work work, bool wait)
{
	struct work *queued;

	stream = resolve(stream);
	if (!stream)
		return CUDA_ERROR_INVALID_HANDLE;
	queued = object_new(sizeof(*queued));
	*queued = work;
	list_add_tail(&stream->queue, &queued->link);
	stream->queued++;
	pthread_cond_broadcast(&driver.progress);
	return wait ? await_position(stream, stream->queued) : CUDA_SUCCESS;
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
	if (Flags != CU_STREAM_NON_BLOCKING)
		return violation(CUDA_ERROR_INVALID_VALUE,
				 "a stream would wait for the default one");
	*phStream = stream_new();
	return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream)
{
	ENTER(NEEDS_ANY_CONTEXT);
	if (!hStream || resolve(hStream) != hStream)
		return violation(CUDA_ERROR_INVALID_HANDLE, "that stream cannot be destroyed");
	stream_end(hStream);
	return CUDA_SUCCESS;
}

/* After a fault a card runs nothing more, so this waits for the thread to drop the work. */
CUresult cuStreamSynchronize(CUstream hStream)
{
	CUstream stream;

	ENTER(NEEDS_ANY_CONTEXT);
	stream = resolve(hStream);
	return stream ? await_position(stream, stream->queued) : CUDA_ERROR_INVALID_HANDLE;
}

static bool context_is_busy(CUcontext context)
{
	CUstream stream;

	list_for_each(stream, &context->streams, link)
		if (stream->done != stream->queued)
			return true;
	return false;
}

CUresult cuCtxSynchronize(void)
{
	ENTER(NEEDS_ANY_CONTEXT);
	driver.control->stalls++;
	driver.control->draining++;
	while (context_is_busy(current_context()))
		pthread_cond_wait(&driver.progress, &driver.lock);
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
	CUstream stream;

	ENTER(NEEDS_CONTEXT);
	stream = resolve(hStream);
	if (!stream || stream->context != hEvent->context)
		return CUDA_ERROR_INVALID_HANDLE;
	stream->refs++;
	stream_put(hEvent->stream);
	hEvent->stream = stream;
	hEvent->position = stream->queued;
	return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent hEvent)
{
	ENTER(NEEDS_CONTEXT);
	if (!(hEvent->flags & CU_EVENT_BLOCKING_SYNC))
		violation(CUDA_SUCCESS, "a thread spins on an event that is not blocking-sync");
	return hEvent->stream ? await_position(hEvent->stream, hEvent->position) : CUDA_SUCCESS;
}
