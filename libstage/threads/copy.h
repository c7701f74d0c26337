/* The sizes at which stage_parallel_memcpy() changes its ways. */
#pragma once

/* The least size to copy in parallel. A copy must last much longer than waking a thread. */
#define PARALLEL_COPY_MIN (2 << 20)
/* A few buffers of up to this size fit in the cache that CPUs share. Larger copies bypass it. */
#define CACHED_COPY_MAX (4 << 20)
