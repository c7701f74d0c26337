/* What the device core needs of names, beyond <stage/device.h>. */
#pragma once

#include <stage/device.h>

/* Makes the name that sets a job, a replica and a task. 0 or -EINVAL. */
int device_name_of_task(const char *job, int replica, int task, struct stage_device_name *name);
