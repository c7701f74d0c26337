/*
 * A job is a loop cut into pieces, with a fixed number of seats for the pool's workers. Its caller
 * works through the pieces too, and then waits only for workers that are already inside. So a job
 * never waits for a worker to become free, and cannot deadlock on one.
 */
#include <stage/threads.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "core/containers/list.h"
#include "core/error.h"
#include "core/per_thread.h"
#include "threads/copy.h"
#include "threads/cpus.h"
#include "threads/thread.h"

/* Several pieces for each thread let the others make up for one that is late or slow. */
#define PIECES_PER_THREAD 4

#define COPY_GRAIN BIT(19)
#define CACHE_LINE 64

struct job {
	stage_range_fn *fn;
	void *arg;
	size_t count;
	size_t piece_len;
	size_t nr_pieces;
	atomic_size_t next_piece;

	/* Under the pool's lock. */
	struct list link; /* in the pool's queue while there are seats */
	int seats;	  /* each is taken once, which bounds the threads that see the job */
	int working;
};

struct stage_thread_pool {
	int size;
	pid_t owner;
	pthread_mutex_t lock;
	pthread_cond_t queued; /* workers wait for a job, or for the end */
	pthread_cond_t done;   /* callers wait for their workers */
	struct list jobs;
	bool stopping;
	int nr_workers;
	pthread_t workers[];
};

int stage_thread_pool_new(int size, struct stage_thread_pool **poolp)
{
	struct stage_thread_pool *pool;

	if (size < 0 || size > STAGE_MAX_POOL_THREADS)
		return fail(-EINVAL, "a thread pool's size is from 0 to %d, not %d",
			    STAGE_MAX_POOL_THREADS, size);
	if (!size)
		size = cpus_usable();
	pool = calloc(1, sizeof(*pool) + (size - 1) * sizeof(pool->workers[0]));
	if (!pool)
		return fail_nomem();
	pool->size = size;
	pool->owner = getpid();
	pthread_mutex_init(&pool->lock, NULL);
	pthread_cond_init(&pool->queued, NULL);
	pthread_cond_init(&pool->done, NULL);
	list_init(&pool->jobs);
	*poolp = pool;
	return 0;
}

/* True in a forked child, which has no workers and may have inherited the lock held. */
static bool is_inherited(const struct stage_thread_pool *pool)
{
	return pool->owner != getpid();
}

static void shut_down(struct stage_thread_pool *pool)
{
	pthread_mutex_lock(&pool->lock);
	pool->stopping = true;
	pthread_cond_broadcast(&pool->queued);
	pthread_mutex_unlock(&pool->lock);
	for (int i = 0; i < pool->nr_workers; i++)
		pthread_join(pool->workers[i], NULL);
	pthread_cond_destroy(&pool->done);
	pthread_cond_destroy(&pool->queued);
	pthread_mutex_destroy(&pool->lock);
}

void stage_thread_pool_free(struct stage_thread_pool *pool)
{
	if (pool && !is_inherited(pool))
		shut_down(pool);
	free(pool);
}

int stage_thread_pool_size(const struct stage_thread_pool *pool)
{
	return pool->size;
}

int stage_set_max_parallelism(int limit)
{
	int previous = per_thread()->max_parallelism;

	per_thread()->max_parallelism = limit;
	return previous;
}

int stage_thread_pool_parallelism(const struct stage_thread_pool *pool)
{
	const struct per_thread *own = per_thread();

	if (own->max_parallelism <= 1 || own->inside_job || is_inherited(pool))
		return 1;
	return (int)min_u64(own->max_parallelism, pool->size);
}

static void run_pieces(struct job *job)
{
	per_thread()->inside_job = true;
	for (;;) {
		/* Relaxed, because the pool's lock publishes the job and its results. */
		size_t piece = atomic_fetch_add_explicit(&job->next_piece, 1, memory_order_relaxed);
		size_t begin = piece * job->piece_len;

		if (piece >= job->nr_pieces)
			break;
		job->fn(begin, begin + min_u64(job->piece_len, job->count - begin), job->arg);
	}
	per_thread()->inside_job = false;
}

/* Sleeps until there is a seat and takes it. Returns NULL when the pool ends. */
static struct job *join_job(struct stage_thread_pool *pool)
{
	struct job *job;

	while (list_empty(&pool->jobs)) {
		if (pool->stopping)
			return NULL;
		pthread_cond_wait(&pool->queued, &pool->lock);
	}
	job = list_first(&pool->jobs, struct job, link);
	job->working++;
	if (!--job->seats)
		list_del(&job->link);
	return job;
}

static void *worker_main(void *arg)
{
	struct stage_thread_pool *pool = arg;
	struct job *job;

	cpus_unpin_thread();
	pthread_mutex_lock(&pool->lock);
	while ((job = join_job(pool))) {
		pthread_mutex_unlock(&pool->lock);
		run_pieces(job);
		pthread_mutex_lock(&pool->lock);
		if (!--job->working)
			pthread_cond_broadcast(&pool->done);
	}
	pthread_mutex_unlock(&pool->lock);
	return NULL;
}

