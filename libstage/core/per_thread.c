#include "core/per_thread.h"

#include <limits.h>

/*
 * After dlopen(), glibc before 2.40 may clobber vector registers when a thread first resolves a TLS
 * descriptor. Behind a call that the compiler cannot see through, none of them is live.
 */
#if __has_attribute(noipa)
#define OPAQUE __attribute__((noipa))
#else
#define OPAQUE __attribute__((noinline))
#endif

OPAQUE struct per_thread *per_thread(void)
{
	static __thread struct per_thread own = { .max_parallelism = INT_MAX };

	return &own;
}
