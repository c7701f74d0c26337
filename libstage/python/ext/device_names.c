/* Device names and specs, which cross to Python as their text. */
#include "core.h"

int to_device_name(PyObject *text, void *name)
{
	const char *utf8;
	int ret;

	if (!PyArg_Parse(text, "s", &utf8))
		return 0;
	ret = stage_device_name_parse(utf8, name);
	if (ret)
		raise_last(ret);
	return !ret;
}

/* @text is what the call that returned @ret has printed. */
static PyObject *text_or_raise(int ret, const char *text)
{
	return ret ? raise_last(ret) : text_new(text);
}

PyObject *device_name_new(const struct stage_device_name *name)
{
	stage_device_text text;

	return text_or_raise(stage_device_name_print(name, text), text);
}

static PyObject *name_parse(PyObject *module, PyObject *text)
{
	struct stage_device_name name;

	if (!to_device_name(text, &name))
		return NULL;
	return Py_BuildValue("Nsiisi", device_name_new(&name), name.job, name.replica, name.task,
			     name.type, name.id);
}

static PyObject *name_parse_local(PyObject *module, PyObject *args)
{
	struct stage_device_name name;
	const char *text;
	int ret;

	if (!PyArg_ParseTuple(args, "s", &text))
		return NULL;
	ret = stage_device_name_parse_local(text, &name);
	return ret ? raise_last(ret) : device_name_new(&name);
}

static PyObject *name_full(PyObject *module, PyObject *args)
{
	const char *job, *type;
	stage_device_text text;
	int replica, task, id;

	if (!PyArg_ParseTuple(args, "siisi", &job, &replica, &task, &type, &id))
		return NULL;
	return text_or_raise(stage_device_name_full(job, replica, task, type, id, text), text);
}

static PyObject *name_local(PyObject *module, PyObject *given)
{
	struct stage_device_name name;
	stage_device_text text;

	if (!to_device_name(given, &name))
		return NULL;
	return text_or_raise(stage_device_name_local(&name, text), text);
}

static PyObject *name_split(PyObject *module, PyObject *text)
{
	stage_device_text task, device;
	struct stage_device_name name;
	int ret;

	if (!to_device_name(text, &name))
		return NULL;
	ret = stage_device_name_split(&name, task, device);
	return ret ? raise_last(ret) : Py_BuildValue("ss", task, device);
}

static PyObject *name_aliases(PyObject *module, PyObject *text)
{
	stage_device_text aliases[STAGE_MAX_DEVICE_ALIASES];
	struct stage_device_name name;
	int nr;

	if (!to_device_name(text, &name))
		return NULL;
	nr = stage_device_name_aliases(&name, aliases);
	if (nr < 0)
		return raise_last(nr);
	return Py_BuildValue(nr > 1 ? "[ss]" : nr ? "[s]" : "[]", aliases[0], aliases[1]);
}

static PyObject *name_merge(PyObject *module, PyObject *args)
{
	struct stage_device_name target, other;
	int soft, ret;

	if (!PyArg_ParseTuple(args, "O&O&p", to_device_name, &target, to_device_name, &other,
			      &soft))
		return NULL;
	ret = stage_device_name_merge(&target, &other, soft ? STAGE_DEVICE_SOFT : 0);
	return ret ? raise_last(ret) : device_name_new(&target);
}

#define RELATION(test)                                                                       \
	static PyObject *name_##test(PyObject *module, PyObject *args)                       \
	{                                                                                    \
		struct stage_device_name a, b;                                               \
                                                                                             \
		if (!PyArg_ParseTuple(args, "O&O&", to_device_name, &a, to_device_name, &b)) \
			return NULL;                                                         \
		return PyBool_FromLong(stage_device_name_##test(&a, &b));                    \
	}

RELATION(is_specification)
RELATION(is_complete_specification)
RELATION(same_address_space)

static PyObject *spec_parse(PyObject *module, PyObject *args)
{
	stage_device_text printed, uuid;
	struct stage_device_spec spec;
	const char *text;
	int ret;

	if (!PyArg_ParseTuple(args, "s", &text))
		return NULL;
	ret = stage_device_spec_parse(text, &spec) ?: stage_device_spec_print(&spec, printed);
	if (ret)
		return raise_last(ret);
	stage_device_uuid_print(spec.uuid, uuid);
	return Py_BuildValue("sNiz", printed, device_name_new(&spec.name),
			     spec.by == STAGE_DEVICE_BY_ORDINAL ? spec.cuda_ordinal : -1,
			     spec.by == STAGE_DEVICE_BY_UUID ? uuid : NULL);
}

PyMethodDef name_functions[] = {
	{ "name_parse", name_parse, METH_O },
	{ "name_parse_local", name_parse_local, METH_VARARGS },
	{ "name_full", name_full, METH_VARARGS },
	{ "name_local", name_local, METH_O },
	{ "name_split", name_split, METH_O },
	{ "name_aliases", name_aliases, METH_O },
	{ "name_merge", name_merge, METH_VARARGS },
	{ "name_is_specification", name_is_specification, METH_VARARGS },
	{ "name_is_complete_specification", name_is_complete_specification, METH_VARARGS },
	{ "name_same_address_space", name_same_address_space, METH_VARARGS },
	{ "spec_parse", spec_parse, METH_VARARGS },
	{},
};
