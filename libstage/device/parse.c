/* The spellings of a device: full names, local names, and PyTorch's. */
#include <stage/device.h>
#include <stdio.h>
#include <string.h>

#include "device/scan.h"

/* Each x is a hexadecimal digit. */
static const char uuid_shape[] = "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";

static int scan_word_or_any(struct scanner *scan, const char *field, char *word, size_t size)
{
	if (!scan_literal(scan, "*"))
		return scan_word(scan, field, word, size);
	memset(word, 0, size);
	return 0;
}

static int scan_number_or_any(struct scanner *scan, const char *field, int *number)
{
	if (!scan_literal(scan, "*"))
		return scan_number(scan, field, number);
	*number = STAGE_DEVICE_ANY;
	return 0;
}

static void set_type(struct stage_device_name *name, const char *type)
{
	memset(name->type, 0, sizeof(name->type));
	memcpy(name->type, type, strlen(type) + 1);
}

/* Even without an id, a device part overrides the id of an earlier one. */
static int scan_device(struct scanner *scan, struct stage_device_name *name)
{
	if (scan_word_or_any(scan, "type", name->type, sizeof(name->type)))
		return -EINVAL;
	name->id = STAGE_DEVICE_ANY;
	return scan_literal(scan, ":") ? scan_number_or_any(scan, "id", &name->id) : 0;
}

static int scan_name_part(struct scanner *scan, struct stage_device_name *name)
{
	if (scan_literal(scan, "/job:"))
		return scan_word_or_any(scan, "job", name->job, sizeof(name->job));
	if (scan_literal(scan, "/replica:"))
		return scan_number_or_any(scan, "replica", &name->replica);
	if (scan_literal(scan, "/task:"))
		return scan_number_or_any(scan, "task", &name->task);
	if (scan_literal(scan, "/device:"))
		return scan_device(scan, name);

	if (scan_literal(scan, "/cpu:") || scan_literal(scan, "/CPU:"))
		set_type(name, "CPU");
	else if (scan_literal(scan, "/gpu:") || scan_literal(scan, "/GPU:"))
		set_type(name, "GPU");
	else
		return scan_fail(scan, -EINVAL,
				 "expected /job:, /replica:, /task:, /device:, /cpu: or /gpu:");
	return scan_number_or_any(scan, "id", &name->id);
}

int stage_device_name_parse(const char *text, struct stage_device_name *name)
{
	struct stage_device_name parsed = STAGE_DEVICE_NAME_INIT;
	struct scanner scan;

	if (!text)
		return fail(-EINVAL, "the device name is missing");
	scan = scan_start("device name", strcmp(text, "/") == 0 ? "" : text);
	while (*scan.at) {
		scan_part(&scan, 1 + strcspn(scan.at + 1, "/"));
		if (scan_name_part(&scan, &parsed) || scan_part_end(&scan))
			return -EINVAL;
	}
	*name = parsed;
	return 0;
}

int stage_device_name_parse_local(const char *text, struct stage_device_name *name)
{
	struct stage_device_name parsed = STAGE_DEVICE_NAME_INIT;
	struct scanner scan = scan_start("local device name", text ?: "");

	if (scan_word(&scan, "type", parsed.type, sizeof(parsed.type)))
		return -EINVAL;
	if (!scan_literal(&scan, ":"))
		return scan_fail(&scan, -EINVAL, "expected a colon and an id");
	if (scan_number(&scan, "id", &parsed.id) || scan_part_end(&scan))
		return -EINVAL;
	*name = parsed;
	return 0;
}

static int hex_value(char c)
{
	if (c >= '0' && c <= '9')
		return c - '0';
	if (c >= 'a' && c <= 'f')
		return c - 'a' + 10;
	return c >= 'A' && c <= 'F' ? c - 'A' + 10 : -1;
}

