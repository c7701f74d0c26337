#include "net/gateway/runner.h"

#include <sys/eventfd.h>

/* How often a runner polls its descriptors while its only task is busy. */
#define LOOK_PERIOD STAGE_MSEC

void task_wake(struct task *task)
{
	if (list_empty(&task->runnable))
		list_add_tail(&task->runner->runnable, &task->runnable);
}

void task_post(struct task *task)
{
	struct runner *runner = task->runner;

	pthread_mutex_lock(&runner->lock);
	if (list_empty(&runner->posted))
		eventfd_write(runner->bell.fd, 1);
	if (list_empty(&task->posted))
		list_add_tail(&runner->posted, &task->posted);
	pthread_mutex_unlock(&runner->lock);
}

static void clear_timer(struct task *task)
{
	if (task->timed)
		rank_queue_del(&task->runner->timers, &task->timer);
	task->timed = false;
}

void task_end(struct task *task)
{
	struct runner *runner = task->runner;

	pthread_mutex_lock(&runner->lock);
	list_del(&task->posted);
	pthread_mutex_unlock(&runner->lock);
	list_del(&task->link);
	list_del(&task->runnable);
	add_fetch(&runner->nr_tasks, -1);
}

void runner_add(struct runner *runner, struct task *task, uint64_t (*run)(struct task *task))
{
	*task = (struct task){ run, runner };
	list_init(&task->link);
	list_init(&task->runnable);
	list_init(&task->posted);
	add_fetch(&runner->nr_tasks, 1);
	task_post(task);
}

void runner_close(struct runner *runner)
{
	store_release(&runner->closed, true);
	eventfd_write(runner->bell.fd, 1);
}

static void on_bell(struct watch *watch)
{
	struct runner *runner = container_of(watch, struct runner, bell);
	struct task *task;
	eventfd_t count;

	pthread_mutex_lock(&runner->lock);
	eventfd_read(watch->fd, &count);
	while ((task = list_first(&runner->posted, struct task, posted))) {
		list_del(&task->posted);
		if (list_empty(&task->link))
			list_add_tail(&runner->tasks, &task->link);
		task_wake(task);
	}
	pthread_mutex_unlock(&runner->lock);
}

static void on_stop(struct watch *watch)
{
	struct runner *runner = container_of(watch, struct runner, stop);
	struct task *task;

	runner->stopping = true;
	loop_del(runner->loop, watch);
	list_for_each(task, &runner->tasks, link)
		task_wake(task);
}

static void run_task(struct task *task)
{
	uint64_t due;

	list_del(&task->runnable);
	clear_timer(task);
	due = task->run(task);
	if (due == LOOP_NO_SLEEP) {
		task_wake(task);
	} else if (due != TASK_OVER) {
		rank_queue_add(&task->runner->timers, &task->timer, (int64_t)due);
		task->timed = true;
	}
}

/* Gives one turn to each task that is runnable or due. Returns when to do so again. */
static uint64_t run_round(struct runner *runner, uint64_t now)
{
	struct rank_node *timer;
	struct task *last;

	while ((timer = rank_queue_first(&runner->timers)) && (uint64_t)timer->rank <= now) {
		struct task *task = container_of(timer, struct task, timer);

		clear_timer(task);
		task_wake(task);
	}
	last = list_last(&runner->runnable, struct task, runnable);
	for (bool more = last; more;) {
		struct task *task = list_first(&runner->runnable, struct task, runnable);

		more = task != last;
		run_task(task);
	}
	if (!list_empty(&runner->runnable))
		return LOOP_NO_SLEEP;
	timer = rank_queue_first(&runner->timers);
	return timer ? timer->rank : 0;
}

void runner_run(struct runner *runner)
{
	uint64_t next_look = 0;

	for (;;) {
		uint64_t now = clock_now(), deadline = run_round(runner, now);
		bool closed = load_acquire(&runner->closed);
		unsigned int nr_tasks = load_acquire(&runner->nr_tasks);

		if (closed && !nr_tasks)
			return;
		if (deadline == LOOP_NO_SLEEP && nr_tasks == 1 && now < next_look)
			continue;
		/* It fails only while the kernel is short of memory, and loses no event then. */
		loop_wait(runner->loop, deadline);
		next_look = clock_now() + LOOK_PERIOD;
	}
}

int runner_init(struct runner *runner, int io, int stop_fd)
{
	int ret;

	*runner = (struct runner){ .stop = { stop_fd, on_stop }, .bell.ready = on_bell };
	list_init(&runner->tasks);
	list_init(&runner->runnable);
	list_init(&runner->posted);
	pthread_mutex_init(&runner->lock, NULL);
	runner->bell.fd = fd_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (runner->bell.fd < 0)
		return fail_errno("cannot create an eventfd");
	ret = loop_new(io, &runner->loop);
	if (!ret)
		ret = loop_add(runner->loop, &runner->stop);
	return ret ? ret : loop_add(runner->loop, &runner->bell);
}

void runner_destroy(struct runner *runner)
{
	loop_free(runner->loop);
	fd_close(runner->bell.fd);
	pthread_mutex_destroy(&runner->lock);
}
