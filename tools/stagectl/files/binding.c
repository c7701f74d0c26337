#include "binding.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../describe.h"
#include "../units.h"

static bool all_raw;

const struct option_def binding_options[] = {
	{ "raw", OPTION_FLAG, &all_raw, NULL, "every file is raw bytes, whatever its dtype" },
	{ NULL },
};

int parse_key(const char *text, int64_t *key)
{
	if (parse_int(text, 10, INT64_MIN, INT64_MAX, key))
		return STATUS_DONE;
	return misuse("\"%s\" is not a key, which is a signed 64-bit number", text);
}

bool binding_is_pipe(const struct binding *binding)
{
	return strcmp(binding->path, "-") == 0;
}

static int find_field(const struct stage_map *map, const char *text, size_t len)
{
	char *name = must(strndup(text, len));
	int64_t index = stage_map_field(map, name);

	if (index < 0 && !parse_int(name, 10, 0, stage_map_describe(map)->nr_fields - 1, &index))
		index = -1;
	free(name);
	return index;
}

static int no_such_field(const struct stage_map_desc *desc, const char *operand)
{
	char *names = fields_text(desc, UINT64_MAX >> (STAGE_MAX_FIELDS - desc->nr_fields));

	notice("\"%s\" matches no field of the map, which has %s", operand, names);
	free(names);
	return STATUS_FAILED;
}

/* Both a field's name and a path may hold '=', so each one is tried as the divider. */
static int split(struct binding *binding, const struct stage_map *map, const char *operand,
		 unsigned int position)
{
	const struct stage_map_desc *desc = stage_map_describe(map);
	const char *divider = strchr(operand, '=');

	binding->path = operand;
	binding->index = !divider && position < desc->nr_fields ? (int)position : -1;
	for (; divider && binding->index < 0; divider = strchr(divider + 1, '=')) {
		binding->index = find_field(map, operand, divider - operand);
		binding->path = divider + 1;
	}
	if (binding->index < 0)
		return no_such_field(desc, operand);
	return *binding->path ? STATUS_DONE : misuse("\"%s\" names no file", operand);
}

static int choose_format(struct binding *binding)
{
	const char *suffix = strrchr(binding->path, '.');
	bool npy_by_name = binding_is_pipe(binding) || (suffix && strcasecmp(suffix, ".npy") == 0);

	binding->raw = all_raw || (binding->field->dtype == STAGE_UINT8 && !npy_by_name);
	if (binding->raw && binding->field->dtype == STAGE_STRING)
		return failure("field \"%s\" holds strings, which have no raw form",
			       binding->label);
	return STATUS_DONE;
}

static int add(struct bindings *bindings, const struct stage_map *map, const char *operand)
{
	const struct stage_map_desc *desc = stage_map_describe(map);
	struct binding binding;
	int status = split(&binding, map, operand, bindings->nr);
	char *label;

	if (status)
		return status;
	binding.field = &desc->fields[binding.index];
	label = field_label(desc, binding.index);
	snprintf(binding.label, sizeof(binding.label), "%s", label);
	free(label);
	if (bindings->mask & 1ULL << binding.index)
		return misuse("field \"%s\" is given twice", binding.label);
	status = choose_format(&binding);
	bindings->mask |= 1ULL << binding.index;
	bindings->items[bindings->nr++] = binding;
	return status;
}

int bindings_parse(struct bindings *bindings, const struct stage_map *map, char **operands)
{
	int status = STATUS_DONE;

	*bindings = (struct bindings){ 0 };
	for (; *operands && !status; operands++)
		status = add(bindings, map, *operands);
	for (int index = 0, nr = 0; index < STAGE_MAX_FIELDS; index++)
		if (bindings->mask & 1ULL << index)
			bindings->indices[nr++] = index;
	return status;
}

void bindings_select(const struct bindings *bindings, struct stage_opts *opts)
{
	opts->fields = bindings->nr ? bindings->indices : NULL;
	opts->nr_fields = bindings->nr;
}
