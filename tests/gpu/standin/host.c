/* Pinned host memory. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpu/standin/internal.h"

struct pin {
	struct list link;
	char *start;
	size_t size;
	bool allocated; /* rather than registered */
};

static struct list pins = { &pins, &pins };

enum host_kind host_kind(const void *start, size_t size)
{
	uintptr_t first = (uintptr_t)start, end = first + size;
	struct pin *pin;

	list_for_each(pin, &pins, link) {
		uintptr_t low = (uintptr_t)pin->start, high = low + pin->size;

		if (first < high && end > low)
			return first >= low && end <= high ? HOST_PINNED : HOST_MIXED;
	}
	return HOST_PAGEABLE;
}

/* A card would go on using the pages that it was given, whatever has replaced them. */
void host_check_pages(const void *start, size_t size)
{
	size_t page = getpagesize();
	uintptr_t at = align_down((uintptr_t)start, page), end = (uintptr_t)start + size;
	unsigned char present[512];

	for (; at < end; at += sizeof(present) * page) {
		size_t len = min_u64(end - at, sizeof(present) * page);
		bool whole = !mincore((void *)at, len, present);

		for (size_t i = 0; whole && i * page < len; i++)
			whole = present[i] & 1;
		if (!whole) {
			violation(CUDA_SUCCESS, "pinned pages were discarded or unmapped");
			return;
		}
	}
}

static void add_pin(char *start, size_t size, bool allocated)
{
	struct pin *pin = object_new(sizeof(*pin));

	*pin = (struct pin){ .start = start, .size = size, .allocated = allocated };
	streams_stall();
	list_add_tail(&pins, &pin->link);
	driver.control->registrations += !allocated;
	driver.control->pinned_bytes += allocated ? 0 : (long long)size;
}

static CUresult remove_pin(void *start, bool allocated)
{
	struct pin *pin;

	list_for_each(pin, &pins, link)
		if (pin->start == start && pin->allocated == allocated)
			break;
	if (!pin)
		return violation(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "%p is not pinned", start);
	if (streams_use((uintptr_t)start, pin->size))
		violation(CUDA_SUCCESS, "host memory was unpinned under a queued copy");
	streams_stall();
	host_check_pages(start, pin->size);
	driver.control->pinned_bytes -= allocated ? 0 : (long long)pin->size;
	if (allocated)
		munmap(start, pin->size);
	list_del(&pin->link);
	object_free(pin);
	return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned int Flags)
{
	size_t page = getpagesize();

	ENTER_UNSAFE(NEEDS_CONTEXT);
	if (!bytesize || ((uintptr_t)p | bytesize) % page || Flags != CU_MEMHOSTREGISTER_PORTABLE)
		return CUDA_ERROR_INVALID_VALUE;
	if (host_kind(p, bytesize) != HOST_PAGEABLE)
		return violation(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "%p is pinned twice",
				 p);
	/* Pinning faults the pages in. */
	for (size_t at = 0; at < bytesize; at += page)
		(void)*((volatile char *)p + at);
	add_pin(p, bytesize, false);
	return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *p)
{
	ENTER_UNSAFE(NEEDS_ANY_CONTEXT);
	return remove_pin(p, false);
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned int Flags)
{
	void *start;

	ENTER_UNSAFE(NEEDS_CONTEXT);
	start = mmap(NULL, bytesize, PROT_READ | PROT_WRITE,
		     MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	if (start == MAP_FAILED)
		return CUDA_ERROR_OUT_OF_MEMORY;
	add_pin(start, bytesize, true);
	*pp = start;
	return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *p)
{
	ENTER_UNSAFE(NEEDS_ANY_CONTEXT);
	return remove_pin(p, true);
}