static int scan_uuid(struct scanner *scan, uint8_t uuid[STAGE_UUID_SIZE])
{
	unsigned int digits = 0;

	/* The driver gives a MIG instance's own UUID, so the prefix tells nothing more. */
	if (!scan_literal(scan, "GPU") && !scan_literal(scan, "MIG"))
		return scan_fail(scan, -EINVAL, "expected a UUID of the form %s", uuid_shape);
	for (const char *shape = strchr(uuid_shape, '-'); *shape; shape++, scan->at++) {
		int value = hex_value(*scan->at);

		if (*shape == 'x' ? value < 0 : *shape != *scan->at)
			return scan_fail(scan, -EINVAL, "expected a UUID of the form %s",
					 uuid_shape);
		if (*shape != 'x')
			continue;
		uuid[digits / 2] = uuid[digits / 2] << 4 | value;
		digits++;
	}
	return 0;
}

void stage_device_uuid_print(const uint8_t uuid[STAGE_UUID_SIZE], stage_device_text text)
{
	unsigned int digits = 0;

	memcpy(text, uuid_shape, sizeof(uuid_shape));
	for (char *c = strchr(text, 'x'); c; c = strchr(c, 'x'), digits++)
		*c = "0123456789abcdef"[digits % 2 ? uuid[digits / 2] & 15 : uuid[digits / 2] >> 4];
}

/* What follows "cuda:". */
static int scan_card(struct scanner *scan, struct stage_device_spec *spec)
{
	if (*scan->at == 'G' || *scan->at == 'M') {
		spec->by = STAGE_DEVICE_BY_UUID;
		return scan_uuid(scan, spec->uuid);
	}
	spec->by = STAGE_DEVICE_BY_ORDINAL;
	return scan_number(scan, "CUDA ordinal", &spec->cuda_ordinal);
}

static bool is_either(const char *word, const char *lower, const char *upper)
{
	return strcmp(word, lower) == 0 || strcmp(word, upper) == 0;
}

static int scan_short_spec(struct scanner *scan, struct stage_device_spec *spec)
{
	struct stage_device_name *name = &spec->name;
	bool cuda;

	if (scan_word(scan, "type", name->type, sizeof(name->type)))
		return -EINVAL;
	cuda = is_either(name->type, "cuda", "CUDA");
	if (cuda || is_either(name->type, "gpu", "GPU"))
		set_type(name, "GPU");
	else if (is_either(name->type, "cpu", "CPU"))
		set_type(name, "CPU");
	else if (*scan->at != ':')
		/* Refuse unknown words, which soft placement would take for absent devices. */
		return scan_fail(scan, -EINVAL,
				 "expected cpu, gpu, cuda, TYPE:ID or a name that starts with /");

	if (!scan_literal(scan, ":"))
		return 0;
	return cuda ? scan_card(scan, spec) : scan_number_or_any(scan, "id", &name->id);
}

int stage_device_spec_parse(const char *text, struct stage_device_spec *spec)
{
	struct stage_device_spec parsed = { .name = STAGE_DEVICE_NAME_INIT };
	struct scanner scan = scan_start("device", text && *text ? text : "cpu");

	if (*scan.at == '/') {
		if (stage_device_name_parse(scan.text, &parsed.name))
			return -EINVAL;
	} else if (scan_short_spec(&scan, &parsed) || scan_part_end(&scan)) {
		return -EINVAL;
	}
	*spec = parsed;
	return 0;
}

int stage_device_spec_print(const struct stage_device_spec *spec, stage_device_text text)
{
	stage_device_text part;

	if (!all_zero(spec->resv, sizeof(spec->resv)))
		return fail(-EINVAL, "the device spec sets what is reserved");
	switch (spec->by) {
	case STAGE_DEVICE_BY_NAME:
		if (stage_device_name_print(&spec->name, part))
			return -EINVAL;
		/* Print an empty name as "/", since the empty string means the CPU. */
		snprintf(text, sizeof(part), "%s", part[0] ? part : "/");
		return 0;
	case STAGE_DEVICE_BY_ORDINAL:
		if (spec->cuda_ordinal < 0)
			return fail(-EINVAL, "the CUDA ordinal %d is negative", spec->cuda_ordinal);
		snprintf(text, sizeof(part), "cuda:%d", spec->cuda_ordinal);
		return 0;
	case STAGE_DEVICE_BY_UUID:
		stage_device_uuid_print(spec->uuid, part);
		snprintf(text, sizeof(part), "cuda:%s", part);
		return 0;
	}
	return fail(-EINVAL, "unknown way %d to choose a device", (int)spec->by);
}
