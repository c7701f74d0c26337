/* stagectl create: make a map, or check that a live one is as described. */
#include <stdlib.h>
#include <string.h>

#include "../client.h"
#include "../describe.h"
#include "../units.h"

static struct text_list field_specs;
static uint64_t capacity, memory_limit, writers;
static bool ordered, soft_placement;
static const char *device;

static const struct option_def options[] = {
	{ "field", OPTION_LIST, &field_specs, "FIELD", "add a field: [NAME:]DTYPE[:SHAPE]", 'f' },
	{ "capacity", OPTION_COUNT, &capacity, "N", "most complete keys (no bound)" },
	{ "memory-limit", OPTION_SIZE, &memory_limit, "SIZE", "most bytes of payload (no bound)" },
	{ "ordered", OPTION_FLAG, &ordered, NULL,
	  "popitem takes the smallest key, not the oldest" },
	{ "writers", OPTION_INDEX, &writers, "N", "how many finishes end the stream (1)" },
	{ "device", OPTION_TEXT, &device, "DEVICE", "where the tensors live (the CPU)" },
	{ "soft-placement", OPTION_FLAG, &soft_placement, NULL, "settle for another device" },
	{ NULL },
};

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

static int open_map(const char *name, const struct stage_field *fields)
{
	const struct stage_map_desc desc = {
		.size = sizeof(desc),
		.fields = fields,
		.nr_fields = field_specs.nr,
		.flags = (ordered ? STAGE_MAP_ORDERED : 0) |
			 (soft_placement ? STAGE_MAP_SOFT_PLACEMENT : 0),
		.capacity = capacity,
		.memory_limit = memory_limit,
		.writers = writers,
		.device = device,
	};
	struct stage_map *map;
	int status = client_open_map(name, &desc, &map);

	if (!status && soft_placement)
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
		"where ? allows any length. With --soft-placement, it prints the map's device.\n",
	.options = { client_options, options },
	.min_operands = 1,
	.max_operands = 1,
	.run = create,
};
