/* What the parts of the stand-in share. One lock guards all of it. */
#pragma once

#include <cuda.h>
#include <pthread.h>

#include "core/containers/list.h"
#include "gpu/standin/standin.h"

#define GRANULARITY (2 << 20)

struct CUctx_st {
	int card; /* its number in the machine, which no environment changes */
	int refs;
	CUresult fault;
	uint64_t memory_used;
	struct list streams;
	CUstream default_stream;
};

struct driver {
	pthread_mutex_t lock;
	pthread_cond_t progress;
	bool initialised, forked;
	int nr_visible;
	struct CUctx_st contexts[STANDIN_MAX_CARDS]; /* by ordinal */
	struct standin *control;
	atomic_int calls, main_thread_calls, objects;
};

extern struct driver driver;

enum needs {
	NEEDS_NOTHING,
	NEEDS_INIT,
	NEEDS_CONTEXT,
	/* Destroying things still works after a fault. */
	NEEDS_ANY_CONTEXT,
};

CUresult call_enter(const char *name, enum needs needs);
void call_leave(const CUresult *entered);

/* Starts every call: returns if it is to fail, and otherwise holds the lock until it returns. */
#define ENTER(needs)                                                                               \
	__attribute__((cleanup(call_leave))) const CUresult entered = call_enter(__func__, needs); \
	if (entered)                                                                               \
	return entered

/* Reports a misuse, and returns @result. */
__printf(2, 3) CUresult violation(CUresult result, const char *fmt, ...);
CUcontext current_context(void);
/* NULL if there is no such ordinal. */
CUcontext context_of(CUdevice device);

/* Zeroed and counted. A test cannot go on without memory, so this aborts. */
void *object_new(size_t size);
void object_free(void *object);

/* memory.c: the bytes behind device memory that @context may use; otherwise NULL. */
char *device_bytes(CUcontext context, CUdeviceptr address, size_t size);

/* host.c */
enum host_kind {
	HOST_PAGEABLE,
	HOST_PINNED,
	HOST_MIXED, /* no one registration holds it all */
};
enum host_kind host_kind(const void *start, size_t size);
void host_check_pages(const void *start, size_t size);

/* stream.c */
struct work {
	struct list link;
	/* Called under the lock, and not at all in a context that has had a fault. */
	void (*run)(CUcontext context, const struct work *work);
	bool needs_permit;
	CUdeviceptr dst, src; /* on the host or the device */
	size_t size;
	CUhostFn function;
	void *arg;
};

/* With @wait, returns only once the work is done. */
CUresult stream_queue(CUstream stream, struct work work, bool wait);
/* Whether queued work still names any of these addresses. */
bool streams_use(uintptr_t start, size_t size);
void streams_end_context(CUcontext context);
