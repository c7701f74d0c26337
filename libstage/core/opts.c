#include "core/opts.h"

#include <string.h>

#include "core/error.h"

/* A larger size is taken for uninitialized, since no option struct will grow so large. */
#define MAX_OPTS_SIZE 4096

int opts_copy(void *dst, size_t size, const void *src)
{
	size_t given;

	memset(dst, 0, size);
	if (!src)
		return 0;
	given = *(const size_t *)src;
	if (given < sizeof(size_t) || given > MAX_OPTS_SIZE || given % sizeof(uint32_t))
		return fail(-EINVAL, "the options' size is %zu: set it to their sizeof", given);
	if (given > size && !all_zero((const char *)src + size, given - size))
		return fail(-EINVAL, "the options set a member that this libstage does not know");
	memcpy(dst, src, min_u64(given, size));
	return 0;
}
