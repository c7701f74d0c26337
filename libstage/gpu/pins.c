#include "gpu/pins.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/util.h"

void gpu_pins_init(struct gpu_pins *pins)
{
	*pins = (struct gpu_pins){ .pins = NULL };
	pthread_mutex_init(&pins->lock, NULL);
}

void gpu_pins_destroy(struct gpu_pins *pins)
{
	gpu_pins_drop(pins);
	free(pins->pins);
	pthread_mutex_destroy(&pins->lock);
}

/* The index of the first pin that ends after @address. */
static size_t find(const struct gpu_pins *pins, uintptr_t address)
{
	size_t low = 0, high = pins->count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (pins->pins[middle].end > address)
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

/* Pins the pages from @start up to @end, or up to the pin at @index if that comes first. */
static bool insert(struct gpu_pins *pins, size_t index, struct gpu_card *card, uintptr_t start,
		   uintptr_t end)
{
	struct gpu_pin pin = { align_down(start, getpagesize()), align_up(end, getpagesize()),
			       card };

	if (pins->refused || !make_room(pins))
		return false;
	if (index < pins->count)
		pin.end = min_u64(pin.end, pins->pins[index].start);
	pins->refused = gpu_pin(card, (void *)pin.start, pin.end - pin.start);
	if (pins->refused)
		return false;
	memmove(&pins->pins[index + 1], &pins->pins[index], (pins->count - index) * sizeof(pin));
	pins->pins[index] = pin;
	pins->count++;
	return true;
}

size_t gpu_pins_cover(struct gpu_pins *pins, struct gpu_card *card, const void *start, size_t size)
{
	uintptr_t address = (uintptr_t)start;
	size_t index, covered = 0;

	pthread_mutex_lock(&pins->lock);
	index = find(pins, address);
	if ((index < pins->count && pins->pins[index].start <= address) ||
	    insert(pins, index, card, address, address + size))
		covered = min_u64(size, pins->pins[index].end - address);
	pthread_mutex_unlock(&pins->lock);
	return covered;
}

void gpu_pins_drop(struct gpu_pins *pins)
{
	pthread_mutex_lock(&pins->lock);
	for (size_t i = 0; i < pins->count; i++)
		gpu_unpin(pins->pins[i].card, (void *)pins->pins[i].start);
	pins->count = 0;
	pins->refused = false;
	pthread_mutex_unlock(&pins->lock);
}
