/* Device sets and GPU id maps, as capsules. No call here waits, so the GIL guards them. */
#include "core.h"

#define SET_NAME "libstage.device_set"
#define IDS_NAME "libstage.gpu_ids"

static int to_set(PyObject *capsule, void *set)
{
	return !!(*(void **)set = PyCapsule_GetPointer(capsule, SET_NAME));
}

static void set_free(PyObject *capsule)
{
	stage_device_set_free(PyCapsule_GetPointer(capsule, SET_NAME));
}

static PyObject *set_new(PyObject *module, PyObject *unused)
{
	struct stage_device_set *set = NULL;
	int ret = stage_device_set_new(&set);
	PyObject *capsule = ret ? raise_last(ret) : PyCapsule_New(set, SET_NAME, set_free);

	if (!capsule)
		stage_device_set_free(set);
	return capsule;
}

static PyObject *set_add(PyObject *module, PyObject *args)
{
	struct stage_device_attrs attrs = { .size = sizeof(attrs) };
	struct stage_device_spec card;
	struct stage_device_set *set;
	const char *card_text;
	int ret;

	if (!PyArg_ParseTuple(args, "O&sKipiiz", to_set, &set, &attrs.name, &attrs.memory,
			      &attrs.priority, &attrs.local, &attrs.numa_node, &attrs.cuda_ordinal,
			      &card_text))
		return NULL;
	ret = stage_device_spec_parse(card_text, &card);
	if (!ret && card_text && card.by != STAGE_DEVICE_BY_UUID)
		return raise_error(-EINVAL, "a UUID is GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx");
	if (!ret && card_text)
		memcpy(attrs.uuid, card.uuid, sizeof(attrs.uuid));
	return int_or_raise(ret ?: stage_device_set_add(set, &attrs));
}

static PyObject *set_find(PyObject *module, PyObject *args)
{
	struct stage_device_set *set;
	const char *alias;

	if (!PyArg_ParseTuple(args, "O&s", to_set, &set, &alias))
		return NULL;
	return int_or_raise(stage_device_set_find(set, alias));
}

/* What a call that lists fills in. No list is longer than the set. */
struct listing {
	int max;
	int *positions;
	const char **types;
};

static bool listing_init(struct listing *listing, const struct stage_device_set *set, bool types)
{
	int max = stage_device_set_count(set);

	*listing = (struct listing){ max };
	if (types)
		listing->types = (const char **)calloc(max + 1, sizeof(*listing->types));
	else
		listing->positions = calloc(max + 1, sizeof(*listing->positions));
	return listing->types || listing->positions || PyErr_NoMemory();
}

/* Makes a list of the first @nr, or raises if that is an error. Frees the listing's memory. */
static PyObject *listing_end(struct listing *listing, int nr)
{
	PyObject *list = nr < 0 ? raise_last(nr) : PyList_New(nr);

	for (int i = 0; list && i < nr; i++) {
		PyObject *item = listing->types ? text_new(listing->types[i]) :
						  PyLong_FromLong(listing->positions[i]);

		if (!item || PyList_SetItem(list, i, item))
			Py_CLEAR(list);
	}
	free(listing->positions);
	free((void *)listing->types);
	return list;
}

static PyObject *set_match(PyObject *module, PyObject *args)
{
	struct stage_device_name pattern;
	struct stage_device_set *set;
	struct listing all;

	if (!PyArg_ParseTuple(args, "O&O&", to_set, &set, to_device_name, &pattern) ||
	    !listing_init(&all, set, false))
		return NULL;
	return listing_end(&all, stage_device_set_match(set, &pattern, all.positions, all.max));
}

