/* Device sets. Changes keep the order up to date, so that reading allocates and writes nothing. */
#include "device/set.h"

#include <stdlib.h>
#include <string.h>

#include "core/opts.h"
#include "device/scan.h"

/* TensorFlow's values, so that priorities chosen for it keep their meaning. */
#define GPU_PRIORITY	 210
#define CPU_PRIORITY	 60
#define UNKNOWN_PRIORITY (-1)

/* Whether @a comes before @b. */
typedef bool precedes_fn(const struct device *a, const struct device *b);

int stage_device_set_new(struct stage_device_set **setp)
{
	struct stage_device_set *set = calloc(1, sizeof(*set));

	if (!set)
		return fail_nomem();
	*setp = set;
	return 0;
}

void stage_device_set_free(struct stage_device_set *set)
{
	if (!set)
		return;
	for (int i = 0; i < set->count; i++)
		free(set->added[i]);
	while (set->types) {
		struct device_type *type = set->types;

		set->types = type->next;
		free(type);
	}
	free(set->added);
	free(set->ranked);
	free(set);
}

static struct device_type *find_type(const struct stage_device_set *set, const char *name)
{
	struct device_type *type = set->types;

	while (type && strcmp(type->name, name) != 0)
		type = type->next;
	return type;
}

int stage_device_set_type_priority(const struct stage_device_set *set, const char *type)
{
	const struct device_type *known = find_type(set, type);

	if (known)
		return known->priority;
	if (strcmp(type, "GPU") == 0)
		return GPU_PRIORITY;
	return strcmp(type, "CPU") == 0 ? CPU_PRIORITY : UNKNOWN_PRIORITY;
}

static struct device_type *find_or_add_type(struct stage_device_set *set, const char *name)
{
	struct device_type *type = find_type(set, name);

	if (type)
		return type;
	type = calloc(1, sizeof(*type));
	if (!type)
		return NULL;
	memcpy(type->name, name, strlen(name) + 1);
	type->priority = stage_device_set_type_priority(set, name);
	type->next = set->types;
	set->types = type;
	return type;
}

/* Positive if @a has the higher priority, negative if @b has. */
static int64_t compare_priorities(const struct device *a, const struct device *b)
{
	return ((int64_t)a->attrs.priority - b->attrs.priority) ?:
		       (int64_t)a->type->priority - b->type->priority;
}

static bool device_precedes(const struct device *a, const struct device *b)
{
	int64_t lead = compare_priorities(a, b) ?: !!a->attrs.local - !!b->attrs.local;

	return lead ? lead > 0 : strcmp(a->attrs.name, b->attrs.name) < 0;
}

static bool type_precedes(const struct device *a, const struct device *b)
{
	int64_t lead = compare_priorities(a, b);

	return lead ? lead > 0 : strcmp(a->type->name, b->type->name) < 0;
}

/* Moves the device at @rank to its place among those before it, which are in order. */
static void promote(struct stage_device_set *set, int rank)
{
	struct device *device = set->ranked[rank];

	for (; rank && device_precedes(device, set->ranked[rank - 1]); rank--)
		set->ranked[rank] = set->ranked[rank - 1];
	set->ranked[rank] = device;
}

int stage_device_set_prioritize_type(struct stage_device_set *set, const char *type, int priority)
{
	struct device_type *entry;

	if (check_device_word("type", type, sizeof(entry->name)))
		return -EINVAL;
	entry = find_or_add_type(set, type);
	if (!entry)
		return fail_nomem();
	entry->priority = priority;
	for (int rank = 1; rank < set->count; rank++)
		promote(set, rank);
	return 0;
}

static const struct device *find_alias(const struct stage_device_set *set, const char *alias)
{
	for (int i = 0; i < set->count; i++)
		for (int j = 0; j < STAGE_MAX_DEVICE_ALIASES; j++)
			if (strcmp(set->added[i]->aliases[j], alias) == 0)
				return set->added[i];
	return NULL;
}

