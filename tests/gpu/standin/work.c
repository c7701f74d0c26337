/* What a stream can run: copies, host functions, and this project's kernels, written out in C. */
#include <string.h>
#include <unistd.h>

#include "gpu/standin/internal.h"

static char *to_host(CUdeviceptr address)
{
	return (char *)(uintptr_t)address;
}

/* As the work finds it when it runs, which may be long after it was queued. */
static char *reach(CUcontext context, CUdeviceptr address, size_t size)
{
	char *bytes = device_bytes(context, address, size);

	if (!bytes)
		context->fault = violation(CUDA_ERROR_ILLEGAL_ADDRESS,
					   "work reached %#llx, which is not mapped", address);
	return bytes;
}

static void run_upload(CUcontext context, const struct work *work)
{
	char *dst = reach(context, work->dst, work->size);

	if (work->pinned)
		host_check_pages(to_host(work->src), work->size);
	if (dst)
		memcpy(dst, to_host(work->src), work->size);
}

static void run_download(CUcontext context, const struct work *work)
{
	const char *src = reach(context, work->src, work->size);

	if (work->pinned)
		host_check_pages(to_host(work->dst), work->size);
	if (src)
		memcpy(to_host(work->dst), src, work->size);
}

static void run_within(CUcontext context, const struct work *work)
{
	char *dst = reach(context, work->dst, work->size);
	const char *src = reach(context, work->src, work->size);

	if (dst && src)
		memcpy(dst, src, work->size);
}

/* A copy of pageable memory is synchronous. */
static CUresult queue_copy(CUstream stream, struct work work, const void *host, CUdeviceptr device)
{
	enum host_kind kind = host_kind(host, work.size);

	if (kind == HOST_MIXED || !device_bytes(current_context(), device, work.size))
		return CUDA_ERROR_INVALID_VALUE;
	work.needs_permit = true;
	work.pinned = kind == HOST_PINNED;
	driver.control->pageable_copies += kind == HOST_PAGEABLE;
	return stream_queue(stream, work, kind == HOST_PAGEABLE);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
			   CUstream hStream)
{
	const struct work work = {
		.run = run_upload, .dst = dstDevice, .src = (uintptr_t)srcHost, .size = ByteCount
	};

	ENTER(NEEDS_CONTEXT);
	return queue_copy(hStream, work, srcHost, dstDevice);
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream)
{
	const struct work work = {
		.run = run_download, .dst = (uintptr_t)dstHost, .src = srcDevice, .size = ByteCount
	};

	ENTER(NEEDS_CONTEXT);
	return queue_copy(hStream, work, dstHost, srcDevice);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
			   CUstream hStream)
{
	const struct work work = {
		.run = run_within, .dst = dstDevice, .src = srcDevice, .size = ByteCount
	};

	ENTER(NEEDS_CONTEXT);
	if (!device_bytes(current_context(), dstDevice, ByteCount) ||
	    !device_bytes(current_context(), srcDevice, ByteCount))
		return CUDA_ERROR_INVALID_VALUE;
	return stream_queue(hStream, work, false);
}

/* A driver may run the host functions of all streams on one thread. */
static void run_function(CUcontext context, const struct work *work)
{
	static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;

	pthread_mutex_unlock(&driver.lock);
	pthread_mutex_lock(&one_at_a_time);
	in_host_function = true;
	work->function(work->arg);
	in_host_function = false;
	pthread_mutex_unlock(&one_at_a_time);
	pthread_mutex_lock(&driver.lock);
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void *userData)
{
	const struct work work = { .run = run_function, .function = fn, .arg = userData };

	ENTER(NEEDS_CONTEXT);
	return stream_queue(hStream, work, false);
}

/* tests/gpu/checksum.cu */
static void run_checksum(CUcontext context, const struct work *work)
{
	const uint32_t *words = (void *)reach(context, work->src, work->size * sizeof(*words));
	uint64_t *sum = (void *)reach(context, work->dst, sizeof(*sum));

	for (size_t i = 0; words && sum && i < work->size; i++)
		*sum += words[i] * (i + 1);
}

/* tools/bench/gpu-step.cu */
static void run_step(CUcontext context, const struct work *work)
{
	reach(context, work->src, 1);
	pthread_mutex_unlock(&driver.lock);
	usleep(work->size / 1000);
	pthread_mutex_lock(&driver.lock);
}

/* tests/gpu/gpu-rig.c: runs until a word on the host is set, or for so many nanoseconds. */
static void run_hold(CUcontext context, const struct work *work)
{
	const atomic_int *gate = (void *)to_host(work->src);

	pthread_mutex_unlock(&driver.lock);
	for (uint64_t left = work->size / 200000; left && !*gate; left--)
		usleep(200);
	pthread_mutex_lock(&driver.lock);
}

/* Each takes an address and a number, and perhaps the address of its result. */
static struct CUfunc_st {
	const char *name;
	void (*run)(CUcontext context, const struct work *work);
	bool has_result;
} kernels[] = { { "checksum", run_checksum, true },
		{ "step", run_step, false },
		{ "hold", run_hold, false } };

CUresult cuModuleLoad(CUmodule *module, const char *fname)
{
	ENTER(NEEDS_CONTEXT);
	if (access(fname, R_OK))
		return CUDA_ERROR_FILE_NOT_FOUND;
	*module = object_new(1);
	return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
	ENTER(NEEDS_CONTEXT);
	*module = object_new(1);
	return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod)
{
	ENTER(NEEDS_ANY_CONTEXT);
	object_free(hmod);
	return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
	ENTER(NEEDS_CONTEXT);
	for (*hfunc = kernels; *hfunc < kernels + ARRAY_SIZE(kernels); ++*hfunc)
		if (strcmp((*hfunc)->name, name) == 0)
			return CUDA_SUCCESS;
	return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction f, unsigned int gridDimX, unsigned int gridDimY,
			unsigned int gridDimZ, unsigned int blockDimX, unsigned int blockDimY,
			unsigned int blockDimZ, unsigned int sharedMemBytes, CUstream hStream,
			void **kernelParams, void **extra)
{
	const struct work work = {
		.run = f->run,
		.src = *(CUdeviceptr *)kernelParams[0],
		.size = *(uint64_t *)kernelParams[1],
		.dst = f->has_result ? *(CUdeviceptr *)kernelParams[2] : 0,
	};

	ENTER(NEEDS_CONTEXT);
	return stream_queue(hStream, work, false);
}
