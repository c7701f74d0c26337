/* The stand-in is as strict as the other tests rely on it to be. */
#include <sys/mman.h>
#include <unistd.h>

#include "gpu/gpu-rig.h"

#define GRANULE (2 << 20)

FIXTURE(standin)
{
	CUstream stream;
	CUdeviceptr device;
	size_t page;
	char *host; /* two pages, of which the first is pinned */
};

FIXTURE_SETUP(standin)
{
	cuda_begin();
	ASSERT_TRUE(standin);
	self->page = getpagesize();
	self->device = side_words(_metadata, 0, self->page, 1);
	self->stream = side_stream(_metadata, 0);
	self->host = mmap(NULL, 2 * self->page, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
			  -1, 0);
	ASSERT_CUDA(cuMemHostRegister(self->host, self->page, CU_MEMHOSTREGISTER_PORTABLE));
}

FIXTURE_TEARDOWN(standin)
{
	EXPECT_EQ(CUDA_SUCCESS, cuMemHostUnregister(self->host));
	cuda_end(_metadata);
}

static void expect_one_violation(TH_CASE)
{
	EXPECT_EQ(1, atomic_exchange(&standin->violations, 0));
}

TEST_F(standin, the_cpu_cannot_read_device_memory)
{
	int fds[2];

	ASSERT_EQ(0, pipe(fds));
	EXPECT_EQ(-1, write(fds[1], (void *)(uintptr_t)self->device, 1));
	EXPECT_EQ(EFAULT, errno);
}

TEST_F(standin, a_pinned_copy_ends_later)
{
	copies_hold();
	ASSERT_CUDA(cuMemcpyDtoHAsync(self->host, self->device, 4, self->stream));
	WAIT_UNTIL(standin->waiting);
	EXPECT_EQ(0, self->host[0]);
	copies_resume();
	ASSERT_CUDA(cuStreamSynchronize(self->stream));
	EXPECT_NE(0, self->host[0]);
}

TEST_F(standin, a_copy_stays_within_one_registration_and_one_card)
{
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE,
		  cuMemcpyHtoDAsync(self->device, self->host, 2 * self->page, self->stream));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE,
		  cuMemcpyHtoDAsync(self->device, self->host, 4, side_stream(_metadata, 1)));
}

TEST_F(standin, discarding_a_pinned_page_is_noticed)
{
	ASSERT_EQ(0, madvise(self->host, self->page, MADV_REMOVE));
	ASSERT_CUDA(cuMemcpyHtoDAsync(self->device, self->host, 4, self->stream));
	ASSERT_CUDA(cuStreamSynchronize(self->stream));
	expect_one_violation(_metadata);
}

TEST_F(standin, a_call_needs_a_context)
{
	CUcontext context;
	CUevent event;

	ASSERT_CUDA(cuCtxPopCurrent(&context));
	EXPECT_EQ(CUDA_ERROR_INVALID_CONTEXT, cuEventCreate(&event, 0));
	ASSERT_CUDA(cuCtxPushCurrent(context));
	expect_one_violation(_metadata);
}

TEST_F(standin, a_mapping_needs_whole_granules_and_access)
{
	const CUmemAllocationProp prop = { CU_MEM_ALLOCATION_TYPE_PINNED,
					   .location = { CU_MEM_LOCATION_TYPE_DEVICE } };
	CUmemGenericAllocationHandle handle;
	CUdeviceptr address;

	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemCreate(&handle, GRANULE / 2, &prop, 0));
	ASSERT_CUDA(cuMemCreate(&handle, GRANULE, &prop, 0));
	ASSERT_CUDA(cuMemAddressReserve(&address, GRANULE, 0, 0, 0));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemMap(address, GRANULE, GRANULE, handle, 0));
	ASSERT_CUDA(cuMemMap(address, GRANULE, 0, handle, 0));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE,
		  cuMemcpyHtoDAsync(address, self->host, 4, self->stream));
	ASSERT_CUDA(cuMemRelease(handle));
	ASSERT_CUDA(cuMemFree(address));
}

TEST_F(standin, a_forked_child_gets_nothing)
{
	pid_t child = child_fork(_metadata);

	if (!child) {
		EXPECT_EQ(CUDA_ERROR_NOT_INITIALIZED, cuInit(0));
		EXPECT_EQ(1, standin_counts().calls);
		child_exit();
	}
	child_wait(_metadata, child);
}

TEST_HARNESS_MAIN
