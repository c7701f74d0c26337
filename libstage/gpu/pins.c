#include "gpu/pins.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "core/util.h"
#include "io/barrier.h"
#include "io/fd.h"

#define MAX_CHUNK (32 << 20)
/* In attempts, of which a bounced copy makes one for every 2 MiB. */
#define MIN_BACKOFF 8
#define MAX_BACKOFF 8192

void gpu_pins_init(struct gpu_pins *pins, const struct pool *pool)
{
	/* Pinning faults a chunk's free pages in, so a chunk is a small part of the limit. */
	uint64_t chunk = min_u64(max_u64(pool->limit / 16, pool->page), MAX_CHUNK);

	*pins = (struct gpu_pins){ pool, pool->large_start, BIT(log2_u64(chunk)) };
	pthread_mutex_init(&pins->lock, NULL);
}

void gpu_pins_destroy(struct gpu_pins *pins)
{
	gpu_pins_drop(pins);
	free(pins->pins);
	pthread_mutex_destroy(&pins->lock);
}

/* The index of the first pin that ends after @offset. */
static size_t find(const struct gpu_pins *pins, uint64_t offset)
{
	size_t low = 0, high = pins->count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (pins->pins[middle].end > offset)
			high = middle;
		else
			low = middle + 1;
	}
	return low;
}

static bool make_room(struct gpu_pins *pins)
{
	size_t room = pins->room * 2 ?: 16;
	struct gpu_pin *more;

	if (pins->count < pins->room)
		return true;
	more = reallocarray(pins->pins, room, sizeof(*more));
	if (!more)
		return false;
	pins->pins = more;
	pins->room = room;
	return true;
}

static bool map_and_pin(const struct pool *pool, struct gpu_pin *pin)
{
	size_t size = pin->end - pin->start;

	/* Hold off fork() until MADV_DONTFORK is set, or a child would keep the memory. */
	fd_lock();
	pin->mapping =
		mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, pool->fd, (off_t)pin->start);
	if (pin->mapping != MAP_FAILED)
		madvise(pin->mapping, size, MADV_DONTFORK);
	fd_unlock();
	if (pin->mapping == MAP_FAILED)
		return false;
	madvise(pin->mapping, size, MADV_DONTDUMP);
	if (!gpu_pin(pin->card, pin->mapping, size))
		return true;
	munmap(pin->mapping, size);
	return false;
}

/* Pins the chunks from @start up to @end, or up to the pin at @index if that comes first. */
static bool insert(struct gpu_pins *pins, size_t index, struct gpu_card *card, uint64_t start,
		   uint64_t end)
{
	uint64_t next = index < pins->count ? pins->pins[index].start : pins->pool->large_end;
	struct gpu_pin pin = {
		.start = pins->first + align_down(start - pins->first, pins->chunk),
		.end = min_u64(pins->first + align_up(end - pins->first, pins->chunk), next),
		.card = card,
	};

	if (pins->skips) {
		pins->skips--;
		return false;
	}
	if (!make_room(pins) || !map_and_pin(pins->pool, &pin)) {
		pins->backoff = min_u64(pins->backoff * 2 ?: MIN_BACKOFF, MAX_BACKOFF);
		pins->skips = pins->backoff;
		add_fetch(&pins->failures, 1);
		return false;
	}
	memmove(&pins->pins[index + 1], &pins->pins[index], (pins->count - index) * sizeof(pin));
	pins->pins[index] = pin;
	pins->count++;
	pins->backoff = 0;
	add_fetch(&pins->bytes, pin.end - pin.start);
	return true;
}

size_t gpu_pins_cover(struct gpu_pins *pins, struct gpu_card *card, char **address, size_t size)
{
	uint64_t offset = *address - pins->pool->shm.base;
	size_t index, covered = 0;

	pthread_mutex_lock(&pins->lock);
	index = find(pins, offset);
	if ((index < pins->count && pins->pins[index].start <= offset) ||
	    insert(pins, index, card, offset, offset + size)) {
		const struct gpu_pin *pin = &pins->pins[index];

		*address = pin->mapping + (offset - pin->start);
		covered = min_u64(size, pin->end - offset);
	}
	pthread_mutex_unlock(&pins->lock);
	return covered;
}

uint64_t gpu_pins_drop(struct gpu_pins *pins)
{
	uint64_t end = 0;

	pthread_mutex_lock(&pins->lock);
	for (size_t i = 0; i < pins->count; i++) {
		const struct gpu_pin *pin = &pins->pins[i];

		gpu_unpin(pin->card, pin->mapping);
		munmap(pin->mapping, pin->end - pin->start);
		end = pin->end;
	}
	pins->count = 0;
	pins->skips = 0;
	store_relaxed(&pins->bytes, 0);
	pthread_mutex_unlock(&pins->lock);
	return end;
}
