/* Device memory. Its addresses are inaccessible, and its bytes lie in a file mapped elsewhere. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gpu/standin/internal.h"

/* A byte after the memory, in the file, names the card. */
struct allocation {
	int fd, refs;
	char card;
	bool shareable;
	size_t size;
	char *bytes;
	CUcontext payer; /* NULL if it was imported */
};

/* Reserved addresses, and what is mapped there. */
struct range {
	struct list link;
	CUdeviceptr address;
	size_t size;
	struct allocation *allocation;
	unsigned int access; /* a bit for each card */
};

static struct list ranges = { &ranges, &ranges };

static struct range *find_range(CUdeviceptr address)
{
	struct range *range;

	list_for_each(range, &ranges, link)
		if (address - range->address < range->size)
			break;
	return range;
}

/* Only a whole range will do, for each of the calls that take one. */
static struct range *exact_range(CUdeviceptr address, size_t size, bool mapped)
{
	struct range *range = find_range(address);

	if (range && range->address == address && range->size == size &&
	    !!range->allocation == mapped)
		return range;
	violation(CUDA_SUCCESS, "%#llx is not a whole %s range of %zu bytes", address,
		  mapped ? "mapped" : "unmapped", size);
	return NULL;
}

char *device_bytes(CUcontext context, CUdeviceptr address, size_t size)
{
	struct range *range = find_range(address);

	if (!range || !(range->access & BIT(context->card)) ||
	    size > range->size - (address - range->address))
		return NULL;
	return range->allocation->bytes + (address - range->address);
}

static struct allocation *allocation_new(int fd, size_t size)
{
	char *bytes = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	struct allocation *allocation;

	if (bytes == MAP_FAILED)
		abort();
	allocation = object_new(sizeof(*allocation));
	*allocation = (struct allocation){ fd, 1, bytes[size], .size = size, .bytes = bytes };
	return allocation;
}

static void allocation_put(struct allocation *allocation)
{
	if (--allocation->refs)
		return;
	if (allocation->payer)
		allocation->payer->memory_used -= allocation->size;
	munmap(allocation->bytes, allocation->size + 1);
	close(allocation->fd);
	object_free(allocation);
}

static struct allocation *from_handle(CUmemGenericAllocationHandle handle)
{
	return (struct allocation *)(uintptr_t)handle;
}

