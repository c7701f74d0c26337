/*
 * Staging onto a GPU, beside plain copies from pinned memory. cuMemcpyHtoDAsync() is the driver's
 * call behind cudaMemcpyAsync().
 *
 * A producer thread puts batches that are in the pool already, in a map two deep. The consumer
 * first only pops them, which gives the bandwidth, and then runs a kernel on each.
 */
#include <cuda.h>
#include <err.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stage.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEPTH 2
/* Enough for all pinning and allocation to be over. */
#define WARM_UP 8

struct bench {
	int64_t size;
	int batches;
	uint64_t kernel_time;

	CUstream stream;
	CUmodule module;
	CUfunction kernel;
	CUdeviceptr scratch;
	struct stage_ctx *ctx;
	struct stage_map *map;
	struct stage_buf *sources[DEPTH];
};

static void check_cuda(CUresult result, const char *call)
{
	const char *name = NULL;

	if (result == CUDA_SUCCESS)
		return;
	cuGetErrorName(result, &name);
	errx(1, "%s: %s (%d)", call, name ?: "unknown error", result);
}

#define CUDA(call) check_cuda(call, #call)

static void check(int ret)
{
	if (ret < 0)
		errx(1, "%s", stage_last_error());
}

static void finish_stream(struct bench *bench)
{
	CUDA(cuStreamSynchronize(bench->stream));
}

/* Seconds for each call of @queue, which adds to the stream. @arg is passed on. */
static double time_stream(struct bench *bench, void (*queue)(struct bench *bench, void *arg),
			  void *arg)
{
	uint64_t start = 0;

	for (int i = -WARM_UP; i < bench->batches; i++) {
		if (!i) {
			finish_stream(bench);
			start = stage_deadline(0);
		}
		queue(bench, arg);
	}
	finish_stream(bench);
	return (double)(stage_deadline(0) - start) / STAGE_SEC / bench->batches;
}

static void queue_copy(struct bench *bench, void *pinned)
{
	CUDA(cuMemcpyHtoDAsync(bench->scratch, pinned, bench->size, bench->stream));
}

static void queue_kernel(struct bench *bench, void *batch)
{
	CUDA(cuLaunchKernel(bench->kernel, 1, 1, 1, 32, 1, 1, 0, bench->stream,
			    (void *[]){ &batch, &bench->kernel_time }, NULL));
}

static double time_pinned_copy(struct bench *bench)
{
	double seconds;
	void *pinned;

	CUDA(cuMemHostAlloc(&pinned, bench->size, 0));
	memset(pinned, 1, bench->size);
	seconds = time_stream(bench, queue_copy, pinned);
	CUDA(cuMemFreeHost(pinned));
	return seconds;
}

static void reap(struct stage_ring *ring)
{
	const struct stage_cqe *cqe;

	check(stage_ring_wait_cqe(ring, 0, &cqe));
	check(stage_cqe_result(ring, cqe));
	stage_ring_cqe_seen(ring);
}

/* Goes on past the last timed batch, so that every timed step runs beside a copy. */
static void *produce(void *arg)
{
	struct bench *bench = arg;
	struct stage_ring *ring;

	check(stage_ring_new(bench->ctx, DEPTH + 1, &ring));
	for (int i = 0; i < WARM_UP + bench->batches + DEPTH; i++) {
		struct stage_buf *buf = bench->sources[i % DEPTH];
		const struct stage_tensor batch = { stage_buf_data(buf), buf, &bench->size,
						    .ndim = 1, .dtype = STAGE_UINT8 };

		if (stage_ring_in_flight(ring) > DEPTH)
			reap(ring);
		check(stage_prep_append(stage_ring_get_sqe(ring), bench->map, &batch, 1, NULL));
		check(stage_ring_submit(ring));
	}
	while (stage_ring_in_flight(ring))
		reap(ring);
	stage_ring_free(ring);
	return NULL;
}

/* As a training loop that reads each step's loss, it waits for the kernel before the next pop. */
static void consume(struct bench *bench, bool compute)
{
	struct stage_tuple *tuple;

	check(stage_popitem(bench->map, NULL, &tuple));
	if (compute) {
		check(stage_buf_record_stream(tuple->tensors[0].buf, bench->stream));
		queue_kernel(bench, tuple->tensors[0].data);
	}
	stage_tuple_release(tuple);
	if (compute)
		finish_stream(bench);
}

static double time_staged(struct bench *bench, bool compute)
{
	uint64_t start = 0, end;
	pthread_t producer;

	errno = pthread_create(&producer, NULL, produce, bench);
	if (errno)
		err(1, "cannot start the producer");
	for (int i = -WARM_UP; i < bench->batches; i++) {
		if (!i)
			start = stage_deadline(0);
		consume(bench, compute);
	}
	end = stage_deadline(0);
	pthread_join(producer, NULL);
	check(stage_clear(bench->map));
	return (double)(end - start) / STAGE_SEC / bench->batches;
}