#define LISTER(name, member, of_types)                                                       \
	static PyObject *set_##name(PyObject *module, PyObject *capsule)                     \
	{                                                                                    \
		struct stage_device_set *set;                                                \
		struct listing all;                                                          \
                                                                                             \
		if (!to_set(capsule, (void *)&set) || !listing_init(&all, set, of_types))    \
			return NULL;                                                         \
		return listing_end(&all, stage_device_set_##name(set, all.member, all.max)); \
	}

LISTER(order, positions, false)
LISTER(types, types, true)
LISTER(order_types, types, true)

static PyObject *set_type_priority(PyObject *module, PyObject *args)
{
	struct stage_device_set *set;
	const char *type;

	return PyArg_ParseTuple(args, "O&s", to_set, &set, &type) ?
		       PyLong_FromLong(stage_device_set_type_priority(set, type)) :
		       NULL;
}

static PyObject *set_prioritize_type(PyObject *module, PyObject *args)
{
	struct stage_device_set *set;
	const char *type;
	int priority;

	if (!PyArg_ParseTuple(args, "O&si", to_set, &set, &type, &priority))
		return NULL;
	return int_or_raise(stage_device_set_prioritize_type(set, type, priority));
}

static PyObject *set_place(PyObject *module, PyObject *args)
{
	struct stage_place_opts opts = { .size = sizeof(opts) };
	struct stage_placement placement;
	struct stage_device_set *set;
	struct listing all;
	const char *device;
	int soft, ret;

	if (!PyArg_ParseTuple(args, "O&zziip", to_set, &set, &device, &opts.job, &opts.replica,
			      &opts.task, &soft) ||
	    !listing_init(&all, set, false))
		return NULL;
	opts.flags = soft ? STAGE_DEVICE_SOFT : 0;
	ret = stage_device_place(set, device, &opts, &placement, all.positions, all.max);
	if (ret)
		return listing_end(&all, ret);
	return Py_BuildValue(
		"NNNO", listing_end(&all, placement.nr_matches), device_name_new(&placement.merged),
		device_name_new(&placement.pattern), placement.softened ? Py_True : Py_False);
}

static int to_ids(PyObject *capsule, void *ids)
{
	return !!(*(void **)ids = PyCapsule_GetPointer(capsule, IDS_NAME));
}

static void ids_free(PyObject *capsule)
{
	stage_gpu_ids_free(PyCapsule_GetPointer(capsule, IDS_NAME));
}

static PyObject *ids_new(PyObject *module, PyObject *unused)
{
	struct stage_gpu_ids *ids;
	PyObject *capsule;

	if (stage_gpu_ids_new(&ids))
		return PyErr_NoMemory();
	capsule = PyCapsule_New(ids, IDS_NAME, ids_free);
	if (!capsule)
		stage_gpu_ids_free(ids);
	return capsule;
}

static PyObject *ids_insert(PyObject *module, PyObject *args)
{
	struct stage_gpu_ids *ids;
	int id, ordinal;

	if (!PyArg_ParseTuple(args, "O&ii", to_ids, &ids, &id, &ordinal))
		return NULL;
	return int_or_raise(stage_gpu_ids_insert(ids, id, ordinal));
}

static PyObject *ids_fill(PyObject *module, PyObject *args)
{
	struct stage_gpu_ids *ids;
	const char *visible;
	int cards;

	if (!PyArg_ParseTuple(args, "O&zi", to_ids, &ids, &visible, &cards))
		return NULL;
	return int_or_raise(stage_gpu_ids_fill(ids, visible, cards));
}

static PyObject *ids_lookup(PyObject *module, PyObject *args)
{
	struct stage_gpu_ids *ids;
	int id;

	if (!PyArg_ParseTuple(args, "O&i", to_ids, &ids, &id))
		return NULL;
	return int_or_raise(stage_gpu_ids_lookup(ids, id));
}

static PyObject *ids_reset(PyObject *module, PyObject *capsule)
{
	struct stage_gpu_ids *ids;

	return to_ids(capsule, (void *)&ids) ? int_or_raise(stage_gpu_ids_reset(ids)) : NULL;
}

PyMethodDef set_functions[] = {
	{ "set_new", set_new, METH_NOARGS },
	{ "set_add", set_add, METH_VARARGS },
	{ "set_find", set_find, METH_VARARGS },
	{ "set_match", set_match, METH_VARARGS },
	{ "set_order", set_order, METH_O },
	{ "set_types", set_types, METH_O },
	{ "set_order_types", set_order_types, METH_O },
	{ "set_type_priority", set_type_priority, METH_VARARGS },
	{ "set_prioritize_type", set_prioritize_type, METH_VARARGS },
	{ "set_place", set_place, METH_VARARGS },
	{ "ids_new", ids_new, METH_NOARGS },
	{ "ids_insert", ids_insert, METH_VARARGS },
	{ "ids_fill", ids_fill, METH_VARARGS },
	{ "ids_lookup", ids_lookup, METH_VARARGS },
	{ "ids_reset", ids_reset, METH_O },
	{},
};