int stage_device_set_find(const struct stage_device_set *set, const char *alias)
{
	const struct device *device = find_alias(set, alias);

	return device ? device->position : fail(-ENOENT, "no device is called \"%s\"", alias);
}

static int read_device(struct device *device, const struct stage_device_attrs *given)
{
	struct stage_device_attrs *attrs = &device->attrs;

	if (opts_copy(attrs, sizeof(*attrs), given) ||
	    stage_device_name_parse(attrs->name, &device->name))
		return -EINVAL;
	if (stage_device_name_aliases(&device->name, device->aliases) <= 0)
		return fail(-EINVAL, "the device \"%s\" needs a job, replica, task, type and id",
			    attrs->name);
	if (attrs->type && strcmp(attrs->type, device->name.type) != 0)
		return fail(-EINVAL, "the device \"%s\" cannot have the type \"%s\"", attrs->name,
			    attrs->type);
	attrs->size = sizeof(*attrs);
	attrs->name = device->aliases[0];
	attrs->type = device->name.type;
	return 0;
}

static bool make_room(struct device ***array, int count)
{
	struct device **grown = reallocarray(*array, (size_t)count + 1, sizeof(struct device *));

	if (grown)
		*array = grown;
	return grown;
}

static int enter_device(struct stage_device_set *set, struct device *device)
{
	if (find_alias(set, device->attrs.name))
		return fail(-EEXIST, "the set already has the device %s", device->attrs.name);
	device->type = find_or_add_type(set, device->name.type);
	if (!device->type || !make_room(&set->added, set->count) ||
	    !make_room(&set->ranked, set->count))
		return fail_nomem();

	device->position = set->count++;
	set->added[device->position] = device;
	set->ranked[device->position] = device;
	promote(set, device->position);
	if (!device->type->best || device_precedes(device, device->type->best))
		device->type->best = device;
	return 0;
}

int stage_device_set_add(struct stage_device_set *set, const struct stage_device_attrs *attrs)
{
	struct device *device = calloc(1, sizeof(*device));
	int ret;

	if (!device)
		return fail_nomem();
	ret = read_device(device, attrs) ?: enter_device(set, device);
	if (ret) {
		free(device);
		return ret;
	}
	return device->position;
}

int stage_device_set_count(const struct stage_device_set *set)
{
	return set->count;
}

const struct stage_device_attrs *stage_device_set_get(const struct stage_device_set *set,
						      int position)
{
	if (position >= 0 && position < set->count)
		return &set->added[position]->attrs;
	error_set("a set of %d devices has no position %d", set->count, position);
	return NULL;
}

int stage_device_set_match(const struct stage_device_set *set,
			   const struct stage_device_name *pattern, int *positions, int max)
{
	int found = 0;

	for (int i = 0; i < set->count; i++) {
		if (!stage_device_name_is_specification(pattern, &set->added[i]->name))
			continue;
		if (found < max)
			positions[found] = i;
		found++;
	}
	return found;
}

int stage_device_set_order(const struct stage_device_set *set, int *positions, int max)
{
	for (int rank = 0; rank < set->count && rank < max; rank++)
		positions[rank] = set->ranked[rank]->position;
	return set->count;
}

/* Orders the types by their best devices. Types are few, so a quadratic count will do. */
static int list_types(const struct stage_device_set *set, precedes_fn *precedes, const char **names,
		      int max)
{
	int found = 0;

	for (const struct device_type *type = set->types; type; type = type->next) {
		int rank = 0;

		if (!type->best)
			continue;
		for (const struct device_type *rival = set->types; rival; rival = rival->next)
			rank += rival->best && precedes(rival->best, type->best);
		if (rank < max)
			names[rank] = type->name;
		found++;
	}
	return found;
}

int stage_device_set_types(const struct stage_device_set *set, const char **types, int max)
{
	return list_types(set, type_precedes, types, max);
}

int stage_device_set_order_types(const struct stage_device_set *set, const char **types, int max)
{
	return list_types(set, device_precedes, types, max);
}
