/*
 * Fails one of the library's allocations or system calls, and keeps count of what it holds. The
 * linker's --wrap brings the calls here: INJECTED in Makefile.inc lists them.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

/* May lie in memory that several processes share. */
struct fault {
	atomic_int countdown;	  /* the call that takes it from 1 to 0 fails */
	const char *_Atomic call; /* its name, once it has */
};

/* Counts the calls of this thread, or of the threads that the library starts. NULL stops. */
void inject_here(struct fault *fault);
void inject_in_library_threads(struct fault *fault);

/* Blocks of memory that were allocated and not freed. */
long inject_live_blocks(void);
