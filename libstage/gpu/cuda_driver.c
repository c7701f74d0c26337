/* Loading the driver, and finding and opening its cards. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/cuda_calls.h"

/* CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, which the first Toolkits and drivers of CUDA 12 lack. */
#define HOST_NUMA_ID ((CUdevice_attribute)134)

#define CUDA_ENTRY(name, version) { "cu" #name, version, offsetof(struct gpu_driver, name) },

static const struct entry {
	const char *name;
	int version;
	size_t offset;
} entries[] = { CUDA_CALLS(CUDA_ENTRY) };

int cuda_check(const struct gpu_driver *driver, const char *call, CUresult result)
{
	const char *name = NULL;

	if (result == CUDA_SUCCESS)
		return 0;
	driver->GetErrorName(result, &name);
	return fail(result == CUDA_ERROR_OUT_OF_MEMORY ? -ENOMEM : -EIO, "%s gave %s (%d)", call,
		    name ?: "an unknown error", result);
}

CUresult card_enter(const struct gpu_card *card, CUstreamCaptureMode *saved)
{
	CUresult result = card->driver->CtxPushCurrent(card->context);

	*saved = CU_STREAM_CAPTURE_MODE_RELAXED;
	if (result == CUDA_SUCCESS)
		card->driver->ThreadExchangeStreamCaptureMode(saved);
	return result;
}

void card_leave(const struct gpu_card *card, CUstreamCaptureMode saved)
{
	card->driver->ThreadExchangeStreamCaptureMode(&saved);
	card->driver->CtxPopCurrent(&(CUcontext){ NULL });
}

/* Loads the driver for good, since it has threads and exit handlers of its own. */
static int load(struct gpu_driver *driver)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
	PFN_cuGetProcAddress_v12000 find;

	if (!library)
		return fail(-ENODEV, "cannot load the CUDA driver: %s", dlerror());
	find = (PFN_cuGetProcAddress_v12000)dlsym(library, "cuGetProcAddress_v2");
	if (!find)
		return fail(-ENODEV, "the CUDA driver is older than CUDA 12");
	for (const struct entry *entry = entries; entry < entries + ARRAY_SIZE(entries); entry++) {
		void *function = NULL;
		CUresult result = find(entry->name, &function, entry->version,
				       CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL);

		if (result == CUDA_ERROR_STUB_LIBRARY)
			return fail(-ENODEV, "libcuda.so.1 is the Toolkit's stub, not a driver");
		if (result != CUDA_SUCCESS || !function)
			return fail(-ENODEV, "the CUDA driver lacks %s", entry->name);
		memcpy((char *)driver + entry->offset, &function, sizeof(function));
	}
	return 0;
}

static int describe(const struct gpu_driver *driver, int ordinal, struct gpu_info *info)
{
	CUdevice device;
	size_t memory;
	CUuuid uuid;
	int ret = cuda_call(driver, DeviceGet, &device, ordinal);

	ret = ret ?: cuda_call(driver, DeviceGetUuid, &uuid, device);
	ret = ret ?: cuda_call(driver, DeviceTotalMem, &memory, device);
	if (ret)
		return ret;
	memcpy(info->uuid, uuid.bytes, sizeof(info->uuid));
	info->memory = memory;
	if (driver->DeviceGetAttribute(&info->numa_node, HOST_NUMA_ID, device) != CUDA_SUCCESS)
		info->numa_node = -1;
	return 0;
}

static int find_cards(struct gpu_driver *driver)
{
	int count, ret = 0;

	if (cuda_call(driver, Init, 0) || cuda_call(driver, DeviceGetCount, &count))
		return -ENODEV;
	driver->infos = calloc(count ?: 1, sizeof(*driver->infos));
	if (!driver->infos)
		return fail_nomem();
	for (int ordinal = 0; !ret && ordinal < count; ordinal++)
		ret = describe(driver, ordinal, &driver->infos[ordinal]);
	return ret ?: count;
}

int gpu_driver_open(struct gpu_driver **driverp)
{
	struct gpu_driver *driver = calloc(1, sizeof(*driver));
	int ret;

	if (!driver)
		return fail_nomem();
	ret = load(driver) ?: find_cards(driver);
	if (ret < 0)
		gpu_driver_close(driver);
	else
		*driverp = driver;
	return ret;
}

void gpu_driver_close(struct gpu_driver *driver)
{
	if (driver)
		free(driver->infos);
	free(driver);
}

const struct gpu_info *gpu_driver_info(const struct gpu_driver *driver, int ordinal)
{
	return &driver->infos[ordinal];
}

int gpu_card_open(struct gpu_driver *driver, int ordinal, struct gpu_card **cardp)
{
	struct gpu_card *card = calloc(1, sizeof(*card));
	int ret;

	if (!card)
		return fail_nomem();
	card->driver = driver;
	ret = cuda_call(driver, DeviceGet, &card->device, ordinal);
	ret = ret ?: cuda_call(driver, DevicePrimaryCtxRetain, &card->context, card->device);
	if (ret)
		free(card);
	else
		*cardp = card;
	return ret;
}

void gpu_card_close(struct gpu_card *card)
{
	if (card)
		card->driver->DevicePrimaryCtxRelease(card->device);
	free(card);
}
