/*
 * The parts of the host's pool that are pinned, so that cards copy straight from and to them.
 *
 * The pool is sparse and huge, so only the chunks that a copy needs are pinned. That is slow and
 * the pool reuses its pages, so they stay pinned. Any thread may call gpu_pins_cover().
 *
 * Each pin is a second mapping of its pages. If the addresses of the application's own arrays were
 * pinned, its copies from them would return before they had read them, or fail at a pin's end.
 */
#pragma once

#include <pthread.h>

#include "gpu/driver.h"
#include "mem/pool.h"

struct gpu_pin {
	uint64_t start, end; /* offsets in the pool */
	char *mapping;
	struct gpu_card *card; /* whose context registered it */
};

struct gpu_pins {
	const struct pool *pool;
	uint64_t first, chunk; /* where chunks start in the pool, and their size */
	pthread_mutex_t lock;
	struct gpu_pin *pins; /* in order, and disjoint */
	size_t count, room;
	/* After a failure, @skips attempts are skipped. @backoff doubles with each failure. */
	unsigned int skips, backoff;
	uint64_t bytes, failures; /* also read without the lock */
};

void gpu_pins_init(struct gpu_pins *pins, const struct pool *pool);
void gpu_pins_destroy(struct gpu_pins *pins);
/*
 * Pins the pool at *@address as needed, and changes that to the pinned address of the same bytes.
 * Returns how many of the @size bytes lie in one registration, which is all that one copy may span,
 * or 0 if the first byte cannot be pinned.
 */
size_t gpu_pins_cover(struct gpu_pins *pins, struct gpu_card *card, char **address, size_t size);
/* Unpins everything, and returns the offset where it ended. No copy may be using any of it. */
uint64_t gpu_pins_drop(struct gpu_pins *pins);