static CUcontext context_at(CUmemLocation location)
{
	return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? context_of(location.id) : NULL;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
				       CUmemAllocationGranularity_flags option)
{
	ENTER(NEEDS_INIT);
	*granularity = GRANULARITY;
	return context_at(prop->location) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
		     const CUmemAllocationProp *prop, unsigned long long flags)
{
	CUcontext context = context_at(prop->location);
	struct allocation *allocation;
	int fd;

	ENTER_UNSAFE(NEEDS_CONTEXT);
	if (!context || !size || size % GRANULARITY || flags ||
	    prop->type != CU_MEM_ALLOCATION_TYPE_PINNED)
		return CUDA_ERROR_INVALID_VALUE;
	if (prop->requestedHandleTypes && driver.control->cannot_share)
		return CUDA_ERROR_NOT_SUPPORTED;
	if (size > driver.control->card_memory - context->memory_used)
		return CUDA_ERROR_OUT_OF_MEMORY;
	fd = memfd_create("standin-device", MFD_CLOEXEC);
	if (fd < 0 || pwrite(fd, &(char){ (char)context->card }, 1, (off_t)size) != 1)
		abort();
	allocation = allocation_new(fd, size);
	allocation->shareable =
		prop->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
	allocation->payer = context;
	context->memory_used += size;
	*handle = (uintptr_t)allocation;
	return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
	ENTER(NEEDS_ANY_CONTEXT);
	allocation_put(from_handle(handle));
	return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
				      CUmemAllocationHandleType handleType,
				      unsigned long long flags)
{
	int *fd = shareableHandle;

	ENTER(NEEDS_CONTEXT);
	if (handleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || flags ||
	    !from_handle(handle)->shareable)
		return CUDA_ERROR_INVALID_VALUE;
	*fd = dup(from_handle(handle)->fd);
	return *fd < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
					CUmemAllocationHandleType shHandleType)
{
	int fd = (int)(intptr_t)osHandle;
	struct stat st;

	ENTER(NEEDS_CONTEXT);
	if (shHandleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || fstat(fd, &st) ||
	    st.st_size % GRANULARITY != 1)
		return CUDA_ERROR_INVALID_VALUE;
	fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	if (fd < 0)
		return CUDA_ERROR_OPERATING_SYSTEM;
	*handle = (uintptr_t)allocation_new(fd, st.st_size - 1);
	return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
			     unsigned long long flags)
{
	struct range *range;
	void *start;

	ENTER(NEEDS_CONTEXT);
	if (!size || size % GRANULARITY || alignment || addr || flags)
		return CUDA_ERROR_INVALID_VALUE;
	start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (start == MAP_FAILED)
		return CUDA_ERROR_OUT_OF_MEMORY;
	range = object_new(sizeof(*range));
	*range = (struct range){ .address = (uintptr_t)start, .size = size };
	list_add_tail(&ranges, &range->link);
	*ptr = range->address;
	return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
	struct range *range;

	ENTER(NEEDS_ANY_CONTEXT);
	range = exact_range(ptr, size, false);
	if (!range)
		return CUDA_ERROR_INVALID_VALUE;
	munmap((void *)(uintptr_t)ptr, size);
	list_del(&range->link);
	object_free(range);
	return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
		  unsigned long long flags)
{
	struct range *range;

	ENTER(NEEDS_CONTEXT);
	range = exact_range(ptr, size, false);
	if (!range || offset || flags || size != from_handle(handle)->size)
		return CUDA_ERROR_INVALID_VALUE;
	range->allocation = from_handle(handle);
	range->allocation->refs++;
	return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
	struct range *range;

	ENTER_UNSAFE(NEEDS_ANY_CONTEXT);
	range = exact_range(ptr, size, true);
	if (!range)
		return CUDA_ERROR_INVALID_VALUE;
	if (streams_use(ptr, size))
		violation(CUDA_SUCCESS, "device memory was unmapped under queued work");
	streams_stall();
	allocation_put(range->allocation);
	range->allocation = NULL;
	range->access = 0;
	return CUDA_SUCCESS;
}

/* The cards are not peers, so only the one that holds the memory can be given access. */
CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
	CUcontext context = context_at(desc->location);
	struct range *range;

	ENTER_UNSAFE(NEEDS_CONTEXT);
	streams_stall();
	range = exact_range(ptr, size, true);
	if (!range || count != 1 || desc->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
		return CUDA_ERROR_INVALID_VALUE;
	if (!context || context->card != range->allocation->card)
		return CUDA_ERROR_INVALID_DEVICE;
	range->access |= BIT(context->card);
	return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize)
{
	CUmemAccessDesc access = { { CU_MEM_LOCATION_TYPE_DEVICE },
				   CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
	CUmemAllocationProp prop = { .type = CU_MEM_ALLOCATION_TYPE_PINNED };
	size_t size = align_up(bytesize, GRANULARITY);
	CUmemGenericAllocationHandle handle;
	CUresult result;

	{
		ENTER(NEEDS_CONTEXT);
		access.location.id = (int)(current_context() - driver.contexts);
	}
	prop.location = access.location;
	result = cuMemCreate(&handle, size, &prop, 0);
	if (result)
		return result;
	result = cuMemAddressReserve(dptr, size, 0, 0, 0);
	result = result ?: cuMemMap(*dptr, size, 0, handle, 0);
	cuMemRelease(handle);
	return result ?: cuMemSetAccess(*dptr, size, &access, 1);
}

CUresult cuMemFree(CUdeviceptr dptr)
{
	size_t size;

	{
		ENTER_UNSAFE(NEEDS_ANY_CONTEXT);
		streams_stall();
		size = find_range(dptr) ? find_range(dptr)->size : 0;
	}
	return cuMemUnmap(dptr, size) ?: cuMemAddressFree(dptr, size);
}
