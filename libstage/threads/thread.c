#include "threads/thread.h"

#include <semaphore.h>
#include <signal.h>

#include "core/error.h"

struct launch {
	const char *name;
	void *(*run)(void *arg);
	void *arg;
	sem_t running;
};

static void *thread_main(void *data)
{
	struct launch *launch = data;
	void *(*run)(void *arg) = launch->run, *arg = launch->arg;

	pthread_setname_np(pthread_self(), launch->name);
	sem_post(&launch->running);
	return run(arg);
}

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *arg), void *arg)
{
	struct launch launch = { name, run, arg };
	sigset_t all, saved;
	int err;

	sem_init(&launch.running, 0, 0);
	/* The thread starts with all signals blocked, because they belong to the application. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &saved);
	err = pthread_create(thread, NULL, thread_main, &launch);
	pthread_sigmask(SIG_SETMASK, &saved, NULL);
	/*
	 * Wait for the thread, because the caller may fork next. A starting thread allocates, and
	 * an allocator that is not fork-safe, such as ASan's, would stay locked in the child.
	 */
	while (!err && sem_wait(&launch.running))
		;
	sem_destroy(&launch.running);
	if (err)
		error_set_system(err, "cannot start thread %s", name);
	return err ? -ENOMEM : 0;
}
