/* A thread that runs tasks one at a time, in order, so that callers need not wait for CUDA. */
#ifndef THREADS_WORKER_H
#define THREADS_WORKER_H

#include "core/containers/list.h"

struct gpu_task {
	struct list link;
	void (*run)(struct gpu_task *task);
};

struct gpu_worker;

/* Does nothing if *@workerp is set already. 0 or -ENOMEM. */
int gpu_worker_start(struct gpu_worker **workerp, const char *name);
/* Runs what is queued, and frees the worker. Takes NULL. Its last task may make this call. */
void gpu_worker_stop(struct gpu_worker *worker);
void gpu_worker_add(struct gpu_worker *worker, struct gpu_task *task,
		    void (*run)(struct gpu_task *task));

#endif
