/*
 * The parts of the host's pool that are pinned, so that cards copy straight from and to them.
 *
 * The pool is sparse and huge, so only pages that a copy needs are pinned. That is slow and the
 * pool reuses its pages, so they stay pinned. Any thread may call gpu_pins_cover().
 */
#pragma once

#include <pthread.h>

#include "gpu/driver.h"

struct gpu_pin {
	uintptr_t start, end;
	struct gpu_card *card; /* whose context registered it */
};

struct gpu_pins {
	pthread_mutex_t lock;
	struct gpu_pin *pins; /* in order, and disjoint */
	size_t count, room;
	bool refused; /* a pin has failed; none is tried until gpu_pins_drop() */
};

void gpu_pins_init(struct gpu_pins *pins);
void gpu_pins_destroy(struct gpu_pins *pins);
/*
 * Pins memory at @start as needed. Returns how many of the @size bytes lie in one registration,
 * which is all that one copy may span, or 0 if the first byte cannot be pinned.
 */
size_t gpu_pins_cover(struct gpu_pins *pins, struct gpu_card *card, const void *start, size_t size);
/* Unpins everything. No copy may be using any of it. */
void gpu_pins_drop(struct gpu_pins *pins);
