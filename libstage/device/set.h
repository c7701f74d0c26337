/* The inside of a device set, which placement reads. */
#pragma once

#include <stage/device.h>

struct device_type {
	struct device_type *next;
	const struct device *best; /* NULL while the set has no device of this type */
	int priority;
	char name[STAGE_MAX_DEVICE_TYPE + 1];
};

struct device {
	struct stage_device_attrs attrs;
	struct stage_device_name name;
	struct device_type *type;
	int position;
	stage_device_text aliases[STAGE_MAX_DEVICE_ALIASES];
};

struct stage_device_set {
	struct device **added;	/* by position */
	struct device **ranked; /* best first */
	struct device_type *types;
	int count;
};
