#include "binding.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../describe.h"
#include "../units.h"

static bool all_raw;
static struct text_list ragged_specs;

const struct option_def binding_options[] = {
	{ "raw", OPTION_FLAG, &all_raw, NULL, "every file is raw bytes, whatever its dtype" },
	{ NULL },
};

const struct option_def ragged_options[] = {
	{ "ragged", OPTION_LIST, &ragged_specs, "FIELD=FILE",
	  "its rows are joined; FILE has their offsets" },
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

bool all_files_are_raw(void)
{
	return all_raw;
}

int field_find(const struct stage_map *map, const char *name)
{
	int64_t index = stage_map_field(map, name);

	if (index < 0 && !parse_int(name, 10, 0, stage_map_describe(map)->nr_fields - 1, &index))
		return -1;
	return (int)index;
}

int no_such_field(const struct stage_map *map, const char *path, const char *name)
{
	const struct stage_map_desc *desc = stage_map_describe(map);
	char *names = fields_text(desc, all_fields(desc));

	notice("%s%s\"%s\" matches no field of the map, which has %s", path ?: "",
	       path ? ": array " : "", name, names);
	free(names);
	return STATUS_FAILED;
}

/* Both a field's name and a path may hold '=', so each one is tried as the divider. */
static struct binding split(const struct stage_map *map, const char *operand)
{
	struct binding binding = { .index = -1, .path = operand };

	for (const char *at = strchr(operand, '='); at && binding.index < 0;
	     at = strchr(at + 1, '=')) {
		char *name = must(strndup(operand, at - operand));

		binding.index = field_find(map, name);
		binding.path = at + 1;
		free(name);
	}
	return binding;
}

bool operand_names_field(const struct stage_map *map, const char *operand)
{
	return split(map, operand).index >= 0;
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

int bindings_add(struct bindings *bindings, const struct stage_map *map, struct binding binding)
{
	const struct stage_map_desc *desc = stage_map_describe(map);
	char *label = field_label(desc, binding.index);
	int status;

	binding.field = &desc->fields[binding.index];
	snprintf(binding.label, sizeof(binding.label), "%s", label);
	free(label);
	if (bindings->mask & 1ULL << binding.index)
		return misuse("field \"%s\" is given twice", binding.label);
	status = binding.archive ? STATUS_DONE : choose_format(&binding);
	bindings->mask |= 1ULL << binding.index;
	bindings->items[bindings->nr++] = binding;
	for (int index = 0, nr = 0; index < STAGE_MAX_FIELDS; index++)
		if (bindings->mask & 1ULL << index)
			bindings->indices[nr++] = index;
	return status;
}

int bindings_add_operand(struct bindings *bindings, const struct stage_map *map,
			 const char *operand)
{
	struct binding binding = split(map, operand);

	if (!strchr(operand, '=') && bindings->nr < stage_map_describe(map)->nr_fields)
		binding.index = (int)bindings->nr;
	if (binding.index < 0)
		return no_such_field(map, NULL, operand);
	if (!*binding.path)
		return misuse("\"%s\" names no file", operand);
	return bindings_add(bindings, map, binding);
}

int bindings_add_offsets(struct bindings *bindings, const struct stage_map *map, bool batch)
{
	if (ragged_specs.nr && !batch)
		return misuse("--ragged is only for a batch");
	for (unsigned int i = 0; i < ragged_specs.nr; i++) {
		struct binding named = split(map, ragged_specs.items[i]), *column = bindings->items;

		if (named.index < 0 || !(bindings->mask & 1ULL << named.index) || !*named.path)
			return misuse(
				"--ragged: \"%s\" is not FIELD=FILE, for a field that has a file",
				ragged_specs.items[i]);
		while (column->index != named.index)
			column++;
		column->offsets_path = named.path;
	}
	return STATUS_DONE;
}

struct binding binding_of_offsets(const struct binding *column)
{
	static const int64_t any_length = STAGE_ANY_DIM;
	static const struct stage_field vector = { NULL, &any_length, 1, STAGE_INT64 };

	return (struct binding){ &vector, -1, "offsets", column->offsets_path, all_raw };
}

void bindings_select(const struct bindings *bindings, struct stage_opts *opts)
{
	opts->fields = bindings->nr ? bindings->indices : NULL;
	opts->nr_fields = bindings->nr;
}
