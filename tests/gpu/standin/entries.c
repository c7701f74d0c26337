/* Finding calls by name and version, and naming errors. */
#include <string.h>

#include "gpu/cuda_calls.h"
#include "gpu/standin/internal.h"

/*
 * The cast of each function to the type that its version promises is implicit, so the compiler
 * checks the library's list of versions against the Toolkit's prototypes.
 */
#define ENTRY(name, version) \
	{ "cu" #name, version, (void *)(PFN_cu##name##_v##version){ cu##name } },

CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
			  CUdriverProcAddressQueryResult *symbolStatus)
{
	const struct {
		const char *name;
		int version;
		void *function;
	} entries[] = { CUDA_CALLS(ENTRY) };

	driver.calls++;
	/* What is missing is no error. */
	*pfn = NULL;
	if (driver.control->missing_call[0] && strcmp(symbol, driver.control->missing_call) == 0)
		return CUDA_SUCCESS;
	for (size_t i = 0; i < ARRAY_SIZE(entries); i++)
		if (strcmp(symbol, entries[i].name) == 0 && cudaVersion == entries[i].version)
			*pfn = entries[i].function;
	return CUDA_SUCCESS;
}

#define NAME(error)             \
	case error:             \
		*pStr = #error; \
		return CUDA_SUCCESS

CUresult cuGetErrorName(CUresult error, const char **pStr)
{
	switch (error) {
		NAME(CUDA_ERROR_INVALID_VALUE);
		NAME(CUDA_ERROR_OUT_OF_MEMORY);
		NAME(CUDA_ERROR_NOT_INITIALIZED);
		NAME(CUDA_ERROR_NO_DEVICE);
		NAME(CUDA_ERROR_INVALID_DEVICE);
		NAME(CUDA_ERROR_INVALID_CONTEXT);
		NAME(CUDA_ERROR_INVALID_HANDLE);
		NAME(CUDA_ERROR_ECC_UNCORRECTABLE);
		NAME(CUDA_ERROR_NOT_SUPPORTED);
		NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
		NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
		NAME(CUDA_ERROR_CAPTURED_EVENT);
		NAME(CUDA_ERROR_UNKNOWN);
	default:
		*pStr = NULL;
		return CUDA_ERROR_INVALID_VALUE;
	}
}
