/* A thread's event loop, and the tasks that take turns on it. Each link of a gateway is a task. */
#pragma once

#include "core/containers/rank_queue.h"
#include "net/module.h"

/* What a turn returns once the task is over. It must have called task_end(). */
#define TASK_OVER 0

struct task {
	/* Takes one turn. Returns when the next is due, LOOP_NO_SLEEP or TASK_OVER. */
	uint64_t (*run)(struct task *task);
	struct runner *runner;
	struct list link, runnable;
	struct list posted; /* under the runner's lock */
	struct rank_node timer;
	bool timed;
};

struct runner {
	struct loop *loop;
	struct watch stop, bell;
	bool stopping; /* the server is ending */
	struct list tasks, runnable;
	struct rank_queue timers;
	unsigned int nr_tasks; /* atomic */

	pthread_mutex_t lock;
	struct list posted;
	bool closed;
};

/* When @stop_fd becomes readable, the runner sets @stopping and wakes all its tasks. */
int runner_init(struct runner *runner, int io, int stop_fd);
/* Harmless after a failed runner_init(). */
void runner_destroy(struct runner *runner);
/* Returns once the runner is closed and has no task. */
void runner_run(struct runner *runner);

/* Any thread may call these three. */
void runner_add(struct runner *runner, struct task *task, uint64_t (*run)(struct task *task));
void runner_close(struct runner *runner);
void task_post(struct task *task);

/* Like task_post(), which gives the task a turn, but only on the runner's own thread. */
void task_wake(struct task *task);
/* In the task's last turn, once no other thread can post it. */
void task_end(struct task *task);