static void open_card(struct bench *bench)
{
	char *program = realpath("/proc/self/exe", NULL), text[PATH_MAX];
	CUcontext context;

	CUDA(cuInit(0));
	CUDA(cuDeviceGetName(text, sizeof(text), 0));
	printf("card: %s\n", text);
	CUDA(cuDevicePrimaryCtxRetain(&context, 0));
	CUDA(cuCtxPushCurrent(context));
	CUDA(cuStreamCreate(&bench->stream, CU_STREAM_NON_BLOCKING));
	CUDA(cuMemAlloc(&bench->scratch, bench->size));
	if (!program)
		err(1, "cannot find this program's folder");
	*strrchr(program, '/') = '\0';
	snprintf(text, sizeof(text), "%s/gpu-step.fatbin", program);
	free(program);
	CUDA(cuModuleLoad(&bench->module, text));
	CUDA(cuModuleGetFunction(&bench->kernel, bench->module, "step"));
}

static void open_map(struct bench *bench)
{
	const struct stage_field field = { .dtype = STAGE_UINT8 };

	check(stage_open(NULL, NULL, &bench->ctx));
	check(stage_map_open(bench->ctx, "batches",
			     STAGE_OPTS(stage_map_desc, .fields = &field, .nr_fields = 1,
					.capacity = DEPTH, .device = "cuda:0"),
			     NULL, &bench->map));
	for (int i = 0; i < DEPTH; i++) {
		check(stage_buf_alloc(bench->ctx, bench->size, NULL, &bench->sources[i]));
		memset(stage_buf_data(bench->sources[i]), 1, bench->size);
	}
}

/* A thread of the library's releases the last batches, and must be done before the exit. */
static void close_all(struct bench *bench)
{
	struct stage_pool_stats pool = { sizeof(pool), .buffers = 1 };

	while (pool.buffers)
		check(stage_next_pool(bench->ctx, &(uint64_t){ 1 }, &pool));
	for (int i = 0; i < DEPTH; i++)
		stage_buf_release(bench->sources[i]);
	stage_close(bench->ctx);
	CUDA(cuModuleUnload(bench->module));
	CUDA(cuMemFree(bench->scratch));
	CUDA(cuStreamDestroy(bench->stream));
	CUDA(cuCtxPopCurrent(&(CUcontext){ NULL }));
	CUDA(cuDevicePrimaryCtxRelease(0));
}

static void report(const struct bench *bench, double copy, double kernel, double staged,
		   double step)
{
	double share = copy / staged, overrun = step / (copy > kernel ? copy : kernel);

	printf("batches: %d of %d MiB, staged %d deep\n", bench->batches, (int)(bench->size >> 20),
	       DEPTH);
	printf("pinned copies: %.2f GB/s, %.3f ms each\n", bench->size / copy / 1e9, copy * 1e3);
	printf("kernel: %.3f ms\n", kernel * 1e3);
	printf("bandwidth: %.2f GB/s, %.3f of pinned copies (target 0.95: %s)\n",
	       bench->size / staged / 1e9, share, share >= 0.95 ? "met" : "missed");
	printf("step: %.3f ms, %.3f of the longer of copy and kernel (target 1.05: %s)\n",
	       step * 1e3, overrun, overrun <= 1.05 ? "met" : "missed");
}

static int positive(const char *text)
{
	char *end;
	long number = strtol(text, &end, 10);

	if (*end || number < 1 || number > 1000000)
		errx(2, "\"%s\" is not a number from 1 to 1000000", text);
	return (int)number;
}

int main(int argc, char **argv)
{
	struct bench bench = { 64 << 20, 200, 10 * STAGE_MSEC };
	double copy, kernel, staged;

	for (int option; (option = getopt(argc, argv, "m:n:k:")) != -1;) {
		if (option == 'm')
			bench.size = (int64_t)positive(optarg) << 20;
		else if (option == 'n')
			bench.batches = positive(optarg);
		else if (option == 'k')
			bench.kernel_time = positive(optarg) * STAGE_MSEC;
		else
			errx(2, "usage: gpu-bench [-m BATCH_MIB] [-n BATCHES] [-k KERNEL_MS]");
	}
	open_card(&bench);
	open_map(&bench);
	copy = time_pinned_copy(&bench);
	kernel = time_stream(&bench, queue_kernel, (void *)(uintptr_t)bench.scratch);
	staged = time_staged(&bench, false);
	report(&bench, copy, kernel, staged, time_staged(&bench, true));
	close_all(&bench);
	return 0;
}
