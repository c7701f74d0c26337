/* Stream capture: its modes, what invalidates it, and the graphs that it makes. */
#include "gpu/standin/internal.h"

struct CUgraph_st {
	struct list link; /* in the list of captures, until this one ends */
	struct list works;
	CUstream stream;
	CUstreamCaptureMode mode;
	pthread_t thread;
	bool invalidated;
	int refs; /* an executable graph is one more reference */
};

static struct list captures = { &captures, &captures };
static __thread CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult capture_invalidate(CUgraph capture, CUresult result)
{
	capture->invalidated = true;
	return result;
}

static bool prohibits_this_thread(CUgraph capture)
{
	if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
		return false;
	if (pthread_equal(capture->thread, pthread_self()))
		return capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
	return capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
	       thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult capture_check_unsafe(void)
{
	CUresult result = CUDA_SUCCESS;
	CUgraph capture;

	list_for_each(capture, &captures, link)
		if (prohibits_this_thread(capture))
			result = capture_invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	return result;
}

CUresult capture_check_context(void)
{
	CUresult result = CUDA_SUCCESS;
	CUgraph capture;

	list_for_each(capture, &captures, link)
		if (capture->stream->context == current_context())
			result = capture_invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	return result;
}

CUgraph capture_behind(CUstream stream)
{
	CUgraph capture;

	list_for_each(capture, &captures, link)
		if (streams_synchronise(stream, capture->stream))
			break;
	return capture;
}

CUresult capture_add(CUgraph capture, struct work work)
{
	if (capture->invalidated)
		return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	work_append(&capture->works, work);
	return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	CUstreamCaptureMode previous = thread_mode;

	ENTER(NEEDS_INIT);
	thread_mode = *mode;
	*mode = previous;
	return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode)
{
	CUgraph capture;

	ENTER_STREAM(stream, hStream, NEEDS_CONTEXT);
	if (stream == stream->context->legacy_stream)
		return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
	if (stream->capture)
		return CUDA_ERROR_ILLEGAL_STATE;
	capture = object_new(sizeof(*capture));
	*capture = (struct CUgraph_st){
		.stream = stream, .mode = mode, .thread = pthread_self(), .refs = 1
	};
	list_init(&capture->works);
	list_add_tail(&captures, &capture->link);
	stream->capture = capture;
	return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus)
{
	ENTER_STREAM(stream, hStream, NEEDS_CONTEXT);
	if (capture_behind(stream))
		return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
	if (!stream->capture)
		*captureStatus = CU_STREAM_CAPTURE_STATUS_NONE;
	else if (stream->capture->invalidated)
		*captureStatus = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
	else
		*captureStatus = CU_STREAM_CAPTURE_STATUS_ACTIVE;
	return CUDA_SUCCESS;
}

static void graph_unref(CUgraph graph)
{
	struct work *work, *next;

	if (--graph->refs)
		return;
	list_for_each_safe(work, next, &graph->works, link)
		object_free(work);
	object_free(graph);
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
	CUgraph capture;

	ENTER_STREAM(stream, hStream, NEEDS_CONTEXT);
	capture = stream->capture;
	*phGraph = NULL;
	if (!capture)
		return CUDA_ERROR_ILLEGAL_STATE;
	if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
	    !pthread_equal(capture->thread, pthread_self()))
		return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
	list_del(&capture->link);
	stream->capture = NULL;
	if (capture->invalidated) {
		graph_unref(capture);
		return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	}
	*phGraph = capture;
	return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec *phGraphExec, CUgraph hGraph, unsigned long long flags)
{
	ENTER(NEEDS_CONTEXT);
	hGraph->refs++;
	*phGraphExec = (CUgraphExec)hGraph;
	return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
	CUresult result = CUDA_SUCCESS;
	struct work *work;

	ENTER(NEEDS_CONTEXT);
	list_for_each(work, &((CUgraph)hGraphExec)->works, link)
		result = result ?: stream_queue(hStream, *work, false);
	return result;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
	ENTER(NEEDS_ANY_CONTEXT);
	graph_unref(hGraph);
	return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
	return cuGraphDestroy((CUgraph)hGraphExec);
}
