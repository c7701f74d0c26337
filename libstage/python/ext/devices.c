/* Device names, which cross to Python as their text or their five fields. */
#include "core.h"

static int to_name(PyObject *text, void *name)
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

static PyObject *from_name(const struct stage_device_name *name)
{
	stage_device_text text;
	int ret = stage_device_name_print(name, text);

	if (ret)
		return raise_last(ret);
	return Py_BuildValue("ssiisi", text, name->job, name->replica, name->task, name->type,
			     name->id);
}

static PyObject *device_parse(PyObject *module, PyObject *text)
{
	struct stage_device_name name;

	return to_name(text, &name) ? from_name(&name) : NULL;
}

static PyObject *device_merge(PyObject *module, PyObject *args)
{
	struct stage_device_name target, other;
	int soft, ret;

	if (!PyArg_ParseTuple(args, "O&O&p", to_name, &target, to_name, &other, &soft))
		return NULL;
	ret = stage_device_name_merge(&target, &other, soft ? STAGE_DEVICE_SOFT : 0);
	return ret ? raise_last(ret) : from_name(&target);
}

static PyObject *device_matches(PyObject *module, PyObject *args)
{
	struct stage_device_name pattern, name;

	if (!PyArg_ParseTuple(args, "O&O&", to_name, &pattern, to_name, &name))
		return NULL;
	return PyBool_FromLong(stage_device_name_is_specification(&pattern, &name));
}

PyMethodDef device_functions[] = {
	{ "device_parse", device_parse, METH_O },
	{ "device_merge", device_merge, METH_VARARGS },
	{ "device_matches", device_matches, METH_VARARGS },
	{},
};
