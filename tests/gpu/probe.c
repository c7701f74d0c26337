/* Lists the GPUs, or says why there is none and exits with 1. */
#include <dlfcn.h>
#include <stdio.h>

#include "gpu/driver.h"

int main(void)
{
	struct gpu_driver *driver = NULL;
	int nr = gpu_driver_open(&driver);

	if (nr <= 0)
		puts(nr ? stage_last_error() : "the driver has no card");
	for (int ordinal = 0; ordinal < nr; ordinal++) {
		stage_device_text uuid;

		stage_device_uuid_print(gpu_driver_info(driver, ordinal)->uuid, uuid);
		printf("cuda:%d is %s\n", ordinal, uuid);
	}
	if (nr > 0 && dlsym(dlopen("libcuda.so.1", RTLD_NOW), "standin_reset"))
		puts("the driver is the stand-in");
	gpu_driver_close(driver);
	return nr <= 0;
}
