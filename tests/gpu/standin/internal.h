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
	CUstream legacy_stream;
};

/* It stays in its context's list after it is destroyed, so that no other takes its handle. */
struct CUstream_st {
	struct list link;
	CUcontext context;
	struct list queue;
	uint64_t queued, done;
	int refs; /* its context, its events and its waiters */
	bool destroyed;
	pid_t owner; /* the thread whose per-thread default stream this is, or 0 */
	bool blocking;
	CUgraph capture;
	pthread_t thread;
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
extern __thread bool in_host_function;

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

/* As ENTER(), for a call that a stream capture may prohibit. */
#define ENTER_UNSAFE(needs)         \
	ENTER(needs);               \
	if (capture_check_unsafe()) \
	return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

/* As ENTER(), and declares @stream as what @handle names. */
#define ENTER_STREAM(stream, handle, needs)                   \
	ENTER(needs);                                         \
	struct CUstream_st *const stream = stream_of(handle); \
	if (!(stream))                                        \
	return CUDA_ERROR_INVALID_HANDLE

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
	bool needs_permit, pinned;
	CUdeviceptr dst, src; /* on the host or the device */
	size_t size;
	CUhostFn function;
	void *arg;
	CUstream after; /* whose first @size works this one waits for */
};

void work_append(struct list *list, struct work work);
/* NULL for a stream of another context. Aborts on one that was destroyed, or never was. */
CUstream stream_of(CUstream handle);
/* Whether one is the legacy stream and the other a blocking stream of the same context. */
bool streams_synchronise(CUstream one, CUstream other);
/* Waits, as a synchronising call does, for the work that the current context has queued. */
void streams_stall(void);
/* With @wait, returns only once the work is done. */
CUresult stream_queue(CUstream stream, struct work work, bool wait);
/* Whether queued work still names any of these addresses. */
bool streams_use(uintptr_t start, size_t size);
void streams_end_context(CUcontext context);

/* capture.c. The two checks invalidate each capture that forbids the call. */
CUresult capture_check_unsafe(void);
CUresult capture_check_context(void);
/* The capture that a use of @stream would implicitly wait for, or NULL. */
CUgraph capture_behind(CUstream stream);
CUresult capture_add(CUgraph capture, struct work work);
/* Returns @result. */
CUresult capture_invalidate(CUgraph capture, CUresult result);
