/* stagectl create: make a map, or check that a live one is as described. */
#include <stdlib.h>
#include <string.h>

#include "../client.h"
#include "../describe.h"
#include "../units.h"

static struct text_list field_specs, group_specs;
static const char *device;

static const struct option_def options[] = {
	{ "field", OPTION_LIST, &field_specs, "FIELD", "add a field: [NAME:]DTYPE[:SHAPE]", 'f' },
	{ "group", OPTION_LIST, &group_specs, "GROUP", "add a group of readers: NAME[=FIELD,...]",
	  'g' },
	{ "device", OPTION_TEXT, &device, "DEVICE", "where the tensors live (the CPU)" },
	{ NULL },
};

#define MAX_MAP_OPTIONS 32
/* A time that was not given. To the library that is 0, by which a user would mean at once. */
#define NEVER UINT64_MAX

/* The library's options as flags, and their values, in the same order. */
static struct option_def map_flags[MAX_MAP_OPTIONS + 1];
static struct {
	char name[32];
	unsigned int index; /* in the library */
	bool flag;
	const char *choice;
	uint64_t number;
} map_values[MAX_MAP_OPTIONS];

static void replace_all(char *text, char from, char to)
{
	while ((text = strchr(text, from)))
		*text = to;
}

static __attribute__((constructor)) void make_map_flags(void)
{
	static const struct option_def kinds[] = {
		[STAGE_OPTION_FLAG] = { .kind = OPTION_FLAG },
		[STAGE_OPTION_COUNT] = { .kind = OPTION_COUNT, .value = "N" },
		[STAGE_OPTION_SIZE] = { .kind = OPTION_SIZE, .value = "SIZE" },
		[STAGE_OPTION_TIME] = { .kind = OPTION_TIME, .value = "TIME" },
		[STAGE_OPTION_CHOICE] = { .kind = OPTION_TEXT, .value = "WORD" },
	};
	const struct stage_map_option *option;
	unsigned int nr = 0;

	for (unsigned int i = 0; nr < MAX_MAP_OPTIONS && (option = stage_map_option_at(i)); i++) {
		struct option_def *def = &map_flags[nr];
		typeof(&map_values[0]) value = &map_values[nr];

		/* Groups are no single value, and have --group. */
		if (option->kind >= ARRAY_SIZE(kinds))
			continue;
		snprintf(value->name, sizeof(value->name), "%s", option->name);
		replace_all(value->name, '_', '-');
		value->index = i;
		value->number = option->kind == STAGE_OPTION_TIME ? NEVER : 0;
		*def = kinds[option->kind];
		def->name = value->name;
		def->help = option->help;
		if (def->kind == OPTION_TEXT)
			def->target = &value->choice;
		else
			def->target = def->value ? (void *)&value->number : &value->flag;
		nr++;
	}
}

/* What a struct stage_field points to. */
struct field_storage {
	char *text;
	int64_t shape[STAGE_MAX_DIMS];
};

static bool parse_shape(char *text, int64_t *shape, uint32_t *ndim)
{
	if (strcmp(text, "scalar") == 0)
		return true;
	for (char *dim; (dim = strsep(&text, ",x")); ++*ndim) {
		if (*ndim == STAGE_MAX_DIMS)
			return false;
		if (strcmp(dim, "?") == 0 || strcmp(dim, "*") == 0)
			shape[*ndim] = STAGE_ANY_DIM;
		else if (!parse_int(dim, 10, STAGE_ANY_DIM, INT64_MAX, &shape[*ndim]))
			return false;
	}
	return true;
}

/* Cuts off what follows the last colon. *@rest becomes NULL when nothing is left. */
static char *last_part(char **rest)
{
	char *text = *rest, *colon = strrchr(text, ':');

	if (!colon) {
		*rest = NULL;
		return text;
	}
	*colon = '\0';
	return colon + 1;
}

static int unknown_dtype(const char *spec)
{
	char *names = NULL;

	for (uint32_t dtype = STAGE_BOOL; stage_dtype_name(dtype); dtype++)
		names = join(names, ", ", format("%s", stage_dtype_name(dtype)));
	notice("--field: \"%s\" is not [NAME:]DTYPE[:SHAPE]; the dtypes are %s", spec, names);
	free(names);
	return STATUS_USAGE;
}

/* From the right, since a name may hold colons. */
static int parse_field(const char *spec, struct stage_field *field, struct field_storage *storage)
{
	char *rest = storage->text = format("%s", spec), *part = last_part(&rest), *shape = NULL;
	int dtype = stage_dtype_parse(part);

	if (dtype < 0 && rest) {
		shape = part;
		dtype = stage_dtype_parse(last_part(&rest));
	}
	if (dtype < 0)
		return unknown_dtype(spec);
	*field = (struct stage_field){ rest, shape ? storage->shape : NULL, .dtype = dtype };
	if (shape && !parse_shape(shape, storage->shape, &field->ndim))
		return misuse("--field: \"%s\" does not end in a shape such as ?,3,224,224", spec);
	return STATUS_DONE;
}

