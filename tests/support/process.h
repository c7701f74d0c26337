/* Watching and steering the processes of a test. */
#pragma once

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "support/rig.h"

/* Zeroed memory that later children share. */
void *shared_zeros(TH_CASE, size_t size);
#define SHARED(type) ((type *)shared_zeros(_metadata, sizeof(type)))

/* Sets *@flag, if given, and waits to be killed. */
__attribute__((noreturn)) void child_linger(atomic_int *flag);
/* Returns once SIGSTOP has taken effect. */
void child_stop(TH_CASE, pid_t pid);
/* As fork(), but no pthread_atfork() handler runs. The child only lingers. */
pid_t clone_lingerer(TH_CASE);

/* As container runtimes do. It binds this case's process and its children. */
void refuse_syscall(TH_CASE, int number, int err);

/* Makes a name that no other test has. */
void endpoint_make_up(char *endpoint, size_t size);

unsigned int count_entries(TH_CASE, const char *folder);
unsigned int count_fds(TH_CASE, pid_t pid);
/* Of the mappings whose line in /proc/PID/maps contains @text. */
unsigned int count_mappings(TH_CASE, pid_t pid, const char *text);
/* The memory that is the process's own, in bytes. */
uint64_t private_rss(TH_CASE, pid_t pid);

bool under_sanitizer(void);
uint64_t number_from_env(const char *name, uint64_t fallback);
/* Advances *@state. The same seed gives the same numbers. */
uint64_t next_random(uint64_t *state);
