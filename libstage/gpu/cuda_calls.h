/* The driver's entry points, for the files that implement driver.h. */
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "core/error.h"
#include "gpu/driver.h"

/* Each call is looked up at a fixed version, so that a newer driver cannot change its meaning. */
/* clang-format off */
#define CUDA_CALLS(X)				\
	X(GetErrorName, 6000)			\
	X(Init, 2000)				\
	X(DeviceGetCount, 2000)			\
	X(DeviceGet, 2000)			\
	X(DeviceGetUuid, 11040)			\
	X(DeviceTotalMem, 3020)			\
	X(DeviceGetAttribute, 2000)		\
	X(DevicePrimaryCtxRetain, 7000)		\
	X(DevicePrimaryCtxRelease, 11000)	\
	X(CtxPushCurrent, 4000)			\
	X(CtxPopCurrent, 4000)			\
	X(CtxSynchronize, 2000)			\
	X(ThreadExchangeStreamCaptureMode, 10010) \
	X(MemAlloc, 3020)			\
	X(MemFree, 3020)			\
	X(MemGetAllocationGranularity, 10020)	\
	X(MemCreate, 10020)			\
	X(MemRelease, 10020)			\
	X(MemExportToShareableHandle, 10020)	\
	X(MemImportFromShareableHandle, 10020)	\
	X(MemAddressReserve, 10020)		\
	X(MemAddressFree, 10020)		\
	X(MemMap, 10020)			\
	X(MemUnmap, 10020)			\
	X(MemSetAccess, 10020)			\
	X(MemHostRegister, 6050)		\
	X(MemHostUnregister, 4000)		\
	X(MemHostAlloc, 2020)			\
	X(MemFreeHost, 2000)			\
	X(StreamCreate, 2000)			\
	X(StreamDestroy, 4000)			\
	X(StreamSynchronize, 2000)		\
	X(StreamGetFlags, 5050)			\
	X(StreamIsCapturing, 10000)		\
	X(EventCreate, 2000)			\
	X(EventDestroy, 4000)			\
	X(EventRecord, 2000)			\
	X(EventSynchronize, 2000)		\
	X(MemcpyHtoDAsync, 3020)		\
	X(MemcpyDtoHAsync, 3020)		\
	X(MemcpyDtoDAsync, 3020)
/* clang-format on */

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member. */
#define CUDA_MEMBER(name, version) PFN_cu##name##_v##version name;

struct gpu_driver {
	CUDA_CALLS(CUDA_MEMBER)
	struct gpu_info *infos;
};

struct gpu_card {
	const struct gpu_driver *driver;
	CUdevice device;
	CUcontext context;
};

/* Turns a result into 0, or into a negative errno and a message. */
int cuda_check(const struct gpu_driver *driver, const char *call, CUresult result);

#define cuda_call(driver, name, ...) cuda_check(driver, "cu" #name, (driver)->name(__VA_ARGS__))

/*
 * Make the card's context current and relax the thread's capture mode, and undo both. In the
 * default mode, a wait or an allocation would invalidate a stream capture that other code has under
 * way.
 */
CUresult card_enter(const struct gpu_card *card, CUstreamCaptureMode *saved);
void card_leave(const struct gpu_card *card, CUstreamCaptureMode saved);

/* Yields the call's CUresult and sets no message, for clean-ups that must not replace one. */
#define card_call_quietly(card, name, ...)                           \
	({                                                           \
		CUstreamCaptureMode mode_;                           \
		CUresult result_ = card_enter(card, &mode_);         \
                                                                     \
		if (result_ == CUDA_SUCCESS) {                       \
			result_ = (card)->driver->name(__VA_ARGS__); \
			card_leave(card, mode_);                     \
		}                                                    \
		result_;                                             \
	})

#define card_call(card, name, ...) \
	cuda_check((card)->driver, "cu" #name, card_call_quietly(card, name, __VA_ARGS__))
