#include "threads/worker.h"

#include <stdlib.h>

#include "core/error.h"
#include "threads/thread.h"

struct worker {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	struct list tasks;
	bool stopping;
	bool detached; /* stopped by one of its own tasks, so the thread frees it */
	pthread_t thread;
};

static void worker_free(struct worker *worker)
{
	pthread_cond_destroy(&worker->changed);
	pthread_mutex_destroy(&worker->lock);
	free(worker);
}

static struct task *next_task(struct worker *worker)
{
	struct task *task;

	pthread_mutex_lock(&worker->lock);
	while (!(task = list_first(&worker->tasks, struct task, link)) && !worker->stopping)
		pthread_cond_wait(&worker->changed, &worker->lock);
	if (task)
		list_del(&task->link);
	pthread_mutex_unlock(&worker->lock);
	return task;
}

static void *work(void *arg)
{
	struct worker *worker = arg;
	struct task *task;

	while ((task = next_task(worker)))
		task->run(task);
	if (worker->detached)
		worker_free(worker);
	return NULL;
}

int worker_start(struct worker **workerp, const char *name)
{
	struct worker *worker;
	int ret;

	if (*workerp)
		return 0;
	worker = calloc(1, sizeof(*worker));
	if (!worker)
		return fail_nomem();
	pthread_mutex_init(&worker->lock, NULL);
	pthread_cond_init(&worker->changed, NULL);
	list_init(&worker->tasks);
	ret = thread_start(&worker->thread, name, work, worker);
	if (ret) {
		worker_free(worker);
		return ret;
	}
	*workerp = worker;
	return 0;
}

void worker_stop(struct worker *worker)
{
	if (!worker)
		return;
	pthread_mutex_lock(&worker->lock);
	worker->stopping = true;
	pthread_cond_signal(&worker->changed);
	pthread_mutex_unlock(&worker->lock);

	if (pthread_equal(worker->thread, pthread_self())) {
		worker->detached = true;
		pthread_detach(worker->thread);
		return;
	}
	pthread_join(worker->thread, NULL);
	worker_free(worker);
}

void worker_add(struct worker *worker, struct task *task, void (*run)(struct task *task))
{
	task->run = run;
	pthread_mutex_lock(&worker->lock);
	list_add_tail(&worker->tasks, &task->link);
	pthread_cond_signal(&worker->changed);
	pthread_mutex_unlock(&worker->lock);
}
