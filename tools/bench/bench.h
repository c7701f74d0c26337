/* The workloads: one producer hands numbered 64-byte items to one consumer, which checks each. */
#ifndef BENCH_H
#define BENCH_H

#include <stage.h>

#define ITEM_BYTES 64
#define CAPACITY   1024 /* items that may be staged at once */
#define WINDOW	   256	/* requests in flight on each side's ring */

/* Each runs in a process of its own, and returns the seconds that @items took. */
typedef double workload_fn(int64_t items);
workload_fn condvar_threads, batched_threads, blocking_threads, batched_processes;

/* Ends the run with the library's message if @ret is an error. */
int must(int ret);
__attribute__((noreturn)) void die(const char *message);

static inline double seconds_now(void)
{
	return (double)stage_deadline(0) / STAGE_SEC;
}

/* The same work for every workload, so that none gains by skipping it. */
static inline void item_stamp(void *item, int64_t key)
{
	__builtin_memcpy(item, &key, sizeof(key));
}

static inline void item_check(const void *item, int64_t key)
{
	if (__builtin_memcmp(item, &key, sizeof(key)) != 0)
		die("an item arrived under the wrong key");
}

#endif
