#include "core/description.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "core/map_options.h"
#include "core/tensor.h"

/* Two of them, and a name, fit in one message. */
#define DESCRIPTION_TEXT_SIZE 1800

int name_check(const char *name, bool container)
{
	const char *slash = strchr(name, '/');

	if (container && (!*name || slash))
		return fail(-EINVAL, "\"%s\" is not the name of a container", name);
	if (!*name || (slash && (slash == name || !slash[1] || strchr(slash + 1, '/'))))
		return fail(-EINVAL, "\"%s\" is not a map's name: use name or container/name",
			    name);
	return 0;
}

bool text_is_padded(const char *text, size_t size)
{
	size_t len = strnlen(text, size);

	return len < size && all_zero(text + len, size - len);
}

static int check_field(const struct description *desc, unsigned int index)
{
	const struct stage_field_record *field = &desc->fields[index];
	unsigned int ndim = field->flags & STAGE_FIELD_SHAPED ? field->ndim : 0;

	if (!text_is_padded(field->name, sizeof(field->name)) ||
	    field->flags & ~STAGE_FIELD_SHAPED || ndim != field->ndim || ndim > STAGE_MAX_DIMS ||
	    !all_zero(field->resv, sizeof(field->resv)) ||
	    !all_zero(field->shape + ndim, (STAGE_MAX_DIMS - ndim) * sizeof(field->shape[0])))
		return fail(-EINVAL, "the record of field %u is malformed", index);
	if (!dtype_valid(field->dtype))
		return fail(-EINVAL, "field %u: %u is not a dtype", index, field->dtype);
	for (unsigned int dim = 0; dim < ndim; dim++)
		if (field->shape[dim] < STAGE_ANY_DIM)
			return fail(-EINVAL, "field %u: dimension %u is negative", index, dim);
	for (unsigned int other = 0; field->name[0] && other < index; other++)
		if (strcmp(field->name, desc->fields[other].name) == 0)
			return fail(-EINVAL, "fields %u and %u are both named \"%s\"", other, index,
				    field->name);
	return 0;
}

int description_check(struct description *desc, size_t len)
{
	struct stage_map_record *map = &desc->map;
	int ret;

	if (map->nr_fields > STAGE_MAX_FIELDS || len < description_size(map->nr_fields) ||
	    !text_is_padded(map->name, sizeof(map->name)) ||
	    !text_is_padded(map->device, sizeof(map->device)) ||
	    !all_zero(map->resv, sizeof(map->resv)))
		return fail(-EINVAL, "the map's record is malformed");
	ret = options_check(desc, len);
	if (ret)
		return ret;
	for_each_map_option(option)
		if (!map->nr_fields && (map->device[0] || option_value(desc, option)))
			return fail(-EINVAL, "a map needs at least one field");
	map->writers = map->writers ?: 1;

	ret = name_check(map->name, false);
	for (unsigned int field = 0; !ret && field < map->nr_fields; field++)
		ret = check_field(desc, field);
	return ret;
}

const char *field_format(char text[FIELD_TEXT_SIZE], const struct description *desc,
			 unsigned int field)
{
	const char *name = desc->fields[field].name;

	if (*name)
		snprintf(text, FIELD_TEXT_SIZE, "field %u (%s)", field, name);
	else
		snprintf(text, FIELD_TEXT_SIZE, "field %u", field);
	return text;
}

static bool shape_matches(const struct stage_field_record *field, const int64_t *shape,
			  unsigned int ndim)
{
	if (ndim != field->ndim)
		return false;
	for (unsigned int dim = 0; dim < ndim; dim++)
		if (field->shape[dim] != STAGE_ANY_DIM && field->shape[dim] != shape[dim])
			return false;
	return true;
}

static __cold int wrong_shape(const struct stage_field_record *field, const int64_t *shape,
			      unsigned int ndim)
{
	char wanted[SHAPE_TEXT_SIZE], given[SHAPE_TEXT_SIZE];

	return fail(-EINVAL, "its shape is %s, not %s",
		    shape_format(wanted, (const int64_t *)field->shape, field->ndim),
		    shape_format(given, shape, ndim));
}

