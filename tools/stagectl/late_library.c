#include "late_library.h"

#include <dlfcn.h>
#include <stdlib.h>

int late_library_open(const char *feature, const char *soname, void **libraryp)
{
	*libraryp = dlopen(soname, RTLD_NOW | RTLD_LOCAL);
	if (!*libraryp)
		return failure("%s needs a library that cannot be loaded: %s", feature, dlerror());
	return STATUS_DONE;
}

void *late_library_find(void *library, const char *name)
{
	void *function = dlsym(library, name);

	if (!function)
		exit(failure("%s", dlerror()));
	return function;
}
