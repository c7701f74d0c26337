/* The stand-in is as strict as the other tests rely on it to be. */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpu/gpu-rig.h"

#define GRANULE (2 << 20)

FIXTURE(standin)
{
	CUstream stream;
	CUdeviceptr device;
	size_t page;
	char *host; /* two pages, of which the first is pinned */
};

FIXTURE_SETUP(standin)
{
	cuda_begin();
	ASSERT_TRUE(standin);
	self->page = getpagesize();
	self->device = side_words(_metadata, 0, self->page, 1);
	self->stream = side_stream(_metadata, 0);
	self->host = mmap(NULL, 2 * self->page, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
			  -1, 0);
	ASSERT_CUDA(cuMemHostRegister(self->host, self->page, CU_MEMHOSTREGISTER_PORTABLE));
}

FIXTURE_TEARDOWN(standin)
{
	EXPECT_EQ(CUDA_SUCCESS, cuMemHostUnregister(self->host));
	cuda_end(_metadata);
}

static void expect_one_violation(TH_CASE)
{
	EXPECT_EQ(1, atomic_exchange(&standin->violations, 0));
}

TEST_F(standin, the_cpu_cannot_read_device_memory)
{
	int fds[2];

	ASSERT_EQ(0, pipe(fds));
	EXPECT_EQ(-1, write(fds[1], (void *)(uintptr_t)self->device, 1));
	EXPECT_EQ(EFAULT, errno);
}

TEST_F(standin, a_pinned_copy_ends_later)
{
	copies_hold();
	ASSERT_CUDA(cuMemcpyDtoHAsync(self->host, self->device, 4, self->stream));
	WAIT_UNTIL(standin->waiting);
	EXPECT_EQ(0, self->host[0]);
	copies_resume();
	ASSERT_CUDA(cuStreamSynchronize(self->stream));
	EXPECT_NE(0, self->host[0]);
}

TEST_F(standin, a_copy_stays_within_one_registration_and_one_card)
{
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE,
		  cuMemcpyHtoDAsync(self->device, self->host, 2 * self->page, self->stream));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE,
		  cuMemcpyHtoDAsync(self->device, self->host, 4, side_stream(_metadata, 1)));
}

TEST_F(standin, discarding_a_pinned_page_is_noticed)
{
	ASSERT_EQ(0, madvise(self->host, self->page, MADV_REMOVE));
	ASSERT_CUDA(cuMemcpyHtoDAsync(self->device, self->host, 4, self->stream));
	ASSERT_CUDA(cuStreamSynchronize(self->stream));
	expect_one_violation(_metadata);
}

TEST_F(standin, a_call_needs_a_context)
{
	CUcontext context;
	CUevent event;

	ASSERT_CUDA(cuCtxPopCurrent(&context));
	EXPECT_EQ(CUDA_ERROR_INVALID_CONTEXT, cuEventCreate(&event, 0));
	ASSERT_CUDA(cuCtxPushCurrent(context));
	expect_one_violation(_metadata);
}

TEST_F(standin, a_mapping_needs_whole_granules_and_access)
{
	const CUmemAllocationProp prop = { CU_MEM_ALLOCATION_TYPE_PINNED,
					   .location = { CU_MEM_LOCATION_TYPE_DEVICE } };
	CUmemGenericAllocationHandle handle;
	CUdeviceptr address;

	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemCreate(&handle, GRANULE / 2, &prop, 0));
	ASSERT_CUDA(cuMemCreate(&handle, GRANULE, &prop, 0));
	ASSERT_CUDA(cuMemAddressReserve(&address, GRANULE, 0, 0, 0));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemMap(address, GRANULE, GRANULE, handle, 0));
	ASSERT_CUDA(cuMemMap(address, GRANULE, 0, handle, 0));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE,
		  cuMemcpyHtoDAsync(address, self->host, 4, self->stream));
	ASSERT_CUDA(cuMemRelease(handle));
	ASSERT_CUDA(cuMemFree(address));
}

TEST_F(standin, a_forked_child_gets_nothing)
{
	pid_t child = child_fork(_metadata);

	if (!child) {
		EXPECT_EQ(CUDA_ERROR_NOT_INITIALIZED, cuInit(0));
		EXPECT_EQ(1, standin_counts().calls);
		child_exit();
	}
	child_wait(_metadata, child);
}

/* Queues a long kernel on @stream, and behind it a copy that sets the first byte on the host. */
static void set_host_late(TH_CASE, FIXTURE_DATA(standin) *self, CUstream stream, uint64_t hold)
{
	self->host[0] = 0;
	stream_hold(_metadata, stream, hold);
	ASSERT_CUDA(cuMemcpyDtoHAsync(self->host, self->device, 4, stream));
}