static int find_field(const struct stage_field *fields, const char *name)
{
	int64_t index;

	for (unsigned int i = 0; i < field_specs.nr; i++)
		if (fields[i].name && strcmp(fields[i].name, name) == 0)
			return (int)i;
	return parse_int(name, 10, 0, field_specs.nr - 1, &index) ? (int)index : -1;
}

static int parse_group(const char *spec, const struct stage_field *fields,
		       struct stage_group *group)
{
	char *text = format("%s", spec), *rest = text, *name = strsep(&rest, "=");
	int status = STATUS_DONE;

	if (snprintf(group->name, sizeof(group->name), "%s", name) > STAGE_MAX_GROUP_NAME)
		status = misuse("--group: a name is limited to %d bytes", STAGE_MAX_GROUP_NAME);
	while (!status && (name = strsep(&rest, ","))) {
		int index = find_field(fields, name);

		if (index < 0)
			status = misuse("--group %s: \"%s\" is none of the fields", spec, name);
		else
			group->fields |= 1ULL << index;
	}
	free(text);
	return status;
}

/* Takes dashes for underscores, as in the names of the flags. */
static int parse_choice(const char *flag, const char *const *choices, const char *given,
			uint64_t *value)
{
	char *word = format("%s", given), *all = NULL;

	replace_all(word, '-', '_');
	for (*value = 0; choices[*value] && strcmp(choices[*value], word) != 0; ++*value)
		all = join(all, ", ", format("%s", choices[*value]));
	if (!choices[*value])
		notice("--%s: \"%s\" is none of %s", flag, given, all);
	free(word);
	free(all);
	return choices[*value] ? STATUS_DONE : STATUS_USAGE;
}

static int set_option(struct stage_map_desc *desc, unsigned int nr)
{
	unsigned int index = map_values[nr].index;
	uint64_t value = map_values[nr].number | map_values[nr].flag;
	const char *flag = map_flags[nr].name, *choice = map_values[nr].choice;

	if (map_flags[nr].kind == OPTION_TIME && !value)
		return misuse("--%s is above 0; leave it out for never", flag);
	if (map_flags[nr].kind == OPTION_TIME && value == NEVER)
		return STATUS_DONE;
	if (choice && parse_choice(flag, stage_map_option_at(index)->choices, choice, &value))
		return STATUS_USAGE;
	if (stage_map_option_set(desc, index, value))
		return misuse("--%s is out of range", flag);
	return STATUS_DONE;
}

static int open_map(const char *name, const struct stage_field *fields)
{
	struct stage_group groups[ARRAY_SIZE(group_specs.items)] = { 0 };
	struct stage_map_desc desc = { sizeof(desc),	 fields,
				       field_specs.nr,	 .device = device,
				       .groups = groups, .nr_groups = group_specs.nr };
	struct stage_map *map;
	int status = STATUS_DONE;

	for (unsigned int i = 0; i < group_specs.nr && !status; i++)
		status = parse_group(group_specs.items[i], fields, &groups[i]);
	for (unsigned int i = 0; map_flags[i].name && !status; i++)
		status = set_option(&desc, i);
	if (status)
		return status;
	status = client_open_map(name, &desc, &map);
	if (!status && desc.flags & STAGE_MAP_SOFT_PLACEMENT)
		print_line(stdout, "%s", stage_map_describe(map)->device);
	return status;
}

static int create(char **operands)
{
	struct field_storage storage[STAGE_MAX_FIELDS] = { 0 };
	struct stage_field fields[STAGE_MAX_FIELDS];
	int status = STATUS_DONE;

	if (!field_specs.nr)
		return misuse("a map needs at least one --field, such as x:float32");
	for (unsigned int i = 0; i < field_specs.nr && !status; i++)
		status = parse_field(field_specs.items[i], &fields[i], &storage[i]);
	status = status ?: open_map(operands[0], fields);
	for (unsigned int i = 0; i < STAGE_MAX_FIELDS; i++)
		free(storage[i].text);
	return status;
}

const struct command create_command = {
	.name = "create",
	.operands = "MAP",
	.summary = "create a map, unless an equal one exists",
	.details =
		"A field is such as x:float32, image:uint8:?,224,224,3 or label:int64:scalar,\n"
		"where ? allows any length. With --soft-placement, it prints the map's device.\n"
		"Each group is offered each key once, when the fields that it names are there.\n",
	.options = { client_options, options, map_flags },
	.min_operands = 1,
	.max_operands = 1,
	.run = create,
};
