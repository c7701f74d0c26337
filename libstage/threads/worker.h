/* A thread that runs tasks one at a time, in order, so that callers need not wait for CUDA. */
#pragma once

#include "core/containers/list.h"

struct task {
	struct list link;
	void (*run)(struct task *task);
};

struct worker;

/* Does nothing if *@workerp is set already. 0 or -ENOMEM. */
int worker_start(struct worker **workerp, const char *name);
/* Runs what is queued, and frees the worker. Takes NULL. Its last task may make this call. */
void worker_stop(struct worker *worker);
void worker_add(struct worker *worker, struct task *task, void (*run)(struct task *task));