TEST_F(standin, calls_that_may_synchronise_do)
{
	char *second = self->host + self->page;
	CUdeviceptr memory;

	set_host_late(_metadata, self, self->stream, 20 * STAGE_MSEC);
	ASSERT_CUDA(cuMemHostRegister(second, self->page, CU_MEMHOSTREGISTER_PORTABLE));
	EXPECT_NE(0, self->host[0]);
	set_host_late(_metadata, self, self->stream, 20 * STAGE_MSEC);
	ASSERT_CUDA(cuMemHostUnregister(second));
	EXPECT_NE(0, self->host[0]);
	set_host_late(_metadata, self, self->stream, 20 * STAGE_MSEC);
	ASSERT_CUDA(cuMemAlloc(&memory, 1));
	EXPECT_NE(0, self->host[0]);
	set_host_late(_metadata, self, self->stream, 20 * STAGE_MSEC);
	ASSERT_CUDA(cuMemFree(memory));
	EXPECT_NE(0, self->host[0]);
}

static void *synchronise_own_default_stream(void *context)
{
	cuCtxPushCurrent(context);
	return (void *)(uintptr_t)cuStreamSynchronize(CU_STREAM_PER_THREAD);
}

static CUresult on_another_thread(TH_CASE, void *(*function)(void *context))
{
	CUcontext context;
	pthread_t thread;
	void *result;

	ASSERT_CUDA(cuDevicePrimaryCtxRetain(&context, 0));
	ASSERT_EQ(0, pthread_create(&thread, NULL, function, context));
	ASSERT_EQ(0, pthread_join(thread, &result));
	ASSERT_CUDA(cuDevicePrimaryCtxRelease(0));
	return (CUresult)(uintptr_t)result;
}

TEST_F(standin, only_the_legacy_stream_waits_for_a_threads_own)
{
	set_host_late(_metadata, self, CU_STREAM_PER_THREAD, 0);
	ASSERT_CUDA(on_another_thread(_metadata, synchronise_own_default_stream));
	ASSERT_CUDA(cuStreamSynchronize(self->stream));
	EXPECT_EQ(0, self->host[0]);
	side_resume();
	ASSERT_CUDA(cuStreamSynchronize(CU_STREAM_LEGACY));
	EXPECT_NE(0, self->host[0]);
}

static void *synchronise_relaxed(void *context)
{
	cuThreadExchangeStreamCaptureMode(&(CUstreamCaptureMode){ CU_STREAM_CAPTURE_MODE_RELAXED });
	return synchronise_own_default_stream(context);
}

/* Whether a capture in @mode outlasts @function on another thread. */
static bool capture_survives(TH_CASE, CUstreamCaptureMode mode, void *(*function)(void *context))
{
	CUstream stream = side_stream(_metadata, 0);
	CUresult result;
	CUgraph graph;

	ASSERT_CUDA(cuStreamBeginCapture(stream, mode));
	result = on_another_thread(_metadata, function);
	EXPECT_EQ(result ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS,
		  cuStreamEndCapture(stream, &graph));
	if (graph)
		ASSERT_CUDA(cuGraphDestroy(graph));
	return graph;
}

TEST_F(standin, a_capture_prohibits_what_its_mode_says)
{
	EXPECT_FALSE(capture_survives(_metadata, CU_STREAM_CAPTURE_MODE_GLOBAL,
				      synchronise_own_default_stream));
	EXPECT_TRUE(capture_survives(_metadata, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
				     synchronise_own_default_stream));
	EXPECT_TRUE(
		capture_survives(_metadata, CU_STREAM_CAPTURE_MODE_GLOBAL, synchronise_relaxed));
}

TEST_F(standin, no_mode_allows_a_wait_for_what_is_captured)
{
	CUevent event;
	CUgraph graph;

	ASSERT_CUDA(cuEventCreate(&event, CU_EVENT_BLOCKING_SYNC));
	for (int way = 0; way < 4; way++) {
		ASSERT_CUDA(
			cuStreamBeginCapture(CU_STREAM_PER_THREAD, CU_STREAM_CAPTURE_MODE_RELAXED));
		ASSERT_CUDA(cuEventRecord(event, CU_STREAM_PER_THREAD));
		if (way == 0)
			EXPECT_EQ(CUDA_ERROR_CAPTURED_EVENT, cuEventSynchronize(event));
		else if (way == 1)
			EXPECT_NE(CUDA_SUCCESS, cuStreamSynchronize(CU_STREAM_PER_THREAD));
		else if (way == 2)
			EXPECT_NE(CUDA_SUCCESS, cuCtxSynchronize());
		else
			EXPECT_EQ(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, cuEventRecord(event, NULL));
		EXPECT_EQ(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
			  cuStreamEndCapture(CU_STREAM_PER_THREAD, &graph));
	}
	ASSERT_CUDA(cuEventDestroy(event));
}

TEST_SIGNAL(a_destroyed_stream_aborts, SIGABRT)
{
	CUstream stream = side_stream(_metadata, 0);

	ASSERT_CUDA(cuStreamDestroy(stream));
	cuStreamSynchronize(stream);
}

TEST_HARNESS_MAIN
