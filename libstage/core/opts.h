/* Reading option structs that start with their size. */
#pragma once

#include <stddef.h>

/* Fills @dst from the caller's @src, which may be NULL, shorter or longer. 0 or -EINVAL. */
int opts_copy(void *dst, size_t size, const void *src);
