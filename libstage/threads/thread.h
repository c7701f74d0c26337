/* The one way in which the library starts a thread. */
#pragma once

#include <pthread.h>

/* Returns 0 once the thread is running, or -ENOMEM. @name has at most 15 characters. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *arg), void *arg);
