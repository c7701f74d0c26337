/* Device memory that other processes can map, and pinned host memory. */
#include <fcntl.h>

#include "gpu/cuda_calls.h"
#include "io/fd.h"

#define BY_DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

static CUmemLocation location_of(const struct gpu_card *card)
{
	return (CUmemLocation){ .type = CU_MEM_LOCATION_TYPE_DEVICE, .id = card->device };
}

static int map_at(struct gpu_card *card, CUdeviceptr address, uint64_t size,
		  CUmemGenericAllocationHandle handle)
{
	const CUmemAccessDesc access = { location_of(card), CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
	int ret = card_call(card, MemMap, address, size, 0, handle, 0);

	if (ret)
		return ret;
	ret = card_call(card, MemSetAccess, address, size, &access, 1);
	if (ret)
		card_call_quietly(card, MemUnmap, address, size);
	return ret;
}

/* Releases @handle. The memory lasts for as long as a mapping or a descriptor does. */
static int map(struct gpu_card *card, CUmemGenericAllocationHandle handle, uint64_t size,
	       struct gpu_mapping *mapping)
{
	CUdeviceptr address = 0;
	int ret = card_call(card, MemAddressReserve, &address, size, 0, 0, 0);

	if (!ret) {
		ret = map_at(card, address, size, handle);
		if (ret)
			card_call_quietly(card, MemAddressFree, address, size);
	}
	card_call_quietly(card, MemRelease, handle);
	*mapping = (struct gpu_mapping){ address, size };
	return ret;
}

static bool can_share(const struct gpu_card *card)
{
	int supported = 0;

	card->driver->DeviceGetAttribute(
		&supported, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
		card->device);
	return supported;
}

static int share(struct gpu_card *card, CUmemGenericAllocationHandle handle, int *fd)
{
	int ret = card_call(card, MemExportToShareableHandle, fd, handle, BY_DESCRIPTOR, 0);

	if (ret)
		return ret;
	fcntl(*fd, F_SETFD, FD_CLOEXEC);
	return fd_own(*fd) < 0 ? fail_nomem() : 0;
}

int gpu_map_new(struct gpu_card *card, uint64_t size, struct gpu_mapping *mapping, int *fd)
{
	const CUmemAllocationProp prop = {
		.type = CU_MEM_ALLOCATION_TYPE_PINNED,
		.requestedHandleTypes = can_share(card) ? BY_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
		.location = location_of(card),
	};
	CUmemGenericAllocationHandle handle = 0;
	size_t grain = 1;
	int ret = card_call(card, MemGetAllocationGranularity, &grain, &prop,
			    CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);

	size = (size + grain - 1) / grain * grain;
	ret = ret ?: card_call(card, MemCreate, &handle, size, &prop, 0);
	if (ret)
		return ret;
	*fd = -1;
	ret = prop.requestedHandleTypes ? share(card, handle, fd) : 0;
	if (ret) {
		card_call_quietly(card, MemRelease, handle);
		return ret;
	}
	ret = map(card, handle, size, mapping);
	if (ret)
		fd_close(*fd);
	return ret;
}

int gpu_map_import(struct gpu_card *card, int fd, uint64_t size, struct gpu_mapping *mapping)
{
	CUmemGenericAllocationHandle handle = 0;
	int ret = card_call(card, MemImportFromShareableHandle, &handle, (void *)(intptr_t)fd,
			    BY_DESCRIPTOR);

	return ret ?: map(card, handle, size, mapping);
}

void gpu_unmap(struct gpu_card *card, const struct gpu_mapping *mapping)
{
	card_call_quietly(card, MemUnmap, mapping->address, mapping->size);
	card_call_quietly(card, MemAddressFree, mapping->address, mapping->size);
}

int gpu_private_alloc(struct gpu_card *card, size_t size, void **memory)
{
	CUdeviceptr address = 0;
	int ret = card_call(card, MemAlloc, &address, size ?: 1);

	*memory = (void *)(uintptr_t)address;
	return ret;
}

void gpu_private_free(struct gpu_card *card, void *memory)
{
	if (memory)
		card_call_quietly(card, MemFree, (uintptr_t)memory);
}

int gpu_pin(struct gpu_card *card, void *start, size_t size)
{
	return card_call(card, MemHostRegister, start, size, CU_MEMHOSTREGISTER_PORTABLE);
}

void gpu_unpin(struct gpu_card *card, void *start)
{
	card_call_quietly(card, MemHostUnregister, start);
}

int gpu_pinned_alloc(struct gpu_card *card, size_t size, void **memory)
{
	return card_call(card, MemHostAlloc, memory, size, CU_MEMHOSTALLOC_PORTABLE);
}

void gpu_pinned_free(struct gpu_card *card, void *memory)
{
	if (memory)
		card_call_quietly(card, MemFreeHost, memory);
}