static void queue_job(struct stage_thread_pool *pool, struct job *job)
{
	pthread_mutex_lock(&pool->lock);
	/* Start the missing workers. If the system refuses one, the next job tries again. */
	while (pool->nr_workers < pool->size - 1 &&
	       !thread_start(&pool->workers[pool->nr_workers], "stage-pool", worker_main, pool))
		pool->nr_workers++;
	list_add_tail(&pool->jobs, &job->link);
	for (int i = 0; i < job->seats; i++)
		pthread_cond_signal(&pool->queued);
	pthread_mutex_unlock(&pool->lock);
}

static void finish_job(struct stage_thread_pool *pool, struct job *job)
{
	pthread_mutex_lock(&pool->lock);
	list_del(&job->link);
	while (job->working)
		pthread_cond_wait(&pool->done, &pool->lock);
	pthread_mutex_unlock(&pool->lock);
}

static void share_job(struct stage_thread_pool *pool, struct job *job)
{
	int cancel_state;

	/* Disable cancellation, since workers use the job on this thread's stack. */
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	queue_job(pool, job);
	run_pieces(job);
	finish_job(pool, job);
	pthread_setcancelstate(cancel_state, NULL);
}

void stage_parallel_for(struct stage_thread_pool *pool, size_t count, size_t grain,
			stage_range_fn *fn, void *arg)
{
	struct job job = { .fn = fn, .arg = arg, .count = count };
	size_t nr_grains, threads = 1;

	if (!count)
		return;
	grain = grain ?: 1;
	nr_grains = (count - 1) / grain + 1;
	if (pool && nr_grains > 1)
		threads = min_u64(nr_grains, stage_thread_pool_parallelism(pool));
	if (threads <= 1) {
		fn(0, count, arg);
		return;
	}
	job.piece_len = grain * (nr_grains / (threads * PIECES_PER_THREAD) ?: 1);
	job.nr_pieces = (count - 1) / job.piece_len + 1;
	job.seats = (int)threads - 1;
	share_job(pool, &job);
}

struct copy {
	char *dst;
	const char *src;
};

/*
 * Stores whole cache lines straight to memory. An ordinary store first fetches its line, often from
 * the CPU that last read the buffer. memcpy() avoids that only past the size of the largest cache.
 */
static void copy_past_caches(char *dst, const char *src, size_t len)
{
	size_t done = 0;

#ifdef __SSE2__
	done = min_u64(-(uintptr_t)dst % CACHE_LINE, len);
	memcpy(dst, src, done);
	for (; len - done >= CACHE_LINE; done += CACHE_LINE) {
#pragma GCC unroll 4
		for (size_t i = 0; i < CACHE_LINE; i += sizeof(__m128i))
			_mm_stream_si128((void *)(dst + done + i),
					 _mm_loadu_si128((void *)(src + done + i)));
	}
	/* A later release does not order such stores. */
	_mm_sfence();
#endif
	memcpy(dst + done, src + done, len - done);
}

/*
 * Given much more than a grain at once, glibc's memcpy() may pass over the string instruction,
 * which writes whole cache lines without first fetching them.
 */
static void copy_range_cached(size_t begin, size_t end, void *arg)
{
	const struct copy *copy = arg;

	for (size_t at = begin; at < end; at += COPY_GRAIN)
		memcpy(copy->dst + at, copy->src + at, min_u64(end - at, COPY_GRAIN));
}

static void copy_range_uncached(size_t begin, size_t end, void *arg)
{
	const struct copy *copy = arg;

	copy_past_caches(copy->dst + begin, copy->src + begin, end - begin);
}

/* Out of line, so that a small copy is one comparison and a jump to memcpy(). */
static __attribute__((noinline)) void copy_large(struct stage_thread_pool *pool, void *dst,
						 const void *src, size_t len)
{
	struct copy copy = { .dst = dst, .src = src };
	int limit = pool ? stage_thread_pool_parallelism(pool) : 1;
	/* A helper that takes a CPU from the consumer slows the hand-off down. */
	int idle = limit > 1 ? cpus_idle() : 0;

	limit = stage_set_max_parallelism(idle < limit ? idle + 1 : limit);
	stage_parallel_for(pool, len, COPY_GRAIN,
			   len <= CACHED_COPY_MAX ? copy_range_cached : copy_range_uncached, &copy);
	stage_set_max_parallelism(limit);
}

void stage_parallel_memcpy(struct stage_thread_pool *pool, void *dst, const void *src, size_t len)
{
	if (likely(len < PARALLEL_COPY_MIN))
		memcpy(dst, src, len);
	else
		copy_large(pool, dst, src, len);
}