int field_check_tensor(const struct stage_field_record *field, uint32_t dtype, const int64_t *shape,
		       uint32_t ndim)
{
	if (unlikely(dtype != field->dtype))
		return fail(-EINVAL, "its dtype is %s, not %s", stage_dtype_name(field->dtype),
			    stage_dtype_name(dtype));
	if (field->flags & STAGE_FIELD_SHAPED && unlikely(!shape_matches(field, shape, ndim)))
		return wrong_shape(field, shape, ndim);
	return 0;
}

int field_blame(const struct description *desc, unsigned int field, int err)
{
	char text[FIELD_TEXT_SIZE];

	return fail(err, "%s of map \"%s\": %s", field_format(text, desc, field), desc->map.name,
		    stage_last_error());
}

static __printf(2, 3) void append(char *text, const char *fmt, ...)
{
	size_t len = strlen(text);
	va_list args;

	va_start(args, fmt);
	vsnprintf(text + len, DESCRIPTION_TEXT_SIZE - len, fmt, args);
	va_end(args);
}

static void append_option(char *text, const struct map_option *option, uint64_t value)
{
	char *name = strchr(text, '\0');

	if (option->info.kind == STAGE_OPTION_FLAG) {
		if (value || option->if_unset)
			append(text, "%s, ", value ? option->info.name : option->if_unset);
	} else if (value && option->info.kind == STAGE_OPTION_TIME) {
		append(text, "%s %.12g s, ", option->info.name, (double)value / 1e9);
	} else if (value && option->info.kind == STAGE_OPTION_CHOICE) {
		append(text, "%s %s, ", option->info.name, option->info.choices[value]);
	} else if (option->info.kind != STAGE_OPTION_GROUPS && (value || !option->type)) {
		append(text, "%s %" PRIu64 ", ", option->info.name, value);
	}
	while ((name = strchr(name, '_')))
		*name = ' ';
}

static void append_groups(char *text, const struct stage_map_desc *config)
{
	for (uint64_t i = 0; i < config->nr_groups; i++) {
		append(text, "group %s [", config->groups[i].name);
		for (uint64_t left = config->groups[i].fields; left; left &= left - 1)
			append(text, "%d%s", __builtin_ctzll(left),
			       left & (left - 1) ? " " : "], ");
	}
}

/* Whether @live has every group of @given, in any order. */
static bool has_groups(const struct description *live, const struct description *given)
{
	const struct stage_map_desc has = options_decode(live), wants = options_decode(given);

	for (uint64_t i = 0; i < wants.nr_groups; i++) {
		int index = group_find(has.groups, has.nr_groups, wants.groups[i].name);

		if (index < 0 || has.groups[index].fields != wants.groups[i].fields)
			return false;
	}
	return true;
}

/* Starts at field @first, so that a long description is not cut off before the difference. */
static const char *description_format(char *text, const struct description *desc,
				      unsigned int first)
{
	const struct stage_map_record *map = &desc->map;
	const struct stage_map_desc config = options_decode(desc);
	char shape[SHAPE_TEXT_SIZE];

	text[0] = '\0';
	for_each_map_option(option)
		append_option(text, option, option_value(desc, option));
	append_groups(text, &config);
	append(text, "device %s, fields {%s", map->device, first ? "..." : "");
	for (unsigned int i = first; i < map->nr_fields; i++) {
		const struct stage_field_record *field = &desc->fields[i];

		append(text, "%s%s%s%s%s", i ? ", " : "", field->name, field->name[0] ? ": " : "",
		       stage_dtype_name(field->dtype),
		       field->flags ?
			       shape_format(shape, (const int64_t *)field->shape, field->ndim) :
			       "");
	}
	append(text, "}");
	return text;
}

int description_compare(const struct description *live, const struct description *given)
{
	char live_text[DESCRIPTION_TEXT_SIZE], given_text[DESCRIPTION_TEXT_SIZE];
	unsigned int common = min_u64(live->map.nr_fields, given->map.nr_fields), same = 0;
	bool equal = memcmp(&live->map, &given->map, sizeof(live->map)) == 0;

	for_each_map_option(option)
		equal &= option_value(live, option) == option_value(given, option);
	while (same < common &&
	       memcmp(&live->fields[same], &given->fields[same], sizeof(live->fields[0])) == 0)
		same++;
	if (equal && same == common && has_groups(live, given))
		return 0;
	same = same > 8 ? same - 1 : 0;
	return fail(-EINVAL, "map \"%s\" exists as: %s; it was asked for as: %s", live->map.name,
		    description_format(live_text, live, same),
		    description_format(given_text, given, same));
}
