/* Resolves a device string against a set. */
#include <string.h>

#include "core/error.h"
#include "core/opts.h"
#include "device/name.h"
#include "device/set.h"

static bool device_fits(const struct device *device, const struct stage_device_spec *spec)
{
	const struct stage_device_attrs *attrs = &device->attrs;

	if (!stage_device_name_is_specification(&spec->name, &device->name))
		return false;
	if (spec->by == STAGE_DEVICE_BY_UUID)
		return !all_zero(attrs->uuid, STAGE_UUID_SIZE) &&
		       memcmp(attrs->uuid, spec->uuid, STAGE_UUID_SIZE) == 0;
	return spec->by != STAGE_DEVICE_BY_ORDINAL || attrs->cuda_ordinal == spec->cuda_ordinal;
}

static bool find_matches(const struct stage_device_set *set, const struct stage_device_spec *spec,
			 struct stage_placement *placement, int *matches, int max)
{
	for (int rank = 0; rank < set->count; rank++) {
		const struct device *device = set->ranked[rank];

		if (!device_fits(device, spec))
			continue;
		if (!placement->nr_matches)
			placement->winner = device->position;
		if (placement->nr_matches < max)
			matches[placement->nr_matches] = device->position;
		placement->nr_matches++;
	}
	return placement->nr_matches;
}

/* Drops whatever picks one device, or else the type. False once neither is left. */
static bool soften(struct stage_device_spec *spec)
{
	if (spec->by != STAGE_DEVICE_BY_NAME)
		spec->by = STAGE_DEVICE_BY_NAME;
	else if (spec->name.id != STAGE_DEVICE_ANY)
		spec->name.id = STAGE_DEVICE_ANY;
	else if (spec->name.type[0])
		memset(spec->name.type, 0, sizeof(spec->name.type));
	else
		return false;
	return true;
}

/* Appends to the error message as many of the set's devices as fit. */
static int fail_with_devices(const struct stage_device_set *set)
{
	const size_t room = STAGE_MAX_MESSAGE - sizeof(", and 2147483647 more");

	error_set("%s; the devices are:%s", stage_last_error(), set->count ? "" : " none");
	for (int i = 0; i < set->count; i++) {
		const char *name = set->added[i]->attrs.name, *comma = i ? "," : "";

		if (strlen(stage_last_error()) + strlen(", ") + strlen(name) > room)
			return fail(-ENODEV, "%s%s and %d more", stage_last_error(), comma,
				    set->count - i);
		error_set("%s%s %s", stage_last_error(), comma, name);
	}
	return -ENODEV;
}

static int fail_no_match(const struct stage_device_set *set, const char *device,
			 const struct stage_device_name *merged)
{
	stage_device_text text;

	stage_device_name_print(merged, text);
	error_set("no device matches \"%.80s\" (%s)", device ?: "", text);
	return fail_with_devices(set);
}

static int read_opts(struct stage_place_opts *opts, const struct stage_place_opts *given,
		     struct stage_device_name *server)
{
	if (opts_copy(opts, sizeof(*opts), given))
		return -EINVAL;
	if ((opts->flags & ~STAGE_DEVICE_SOFT) || opts->resv)
		return fail(-EINVAL, "the placement options set an unknown flag or member");
	return device_name_of_task(opts->job ?: "localhost", opts->replica, opts->task, server);
}

int stage_device_place(const struct stage_device_set *set, const char *device,
		       const struct stage_place_opts *opts, struct stage_placement *placement,
		       int *matches, int max)
{
	struct stage_placement found = { 0 };
	struct stage_device_name server;
	struct stage_device_spec spec;
	struct stage_place_opts how;

	if (read_opts(&how, opts, &server) || stage_device_spec_parse(device, &spec))
		return -EINVAL;
	if (stage_device_name_merge(&spec.name, &server, 0)) {
		error_set("the device is not this server's: %s", stage_last_error());
		return fail_with_devices(set);
	}
	found.merged = spec.name;
	while (!find_matches(set, &spec, &found, matches, max)) {
		if (!(how.flags & STAGE_DEVICE_SOFT) || !soften(&spec))
			return fail_no_match(set, device, &found.merged);
		found.softened = true;
	}
	found.pattern = spec.name;
	*placement = found;
	return 0;
}
