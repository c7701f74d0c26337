/**
 * DOC: Threads
 *
 * The CPU's thread pool, with a parallel loop and a parallel copy. It needs no server.
 */
#ifndef STAGE_THREADS_H
#define STAGE_THREADS_H

#include <stage/base.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * struct stage_thread_pool - Threads that share loops and copies with their caller.
 *
 * Any number of threads may run jobs on a pool at once. In a forked child an inherited pool runs
 * each job on the calling thread, and can be freed.
 */
struct stage_thread_pool;

/**
 * define STAGE_MAX_POOL_THREADS - The largest size for stage_thread_pool_new().
 */
#define STAGE_MAX_POOL_THREADS 8192

/**
 * stage_thread_pool_new() - Create a pool, whose threads start with the first job that needs them.
 * @size: Most threads in one job, the caller included. 0 means the number of CPUs that the
 *	process's affinity and its cgroup's quota allow.
 * @poolp: Receives the pool.
 *
 * Return: 0, -EINVAL unless @size is from 0 to %STAGE_MAX_POOL_THREADS, or -ENOMEM.
 */
STAGE_API int stage_thread_pool_new(int size, struct stage_thread_pool **poolp);

/**
 * stage_thread_pool_free() - End a pool's threads and free it.
 * @pool: May be NULL. No job may be running on it.
 */
STAGE_API void stage_thread_pool_free(struct stage_thread_pool *pool);

/**
 * stage_thread_pool_size() - Tell a pool's size.
 * @pool: The pool.
 *
 * Return: The most threads that one job can have, its caller included.
 */
STAGE_API int stage_thread_pool_size(const struct stage_thread_pool *pool);

/**
 * stage_set_max_parallelism() - Limit the jobs of the calling thread, on every pool.
 * @limit: Most threads in a job, the caller included. Each pool clamps it to between 1 and its
 *	size. A thread starts with INT_MAX.
 *
 * Return: The limit that was in force before.
 */
STAGE_API int stage_set_max_parallelism(int limit);

/**
 * stage_thread_pool_parallelism() - Tell the calling thread's limit on a pool.
 * @pool: The pool.
 *
 * Return: The most threads that a job started now would get, from 1 to the pool's size.
 */
STAGE_API int stage_thread_pool_parallelism(const struct stage_thread_pool *pool);

/**
 * typedef stage_range_fn - Do some items of a stage_parallel_for().
 * @begin: The first item.
 * @end: One past the last.
 * @arg: As given to the loop.
 */
typedef void stage_range_fn(size_t begin, size_t end, void *arg);

/**
 * stage_parallel_for() - Share a loop between the caller and a pool, and wait for its end.
 * @pool: NULL leaves all the work to the caller, as does a pool that cannot start threads.
 * @count: How many items there are.
 * @grain: Fewest items worth giving to a thread; 0 counts as 1. Ranges begin at multiples of it.
 * @fn: Called on ranges that cover each item once, in any order. It must return: it may not end
 *	its thread, jump out, throw, or carry on in a forked child. The pool's threads block all
 *	signals.
 * @arg: Passed to @fn.
 *
 * A loop inside a shared loop stays on the thread that starts it, so that the outer caller's limit
 * covers both.
 */
STAGE_API void stage_parallel_for(struct stage_thread_pool *pool, size_t count, size_t grain,
				  stage_range_fn *fn, void *arg);

/**
 * stage_parallel_memcpy() - Copy memory, which idle CPUs share from 2 MiB up.
 * @pool: May be NULL.
 * @dst: Where to; it does not overlap @src.
 * @src: Where from.
 * @len: How many bytes.
 *
 * On x86-64 a copy of over 4 MiB bypasses the caches, which it would leave before it is read.
 */
STAGE_API void stage_parallel_memcpy(struct stage_thread_pool *pool, void *dst, const void *src,
				     size_t len);

#ifdef __cplusplus
}
#endif

#endif
